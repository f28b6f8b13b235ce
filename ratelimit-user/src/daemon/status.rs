//! Takes a snapshot.

use anyhow::Result;
use ratelimit_common::{Reason, Verdict, layout::NO_RULE_SLOT, tally::Count};

use super::{Daemon, Snapshot, Top, snapshot};
use crate::{
    config::{Effect, Rule},
    kernel::{self, Limiter},
    observe::{Counter, Defence, Lists, Sources, Totals},
    policy::{Policy, describe},
};

/// Of bans and allow entries, in answers that are asked for often.
const MAX_LISTED: usize = 100;

impl Daemon {
    pub(super) fn snapshot(&self) -> Result<Snapshot> {
        let mut core = self.core();
        let core = core.refreshed()?;
        let (config, now) = (&core.settings.policy.config, kernel::now());
        let counters = core
            .limiter
            .as_ref()
            .map(|limiter| counters(limiter, &core.settings.policy))
            .transpose()?
            .unwrap_or_default();
        let (packets, bytes) = totals(&counters);
        let mut snapshot = Snapshot {
            version: env!("CARGO_PKG_VERSION").into(),
            instance: config.process.instance.to_string(),
            uptime_seconds: (now - self.started) / 1_000_000_000,
            expires_in_seconds: self.deadline.map(|deadline| deadline.saturating_sub(now).div_ceil(1_000_000_000)),
            dry_run: config.process.dry_run,
            packets,
            bytes,
            rules: core.settings.policy.rules.iter().map(|each| rule(each, core.largest_packet(), &counters)).collect(),
            counters,
            bans: core.book.counts(),
            lists: Lists {
                allow_entries: (config.allow.entries() + core.book.allowed().count()) as u64,
                deny_entries: config.deny.entries() as u64,
                allowed: core.book.allowed().take(MAX_LISTED).collect(),
            },
            reloads: core.reloads.clone(),
            parts: snapshot::Parts { gate: None, cluster: core.fleet.as_ref().map(|fleet| fleet.cluster.status()) },
            ..Snapshot::default()
        };
        if let Some((gate, rules)) = core.gate.as_ref().map(|gate| gate.snapshot()) {
            snapshot.parts.gate = Some(gate);
            snapshot.rules.extend(rules);
        }
        if let Some(limiter) = &core.limiter {
            let (state, capacity) = (limiter.state(), config.process.max_sources.into());
            snapshot.pinned = limiter.is_pinned();
            snapshot.interfaces = limiter.interfaces();
            snapshot.sources =
                Sources { tracked: limiter.tracked(core.settings.policy.sizes()).min(capacity), capacity };
            snapshot.defence = Defence { active: state.is_defending(now), new_sources: config.new_sources };
            (snapshot.bans.started, snapshot.bans.missed) =
                (state.bans_started.word.get(), state.bans_missed.word.get());
        }
        Ok(snapshot)
    }

    pub(super) fn top(&self) -> Result<Top> {
        let status = self.snapshot()?;
        let core = self.core();
        let sources =
            core.limiter.as_ref().map(|limiter| core.offenders.worst(limiter)).transpose()?.unwrap_or_default();
        Ok(Top { sources, bans: core.book.bans().take(MAX_LISTED).collect(), status })
    }
}

pub fn counters(limiter: &Limiter, policy: &Policy) -> Result<Vec<Counter>> {
    let slots = limiter.slots();
    let interfaces = limiter.interfaces();
    let mut counts = limiter.counts()?;
    // Prometheus cannot see the rise of a series that appears already risen, so the usual ones start at zero.
    let mut usual = vec![Verdict::new(Reason::NotIp, NO_RULE_SLOT, false)];
    for (rule, record) in policy.rules.iter().zip(&slots.records) {
        let reasons: &[Reason] = match rule.effect {
            Effect::Pass => &[Reason::PassAction],
            Effect::Drop => &[Reason::DropAction],
            Effect::Limit(_) => &[Reason::WithinLimit, Reason::OverLimit],
        };
        let dry_run = rule.dry_run || policy.config.process.dry_run;
        usual.extend(reasons.iter().map(|&reason| Verdict::new(reason, record.slot, dry_run)));
    }
    counts.extend(
        interfaces.iter().flat_map(|each| usual.iter().map(|&verdict| (each.name.as_str(), verdict, Count::default()))),
    );
    counts.sort_by_key(|&(iface, verdict, _)| (iface, verdict.slot, verdict.reason, verdict.would_drop()));
    counts.dedup_by_key(|&mut (iface, verdict, _)| (iface, verdict));

    let counter = |(iface, verdict, Count { packets, bytes }): (&str, Verdict, Count)| Counter {
        iface: iface.into(),
        rule: slots.names.get(verdict.slot as usize).cloned().unwrap_or_default(),
        verdict: verdict.into(),
        reason: verdict.reason.into(),
        packets,
        bytes,
    };
    Ok(counts.into_iter().map(counter).collect())
}

/// Packets, then bytes.
pub fn totals<'a>(counters: impl IntoIterator<Item = &'a Counter>) -> (Totals, Totals) {
    let (mut packets, mut bytes) = (Totals::default(), Totals::default());
    for counter in counters {
        packets.add(counter.verdict, counter.packets);
        bytes.add(counter.verdict, counter.bytes);
    }
    (packets, bytes)
}

fn rule(rule: &Rule, largest_packet: u32, counters: &[Counter]) -> snapshot::Rule {
    let limits = rule.limits();
    snapshot::Rule {
        name: rule.name.clone(),
        matches: describe::matches(&rule.matches),
        action: limits.is_none().then(|| if rule.effect == Effect::Pass { "pass" } else { "drop" }.into()),
        rate: limits.map(|limits| limits.quota.rate),
        burst: limits.map(|limits| limits.quota.capacity(largest_packet)),
        algorithm: limits.map(|limits| limits.quota.algorithm),
        subnet_rate: limits.and_then(|limits| limits.subnet_rate),
        total_rate: limits.and_then(|limits| limits.total_rate),
        dry_run: rule.dry_run,
        packets: totals(counters.iter().filter(|counter| counter.rule == rule.name)).0,
        gate: None,
    }
}
