//! For how long a source has been served, and how much it sends.

use crate::{
    Host, Now, Word,
    cache::CacheKey,
    opaque::{least, opaque},
};

const SETS: usize = 1 << 16;
const WAYS: usize = 4;
pub const LOADS: usize = 1 << 19;
/// Each is twice the load of the one before.
pub(super) const LEVELS: u64 = 16;
/// Loads under 2 to this power are all as light, or a real newcomer's second packet would go behind every forged one.
const LIGHTEST: u32 = 3;
const HEAVIEST: u32 = 13;

/// A source's first packet is timed in units of 2 to this power nanoseconds, 0.27 s, and its last in units of 69 s.
const FIRST_SHIFT: u32 = 28;
const FIRST: u64 = (1 << 28) - 1;
const LAST_SHIFT: u32 = 36;
const LAST: u64 = (1 << 14) - 1;
/// A source is forgotten about an hour after it was last served.
const FORGOTTEN: u64 = 53;
pub(super) const REGULAR_AFTER_NS: u64 = 5_000_000_000;

/// The sources that have been served. Each word has 22 bits of a key, then the last time, then the first.
#[cfg_attr(not(target_arch = "bpf"), derive(bytemuck::Zeroable))]
#[repr(C)]
pub struct Regulars([[Word; WAYS]; SETS]);

#[inline(always)]
fn is_of(word: u64, key: u64) -> bool {
    (word ^ key) >> 42 == 0
}

#[inline(always)]
fn age_ns(word: u64, now: u64) -> u64 {
    ((now >> FIRST_SHIFT).wrapping_sub(word) & FIRST) << FIRST_SHIFT | now & ((1 << FIRST_SHIFT) - 1)
}

#[inline(always)]
fn idleness(word: u64, now: u64) -> u64 {
    (now >> LAST_SHIFT).wrapping_sub(word >> 28) & LAST
}

impl Regulars {
    /// Nanoseconds since the source was first served. Zero if it has not been, or not for an hour.
    #[inline(always)]
    pub fn age(&self, key: u64, now: u64) -> u64 {
        let word = self.0[key as usize % SETS].iter().map(Word::get).find(|&word| is_of(word, key));
        word.filter(|&word| word != 0 && idleness(word, now) < FORGOTTEN).map_or(0, |word| age_ns(word, now))
    }
}

#[inline(never)]
pub(crate) fn remember_served<'a>(host: impl Host<'a>, key: u64, now: Now) {
    let (set, now) = (&host.clients().regulars.0[key as usize % SETS], now.earliest);
    // The youngest gives way, and so a flood's sources take each other's places. Silence counts twice against age.
    let worth = |word: u64| match idleness(word, now) {
        _ if is_of(word, key) => 0,
        idle if word == 0 || idle >= FORGOTTEN => 1,
        idle => {
            2 + (age_ns(word, now) >> FIRST_SHIFT)
                .saturating_sub(idle.saturating_sub(1) << (LAST_SHIFT + 1 - FIRST_SHIFT))
        }
    };
    let cheapest =
        (0..WAYS).map(|way| opaque(worth(set[way].get()) as usize) as u64 * 4 + way as u64).fold(u64::MAX >> 1, least);
    let place = &set[opaque(cheapest as usize) % WAYS];
    let old = place.get();
    let first = if is_of(old, key) && idleness(old, now) < FORGOTTEN { old } else { now >> FIRST_SHIFT };
    let new = key >> 42 << 42 | (now >> LAST_SHIFT & LAST) << 28 | first & FIRST;
    if new != old {
        place.set(new);
    }
}

/// A source's place in the queue: its age in nanoseconds, with its level of load in the low bits.
#[derive(Clone, Copy)]
#[repr(transparent)]
pub struct Rank(pub u64);

impl Rank {
    const BY_TICK: u64 = LEVELS;

    #[inline(always)]
    pub(super) fn level(self) -> u64 {
        self.0 % LEVELS
    }

    /// As if it sent 2 to this power times as much, up to 4.
    #[inline(always)]
    pub(crate) fn behind(self, levels: u64) -> Self {
        Self(self.0 + levels)
    }

    /// Lets a refusal stand for the rest of the tick, which spares a flood the clock.
    #[inline(always)]
    pub(crate) fn by_tick(self) -> Self {
        Self(self.0 | Self::BY_TICK)
    }

    #[inline(always)]
    pub(super) fn is_by_tick(self) -> bool {
        self.0 & Self::BY_TICK != 0
    }
}

/// The body of [`Host::rank`]. Counts a packet of this client towards its load on the budget with this number.
///
/// A load halves every two seconds. Sources that share a cell add up, which only a newcomer can lose much by.
#[inline(always)]
pub fn rank<'a>(host: impl Host<'a>, key: u64, budget: u32, now: Now) -> Rank {
    let clients = host.clients();
    let age = clients.regulars.age(key, now.earliest);
    let cell =
        &clients.loads[((key ^ u64::from(budget)).wrapping_mul(CacheKey::SPREAD) >> (64 - LOADS.ilog2())) as usize];
    let (old, time) = (cell.get(), (now.earliest >> 31) as u32 & 0xffff);
    let load = (((old & 0xffff) >> (time.wrapping_sub(old >> 16) & 0xffff).min(16)) + 1).min(1 << HEAVIEST);
    cell.set(time << 16 | load);
    Rank(age & !(2 * LEVELS - 1) | level(load >> (LIGHTEST - 1)))
}

/// The logarithm of a number under 4096, or zero for zero. BPF has no instruction for it.
#[inline(always)]
fn level(load: u32) -> u64 {
    /// Two bits for each number under 16.
    const LOGARITHMS: u32 = 0xffff_aa50;
    let shift = if load < 16 {
        0
    } else if load < 256 {
        4
    } else {
        8
    };
    (shift + (LOGARITHMS >> (2 * (load >> shift) % 32) & 3)).into()
}

#[cfg(test)]
#[test]
fn a_level_is_the_logarithm() {
    assert!((0..=1_u32 << HEAVIEST >> (LIGHTEST - 1)).all(|load| level(load) == (load | 1).ilog2().into()));
}
