//! A host with real services and clients, under a flood that nobody has written a rule for.

pub mod floods;
pub mod services;

use std::{
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
    thread,
    time::{Duration, Instant},
};

use serde_json::Value;

pub use self::floods::Kind;
use self::services::{Connection, Loops, Request, is_host_answered};
use crate::{
    Daemon, Sandbox, eventually,
    internet::{self, Family, Internet},
    sh, tcp,
};

const REGULARS: u8 = 12;
const REQUESTS: [Request; 3] = [Request::Connect, Request::Play, Request::Resolve];
/// A source is a regular after 5 s, and an attack is taken to begin a second before it is named.
const QUIET: Duration = Duration::from_millis(6500);

/// Counts what gets past XDP from the flood's addresses. Of a botnet that is its SYNs.
const COUNTER: &str = "nft 'table netdev arrivals { counter flood {}; chain in { \
    type filter hook ingress device tap0 priority 0; \
    ip saddr 10.0.0.0/8 counter name flood; ip6 saddr 3fff::/20 counter name flood; \
    ip saddr 100.64.0.0/16 tcp flags syn counter name flood; ip6 saddr 2001:db8:b::/48 tcp flags syn counter name flood; }; }'";

pub struct Scene {
    // Dropped in this order.
    loops: Loops,
    connection: Connection,
    pub internet: Internet,
    pub family: Family,
    /// How long a client waits.
    patience: Duration,
    /// The last client's number that has been used.
    newcomer: u8,
    pub host: Sandbox,
}

pub enum Flood {
    Frames(internet::Flood),
    Botnet(Arc<AtomicU64>, Loops),
}

impl Flood {
    /// Packets, or a botnet's attempts.
    pub fn sent(&self) -> u64 {
        match self {
            Self::Frames(flood) => flood.sent(),
            Self::Botnet(begun, _) => begun.load(Relaxed),
        }
    }
}

/// Requests that were served, and all of them.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Served(pub usize, pub usize);

impl Served {
    pub fn share(self) -> f64 {
        self.0 as f64 / self.1 as f64
    }
}

impl FromIterator<bool> for Served {
    fn from_iter<I: IntoIterator<Item = bool>>(results: I) -> Self {
        results.into_iter().fold(Self::default(), |Self(served, all), is| Self(served + usize::from(is), all + 1))
    }
}

#[derive(Debug)]
pub struct Outcome {
    pub seconds: f64,
    pub sent: u64,
    /// Of the flood's packets, those that reached the stack.
    pub leaked: u64,
    pub regulars: Served,
    pub newcomers: Served,
    /// The host's own DNS and NTP, and a connection that was open before.
    pub own: Served,
}

impl Scene {
    pub fn enter(family: Family, patience: Duration) -> Self {
        let host = Sandbox::enter();
        let (internet, mut loops) = (Internet::new(&host), Loops::default());
        sh(COUNTER);
        loops.serve();
        let listener = tcp::listen(8000);
        let client = internet.clients.run(|| {
            sh("ip route add local 100.64.0.0/16 dev lo && ip route add local 2001:db8:b::/48 dev lo");
            [53, 123].into_iter().for_each(|port| loops.echo((family.client(250), port)));
            tcp::connect(Some(family.client(251)), (family.server(), 8000), crate::PATIENCE).unwrap()
        });
        let connection = Connection(client, listener.accept().unwrap().0);
        Self { loops, connection, internet, family, patience, newcomer: REGULARS, host }
    }

    /// The regulars begin to visit, and go on until the end. Returns once they are known as regulars.
    pub fn await_regulars(&mut self) {
        let (family, patience, mut n) = (self.family, self.patience, 0);
        self.internet.clients.run(|| {
            self.loops.repeat(move || {
                // Mostly datagrams: enough that the daemon knows what they look like.
                let request = [Request::Connect, Request::Resolve].get(n % 5).copied().unwrap_or(Request::Play);
                request.is_served(family, family.client(1 + (n % usize::from(REGULARS)) as u8), n, patience);
                n += 1;
                thread::sleep(Duration::from_millis(20));
            });
        });
        thread::sleep(QUIET);
    }

    /// A botnet has a member for every 15 packets a second, and makes an attempt for every two.
    pub fn flood(&self, kind: Kind, per_second: u32) -> Flood {
        let family = self.family;
        if kind != Kind::Botnet {
            return Flood::Frames(self.internet.flood(per_second, move |n| kind.frame(family, n)));
        }
        let (begun, mut loops) = (Arc::<AtomicU64>::default(), Loops::default());
        self.internet.clients.run(|| loops.botnet(family, (per_second / 15).into(), per_second / 2, begun.clone()));
        Flood::Botnet(begun, loops)
    }

    /// The flood's packets that have reached the stack.
    pub fn leaked(&self) -> u64 {
        let listing: Value = serde_json::from_str(&sh("nft -j list counter netdev arrivals flood")).unwrap();
        listing["nftables"][1]["counter"]["packets"].as_u64().unwrap()
    }

    /// Each regular and as many new clients make each kind of request, in each of these rounds of half a second.
    pub fn measure(&mut self, flood: &Flood, rounds: u8) -> Outcome {
        let (family, patience, first_new) = (self.family, self.patience, self.newcomer + 1);
        self.newcomer += REGULARS * rounds;
        let (start, leaked, sent) = (Instant::now(), self.leaked(), flood.sent());
        let visit = |index: u8, client: u8| {
            thread::sleep(Duration::from_millis(500) * index.into() / REGULARS.into());
            REQUESTS.map(|request| request.is_served(family, family.client(client), index.into(), patience))
        };
        let visits = |client: &(dyn Fn(u8) -> u8 + Sync)| -> Served {
            self.internet.clients.run(|| {
                thread::scope(|scope| {
                    let all = (0..REGULARS * rounds).map(|index| scope.spawn(move || visit(index, client(index))));
                    Vec::from_iter(all).into_iter().flat_map(|thread| thread.join().unwrap()).collect()
                })
            })
        };
        let (regulars, newcomers, own) = thread::scope(|scope| {
            let regulars = scope.spawn(|| visits(&|index| 1 + index % REGULARS));
            let newcomers = scope.spawn(|| visits(&|index| first_new + index));
            let own = (0..10 * rounds).flat_map(|_| {
                thread::sleep(Duration::from_millis(50));
                let [dns, ntp] = [53, 123].map(|port| is_host_answered(family, port, patience));
                [dns, ntp, self.connection.carries(patience)]
            });
            let own = own.collect();
            (regulars.join().unwrap(), newcomers.join().unwrap(), own)
        });
        let (sent, leaked) = (flood.sent() - sent, self.leaked() - leaked);
        Outcome { seconds: start.elapsed().as_secs_f64(), sent, leaked, regulars, newcomers, own }
    }
}

/// Newest first.
pub fn attacks(daemon: &Daemon) -> Vec<Value> {
    serde_json::from_value(daemon.run("attacks --json").json()).unwrap()
}

/// Returns the attacks once at least this many have been named.
#[track_caller]
pub fn await_attacks(daemon: &Daemon, count: usize) -> Vec<Value> {
    eventually("the attack is named", || daemon.process.log().matches(" started: ").count() >= count);
    eventually("the attack is listed", || attacks(daemon).len() >= count);
    attacks(daemon)
}
