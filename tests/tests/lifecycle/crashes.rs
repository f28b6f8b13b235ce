//! `kill -9`.

use std::{
    collections::BTreeSet,
    time::{Duration, Instant},
};

use ratelimit_tests::{Daemon, Process, Program, Sandbox, eventually, frames::udp, ratelimit, rng, run};
use rustix::process::Signal;

use crate::{
    PINS, THREE, assert_nothing_is_left,
    bpf::{self, Object},
    crash, names_in, quiet_host, stored_files,
    traffic::Traffic,
};

#[test]
fn slow_kills_under_traffic_let_nothing_through_and_leak_nothing() {
    kill_repeatedly(12, "native");
}

#[test]
fn kills_in_generic_mode_let_nothing_through_and_leak_nothing() {
    kill_repeatedly(6, "generic");
}

fn kill_repeatedly(rounds: u32, mode: &str) {
    let sandbox = Sandbox::enter();
    let peer = sandbox.peer(1);
    let mut rng = rng();
    // Each differs from the last in its list, so it needs a new program, and in its rate, so it needs a new clock.
    let mut version = 0;
    let mut new_config = || {
        version += 1;
        sandbox.write("config.toml", format!("deny = '10.0.{version}.0/24'\nrate = '{}/h'\nburst = 1", 1 + version % 2))
    };
    let flags = format!("{} --mode {mode} --config {}", Traffic::FLAGS, new_config());
    let began = Instant::now();
    let daemon = Daemon::start(&flags);
    let start_up = began.elapsed();
    let pins = names_in(PINS);
    let traffic = Traffic::start(&peer, &daemon);
    crash(daemon);

    let mut seen = BTreeSet::new();
    for round in 0..rounds {
        let flags = format!("{flags} --max-sources {}", rng.choice([1000, 5000, 262_144]).unwrap());
        let mut program = Program::id_on("d1");
        let mut command = None;
        let mut process = if round % 3 == 0 {
            new_config();
            Process::spawn(&mut ratelimit(&flags))
        } else {
            let daemon = Daemon::start(&flags);
            program = Program::id_on("d1");
            if round % 3 == 1 {
                new_config();
                daemon.process.signal(Signal::HUP);
            } else {
                let change = rng.choice(["set --rate 3/h", "ban 10.9.0.0/16", "allow 10.8.0.1 --for 1h"]).unwrap();
                command = Some(Process::spawn(&mut ratelimit(change)));
            }
            daemon.process
        };
        // Most of the time goes to the verifier. What is delicate comes just after the swap, so half aim there.
        let span = if command.is_some() {
            start_up / 8
        } else if round % 2 == 0 {
            let asked = Instant::now();
            while Program::id_on("d1") == program {
                assert!(
                    process.is_running() && asked.elapsed() < ratelimit_tests::PATIENCE,
                    "no swap in round {round}"
                );
                std::thread::sleep(Duration::from_millis(2));
            }
            Duration::from_millis(30)
        } else {
            start_up
        };
        std::thread::sleep(span.mul_f64(rng.f64()));
        seen.extend(Object::all_in(bpf::held_by(process.child.id())));
        assert_eq!(process.stop(Signal::KILL), None, "it ended by itself in round {round}");
        seen.extend(Object::all_in(bpf::pinned().into_values()));
    }

    let mut daemon = Daemon::start(&flags);
    traffic.finish(&daemon);
    assert_eq!(names_in(PINS), pins);
    let in_use = Object::all_in(bpf::held_by(daemon.process.child.id()).into_iter().chain(bpf::pinned().into_values()));
    eventually("all that is not in use is freed", || !seen.difference(&in_use).any(Object::exists));
    assert!(in_use.iter().all(Object::exists) && seen.len() > in_use.len());
    assert_eq!(daemon.process.stop(Signal::INT), Some(0));
    assert_nothing_is_left("d1");
    eventually("everything is freed", || !in_use.iter().any(Object::exists));
    assert_eq!(stored_files(), ["default.json"]);
}

#[test]
fn with_no_daemon_the_limit_holds_and_bans_and_allow_entries_end_on_time() {
    let _host = quiet_host();
    let daemon = Daemon::start(THREE);
    let program = Program::on("d0");
    daemon.run("ban 10.0.0.2").ok();
    daemon.run("allow 10.0.0.2 --for 8s").ok();
    let asked = Instant::now();
    daemon.run("ban 10.0.0.1 --for 8s").ok();
    crash(daemon);

    assert_eq!([program.passes(&udp("10.0.0.1")), program.passes(&udp("10.0.0.2"))], [false, true]);
    assert_eq!(program.passed(&udp("10.0.0.3"), 10), 3);
    run("status").fails(1, &["no daemon", "still attached to d0", "detach"]);
    eventually("the ban ends", || program.passes(&udp("10.0.0.1")));
    assert!(asked.elapsed() >= Duration::from_secs(8));
    assert!(!program.passes(&udp("10.0.0.2")));
}

#[test]
fn a_limit_for_a_time_ends_with_no_daemon() {
    let _host = quiet_host();
    // The time runs from before the program is loaded, so it has to be longer on a slow machine.
    let began = Instant::now();
    crash(Daemon::start(THREE));
    let length = began.elapsed() * 2 + Duration::from_secs(5);
    let began = Instant::now();
    crash(Daemon::start(&format!("{THREE} --for {}s", length.as_secs() + 1)));

    let program = Program::on("d0");
    assert_eq!(program.passed(&udp("10.0.0.1"), 10), 3);
    assert!(!run("status").stderr.contains("run out"));
    eventually("the limit ends", || program.passes(&udp("10.0.0.1")));
    assert!(began.elapsed() >= length);
    run("status").fails(1, &["still attached to d0", "passes everything", "--for has run out"]);
    assert_eq!(program.passed(&udp("10.0.0.1"), 10), 10);
}
