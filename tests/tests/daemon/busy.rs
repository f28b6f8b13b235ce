//! What still answers while the daemon waits for the verifier or the disk, or is crowded.

use std::{
    io::Read,
    net::TcpStream,
    os::unix::net::{UnixDatagram, UnixStream},
};

use ratelimit_tests::{
    Daemon, PATIENCE, Process, Program, Sandbox, eventually,
    frames::udp,
    http_get, ratelimit,
    tracer::{Step, Tracer},
};

use crate::{A, B, idle_daemon};

const METRICS: &str = "127.0.0.1:9715";

#[track_caller]
fn assert_it_shows(daemon: &Daemon, bans: usize) {
    assert_eq!(daemon.status()["bans"]["manual"], bans);
    assert_eq!(daemon.run("top --json").json()["bans"].as_array().unwrap().len(), bans);
    assert!(http_get(METRICS, "/metrics").contains(&format!("ratelimit_bans{{kind=\"manual\"}} {bans}\n")));
    assert!(daemon.run(&format!("explain {A}")).ok().contains("is banned"));
}

#[test]
fn only_a_reload_waits_for_the_verifier_and_only_a_ban_for_the_disk() {
    let sandbox = Sandbox::enter();
    sandbox.idle_interface("d0");
    let flags = format!("--iface d0 --config {}", sandbox.write("c.toml", "rate = '5/h'"));
    let (process, tracer) = Tracer::spawn(&mut ratelimit(&flags), |_| false);
    let daemon = Daemon::await_start(process, "default");

    tracer.hold_at(|step| step == Step::Verify);
    sandbox.write("c.toml", "rate = '5/h'\ndeny = '10.0.0.0/8'");
    let mut reload = Process::spawn(&mut ratelimit("reload"));
    eventually("the verifier has the program", || tracer.is_holding());
    daemon.run(&format!("ban {A}")).ok();
    assert_it_shows(&daemon, 1);
    assert_eq!(daemon.status()["lists"]["deny_entries"], 0);
    tracer.release();
    assert_eq!((reload.wait(), &daemon.status()["lists"]["deny_entries"]), (Some(0), &1.into()));

    tracer.hold_at(|step| step == Step::Sync);
    let mut ban = Process::spawn(&mut ratelimit(&format!("ban {B}")));
    eventually("the disk has the ban", || tracer.is_holding());
    assert!(!Program::on("d0").passes(&udp(B)));
    assert_it_shows(&daemon, 2);
    daemon.run("set --rate 6/h").ok();
    tracer.release();
    assert_eq!(ban.wait(), Some(0));
}

#[test]
fn the_watchdog_is_fed_only_while_no_task_hangs() {
    let sandbox = Sandbox::enter();
    let systemd = UnixDatagram::bind(sandbox.path("notify")).unwrap();
    systemd.set_read_timeout(Some(PATIENCE)).unwrap();
    let mut command = std::process::Command::new("sh");
    command.args(["-c", "WATCHDOG_PID=$$ exec \"$0\" --config \"$1\""]).arg(ratelimit_tests::binary());
    command.arg(sandbox.write("c.toml", "[gate]")).env("NOTIFY_SOCKET", sandbox.path("notify"));
    let (process, tracer) = Tracer::spawn(command.env("WATCHDOG_USEC", "500000"), |step| step == Step::Sync);
    let next = || {
        let mut message = [0; 64];
        systemd.recv(&mut message).map(|length| String::from_utf8_lossy(&message[..length]).trim().to_owned())
    };
    assert_eq!([next().unwrap(), next().unwrap()], ["READY=1", "WATCHDOG=1"]);

    let _ban = Process::spawn(&mut ratelimit(&format!("ban {A}")));
    systemd.set_nonblocking(true).unwrap();
    let drain = || std::iter::from_fn(|| next().ok()).count();
    eventually("it says that a task hangs", || drain() == 0 && process.log().contains("the storage task hangs"));
    drain();
    std::thread::sleep(std::time::Duration::from_secs(1));
    assert_eq!(drain(), 0);
    tracer.release();
    eventually("it is fed again", || drain() > 0);
}

#[test]
fn silent_connections_make_way_for_a_scrape_and_a_command() {
    let sandbox = Sandbox::enter();
    let (daemon, _) = idle_daemon(&sandbox, "--rate 1/h");
    let mut scrapers = Vec::from_iter((0..300).map(|_| TcpStream::connect(METRICS).unwrap()));
    http_get(METRICS, "/metrics");
    // So the scrape did not wait for them to time out.
    scrapers[100].set_nonblocking(true).unwrap();
    assert_eq!(scrapers[100].read(&mut [0]).unwrap_err().kind(), std::io::ErrorKind::WouldBlock);
    drop(scrapers);

    let mut callers = Vec::from_iter((0..300).map(|_| UnixStream::connect("/run/ratelimit/default.sock").unwrap()));
    daemon.status();
    // One that had timed out would have been told so.
    assert_eq!(callers[0].read(&mut [0]).unwrap(), 0);
}
