use ratelimit_tests::{
    Sandbox, eventually,
    fleet::{KEYS, Node, Redis},
    frames::udp,
    sh,
};
use rustix::process::Signal;
use serde_json::json;

use crate::{CLUSTER, xdp};

const BANNING: &str = "[[rule]]\nname = 'flood'\nrate = '5/h'\nban = { after = 3, for = '10m' }\n";

fn seconds_left(node: &Node) -> u64 {
    node.run("bans --json").json()[0]["expires_in_seconds"].as_u64().unwrap()
}

#[test]
fn bans_and_unbans_reach_every_kernel_with_the_next_exchange() {
    let (sandbox, _redis) = (Sandbox::enter(), Redis::start());
    let nodes = Node::fleet::<3>(&sandbox, &(xdp() + BANNING));
    let programs = nodes.each_ref().map(Node::program);
    // In calls to Redis, as time depends on the machine: one under way, one that brings the ban, the next, and others.
    let assert_it_spreads = |from: usize, source: &str| {
        assert!(nodes[from].banned().iter().any(|each| each == source));
        nodes[from].await_metric("cluster_unsent_bans", 0);
        for node in [from, (from + 1) % 3, (from + 2) % 3].map(|index| &nodes[index]) {
            let calls = node.metric("cluster_calls_total");
            eventually("it has been to Redis", || node.metric("cluster_calls_total") >= calls + 6);
            assert!(node.banned().iter().any(|each| each == source));
        }
    };
    nodes[0].run("ban 2001:db8:1::/48").ok();
    assert_it_spreads(0, "2001:db8:1::/48");
    assert!(programs.iter().all(|program| !program.passes(&udp("2001:db8:1::9"))));
    assert_eq!(programs[1].passed(&udp("203.0.113.0"), 8), 5);
    assert_it_spreads(1, "203.0.113.0");
    assert!(!programs[2].passes(&udp("203.0.113.0")));

    // Any node can lift a ban, of either kind.
    nodes[2].run("unban 2001:db8::/32").ok();
    nodes[0].run("unban 203.0.113.0/24").ok();
    nodes.iter().for_each(|node| node.await_bans(&[]));
    assert!(programs.iter().all(|program| program.passes(&udp("2001:db8:1::9"))));
    assert!(programs[2].passes(&udp("203.0.113.0")));
}

#[test]
fn backoff_continues_on_another_node() {
    let (sandbox, _redis) = (Sandbox::enter(), Redis::start());
    let [first, second] = Node::fleet(&sandbox, &(xdp() + &BANNING.replace("10m", "2s")));
    first.program().passed(&udp("203.0.113.1"), 8);
    second.await_bans(&["203.0.113.1"]);
    assert_eq!(second.run("bans --json").json()[0]["reason"], "rule flood");
    second.await_bans(&[]);
    eventually("the second ban starts", || !second.program().passes(&udp("203.0.113.1")) && second.banned().len() == 1);
    second.process.await_log("banned 203.0.113.1 for 4s");
}

#[test]
fn a_nodes_own_allow_list_wins_and_is_not_shared() {
    let (sandbox, _redis) = (Sandbox::enter(), Redis::start());
    let strict = Node::start(&sandbox, 1, &xdp());
    let lenient = Node::start(&sandbox, 2, &format!("allow = '203.0.113.1'\n{}", xdp()));
    lenient.run("allow 203.0.113.2").ok();
    strict.run("ban 203.0.113.0/24").ok();
    lenient.await_bans(&["203.0.113.0/24"]);
    let passes = |node: &Node| [1, 2, 3].map(|host| node.program().passes(&udp(format!("203.0.113.{host}"))));
    assert_eq!((passes(&strict), passes(&lenient)), ([false; 3], [true, true, false]));
}

#[test]
fn a_node_that_was_away_catches_up_and_brings_nothing_back() {
    let (sandbox, redis) = (Sandbox::enter(), Redis::start());
    let config = xdp() + BANNING;
    let [mut here, mut away] = Node::fleet(&sandbox, &config);
    away.run("ban 203.0.113.1").ok();
    away.run("ban 203.0.113.2").ok();
    away.program().passed(&udp("203.0.113.3"), 8);
    here.await_bans(&["203.0.113.1", "203.0.113.2", "203.0.113.3"]);
    away.process.stop(Signal::KILL);

    // The lifting has to outlive both Redis and the daemon that made it.
    drop(redis);
    here.run("unban 203.0.113.1").ok();
    here.run("unban 203.0.113.3").ok();
    here.run("ban 203.0.113.4 --for 1h").ok();
    here.process.stop(Signal::KILL);
    let _redis = Redis::start();
    let away = Node::start(&sandbox, 2, &config);
    assert_eq!(away.banned(), ["203.0.113.1", "203.0.113.2", "203.0.113.3"]);
    let (here, new) = (Node::start(&sandbox, 1, &config), Node::start(&sandbox, 3, &config));
    for node in [&here, &away, &new] {
        node.await_bans(&["203.0.113.2", "203.0.113.4"]);
        let passes = [1, 2, 4].map(|host| node.program().passes(&udp(format!("203.0.113.{host}"))));
        assert_eq!(passes, [true, false, false]);
    }
}

#[test]
fn a_host_that_joins_shares_its_stored_bans_unless_the_fleet_has_lifted_them() {
    let (sandbox, _redis) = (Sandbox::enter(), Redis::start());
    let mut alone = Node::start(&sandbox, 2, "interfaces = 'IFACE'");
    alone.run("ban 203.0.113.1").ok();
    alone.run("ban 203.0.113.2").ok();
    assert_eq!(alone.status()["cluster"], json!(null));
    assert!(!alone.metrics().contains("cluster"));
    alone.process.stop(Signal::INT);

    let member = Node::start(&sandbox, 1, &xdp());
    member.run("ban 203.0.113.1").ok();
    member.run("unban 203.0.113.1").ok();
    member.await_metric("cluster_unsent_bans", 0);
    let joined = Node::start(&sandbox, 2, &xdp());
    [joined, member].iter().for_each(|node| node.await_bans(&["203.0.113.2"]));
}

#[test]
fn a_list_of_many_pages_arrives_whole() {
    let (sandbox, redis) = (Sandbox::enter(), Redis::start());
    let entries = (0..5000).map(|n| json!({ "kind": "ban", "source": format!("10.0.{}.{}", n / 256, n % 256) }));
    let stored = json!({ "version": 1, "saved_at": 0, "entries": Vec::from_iter(entries) });
    std::fs::create_dir("/var/lib/ratelimit").unwrap();
    std::fs::write("/var/lib/ratelimit/n1.json", stored.to_string()).unwrap();
    let [first, second] = Node::fleet(&sandbox, &xdp());
    second.await_metric("bans{kind=\"manual\"}", 5000);
    assert!(!second.program().passes(&udp("10.0.19.135")));
    second.run("unban 10.0.0.0/20").ok();
    first.await_metric("bans{kind=\"manual\"}", 5000 - 4096);
    assert_eq!(redis.ask(&["HLEN", &format!("{KEYS}bans")]), "5002");
}

#[test]
fn an_ended_ban_leaves_redis() {
    let (sandbox, redis) = (Sandbox::enter(), Redis::start());
    let node = Node::start(&sandbox, 1, &xdp());
    node.run("ban 203.0.113.1 --for 3s").ok();
    let sizes = || {
        [("HLEN", ""), ("ZCARD", ":log"), ("ZCARD", ":expiry")]
            .map(|(command, key)| redis.ask(&[command, &format!("{KEYS}bans{key}")]))
    };
    eventually("Redis has the ban", || sizes() == ["3", "2", "2"]);
    eventually("Redis has forgotten it", || sizes() == ["2", "1", "1"]);
}

#[test]
fn clocks_need_not_agree() {
    let (sandbox, _redis) = (Sandbox::enter(), Redis::start());
    let [ahead, behind] = [(1, "+400d"), (2, "-400d")].map(|(n, skew)| Node::with_clock(&sandbox, n, &xdp(), skew));
    for (from, to) in [(&ahead, &behind), (&behind, &ahead)] {
        from.run("ban 203.0.113.1 --for 1h").ok();
        to.await_bans(&["203.0.113.1"]);
        assert!((3500..=3601).contains(&seconds_left(to)));
        let stored = |n| {
            let text = std::fs::read(format!("/var/lib/ratelimit/n{n}.json")).ok()?;
            serde_json::from_slice::<serde_json::Value>(&text).unwrap()["entries"][0]["until"].as_u64()
        };
        eventually("both have stored it", || stored(1).and(stored(2)).is_some());
        assert_eq!((stored(1).unwrap() - stored(2).unwrap() + 60_000) / 86_400_000, 800, "the clocks differ");
        to.run("unban 203.0.113.1").ok();
        from.await_bans(&[]);
    }
    ahead.await_metric("cluster_nodes", 2);
}

#[test]
fn a_dry_run_follows_the_fleet_and_changes_nothing_in_it() {
    let (sandbox, _redis) = (Sandbox::enter(), Redis::start());
    let real = Node::start(&sandbox, 1, &xdp());
    let dry_node = Node::start(&sandbox, 2, &format!("dry_run = true\n{}{BANNING}", xdp()));
    let dry_rule = Node::start(&sandbox, 3, &format!("{}{BANNING}dry_run = true", xdp()));
    real.run("ban 203.0.113.1").ok();
    dry_node.await_bans(&["203.0.113.1"]);
    assert!(dry_node.program().passes(&udp("203.0.113.1")));
    assert_eq!(dry_node.count(&[("verdict", "would_drop"), ("reason", "banned")]), 1);

    dry_node.run("unban 203.0.113.1").ok();
    dry_node.run("ban 203.0.113.2").ok();
    dry_node.program().passed(&udp("203.0.113.3"), 8);
    dry_rule.program().passed(&udp("203.0.113.4"), 8);
    dry_node.await_bans(&["203.0.113.2", "203.0.113.3"]);
    dry_rule.await_bans(&["203.0.113.1", "203.0.113.4"]);
    // Two changes in turn take longer to arrive than anything before them would.
    for source in ["203.0.113.8", "203.0.113.9"] {
        dry_rule.run(&format!("ban {source}")).ok();
        eventually("it arrives", || [&real, &dry_node].iter().all(|node| node.banned().contains(&source.into())));
    }
    assert_eq!(real.banned(), ["203.0.113.1", "203.0.113.8", "203.0.113.9"]);
    assert!(!sh("find /var/lib -name 'n2.*' -exec cat {} +").contains("203.0.113"));
}

#[test]
fn status_lists_the_live_nodes() {
    let (sandbox, _redis) = (Sandbox::enter(), Redis::start());
    let [first, mut second, mut third] = [(1, "ams"), (2, "fra"), (3, "fra")]
        .map(|(n, name)| Node::start(&sandbox, n, &format!("[gate]\nlisten = 'GATE'\n{CLUSTER}node = '{name}'")));
    first.await_metric("cluster_nodes", 3);
    let words = first.run("status").ok();
    assert!(words.contains("3 live: ams (this one), fra, fra") && words.contains("Redis at 127.0.0.1:6379"), "{words}");
    second.process.stop(Signal::KILL);
    assert_eq!(third.process.stop(Signal::TERM), Some(0));
    first.await_metric("cluster_nodes", 1);
    let cluster = &first.status()["cluster"];
    assert_eq!((&cluster["nodes"][0]["name"], &cluster["connected"]), (&json!("ams"), &json!(true)));
}
