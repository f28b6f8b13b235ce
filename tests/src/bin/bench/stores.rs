//! Gate rules that are shared through Redis and Memcached: how fast they decide, and how exactly on a starved host.

use std::{
    sync::atomic::{AtomicBool, Ordering::Relaxed},
    time::{Duration, Instant},
};

use ratelimit_tests::{
    Sandbox,
    fleet::{Node, Redis, at_once},
    memcached::Memcached,
};

use crate::{
    gate::{Contender, Round, get},
    median,
};

const STORES: [(&str, &str); 2] = [("Redis", "redis = '127.0.0.1'"), ("Memcached", "memcached = '127.0.0.1'")];
const ALGORITHMS: [&str; 3] = ["token-bucket", "sliding-window", "sliding-log"];
const LOCAL_DECISIONS: &str = "cluster_gate_decisions_total{by=\"node\"}";
const ROUNDS: usize = 5;
const ROUND: Duration = Duration::from_millis(600);

const LIMIT: usize = 500;
const CLIENTS: usize = 100;
const SPINNERS_PER_CPU: usize = 32;
/// The spinners stop by then, whatever becomes of the clients.
const MAX_STARVATION: Duration = Duration::from_secs(120);

fn start(sandbox: &Sandbox, n: u16, rule: &str, cluster: &str) -> Node {
    let rule = format!("[[gate.rule]]\nname = 'api'\nkey = 'header:X-API-Key'\n{rule}");
    let node = Node::start(sandbox, n, &format!("[gate]\nlisten = 'GATE'\n{rule}\n[cluster]\n{cluster}"));
    node.await_metric("cluster_connected", 1);
    node
}

fn speed(sandbox: &Sandbox, redis: &Redis, memcached: &Memcached) {
    let shared = [0, 1].into_iter().flat_map(|store| ALGORITHMS.map(|algorithm| (store, algorithm, true)));
    let gates = Vec::from_iter([(0, ALGORITHMS[0], false)].into_iter().chain(shared).zip(1..).map(|(row, n)| {
        let (store, algorithm, is_shared) = row;
        let rule = format!("rate = '1000/s'\nalgorithm = '{algorithm}'\nshared = {is_shared}");
        let node = start(sandbox, n, &rule, &format!("{}\ntimeout = '10s'", STORES[store].1));
        let address = format!("127.0.0.1:{}", 9700 + n);
        (row, node, Contender::new(algorithm, &address, [b"HTTP/1.1 200", b"\r\n\r\n"], |key| get("/check", key)))
    }));
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
    let round = |_| {
        Vec::from_iter(gates.iter().map(|((store, ..), node, contender)| {
            runtime.block_on(contender.measure(ROUND, [&node.process, [&redis.process, &memcached.process][*store]]))
        }))
    };
    let rounds = Vec::from_iter((0..ROUNDS).map(round));

    println!("One gate and its store, as medians of {ROUNDS} interleaved rounds:\n");
    println!("| Store | Rule | Decisions/s | Times unshared | p99, ms | Gate's CPU a decision, µs | Store's |");
    println!("|---|---|--:|--:|--:|--:|--:|");
    for (index, ((store, algorithm, is_shared), node, _)) in gates.iter().enumerate() {
        assert_eq!(node.metric(LOCAL_DECISIONS), 0, "the store did not decide them all");
        let of = |figure: fn(&Round<2>) -> f64| median(rounds.iter().map(|round| figure(&round[index])));
        let ratio = median(rounds.iter().map(|round| round[index].each_second / round[0].each_second));
        println!(
            "| {} | {algorithm} | {:.0} | {ratio:.2} | {:.2} | {:.0} | {:.0} |",
            if *is_shared { STORES[*store].0 } else { "none" },
            of(|round| round.each_second),
            of(|round| round.p99_ms),
            of(|round| round.cpu_us[0]),
            of(|round| round.cpu_us[1]),
        );
    }
}

fn starved<T>(work: impl FnOnce() -> T) -> T {
    let (is_over, start) = (AtomicBool::new(false), Instant::now());
    std::thread::scope(|scope| {
        for _ in 0..SPINNERS_PER_CPU * std::thread::available_parallelism().unwrap().get() {
            scope.spawn(|| {
                while !is_over.load(Relaxed) && start.elapsed() < MAX_STARVATION {
                    std::hint::spin_loop()
                }
            });
        }
        let result = work();
        is_over.store(true, Relaxed);
        result
    })
}

fn exactness(sandbox: &Sandbox) {
    println!(
        "\nThree gates and {CLIENTS} clients of one key, with a limit of {LIMIT} and the default `timeout`, while"
    );
    println!("{SPINNERS_PER_CPU} threads spin on each CPU. Each of {ROUNDS} rounds is shown:\n");
    println!("| Store | Admitted | Decided by a gate alone |\n|---|---|---|");
    for (name, cluster) in STORES {
        let nodes = [11, 12, 13].map(|n| start(sandbox, n, &format!("rate = '{LIMIT}/31d'"), cluster));
        let local = || nodes.iter().map(|node| node.metric(LOCAL_DECISIONS)).sum::<u64>();
        let round = |round| {
            nodes.iter().for_each(|node| node.await_metric("cluster_connected", 1));
            let (before, key) = (local(), format!("key-{round}"));
            let admitted = starved(|| at_once(&nodes, CLIENTS, |_, client| client.admitted("api", &key, 20)));
            (admitted.iter().sum::<usize>().to_string(), (local() - before).to_string())
        };
        let (admitted, alone): (Vec<_>, Vec<_>) = (0..ROUNDS).map(round).unzip();
        println!("| {name} | {} | {} |", admitted.join(", "), alone.join(", "));
    }
}

pub fn run() {
    let (sandbox, redis, memcached) = (Sandbox::enter(), Redis::start(), Memcached::start(11211, ""));
    speed(&sandbox, &redis, &memcached);
    exactness(&sandbox);
}
