//! The operator's bans and allow entries, as the XDP program looks them up.

use std::{
    collections::BTreeMap,
    sync::{
        Arc,
        atomic::Ordering::{Relaxed, Release},
    },
};

use anyhow::Result;
use ratelimit_common::{
    address::{Address, Family},
    ban::{Override, OverrideKey, filter::operator_bit},
    layout::{OVERRIDE_FILTER_BITS, OVERRIDE_FILTER_WORDS, State},
};

use super::{map::Map, maps::Maps, sys::Mapped};
use crate::units::Prefix;

pub const MAX_OVERRIDES: usize = 200_000;

/// The program finds only the longest matching prefix, and that may have expired while a wider one has not. So each
/// entry is written with the times of the wider ones folded in, and all expire correctly with no daemon.
pub struct Overrides {
    map: Map<OverrideKey, Override>,
    state: Arc<Mapped<State>>,
    own: BTreeMap<Prefix, Override>,
}

fn key(prefix: Prefix) -> OverrideKey {
    OverrideKey::new(prefix.family(), prefix.ip().into(), prefix.length().into())
}

impl Overrides {
    pub(super) fn open(maps: &Maps) -> Result<Self> {
        let mut pinned: Vec<_> =
            maps.overrides.entries()?.into_iter().map(|(key, times)| (Prefix::from(key.source()), times)).collect();
        pinned.sort_by_key(|&(prefix, _)| prefix);
        let mut overrides = Self { map: maps.overrides.clone(), state: maps.state.clone(), own: BTreeMap::new() };
        for (prefix, times) in pinned {
            let wider = overrides.effective(prefix);
            let own = |time, wider| if time > wider { time } else { 0 };
            let allowed_until = own(times.allowed_until, wider.allowed_until);
            overrides
                .own
                .insert(prefix, Override { allowed_until, banned_until: own(times.banned_until, wider.banned_until) });
        }
        Ok(overrides)
    }

    pub fn all(&self) -> impl Iterator<Item = (Prefix, Override)> {
        self.own.iter().map(|(&prefix, &times)| (prefix, times))
    }

    fn effective(&self, prefix: Prefix) -> Override {
        prefix.and_wider().filter_map(|wider| self.own.get(&wider).copied()).fold(Override::default(), Override::or)
    }

    /// Times of zero remove the entry. Call `tidy` after removals.
    pub fn set(&mut self, prefix: Prefix, times: Override) -> Result<()> {
        if times == Override::default() {
            self.own.remove(&prefix);
            self.map.remove(&key(prefix))?;
        } else {
            self.own.insert(prefix, times);
            let filter = prefix.family().pick(&self.state.override_filter);
            set_filter_bits(prefix, |word, bits| _ = filter[word].0.fetch_or(bits, Relaxed));
            self.state.overrides_until.0.fetch_max(times.allowed_until.max(times.banned_until), Relaxed);
        }
        for (&inside, _) in self.own.range(prefix..).take_while(|(inside, _)| prefix.covers(**inside)) {
            self.map.put(&key(inside), &[self.effective(inside)])?;
        }
        self.state.ban_revision.0.fetch_add(1, Release);
        Ok(())
    }

    /// Clears what removed entries left in the filter. They cost lookups, but never change a verdict.
    pub fn tidy(&self) {
        for family in Family::BOTH {
            let mut words = vec![0; OVERRIDE_FILTER_WORDS];
            for &prefix in self.own.keys().filter(|prefix| prefix.family() == family) {
                set_filter_bits(prefix, |word, bits| words[word] |= bits);
            }
            family.pick(&self.state.override_filter).iter().zip(words).for_each(|(word, bits)| word.set(bits));
        }
        let last = self.own.values().copied().fold(Override::default(), Override::or);
        self.state.overrides_until.set(last.allowed_until.max(last.banned_until));
    }
}

/// Calls `set` with each word of the filter that the prefix has bits in.
fn set_filter_bits(prefix: Prefix, mut set: impl FnMut(usize, u64)) {
    let (family, length) = (prefix.family(), u32::from(prefix.length()));
    let significant = if family == Family::V4 { OVERRIDE_FILTER_BITS } else { 32 };
    if significant.saturating_sub(length) > 12 {
        return (0..OVERRIDE_FILTER_WORDS).for_each(|word| set(word, u64::MAX));
    }
    let first = Address::from(prefix.ip());
    for step in 0..1 << significant.saturating_sub(length) {
        let bit = operator_bit(family, Address { high: first.high | step << (64 - significant), ..first });
        set(bit / 64, 1 << (bit % 64));
    }
}
