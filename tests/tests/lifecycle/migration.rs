//! Taking over from the last release's own binary, whose pins are of layout 1.

use std::process::Command;

use ratelimit_tests::{
    Daemon, Outcome, Process, Program, Sandbox, binary, eventually,
    frames::{from, udp},
    release, run,
};
use rustix::process::Signal;

use crate::{PINS, assert_nothing_is_left, bpf, crash, names_in, quiet_host, traffic::Traffic};

const CONFIG: &str = "
    rate = '1/h'
    burst = 3
    rule = [
        { name = 'log', ports = 53, rate = '3/h', algorithm = 'sliding-log' },
        { name = 'strict', ports = 22, rate = '1/h', ban = { after = 1, for = '1h' } },
        { name = 'trial', ports = 80, action = 'drop', dry_run = true },
    ]";

fn start_released(flags: &str) -> Daemon {
    Daemon::await_start(Process::spawn(&mut release::command(flags)), "default")
}

fn layout() -> serde_json::Value {
    serde_json::from_slice::<serde_json::Value>(&bpf::edit_manifest(|_| {})).unwrap()["layout"].clone()
}

/// Leaves the release's limiter with something of every kind in it, and returns its counters.
fn leave_released_limiter(flags: &str) -> serde_json::Value {
    let daemon = start_released(flags);
    daemon.run("ban 10.1.0.0/16").ok();
    daemon.run("allow 10.1.0.9").ok();
    let program = Program::on("d0");
    let frames = [udp("10.0.0.1"), from("10.0.0.1").udp(53), from("10.0.0.2").udp(22), from("10.0.0.3").udp(80)];
    assert_eq!(frames.map(|frame| program.passed(&frame, 2)), [2, 2, 1, 2]);
    let counters = daemon.status()["counters"].clone();
    crash(daemon);
    assert_eq!(layout(), 1);
    counters
}

#[track_caller]
fn assert_all_is_kept(daemon: &Daemon, counters: &serde_json::Value) {
    assert_eq!((&daemon.status()["counters"], layout()), (counters, 2.into()));
    let program = Program::on("d0");
    let frames = [udp("10.0.0.1"), from("10.0.0.1").udp(53), udp("10.0.0.2"), udp("10.1.0.8"), udp("10.1.0.9")];
    assert_eq!(frames.map(|frame| program.passed(&frame, 5)), [1, 1, 0, 0, 5]);
    assert_eq!(daemon.count(&[("rule", "default"), ("verdict", "pass")]), 3);
}

#[test]
fn slow_a_takeover_from_the_release_lets_no_packet_through() {
    for signal in [Signal::TERM, Signal::KILL] {
        let check = move || {
            let sandbox = Sandbox::enter();
            let peer = sandbox.peer(1);
            let flags = format!("{} --rate 1/h --persist", Traffic::FLAGS);
            let mut old = start_released(&flags);
            let traffic = Traffic::start(&peer, &old);
            eventually("the release has counted some", || old.count(&[("reason", "banned")]) > 10);
            old.process.stop(signal);
            let daemon = Daemon::start(&flags);
            daemon.process.await_log("took over the limiter on d1");
            traffic.finish(&daemon);
        };
        std::thread::spawn(check).join().unwrap();
    }
}

#[test]
fn slow_a_kill_at_any_step_of_the_migration_loses_nothing() {
    let host = quiet_host();
    let flags = format!("--iface d0 --config {}", host.write("config.toml", CONFIG));
    for step in 1.. {
        let counters = leave_released_limiter(&flags);
        // Every pin is made by a rename.
        let kill = format!("inject=rename,renameat,renameat2:signal=KILL:when={step}");
        let mut traced = Command::new("strace");
        traced.args(["--follow-forks", "--output=/dev/null", "-e", &kill]).arg(binary()).args(flags.split(' '));
        let mut first = Process::spawn(&mut traced);
        eventually("it is killed or up", || !first.is_running() || run("status").code == Some(0));
        let survived = first.is_running();
        let mut daemon = if survived { Daemon::await_start(first, "default") } else { Daemon::start(&flags) };
        assert_all_is_kept(&daemon, &counters);
        assert!(!names_in(PINS).contains(&"sightings".into()));
        run("detach").ok();
        daemon.process.wait();
        assert_nothing_is_left("d0");
        std::fs::remove_dir_all("/var/lib/ratelimit").unwrap();
        if survived {
            return assert!(step > 10, "only {step} steps were tried");
        }
    }
}

#[test]
fn slow_the_release_can_take_over_again_after_an_upgrade_that_failed() {
    let host = quiet_host();
    let flags = format!("--iface d0 --config {}", host.write("config.toml", CONFIG));
    let counters = leave_released_limiter(&flags);
    run(&format!("{flags} --iface lo --mode native")).fails(1, &["cannot attach to lo"]);
    let old = start_released(&flags);
    assert_eq!(old.status()["counters"], counters);
    crash(old);

    let daemon = Daemon::start(&flags);
    assert_all_is_kept(&daemon, &counters);
    crash(daemon);
    Outcome::of(&mut release::command(&flags)).fails(1, &["layout 2", "detach"]);
}
