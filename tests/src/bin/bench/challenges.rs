//! What it costs to answer a forged SYN on a tap device: with the stack's cookies, and with a challenge.

use std::{
    fs::File,
    io::{Read, Write},
    net::TcpListener,
    time::{Duration, Instant},
};

use ratelimit_tests::{
    Daemon, Sandbox,
    flood::{cpus, on_cpus},
    frames::from,
    internet::{Family, route_through_gateway},
    tcp::listen,
};

use crate::median;

const ROUNDS: u64 = 9;
const SYNS: u64 = 200_000;
/// The answers to this many fit in the tap's queue.
const BATCH: usize = 250;
const RULE: &str = "[[rule]]\nname = 'web'\nports = 80\nsyn = true\ntotal_rate = '100/s'\n";

/// A host of its own, which listens on port 80.
struct Host {
    tap: File,
    _listener: TcpListener,
    _daemon: Option<Daemon>,
}

impl Host {
    /// With no `keys` for its rule, it has no limiter.
    fn new(keys: Option<&str>) -> Self {
        let make = || {
            let sandbox = Sandbox::enter();
            let tap = sandbox.tun("tap0");
            route_through_gateway();
            let config = keys.map(|keys| sandbox.write("config.toml", [RULE, keys].concat()));
            let daemon = config.map(|config| Daemon::start(&format!("--iface tap0 --config {config}")));
            Self { tap, _listener: listen(80), _daemon: daemon }
        };
        std::thread::scope(|scope| scope.spawn(make).join().unwrap())
    }

    fn read_answers(&self) -> usize {
        let mut answer = [0; 2048];
        std::iter::from_fn(|| (&self.tap).read(&mut answer).ok()).count()
    }

    /// Nanoseconds a SYN, and the share that was answered.
    fn receive(&self, syns: &[Vec<u8>]) -> [f64; 2] {
        let (mut time, mut answers) = (Duration::ZERO, 0);
        self.read_answers();
        for batch in syns.chunks(BATCH) {
            let begun = Instant::now();
            batch.iter().for_each(|syn| (&self.tap).write_all(syn).unwrap());
            time += begun.elapsed();
            answers += self.read_answers();
        }
        [time.as_nanos() as f64, 100.0 * answers as f64].map(|sum| sum / syns.len() as f64)
    }
}

pub fn run() {
    println!("| Forged SYNs | Handled by | ns a SYN | Times the cookies' time | Answered |\n|---|---|--:|--:|--:|");
    for (name, family) in [("IPv4", Family::V4), ("IPv6", Family::V6)] {
        let hosts = [
            ("the stack's cookies", None),
            ("`total_rate` and `challenge`", Some("challenge = true")),
            ("the same, and a `rate`", Some("challenge = true\nrate = '50/s'")),
            ("`total_rate` and `rate`, no `challenge`", Some("rate = '50/s'")),
        ]
        .map(|(name, keys)| (name, Host::new(keys)));
        let round = |round: u64| {
            let syn = |n| from(family.forged(n)).payload(0).sequence(n as u32).syn(80);
            let syns = Vec::from_iter((round * SYNS..(round + 1) * SYNS).map(syn));
            on_cpus(&cpus()[..1], || hosts.each_ref().map(|(_, host)| host.receive(&syns))).remove(0)
        };
        // It fills the listener's queue, and uses up the room for new sources.
        round(ROUNDS);
        let rounds = Vec::from_iter((0..ROUNDS).map(round));
        for (index, (handler, _)) in hosts.iter().enumerate() {
            let [time, answered] = [0, 1].map(|figure| median(rounds.iter().map(|round| round[index][figure])));
            let ratio = median(rounds.iter().map(|round| round[index][0] / round[0][0]));
            println!("| {name} | {handler} | {time:.0} | {ratio:.2} | {answered:.0}% |");
        }
    }
}
