//! The path of a packet, from the parser to its verdict.

use crate::{
    Host, Now, Path, Reason, Verdict,
    ban::{self, BanStatus},
    exempt,
    layout::{Features, NO_RULE_SLOT, Rule},
    packet::Packet,
    source,
    tables::{self, RuleSet, class},
};

/// Decides a packet, and charges whatever it spends. None if the short path gives up: the full one never does.
#[inline(always)]
pub fn decide<'a>(host: impl Host<'a>, path: Path, packet: &Packet, now: Now) -> Option<Verdict> {
    let features = host.features();
    let dry_run = features.has(Features::DRY_RUN);
    let without_rule = |reason| Some(Verdict::new(reason, NO_RULE_SLOT, dry_run));

    if features.has(Features::DEADLINE) && !now.is_before(host, host.config().deadline) {
        return without_rule(Reason::NoRule);
    }
    if exempt::is_candidate(host, packet) {
        path.full()?;
        if let Some(reason) = exempt::reason(host, packet) {
            return without_rule(reason);
        }
    }

    let class = source_class(host, packet);
    if class == class::ALLOWED {
        return without_rule(Reason::Allowed);
    }
    match ban::status(host, path, packet, now)? {
        BanStatus::Allowed => return without_rule(Reason::Allowed),
        _ if class == class::DENIED => return without_rule(Reason::Denied),
        BanStatus::BannedByOperator | BanStatus::BannedByRule => return without_rule(Reason::Banned),
        BanStatus::Ordinary => {}
    }

    let rule = match first_rule(host, path, packet, class)? {
        Ok(index) => host.rule(index),
        Err(reason) => return without_rule(reason),
    };
    let reason = apply(host, path, packet, rule, now)?;
    Some(Verdict::new(reason, rule.slot, dry_run || (features.has(Features::DRY_RULES) && rule.dry_run != 0)))
}

/// What the lists and the rules' `from` make of the source. Behind NAT64, its IPv4 part stands in if they make nothing.
#[inline(always)]
pub fn source_class<'a>(host: impl Host<'a>, packet: &Packet) -> u32 {
    if !host.features().has(Features::SOURCE_TABLE) {
        return class::UNLISTED;
    }
    let table = &host.config().sources;
    match table.class(host, packet.family, packet.source) {
        class::UNLISTED if packet.is_nat64() => table.class_v4(host, packet.client.address),
        class => class,
    }
}

/// The index of the rule that decides a packet from a source of this class, or the reason why none does.
#[inline(always)]
pub fn first_rule<'a>(host: impl Host<'a>, path: Path, packet: &Packet, class: u32) -> Option<Result<u32, Reason>> {
    let (config, features) = (host.config(), host.features());
    let spare = features.has(Features::SPARE_ESTABLISHED);
    if !features.has(Features::MATCHING) {
        return Some(if spare && exempt::is_established(host, path, packet)? {
            Err(Reason::Established)
        } else {
            Ok(0)
        });
    }

    let mut rules = RuleSet::at(host, tables::shape(packet));
    if features.has(Features::SOURCE_TABLE) {
        rules = rules.and(RuleSet::at(host, config.sources.class_rows + class));
    }
    if features.has(Features::PORT_TABLE) {
        rules = rules.and(RuleSet::at(host, config.port_rows + packet.port));
    }
    if features.has(Features::SOURCE_PORT_TABLE) {
        rules = rules.and(RuleSet::at(host, config.source_port_rows + packet.source_port));
    }
    if features.has(Features::DESTINATION_TABLE) {
        let class = config.destinations.class(host, packet.family, packet.destination);
        rules = rules.and(RuleSet::at(host, config.destinations.class_rows + class));
    }

    if (spare || features.has(Features::ESTABLISHED_RULES)) && !rules.is_empty() {
        let (established, others) = (RuleSet(config.established_rules), RuleSet(config.unestablished_rules));
        // The socket lookup is slow, so it is made only when the answer matters.
        let matters = spare || !rules.and(established).is_empty() || !rules.and(others).is_empty();
        if !matters || !exempt::is_established(host, path, packet)? {
            rules = rules.without(established);
        } else if spare {
            return Some(rules.and(established).first().ok_or(Reason::Established));
        } else {
            rules = rules.without(others);
        }
    }
    Some(rules.first().ok_or(Reason::NoRule))
}

#[inline(always)]
fn apply<'a>(host: impl Host<'a>, path: Path, packet: &Packet, rule: &Rule, now: Now) -> Option<Reason> {
    let features = host.features();
    if features.has(Features::ACTIONS) && rule.action != Rule::LIMIT {
        return Some(if rule.action == Rule::PASS { Reason::PassAction } else { Reason::DropAction });
    }
    // Only within its own rule: anywhere else, a ban that passes packets would be a way round the other rules.
    if features.has(Features::DRY_RULES) && rule.dry_run != 0 && rule.ban.is_on() {
        path.full()?;
        if ban::is_banned_in_dry_run(host, packet, rule, now) {
            return Some(Reason::Banned);
        }
    }
    source::limit(host, path, packet, rule, now)
}
