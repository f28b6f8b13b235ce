//! `[[rule]]`: which packets, and what to do with them.

use std::{collections::BTreeSet, fmt, path::PathBuf, str::FromStr};

use clap::ValueEnum;
use ratelimit_common::{
    ban,
    limit::sliding_log::MAX_RING,
    packet::{ICMP, ICMPV6, SCTP, TCP, UDP},
};
use serde::Deserialize;

use super::{
    document::Document,
    list::{Addresses, ListReader},
    place::{Asn, Country, PlaceFilter, Places},
    quota::{Algorithm, BanKeys, BanTerms, Quota},
    values::{Many, Parsed, spelt_as_flag, value},
};
use crate::units::{Amount, Ports, Rate, Span, excerpt};

/// Half of what the kernel can look up, which leaves room for bans from an earlier policy, the gate and the fleet.
const MAX_BAN_LENGTHS: usize = ban::MAX_LENGTHS / 2;

#[derive(Clone, Debug, PartialEq)]
pub struct Rule {
    pub name: String,
    pub matches: Match,
    pub effect: Effect,
    pub dry_run: bool,
}

/// None matches anything.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Match {
    pub from: Option<Addresses>,
    pub to: Option<Addresses>,
    pub protocols: Option<Vec<Protocol>>,
    pub ports: Option<Vec<Ports>>,
    pub source_ports: Option<Vec<Ports>>,
    pub syn: Option<bool>,
    pub fragments: Option<bool>,
    pub established: Option<bool>,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Effect {
    Pass,
    Drop,
    Limit(Limits),
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Limits {
    pub quota: Quota,
    pub prefix_lengths: [u8; 2],
    pub subnet_rate: Option<Rate>,
    pub total_rate: Option<Rate>,
    pub ban: Option<BanTerms>,
    pub shared: bool,
}

impl Rule {
    pub fn limits(&self) -> Option<&Limits> {
        if let Effect::Limit(limits) = &self.effect { Some(limits) } else { None }
    }
}

impl Limits {
    pub fn check(self) -> Result<Self, String> {
        self.quota.check(MAX_RING as u64)?;
        for (key, rate) in [("subnet_rate", self.subnet_rate), ("total_rate", self.total_rate)] {
            if let Some(rate) = rate {
                Quota { cost: self.quota.cost, ..Quota::of(rate) }.check(0).map_err(|why| format!("{key}: {why}"))?;
            }
        }
        if self.shared && !self.quota.algorithm.has_burst() {
            return Err(format!("{} cannot be shared, as it keeps no debt: use token-bucket", self.quota.algorithm));
        }
        Ok(self)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Protocol {
    /// Both versions.
    Icmp,
    Number(u8),
}

impl Protocol {
    const NAMES: [(&str, u32); 7] =
        [("tcp", TCP), ("udp", UDP), ("sctp", SCTP), ("icmpv6", ICMPV6), ("gre", 47), ("esp", 50), ("igmp", 2)];

    pub fn includes(self, protocol: u32) -> bool {
        match self {
            Self::Icmp => matches!(protocol, ICMP | ICMPV6),
            Self::Number(number) => protocol == u32::from(number),
        }
    }
}

impl FromStr for Protocol {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let name = text.trim().to_ascii_lowercase();
        let named = Self::NAMES.iter().find(|(known, _)| *known == name).map(|&(_, number)| number as u8);
        match named.or(name.parse().ok()) {
            Some(number) => Ok(Self::Number(number)),
            None if name == "icmp" => Ok(Self::Icmp),
            None => Err(format!("{} is not tcp, udp, icmp or a protocol number up to 255", excerpt(text))),
        }
    }
}

impl fmt::Display for Protocol {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let Self::Number(number) = *self else { return f.write_str("ICMP") };
        match Self::NAMES.iter().find(|&&(_, known)| known == u32::from(number)) {
            Some((name, _)) => f.write_str(&name.to_uppercase()),
            None => write!(f, "protocol {number}"),
        }
    }
}

#[derive(Clone, Copy, ValueEnum)]
enum Action {
    Pass,
    Drop,
}
spelt_as_flag!(Action);

#[derive(Clone, Copy, Deserialize)]
#[serde(try_from = "i64")]
pub struct PrefixLength<const MAX: u8>(u8);

impl<const MAX: u8> TryFrom<i64> for PrefixLength<MAX> {
    type Error = String;

    fn try_from(length: i64) -> Result<Self, String> {
        u8::try_from(length)
            .ok()
            .filter(|&length| length <= MAX)
            .map(Self)
            .ok_or(format!("the length is from 0 to {MAX}"))
    }
}

impl<const MAX: u8> From<PrefixLength<MAX>> for u8 {
    fn from(length: PrefixLength<MAX>) -> Self {
        length.0
    }
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct RuleKeys {
    name: String,
    from: Option<Many<Span>>,
    from_files: Option<Many<PathBuf>>,
    from_feeds: Option<Many<String>>,
    from_countries: Option<Many<Country>>,
    not_from_countries: Option<Many<Country>>,
    from_asns: Option<Many<Asn>>,
    not_from_asns: Option<Many<Asn>>,
    to: Option<Many<Span>>,
    protocol: Option<Many<Protocol>>,
    ports: Option<Many<Ports>>,
    source_ports: Option<Many<Ports>>,
    syn: Option<bool>,
    fragments: Option<bool>,
    established: Option<bool>,
    action: Option<Parsed<Action>>,
    rate: Option<Parsed<Rate>>,
    burst: Option<Parsed<Amount>>,
    algorithm: Option<Parsed<Algorithm>>,
    cost: Option<u32>,
    subnet_rate: Option<Parsed<Rate>>,
    total_rate: Option<Parsed<Rate>>,
    ban: Option<BanKeys>,
    ipv4_prefix: Option<PrefixLength<32>>,
    ipv6_prefix: Option<PrefixLength<128>>,
    shared: Option<bool>,
    dry_run: bool,
}

/// A rule's keys, with their offset in the file unless flags made the rule.
pub type Placed = (Option<usize>, RuleKeys);

/// Names go into logs, labels and Redis keys.
pub fn check_name(name: &str) -> Result<(), String> {
    if name.trim().is_empty() {
        return Err("it needs a name, which its counters and `set` go by".into());
    }
    if name.len() > 64 || name.contains(char::is_control) {
        return Err("a name has at most 64 bytes, and no control characters".into());
    }
    Ok(())
}

pub fn check_all(
    rules: Vec<Placed>,
    lengths: [u8; 2],
    document: &Document,
    lists: &mut ListReader,
) -> Result<Vec<Rule>, String> {
    let mut checked: Vec<Rule> = Vec::new();
    for (offset, keys) in rules {
        let place = offset.map(|offset| document.place(offset));
        let context = place.map_or(String::new(), |place| format!("{place}: rule {}: ", excerpt(&keys.name)));
        if checked.iter().any(|rule| rule.name == keys.name) {
            return Err(format!("{context}an earlier rule has the same name"));
        }
        checked.push(keys.check(lengths, document, lists).map_err(|why| context + &why)?);
    }
    for family in 0..2 {
        let banning = checked.iter().filter_map(Rule::limits).filter(|limits| limits.ban.is_some());
        if banning.map(|limits| limits.prefix_lengths[family]).collect::<BTreeSet<_>>().len() > MAX_BAN_LENGTHS {
            return Err(format!("rules that ban may use at most {MAX_BAN_LENGTHS} prefix lengths for each IP version"));
        }
    }
    Ok(checked)
}

impl RuleKeys {
    /// The rule that `--rate` sets, added last if there is none.
    pub fn default_rule(rules: &mut Vec<Placed>) -> &mut Self {
        let index = rules.iter().position(|(_, rule)| rule.name == "default").unwrap_or_else(|| {
            rules.push((None, Self { name: "default".into(), ..Self::default() }));
            rules.len() - 1
        });
        &mut rules[index].1
    }

    pub fn set_quota(&mut self, rate: Option<Rate>, burst: Option<Amount>, algorithm: Option<Algorithm>) {
        self.rate = rate.map(Parsed).or(self.rate);
        self.burst = burst.map(Parsed).or(self.burst);
        self.algorithm = algorithm.map(Parsed).or(self.algorithm);
    }

    fn check(self, lengths: [u8; 2], document: &Document, lists: &mut ListReader) -> Result<Rule, String> {
        check_name(&self.name)?;
        let effect = self.effect(lengths)?;
        let from = match (self.from, self.from_files) {
            (None, None) => None,
            (inline, files) => {
                Some(lists.read(inline.unwrap_or_default().0, &document.resolve(files.unwrap_or_default()))?)
            }
        };
        let countries = |key: Option<Many<_>>| key.map(|Many(all)| Places::Countries(all.into_iter().collect()));
        let networks = |key: Option<Many<_>>| key.map(|Many(all)| Places::Networks(all.into_iter().collect()));
        let places = [
            (countries(self.from_countries), false),
            (countries(self.not_from_countries), true),
            (networks(self.from_asns), false),
            (networks(self.not_from_asns), true),
        ];
        let filters = places.into_iter().filter_map(|(places, negated)| Some(PlaceFilter { places: places?, negated }));
        let matches = Match {
            from: Addresses::of_rule(from, self.from_feeds.map(|Many(names)| names), filters.collect()),
            to: self.to.map(|to| lists.read(to.0, &[])).transpose()?,
            protocols: self.protocol.map(|list| list.0),
            ports: self.ports.map(|list| list.0),
            source_ports: self.source_ports.map(|list| list.0),
            syn: self.syn,
            fragments: self.fragments,
            established: self.established,
        };
        let allows = |wanted: &[u32]| {
            matches
                .protocols
                .as_ref()
                .is_none_or(|list| list.iter().any(|p| wanted.iter().any(|&number| p.includes(number))))
        };
        if (matches.ports.is_some() || matches.source_ports.is_some()) && !allows(&[TCP, UDP, SCTP]) {
            return Err("only TCP, UDP and SCTP have ports".into());
        }
        if matches.syn == Some(true) && !allows(&[TCP]) {
            return Err("only TCP has a SYN".into());
        }
        Ok(Rule { name: self.name, matches, effect, dry_run: self.dry_run })
    }

    fn effect(&self, [v4, v6]: [u8; 2]) -> Result<Effect, String> {
        let of_a_rate = [
            ("burst", self.burst.is_some()),
            ("algorithm", self.algorithm.is_some()),
            ("cost", self.cost.is_some()),
            ("subnet_rate", self.subnet_rate.is_some()),
            ("total_rate", self.total_rate.is_some()),
            ("ban", self.ban.is_some()),
            ("ipv4_prefix", self.ipv4_prefix.is_some()),
            ("ipv6_prefix", self.ipv6_prefix.is_some()),
            ("shared", self.shared.is_some()),
        ];
        let rate = match (value(self.action), value(self.rate), of_a_rate.iter().find(|(_, given)| *given)) {
            (None, Some(rate), _) => rate,
            (Some(_), Some(_), _) => return Err("it has both an action and a rate: keep one".into()),
            (_, None, Some((key, _))) => return Err(format!("{key} needs a rate: add --rate, or `rate` in the rule")),
            (None, None, None) => return Err("it needs a rate, or action = \"pass\" or \"drop\"".into()),
            (Some(Action::Pass), ..) => return Ok(Effect::Pass),
            (Some(Action::Drop), ..) => return Ok(Effect::Drop),
        };
        let algorithm = value(self.algorithm).unwrap_or_default();
        let limits = Limits {
            quota: Quota { rate, burst: value(self.burst), algorithm, cost: self.cost.unwrap_or(1) },
            prefix_lengths: [self.ipv4_prefix.map_or(v4, u8::from), self.ipv6_prefix.map_or(v6, u8::from)],
            subnet_rate: value(self.subnet_rate),
            total_rate: value(self.total_rate),
            ban: self.ban.map(BanKeys::check).transpose()?,
            shared: self.shared.unwrap_or(false),
        };
        limits.check().map(Effect::Limit)
    }
}
