//! `set`: limits that differ from the config's, for a while or until a restart.

use std::fmt;

use super::{
    rule_edits::AUTOMATIC,
    settings::{Limit, Revert, Settings, Target},
};
use crate::{
    config::{Change, Effect, Invalid, check_new_sources},
    control::Set,
    gate,
    observe::Override,
    policy::describe,
    units::{OrOff, Period, excerpt, join},
};

impl fmt::Display for Target {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Rule(name) => write!(f, "rule {name:?}"),
            Self::GateRule(name) => write!(f, "gate rule {name:?}"),
            Self::NewSources => f.write_str("new_sources"),
        }
    }
}

impl fmt::Display for Limit {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let (quota, budgets) = match self {
            Self::NewSources(rate) => return f.write_str(&rate.map_or("off".into(), |rate| rate.to_string())),
            Self::Requests(quota) => (Some(*quota), Default::default()),
            Self::Packets(effect) => match **effect {
                Effect::Limit(limits) => (Some(limits.quota), limits.budgets),
                Effect::Budget(budgets) => (None, budgets),
                Effect::Pass => return f.write_str("pass"),
                Effect::Drop => return f.write_str("drop"),
            },
        };
        let parts = [
            quota.map(|quota| quota.rate.to_string()),
            quota.and_then(|quota| quota.burst).map(|burst| format!("burst {}", burst.count)),
            budgets.subnet_rate.map(|rate| format!("subnet {rate}")),
            budgets.destination_rate.map(|rate| format!("destination {rate}")),
            budgets.total_rate.map(|rate| format!("total {rate}")),
        ];
        f.write_str(&join(parts.into_iter().flatten()))
    }
}

/// A target's limit as it is configured, and as it is in force.
struct Pair {
    target: Target,
    configured: Limit,
    in_force: Limit,
}

impl Settings {
    fn pairs(&self) -> impl Iterator<Item = Pair> {
        let of_packets = self.config().rules.iter().zip(&self.policy.rules).map(|(configured, rule)| Pair {
            target: Target::Rule(rule.name.clone()),
            configured: Limit::Packets(configured.effect.clone().into()),
            in_force: Limit::Packets(rule.effect.clone().into()),
        });
        let of_gate = self.gate.iter().flat_map(|gate| gate.configured().iter().zip(&gate.rules));
        let of_gate = of_gate.map(|(configured, rule)| Pair {
            target: Target::GateRule(rule.name.to_string()),
            configured: Limit::Requests(configured.quota),
            in_force: Limit::Requests(rule.quota),
        });
        let [configured, in_force] = [self.config().new_sources, self.policy.new_sources].map(Limit::NewSources);
        of_packets.chain(of_gate).chain([Pair { target: Target::NewSources, configured, in_force }])
    }

    fn pair(&self, target: &Target) -> Option<Pair> {
        self.pairs().find(|pair| pair.target == *target)
    }

    fn overridden(&self) -> impl Iterator<Item = Pair> {
        let is_timed = |pair: &Pair| self.reverts.iter().any(|revert| revert.target == pair.target);
        self.pairs().filter(move |pair| pair.in_force != pair.configured || is_timed(pair))
    }

    fn put(&mut self, target: &Target, limit: Limit) {
        match (target, limit) {
            (Target::Rule(name), Limit::Packets(effect)) => self.policy.put_effect(name, *effect),
            (Target::GateRule(name), Limit::Requests(quota)) => {
                let rules = self.gate.iter_mut().flat_map(|gate| &mut gate.rules);
                rules.filter(|rule| *rule.name == **name).for_each(|rule| rule.quota = quota);
            }
            (_, Limit::NewSources(rate)) => self.policy.new_sources = rate,
            (_, limit) => unreachable!("{limit} is no limit of {target}"),
        }
    }

    /// The rule that `set` means. A packet rule goes before a gate rule of the same name.
    fn target(&self, name: Option<&str>) -> Result<Target, Invalid> {
        if let Some(rule) = self.policy.rule_to_set(name) {
            let refusal =
                || Invalid(format!("cannot set rule {:?}: {AUTOMATIC}; use `rule add` for one of your own", rule.name));
            return if rule.is_automatic() { Err(refusal()) } else { Ok(Target::Rule(rule.name.clone())) };
        }
        let has_packet_limits = self.policy.limits().next().is_some();
        if let Some(rule) = self.gate.as_ref().and_then(|gate| gate.rule_to_set(name, has_packet_limits)) {
            return Ok(Target::GateRule(rule.name.to_string()));
        }
        let of_gate = self.gate.iter().flat_map(|gate| &gate.rules).map(|rule| &*rule.name);
        let known = join(self.policy.written().iter().map(|rule| &*rule.name).chain(of_gate));
        let fix =
            if known.is_empty() { "make one with `rule add`".into() } else { format!("give --rule one of: {known}") };
        Err(Invalid(format!("there is no rule {}: {fix}", excerpt(name.unwrap_or("default")))))
    }

    fn changed(&self, limit: &Limit, set: &Set) -> Result<Limit, String> {
        let change = set.change();
        match limit {
            Limit::Packets(effect) => {
                change.apply(effect, self.config().prefix_lengths).map(Box::new).map(Limit::Packets)
            }
            Limit::Requests(_) if change.has_budgets() => Err("it has only a --rate and a --burst".into()),
            Limit::Requests(quota) => gate::check_quota(quota.retuned(change.rate, change.burst)).map(Limit::Requests),
            Limit::NewSources(_) if self.is_gate_alone() => Err("it counts packets, and there is no interface".into()),
            Limit::NewSources(old) => {
                let OrOff(rate) = set.new_sources.as_ref().map_or(OrOff(*old), |typed| typed.value);
                check_new_sources(rate).map(Limit::NewSources)
            }
        }
    }

    /// As `set` leaves them, and what it did in words.
    pub fn with_set(&self, set: &Set, now: u64, largest_packet: u32) -> Result<(Self, Vec<String>), Invalid> {
        if set.reset {
            return self.reset(set.rule.as_deref());
        }
        let has_rule = set.change() != Change::default();
        if !has_rule && set.rule.is_some() {
            return Err(Invalid("--new-sources is one budget over all rules: leave out --rule".into()));
        }
        let rule = has_rule.then(|| self.target(set.rule.as_deref())).transpose()?;
        let targets = Vec::from_iter(rule.into_iter().chain(set.new_sources.as_ref().map(|_| Target::NewSources)));

        let (mut settings, mut lines) = (self.clone(), Vec::new());
        for Pair { target, in_force, .. } in self.pairs().filter(|pair| targets.contains(&pair.target)) {
            let changed = |limit| self.changed(limit, set).map_err(|why| Invalid(format!("{target}: {why}")));
            let limit = changed(&in_force)?;
            let pending = self.reverts.iter().find(|revert| revert.target == target);
            // A lasting change outlasts the end of a timed one too.
            let revert = match (&set.length, pending) {
                (Some(length), _) => {
                    Some((now + length.value.nanos(), pending.map_or(&in_force, |old| &old.to).clone()))
                }
                (None, Some(old)) => Some((old.at, changed(&old.to)?)).filter(|(_, to)| *to != limit),
                (None, None) => None,
            };
            settings.put(&target, limit.clone());
            lines.push(settings.in_words(&target, largest_packet).unwrap_or(format!("{target}: {limit}")));
            settings.reverts.retain(|old| old.target != target);
            if let Some((at, to)) = revert {
                lines.push(format!("in {} it goes back to {to}", Period::rounded(at.saturating_sub(now))));
                settings.reverts.push(Revert { target, at, to });
            }
        }
        Ok((settings, lines))
    }

    fn in_words(&self, target: &Target, largest_packet: u32) -> Option<String> {
        match target {
            Target::Rule(name) => Some(describe::rule(self.rule(name)?, largest_packet)),
            Target::GateRule(name) => {
                Some(self.gate.as_ref()?.rules.iter().find(|rule| *rule.name == **name)?.describe())
            }
            Target::NewSources => None,
        }
    }

    fn reset(&self, name: Option<&str>) -> Result<(Self, Vec<String>), Invalid> {
        let only = name.map(|name| self.target(Some(name))).transpose()?;
        let (mut settings, mut lines) = (self.clone(), Vec::new());
        for Pair { target, configured, .. } in self.overridden() {
            if only.as_ref().is_none_or(|only| *only == target) {
                lines.push(format!("{target} is back at {configured}"));
                settings.reverts.retain(|revert| revert.target != target);
                settings.put(&target, configured);
            }
        }
        lines.extend(lines.is_empty().then(|| "there is no `set` to undo".into()));
        Ok((settings, lines))
    }

    /// Undoes each `set --for` that has run out, and says so.
    pub fn revert(&mut self, now: u64) -> Vec<String> {
        let due = Vec::from_iter(self.reverts.extract_if(.., |revert| revert.at <= now));
        let undo = |Revert { target, to, .. }| {
            let line = format!("a `set --for` has run out: {target} is back at {to}");
            self.put(&target, to);
            line
        };
        due.into_iter().map(undo).collect()
    }

    /// Keeps the timers of what these have inherited from `old`, and says which of its overrides are gone.
    pub fn follow_overrides(&mut self, old: &Self) -> Vec<String> {
        let is_kept = |old: &Pair| {
            self.pair(&old.target)
                .is_some_and(|new| (&new.configured, &new.in_force) == (&old.configured, &old.in_force))
        };
        let gone = Vec::from_iter(old.overridden().filter(|pair| !is_kept(pair)));
        self.reverts = old.reverts.clone();
        self.reverts.retain(|revert| gone.iter().all(|pair| pair.target != revert.target));
        gone.iter()
            .map(|Pair { target, in_force, .. }| format!("discarded the `set` of {target} to {in_force}"))
            .collect()
    }

    /// For `status`.
    pub fn overrides(&self, now: u64) -> Vec<(Target, Override)> {
        let describe = |Pair { target, configured, .. }| {
            let revert = self.reverts.iter().find(|revert| revert.target == target);
            let expires_in_seconds = revert.map(|revert| revert.at.saturating_sub(now).div_ceil(1_000_000_000));
            (target, Override { configured: configured.to_string(), expires_in_seconds })
        };
        self.overridden().map(describe).collect()
    }
}
