//! The kernel's TCP against the reset challenge.

use std::{
    io::{Read, Write},
    net::{IpAddr, TcpListener},
    time::{Duration, Instant},
};

use ratelimit_tests::{
    Daemon, PATIENCE, Peer, Sandbox, eventually,
    frames::from,
    in_parallel,
    internet::{Family, Internet},
    nft_counter, sh,
    tcp::{Handshake, connect, listen},
};

use crate::{challenged, example, start};

const BUDGET: u64 = 50;
const WEB: &str = "[[rule]]\nname = 'web'\nprotocol = 'tcp'\nports = 80\nsyn = true\n\
                   rate = '200/s'\ntotal_rate = '50/s'\nchallenge = true";
const CLIENTS: u8 = 100;

/// A server on port 80, and its clients.
struct Site<'a> {
    internet: &'a Internet,
    listener: TcpListener,
    nat: Option<Peer>,
}

impl Site<'_> {
    /// Checks that clients connect through forged SYNs, and that no more of those than the budget reach the stack.
    fn serves_through_a_flood(&self, daemon: &Daemon) {
        sh("nft 'table inet seen { counter forged {}; chain in { type filter hook prerouting priority raw; \
            ip saddr 10.0.0.0/8 counter name forged; ip6 saddr 3fff::/20 counter name forged; }; }'");
        let sysctls = || sh("grep -r . /proc/sys/net/ipv4/tcp_* --exclude '*fastopen_key'");
        let (before, begun) = (sysctls(), Instant::now());
        let flood = self.internet.flood(5000, |n| {
            from(Family::BOTH[n as usize % 2].forged(n)).payload(0).sequence((n as u32).wrapping_mul(77_777)).syn(80)
        });
        flood.await_sent(10 * BUDGET);
        for family in Family::BOTH {
            self.serves(family);
        }
        let sent = flood.sent();
        drop(flood);

        let reached = nft_counter("inet seen", "forged");
        let allowed = BUDGET + BUDGET * begun.elapsed().as_millis() as u64 / 1000;
        assert!((1..=allowed).contains(&reached), "{reached} of {sent} reached the stack, of {allowed} allowed");
        assert!(challenged(daemon) >= sent - reached);
        assert_eq!(sysctls(), before);
    }

    fn serves(&self, family: Family) {
        let source = |n| self.nat.is_none().then(|| family.client(n));
        let clients = self.nat.as_ref().unwrap_or(&self.internet.clients);
        let streams =
            clients.run(|| in_parallel(CLIENTS, |n| connect(source(n), (family.server(), 80), PATIENCE).unwrap()));

        let handshakes = Vec::from_iter(streams.iter().map(Handshake::of));
        let with = |retries| handshakes.iter().filter(|each| each.retries == retries).count();
        assert!(with(0) + with(1) >= 99, "{family:?}: {handshakes:?}");
        assert!(with(1) > 0, "nobody was challenged");
        let mss = if family == Family::V4 { 1448 } else { 1428 };
        for each in handshakes {
            assert_eq!(each, Handshake { mss, scales_windows: true, has_sack: true, ..each });
        }
        streams.iter().for_each(|mut stream| stream.write_all(b"!").unwrap());
        for _ in &streams {
            let (mut accepted, _) = self.listener.accept().unwrap();
            accepted.set_read_timeout(Some(PATIENCE)).unwrap();
            accepted.read_exact(&mut [0]).unwrap();
        }
    }
}

#[test]
fn clients_reach_a_local_listener_through_forged_syns() {
    let host = Sandbox::enter();
    let internet = &Internet::new(&host);
    Site { internet, listener: listen(80), nat: None }.serves_through_a_flood(&start(&host, WEB, "--mode native"));
}

#[test]
fn clients_behind_nat_reach_a_dnat_port() {
    let host = Sandbox::enter();
    let internet = &Internet::new(&host);
    let (guest, nat) = (internet.guest(&host, 80), Some(internet.behind_nat(&host)));
    Site { internet, listener: guest.run(|| listen(80)), nat }.serves_through_a_flood(&start(&host, WEB, ""));
}

#[test]
fn challenges_keep_their_vlan_tag_in_both_modes() {
    for mode in ["native", "generic"] {
        let host = Sandbox::enter();
        let internet = &Internet::tagged(&host);
        let daemon = start(&host, WEB, &format!("--mode {mode}"));
        Site { internet, listener: listen(80), nat: None }.serves_through_a_flood(&daemon);
        let sent = daemon.status()["replies"]["sent"].as_u64().unwrap();
        eventually("every challenge has left with its tag", || internet.tagged_replies() == sent);
    }
}

/// The address's owner resets each challenge, so a forger who repeats a SYN has the owner vouch for it.
#[test]
fn a_client_whose_address_is_forged_connects_and_is_not_banned() {
    let host = Sandbox::enter();
    let (internet, _listener) = (Internet::new(&host), listen(22));
    let daemon = start(&host, &example("web"), "");
    let connects_while_forged = |client: &Peer, addresses: [IpAddr; 2], binds: bool| {
        let flood = internet.flood(2000, move |n| {
            let attempt = n as u32 / 2 % 20 + n as u32 / 200 * 20;
            let sender = from(addresses[n as usize % 2]).payload(0);
            sender.port(2000 + attempt as u16 % 1000).sequence(attempt.wrapping_mul(0x9e37_79b9)).syn(22)
        });
        flood.await_sent(1000);
        let log_in = |n: u8| {
            let n = usize::from(n % 2);
            Handshake::of(&connect(binds.then_some(addresses[n]), (Family::BOTH[n].server(), 22), PATIENCE).unwrap())
        };
        // One for the challenge, and one for the probe. Now and then a forged attempt takes a real one's place.
        let handshakes = client.run(|| in_parallel(8, log_in));
        assert!(handshakes.iter().filter(|each| each.retries > 2).count() <= 1, "{addresses:?}: {handshakes:?}");
    };
    connects_while_forged(&internet.clients, Family::BOTH.map(|family| family.client(1)), true);
    connects_while_forged(&internet.behind_nat(&host), Family::BOTH.map(Family::gateway), false);
    assert_eq!(daemon.count(&[("reason", "banned")]), 0);
    assert_eq!(daemon.run("bans --json").json(), serde_json::json!([]));
}

#[test]
fn a_real_client_over_its_rate_is_limited_and_banned() {
    let host = Sandbox::enter();
    let (internet, _listener) = (Internet::new(&host), listen(22));
    let rule = "[[rule]]\nname = 'ssh'\nports = 22\nsyn = true\nrate = '5/h'\nchallenge = true\n\
                ban = { after = 10, for = '1h' }";
    let daemon = start(&host, rule, "");
    for family in Family::BOTH {
        let attempt =
            |n, patience| internet.clients.run(|| connect(Some(family.client(n)), (family.server(), 22), patience));
        let explain = || daemon.run(&format!("explain {}", family.client(1))).ok();
        let _plain = [(); 5].map(|()| attempt(1, PATIENCE).unwrap());
        assert!(explain().contains("has answered no challenge"), "{}", explain());
        let _proven = [(); 5].map(|()| attempt(1, PATIENCE).unwrap());
        assert!(explain().contains("it is proven"), "{}", explain());
        eventually("it is banned", || {
            assert!(attempt(1, Duration::from_millis(60)).is_err(), "both of its buckets are spent");
            explain().contains("is banned")
        });
        attempt(2, PATIENCE).unwrap();
    }
}

/// Its handshakes are held up, as on a long path, until all of its attempts have been probed.
#[test]
fn a_distant_client_that_connects_all_at_once_is_banned_too() {
    let host = Sandbox::enter();
    let (internet, _listener) = (Internet::new(&host), listen(22));
    let daemon = start(&host, &example("web"), "");
    // The first SYN-ACK of each connection is lost. A challenge has no options.
    internet.clients.run(|| {
        sh("nft 'table ip far { set seen { type inet_service; flags dynamic; }; chain in { type filter hook input priority 0; \
            tcp dport != @seen tcp option maxseg exists add @seen { tcp dport } drop; }; }'");
        let attempt = |_| connect(Some(Family::V4.client(1)), (Family::V4.server(), 22), Duration::from_secs(3)).is_ok();
        assert!(in_parallel(30, attempt).into_iter().filter(|&connected| connected).count() <= 15);
    });
    assert_eq!(daemon.status()["bans"]["started"], 1);
}
