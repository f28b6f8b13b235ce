//! Tagged traffic, limited beneath the VLAN device or on it.

use std::net::IpAddr;

use ratelimit_tests::{
    Daemon, PATIENCE, Sandbox, sh,
    tcp::{connect, listen},
};

use crate::{addressed, delivered, mode, on_both, start};

#[test]
#[ignore = "needs the 8021q module: run `cargo xtask vm`"]
fn one_tag_or_two_are_limited_on_the_parent_and_on_the_vlan_device() {
    let host = Sandbox::enter();
    let peer = host.peer(1);
    on_both(
        &peer,
        &format!("ip link add link $wire name outer.7 type vlan proto 802.1ad id 7; {}", addressed("outer.7", 1)),
    );
    on_both(&peer, &format!("ip link add link outer.7 name inner.8 type vlan id 8; {}", addressed("inner.8", 2)));

    for (flags, expected_mode, addresses) in [
        ("--iface d1", "native", &["10.0.1.1", "fd00:1::1", "10.0.2.1", "fd00:2::1"][..]),
        ("--iface d1 --mode generic", "generic", &["10.0.1.1", "fd00:2::1"]),
        ("--iface inner.8", "generic", &["10.0.2.1", "fd00:2::1"]),
    ] {
        let daemon = start(&host, flags);
        assert_eq!(mode(&daemon), expected_mode);
        addresses.iter().for_each(|address| assert_eq!(delivered(&daemon, &peer, address), 3, "{address}, {flags}"));
        daemon.run("detach").ok();
    }
}

#[test]
#[ignore = "needs the 8021q module: run `cargo xtask vm`"]
fn a_client_in_a_vlan_answers_a_challenge() {
    let host = Sandbox::enter();
    let (peer, _listener) = (host.peer(1), listen(80));
    on_both(&peer, &format!("ip link add link $wire name vlan7 type vlan id 7; {}", addressed("vlan7", 1)));
    let rule = "[[rule]]\nname = 'web'\nsyn = true\ntotal_rate = '1/h'\nchallenge = true";
    let start = |flags| Daemon::start(&format!("--config {} {flags}", host.write("config.toml", rule)));
    let connects_after_challenges = |daemon: Daemon| {
        for server in ["10.0.1.1", "10.0.1.1", "fd00:1::1"] {
            peer.run(|| connect(None, (server.parse::<IpAddr>().unwrap(), 80), PATIENCE).unwrap());
        }
        assert!(daemon.count(&[("reason", "challenged")]) >= 2);
        daemon.run("detach").ok();
    };
    connects_after_challenges(start("--iface d1 --mode generic"));
    connects_after_challenges(start("--iface vlan7"));

    let daemon = start("--iface d1");
    daemon.process.await_log("ethtool -K d1 rxvlan off");
    sh("ethtool -K d1 rxvlan off");
    peer.run(|| sh("ethtool -K eth0 txvlan off gro on"));
    connects_after_challenges(daemon);
}
