//! Takes a snapshot, from the tasks' views and the kernel's counters. It waits for no task that is busy.

use std::time::Duration;

use anyhow::Result;
use ratelimit_common::{Reason, Verdict, layout::NO_RULE_SLOT, tally::Count};

use super::{
    bans::listing,
    handles::Daemon,
    snapshot::{self, Snapshot, Top},
};
use crate::{
    config::{Effect, Rule},
    feeds,
    kernel::{self, Handle},
    observe::{Counter, Defence, Lists, Offender, Sources, Totals},
    policy::{Policy, describe},
};

/// For the bans that rules have started since the last tick. Those of commands are in the view already.
const PATIENCE: Duration = Duration::from_millis(15);

impl Daemon {
    pub fn snapshot(&self) -> Result<Snapshot> {
        if self.bans.busy.elapsed() < PATIENCE {
            self.bans.call_within(PATIENCE, |bans| _ = bans.refresh());
        }
        let (in_force, bans, now) = (self.enforcer.view(), self.bans.view(), kernel::now());
        let (policy, config) = (&in_force.settings.policy, in_force.settings.config());
        let counters = in_force.limiter.as_ref().map_or(Ok(Vec::new()), |limiter| counters(limiter, policy))?;
        let (packets, bytes) = totals(&counters);
        let mut snapshot = Snapshot {
            version: env!("CARGO_PKG_VERSION").into(),
            instance: config.process.instance.to_string(),
            uptime_seconds: (now - self.started) / 1_000_000_000,
            expires_in_seconds: self.deadline.map(|deadline| deadline.saturating_sub(now).div_ceil(1_000_000_000)),
            dry_run: config.process.dry_run,
            packets,
            bytes,
            rules: policy.rules.iter().map(|each| rule(each, in_force.largest_packet(), &counters)).collect(),
            counters,
            bans: bans.counts,
            lists: Lists {
                allow_entries: (config.allow.entries() + bans.allowed_count) as u64,
                deny_entries: config.deny.entries() as u64,
                allowed: bans.allowed.iter().map(listing).collect(),
            },
            reloads: in_force.reloads.clone(),
            store: self.storage.status(),
            parts: snapshot::Parts {
                feeds: self.lists.view().status.clone(),
                gate: None,
                cluster: self.cluster.as_ref().map(|cluster| cluster.status()),
            },
            ..Snapshot::default()
        };
        let crowdsec = self.crowdsec.as_ref().map(|crowdsec| feeds::Status::clone(&crowdsec.view()));
        snapshot
            .parts
            .feeds
            .extend(crowdsec.map(|status| feeds::Status { entries: bans.crowdsec_count as u64, ..status }));
        if let Some((gate, rules)) = self.gate.as_ref().map(|gate| gate.snapshot()) {
            snapshot.parts.gate = Some(gate);
            snapshot.rules.extend(rules);
        }
        if let Some(limiter) = &in_force.limiter {
            let (state, capacity) = (limiter.state(), config.process.max_sources.into());
            snapshot.pinned = limiter.is_pinned();
            snapshot.interfaces = limiter.interfaces();
            snapshot.sources = Sources { tracked: limiter.tracked(policy.sizes()).min(capacity), capacity };
            snapshot.defence = Defence { active: state.is_defending(now), new_sources: config.new_sources };
            (snapshot.bans.started, snapshot.bans.missed) =
                (state.bans_started.word.get(), state.bans_missed.word.get());
        }
        Ok(snapshot)
    }

    pub fn top(&self) -> Result<Top> {
        let (status, sources) = (self.snapshot()?, self.worst_sources()?);
        Ok(Top { sources, bans: self.bans.view().bans.iter().map(listing).collect(), status })
    }

    pub fn worst_sources(&self) -> Result<Vec<Offender>> {
        let in_force = self.enforcer.view();
        let Some(limiter) = &in_force.limiter else { return Ok(Vec::new()) };
        let geo = &in_force.settings.config().geo;
        let worst = self.offenders.view().worst_since(limiter)?.into_iter();
        Ok(worst.map(|each| Offender { place: geo.place(each.source.ip()), ..each }).collect())
    }
}

pub fn counters(limiter: &Handle, policy: &Policy) -> Result<Vec<Counter>> {
    let slots = limiter.slots();
    let interfaces = limiter.interfaces();
    let mut counts = limiter.counts()?;
    // Prometheus cannot see the rise of a series that appears already risen, so the usual ones start at zero.
    let mut usual = vec![Verdict::new(Reason::NotIp, NO_RULE_SLOT, false)];
    for (rule, record) in policy.rules.iter().zip(&slots.records) {
        let reasons: &[Reason] = match rule.effect {
            Effect::Pass => &[Reason::PassAction],
            Effect::Drop => &[Reason::DropAction],
            Effect::Limit(_) | Effect::Budget(_) => &[Reason::WithinLimit, Reason::OverLimit],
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
        subnet_rate: limits.and_then(|limits| limits.budgets.subnet_rate),
        total_rate: limits.and_then(|limits| limits.budgets.total_rate),
        dry_run: rule.dry_run,
        packets: totals(counters.iter().filter(|counter| counter.rule == rule.name)).0,
        gate: None,
    }
}
