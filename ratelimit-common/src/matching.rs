//! Finds the rules that a packet matches.

use crate::{
    Host, Now, Path, Reason, exempt,
    layout::{Features, Rule},
    opaque,
    packet::{Packet, UDP},
    pattern::MAX_AUTOMATIC,
    payload::{self, Extent},
    tables::{self, MAX_RULES, RuleSet, class},
};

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

/// The rules whose keys accept a packet from a source of this class, but for `established`, `payload` and their end.
#[inline(always)]
pub fn candidates<'a>(host: impl Host<'a>, packet: &Packet, class: u32) -> RuleSet {
    let (config, features) = (host.config(), host.features());
    if !features.has(Features::MATCHING) {
        return RuleSet([(!features.has(Features::NO_RULES)).into(), 0]);
    }
    let mut rules = RuleSet::at(host, tables::shape(packet));
    let mut narrow = |feature, row: u32| {
        if features.has(feature) {
            rules = rules.and(RuleSet::at(host, row));
        }
    };
    narrow(Features::SOURCE_TABLE, config.sources.class_rows + class);
    narrow(Features::PORT_TABLE, config.port_rows + packet.port);
    narrow(Features::SOURCE_PORT_TABLE, config.source_port_rows + packet.source_port);
    narrow(Features::LENGTH_TABLE, config.length_rows + packet.length.min(0xffff));
    narrow(Features::TTL_TABLE, config.ttl_rows + packet.hop_limit);
    narrow(Features::FLAGS_TABLE, config.flag_rows + tables::flag_row(packet));
    if features.has(Features::DESTINATION_TABLE) {
        let class = config.destinations.class(host, packet.family, packet.destination);
        rules = rules.and(RuleSet::at(host, config.destinations.class_rows + class));
    }
    rules
}

/// The index of the candidate that decides a packet, or the reason why none does.
#[inline(always)]
pub fn first_rule<'a>(
    host: impl Host<'a>,
    path: Path,
    packet: &Packet,
    mut rules: RuleSet,
    now: Now,
) -> Option<Result<u32, Reason>> {
    let (config, features) = (host.config(), host.features());
    let spare = features.has(Features::SPARE_ESTABLISHED);
    if !features.has(Features::MATCHING) {
        return Some(if features.has(Features::NO_RULES) {
            Err(Reason::NoRule)
        } else if spare && exempt::is_established(host, path, packet, now)? {
            Err(Reason::Established)
        } else {
            Ok(0)
        });
    }
    let has_candidates = !rules.is_empty();
    if features.has(Features::EXTRA_RULES) {
        rules = rules.without(RuleSet(config.extra_rules));
    }
    let mut otherwise = Reason::NoRule;
    if (spare || features.has(Features::ESTABLISHED_RULES)) && has_candidates {
        let (established, others) = (RuleSet(config.established_rules), RuleSet(config.unestablished_rules));
        // The socket lookup is slow, so it is made only when the answer matters.
        let matters = spare || !rules.and(established).is_empty() || !rules.and(others).is_empty();
        if !matters || !exempt::is_established(host, path, packet, now)? {
            rules = rules.without(established);
        } else if spare {
            (rules, otherwise) = (rules.and(established), Reason::Established);
        } else {
            rules = rules.without(others);
        }
    }
    Some(first_of(host, packet, rules, now).ok_or(otherwise))
}

/// The first of these whose conditions hold too.
#[inline(always)]
pub(crate) fn first_of<'a>(host: impl Host<'a>, packet: &Packet, rules: RuleSet, now: Now) -> Option<u32> {
    if !host.features().has(Features::CONDITIONS) {
        return rules.first();
    }
    Some(host.first_in_force(rules.0[0], rules.0[1], Extent::of(packet), now)).filter(|&index| index < MAX_RULES as u32)
}

/// The body of [`Host::first_in_force`]. `MAX_RULES` if there is none.
#[inline(always)]
pub fn first_in_force<'a>(host: impl Host<'a>, low: u64, high: u64, extent: Extent, now: Now) -> u32 {
    let mut rules = RuleSet([low, high]);
    for _ in 0..MAX_RULES {
        let Some(index) = rules.first() else { break };
        if host.is_in_force(index, extent, now) {
            return index;
        }
        rules = rules.without_first();
    }
    MAX_RULES as u32
}

/// The body of [`Host::is_in_force`].
#[inline(always)]
pub fn is_in_force<'a>(host: impl Host<'a>, index: u32, extent: Extent, now: Now) -> bool {
    let rule = host.rule(index);
    (rule.until == 0 || now.is_before(host, rule.until)) && payload::accepts(host, rule.payloads, extent)
}

/// The first automatic rule that matches.
#[inline(always)]
pub(crate) fn automatic_rule<'a>(host: impl Host<'a>, path: Path, packet: &Packet, now: Now) -> Option<&'a Rule> {
    // Nearly always there is none, or all have ended.
    (!host.features().has(Features::QUIET) && now.earliest < host.automatic_until()).then_some(())?;
    // Older verifiers go through the rest of the path once for each index that they can tell apart.
    let index = match path {
        Path::Short if !host.features().has(Features::MATCHING) => {
            return search_automatic(host, path, packet, now).map(|(_, rule)| rule);
        }
        Path::Short => search_automatic(host, path, packet, now)?.0 ^ host.state().zero.word.get() as u32,
        Path::Full => Some(host.first_automatic(packet, now)).filter(|&index| index < MAX_RULES as u32)?,
    };
    Some(host.rule(index))
}

/// The body of [`Host::first_automatic`]. `MAX_RULES` if there is none.
#[inline(always)]
pub fn first_automatic<'a>(host: impl Host<'a>, packet: &Packet, now: Now) -> u32 {
    search_automatic(host, Path::Full, packet, now).map_or(MAX_RULES as u32, |(index, _)| index)
}

/// They follow the other rules, up to the first that is blank.
#[inline(always)]
fn search_automatic<'a>(host: impl Host<'a>, path: Path, packet: &Packet, now: Now) -> Option<(u32, &'a Rule)> {
    for index in (0..MAX_AUTOMATIC).map(|offset| host.config().first_automatic + offset) {
        let rule = host.rule(index);
        if index >= MAX_RULES as u32 || rule.until == 0 {
            break;
        }
        if now.earliest < rule.until && rule.pattern.matches(packet, || first_bytes(host, path, packet)) {
            return Some((index, rule));
        }
    }
    None
}

#[inline(always)]
fn first_bytes<'a>(host: impl Host<'a>, path: Path, packet: &Packet) -> u64 {
    // There a UDP payload's offset is a constant, and a pattern asks only for bytes that the payload has.
    if path == Path::Short
        && packet.protocol == UDP
        && let Some(word) = host.word_in_place(u32::from(packet.transport_at) + 8)
    {
        return word;
    }
    // Or the optimiser would prepare for this before the first rule is tried.
    payload::first_bytes(host, &Packet { length: opaque(packet.length as usize) as u32, ..*packet })
}
