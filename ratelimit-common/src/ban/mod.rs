//! Automatic bans, and the bans and allow entries that the operator adds at run time.

pub mod filter;
pub mod recent;
mod status;

use bytemuck::{Pod, Zeroable};

pub(crate) use self::status::status;
pub use self::status::{BanStatus, look_up};
use crate::{
    Atomics, Host, Now, Word,
    address::{Address, Family, Source},
    layout::{Features, Rule},
    packet::Packet,
};

/// The tag of a ban that a dry run made.
pub const DRY_RUN: u32 = 1;
/// Prefix lengths that the automatic bans of one family can have at a time.
pub const MAX_LENGTHS: usize = 8;
/// Automatic bans, counting those that have ended but are not yet forgiven.
pub const MAX_BANS: usize = 65_536;
const STRIKE_BITS: u32 = 20;
pub const MAX_STRIKES: u64 = (1 << STRIKE_BITS) - 1;

/// When and for how long a rule bans. All zero if it does not.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Pod, Zeroable)]
#[repr(C)]
pub struct BanPolicy {
    /// Refusals within one period.
    pub after: u64,
    pub first_ns: u64,
    pub max_ns: u64,
}

/// An automatic ban. It is kept after its end, until it is forgiven, to double the next one.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Pod, Zeroable)]
#[repr(C)]
pub struct Ban {
    pub until: u64,
    pub length_ns: u64,
    pub forgiven_at: u64,
    /// Of the rule that made it.
    pub slot: u64,
}

impl BanPolicy {
    #[inline(always)]
    pub fn is_on(&self) -> bool {
        self.after != 0
    }

    /// Counts a refusal in `strikes`: when their period began, and how many. Zero comes back if it earns a ban.
    #[inline(always)]
    pub fn strike(&self, strikes: u64, period_ns: u64, now: u64) -> u64 {
        let began = strikes & !MAX_STRIKES;
        let strikes = if strikes != 0 && now.saturating_sub(began) < period_ns { strikes } else { now & !MAX_STRIKES };
        if (strikes & MAX_STRIKES) + 1 >= self.after { 0 } else { strikes + 1 }
    }

    /// The ban that starts now, given the source's last one.
    #[inline(always)]
    pub fn next(&self, last: Option<Ban>, now: u64, slot: u64) -> Ban {
        let doubled = last.filter(|last| now < last.forgiven_at).map_or(0, |last| last.length_ns * 2);
        let length_ns = doubled.max(self.first_ns).min(self.max_ns);
        Ban { until: now + length_ns, length_ns, forgiven_at: now + length_ns + self.max_ns, slot }
    }
}

/// The key of an LPM trie: a length in bits, then the family and the address in network order.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Pod, Zeroable)]
#[repr(C)]
pub struct OverrideKey {
    bits: u32,
    family: u32,
    address: [u64; 2],
}

impl OverrideKey {
    #[inline(always)]
    pub fn new(family: Family, address: Address, length: u32) -> Self {
        Self { bits: 32 + length, family: family as u32, address: [address.high.to_be(), address.low.to_be()] }
    }

    pub fn source(&self) -> Source {
        let [high, low] = self.address.map(u64::from_be);
        Source::new(Family::BOTH[self.family as usize % 2], Address { high, low }, self.bits.saturating_sub(32), 0)
    }
}

/// What holds for one of the operator's prefixes, counting the shorter ones that cover it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Pod, Zeroable)]
#[repr(C)]
pub struct Override {
    pub allowed_until: u64,
    pub banned_until: u64,
}

impl Override {
    /// What holds where both do.
    #[inline(always)]
    pub fn or(self, other: Self) -> Self {
        let (allowed_until, banned_until) =
            (self.allowed_until.max(other.allowed_until), self.banned_until.max(other.banned_until));
        Self { allowed_until, banned_until }
    }
}

#[inline(never)]
pub(crate) fn is_banned_in_dry_run<'a>(host: impl Host<'a>, packet: &Packet, rule: &Rule, now: Now) -> bool {
    host.ban(&packet.client.prefix(&rule.prefix_lengths, DRY_RUN)).is_some_and(|ban| now.is_before(host, ban.until))
}

/// Counts a refusal against its source, and bans it at the rule's threshold.
#[inline(never)]
pub(crate) fn punish<'a>(host: impl Host<'a>, packet: &Packet, rule: &Rule, strikes: &Word, now: u64) {
    if !earns_ban(host, rule, strikes, now) {
        return;
    }
    let dry_run = host.features().has(Features::DRY_RUN) || rule.dry_run != 0;
    let source = packet.client.prefix(&rule.prefix_lengths, if dry_run { DRY_RUN } else { 0 });
    let last = host.ban(&source);
    // Another CPU has just banned it: that is the same offence.
    if last.is_some_and(|last| now < last.until) {
        return;
    }
    let ban = rule.ban.next(last, now, rule.slot.into());
    let state = host.state();
    if !host.store_ban(&source, &ban) {
        host.fetch_add(&state.bans_missed.word, 1);
        return;
    }
    filter::add(host, host.cache(), &source);
    let mut latest = state.bans_until.get();
    for _ in 0..4 {
        if latest >= ban.until {
            break;
        }
        latest = host.compare_and_swap(&state.bans_until, latest, ban.until);
    }
    host.cache().recent_bans.record(host.fetch_add(&state.bans_started.word, 1), &source);
}

/// A strike that loses a race goes uncounted, which can only delay a ban.
#[inline(always)]
fn earns_ban(atomics: impl Atomics, rule: &Rule, strikes: &Word, now: u64) -> bool {
    let old = strikes.get();
    let new = rule.ban.strike(old, rule.limit.period_ns, now);
    atomics.compare_and_swap(strikes, old, new) == old && new == 0
}
