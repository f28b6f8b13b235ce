//! The addresses that this side has begun a flow with. Asking costs a flood a third of what a flow's key would.

use super::{Kind, seconds};
use crate::{HalfWord, address::Address, cache::CacheKey};

const SLOTS: usize = 1 << 16;
/// Added to a time, so that a slot is written only about once an hour.
const SLACK: u32 = 4096;

/// Until when an IPv4 address or IPv6 /64 may have a flow. Whoever aims at a slot gains only a look at the table.
#[cfg_attr(not(target_arch = "bpf"), derive(bytemuck::Zeroable))]
#[repr(C)]
pub(super) struct Remotes([HalfWord; SLOTS]);

impl Remotes {
    #[inline(always)]
    fn slot(&self, remote: Address) -> &HalfWord {
        &self.0[(remote.high.wrapping_mul(CacheKey::SPREAD) >> (64 - SLOTS.ilog2())) as usize]
    }

    /// For the longest that any flow lasts, so that no CPU can shorten what another has written.
    #[inline(always)]
    pub fn add(&self, remote: Address, now: u64) {
        let (slot, until) = (self.slot(remote), seconds(now) + Kind::Open.lifetime());
        if slot.get() < until {
            slot.set(until + SLACK);
        }
    }

    #[inline(always)]
    pub fn may_have(&self, remote: Address, now: u64) -> bool {
        let until = self.slot(remote).get();
        // Most slots were never written, which is quicker to see.
        until != 0 && seconds(now) < crate::opaque(until as usize) as u32
    }
}
