//! What `set` changes beside a rate, and what `status` and `reload` say of it.

use ratelimit_tests::{Program, Sandbox, eventually, frames::udp};

use crate::idle_daemon;

#[test]
fn each_shared_budget_can_be_set_shown_and_reset() {
    let sandbox = Sandbox::enter();
    let (daemon, _) = idle_daemon(&sandbox, "--rate 1000/s");
    let passed =
        |network: u8| (1..=20).filter(|host| Program::on("d0").passes(&udp(format!("10.0.{network}.{host}")))).count();
    assert!(!daemon.run("status").ok().contains("overridden"));

    daemon.run("set --subnet-rate 5/h").ok();
    assert_eq!([passed(1), passed(2)], [5, 5]);
    daemon.run("set --subnet-rate off --total-rate 8/h --new-sources 50k/s").ok();
    assert_eq!([passed(3), passed(4)], [8, 0]);
    let status = daemon.run("status").ok();
    assert!(status.contains("total 8/h (overridden by set; configured: 1000/s)"), "{status}");
    assert_eq!(daemon.status()["defence"]["overridden"]["configured"], "100000/s");

    daemon.run("set --reset").ok();
    assert_eq!(passed(5), 20);
    assert!(!daemon.run("status").ok().contains("overridden"));
    daemon.run("set --reset --rate 1/s").fails(2, &["--reset"]);
}

#[test]
fn a_change_for_a_time_goes_back_to_the_one_before_it() {
    let sandbox = Sandbox::enter();
    let (daemon, _) = idle_daemon(&sandbox, "--rate 1000/s");
    daemon.run("set --rate 500/s").ok();
    let said = daemon.run("set --rate 3/h --for 1s").ok();
    assert!(said.contains("goes back to 500/s"), "{said}");
    eventually("the change ends", || daemon.status()["rules"][0]["rate"]["count"] == 500);
    daemon.process.await_log("a `set --for` has run out");
}

#[test]
fn a_reload_lists_what_it_changed_and_discarded() {
    let sandbox = Sandbox::enter();
    let rule =
        |name: &str, port: u16, rate: &str| format!("[[rule]]\nname = '{name}'\nports = {port}\nrate = '{rate}'\n");
    let config = sandbox.write("config.toml", rule("a", 1, "1/s") + &rule("b", 2, "2/s") + &rule("c", 3, "3/s"));
    let (daemon, _) = idle_daemon(&sandbox, &format!("--config {config}"));
    daemon.run("set --rule a --rate 10/s").ok();
    daemon.run("set --rule b --rate 20/s").ok();
    assert_eq!(daemon.run("reload").ok(), format!("reloaded {config}; nothing changed\n"));

    let rules = rule("a", 1, "1/s") + &rule("b", 2, "4/s") + &rule("d", 4, "5/s");
    sandbox.write("config.toml", format!("deny = '10.0.0.0/8'\nipv6_prefix = 64\nspare_established = true\n{rules}"));
    let said = daemon.run("reload").ok();
    let wanted = [
        "reloaded ",
        "changed spare_established from false to true",
        "changed the deny list: 1 ",
        "removed rule \"c\"",
        "changed rule \"b\"",
        "added rule \"d\"",
        "discarded the `set` of rule \"b\" to 20/s",
    ];
    assert!(
        said.lines().count() == 7 && said.lines().zip(wanted).all(|(line, start)| line.starts_with(start)),
        "{said}"
    );
    assert_eq!(daemon.status()["rules"][0]["rate"]["count"], 10);

    sandbox.write("config.toml", format!("{rules}allow = '10.0.0.1'"));
    daemon.run("reload").fails(2, &["line 13", "move it above the rules"]);
    sandbox.write("config.toml", format!("{rules}colour = 'red'"));
    let refused = daemon.run("reload");
    assert!(refused.stderr.trim_end().ends_with("unknown key \"colour\""), "{refused:?}");
}

#[test]
fn a_reload_with_no_config_file_says_so() {
    let sandbox = Sandbox::enter();
    let (daemon, _) = idle_daemon(&sandbox, "--rate 1000/s");
    daemon.run("set --rate 5/s").ok();
    assert!(daemon.run("reload").ok().contains("there is no config file"));
    assert_eq!(daemon.status()["rules"][0]["rate"]["count"], 5);
}
