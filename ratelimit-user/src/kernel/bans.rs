//! The table of automatic bans, which the XDP program and the daemon both write.

use std::sync::{
    Arc,
    atomic::Ordering::{Relaxed, Release},
};

use anyhow::{Context, Result, anyhow};
use ratelimit_common::{
    Local,
    address::{Family, Source},
    ban::{Ban, DRY_RUN, MAX_BANS, MAX_LENGTHS, filter},
    cache::Cache,
    layout::State,
};

use super::{
    map::Map,
    maps::Maps,
    sys::{Mapped, wait_for_packets_in_flight},
};
use crate::{
    policy::{Policy, pack_lengths, unpack_lengths},
    units::Prefix,
};

#[derive(Clone)]
pub struct Bans {
    map: Map<Source, Ban>,
    state: Arc<Mapped<State>>,
    cache: Arc<Mapped<Cache>>,
}

fn key(source: Prefix, dry_run: bool) -> Source {
    source.key(if dry_run { DRY_RUN } else { 0 })
}

impl Bans {
    pub(super) fn new(maps: &Maps) -> Self {
        Self { map: maps.bans.clone(), state: maps.state.clone(), cache: maps.cache.clone() }
    }

    /// Each with whether a dry run made it. Those that have ended are here until they are removed.
    pub fn all(&self) -> Result<Vec<(Prefix, bool, Ban)>> {
        Ok(self.map.entries()?.into_iter().map(|(source, ban)| (source.into(), source.tag == DRY_RUN, ban)).collect())
    }

    /// The bans that rules have started since `cursor`, which moves on. All bans if it is None, or far behind.
    pub fn changed_since(&self, cursor: &mut Option<u64>) -> Result<Vec<(Prefix, bool, Ban)>> {
        let started = self.state.bans_started.word.get();
        let recent =
            |from| (from..started).map(|number| self.cache.recent_bans.get(number)).collect::<Option<Vec<_>>>();
        let bans = match cursor.and_then(recent) {
            None => self.all()?,
            Some(sources) => {
                let mut bans = Vec::new();
                for source in sources {
                    bans.extend(self.map.get(&source)?.map(|found| (source.into(), source.tag == DRY_RUN, found[0])));
                }
                bans
            }
        };
        *cursor = Some(started);
        Ok(bans)
    }

    pub fn get(&self, source: Prefix, dry_run: bool) -> Result<Option<Ban>> {
        Ok(self.map.get(&key(source, dry_run))?.map(|found| found[0]))
    }

    pub fn put(&self, source: Prefix, dry_run: bool, ban: Ban) -> Result<()> {
        if super::now() < ban.until {
            self.add_lengths(source.family(), [source.length()])?;
        }
        let key = key(source, dry_run);
        self.map.put(&key, &[ban]).map_err(|error| match error.raw_os_error() {
            Some(libc::E2BIG) => anyhow!("there are already {MAX_BANS} automatic bans"),
            _ => anyhow!("the kernel refused the ban: {error}"),
        })?;
        filter::add(Local, &self.cache, &key);
        self.state.bans_until.0.fetch_max(ban.until, Release);
        self.state.ban_revision.0.fetch_add(1, Release);
        Ok(())
    }

    pub fn remove(&self, source: Prefix, dry_run: bool) -> Result<bool> {
        let removed = self.map.remove(&key(source, dry_run))?;
        self.state.ban_revision.0.fetch_add(1, Release);
        // The bits of removed bans cost other sources lookups. Reading the table this seldom costs each removal little.
        if removed && self.cache.stale_bans.0.fetch_add(1, Release) >= MAX_BANS as u64 / 2 {
            self.state.ban_filter_is_whole.set(0);
            wait_for_packets_in_flight();
            self.complete_filter();
        }
        Ok(removed)
    }

    /// Fills the filter afresh if it may lack a ban. Until then, and if this fails, every packet looks its source up.
    pub(super) fn complete_filter(&self) {
        if self.state.ban_filter_is_whole.get() != 0 {
            return;
        }
        self.cache.ban_filter.iter().chain([&self.cache.stale_bans]).for_each(|word| word.set(0));
        // The program stores a ban before it sets its bit, so a bit that was just cleared has its ban in here.
        if let Ok(bans) = self.map.entries() {
            bans.iter().for_each(|(source, _)| filter::add(Local, &self.cache, source));
            self.state.ban_filter_is_whole.set(1);
        }
    }

    /// Makes the program look for bans of the lengths that a policy's rules will make.
    pub(super) fn make_room_for(&self, policy: &Policy) -> Result<()> {
        Family::BOTH.into_iter().try_for_each(|family| self.add_lengths(family, policy.ban_lengths(family as usize)))
    }

    /// Stops the program looking for lengths that neither a rule nor a running ban has.
    pub fn trim_lengths(&self, policy: &Policy, running: impl Iterator<Item = Prefix> + Clone) {
        for family in Family::BOTH {
            let in_use = running.clone().filter(|source| source.family() == family).map(Prefix::length);
            if let Some(packed) = pack_lengths(policy.ban_lengths(family as usize).chain(in_use)) {
                family.pick(&self.state.ban_lengths).set(packed);
            }
        }
    }

    fn add_lengths(&self, family: Family, lengths: impl IntoIterator<Item = u8>) -> Result<()> {
        let lengths = Vec::from_iter(lengths);
        let with_lengths = |packed| pack_lengths(unpack_lengths(packed).chain(lengths.iter().copied()));
        let added = family.pick(&self.state.ban_lengths).0.fetch_update(Release, Relaxed, with_lengths).ok();
        added
            .map(drop)
            .with_context(|| format!("automatic bans would have more than {MAX_LENGTHS} prefix lengths: lift some"))
    }
}
