//! `explain`: goes through the steps that a packet of one source would take.

use std::net::IpAddr;

use anyhow::Result;
use ratelimit_common::{
    address::{Client, Family},
    layout,
    limit::{Limit, Request},
};

use super::{ban_commands::time_left, bans::listing, handles::Daemon};
use crate::{
    config::{Limits, Match},
    control::Report,
    kernel::{self, Handle},
    observe::{Listing, Offender},
    policy::{Meter, Policy, describe},
    units::{Period, Prefix},
};

fn terms(entry: &Listing) -> String {
    format!("{} ({})", time_left(entry.expires_in_seconds), entry.origin())
}

impl Daemon {
    pub fn explain(&self, ip: IpAddr) -> Result<Report> {
        let in_force = self.enforcer.view();
        let (config, source) = (in_force.settings.config(), Prefix::from(ip));
        let [allowed, ban, dry_run_ban] = self.bans.call(move |bans| {
            let bans = bans.refresh();
            let ban = |dry_run| source.spellings().find_map(|source| bans.table.ban_covering(source, dry_run));
            let allowed = source.spellings().find_map(|source| bans.allowed(source));
            [allowed, ban(false).or_else(|| source.spellings().find_map(|source| bans.of_crowdsec(source))), ban(true)]
                .map(|found| found.as_ref().map(listing))
        })?;
        let (refused, rules_follow) = match in_force.limiter {
            Some(_) => ("dropped", " The first of these that matches a packet decides it:"),
            None => ("refused", ""),
        };
        let mut lines = Vec::new();
        if let Some(entry) = config.allow.entry_for(ip) {
            lines.push(format!("{ip} passes: it is allowed by the list entry {entry}"));
        } else if let Some(entry) = allowed {
            lines.push(format!("{ip} passes: {} is allowed {}", entry.source, terms(&entry)));
        } else if let Some(entry) = config.deny.entry_for(ip) {
            lines.push(format!("{ip} is {refused}: it is denied by the list entry {entry}"));
        } else if let Some(entry) = ban.or(dry_run_ban.clone().filter(|_| config.process.dry_run)) {
            lines.push(format!("{ip} is {refused}: {} is banned {}", entry.source, terms(&entry)));
        } else {
            let but = if self.gate.is_some() { ", unless a gate rule below says so" } else { "" };
            lines.push(format!("{ip} is in no list and under no ban{but}.{rules_follow}"));
            if let Some(limiter) = &in_force.limiter {
                lines.extend(rules(&in_force.settings.policy, limiter, ip, dry_run_ban)?);
            }
        }
        let place = config.geo.place(ip);
        lines.extend((place != Default::default()).then(|| format!("It is in {place}.")));
        // A flooding source's bucket is often caught with the one token that it has just been given.
        let is_it = |each: &Offender| source.spellings().any(|source| each.source.covers(source));
        let recent = self.worst_sources()?.into_iter().find(|each| is_it(each) && each.dropped_per_second > 0.0);
        lines.extend(recent.map(|Offender { source, dropped_per_second, reason, .. }| {
            format!("In the last few seconds, {dropped_per_second:.1} packets a second from {source} were refused, mostly as {reason}.")
        }));
        lines.extend(self.gate.iter().flat_map(|gate| gate.explain(ip)));
        lines.extend(config.process.dry_run.then(|| "This is a dry run, so every packet passes all the same.".into()));
        Ok(Report { lines, warnings: Vec::new() })
    }
}

fn rules(policy: &Policy, limiter: &Handle, ip: IpAddr, dry_run_ban: Option<Listing>) -> Result<Vec<String>> {
    let mut lines = Vec::new();
    lines.extend(policy.config.spare_established.then(|| "  packets of established connections pass".into()));
    for (rule, record) in policy.rules.iter().zip(&limiter.slots().records) {
        let entry = rule.matches.from.as_ref().map(|from| from.entry_for(ip));
        if entry == Some(None) {
            continue;
        }
        lines.push(format!("  {}", describe::rule(rule, limiter.largest_packet())));
        lines.extend(entry.flatten().map(|entry| format!("    it is covered by {entry}")));
        if let Some(limits) = rule.limits() {
            lines.extend(budgets(limiter, limits, record, ip)?.into_iter().map(|line| format!("    {line}")));
        }
        if rule.dry_run {
            lines.extend(dry_run_ban.iter().map(|ban| format!("    {} would be banned {}", ban.source, terms(ban))));
            lines.push("    this rule is a dry run, so its packets pass all the same".into());
        }
        if (Match { from: None, ..rule.matches.clone() }) == Match::default() {
            return Ok(lines);
        }
    }
    lines.push("  no rule: the packet passes".into());
    Ok(lines)
}

fn budgets(limiter: &Handle, limits: &Limits, record: &layout::Rule, ip: IpAddr) -> Result<Vec<String>> {
    let now = kernel::now();
    let client = Client::from(ip).ip();
    let bucket = Prefix::new(client, *Family::of(client).pick(&limits.prefix_lengths));
    let own = limiter.source_meter(record, ip)?;
    let mut lines = Vec::new();
    if own.is_none() && limiter.state().is_defending(now) {
        lines.push("it is not tracked and the flood defence is active, so its first packet may be dropped".into());
    }
    let mut meters = vec![(bucket.to_string(), &record.limit, own.unwrap_or_else(|| Meter::fresh(&record.limit)))];
    if limits.budgets.subnet_rate.is_some() {
        meters.push(("its subnet".into(), &record.subnet, limiter.subnet_meter(record, ip)?));
    }
    if limits.budgets.total_rate.is_some() {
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
