//! Gates that share through real Memcached servers.

use std::time::{Duration, Instant, UNIX_EPOCH};

use ratelimit_tests::{
    Sandbox, eventually,
    fleet::{KEYS, Node, at_once},
    memcached::Memcached,
    sh,
};
use rustix::process::Signal;

use crate::{PATIENT, gate, gate::exactly_the_limit_of_each_algorithm};

const ONE: &str = "[cluster]\nmemcached = '127.0.0.1'\n";
const TWO: &str = "[cluster]\nmemcached = ['127.0.0.1:11211', '127.0.0.1:11212']\n";
const LOCAL_DECISIONS: &str = "cluster_gate_decisions_total{by=\"node\"}";

fn two_servers() -> [Memcached; 2] {
    [11211, 11212].map(|port| Memcached::start(port, ""))
}

fn gates<const COUNT: usize>(sandbox: &Sandbox, config: &str) -> [Node; COUNT] {
    let nodes = std::array::from_fn(|index| Node::start(sandbox, index as u16 + 1, config));
    nodes.iter().for_each(|node| node.await_metric("cluster_connected", 1));
    nodes
}

fn patient(rule: &str, cluster: &str) -> String {
    gate(rule, &format!("{cluster}{PATIENT}"))
}

#[track_caller]
fn admitted<const COUNT: usize>(nodes: &[Node; COUNT], key: &str, each: usize) -> [usize; COUNT] {
    nodes.each_ref().map(|node| node.client().admitted("api", key, each))
}

#[test]
fn three_gates_and_a_hundred_clients_get_exactly_the_limit() {
    let (sandbox, servers) = (Sandbox::enter(), two_servers());
    exactly_the_limit_of_each_algorithm(|rules| gates(&sandbox, &patient(rules, TWO)));
    let keys = Vec::from_iter(servers.iter().flat_map(Memcached::keys));
    let now = UNIX_EPOCH.elapsed().unwrap().as_secs() as i64;
    assert_eq!(keys.len(), 5);
    for (key, expiry) in keys {
        assert!(key.starts_with(&format!("{KEYS}gate:")) && !key.contains("sk-live"), "{key}");
        assert!((now..now + 63 * 86_400).contains(&expiry), "{key} expires at {expiry}");
    }
}

#[test]
fn racing_requests_spend_in_all_of_their_rules_or_in_none() {
    let (sandbox, _servers) = (Sandbox::enter(), two_servers());
    let rules = "rate = '150/31d'
        [[gate.rule]]\nname = 'address'\nrate = '250/31d'\nalgorithm = 'sliding-log'
        [[gate.rule]]\nname = 'all: 100% \"of them\"'\nkey = 'global'\nrate = '1000/31d'";
    let nodes = gates::<3>(&sandbox, &patient(rules, TWO));
    // One address runs out first, and then every key does.
    let address = |n: usize| format!("203.0.113.{}", [0, 0, 0, 1, 2][n % 5]);
    let key = |n: usize| format!("k{}", n % 4);
    let counts = at_once(&nodes, 60, |n, client| (0..40).filter(|_| client.check(&address(n), &key(n))).count());
    let spent = |by: &dyn Fn(usize) -> String, value: String| -> usize {
        counts.iter().enumerate().filter(|&(n, _)| by(n) == value).map(|(_, count)| count).sum()
    };
    assert_eq!([0, 1, 2, 3].map(|n| spent(&key, key(n))), [150; 4]);
    let mut client = nodes[0].client();
    for n in [0, 3, 4] {
        assert_eq!(client.admitted("address", &address(n), 250), 250 - spent(&address, address(n)));
    }
    assert_eq!(client.take("all: 100% \"of them\"", "-")["remaining"], 1000 - 600 - 1);
    nodes.iter().for_each(|node| assert_eq!(node.metric(LOCAL_DECISIONS), 0));
}

#[test]
fn keys_spread_over_the_servers_and_one_that_dies_costs_only_its_own() {
    let (sandbox, [first, second]) = (Sandbox::enter(), two_servers());
    let reversed = "[cluster]\nmemcached = ['127.0.0.1:11212', '127.0.0.1']\n";
    let nodes =
        [(1, TWO), (2, reversed)].map(|(n, cluster)| Node::start(&sandbox, n, &patient("rate = '2/h'", cluster)));
    nodes.iter().for_each(|node| node.await_metric("cluster_connected", 1));
    let keys = || (0..60).map(|n| format!("k{n}"));
    keys().for_each(|key| assert_eq!(nodes[0].client().admitted("api", &key, 1), 1));
    let on_first = first.keys().len();
    assert!((20..=40).contains(&on_first) && on_first + second.keys().len() == 60, "{on_first}");

    drop(second);
    nodes[1].await_metric("cluster_connected", 0);
    let shared = keys().filter(|key| nodes[1].client().admitted("api", key, 3) == 1).count();
    assert_eq!(shared, on_first);
    let status = nodes[1].run("status").ok();
    assert!(status.contains("at 127.0.0.1:11211, but ALONE for the keys of the others (127.0.0.1:11212: "), "{status}");
}

#[test]
fn a_gate_enforces_alone_while_memcached_is_down_or_frozen_and_says_so() {
    let sandbox = Sandbox::enter();
    let nodes = [1, 2].map(|n| Node::start(&sandbox, n, &gate("rate = '5/h'", ONE)));
    let is_alone = |key| {
        assert_eq!(admitted(&nodes, key, 9), [5, 5]);
        for node in &nodes {
            node.await_metric("cluster_connected", 0);
            node.process.await_log("Memcached is unavailable (127.0.0.1:11211: ");
            assert!(node.run("status").ok().contains("ALONE, as Memcached"));
        }
    };
    // With the default timeout, a busy machine may leave some requests to the nodes.
    let await_sharing =
        || eventually("the gates share", || admitted(&nodes, &format!("{:?}", Instant::now()), 4) == [4, 1]);
    is_alone("down");
    let memcached = Memcached::start(11211, "");
    await_sharing();
    memcached.process.signal(Signal::STOP);
    is_alone("frozen");
    memcached.process.signal(Signal::CONT);
    await_sharing();
    assert!(!nodes[0].run("status").ok().contains("ALONE"));

    eventually("a request meets a pause", || {
        let before = nodes[0].metric(LOCAL_DECISIONS);
        memcached.process.signal(Signal::STOP);
        nodes[0].client().take("api", &format!("{:?}", Instant::now()));
        memcached.process.signal(Signal::CONT);
        assert!(nodes[0].metric(LOCAL_DECISIONS) > before);
        nodes[0].process.log().contains("had to decide some requests locally (no answer within 70ms)")
    });
}

#[test]
fn a_budget_that_memcached_forgets_is_not_handed_out_again() {
    let sandbox = Sandbox::enter();
    let small = "-m 2 -I 512k -o no_lru_maintainer";
    let mut memcached = Memcached::start(11211, small);
    let nodes = gates::<2>(&sandbox, &patient("rate = '5/h'", ONE));
    for (count, fault) in (1..).zip(["flush", "evict", "restart"]) {
        assert_eq!(nodes[0].client().admitted("api", fault, 3), 3);
        let key_length = memcached.keys()[0].0.len();
        let filler = |n| format!("set {n:0key_length$} 0 0 56 noreply\r\n{:56}\r\n", "");
        match fault {
            "flush" => drop(memcached.ask("flush_all")),
            "evict" => drop(memcached.ask((0..40_000).map(filler).collect::<String>() + "version")),
            _ => {
                drop(memcached);
                nodes.iter().for_each(|node| node.await_metric("cluster_connected", 0));
                memcached = Memcached::start(11211, small);
                nodes.iter().for_each(|node| node.await_metric("cluster_connected", 1));
            }
        }
        assert_eq!((nodes[0].client().admitted("api", fault, 1), nodes[1].client().admitted("api", fault, 9)), (1, 1));
        assert_eq!(nodes[0].metric("cluster_lost_budgets_total"), count, "{fault}");
    }
    nodes[0].process.await_log("Memcached has lost budgets");
    eventually("status says so", || nodes[0].run("status").ok().contains("budgets recently lost"));
    assert_eq!(nodes[1].metric("cluster_lost_budgets_total"), 0);
}

#[test]
fn junk_is_replaced_and_what_a_dead_gate_left_pending_counts_as_spent() {
    let (sandbox, memcached) = (Sandbox::enter(), Memcached::start(11211, ""));
    let [first, second] = gates(&sandbox, &patient("rate = '50/h'", ONE));
    assert_eq!(first.client().admitted("api", "k", 3), 3);
    let key = &memcached.keys()[0].0;
    let found = memcached.ask(format!("get {key}"));
    let value = &found[found.len() - 63..][..56];
    let set = |flags: u32, value: &[u8]| {
        let line = format!("set {key} {flags} 0 {}\r\n", value.len());
        assert_eq!(memcached.ask([line.as_bytes(), value].concat()), b"STORED\r\n");
    };
    set(1, value);
    assert_eq!(second.client().take("api", "k")["remaining"], 46);

    for (count, (flags, junk)) in
        (1..).zip([(0, &b""[..]), (0, &[0; 56]), (0, &[255; 56]), (0, &value[..48]), (7, value)])
    {
        set(flags, junk);
        assert_eq!(second.client().take("api", "k")["remaining"], 46 - count);
        assert_eq!(second.metric("cluster_junk_total"), count);
    }
}

#[test]
fn gates_whose_clocks_are_hours_apart_share_one_budget() {
    let (sandbox, _memcached) = (Sandbox::enter(), Memcached::start(11211, ""));
    let config = patient("rate = '6/h'", ONE);
    let nodes = [(1, "+0"), (2, "+5h"), (3, "-5h")].map(|(n, shift)| Node::with_clock(&sandbox, n, &config, shift));
    nodes.iter().for_each(|node| node.await_metric("cluster_connected", 1));
    assert_eq!([admitted(&nodes, "k", 1), admitted(&nodes, "k", 2)], [[1, 1, 1], [2, 1, 0]]);
}

#[test]
fn a_new_rate_keeps_what_was_spent() {
    let (sandbox, _memcached) = (Sandbox::enter(), Memcached::start(11211, ""));
    let [node] = gates(&sandbox, &patient("rate = '1/s'", ONE));
    for (algorithm, left) in [("token-bucket", 2), ("fixed-window", 7), ("sliding-window", 7), ("sliding-log", 7)] {
        for (rate, count, expected) in [("5/30d", 3, 3), ("10/31d", 20, left)] {
            Node::command(&sandbox, 1, &patient(&format!("rate = '{rate}'\nalgorithm = '{algorithm}'"), ONE));
            node.run("reload").ok();
            assert_eq!(node.client().admitted("api", "k", count), expected, "{algorithm} at {rate}");
        }
    }
}

#[test]
fn delayed_requests_form_one_queue() {
    let (sandbox, _memcached) = (Sandbox::enter(), Memcached::start(11211, ""));
    let rule = "rate = '5/s'\nalgorithm = 'leaky-bucket'\nover = 'delay'\nmax_delay = '5s'";
    let (nodes, start) = (gates::<3>(&sandbox, &patient(rule, ONE)), Instant::now());
    assert_eq!(at_once(&nodes, 6, |_, client| client.admitted("api", "k", 1)), [1; 6]);
    assert!(start.elapsed() >= Duration::from_secs(1));
}

#[test]
fn a_ban_stays_on_its_node_and_the_command_says_so() {
    let (sandbox, _memcached) = (Sandbox::enter(), Memcached::start(11211, ""));
    let nodes = gates::<2>(&sandbox, &patient("rate = '5/h'", ONE));
    assert!(nodes[0].run("ban 203.0.113.1").stderr.contains("only on this node"));
    assert_eq!(nodes.each_ref().map(|node| node.client().check("203.0.113.1", "k")), [false, true]);
    assert_eq!(nodes[0].metric("cluster_unsent_bans"), 0);
}

#[test]
fn the_connection_passes_every_list_and_a_server_that_cannot_swap_is_named() {
    let sandbox = Sandbox::enter();
    let peer = sandbox.peer(1);
    let _memcached = peer.run(|| Memcached::start(11211, "-C"));
    let config = gate("rate = '5/h'", &ONE.replace("127.0.0.1", "198.18.1.2"));
    let [node] = gates(&sandbox, &format!("interfaces = 'd1'\ndeny = '0.0.0.0/0'\n{config}"));
    sh("! ping -c 1 -W 0.2 198.18.1.2");
    assert_eq!(node.client().admitted("api", "k", 9), 5);
    node.process.await_log("start it without -C");
}
