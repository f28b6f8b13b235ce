//! A driver that refuses native mode, and what generic mode changes.

use ratelimit_tests::{Daemon, Sandbox, run, sh};
use rustix::process::Signal;

use crate::mode;

#[test]
fn the_kernels_reason_for_refusing_native_mode_is_quoted_also_after_a_takeover() {
    let _host = Sandbox::enter();
    sh("ip link add d0 numrxqueues 1 numtxqueues 1 type veth peer name other numrxqueues 4 numtxqueues 4");
    let reason = "the veth driver refused native XDP: \"veth: XDP expects number of rx queues not less than";
    run("--iface d0 --rate 1/s --mode native").fails(1, &[reason, "--mode auto"]);
    for _ in 0..2 {
        let mut daemon = Daemon::start("--iface d0 --rate 1/s");
        assert_eq!(mode(&daemon), "generic");
        daemon.process.await_log(reason);
        let status = daemon.run("status").ok();
        assert!(status.contains(reason), "{status}");
        daemon.process.stop(Signal::KILL);
    }
}

#[test]
#[ignore = "needs the bonding module, as no veth has LRO: run `cargo xtask vm`"]
fn what_generic_mode_turns_off_is_on_again_however_it_is_detached() {
    let _host = Sandbox::enter();
    sh("for bond in upper lower apart; do ip link add $bond type bond mode broadcast; done");
    sh("ip link add d0 type veth && ip link set d0 master lower && ip link set lower master upper");
    let merges = || {
        ["upper", "lower", "apart"].map(|name| sh(&format!("ethtool -k {name}")).contains("large-receive-offload: on"))
    };
    sh("ethtool -K apart lro off");
    assert_eq!(merges(), [true, true, false]);

    let mut daemon = Daemon::start("--iface upper --rate 1/s");
    assert_eq!(merges(), [false; 3]);
    daemon.process.stop(Signal::KILL);
    Daemon::start("--iface upper --rate 1/s").process.stop(Signal::INT);
    assert_eq!(merges(), [true, true, false]);

    Daemon::start("--iface upper --rate 1/s").process.stop(Signal::KILL);
    run("detach").ok();
    assert_eq!(merges(), [true, true, false]);
}
