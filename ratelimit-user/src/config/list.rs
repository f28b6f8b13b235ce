//! Sets of addresses, from flags, keys and files.

use std::{fmt, net::IpAddr, path::PathBuf, sync::Arc};

use ratelimit_common::address::{Address, Client};

use super::{
    list_formats::{self, BadEntries, Entry, MAX_ENTRIES},
    values::read_text,
};
use crate::units::{Prefix, Span, join};

const MAX_MEGABYTES: u64 = 256;

#[derive(Debug)]
pub struct List {
    /// None for addresses written in the config or given as flags.
    pub file: Option<PathBuf>,
    pub entries: Vec<Entry>,
}

/// A file is the same list whatever it holds today, so a nightly download does not count as changing its rule.
impl PartialEq for List {
    fn eq(&self, other: &Self) -> bool {
        self.file == other.file && (self.file.is_some() || self.entries == other.entries)
    }
}

#[derive(Clone, Debug, Default)]
pub struct Addresses {
    lists: Vec<Arc<List>>,
    /// Sorted, and neither overlapping nor touching.
    merged: Arc<[Span]>,
}

impl PartialEq for Addresses {
    fn eq(&self, other: &Self) -> bool {
        self.lists == other.lists
    }
}

impl Addresses {
    fn new(lists: Vec<Arc<List>>) -> Self {
        let mut spans: Vec<Span> = lists.iter().flat_map(|list| &list.entries).map(|entry| entry.span).collect();
        spans.sort_unstable();
        spans.dedup_by(|next, kept| {
            let joins = next.family == kept.family && next.first.to_bits().saturating_sub(1) <= kept.last.to_bits();
            if joins {
                kept.last = kept.last.max(next.last);
            }
            joins
        });
        Self { lists, merged: spans.into() }
    }

    pub fn spans(&self) -> &[Span] {
        &self.merged
    }

    /// Every entry, unmerged.
    pub fn as_written(&self) -> impl Iterator<Item = Span> {
        self.lists.iter().flat_map(|list| &list.entries).map(|entry| entry.span)
    }

    pub fn entries(&self) -> usize {
        self.lists.iter().map(|list| list.entries.len()).sum()
    }

    pub fn covers(&self, span: impl Into<Span>) -> bool {
        let span = span.into();
        self.last_from(span, span.first).is_some_and(|found| found.last >= span.last)
    }

    /// Behind NAT64, an address is also held by way of its IPv4 part.
    pub fn holds(&self, ip: IpAddr) -> bool {
        self.covers(Prefix::from(ip)) || self.covers(Prefix::from(Client::from(ip).ip()))
    }

    pub fn overlaps(&self, span: impl Into<Span>) -> bool {
        let span = span.into();
        self.last_from(span, span.last).is_some_and(|found| found.last >= span.first)
    }

    /// The last span of this one's family that starts at `address` or before.
    fn last_from(&self, span: Span, address: Address) -> Option<&Span> {
        let after = self.merged.partition_point(|other| (other.family, other.first) <= (span.family, address));
        self.merged[..after].last().filter(|found| found.family == span.family)
    }

    /// The entry that covers an address and where it came from, in words.
    pub fn entry_for(&self, ip: IpAddr) -> Option<String> {
        self.lists.iter().find_map(|list| {
            let Entry { span, line } = list.entries.iter().find(|entry| entry.span.contains(ip))?;
            Some(match (&list.file, line) {
                (None, _) => span.to_string(),
                (Some(file), 0) => format!("{span} ({})", file.display()),
                (Some(file), line) => format!("{span} ({}, line {line})", file.display()),
            })
        })
    }
}

impl fmt::Display for Addresses {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let describe = |list: &Arc<List>| match (&list.file, list.entries.len()) {
            (Some(file), count) => format!("{} ({count} entries)", file.display()),
            (None, ..=6) => join(list.entries.iter().map(|entry| entry.span)),
            (None, count) => {
                format!("{} and {} more", join(list.entries[..5].iter().map(|entry| entry.span)), count - 5)
            }
        };
        f.write_str(&if self.lists.is_empty() { "no address".into() } else { join(self.lists.iter().map(describe)) })
    }
}

/// Reads the lists of one config, within one limit.
#[derive(Default)]
pub struct ListReader {
    entries: usize,
    pub warnings: Vec<String>,
}

impl ListReader {
    pub fn read(&mut self, inline: Vec<Span>, files: &[PathBuf]) -> Result<Addresses, String> {
        let mut lists = Vec::new();
        if !inline.is_empty() {
            self.entries += inline.len();
            lists.push(Arc::new(List {
                file: None,
                entries: inline.into_iter().map(|span| Entry { span, line: 0 }).collect(),
            }));
        }
        for path in files {
            let text = read_text(path, MAX_MEGABYTES)?;
            if text.is_empty() {
                return Err(format!(
                    "{} is empty, as after a failed download; a list that is meant to be needs a comment",
                    path.display()
                ));
            }
            let entries = list_formats::parse(&text, MAX_ENTRIES.saturating_sub(self.entries), BadEntries::Refuse)
                .map_err(|(line, why)| format!("{}, line {line}: {why}", path.display()))?
                .good;
            if entries.is_empty() {
                self.warnings.push(format!("{} holds no addresses, so it is an empty list", path.display()));
            }
            self.entries += entries.len();
            lists.push(Arc::new(List { file: Some(path.clone()), entries }));
        }
        Ok(Addresses::new(lists))
    }
}
