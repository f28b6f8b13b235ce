//! A stranger gains nothing by being answered.

use std::net::{SocketAddr, UdpSocket};

use ratelimit_tests::{Container, Daemon, Sandbox, eventually, sh};

use crate::{HOST, Network, at, deliver, udp_socket};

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
