//! The last bans that rules started, so that the daemon need not read the whole table to find them.

use crate::{
    Word,
    address::{Source, mix},
};

const SLOTS: usize = 4096;

/// Each is a checksum, then its key in the table.
#[cfg_attr(not(target_arch = "bpf"), derive(bytemuck::Zeroable))]
#[repr(C)]
pub struct RecentBans([[Word; 4]; SLOTS]);

impl RecentBans {
    #[inline(always)]
    pub(super) fn record(&self, number: u64, source: &Source) {
        let [check, high, low, rest] = &self.0[number as usize % SLOTS];
        let words: [u64; 3] = bytemuck::cast(*source);
        high.set(words[0]);
        low.set(words[1]);
        rest.set(words[2]);
        check.set(checksum(number, words));
    }

    /// None if it has been overwritten, or is still being written.
    pub fn get(&self, number: u64) -> Option<Source> {
        let [check, words @ ..] = self.0[number as usize % SLOTS].each_ref().map(Word::get);
        (check == checksum(number, words)).then(|| bytemuck::cast(words))
    }
}

/// Over all of an entry, as a reader may see its words written in any order.
#[inline(always)]
fn checksum(number: u64, [high, low, rest]: [u64; 3]) -> u64 {
    const ODD: u64 = 0xbf58_476d_1ce4_e5b9;
    mix(mix(mix(high, ODD) ^ low, ODD) ^ rest, ODD) ^ (number + 1)
}
