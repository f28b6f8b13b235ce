//! The order of service in a shared budget: regulars first, and in each group light senders before heavy ones.
//!
//! There is one token bucket, and the further back a source stands, the more it must leave in it. The level settles
//! where the budget is just used up, so all before that place are served, and none behind it. Regulars may overdraw the
//! bucket, and have a second one that keeps them to the budget by themselves.

use super::rank::{LEVELS, REGULAR_AFTER_NS, Rank};
use crate::{
    Host, Now, Word,
    limit::{Limit, Request, token_bucket},
};

/// A shortage is over after this long without a refusal. Until then, nobody becomes a regular.
const CALM_NS: u64 = 60_000_000_000;
/// For this long after a refusal, heavy senders must leave tokens to lighter ones.
const CONTENDED_NS: u64 = 2_000_000_000;
/// The low bits of `Budget::refused`.
const PLACE: u64 = 2 * LEVELS - 1;

#[cfg_attr(not(target_arch = "bpf"), derive(bytemuck::Zeroable))]
#[repr(C)]
pub struct Budget {
    pub word: Word,
    regulars: Word,
    /// The first refusal of this shortage, and the last.
    short_since: Word,
    short_at: Word,
    /// A tick, and the first place in the queue that was refused in it.
    refused: Word,
    /// Of a destination, and when that got this budget.
    pub(super) key: Word,
    taken_at: Word,
    padding: u64,
}

impl Budget {
    pub fn reset(&self) {
        [&self.word, &self.regulars, &self.short_at, &self.refused].into_iter().for_each(|word| word.set(0));
    }

    #[inline(always)]
    pub(super) fn restart(&self, key: u64, now: Now) {
        self.key.set(key);
        self.taken_at.set(now.earliest);
        for word in [&self.word, &self.regulars, &self.short_at] {
            word.set(0);
        }
    }

    #[inline(always)]
    pub(super) fn staleness(&self) -> u64 {
        self.taken_at.get().max(self.short_at.get() + CONTENDED_NS)
    }

    #[inline(always)]
    fn was_short_within(&self, span: u64, now: u64) -> bool {
        let last = self.short_at.get();
        last != 0 && now < last + span
    }

    /// Whether a source that was first served `age` nanoseconds ago is a regular. `attack` is when one began.
    #[inline(always)]
    pub fn is_regular(&self, age: u64, attack: Option<u64>, now: u64) -> bool {
        let shortage = if self.was_short_within(CALM_NS, now) { self.short_since.get() } else { now };
        age >= now.saturating_sub(shortage.min(attack.unwrap_or(now))) + REGULAR_AFTER_NS
    }

    /// The tick, and a source's place in the queue.
    #[inline(always)]
    pub(super) fn place<'a>(&self, host: impl Host<'a>, rank: Rank, now: Now) -> u64 {
        let tick = now.earliest;
        // A flood's sources fail the first test.
        let is_regular =
            rank.0 >= REGULAR_AFTER_NS && self.is_regular(rank.0, host.cache().controls.attack(tick), tick);
        tick & !PLACE | rank.level() | if is_regular { 0 } else { LEVELS }
    }

    /// Whether that place, or one before it, has been refused in that tick.
    #[inline(always)]
    pub(super) fn has_refused(&self, place: u64) -> bool {
        let refused = self.refused.get();
        refused ^ place <= PLACE && refused <= place
    }
}

/// The body of [`Host::serve`].
#[inline(always)]
pub fn serve<'a>(host: impl Host<'a>, limit: &Limit, budget: &Budget, rank: Rank, cost: u64, now: Now) -> bool {
    let (tick, place) = (now.earliest, budget.place(host, rank, now));
    let is_regular = place & LEVELS == 0;
    if rank.is_by_tick() && budget.has_refused(place) {
        return false;
    }

    let request = Request { limit, now: host.clock(), cost };
    let second = limit.each_second();
    let span = (second / 8).max((second / 4).min(LEVELS * cost)).min(limit.capacity / 2);
    let reserve = if budget.was_short_within(CONTENDED_NS, tick) { span * rank.level() / LEVELS } else { 0 } as i64;
    let overdraft = (limit.capacity / 25).max(second.min((second / 4).max(64 * cost))).min(limit.capacity) as i64;
    if !is_regular {
        if host.draw(&request, &budget.word, -reserve) {
            return true;
        }
    } else if host.draw(&request, &budget.regulars, -reserve) {
        if host.draw(&request, &budget.word, overdraft - reserve) {
            return true;
        }
        token_bucket::refund(host, limit, &budget.regulars, cost);
    }

    if budget.short_at.get() != tick {
        if !budget.was_short_within(CALM_NS, tick) {
            budget.short_since.set(tick);
        }
        budget.short_at.set(tick);
    }
    if rank.is_by_tick() {
        budget.refused.set(place);
    }
    false
}
