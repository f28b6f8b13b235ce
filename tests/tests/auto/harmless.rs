//! What is no attack, and what an automatic rule leaves alone.

use std::{
    io::{Read, Write},
    net::UdpSocket,
    thread,
    time::{Duration, Instant},
};

use ratelimit_tests::{
    PATIENCE, Program, eventually,
    frames::from,
    internet::Family,
    tcp,
    trial::{
        Kind, attacks, await_attacks,
        floods::with_protocol,
        services::{GAME, Loops},
    },
};
use rustix::{
    net::{AddressFamily, Protocol, SendFlags, SocketType},
    process::Signal,
};

use crate::{RATE, scene, start};

#[test]
fn a_fast_upload_and_a_fast_download_are_no_attack() {
    for flags in ["--auto", "--rate 1M/s"] {
        let test = move || {
            let scene = scene(Family::V4);
            let (daemon, family, clients) = (start(flags), scene.family, &scene.internet.clients);
            let (here, there) = (tcp::listen(9000), clients.run(|| tcp::listen(9000)));
            let upload = (
                clients.run(|| tcp::connect(None, (family.server(), 9000), PATIENCE).unwrap()),
                here.accept().unwrap().0,
            );
            let download = tcp::connect(None, (family.client(1), 9000), PATIENCE).unwrap();
            let mut loops = Loops::default();
            for (mut sender, mut receiver) in [upload, (there.accept().unwrap().0, download)] {
                loops.repeat(move || {
                    sender.write_all(&[0; 15_000]).unwrap();
                    receiver.read_exact(&mut [0; 15_000]).unwrap();
                });
            }
            eventually("much has arrived", || daemon.count(&[("verdict", "pass")]) > 30_000);
            thread::sleep(Duration::from_secs(2));
            assert_eq!((attacks(&daemon), daemon.count(&[("verdict", "drop")])), (vec![], 0));
        };
        thread::spawn(test).join().unwrap();
    }
}

#[test]
fn a_busy_tunnel_is_reported_and_never_cut_even_by_a_rule_that_matches_it() {
    let scene = scene(Family::V4);
    let peer = scene.family.client(1);
    let packet = move |source, port| from(source).port(port).udp_with(GAME, &[4; 300]);
    let (udp, gre) = (packet(peer, 51820), with_protocol(packet(peer, 0), 47));
    let (mut loops, protocol) = (Loops::default(), Protocol::from_raw(47.try_into().unwrap()));
    let socket = rustix::net::socket(AddressFamily::INET, SocketType::RAW, Some(protocol)).unwrap();
    loops.repeat(move || {
        _ = rustix::net::sendto(&socket, &[0; 100], SendFlags::empty(), &std::net::SocketAddr::new(peer, 0));
        thread::sleep(Duration::from_millis(200));
    });
    let _peer = scene.internet.clients.run(|| UdpSocket::bind((peer, 51820)).unwrap());
    let _tunnels = [udp.clone(), gre.clone()].map(|frame| scene.internet.flood(RATE * 2 / 3, move |_| frame.clone()));
    let daemon = start("--auto");
    thread::sleep(Duration::from_secs(4));
    assert_eq!(daemon.count(&[("verdict", "drop")]), 0, "{}", daemon.run("attacks").ok());
    assert!(attacks(&daemon).iter().all(|attack| attack["mitigation"] == "none"));

    // The tunnel is usual traffic by now, and a flood is over three times that.
    let _imitation = scene.internet.flood(4 * RATE, move |n| packet(Family::V4.forged(n), n as u16));
    eventually("the imitation is limited", || daemon.count(&[("verdict", "drop")]) > RATE.into());
    let program = Program::on("tap0");
    assert_eq!([&udp, &gre].map(|frame| program.passed(frame, 5000)), [5000; 2], "{}", daemon.run("attacks").ok());
}

#[test]
fn a_dry_run_only_counts() {
    let scene = scene(Family::V4);
    let (daemon, flood) = (start("--auto --dry-run"), scene.flood(Kind::Syn, RATE));
    eventually("the rule counts", || daemon.count(&[("rule", "auto-1"), ("verdict", "would_drop")]) > 1000);
    let (sent, leaked) = (flood.sent(), scene.leaked());
    assert!(leaked >= sent, "{leaked} of {sent}");
    assert_eq!((daemon.count(&[("verdict", "drop")]), &daemon.status()["replies"]["sent"]), (0, &0.into()));
    assert!(daemon.run("attacks").ok().contains("only counted by rule auto-1"));
}

#[test]
fn a_dry_run_tells_what_was_really_done_about_earlier_attacks() {
    let scene = scene(Family::V4);
    let (mut daemon, flood) = (start("--auto"), scene.flood(Kind::Ntp, RATE));
    await_attacks(&daemon, 1);
    drop(flood);
    daemon.process.stop(Signal::TERM);
    let text = start("--auto --dry-run").run("attacks").ok();
    assert!(text.contains("limited by rule auto-1"), "{text}");
}

#[test]
fn traffic_that_grew_slowly_is_no_attack_even_after_a_crash() {
    let scene = scene(Family::V4);
    let (mut daemon, mut crowds) = (start("--auto"), vec![scene.flood(Kind::Length, 700)]);
    for _ in 0..14 {
        crowds.push(scene.flood(Kind::Length, 50));
        thread::sleep(Duration::from_secs(1));
    }
    daemon.process.stop(Signal::KILL);
    let daemon = start("--auto");
    thread::sleep(Duration::from_secs(3));
    assert_eq!((attacks(&daemon), daemon.count(&[("verdict", "drop")])), (vec![], 0));
    let _surge = scene.flood(Kind::Length, 2 * RATE);
    await_attacks(&daemon, 1);
}

/// One test, as each half takes a minute.
#[test]
fn a_rule_is_lifted_within_a_minute_with_or_without_its_daemon() {
    let test = |is_killed: bool| {
        let scene = scene(Family::V4);
        let (mut daemon, flood) = (start("--auto"), scene.flood(Kind::Ntp, RATE));
        await_attacks(&daemon, 1);
        drop(flood);
        let (end, program, frame) = (Instant::now(), Program::on("tap0"), Kind::Ntp.frame(scene.family, 1));
        if is_killed {
            daemon.process.stop(Signal::KILL);
        }
        assert!(program.passed(&frame, 100) < 50);
        if !is_killed {
            daemon.process.await_log("attack 1 ended");
            let attack = &attacks(&daemon)[0];
            assert!(attack["active"] == false && attack["ended_at"].as_u64() >= attack["started_at"].as_u64());
            assert_eq!(daemon.status()["rules"], serde_json::json!([]));
        }
        thread::sleep(Duration::from_secs(if is_killed { 60 } else { 0 }).saturating_sub(end.elapsed()));
        assert_eq!(program.passed(&frame, 100), 100);
    };
    thread::scope(|scope| [true, false].map(|is_killed| _ = scope.spawn(move || test(is_killed))));
}
