//! What following flows costs a bulk TCP transfer over a veth.

use std::{
    io::{Read, Write},
    net::{TcpListener, TcpStream},
    time::{Duration, Instant},
};

use ratelimit_tests::{Daemon, Sandbox};

use crate::median;

const ROUNDS: usize = 15;
const SPAN: Duration = Duration::from_millis(400);
const LIMITERS: [Option<&str>; 3] = [None, Some("--rate 100M/s"), Some("--rate 100/m --spare-outbound")];

/// A connection that a host of its own has made.
struct Connection {
    host: TcpStream,
    peer: TcpStream,
    _daemon: Option<Daemon>,
}

impl Connection {
    fn new(flags: Option<&str>) -> Self {
        let make = || {
            let peer = Sandbox::enter().peer(1);
            let daemon = flags.map(|flags| Daemon::start(&format!("--iface d1 {flags}")));
            let listener = peer.run(|| TcpListener::bind((peer.address(), 0)).unwrap());
            let host = TcpStream::connect(listener.local_addr().unwrap()).unwrap();
            Self { host, peer: listener.accept().unwrap().0, _daemon: daemon }
        };
        std::thread::scope(|scope| scope.spawn(make).join().unwrap())
    }

    /// Gbit/s.
    fn transfer(&self, is_download: bool) -> f64 {
        let (mut from, mut to) = if is_download { (&self.peer, &self.host) } else { (&self.host, &self.peer) };
        let begun = Instant::now();
        let blocks = std::thread::scope(|scope| {
            scope.spawn(|| {
                let block = vec![0; 1 << 17];
                while begun.elapsed() < SPAN {
                    from.write_all(&block).unwrap();
                }
                from.write_all(&vec![1; 1 << 17]).unwrap();
            });
            let mut block = vec![0; 1 << 17];
            (1..).find(|_| to.read_exact(&mut block).map(|()| block[0] == 1).unwrap()).unwrap()
        });
        f64::from(blocks) * f64::from(8 << 17) / begun.elapsed().as_nanos() as f64
    }
}

pub fn run() {
    let connections = LIMITERS.map(Connection::new);
    println!("| Transfer | No limiter, Gbit/s | A limit that passes all | `--spare-outbound` | Its share of that |");
    println!("|---|--:|--:|--:|--:|");
    for (name, is_download) in [("Download", true), ("Upload", false)] {
        let rounds = Vec::from_iter((0..ROUNDS).map(|_| connections.each_ref().map(|each| each.transfer(is_download))));
        let [none, plain, spared] = [0, 1, 2].map(|column| median(rounds.iter().map(|round| round[column])));
        let share = 100.0 * median(rounds.iter().map(|round| round[2] / round[1]));
        println!("| {name} | {none:.1} | {plain:.1} | {spared:.1} | {share:.0}% |");
    }
}
