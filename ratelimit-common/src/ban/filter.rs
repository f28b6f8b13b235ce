//! Two bit filters, which spare a packet the lookup unless its source may be banned or allowed.

use super::MAX_LENGTHS;
use crate::{
    Atomics, Host, Now,
    address::{Address, Client, Family, Source},
    cache::Cache,
    layout::{OVERRIDE_FILTER_BITS, OVERRIDE_FILTER_WORDS},
    opaque,
};

const BITS: u32 = 21;
/// Of the automatic bans' filter.
pub const WORDS: usize = 1 << (BITS - 6);

/// The bit of `State::override_filter` for an address. It depends on the first 20 bits of IPv4 and 32 of IPv6.
#[inline(always)]
pub fn operator_bit(family: Family, address: Address) -> usize {
    let top = address.high >> (64 - OVERRIDE_FILTER_BITS);
    (if family == Family::V4 { top } else { top ^ (address.high >> 32 & 0xfff) << 8 }) as usize
}

/// The bit of `Cache::ban_filter` for the prefix of this length. It depends on the first 64 bits at most.
#[inline(always)]
fn automatic_bit(high: u64, length: u64) -> usize {
    let prefix = if length == 0 { 0 } else { high >> 64_u64.saturating_sub(length) };
    (prefix.wrapping_mul(0x9e37_79b9_7f4a_7c15) >> (64 - BITS)) as usize
}

/// Comes after the ban is stored. Bits are cleared only all at once, by the daemon.
#[inline(always)]
pub fn add(atomics: impl Atomics, cache: &Cache, source: &Source) {
    let bit = automatic_bit(source.address.high, source.length.into());
    atomics.set_bits(&cache.ban_filter[opaque(bit / 64) % WORDS], 1 << (bit % 64));
}

#[inline(always)]
pub(super) fn has_any<'a>(host: impl Host<'a>, now: Now) -> bool {
    now.earliest < host.state().overrides_until.get() || now.earliest < host.state().bans_until.get()
}

#[inline(always)]
pub(super) fn may_be_listed<'a>(host: impl Host<'a>, family: Family, address: Address, now: Now) -> bool {
    let (state, bit) = (host.state(), operator_bit(family, address));
    now.earliest < state.overrides_until.get()
        && family.pick(&state.override_filter)[bit / 64 % OVERRIDE_FILTER_WORDS].get() >> (bit % 64) & 1 != 0
}

#[inline(always)]
pub(super) fn may_be_banned<'a>(host: impl Host<'a>, client: Client, now: Now) -> bool {
    let state = host.state();
    if state.bans_until.get() <= now.earliest {
        return false;
    }
    if state.ban_filter_is_whole.get() == 0 {
        return true;
    }
    let mut lengths = client.family.pick(&state.ban_lengths).get();
    for _ in 0..MAX_LENGTHS {
        if lengths == 0 {
            break;
        }
        let bit = automatic_bit(client.address.high, lengths.wrapping_sub(1) & 0xff);
        if host.cache().ban_filter[bit / 64 % WORDS].get() >> (bit % 64) & 1 != 0 {
            return true;
        }
        lengths >>= 8;
    }
    false
}
