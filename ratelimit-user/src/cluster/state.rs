//! What a node knows of the cluster.

use std::{
    sync::{Arc, Mutex, MutexGuard, PoisonError, atomic::Ordering::Relaxed},
    time::Duration,
};

use tokio::{
    task::JoinSet,
    time::{sleep, timeout},
};

use super::{
    config::{Password, Section},
    connection::Connection,
    entry::{Entry, Millis, Subject},
    health::{Counters, Health, State},
    keys::Keys,
    replica::{Journal, Replica},
    status::{Member, Status},
};
use crate::config::{Instance, Process};

/// How long starting and stopping wait for Redis.
pub const COURTESY: Duration = Duration::from_millis(500);

pub struct Cluster {
    pub(super) settings: Section,
    pub(super) keys: Keys,
    pub(super) identity: Member,
    /// A dry run follows the fleet's bans, and changes none.
    pub(super) dry_run: bool,
    /// None while the node is alone.
    pub(super) connection: Mutex<Option<Connection>>,
    pub(super) health: Mutex<Health>,
    pub(super) counters: Arc<Counters>,
    pub(super) replica: Mutex<Replica>,
    /// Changes on their way to the replica, whose lock the gate must not wait for.
    pub(super) queue: Mutex<Vec<(Subject, Entry)>>,
    /// How far Redis's clock was last ahead of the node's.
    pub(super) offset: Mutex<Option<Millis>>,
    pub(super) tasks: Mutex<JoinSet<()>>,
}

pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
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
    let _ = timeout(COURTESY, wait).await;
}

impl Cluster {
    pub fn new(settings: Section, process: &Process, journal: Journal) -> Self {
        Self {
            keys: Keys::new(&settings.prefix),
            identity: identity(settings.node.as_deref(), &process.instance),
            settings,
            dry_run: process.dry_run,
            connection: Mutex::default(),
            health: Mutex::default(),
            counters: Arc::default(),
            replica: Replica::restore(journal).into(),
            queue: Mutex::default(),
            offset: Mutex::default(),
            tasks: Mutex::default(),
        }
    }

    /// Returns once the first attempt to reach Redis has ended, or soon anyway.
    pub async fn started(&self) {
        briefly_until(|| !matches!(lock(&self.health).state, State::Starting)).await;
    }

    /// One line, with no password in it whatever the server has said.
    pub(super) fn explain(&self, error: &anyhow::Error) -> String {
        let mut causes: Vec<_> = error.chain().map(ToString::to_string).collect();
        causes.dedup();
        let mut text = causes.join(": ");
        if let Some(Ok(password)) = self.settings.password.as_ref().map(Password::read) {
            text = text.replace(&password, "***");
        }
        text.replace(char::is_control, " ").chars().take(300).collect()
    }

    pub(super) fn backlog(&self) -> usize {
        let queued = lock(&self.queue).len();
        queued + lock(&self.replica).backlog()
    }

    pub fn status(&self) -> Status {
        let unsent_bans = self.backlog() as u64;
        let (health, counters) = (lock(&self.health), &self.counters);
        let (redis, error) = match &health.state {
            State::Starting => (None, Some("not connected yet".into())),
            State::Sharing(server) => (Some(server.clone()), None),
            State::Alone(why) => (None, Some(why.clone())),
        };
        Status {
            connected: redis.is_some(),
            redis,
            error,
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
