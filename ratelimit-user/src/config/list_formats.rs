//! The forms in which address lists are published: plain text, `ipset save`, and JSON.

use std::collections::BTreeMap;

use ratelimit_common::address::Address;
use serde_json::Value;

use super::values::line_at;
use crate::units::Span;

/// Over all the lists of one config.
pub const MAX_ENTRIES: usize = 2_000_000;

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Entry {
    pub span: Span,
    /// Zero where the format has no useful line.
    pub line: u32,
}

/// A line, and what is wrong on it.
type Fault = (usize, String);

/// In JSON, the keys whose value is an address, in lower case and without `_`.
const ADDRESS_KEYS: &[&str] =
    &["cidr", "ip", "ipaddress", "address", "network", "prefix", "ipprefix", "ipv4prefix", "ipv6prefix"];

/// Fails past `room` entries.
pub fn parse(text: &str, room: usize) -> Result<Vec<Entry>, Fault> {
    if text.trim_start().starts_with(['{', '[']) { json(text, room) } else { lines(text, room) }
}

fn too_many() -> String {
    format!("the lists hold more than the limit of {MAX_ENTRIES} entries")
}

fn lines(text: &str, room: usize) -> Result<Vec<Entry>, Fault> {
    let mut entries = Vec::new();
    // An ipset's entries, each with whether it matches or is a `nomatch` hole.
    let mut sets: BTreeMap<&str, Vec<(Entry, bool)>> = BTreeMap::new();
    let mut count = 0;
    for (line, whole) in (1..).zip(text.lines().flat_map(|line| line.trim_end_matches('\r').split('\r'))) {
        // Joining files leaves their byte order marks in the middle.
        let content = whole
            .split(['#', ';'])
            .next()
            .unwrap_or_default()
            .trim_matches(|c: char| c.is_whitespace() || c == '\u{feff}');
        let entry = |text: &str| text.parse().map(|span| Entry { span, line: line as u32 }).map_err(|why| (line, why));
        let mut words = content.split_whitespace();
        match (words.next(), words.next(), words.next()) {
            (None | Some("create" | "flush"), ..) => continue,
            (Some("add"), Some(set), Some(address)) => {
                // ipset writes `nomatch` after the comment, which may itself hold a # or that word.
                let hole =
                    whole.split('"').step_by(2).flat_map(str::split_whitespace).skip(3).any(|word| word == "nomatch");
                sets.entry(set).or_default().push((entry(address)?, !hole));
            }
            _ if content.starts_with('<') => {
                return Err((line, "this is a web page, not a list: download it again".into()));
            }
            // A comment after a semicolon must not swallow an address.
            _ if whole
                .split('#')
                .next()
                .and_then(|rest| rest.split(';').nth(1))
                .is_some_and(|next| next.trim().parse::<Span>().is_ok()) =>
            {
                return Err((line, "a semicolon starts a comment: put each address on a line of its own".into()));
            }
            _ => entries.push(entry(content.trim_end_matches(',').trim_matches('"'))?),
        }
        count += 1;
        if count > room {
            return Err((line, too_many()));
        }
    }
    sets.into_values().for_each(|set| without_holes(set, &mut entries));
    Ok(entries)
}

/// In an ipset the most specific entry decides, so holes can have entries inside them in turn.
fn without_holes(mut set: Vec<(Entry, bool)>, entries: &mut Vec<Entry>) {
    if set.iter().all(|&(_, matches)| matches) {
        return entries.extend(set.into_iter().map(|(entry, _)| entry));
    }
    set.sort_by_key(|(Entry { span, .. }, _)| (span.family, span.first, std::cmp::Reverse(span.last)));
    for (index, &(entry, _)) in set.iter().enumerate().filter(|(_, (_, matches))| *matches) {
        let mut keep = |first: u128, last: u128| {
            let span = Span { first: Address::from_bits(first), last: Address::from_bits(last), ..entry.span };
            entries.push(Entry { span, ..entry });
        };
        let inside = set[index + 1..].iter().map(|(other, matches)| (other.span, matches));
        let inside = inside.take_while(|(span, _)| span.family == entry.span.family && span.first <= entry.span.last);
        let mut next = Some(entry.span.first.to_bits());
        for (hole, _) in inside.filter(|(_, matches)| !**matches) {
            if let Some(first) = next.filter(|&first| first < hole.first.to_bits()) {
                keep(first, hole.first.to_bits() - 1);
            }
            next = next.and_then(|first| Some(first.max(hole.last.to_bits().checked_add(1)?)));
        }
        if let Some(first) = next.filter(|&first| first <= entry.span.last.to_bits()) {
            keep(first, entry.span.last.to_bits());
        }
    }
}

/// One document, or one on each line.
fn json(text: &str, room: usize) -> Result<Vec<Entry>, Fault> {
    let mut entries = Vec::new();
    for document in serde_json::Deserializer::from_str(text).into_iter::<Value>() {
        let document = document.map_err(|error| (error.line(), format!("broken JSON: {error}")))?;
        let mut found = Vec::new();
        collect(&document, &mut found);
        for address in found {
            let fault = |why| (line_at(text, text.find(&format!("\"{address}\"")).unwrap_or(0)), why);
            entries.push(Entry { span: address.parse().map_err(fault)?, line: 0 });
            if entries.len() > room {
                return Err(fault(too_many()));
            }
        }
    }
    if entries.is_empty() && text.split_whitespace().collect::<String>() != "[]" {
        return Err((1, "this JSON holds no addresses: it may be an error message in place of the list".into()));
    }
    Ok(entries)
}

fn collect<'a>(value: &'a Value, found: &mut Vec<&'a str>) {
    match value {
        Value::Object(fields) => {
            for (key, value) in fields {
                match value.as_str() {
                    Some(text) if ADDRESS_KEYS.contains(&key.replace('_', "").to_lowercase().as_str()) => {
                        found.push(text)
                    }
                    _ => collect(value, found),
                }
            }
        }
        // Lists of other strings, such as domain names, stand beside the lists of addresses.
        Value::Array(items) if items.iter().filter_map(Value::as_str).any(|text| text.parse::<Span>().is_ok()) => {
            found.extend(items.iter().filter_map(Value::as_str));
        }
        Value::Array(items) => items.iter().for_each(|item| collect(item, found)),
        _ => {}
    }
}
