//! A stranger gains nothing by being answered.

use std::{
    net::{SocketAddr, UdpSocket},
    sync::mpsc::TryRecvError,
};

use ratelimit_tests::{Container, Daemon, Sandbox, eventually, sh};

use crate::{HOST, Network, PEER, at, await_count, deliver, udp_socket};

const TEN: &str = "spare_outbound = true\nrate = '10/h'\nipv6_prefix = 128";

/// After ten exchanges, the client's next packet is refused, at the address that the answers came from.
#[track_caller]
fn assert_gets_ten_replies(daemon: &Daemon, client: &UdpSocket, server: &UdpSocket, address: SocketAddr) {
    let refused = || daemon.count(&[("reason", "over_limit")]);
    let (before, mut answering) = (refused(), address);
    for _ in 0..10 {
        answering = deliver(server, client, deliver(client, server, address, 1), 1);
    }
    client.send_to(&[0], answering).unwrap();
    eventually("the last is decided", || refused() > before || daemon.count(&[("reason", "outbound")]) > 0);
    assert_eq!((refused(), &daemon.status()["flows"]["tracked"]), (before + 1, &0.into()), "{address}");
}

#[test]
fn a_client_of_an_echo_server_gets_its_rate_whatever_the_port() {
    let network = Network::new();
    sh("ip address add 198.18.1.9/24 dev d1");
    let daemon = network.start(TEN, "");
    let mut number = 10;
    let mut client = |family: usize| {
        number += 1;
        let (address, length) =
            [(format!("198.18.1.{number}"), 24), (format!("2001:db8:1::{number}"), 64)][family].clone();
        network.peer.run(|| {
            sh(&format!("ip address add {address}/{length} dev eth0 {}", ["", "nodad"][family]));
            let socket = UdpSocket::bind(at(&address, 53)).unwrap();
            socket.set_read_timeout(Some(ratelimit_tests::PATIENCE)).unwrap();
            socket
        })
    };
    for (family, host) in HOST.into_iter().enumerate() {
        for port in [7, 51_820] {
            assert_gets_ten_replies(&daemon, &client(family), &udp_socket(port), at(host, port));
        }
        let server = network.container.run(|| udp_socket(Container::PORT));
        assert_gets_ten_replies(&daemon, &client(family), &server, at(host, Container::PUBLISHED));
    }
    // This server answers from the host's first address, and not from the one that was asked.
    assert_gets_ten_replies(&daemon, &client(0), &udp_socket(7), at("198.18.1.9", 7));
}

/// XDP cannot find such a server's socket.
#[test]
fn nor_does_a_client_of_a_server_that_is_bound_to_a_bridge() {
    let host = Sandbox::enter();
    let peer = host.peer(1);
    crate::move_to_bridge();
    let daemon = Daemon::start(&format!("--iface d1 --config {}", host.write("config.toml", TEN)));
    let server = udp_socket(7);
    crate::bind_to_bridge(&server);
    assert_gets_ten_replies(&daemon, &peer.run(|| udp_socket(0)), &server, at(HOST[0], 7));
}

#[test]
fn nor_one_that_is_answered_while_the_daemon_starts_or_whose_packet_was_waiting() {
    let network = Network::new();
    let (client, prompt, slow) = (network.peer.run(|| udp_socket(0)), udp_socket(7), udp_socket(51_820));
    let (idle, remote) = (udp_socket(123), network.peer.run(|| udp_socket(123)));
    client.send_to(&[0], at(HOST[0], 51_820)).unwrap();
    let daemon = std::thread::scope(|scope| {
        let (stop, stopped) = std::sync::mpsc::channel::<()>();
        let (client, prompt) = (&client, &prompt);
        scope.spawn(move || {
            while stopped.try_recv() == Err(TryRecvError::Empty) {
                deliver(prompt, client, deliver(client, prompt, at(HOST[0], 7), 1), 1);
            }
        });
        (network.start("spare_outbound = true", ""), stop).0
    });
    deliver(&slow, &client, slow.recv_from(&mut [0]).unwrap().1, 1);
    // A bound port that had nothing waiting opens flows at once.
    deliver(&remote, &idle, deliver(&idle, &remote, at(PEER[0], 123), 1), 1);
    await_count(&daemon, "outbound", 1);
    assert_eq!(daemon.status()["flows"]["tracked"], 1);
}
