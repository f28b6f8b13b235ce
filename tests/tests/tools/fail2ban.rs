//! The shipped action, run by real fail2ban.

use std::{fs, io::Write, process::Command};

use ratelimit_tests::{Daemon, Outcome, Process, Program, Sandbox, binary, eventually, frames::udp, sh};
use rustix::process::Signal;

use crate::shipped;

struct Fail2ban<'a> {
    sandbox: &'a Sandbox,
    server: Process,
}

impl<'a> Fail2ban<'a> {
    /// Each jail is a name and its keys, and reads the log of that name.
    fn start(sandbox: &'a Sandbox, jails: &[(&str, &str)]) -> Self {
        let folder = sandbox.path("").display().to_string();
        sh(&format!(
            "cd {folder} && mkdir action.d filter.d && cp /etc/fail2ban/fail2ban.conf /etc/fail2ban/jail.conf \
             /etc/fail2ban/paths-*.conf . && cp {} action.d",
            shipped("fail2ban/ratelimit.conf")
        ));
        let paths = format!("socket = {folder}/socket\npidfile = {folder}/pid\ndbfile = {folder}/db");
        sandbox.write("fail2ban.local", format!("[Definition]\nlogtarget = STDERR\nallowipv6 = yes\n{paths}"));
        sandbox
            .write("filter.d/login.conf", "[Definition]\nfailregex = failed login from <ADDR>$\ndatepattern = {NONE}");
        let jail = |(name, keys): &(&str, &str)| {
            format!("[{name}]\nenabled = true\nfilter = login\nlogpath = {}\n{keys}\n", sandbox.write(name, ""))
        };
        let defaults = "[DEFAULT]\nbanaction = ratelimit[instance=edge]\nbackend = polling\nmaxretry = 2\nusedns = no\nignoreself = false\n";
        sandbox.write("jail.local", defaults.to_owned() + &jails.iter().map(jail).collect::<String>());

        let path = format!("{}:{}", binary().parent().unwrap().display(), std::env::var("PATH").unwrap());
        let server =
            Process::spawn(Command::new("fail2ban-server").args(["-f", "-c", &folder, "start"]).env("PATH", path));
        server.await_log("Server ready");
        Self { sandbox, server }
    }

    fn offend(&self, jail: &str, address: &str) {
        let mut log = fs::OpenOptions::new().append(true).open(self.sandbox.path(jail)).unwrap();
        log.write_all(format!("failed login from {address}\n").repeat(2).as_bytes()).unwrap();
    }

    fn tell(&self, command: &str) {
        Outcome::of(Command::new("fail2ban-client").arg("-c").arg(self.sandbox.path("")).args(command.split(' '))).ok();
    }
}

fn start_daemon() -> Daemon {
    Daemon::start_as("edge", "--iface d0 --rate 1000/s")
}

/// Waits until the address has a ban with about this many seconds left, or with no end.
#[track_caller]
fn await_ban(daemon: &Daemon, address: &str, seconds: Option<u64>) {
    eventually(&format!("{address} is banned for {seconds:?} seconds"), || {
        daemon.run("bans --json").json().as_array().unwrap().iter().any(|ban| {
            let left = ban["expires_in_seconds"].as_u64();
            ban["source"] == address && (seconds.map(|all| all - 90)..=seconds.map(|all| all + 60)).contains(&left)
        })
    });
    assert!(!Program::on("d0").passes(&udp(address)));
}

#[track_caller]
fn await_release(address: &str) {
    eventually(&format!("{address} passes"), || Program::on("d0").passes(&udp(address)));
}

#[test]
fn jails_ban_and_unban_without_undoing_each_other() {
    let sandbox = Sandbox::enter();
    sandbox.idle_interface("d0");
    let daemon = start_daemon();
    let jails =
        [("short", "bantime = 1h"), ("long", "bantime = 1w"), ("forever", "bantime = -1"), ("brief", "bantime = 2")];
    let mut fail2ban = Fail2ban::start(&sandbox, &jails);
    let (guesser, hour, week) = ("203.0.113.5", Some(3600), Some(7 * 86400));

    fail2ban.offend("brief", "203.0.113.6");
    fail2ban.offend("short", guesser);
    fail2ban.offend("forever", "2001:db8::5");
    await_ban(&daemon, guesser, hour);
    await_ban(&daemon, "2001:db8::5", None);

    fail2ban.offend("long", guesser);
    await_ban(&daemon, guesser, week);
    fail2ban.tell(&format!("set long unbanip {guesser}"));
    await_ban(&daemon, guesser, hour);
    fail2ban.tell(&format!("set short unbanip {guesser}"));
    await_release(guesser);
    daemon.process.await_log("lifted the ban of 203.0.113.6");

    // The operator's own ban outlasts a jail's, whichever came first.
    let own = ["203.0.113.8", "203.0.113.9"];
    daemon.run(&format!("ban {}", own[0])).ok();
    fail2ban.tell(&format!("set short banip {} {}", own[0], own[1]));
    daemon.process.await_log(&format!("banned {} for", own[0]));
    await_ban(&daemon, own[1], hour);
    daemon.run(&format!("ban {} --for 10m", own[1])).ok();
    fail2ban.tell(&format!("set short unbanip {} {}", own[0], own[1]));
    daemon.process.await_log(&format!("lifted the ban of {} (manual, by fail2ban:short)", own[0]));
    await_ban(&daemon, own[0], None);
    await_ban(&daemon, own[1], Some(600));
    daemon.run("unban 203.0.113.8/31").ok();

    // A ban that the operator has lifted already is no error, and stopping lifts the rest.
    fail2ban.tell("set short banip 198.51.100.0/24");
    daemon.process.await_log("banned 198.51.100.0/24");
    daemon.run("unban 198.51.100.0/24").ok();
    fail2ban.server.stop(Signal::TERM);
    assert_eq!(daemon.run("bans").ok(), "no bans\n");
    assert!(!fail2ban.server.log().contains("ERROR"));
}

#[test]
fn a_missing_daemon_is_reported_and_a_repeat_offence_bans_for_longer() {
    let sandbox = Sandbox::enter();
    sandbox.idle_interface("d0");
    let fail2ban = Fail2ban::start(&sandbox, &[("web", "bantime = 1h\nbantime.increment = true")]);
    fail2ban.offend("web", "203.0.113.5");
    fail2ban.server.await_log("no daemon is running");
    fail2ban.server.await_log("Failed to execute ban");

    let daemon = start_daemon();
    fail2ban.offend("web", "203.0.113.7");
    await_ban(&daemon, "203.0.113.7", Some(3600));
    // fail2ban counts a past ban only while its database has it, and lifting it by hand removes it there.
    fail2ban.tell("set web bantime 1");
    fail2ban.offend("web", "203.0.113.8");
    daemon.process.await_log("lifted the ban of 203.0.113.8");
    fail2ban.tell("set web bantime 3600");
    fail2ban.offend("web", "203.0.113.8");
    await_ban(&daemon, "203.0.113.8", Some(7200));
}
