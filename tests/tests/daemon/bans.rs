//! `ban`, `unban`, `allow` and `unallow`: what they replace, what they say, and what they cost.

use std::net::Ipv4Addr;

use ratelimit_tests::{Daemon, Outcome, Sandbox, eventually, frames::udp, ratelimit};

use crate::{A, B, idle_daemon};

fn address(n: u32) -> Ipv4Addr {
    (0x0a00_0000 + 7 * n).into()
}

fn list(sandbox: &Sandbox, count: u32) -> String {
    sandbox.write("list", String::from_iter((0..count).map(|n| format!("{}\n", address(n)))))
}

#[test]
fn an_entry_that_is_shortened_kept_or_lifted_is_named() {
    let sandbox = Sandbox::enter();
    let (daemon, _) = idle_daemon(&sandbox, "--rate 1/h");
    for (add, lift, noun) in [("ban", "unban", "ban"), ("allow", "unallow", "allow entry")] {
        let left = || {
            let all = if add == "ban" {
                daemon.run("bans --json").json()
            } else {
                daemon.status()["lists"]["allowed"].take()
            };
            all[0]["expires_in_seconds"].as_u64().map(|seconds| seconds.div_ceil(3600))
        };
        assert_eq!(daemon.run(&format!("{add} {A}")).stderr, "");
        let kept = daemon.run(&format!("{add} {A} --for 1h --extend")).ok();
        assert_eq!((kept, left()), (format!("kept the {noun} of {A} until that is lifted\n"), None));
        let warning = daemon.run(&format!("{add} {A} --for 1h")).stderr;
        assert!(warning.contains(&format!("shortened the {noun} of {A}, which had no end")));
        assert_eq!(left(), Some(1));
        assert_eq!((&*daemon.run(&format!("{add} {A} --for 2h --extend")).stderr, left()), ("", Some(2)));

        daemon.run(&format!("{add} {B} --comment scanner")).ok();
        let lifted = daemon.run(&format!("{lift} 203.0.113.0/24")).ok();
        assert!(lifted.contains(&format!("lifted the {noun} of {A} (manual), which had ")), "{lifted}");
        assert!(lifted.contains(&format!("lifted the {noun} of {B} (manual: scanner)")), "{lifted}");
    }
    Outcome::of(ratelimit(&format!("ban {A} --comment")).arg("a\nb")).fails(2, &["control characters"]);
}

#[test]
fn one_command_takes_the_most_bans_or_none() {
    let sandbox = Sandbox::enter();
    let (daemon, program) = idle_daemon(&sandbox, "--rate 1000/s");
    let passing = || [0, 99_999, 100_000].map(|n| program.passes(&udp(address(n).to_string())));
    daemon.run(&format!("ban --file {}", list(&sandbox, 100_001))).fails(2, &["at most 100000"]);
    daemon.run(&format!("ban {A} --file {}", sandbox.write("bad", "10.0.0.0\nten"))).fails(2, &["line 2"]);
    let range = std::fs::File::open(sandbox.write("range", "192.0.2.1-192.0.2.3")).unwrap();
    assert_eq!(Outcome::of(ratelimit("ban --file -").stdin(range)).ok(), "banned 2 sources until that is lifted\n");

    let most = list(&sandbox, 100_000);
    daemon.run(&format!("ban --file {most}")).fails(1, &["nothing was changed", "100000"]);
    assert_eq!(passing(), [true; 3]);
    daemon.run("unban 192.0.2.1 192.0.2.2/31").ok();
    daemon.run(&format!("ban --file {most}")).ok();
    assert_eq!((passing(), &daemon.status()["bans"]["manual"]), ([false, false, true], &100_000.into()));
    assert!(daemon.run("unban 10.0.0.0/8").ok().ends_with("and 99980 more like that\n"));
    assert_eq!(passing(), [true; 3]);
}

#[test]
fn new_bans_write_no_more_for_those_that_are_held() {
    let written = [600, 20_000].map(|held| {
        let sandbox = Sandbox::enter();
        let rule = "rule = [{ name = 'r', rate = '1/h', ban = { after = 1, for = '1h' } }]";
        let (daemon, program) = idle_daemon(&sandbox, &format!("--config {}", sandbox.write("c.toml", rule)));
        daemon.run(&format!("ban --file {}", list(&sandbox, held))).ok();
        let before = bytes_written(&daemon);
        for n in 0..10 {
            program.passed(&udp(format!("192.0.2.{n}")), 2);
            daemon.run(&format!("ban 198.51.100.{n}")).ok();
        }
        assert_eq!(daemon.status()["bans"]["automatic"], 10);
        bytes_written(&daemon) - before
    });
    assert!(written[0] > 0 && written[1] <= 2 * written[0], "{written:?}");
}

/// By the thread that has the store.
fn bytes_written(daemon: &Daemon) -> u64 {
    let threads = std::fs::read_dir(format!("/proc/{}/task", daemon.process.child.id())).unwrap().flatten();
    let read = |thread: &std::fs::DirEntry, file| std::fs::read_to_string(thread.path().join(file)).unwrap_or_default();
    let storage = threads.into_iter().find(|thread| read(thread, "comm") == "storage\n").unwrap();
    read(&storage, "io").lines().find_map(|line| line.strip_prefix("wchar: ")?.parse().ok()).unwrap()
}

#[test]
fn explain_finds_a_real_ban_behind_a_longer_one_of_a_dry_run() {
    let sandbox = Sandbox::enter();
    let rule = "rule = [{ name = 'all', rate = '1/h', dry_run = true, ban = { after = 1, for = '1d' } }]";
    let (daemon, program) = idle_daemon(&sandbox, &format!("--config {}", sandbox.write("c.toml", rule)));
    assert_eq!(program.passed(&udp(A), 5), 5);
    daemon.run("ban 203.0.113.0/24 --for 1h").ok();
    assert!(daemon.run(&format!("explain {A}")).ok().contains("is dropped: 203.0.113.0/24 is banned"));
}

#[test]
fn an_address_behind_nat64_is_explained_and_unbanned_by_its_ipv4_part() {
    let sandbox = Sandbox::enter();
    let rule = "rule = [{ name = 'dns', ports = 53, rate = '1/h', ban = { after = 1, for = '1h' } }]";
    let (daemon, program) = idle_daemon(&sandbox, &format!("--config {}", sandbox.write("c.toml", rule)));
    let mapped = format!("64:ff9b::{A}");
    program.passed(&ratelimit_tests::frames::from(&*mapped).udp(53), 2);
    assert!(daemon.run(&format!("explain {mapped}")).ok().contains(&format!("{A} is banned")));
    assert!(daemon.run(&format!("unban {mapped}")).ok().contains(&format!("lifted the ban of {A} (rule dns)")));
    eventually("it passes", || program.passes(&udp(&*mapped)));
}
