//! Charges a token bucket without the fine clock, which costs as much as finding the bucket.
//!
//! The time matters only to a bucket that is empty, or that fills up. In between, a packet just adds its cost.

use super::{Algorithm, Bucket, Limit, Request, token_bucket};
use crate::Atomics;

/// A bucket that lacks the burst divided by this cannot fill up within the tick.
const MARGIN: u64 = 128;

/// The longest tick for which that holds. Zero for the other algorithms.
pub fn longest_tick(limit: &Limit) -> u64 {
    let margin = token_bucket::units(limit, limit.capacity) / MARGIN;
    if limit.is(Algorithm::TokenBucket) { limit.clock.time_short_of(margin) } else { 0 }
}

impl Bucket {
    /// False if it takes the fine clock to tell. The request's time is the start of the tick.
    #[inline(always)]
    pub(crate) fn take_by_tick(&self, atomics: impl Atomics, &Request { limit, now, cost }: &Request) -> bool {
        let state = self.cells[0].get();
        let (cost, full) = (token_bucket::units(limit, cost), token_bucket::units(limit, limit.capacity));
        // A debt wraps round to a very high level.
        let level = limit.clock.read(now).wrapping_sub(state);
        cost <= level
            && level <= full - full / MARGIN
            && atomics.compare_and_swap(&self.cells[0], state, state.wrapping_add(cost)) == state
    }
}
