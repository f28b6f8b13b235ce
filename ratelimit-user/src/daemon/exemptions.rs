//! The servers that the daemon itself talks to, whose answers pass every list and rule.

use std::{
    collections::BTreeMap,
    net::SocketAddr,
    sync::{Arc, Mutex, PoisonError},
};

use tracing::warn;

use super::{enforcer::Enforcer, task::Task};
use crate::feeds::Exempt;

#[derive(Default)]
struct Holders {
    servers: BTreeMap<u64, Vec<SocketAddr>>,
    last: u64,
}

/// The kernel has one set of them, and each part of the daemon has its share.
#[derive(Clone)]
pub struct Exemptions {
    enforcer: Task<Enforcer>,
    holders: Arc<Mutex<Holders>>,
}

struct Share(Exemptions, u64);

impl Exemptions {
    pub fn new(enforcer: Task<Enforcer>) -> Self {
        Self { enforcer, holders: Arc::default() }
    }

    pub fn share(&self) -> Exempt {
        let mut holders = self.holders.lock().unwrap_or_else(PoisonError::into_inner);
        holders.last += 1;
        let share = Share(self.clone(), holders.last);
        Arc::new(move |servers| share.set(servers))
    }
}

impl Share {
    fn set(&self, servers: &[SocketAddr]) {
        let Self(Exemptions { enforcer, holders }, holder) = self;
        let mut holders = holders.lock().unwrap_or_else(PoisonError::into_inner);
        if holders.servers.insert(*holder, servers.into()).unwrap_or_default() == servers {
            return;
        }
        let all = holders.servers.values().flatten().copied().collect();
        if let Some(Err(error)) = enforcer.view().limiter.as_ref().map(|limiter| limiter.exempt(&all)) {
            warn!("{error:#}");
        }
    }
}

impl Drop for Share {
    /// The kernel hears of it with the next change. Until then only a connection that this host has would pass.
    fn drop(&mut self) {
        self.0.holders.lock().unwrap_or_else(PoisonError::into_inner).servers.remove(&self.1);
    }
}
