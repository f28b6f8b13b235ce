//! `explain`: goes through the steps that a packet of one source would take.

use std::net::IpAddr;

use anyhow::Result;
use ratelimit_common::{
    address::Family,
    layout,
    limit::{Limit, Request},
};

use super::{Core, book::Kind};
use crate::{
    config::{Limits, Match},
    control::Report,
    kernel::{self, Limiter},
    observe::{Listing, Offender},
    policy::{Meter, describe},
    units::{Period, Prefix},
};

fn time_left(entry: &Listing) -> String {
    let length = |seconds| format!("for another {}", Period(std::time::Duration::from_secs(seconds)));
    entry.expires_in_seconds.map_or("until that is lifted".into(), length)
}

impl Core {
    pub(super) fn explain(&self, ip: IpAddr) -> Result<Report> {
        let config = &self.settings.policy.config;
        let source = Prefix::from(ip);
        let ban = self.book.covering(Kind::Ban, source);
        let (refused, rules_follow) = match self.limiter {
            Some(_) => ("dropped", " The first of these that matches a packet decides it:"),
            None => ("refused", ""),
        };
        let mut lines = Vec::new();
        if let Some(entry) = config.allow.entry_for(ip) {
            lines.push(format!("{ip} passes: it is allowed by the list entry {entry}"));
        } else if let Some(entry) = self.book.covering(Kind::Allow, source) {
            lines.push(format!("{ip} passes: {} is allowed {}", entry.source, time_left(&entry)));
        } else if let Some(entry) = config.deny.entry_for(ip) {
            lines.push(format!("{ip} is {refused}: it is denied by the list entry {entry}"));
        } else if let Some(entry) =
            ban.as_ref().filter(|entry| !entry.reason.ends_with("(dry run)") || config.process.dry_run)
        {
            lines.push(format!(
                "{ip} is {refused}: {} is banned {} ({})",
                entry.source,
                time_left(entry),
                entry.reason
            ));
        } else {
            let but = if self.gate.is_some() { ", unless a gate rule below says so" } else { "" };
            lines.push(format!("{ip} is in no list and under no ban{but}.{rules_follow}"));
            self.explain_rules(ip, &mut lines)?;
        }
        // A flooding source's bucket is often caught with the one token that it has just been given.
        let offenders = self.limiter.as_ref().map(|limiter| self.offenders.worst(limiter)).transpose()?;
        let recent =
            offenders.into_iter().flatten().find(|each| each.source.covers(ip) && each.dropped_per_second > 0.0);
        lines.extend(recent.map(|Offender { source, dropped_per_second, reason, .. }| {
            format!("In the last few seconds, {dropped_per_second:.1} packets a second from {source} were refused, mostly as {reason}.")
        }));
        lines.extend(self.explain_gate(ip));
        lines.extend(config.process.dry_run.then(|| "This is a dry run, so every packet passes all the same.".into()));
        Ok(Report { lines, warnings: Vec::new() })
    }

    fn explain_rules(&self, ip: IpAddr, lines: &mut Vec<String>) -> Result<()> {
        let Some(limiter) = &self.limiter else { return Ok(()) };
        lines.extend(
            self.settings.policy.config.spare_established.then(|| "  packets of established connections pass".into()),
        );
        for (rule, record) in self.settings.policy.rules.iter().zip(&limiter.slots().records) {
            if rule.matches.from.as_ref().is_some_and(|from| !from.covers(Prefix::from(ip))) {
                continue;
            }
            lines.push(format!("  {}", describe::rule(rule, limiter.largest_packet())));
            if let Some(entry) = rule.matches.from.as_ref().and_then(|from| from.entry_for(ip)) {
                lines.push(format!("    it is covered by {entry}"));
            }
            if let Some(limits) = rule.limits() {
                lines.extend(budgets(limiter, limits, record, ip)?.into_iter().map(|line| format!("    {line}")));
            }
            if rule.dry_run {
                let trial = self.book.covering(Kind::Ban, ip.into());
                lines.extend(
                    trial.map(|ban| format!("    {} would be banned {} ({})", ban.source, time_left(&ban), ban.reason)),
                );
                lines.push("    this rule is a dry run, so its packets pass all the same".into());
            }
            if (Match { from: None, ..rule.matches.clone() }) == Match::default() {
                return Ok(());
            }
        }
        lines.push("  no rule: the packet passes".into());
        Ok(())
    }
}

fn budgets(limiter: &Limiter, limits: &Limits, record: &layout::Rule, ip: IpAddr) -> Result<Vec<String>> {
    let now = kernel::now();
    let bucket = Prefix::new(ip, *Family::of(ip).pick(&limits.prefix_lengths));
    let own = limiter.source_meter(record, ip)?;
    let mut lines = Vec::new();
    if own.is_none() && limiter.state().is_defending(now) {
        lines.push("it is not tracked and the flood defence is active, so its first packet may be dropped".into());
    }
    let mut meters = vec![(bucket.to_string(), &record.limit, own.unwrap_or_else(|| Meter::fresh(&record.limit)))];
    if limits.subnet_rate.is_some() {
        meters.push(("its subnet".into(), &record.subnet, limiter.subnet_meter(record, ip)?));
    }
    if limits.total_rate.is_some() {
        meters.push(("all sources".into(), &record.total, limiter.total_meter(record)));
    }

    let cost = |limit: &Limit, meter: &Meter| match meter {
        Meter::Log(_) => 1,
        Meter::Cells(_) => {
            u64::from(record.cost) * if limit.counts_bytes() { limiter.largest_packet().into() } else { 1 }
        }
    };
    let mut longest = Some(0);
    for (owner, limit, meter) in meters {
        let unit = if limit.counts_bytes() { "bytes" } else { "packets" };
        lines.push(format!("budget left for {owner}: {} of {} {unit}", meter.remaining(limit, now), limit.capacity));
        longest = longest.zip(meter.wait(&Request { limit, now, cost: cost(limit, &meter) })).map(|(a, b)| a.max(b));
    }
    let packet = if record.limit.counts_bytes() { "full-sized packet" } else { "packet" };
    lines.push(match longest {
        Some(0) => format!("the next {packet} passes now"),
        Some(wait) => format!(
            "it is over the limit, so its packets are dropped; the next {packet} will pass in {}",
            Period::rounded(wait)
        ),
        None => format!("a {packet} can never pass"),
    });
    Ok(lines)
}
