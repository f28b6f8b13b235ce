//! What a node knows of the cluster.

use std::{
    sync::{
        Arc, Mutex,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
    time::Duration,
};

use tokio::{
    sync::mpsc::Sender,
    task::JoinSet,
    time::{sleep, timeout},
};

use super::{
    config::{Section, Store},
    connection::Connection,
    entry::{Entry, Millis, Subject},
    health::{Counters, Health, State, lock},
    keys::Keys,
    query::Query,
    replica::{Journal, Replica},
    status::{Member, Status},
};
use crate::config::{Instance, Process};

/// How long starting and stopping wait for the store.
pub const GRACE_PERIOD: Duration = Duration::from_millis(500);

pub struct Cluster {
    pub(super) settings: Section,
    pub(super) keys: Keys,
    pub(super) identity: Member,
    /// A dry run follows the fleet's bans and changes none, and Memcached holds none.
    pub(super) publishes_bans: bool,
    /// To Redis. None while the node is alone.
    pub(super) connection: Mutex<Option<Connection>>,
    /// The way to the store for the gate's requests, if there is one.
    pub(super) queries: Mutex<Option<Sender<Query>>>,
    pub(super) health: Mutex<Health>,
    pub(super) counters: Arc<Counters>,
    pub(super) replica: Mutex<Replica>,
    /// Changes on their way to the replica, whose lock the gate must not wait for.
    pub(super) queue: Mutex<Vec<(Subject, Entry)>>,
    /// The replica's backlog, for `status` while a long merge holds that lock.
    pub(super) last_backlog: AtomicUsize,
    /// How far Redis's clock was last ahead of the node's.
    pub(super) offset: Mutex<Option<Millis>>,
    pub(super) tasks: Mutex<JoinSet<()>>,
}

/// The id tells apart nodes that have one name, as cloned hosts do.
fn identity(name: Option<&str>, instance: &Instance) -> Member {
    let host = rustix::system::uname().nodename().to_string_lossy().into_owned();
    let default = if *instance == Instance::default() { host } else { format!("{host}/{instance}") };
    Member {
        name: name.map_or(default, String::from),
        id: format!("{:08x}", getrandom::u32().unwrap_or_else(|_| std::process::id())),
        version: env!("CARGO_PKG_VERSION").into(),
    }
}

pub async fn briefly_until(done: impl Fn() -> bool) {
    let wait = async {
        while !done() {
            sleep(Duration::from_millis(2)).await;
        }
    };
    let _ = timeout(GRACE_PERIOD, wait).await;
}

impl Cluster {
    pub fn new(settings: Section, process: &Process, journal: Journal) -> Self {
        let (store, holds_bans) = (&settings.store, settings.store.holds_bans());
        let servers = if let Store::Memcached(servers) = store { servers.len() } else { 1 };
        Self {
            health: Health::new(store.name(), servers).into(),
            keys: Keys::new(&settings.prefix),
            identity: identity(settings.node.as_deref(), &process.instance),
            settings,
            publishes_bans: holds_bans && !process.dry_run,
            connection: Mutex::default(),
            queries: Mutex::default(),
            counters: Arc::default(),
            replica: Replica::restore(if holds_bans { journal } else { Journal::default() }).into(),
            queue: Mutex::default(),
            last_backlog: AtomicUsize::default(),
            offset: Mutex::default(),
            tasks: Mutex::default(),
        }
    }

    /// Returns once the first attempt to reach the store has ended, or soon anyway.
    pub async fn started(&self) {
        briefly_until(|| !lock(&self.health).is_starting()).await;
    }

    pub(super) fn backlog(&self) -> usize {
        let queued = lock(&self.queue).len();
        queued + lock(&self.replica).backlog()
    }

    pub fn status(&self) -> Status {
        let queued = lock(&self.queue).len();
        if let Ok(replica) = self.replica.try_lock() {
            self.last_backlog.store(replica.backlog(), Relaxed);
        }
        let unsent_bans = (queued + self.last_backlog.load(Relaxed)) as u64;
        let (health, counters) = (lock(&self.health), &self.counters);
        let (mut up, mut down) = (Vec::new(), Vec::new());
        for state in &health.states {
            match state {
                State::Starting => down.push("not connected yet"),
                State::Sharing(server) => up.push(server.clone()),
                State::Alone(why) => down.push(why),
            }
        }
        let (redis, memcached) = match self.settings.store {
            Store::Redis(_) => (up.pop(), None),
            Store::Memcached(_) => (None, Some(up)),
        };
        Status {
            connected: health.is_connected(),
            redis,
            memcached,
            error: (!down.is_empty()).then(|| down.join("; ")),
            recent: health.recent,
            lost_budgets: counters.lost_budgets.load(Relaxed),
            node: self.identity.clone(),
            nodes: health.members.clone(),
            outages: health.outages,
            unsent_bans,
            calls: counters.calls.load(Relaxed),
            junk: counters.junk.load(Relaxed),
            shared_decisions: counters.shared_decisions.load(Relaxed),
            local_decisions: counters.local_decisions.load(Relaxed),
        }
    }
}
