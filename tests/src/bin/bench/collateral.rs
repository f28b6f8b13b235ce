//! The share of real clients that is served while a flood exhausts a total limit, beside nftables.

use std::{
    net::Ipv4Addr,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
    time::{Duration, Instant},
};

use ratelimit_tests::{
    Daemon, Sandbox,
    frames::{from, udp},
    in_parallel,
    internet::{Family::V4, Internet},
    nft_counter, rng, sh,
    tcp::{connect, listen},
};

const SECONDS: u64 = 10;
const FLOOD: u64 = 100_000;
const UDP_BUDGET: u64 = 20_000;
const SYN_BUDGET: u64 = 1000;
/// 64 regulars send this much in all, and so do the newcomers, each of whom sends four packets.
const REAL: u64 = 1000;
/// Long enough to become a regular.
const QUIET: Duration = Duration::from_secs(6);

#[derive(Clone, Copy)]
enum Limiter {
    Ratelimit,
    Nftables,
}

impl Limiter {
    /// `keys` and `expression` match the same packets.
    fn start(self, host: &Sandbox, keys: &str, expression: &str, total: u64) -> Option<Daemon> {
        sh("nft 'table ip seen { counter regulars {}; counter newcomers {}; counter flood {}; chain in { \
            type filter hook input priority filter; ip saddr 203.0.113.0/24 counter name regulars; \
            ip saddr 198.18.0.0/15 counter name newcomers; ip saddr 10.0.0.0/8 counter name flood; ip protocol udp drop; }; }'");
        match self {
            Self::Ratelimit => {
                let config = format!("[[rule]]\nname = 'total'\n{keys}\nrate = '100/s'\ntotal_rate = '{total}/s'");
                Some(Daemon::start(&format!("--iface tap0 --config {}", host.write("config.toml", config))))
            }
            Self::Nftables => {
                sh(&format!(
                    "nft 'table ip limiter {{ chain early {{ type filter hook prerouting priority raw; \
                     {expression} limit rate over {total}/second burst {total} packets drop; }}; }}'"
                ));
                None
            }
        }
    }
}

/// Shares, in percent.
struct Served {
    regulars: f64,
    newcomers: f64,
    /// Of the budget and its burst. A proven connection attempt spends none.
    spent: f64,
}

fn percent(part: u64, whole: u64) -> f64 {
    100.0 * part as f64 / whole as f64
}

fn allowed(per_second: u64, begun: Instant) -> u64 {
    per_second + per_second * begun.elapsed().as_millis() as u64 / 1000
}

fn datagrams(limiter: Limiter, sources: u64) -> Served {
    let host = Sandbox::enter();
    let internet = Internet::new(&host);
    let _daemon = limiter.start(&host, "protocol = 'udp'", "ip protocol udp", UDP_BUDGET);
    let regular = |n| udp(V4.client(n as u8 % 64));
    internet.flood(REAL as u32, regular).await_sent(REAL * QUIET.as_secs());
    sh("nft reset counters");

    // One stream in random order, so that no kind of sender is favoured by when its thread runs.
    let (sent, mut rng) = (Arc::new([0; 3].map(AtomicU64::new)), rng());
    let (counts, per_second) = (sent.clone(), FLOOD + 2 * REAL);
    let frame = move |_| {
        let kind = (rng.u64(..per_second) / REAL).min(2) as usize;
        let n = counts[kind].fetch_add(1, Relaxed);
        match kind {
            0 => regular(n),
            1 => udp(Ipv4Addr::from_bits(0xc612_0000 + (n / 1000 * 250 + n % 250) as u32)),
            _ => udp(V4.forged(rng.u64(..sources))),
        }
    };
    let begun = Instant::now();
    internet.flood(per_second as u32, frame).await_sent(per_second * SECONDS);
    let budget = allowed(UDP_BUDGET, begun);
    let passed = ["regulars", "newcomers", "flood"].map(|name| nft_counter("ip seen", name));
    let [regulars, newcomers] = [0, 1].map(|kind| percent(passed[kind], sent[kind].load(Relaxed)));
    Served { regulars, newcomers, spent: percent(passed.iter().sum(), budget) }
}

/// A client is served if it connects within 1.5 seconds.
fn connections(limiter: Limiter) -> Served {
    const CLIENTS: u8 = 125;
    let host = Sandbox::enter();
    let (internet, _listener) = (Internet::new(&host), listen(80));
    let _daemon = limiter.start(&host, "syn = true\nchallenge = true", "tcp flags syn", SYN_BUDGET);
    let served = |first: u8| {
        let attempt = |n| {
            let (begun, patience) = (Instant::now(), Duration::from_millis(1500));
            connect(Some(V4.client(first + n)), (V4.server(), 80), patience).is_ok() && begun.elapsed() < patience
        };
        let results = internet.clients.run(|| in_parallel(CLIENTS, attempt));
        percent(results.into_iter().map(u64::from).sum(), CLIENTS.into())
    };
    served(0);
    std::thread::sleep(QUIET);
    let begun = Instant::now();
    let flood = internet.flood(FLOOD as u32, |n| from(V4.forged(n)).payload(0).sequence(n as u32).syn(80));
    flood.await_sent(FLOOD);
    let (regulars, newcomers) = (served(0), served(CLIENTS));
    flood.await_sent(FLOOD * SECONDS);
    drop(flood);
    let budget = allowed(SYN_BUDGET, begun);
    Served { regulars, newcomers, spent: percent(nft_counter("ip seen", "flood"), budget) }
}

pub fn run() {
    println!("| Flood | Limiter | Regulars served | Newcomers served | Budget spent |\n|---|---|--:|--:|--:|");
    type Measure = fn(Limiter) -> Served;
    let floods: [(_, Measure); 4] = [
        ("2,000 heavy senders", |limiter| datagrams(limiter, 2000)),
        ("A botnet of 16,000", |limiter| datagrams(limiter, 16_000)),
        ("UDP from random sources", |limiter| datagrams(limiter, 1 << 24)),
        ("SYNs from random sources", connections),
    ];
    for (flood, measure) in floods {
        for (name, limiter) in [("ratelimit", Limiter::Ratelimit), ("nftables", Limiter::Nftables)] {
            let Served { regulars, newcomers, spent } = std::thread::spawn(move || measure(limiter)).join().unwrap();
            println!("| {flood} | {name} | {regulars:.1}% | {newcomers:.1}% | {spent:.0}% |");
        }
    }
}
