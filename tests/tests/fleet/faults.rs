use std::time::{Duration, Instant};

use ratelimit_tests::{
    Sandbox, eventually,
    fleet::{KEYS, Node, Redis},
    frames::udp,
    sh,
};
use rustix::process::Signal;

use crate::{CLUSTER, PATIENT, gate};

const LOST: &str = "Redis is unavailable (";

fn config(cluster: &str) -> String {
    let rules = "rate = '5/h'\n[[rule]]\nname = 'default'\nrate = '50/h'\nshared = true";
    format!("interfaces = 'IFACE'\n{}", gate(rules, cluster))
}

/// With the default timeout, a busy machine may leave some requests to the nodes.
fn await_sharing(nodes: &[Node; 2]) {
    let mut keys = 0..;
    eventually("the gates share", || {
        let key = format!("{:?}-{:?}", Instant::now(), keys.next());
        nodes.iter().map(|node| node.client().admitted("api", &key, 4)).sum::<usize>() == 5
    });
}

/// Each node enforces alone and says so, and what changed meanwhile is shared once `repair` has run.
fn endure<T>(nodes: &[Node; 2], repair: impl FnOnce() -> T) -> T {
    // Redis is not coming back until `repair`, so an answer shows that the request did not wait for it.
    let by_node = || nodes[0].metric("cluster_gate_decisions_total{by=\"node\"}");
    let before = by_node();
    assert_eq!((nodes[0].client().admitted("api", &format!("waiting-{before}"), 1), by_node()), (1, before + 1));
    let mut lines = Vec::new();
    for node in nodes {
        node.await_metric("cluster_connected", 0);
        lines.push(node.process.log().matches(LOST).count());
        assert_eq!(node.client().admitted("api", "alone", 9), 5);
        assert_eq!(node.program().passed(&udp("203.0.113.9"), 99), 50);
        assert!(node.metric("cluster_gate_decisions_total{by=\"node\"}") >= 5);
        assert!(node.run("status").ok().contains("ALONE"));
    }
    let banned = nodes[0].run("ban 203.0.113.2");
    assert!(banned.stderr.contains("other nodes will hear of this"), "{banned:?}");
    nodes[1].run("unban 203.0.113.1").ok();
    assert_eq!(nodes[1].metric("cluster_unsent_bans").min(1), 1);
    // Long enough for several attempts to connect.
    std::thread::sleep(Duration::from_secs(1));
    for (node, lines) in nodes.iter().zip(lines) {
        assert!(lines > 0 && node.process.log().matches(LOST).count() == lines);
        assert_eq!(node.metric("cluster_outages_total"), lines as u64);
    }

    let repaired = repair();
    for node in nodes {
        node.await_bans(&["203.0.113.0", "203.0.113.2"]);
        node.await_metric("cluster_nodes", 2);
        node.process.await_log("sharing with the fleet has resumed");
    }
    await_sharing(nodes);
    repaired
}

fn sharing(sandbox: &Sandbox, cluster: &str) -> [Node; 2] {
    let nodes = Node::fleet(sandbox, &config(cluster));
    nodes[0].run("ban 203.0.113.0").ok();
    nodes[0].run("ban 203.0.113.1").ok();
    nodes[1].await_bans(&["203.0.113.0", "203.0.113.1"]);
    await_sharing(&nodes);
    nodes
}

#[test]
fn redis_is_killed_and_restarts_empty() {
    let (sandbox, redis) = (Sandbox::enter(), Redis::start());
    let nodes = sharing(&sandbox, CLUSTER);
    assert_eq!(nodes[0].client().admitted("api", "spent", 3), 3);
    drop(redis);
    assert_eq!(nodes[0].client().admitted("api", "spent", 5), 2, "an outage is no new budget");
    let _redis = endure(&nodes, Redis::start);
    Node::start(&sandbox, 3, &config(CLUSTER)).await_bans(&["203.0.113.0", "203.0.113.2"]);
}

#[test]
fn redis_freezes() {
    let (sandbox, redis) = (Sandbox::enter(), Redis::start());
    let nodes = sharing(&sandbox, CLUSTER);
    redis.process.signal(Signal::STOP);
    endure(&nodes, || redis.process.signal(Signal::CONT));
}

#[test]
fn redis_is_cut_off() {
    let sandbox = Sandbox::enter();
    let peer = sandbox.peer(1);
    let _redis = peer.run(Redis::start);
    let nodes = sharing(&sandbox, &CLUSTER.replace("127.0.0.1", "198.18.1.2"));
    peer.run(|| sh("ip route add blackhole 198.18.1.1/32"));
    endure(&nodes, || peer.run(|| sh("ip route delete blackhole 198.18.1.1/32")));
}

#[test]
fn redis_refuses_writes() {
    let (sandbox, redis) = (Sandbox::enter(), Redis::start());
    let nodes = sharing(&sandbox, CLUSTER);
    redis.ask(&["CONFIG", "SET", "maxmemory", "1"]);
    nodes[0].process.await_log("OOM");
    endure(&nodes, || redis.ask(&["CONFIG", "SET", "maxmemory", "0"]));
}

#[test]
fn redis_is_down_at_the_start() {
    let sandbox = Sandbox::enter();
    let nodes = [1, 2].map(|n| Node::start(&sandbox, n, &config(CLUSTER)));
    nodes[0].run("ban 203.0.113.0").ok();
    nodes.iter().for_each(|node| _ = node.run("ban 203.0.113.1").ok());
    endure(&nodes, Redis::start);
}

#[test]
fn a_request_that_redis_is_too_slow_for_is_decided_locally_and_logged() {
    let (sandbox, redis) = (Sandbox::enter(), Redis::start());
    let [node] = Node::fleet(&sandbox, &config(CLUSTER));
    eventually("a request meets the pause", || {
        redis.ask(&["CLIENT", "PAUSE", "300"]);
        node.client().take("api", &format!("{:?}", Instant::now()));
        node.metric("cluster_gate_decisions_total{by=\"node\"}") > 0
    });
    node.process.await_log("had to decide some requests locally (no answer within 70ms)");
}

#[test]
fn a_daemon_starts_and_stops_while_redis_is_frozen() {
    let (sandbox, redis) = (Sandbox::enter(), Redis::start());
    let mut running = Node::start(&sandbox, 1, &config(CLUSTER));
    redis.process.signal(Signal::STOP);
    assert_eq!(running.process.stop(Signal::INT), Some(0));
    let mut starting = Node::start(&sandbox, 2, &config(CLUSTER));
    assert_eq!(starting.client().admitted("api", "k", 9), 5);
    assert_eq!(starting.process.stop(Signal::INT), Some(0));
    assert!(!(running.process.log() + &starting.process.log()).contains("panic"));
}

#[test]
fn a_list_that_redis_loses_while_connected_is_filled_again() {
    let (sandbox, redis) = (Sandbox::enter(), Redis::start());
    let _nodes = sharing(&sandbox, CLUSTER);
    let [bans, log] = ["bans", "bans:log"].map(|name| format!("{KEYS}{name}"));
    for loss in [&["FLUSHALL"][..], &["DEL", &bans], &["DEL", &log]] {
        redis.ask(loss);
        eventually("the list is whole", || redis.ask(&["HLEN", &bans]) == "4" && redis.ask(&["ZCARD", &log]) == "3");
    }
    redis.ask(&["SCRIPT", "FLUSH"]);
    Node::start(&sandbox, 3, &config(CLUSTER)).await_bans(&["203.0.113.0", "203.0.113.1"]);
}

#[test]
fn junk_entries_are_counted_and_skipped() {
    let (sandbox, redis) = (Sandbox::enter(), Redis::start());
    let [node] = Node::fleet(&sandbox, &config(CLUSTER));
    node.run("ban 203.0.113.1").ok();
    let [bans, log, nodes] = ["bans", "bans:log", "nodes"].map(|name| format!("{KEYS}{name}"));
    eventually("Redis has the ban", || redis.ask(&["HLEN", &bans]) == "3");

    let now = redis.ask(&["TIME"]).lines().next().unwrap().parse::<u64>().unwrap() * 1000 + 5000;
    let entry = |at: u64, rest: &str| format!(r#"{{"at":{at},"ban":{{"length":0,"forgiven":0,{rest}}}}}"#);
    let entries = [
        ("manual:203.0.113.1", format!(r#"{{"at":{now}}}"#)),
        ("manual:203.0.113.2", "\u{1b}[2J".into()),
        ("manual:203.0.113.3", entry(2 * now, r#""until":null"#)),
        ("manual:203.0.113.4", entry(now, r#""until":9223372036854775807"#)),
        ("manual:203.0.113.5", "x".repeat(100_000)),
        ("automatic:203.0.113.6", entry(now, r#""until":null"#)),
        ("automatic:203.0.113.7", entry(now, &format!(r#""until":{now},"reason":"a\nb""#))),
        ("manual:nowhere", entry(now, r#""until":null"#)),
        ("manual:203.0.113.8", entry(now, r#""until":null"#)),
    ];
    let append = "redis.call('HSET', KEYS[1], ARGV[1], ARGV[2])
        redis.call('ZADD', KEYS[2], redis.call('HINCRBY', KEYS[1], 'last', 1), ARGV[1])";
    entries.iter().for_each(|(subject, text)| _ = redis.ask(&["EVAL", append, "2", &bans, &log, subject, text]));
    node.await_bans(&["203.0.113.1", "203.0.113.8"]);
    assert!(node.metric("cluster_junk_total") >= 8);

    // Junk does not stand in the way of a real ban, even if it claims to be newer.
    node.run("ban 203.0.113.3").ok();
    eventually("it is replaced", || redis.ask(&["HGET", &bans, "manual:203.0.113.3"]) != entries[2].1);
    let before = node.metric("cluster_junk_total");
    redis.ask(&["ZADD", &nodes, "inf", "stray", &now.to_string(), "{"]);
    eventually("stray nodes are counted", || node.metric("cluster_junk_total") >= before + 2);
    node.await_metric("cluster_nodes", 1);
}

#[test]
fn every_key_recovers_from_being_overwritten() {
    let (sandbox, redis) = (Sandbox::enter(), Redis::start());
    let nodes = sharing(&sandbox, &format!("{CLUSTER}{PATIENT}"));
    let junk = || nodes.iter().map(|node| node.metric("cluster_junk_total")).sum::<u64>();
    for (round, overwrite) in ["SET", "LPUSH"].into_iter().enumerate() {
        let (key, frame) = (format!("k{round}"), udp(format!("198.51.100.{round}")));
        nodes[0].client().take("api", &key);
        nodes[0].program().passed(&frame, 20);
        eventually("the source is reported", || redis.keys("*packets*").len() > round);
        let before = junk();
        let spoil = "for _, key in ipairs(redis.call('KEYS', '*')) do
            redis.call('DEL', key) redis.call(ARGV[1], key, 'junk') end";
        redis.ask(&["EVAL", spoil, "0", overwrite]);

        assert_eq!(nodes.iter().map(|node| node.client().admitted("api", &key, 4)).sum::<usize>(), 5);
        assert_eq!(nodes[1].program().passed(&frame, 20), 20);
        // The list of nodes, the ban list, the gate's key and the source's.
        eventually("all is counted", || junk() >= before + 4);
    }
    Node::start(&sandbox, 3, &config(CLUSTER)).await_bans(&["203.0.113.0", "203.0.113.1"]);
}

#[test]
fn a_damaged_journal_does_not_stop_a_node() {
    let (sandbox, _redis) = (Sandbox::enter(), Redis::start());
    let _nodes = sharing(&sandbox, CLUSTER);
    std::fs::write("/var/lib/ratelimit/n3.fleet.json", "{\"version\":1,").unwrap();
    let node = Node::start(&sandbox, 3, &config(CLUSTER));
    node.await_bans(&["203.0.113.0", "203.0.113.1"]);
    node.process.await_log("ignoring /var/lib/ratelimit/n3.fleet.json");
}
