//! What counts as established, beyond this host's own sockets.

use std::net::{TcpListener, TcpStream};

use ratelimit_tests::{Container, Daemon, PATIENCE, Program, Sandbox, frames::from, sh};

use crate::{HOST, Network, PEER, SIDES, Side, at, deliver, transfer, udp_socket};

const NO_STRAYS: &str =
    "[[rule]]\nname = 'strays'\nprotocol = 'tcp'\nsyn = false\nestablished = false\naction = 'drop'";

/// The server's end, then the peer's.
fn connect_in(network: &Network, listener: &TcpListener, host: &str, port: u16) -> [TcpStream; 2] {
    let client = network.peer.run(|| TcpStream::connect_timeout(&at(host, port), PATIENCE).unwrap());
    rustix::net::sockopt::set_socket_timeout(listener, rustix::net::sockopt::Timeout::Recv, Some(PATIENCE)).unwrap();
    [listener.accept().unwrap().0, client]
}

fn listen(network: &Network, side: Side) -> (TcpListener, u16) {
    let listener = network.on(side, || TcpListener::bind(("::", Container::PORT)).unwrap());
    (listener, if matches!(side, Side::Host) { Container::PORT } else { Container::PUBLISHED })
}

#[test]
fn a_rule_against_stray_packets_lets_every_connection_through() {
    let network = Network::new();
    let servers = SIDES.map(|side| listen(&network, side));
    let older = servers.each_ref().map(|(listener, port)| connect_in(&network, listener, HOST[0], *port));
    let daemon = network.start(NO_STRAYS, "");
    older.iter().for_each(|[server, client]| transfer(client, server, 100_000));

    for cookies in [0, 2] {
        for (side, (listener, port)) in SIDES.into_iter().zip(&servers) {
            network.on(side, || sh(&format!("echo {cookies} >/proc/sys/net/ipv4/tcp_syncookies")));
            for (host, peer) in HOST.into_iter().zip(PEER) {
                for [near, far] in [connect_in(&network, listener, host, *port), network.connect_out(side, peer)] {
                    transfer(&near, &far, 1);
                    transfer(&far, &near, 100_000);
                }
            }
        }
    }
    assert_eq!(daemon.count(&[("verdict", "drop")]), 0);
    let stray = |port| Program::on("d1").passes(&from(PEER[0]).to(HOST[0]).port(1).ack(port));
    assert_eq!([Container::PORT, Container::PUBLISHED].map(stray), [false; 2]);
}

#[test]
fn spare_established_spares_a_guest_and_unconnected_lookups() {
    let network = Network::new();
    let daemon = network.start("spare_established = true\nrate = '1/h'", "");
    let (resolver, (listener, port)) = (network.peer.run(|| udp_socket(53)), listen(&network, Side::Guest));
    let [server, client] = connect_in(&network, &listener, HOST[0], port);
    transfer(&client, &server, 1 << 20);
    for side in SIDES {
        let [client, server] = network.connect_out(side, PEER[0]);
        transfer(&server, &client, 1 << 20);
        let client = network.on(side, || udp_socket(0));
        deliver(&resolver, &client, deliver(&client, &resolver, at(PEER[0], 53), 30), 100);
    }
    assert_eq!(daemon.count(&[("verdict", "drop")]), 0);
}

#[test]
fn ssh_is_spared_on_a_socket_that_is_bound_to_a_device() {
    let host = Sandbox::enter();
    let peer = host.peer(1);
    crate::move_to_bridge();
    let listener = TcpListener::bind(("0.0.0.0", 22)).unwrap();
    crate::bind_to_bridge(&listener);
    let connect = || {
        let client = peer.run(|| TcpStream::connect_timeout(&at(HOST[0], 22), PATIENCE).unwrap());
        [client, listener.accept().unwrap().0]
    };
    let older = connect();
    let daemon = Daemon::start("--iface d1 --rate 1/h --ssh-port 22");
    for [client, server] in [older, connect()] {
        transfer(&client, &server, 100_000);
    }
    assert_eq!(daemon.count(&[("verdict", "drop")]), 0);
}
