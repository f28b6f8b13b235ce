//! Real ping, UDP and TCP between two hosts.

use std::{
    io::{Read, Write},
    net::{IpAddr, Shutdown, TcpListener, TcpStream, UdpSocket},
    time::{Duration, Instant},
};

use ratelimit_tests::{Daemon, PATIENCE, Peer, Program, Sandbox, eventually, frames::udp, sh};
use rustix::process::Signal;

use crate::A;

/// Sends from the peer, and returns how many arrived.
fn datagrams(peer: &Peer, to: IpAddr, count: usize, size: usize) -> usize {
    let server = UdpSocket::bind((to, 0)).unwrap();
    rustix::net::sockopt::set_socket_recv_buffer_size_force(&server, 1 << 24).unwrap();
    server.set_read_timeout(Some(Duration::from_millis(500))).unwrap();
    let client = peer.run(|| UdpSocket::bind("[::]:0").unwrap());
    for _ in 0..count {
        client.send_to(&vec![0; size], server.local_addr().unwrap()).unwrap();
        // A burst that overran the veth's ring would be lost before the limiter.
        std::thread::sleep(Duration::from_micros(50));
    }
    std::iter::from_fn(|| server.recv(&mut [0]).ok()).count()
}

/// The host's end, then the peer's.
fn connection(peer: &Peer, to: IpAddr, port: u16) -> [TcpStream; 2] {
    let listener = TcpListener::bind((to, port)).unwrap();
    let client = peer.run(|| TcpStream::connect_timeout(&(to, port).into(), PATIENCE).unwrap());
    [listener.accept().unwrap().0, client]
}

/// Whether two megabytes, which are some 1400 packets, arrive within `patience`.
fn transfers(mut from: &TcpStream, mut to: &TcpStream, patience: Duration) -> bool {
    to.set_read_timeout(Some(patience)).unwrap();
    let (begun, mut arrived) = (Instant::now(), 0);
    std::thread::scope(|scope| {
        scope.spawn(move || from.write_all(&vec![7; 2 << 20]));
        // A limited connection trickles, and so never times out.
        while arrived < 2 << 20 && begun.elapsed() < patience {
            arrived += to.read(&mut [0; 65_536]).unwrap_or(0);
        }
        if arrived < 2 << 20 {
            from.shutdown(Shutdown::Write).unwrap();
        }
    });
    arrived == 2 << 20
}

#[test]
fn the_headline_command_limits_a_flood_and_says_what_it_does() {
    let sandbox = Sandbox::enter();
    let peer = sandbox.peer(1);
    let mut daemon = Daemon::start("--iface d1 --rate 100/m");
    for to in [peer.server(), peer.server_v6()] {
        let begun = Instant::now();
        let arrived = datagrams(&peer, to, 1000, 20);
        assert!((100..=100 + begun.elapsed().as_millis() as usize / 600).contains(&arrived), "{arrived}");
    }
    let dropped = daemon.status()["packets"]["dropped"].as_u64().unwrap();
    assert!((1700..=1800).contains(&dropped), "{dropped}");
    daemon.process.await_log("worst source");

    assert_eq!(daemon.process.stop(Signal::INT), Some(0));
    let log = daemon.process.log();
    let totals = format!("dropped {dropped} packets");
    for words in ["native mode", "100 packets a minute", "exempt: ", "port 22", "--spare-established", &totals] {
        assert!(log.contains(words), "no {words:?} in {log}");
    }
    assert!(log.lines().count() < 20, "{log}");
    assert_eq!(datagrams(&peer, peer.server(), 300, 20), 300);
}

#[test]
fn ping_is_limited_in_both_modes_while_neighbours_are_still_found() {
    for mode in ["native", "generic"] {
        let sandbox = Sandbox::enter();
        let peer = sandbox.peer(1);
        let daemon = Daemon::start(&format!("--iface d1 --rate 10/h --mode {mode}"));
        assert_eq!(daemon.status()["interfaces"][0]["mode"], mode);
        for to in [peer.server(), peer.server_v6()] {
            let report = peer.run(|| sh(&format!("ping -q -c 30 -i 0.01 -W 1 {to} || true")));
            assert!(report.contains(" 10 received"), "{report}");
        }
        sh("ip neighbour flush all");
        peer.run(|| sh("ip neighbour flush all; ping -c 1 -W 0.1 2001:db8:1::1; ping -c 1 -W 0.1 198.18.1.1; true"));
        eventually("both addresses are resolved", || peer.run(|| sh("ip neighbour")).matches("REACHABLE").count() >= 2);
    }
}

#[test]
fn ssh_survives_the_headline_rate_where_another_port_stalls() {
    let sandbox = Sandbox::enter();
    let peer = sandbox.peer(1);
    let sessions = [peer.server(), peer.server_v6()].map(|to| connection(&peer, to, 22));
    let [other_host, other_peer] = connection(&peer, peer.server(), 8080);
    let daemon = Daemon::start("--iface d1 --rate 100/m");
    assert!(!transfers(&other_peer, &other_host, Duration::from_secs(1)));
    datagrams(&peer, peer.server_v6(), 200, 20);
    for [host, client] in &sessions {
        assert!(transfers(client, host, PATIENCE) && transfers(host, client, PATIENCE));
    }
    assert!(daemon.count(&[("reason", "ssh"), ("verdict", "pass")]) > 2000);
}

#[test]
fn the_ssh_port_can_be_moved_or_turned_off() {
    let sandbox = Sandbox::enter();
    let peer = sandbox.peer(1);
    for (flag, port, spared) in [("2222", 2222, true), ("none", 22, false)] {
        let [host, client] = connection(&peer, peer.server(), port);
        let mut daemon = Daemon::start(&format!("--iface d1 --rate 10/h --ssh-port {flag}"));
        assert_eq!(transfers(&client, &host, if spared { PATIENCE } else { Duration::from_secs(1) }), spared);
        daemon.process.stop(Signal::INT);
    }
}

#[test]
fn the_hosts_own_connections_are_spared_on_request() {
    let sandbox = Sandbox::enter();
    let peer = sandbox.peer(1);
    sh("echo 1 >/proc/sys/net/ipv4/ip_forward");
    let daemon = Daemon::start("--iface d1 --rate 1/h --spare-established");
    assert!(!daemon.process.log().contains("forwarding is on") && !daemon.process.log().contains("hint:"));
    assert_eq!(datagrams(&peer, peer.server(), 20, 20), 1, "an unconnected socket is not spared");

    let listener = peer.run(|| TcpListener::bind((peer.address(), 80)).unwrap());
    let download = TcpStream::connect_timeout(&listener.local_addr().unwrap(), PATIENCE).unwrap();
    assert!(transfers(&listener.accept().unwrap().0, &download, PATIENCE));

    let (resolver, asker) = (peer.run(|| UdpSocket::bind((peer.address(), 53)).unwrap()), UdpSocket::bind("0.0.0.0:0"));
    let asker = asker.unwrap();
    asker.connect(resolver.local_addr().unwrap()).unwrap();
    asker.set_read_timeout(Some(PATIENCE)).unwrap();
    resolver.send_to(b"answer", asker.local_addr().unwrap()).unwrap();
    assert_eq!(asker.recv(&mut [0; 9]).unwrap(), 6);
}

#[test]
fn a_rule_can_give_established_traffic_a_limit_of_its_own() {
    let sandbox = Sandbox::enter();
    let peer = sandbox.peer(1);
    let [host, client] = connection(&peer, peer.server(), 80);
    let config = sandbox.write("c.toml", "rule = [{ name = 'connected', established = true, rate = '50/h' }]");
    let daemon = Daemon::start(&format!("--iface d1 --config {config} --spare-established"));
    assert!(!transfers(&client, &host, Duration::from_secs(1)));
    assert_eq!(daemon.count(&[("rule", "connected"), ("verdict", "pass")]), 50);
    assert_eq!(datagrams(&peer, peer.server(), 100, 20), 100);
}

#[test]
fn jumbo_frames_are_charged_in_full_in_native_mode() {
    let sandbox = Sandbox::enter();
    let peer = sandbox.peer(1);
    sh("ip link set d1 mtu 9000");
    peer.run(|| sh("ip link set eth0 mtu 9000"));
    let daemon = Daemon::start("--iface d1 --rate 45kB/d");
    assert_eq!(daemon.status()["interfaces"][0]["mode"], "native");
    assert_eq!(datagrams(&peer, peer.server(), 20, 8972), 5);
}

#[test]
fn interfaces_of_any_kind_share_one_budget() {
    let sandbox = Sandbox::enter();
    sandbox.idle_interface("d0");
    sh("ip link add bridge type bridge");
    let mut tun = sandbox.tun("tun0");
    let server = UdpSocket::bind("192.0.2.2:9").unwrap();
    server.set_read_timeout(Some(Duration::from_millis(500))).unwrap();
    let daemon = Daemon::start("--iface d0 --iface bridge --iface tun0 --rate 10/h");
    daemon.process.await_log("bridge in generic mode (the bridge driver refused native XDP: \"Underlying driver");

    assert_eq!([Program::on("d0").passed(&udp(A), 3), Program::on("bridge").passed(&udp(A), 3)], [3, 3]);
    (0..20).for_each(|_| tun.write_all(&udp(A)[14..]).unwrap());
    assert_eq!(std::iter::from_fn(|| server.recv(&mut [0]).ok()).count(), 4);
    assert_eq!(daemon.count(&[("iface", "tun0"), ("verdict", "drop")]), 16);
}
