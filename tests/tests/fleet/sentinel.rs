//! Real Sentinels, and real failovers.

use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};

use ratelimit_tests::{
    Sandbox, eventually,
    fleet::{Node, Redis},
};

use crate::access::{PASSWORD, assert_secret, assert_share, certificates, config};

fn uses(node: &Node, port: u16) -> bool {
    node.status()["cluster"]["redis"] == format!("127.0.0.1:{port}")
}

/// On ports 6379 and 6380, and in step.
fn primary_and_replica() -> [Redis; 2] {
    let start = |port, role| {
        let settings = format!("--requirepass {PASSWORD} --masterauth {PASSWORD} --repl-diskless-sync-delay 0");
        Redis::with(&format!("--port {port} {settings} {role}"), &format!("-p {port} -a {PASSWORD}"))
    };
    let servers = [start(6379, ""), start(6380, "--replicaof 127.0.0.1 6379")];
    eventually("the replica is in step", || servers[1].ask(&["INFO"]).contains("master_link_status:up"));
    servers
}

fn sentinel(port: u16, quorum: u8, settings: &str, access: &str) -> Redis {
    let config = format!(
        "port {port}\n{settings}\nsentinel monitor shop 127.0.0.1 6379 {quorum}\nsentinel auth-pass shop {PASSWORD}
        sentinel down-after-milliseconds shop 1000\nsentinel failover-timeout shop 3000"
    );
    Redis::sentinel(&config, &format!("-p {port} {access}"))
}

#[test]
fn a_failover_under_load_loses_no_request_budget_or_ban() {
    let (sandbox, [primary, _replica]) = (Sandbox::enter(), primary_and_replica());
    let sentinels = [26379, 26380, 26381].map(|port| sentinel(port, 2, "", ""));
    sandbox.write("password", PASSWORD);
    let cluster = "redis = ['127.0.0.1:26379', '127.0.0.1:26380', '127.0.0.1:26381']\nsentinel_master = 'shop'";
    let nodes = Node::fleet::<2>(&sandbox, &config(&format!("{cluster}\npassword_file = 'password'")));
    assert_share(&nodes[0], &nodes[1], 1);
    assert_eq!(nodes[0].client().admitted("api", "before", 4), 4);
    eventually("the Sentinels know each other and the replica", || {
        let knows = |each: &Redis| each.ask(&["INFO"]).contains("slaves=1,sentinels=3");
        sentinels.iter().all(knows) && primary.ask(&["INFO"]).contains("state=online")
    });

    let (is_over, rounds) = (AtomicBool::new(false), AtomicUsize::new(0));
    std::thread::scope(|scope| {
        for _ in 0..4 {
            scope.spawn(|| {
                let mut clients = nodes.each_ref().map(Node::client);
                while !is_over.load(Relaxed) {
                    let key = format!("load-{}", rounds.fetch_add(1, Relaxed));
                    let admitted: usize = clients.iter_mut().map(|client| client.admitted("api", &key, 7)).sum();
                    // At worst each gate gives a budget alone, and then the new primary gives one.
                    assert!((5..=15).contains(&admitted), "{admitted} for {key}");
                }
            });
        }
        let _ends_the_load = SetOnDrop(&is_over);
        eventually("there is load", || rounds.load(Relaxed) > 20);
        drop(primary);
        nodes[0].await_metric("cluster_connected", 0);
        nodes[0].run("ban 203.0.113.99").ok();
        eventually("both use the replica", || nodes.iter().all(|node| uses(node, 6380)));
    });
    assert!(nodes[0].metric("cluster_gate_decisions_total{by=\"node\"}") > 0);
    assert_eq!(nodes[1].client().admitted("api", "before", 9), 1);
    nodes[1].await_bans(&["203.0.113.1", "203.0.113.99"]);

    drop(sentinels);
    nodes[0].process.await_log("a Sentinel does not name the primary");
    assert_share(&nodes[0], &nodes[1], 2);
    nodes.iter().for_each(assert_secret);
}

struct SetOnDrop<'a>(&'a AtomicBool);

impl Drop for SetOnDrop<'_> {
    fn drop(&mut self) {
        self.0.store(true, Relaxed);
    }
}

#[test]
fn a_failover_by_hand_is_followed_though_the_old_primary_takes_writes_and_one_sentinel_is_stale() {
    let (sandbox, _servers) = (Sandbox::enter(), primary_and_replica());
    let current = sentinel(26379, 1, "requirepass s3cr3t-own", "-a s3cr3t-own");
    // It cannot log in to Redis, which is where Sentinels hear from each other.
    let _stale = Redis::sentinel("port 26380\nrequirepass s3cr3t-own\nsentinel monitor shop 127.0.0.1 6379 2", "");
    sandbox.write("password", PASSWORD);
    sandbox.write("other", "s3cr3t-own\n");
    let config = config(
        "redis = ['127.0.0.1:26379/2', '127.0.0.1:26380/2']\nsentinel_master = 'shop'
        password_file = 'password'\nsentinel_password_file = 'other'",
    );
    let [first] = Node::fleet(&sandbox, &config);
    assert!(uses(&first, 6379));
    eventually("the failover starts", || current.accepts(&["SENTINEL", "FAILOVER", "shop"]));
    first.process.await_log("Sentinel has made another server the primary");
    let late = Node::start(&sandbox, 2, &config);
    eventually("both use the new primary", || uses(&first, 6380) && uses(&late, 6380));
    assert_share(&first, &late, 1);

    let misspelt = Node::start(&sandbox, 3, &config.replace("'shop'", "'shp'"));
    misspelt.process.await_log("No such master with that name");
}

#[test]
fn with_tls_the_primary_is_checked_against_the_sentinels_name_and_one_password_serves_both() {
    let sandbox = Sandbox::enter();
    let tls = certificates(&sandbox);
    let _primary = Redis::with(&format!("--port 0 --tls-port 6379 {tls} --requirepass {PASSWORD}"), "");
    let settings = format!("port 0\ntls-port 26379\ntls-replication yes\nrequirepass {PASSWORD}\n{tls}");
    let _sentinel = sentinel(26379, 1, &settings.replace("--", "\n"), "");
    sandbox.write("password", PASSWORD);
    let cluster = "redis = 'rediss://localhost:26379'\nsentinel_master = 'shop'\npassword_file = 'password'";
    let [first, second] = Node::fleet(&sandbox, &config(&format!("{cluster}\n{}", crate::access::CLIENT_FILES)));
    assert!(uses(&first, 6379));
    assert_share(&first, &second, 1);
}
