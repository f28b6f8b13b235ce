//! Real packets over the kinds of device that servers have. Their modules are in Debian's kernels, but not in all.

mod bonds;
mod modes;
mod tunnels;
mod vlans;

use std::net::{IpAddr, UdpSocket};

use ratelimit_tests::{Daemon, PATIENCE, Peer, Sandbox, eventually, sh};

const LIMITED_PORT: u16 = 7000;

/// A daemon that lets each source send three packets to `LIMITED_PORT`, and anything elsewhere.
fn start(host: &Sandbox, flags: &str) -> Daemon {
    Daemon::start(&with_config(host, flags))
}

fn with_config(host: &Sandbox, flags: &str) -> String {
    let rule = format!("[[rule]]\nname = 'test'\nprotocol = 'udp'\nports = {LIMITED_PORT}\nrate = '3/h'");
    format!("--config {} {flags}", host.write("config.toml", rule))
}

/// Runs a script here with `$n` as 1, and on the peer as 2. `$wire` is the veth between them, and `$m` the other's `$n`.
fn on_both(peer: &Peer, script: &str) {
    sh(&format!("set -e; n=1 m=2 wire=d1; {script}"));
    peer.run(|| sh(&format!("set -e; n=2 m=1 wire=eth0; {script}")));
}

/// A script that gives a device the addresses 10.0.`network`.`$n` and fd00:`network`::`$n`, and brings it up.
fn addressed(device: &str, network: u8) -> String {
    format!(
        "ip address add 10.0.{network}.$n/24 dev {device}; ip address add fd00:{network}::$n/64 dev {device} nodad; \
         ip link set {device} up"
    )
}

fn mode(daemon: &Daemon) -> String {
    daemon.status()["interfaces"][0]["mode"].as_str().unwrap().into()
}

/// How many of ten packets from the peer arrive at this address of ours.
#[track_caller]
fn delivered(daemon: &Daemon, peer: &Peer, address: &str) -> usize {
    let address: IpAddr = address.parse().unwrap();
    let [limited, free] = [LIMITED_PORT, 0].map(|port| UdpSocket::bind((address, port)).unwrap());
    let client = peer.run(|| UdpSocket::bind(if address.is_ipv4() { "0.0.0.0:0" } else { "[::]:0" }).unwrap());
    free.set_nonblocking(true).unwrap();
    eventually("a packet that no rule limits arrives", || {
        let _ = client.send_to(&[0], free.local_addr().unwrap());
        free.recv(&mut [0]).is_ok()
    });

    let counts = || ["pass", "drop"].map(|verdict| daemon.count(&[("rule", "test"), ("verdict", verdict)]));
    let before = counts();
    (0..10).for_each(|_| _ = client.send_to(&[0; 100], (address, LIMITED_PORT)).unwrap());
    let mut after = before;
    eventually("all ten are decided", || {
        after = counts();
        after[0] + after[1] == before[0] + before[1] + 10
    });
    limited.set_read_timeout(Some(PATIENCE)).unwrap();
    let passed = (after[0] - before[0]) as usize;
    (0..passed).for_each(|_| _ = limited.recv(&mut [0]).unwrap());
    limited.set_nonblocking(true).unwrap();
    assert_eq!(daemon.count(&[("reason", "malformed")]), 0);
    assert!(limited.recv(&mut [0]).is_err(), "a dropped packet arrived");
    passed
}
