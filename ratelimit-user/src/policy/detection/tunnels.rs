//! Flows that a few sources keep busy and this host keeps answering, as WireGuard's, ESP's and GRE's are.

use std::collections::BTreeMap;

use super::observation::{Observation, group, load};

/// From this many sources on, it is a service's clients, or a botnet.
pub const FEW_SOURCES: usize = 16;
/// A flow is busy from this part of the threshold on.
const BUSY: f64 = 0.01;
/// One of a flood's many flows is not sampled this often by chance.
const LEAST_SAMPLES: usize = 8;
const REMEMBERED_NS: u64 = 60_000_000_000;
const MAX_FLOWS: usize = 64;

/// When each was last busy, and its load then, by its flow's key.
#[derive(Default)]
pub struct Tunnels(BTreeMap<u64, (u64, f64)>);

impl Tunnels {
    /// `strangers` are the samples of the last second.
    pub fn learn(&mut self, strangers: &[&Observation], threshold: f64, now: u64) {
        self.0.retain(|_, (seen, _)| now < *seen + REMEMBERED_NS);
        let may_be_tunnel = |each: &Observation| each.answered.filter(|_| !each.class.is_icmp() && !each.is_query());
        let mut busy = group(strangers.iter().copied(), may_be_tunnel);
        busy.retain(|(_, own)| own.len() >= LEAST_SAMPLES && load(own.iter().copied()) >= BUSY * threshold);
        for (key, own) in &busy {
            let peers = busy.iter().map(|(_, other)| other[0]);
            let peers = peers.filter(|other| (other.class, other.port) == (own[0].class, own[0].port));
            if group(peers, |each| Some(each.from)).len() >= FEW_SOURCES {
                // The first of many that were found busy looked like a few.
                self.0.remove(key);
            } else if self.0.len() < MAX_FLOWS || self.0.contains_key(key) {
                self.0.insert(*key, (now, load(own.iter().copied())));
            }
        }
    }

    pub fn has(&self, observation: &Observation) -> bool {
        observation.answered.is_some_and(|key| self.0.contains_key(&key))
    }

    /// The busiest first.
    pub fn keys(&self) -> Vec<u64> {
        let mut keys = Vec::from_iter(self.0.keys().copied());
        keys.sort_by(|a, b| self.0[b].1.total_cmp(&self.0[a].1));
        keys
    }
}
