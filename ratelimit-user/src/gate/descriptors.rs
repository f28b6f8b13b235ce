//! Which rules apply to a request, and whose budgets it spends.

use std::{cell::LazyCell, net::IpAddr, sync::Arc};

use hyper::{
    HeaderMap, Method, Request,
    header::{AUTHORIZATION, HeaderName, HeaderValue},
};

use super::{
    client,
    config::{GateRule, Key, Section},
    fault::Fault,
    path, token,
};
use crate::{
    config::{Addresses, Config, Quota},
    policy::requests::Digest,
    units::Prefix,
};

/// A proxy sets one of each pair and passes on the other as the client sent it. So a rule applies if either matches,
/// and a forged one can only cost its sender.
pub static URI_HEADERS: [HeaderName; 2] =
    [HeaderName::from_static("x-forwarded-uri"), HeaderName::from_static("x-original-uri")];
static METHOD_HEADERS: [HeaderName; 2] =
    [HeaderName::from_static("x-forwarded-method"), HeaderName::from_static("x-original-method")];

/// The part of a config that the gate reads.
#[derive(Default)]
pub struct Settings {
    /// A dry run of the whole daemon makes each of them one.
    pub rules: Vec<Arc<GateRule>>,
    pub trusted_proxies: Addresses,
    pub trusted_callers: Addresses,
    pub allow: Addresses,
    pub deny: Addresses,
    pub max_keys: usize,
    pub max_queue: usize,
    pub dry_run: bool,
}

/// What a request asks of one rule.
pub struct Descriptor {
    pub rule: Arc<GateRule>,
    /// Zero for the rule's own quota.
    pub tier: usize,
    pub key: Digest,
    pub address: Option<ClientAddress>,
    pub cost: u64,
}

#[derive(Clone, Copy)]
pub struct ClientAddress {
    pub source: Prefix,
    is_proxy: bool,
    /// Whether any address of `source` is a trusted proxy.
    pub has_proxy: bool,
}

impl Descriptor {
    fn new(rule: &Arc<GateRule>, key: Digest, ip: Option<IpAddr>) -> Self {
        let tier = rule.tiers.iter().position(|tier| tier.lists(key, ip)).map_or(0, |index| index + 1);
        Self { rule: rule.clone(), tier, key, address: None, cost: rule.quota.cost.into() }
    }

    pub fn quota(&self) -> Quota {
        self.tier.checked_sub(1).map_or(self.rule.quota, |index| self.rule.tiers[index].quota)
    }

    pub fn can_be_banned(&self) -> bool {
        self.address.is_none_or(|address| !address.is_proxy)
    }

    pub fn costing(self, cost: u64) -> Result<Self, Fault> {
        match self.quota().capacity(1) {
            capacity if cost > capacity => Err(Fault::CostTooLarge { rule: self.rule.name.clone(), cost, capacity }),
            _ => Ok(Self { cost, ..self }),
        }
    }
}

impl Settings {
    pub fn of(gate: &Section, config: &Config) -> Self {
        let dry_run = config.process.dry_run;
        let rule = |rule: &GateRule| Arc::new(GateRule { dry_run: rule.dry_run || dry_run, ..rule.clone() });
        Self {
            rules: gate.rules.iter().map(rule).collect(),
            trusted_proxies: gate.trusted_proxies.clone(),
            trusted_callers: gate.trusted_callers.clone(),
            allow: config.allow.clone(),
            deny: config.deny.clone(),
            max_keys: gate.max_keys,
            max_queue: gate.max_queue,
            dry_run,
        }
    }

    pub fn is_proxy(&self, ip: IpAddr) -> bool {
        self.trusted_proxies.covers(Prefix::from(ip))
    }

    /// None if the rule is not keyed by address, or the address is in the allow list.
    pub fn address_descriptor(&self, rule: &Arc<GateRule>, ip: IpAddr) -> Option<Descriptor> {
        let Key::Address(lengths) = rule.key else { return None };
        let source = Prefix::new(ip, lengths[usize::from(ip.is_ipv6())]);
        let has_proxy = self.trusted_proxies.overlaps(source);
        let address = Some(ClientAddress { source, is_proxy: has_proxy && self.is_proxy(ip), has_proxy });
        (!self.allow.covers(Prefix::from(ip)))
            .then(|| Descriptor { address, ..Descriptor::new(rule, Digest::of_source(source), Some(ip)) })
    }

    /// For a key that an application names, which spends the budget that `/check` would. Also gives its address.
    pub fn named_descriptor(&self, rule: &Arc<GateRule>, key: &str) -> (Option<IpAddr>, Option<Descriptor>) {
        let key = match (&rule.key, client::parse(key.as_bytes())) {
            (Key::Address(_), Some(ip)) => return (Some(ip), self.address_descriptor(rule, ip)),
            (Key::Global, _) => b"",
            (Key::Header(name), _) => header_key(name, key.as_bytes()),
            _ => key.as_bytes(),
        };
        (None, Some(Descriptor::new(rule, Digest::of(key), None)))
    }

    /// For a request that a proxy describes. `peer` is who asks.
    pub fn descriptors<B>(&self, request: &Request<B>, peer: IpAddr, client: IpAddr) -> Result<Vec<Descriptor>, Fault> {
        let headers = request.headers();
        let paths = LazyCell::new(|| path::readings(values(headers, &URI_HEADERS)));
        let mut descriptors = Vec::new();
        for rule in self.rules.iter().filter(|rule| has_method(rule, request)) {
            if rule.paths.as_ref().is_some_and(|prefixes| !path::any_under(&paths, prefixes)) {
                continue;
            }
            match self.descriptor(rule, headers, client, self.is_proxy(peer)) {
                // A dry run must not turn a request away, even a bad one.
                Err(_) if rule.dry_run => {}
                descriptor => descriptors.extend(descriptor?),
            }
        }
        Ok(descriptors)
    }

    fn descriptor(
        &self,
        rule: &Arc<GateRule>,
        headers: &HeaderMap,
        client: IpAddr,
        from_proxy: bool,
    ) -> Result<Option<Descriptor>, Fault> {
        let keyed = |key: &[u8]| Descriptor::new(rule, Digest::of(key), None);
        let descriptor = match &rule.key {
            Key::Address(_) => self.address_descriptor(rule, client),
            Key::Header(name) => {
                sole_value(headers, name)?.map(|value| header_key(name, value)).filter(|key| !key.is_empty()).map(keyed)
            }
            Key::Claim(name, verifier) => sole_value(headers, &AUTHORIZATION)?
                .and_then(|value| token::claim(token::without_scheme(value), verifier, name))
                .map(|key| keyed(key.as_bytes())),
            Key::Global => Some(keyed(b"")),
            Key::App => None,
        };
        let Some(descriptor) = descriptor else { return Ok(None) };
        let Some(name) = rule.cost_header.as_ref().filter(|_| from_proxy) else { return Ok(Some(descriptor)) };
        let Some(text) = sole_value(headers, name)? else { return Ok(Some(descriptor)) };
        let cost = str::from_utf8(text).ok().and_then(|text| text.parse::<u64>().ok());
        let cost = cost.ok_or_else(|| Fault::Malformed(format!("the header {name} must be a whole number")))?;
        // A proxy that forgets to set the header passes on the client's, which must not buy a discount.
        let cost = cost.max(descriptor.cost);
        descriptor.costing(cost).map(Some)
    }
}

fn values<'a>(headers: &'a HeaderMap, names: &'a [HeaderName]) -> impl Iterator<Item = &'a [u8]> {
    names.iter().flat_map(|name| headers.get_all(name)).map(HeaderValue::as_bytes)
}

fn has_method<B>(rule: &GateRule, request: &Request<B>) -> bool {
    let Some(methods) = &rule.methods else { return true };
    let is = |used: &[u8], method: &Method| used.eq_ignore_ascii_case(method.as_str().as_bytes());
    // Frameworks answer HEAD with the handler for GET.
    let is_listed = |used: &[u8]| {
        methods.iter().any(|method| is(used, method) || (method == Method::GET && is(used, &Method::HEAD)))
    };
    let mut forwarded = values(request.headers(), &METHOD_HEADERS).peekable();
    if forwarded.peek().is_some() { forwarded.any(is_listed) } else { is_listed(request.method().as_str().as_bytes()) }
}

/// Two different values are refused, as the application may read either. To CGI, `X_Key` is `X-Key` too.
fn sole_value<'a>(headers: &'a HeaderMap, name: &HeaderName) -> Result<Option<&'a [u8]>, Fault> {
    let dashed = |byte| if byte == b'_' { b'-' } else { byte };
    let is_named = |other: &HeaderName| {
        let (name, other) = (name.as_str(), other.as_str());
        name.len() == other.len() && name.bytes().map(dashed).eq(other.bytes().map(dashed))
    };
    let named = headers.iter().filter(|(other, _)| is_named(other));
    let mut values = named.map(|(_, value)| value.as_bytes()).filter(|value| !value.is_empty());
    let first = values.next();
    if values.any(|value| Some(value) != first) {
        return Err(Fault::Malformed(format!("the header {name} has two different values: send one")));
    }
    Ok(first)
}

fn header_key<'a>(name: &HeaderName, value: &'a [u8]) -> &'a [u8] {
    if name == AUTHORIZATION { token::without_scheme(value) } else { value.trim_ascii() }
}
