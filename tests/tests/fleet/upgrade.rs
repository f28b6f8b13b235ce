//! A rolling upgrade, during which nodes of the last release and of this one form one fleet.

use ratelimit_tests::{
    Sandbox,
    fleet::{Node, Redis, at_once},
    release,
};
use rustix::process::Signal;

use crate::{
    CLUSTER, PATIENT,
    access::{self, assert_share},
    gate,
    gate::exactly_the_limit_of_each_algorithm,
};

fn released(sandbox: &Sandbox, n: u16, config: &str) -> Node {
    Node::spawn(n, release::command("").args(Node::command(sandbox, n, config).get_args()))
}

#[test]
fn old_and_new_gates_admit_exactly_the_limit_between_them() {
    let (sandbox, _redis) = (Sandbox::enter(), Redis::start());
    exactly_the_limit_of_each_algorithm(|rules| {
        let config = gate(rules, &format!("{CLUSTER}{PATIENT}"));
        let nodes = [released(&sandbox, 1, &config), Node::start(&sandbox, 2, &config), released(&sandbox, 3, &config)];
        nodes.iter().for_each(|node| node.await_metric("cluster_nodes", 3));
        nodes
    });
}

#[test]
fn budgets_and_bans_are_shared_both_ways_and_outlast_the_upgrade() {
    let (sandbox, redis) = (Sandbox::enter(), Redis::start());
    let banning = "[[gate.rule]]\nname = 'login'\nkey = 'app'\nrate = '1/h'\nban = { after = 1, for = '1d' }";
    let config = access::config(&format!("redis = '127.0.0.1'\n{banning}"));
    let mut nodes = [released(&sandbox, 1, &config), Node::start(&sandbox, 2, &config)];
    for (n, from, to) in [(1, &nodes[0], &nodes[1]), (2, &nodes[1], &nodes[0])] {
        assert_share(from, to, n);
        assert_eq!(from.client().admitted("login", &format!("user-{n}"), 2), 1);
        to.await_metric("gate_bans{rule=\"login\"}", n.into());
    }
    nodes[0].run("unban 203.0.113.2").ok();
    nodes[1].await_bans(&["203.0.113.1"]);
    assert_eq!(at_once(&nodes, 2, |_, client| client.admitted("api", "k", 2)), [2, 2]);
    nodes.iter().for_each(|node| assert_eq!(node.metric("cluster_junk_total"), 0));

    nodes[0].process.stop(Signal::TERM);
    nodes[0] = Node::start(&sandbox, 1, &config);
    assert_eq!(nodes[0].client().admitted("api", "k", 9), 1);
    nodes[0].await_metric("gate_bans{rule=\"login\"}", 2);
    // Only the upgraded node can fill the list again.
    nodes[1].process.stop(Signal::TERM);
    redis.ask(&["FLUSHALL"]);
    let joining = released(&sandbox, 3, &config);
    [&nodes[0], &joining].iter().for_each(|node| node.await_bans(&["203.0.113.1"]));
}
