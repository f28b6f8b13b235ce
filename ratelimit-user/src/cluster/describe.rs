//! What a policy shares with a fleet, in words.

use super::config::Section;
use crate::{
    policy::Policy,
    units::{Period, join},
};

impl Section {
    /// `gate_rules` are the names of the gate's shared rules.
    pub fn describe(&self, policy: &Policy, gate_rules: &[&str]) -> String {
        let packets = policy.rules.iter().filter(|rule| rule.limits().is_some_and(|limits| limits.shared));
        let rules = packets.map(|rule| format!("rule {:?}", rule.name));
        let rules = rules.chain(gate_rules.iter().map(|name| format!("gate rule {name:?}")));
        let wait = gate_rules.first().map(|_| format!("; a request waits up to {} for it", Period(self.timeout)));
        format!(
            "fleet {:?}: shares {} through Redis at {}{}",
            self.prefix,
            join(["bans".into()].into_iter().chain(rules)),
            join(&self.servers),
            wait.unwrap_or_default()
        )
    }
}

pub fn warnings(policy: &Policy) -> Vec<String> {
    let alone = !policy.config.has_section("cluster");
    let shared = policy.rules.iter().filter(|rule| alone && rule.limits().is_some_and(|limits| limits.shared));
    shared.map(|rule| format!("rule {:?} is shared, but with no [cluster] its budget is local", rule.name)).collect()
}
