use std::time::{Duration, Instant};

use ratelimit_tests::{
    Sandbox, eventually,
    fleet::{KEYS, Node, Redis, at_once},
    frames::udp,
};
use rustix::process::Signal;

use crate::{CLUSTER, PATIENT, gate};

fn config(rule: &str) -> String {
    gate(rule, &format!("{CLUSTER}{PATIENT}"))
}

/// `start` is given the keys of the rule `api`, and further rules.
pub fn exactly_the_limit_of_each_algorithm(start: impl Fn(&str) -> [Node; 3]) {
    let algorithms = ["token-bucket", "leaky-bucket", "fixed-window", "sliding-window", "sliding-log"];
    let rules = algorithms.map(|algorithm| {
        let burst = if algorithm == "leaky-bucket" { "burst = 250" } else { "" };
        format!("[[gate.rule]]\nname = '{algorithm}'\nkey = 'header:K'\nrate = '250/31d'\nalgorithm = '{algorithm}'\n{burst}\n")
    });
    let nodes = start(&format!("rate = '1/s'\n{}", rules.concat()));
    for algorithm in algorithms {
        let admitted = at_once(&nodes, 100, |_, client| client.admitted(algorithm, "sk-live-1", 6));
        assert_eq!(admitted.iter().sum::<usize>(), 250, "{algorithm}");
    }
}

#[test]
fn three_gates_and_a_hundred_clients_get_exactly_the_limit() {
    let (sandbox, redis) = (Sandbox::enter(), Redis::start());
    exactly_the_limit_of_each_algorithm(|rules| Node::fleet(&sandbox, &config(rules)));
    assert_eq!(redis.keys(&format!("{KEYS}gate:*")).len(), 5);
    for key in redis.keys("*") {
        assert!(redis.ask(&["PTTL", &key]).parse::<i64>().unwrap() > 0, "{key} does not expire");
        assert!(!key.contains("sk-live"));
    }
}

#[test]
fn a_key_known_to_be_refused_costs_no_round_trip() {
    let (sandbox, redis) = (Sandbox::enter(), Redis::start());
    let [first, second] = Node::fleet(&sandbox, &config("rate = '5/h'"));
    assert_eq!(first.client().admitted("api", "k", 3), 3);
    redis.ask(&["SCRIPT", "FLUSH"]);
    assert_eq!(second.client().take("api", "k")["remaining"], 1);
    assert_eq!(second.client().admitted("api", "k", 500), 1);
    assert_eq!(second.metric("cluster_gate_decisions_total{by=\"redis\"}"), 3);
    let retry_after = first.client().take("api", "k")["retry_after"].as_f64().unwrap();
    assert!((600.0..=720.0).contains(&retry_after), "{retry_after}");
}

#[test]
fn a_request_that_one_rule_refuses_spends_nothing_in_the_others() {
    let (sandbox, _redis) = (Sandbox::enter(), Redis::start());
    let rules = "rate = '2/h'\n[[gate.rule]]\nname = 'by {address}: 100%'\nkey = 'ip'\nrate = '5/h'";
    let nodes = Node::fleet::<3>(&sandbox, &config(rules));
    let admitted = |key| nodes.iter().filter(|node| node.client().check("203.0.113.1", key)).count();
    assert_eq!(["a", "a", "b", "c"].map(admitted), [2, 0, 2, 1]);
    assert_eq!(nodes[0].client().admitted("api", "c", 2), 1);
}

#[test]
fn a_rule_can_stay_local() {
    let (sandbox, redis) = (Sandbox::enter(), Redis::start());
    let nodes = Node::fleet::<2>(&sandbox, &config("rate = '5/h'\nshared = false"));
    assert_eq!(nodes.each_ref().map(|node| node.client().admitted("api", "k", 9)), [5, 5]);
    assert_eq!(redis.keys("*gate*"), [""; 0]);
}

#[test]
fn delayed_requests_form_one_queue() {
    let (sandbox, _redis) = (Sandbox::enter(), Redis::start());
    let rule = "rate = '5/s'\nalgorithm = 'leaky-bucket'\nover = 'delay'\nmax_delay = '5s'";
    let nodes = Node::fleet::<3>(&sandbox, &config(rule));
    let start = Instant::now();
    assert_eq!(at_once(&nodes, 6, |_, client| client.admitted("api", "k", 1)), [1; 6]);
    assert!(start.elapsed() >= Duration::from_secs(1));
}

#[test]
fn a_key_that_one_gate_bans_is_banned_at_every_gate() {
    let (sandbox, redis) = (Sandbox::enter(), Redis::start());
    let config = config("rate = '1/s'\nban = { after = 2, for = '1h' }");
    let [first, second] = Node::fleet(&sandbox, &config);
    eventually("the key is banned", || first.client().take("api", "sk-live-1")["retry_after"].as_f64() > Some(3000.0));
    second.await_metric("gate_bans{rule=\"api\"}", 1);
    assert!(!redis.ask(&["HGETALL", &format!("{KEYS}bans")]).contains("sk-live"));

    drop(redis);
    let _redis = Redis::start();
    let late = Node::start(&sandbox, 3, &config);
    late.await_metric("gate_bans{rule=\"api\"}", 1);
    assert!(late.client().take("api", "sk-live-1")["retry_after"].as_f64() > Some(3000.0));
    assert_eq!(late.client().admitted("api", "other", 1), 1);
}

#[test]
fn an_address_that_a_gate_bans_is_dropped_by_another_nodes_kernel() {
    let (sandbox, _redis) = (Sandbox::enter(), Redis::start());
    let rules =
        "rate = '9/s'\n[[gate.rule]]\nname = 'login'\nkey = 'ip'\nrate = '1/h'\nban = { after = 2, for = '1h' }";
    let (gate, edge) = (Node::start(&sandbox, 1, &config(rules)), Node::start(&sandbox, 2, &crate::xdp()));
    assert_eq!([(); 3].map(|()| gate.client().check("203.0.113.1", "k")), [true, false, false]);
    edge.await_bans(&["203.0.113.1"]);
    assert!(!edge.program().passes(&udp("203.0.113.1")));

    edge.run("ban 203.0.113.2").ok();
    gate.await_bans(&["203.0.113.1", "203.0.113.2"]);
    assert!(!gate.client().check("203.0.113.2", "k"));
}

#[test]
fn an_answer_that_comes_too_late_still_stops_the_keys_next_requests() {
    let (sandbox, redis) = (Sandbox::enter(), Redis::start());
    let (prompt, hasty) = (config("rate = '50/h'"), gate("rate = '50/h'", CLUSTER));
    let [prompt, hasty] = [(1, prompt), (2, hasty)].map(|(n, config)| Node::start(&sandbox, n, &config));
    let while_frozen = |key: &str, count| {
        redis.process.signal(Signal::STOP);
        let admitted = hasty.client().admitted("api", key, count);
        redis.process.signal(Signal::CONT);
        admitted
    };
    // A busy machine can turn a pause into an outage, which loses the answer.
    eventually("a late answer is heeded", || {
        [&prompt, &hasty].iter().for_each(|node| node.await_metric("cluster_connected", 1));
        let key = format!("{:?}", Instant::now());
        assert_eq!((prompt.client().admitted("api", &key, 50), while_frozen(&key, 1)), (50, 1));
        std::thread::sleep(Duration::from_millis(100));
        while_frozen(&key, 2) == 0
    });
}
