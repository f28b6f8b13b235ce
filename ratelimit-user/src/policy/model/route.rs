//! Which rules a packet would meet, found by the data path's own code.

use ratelimit_common::{
    Host, Now, Reason,
    matching::{self, first_in_force},
    payload::{self, Extent},
    tables::{MAX_RULES, RuleSet},
};

use super::Model;
use crate::{
    config::{Effect, MIN_SOURCES},
    policy::{Policy, Site, probe::Probe},
};

#[derive(Debug, PartialEq)]
pub enum Route {
    /// It passes before any list or ban is asked.
    Exempt(Reason),
    /// For a source in no list and under no ban. The numbers index the policy's rules.
    Rules {
        /// The one that decides it, or why none does.
        first: Result<usize, Reason>,
        /// The extra and automatic ones that it must get past too.
        then: Vec<usize>,
    },
}

impl Route {
    pub fn of(probe: &Probe, policy: &Policy, ssh_ports: &[u16], now: u64) -> Self {
        // One packet needs no large tables.
        let mut small = policy.clone();
        small.config.process.max_sources = MIN_SOURCES as u32;
        let site = Site { ssh_ports: ssh_ports.into(), ..Site::simulated(policy, 1500) };
        let mut model = Model::new(&small, &site, now);
        (model.tcp_is_established, model.udp_is_established) = (probe.established, probe.established);
        model.hold(&probe.bytes);

        let (host, packet) = (&model, &probe.packet);
        if let reason @ (Reason::Upkeep | Reason::Ssh) = model.decide(&mut packet.clone(), now).reason {
            return Self::Exempt(reason);
        }
        let (first, now) = (model.first_rule(packet), Now::of_last_tick(host));
        if first.is_ok_and(|index| policy.rules[index].effect == Effect::Pass) || host.is_established(packet, now) {
            return Self::Rules { first, then: Vec::new() };
        }
        let candidates = matching::candidates(host, packet, matching::source_class(host, packet));
        let next = |RuleSet([low, high])| {
            Some(first_in_force(host, low, high, Extent::of(packet), now)).filter(|&index| index < MAX_RULES as u32)
        };
        let extra = candidates.and(RuleSet(model.config.extra_rules));
        let extra = std::iter::successors(next(extra), |&index| next(extra.after(index))).map(|index| index as usize);
        let automatic = (policy.written().len()..policy.rules.len()).find(|&index| {
            let record = &model.slots.records[index];
            now.earliest < record.until && record.pattern.matches(packet, || payload::first_bytes(host, packet))
        });
        Self::Rules { first, then: extra.chain(automatic).collect() }
    }

    pub fn rules(&self) -> Vec<usize> {
        match self {
            Self::Exempt(_) => Vec::new(),
            Self::Rules { first, then } => first.iter().chain(then).copied().collect(),
        }
    }
}
