//! What is done with the frames that a tally picks.

use aya_ebpf::bindings::xdp_md;
use aya_log_ebpf::debug;
use ratelimit_common::{
    Host, Now, Verdict,
    address::{Address, Family},
    layout::NO_RULE_SLOT,
    opaque,
    packet::Packet,
};

use crate::{
    frame::Context,
    globals,
    kernel::{self, Kernel},
    maps,
    packed::Packed,
};

const SAMPLES_BEFORE_TRUST: u64 = 3;

/// Parses the frame again, as the short path has kept nothing of it. A global function must return a number.
#[unsafe(no_mangle)]
#[inline(never)]
pub extern "C" fn ratelimit_sample(context: *mut xdp_md, packed: u64) -> u32 {
    let host: Kernel = Kernel { context: Context::of_global(context) };
    let (Verdict { slot, reason, .. }, _) = Packed(packed).unpack();
    let weight = maps::tally(slot).map_or(0, |tally| tally.take_sample(reason, Now::of_last_tick(host)));
    if reason.refuses() {
        let mut packet = Packet::EMPTY;
        // A malformed frame may still have a source.
        let _ = globals::parse(host, &mut packet);
        record_offender(host, &packet, slot, reason as u32, weight);
    }
    weight
}

/// Adds a sample of refusals to its source's count, for `top`.
#[inline(always)]
fn record_offender(host: Kernel, packet: &Packet, slot: u32, reason: u32, weight: u32) {
    let Address { high, low } = packet.client.address;
    // The frame ended before its source address.
    if high | low == 0 {
        return;
    }
    let lengths = if slot == NO_RULE_SLOT {
        &host.config().prefix_lengths
    } else {
        &maps::rules().slot_prefix_lengths[opaque(slot as usize) % NO_RULE_SLOT as usize]
    };
    let source = packet.client.prefix(lengths, reason << 16 | slot);
    let Some(count) = kernel::counter(&maps::OFFENDERS, &source) else {
        kernel::add_to(&maps::OFFENDERS, &source, 1);
        // As ::ffff:a.b.c.d, since a second message would double the code that the verifier must remove.
        let words = if packet.client.family == Family::V4 { [0, 0xffff << 32 | high >> 32] } else { [high, low] };
        // SAFETY: any 16 bytes are an array of 16 bytes.
        let address: [u8; 16] = unsafe { core::mem::transmute(words.map(u64::to_be)) };
        debug!((), "refusing {:i}: protocol {}, port {}, reason {}", address, packet.protocol, packet.port, reason);
        return;
    };
    // A forged source is sampled once, by chance, and must not get the weight of the thousands that were skipped.
    kernel::fetch_add(count, if count.get() < SAMPLES_BEFORE_TRUST { 1 } else { weight.into() });
}
