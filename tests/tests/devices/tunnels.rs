//! Devices whose frames have no Ethernet header.

use ratelimit_tests::{Sandbox, eventually, sh};

use crate::{addressed, delivered, mode, on_both, start};

#[test]
#[ignore = "needs the wireguard module: run `cargo xtask vm`"]
fn wireguard_is_limited_by_the_inner_source_and_again_when_it_is_made_anew() {
    let host = Sandbox::enter();
    let peer = host.peer(1);
    let key = host.path("key").display().to_string();
    on_both(&peer, &format!("umask 77; wg genkey >{key}$n"));
    let connect = format!(
        "ip link add wg0 type wireguard; wg set wg0 listen-port 51820 private-key {key}$n peer $(wg pubkey <{key}$m) \
         allowed-ips 0.0.0.0/0,::/0 endpoint 198.18.1.$m:51820; {}",
        addressed("wg0", 1)
    );
    on_both(&peer, &connect);
    let daemon = start(&host, "--iface wg0");
    assert_eq!(mode(&daemon), "generic");
    assert_eq!(delivered(&daemon, &peer, "10.0.1.1"), 3);
    assert_eq!(daemon.run("top --json").json()["sources"][0]["source"], "10.0.1.2");

    on_both(&peer, "ip link delete wg0");
    eventually("it is missed", || mode(&daemon) == "detached");
    on_both(&peer, &connect);
    eventually("it is attached again", || mode(&daemon) == "generic");
    assert_eq!(["10.0.1.1", "fd00:1::1"].map(|address| delivered(&daemon, &peer, address)), [0, 3]);
}

#[test]
#[ignore = "needs the ipip and sit modules: run `cargo xtask vm`"]
fn ip_in_ip_tunnels_are_limited_by_the_inner_source() {
    let host = Sandbox::enter();
    let peer = host.peer(1);
    for (kind, address) in [("ipip", "10.0.1.$n/24"), ("sit", "fd00:1::$n/64 nodad")] {
        let add = format!("ip link add t{kind} type {kind} local 198.18.1.$n remote 198.18.1.$m");
        on_both(&peer, &format!("{add}; ip address add {address} dev t{kind}; ip link set t{kind} up"));
    }
    let daemon = start(&host, "--iface tipip --iface tsit");
    assert_eq!(["10.0.1.1", "fd00:1::1"].map(|address| delivered(&daemon, &peer, address)), [3, 3]);

    // What leaves has no Ethernet header either.
    host.write("config.toml", "spare_outbound = true\ndeny = ['10.0.1.2', 'fd00:1::2']");
    daemon.run("reload").ok();
    sh("ping -c 1 -W 60 10.0.1.2 && ping -c 1 -W 60 fd00:1::2");
    assert_eq!(daemon.count(&[("reason", "outbound")]), 2);
}
