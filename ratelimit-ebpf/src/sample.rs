//! What is done with the frames that a tally picks.

use aya_ebpf::{bindings::BPF_RB_NO_WAKEUP, helpers::generated::bpf_get_prandom_u32};
use ratelimit_common::{
    Host, Now, Reason, Verdict,
    address::Address,
    layout::{Features, NO_RULE_SLOT},
    opaque,
    packet::Packet,
    sample::Sample,
};

use crate::{
    globals::{self, global},
    kernel::{self, Kernel},
    maps,
};

const SAMPLES_BEFORE_TRUST: u64 = 3;

impl Kernel {
    global!(ratelimit_sample(context) if Features::ALL => pub fn sample([], verdict: Verdict, is_parsed: bool) -> bool = sample);
}

#[inline(always)]
fn sample(host: Kernel, verdict: Verdict, is_parsed: bool) -> bool {
    let (Verdict { slot, reason, .. }, now) = (verdict, Now::of_last_tick(host));
    let weight = maps::tally(slot).map_or(0, |tally| tally.take_sample(reason, now));
    // SAFETY: the helper takes no arguments.
    let thinned = Sample::thinned(host, reason, weight, unsafe { bpf_get_prandom_u32() });
    if thinned == 0 && !reason.refuses() {
        return false;
    }
    let Some(packet) = maps::packet() else { return false };
    // The short path has kept nothing of the frame.
    if !is_parsed && globals::parse(host, packet).is_err() {
        return false;
    }
    // A malformed frame may still have a source.
    if reason.refuses() {
        host.record_offender(packet, verdict, weight);
    }
    thinned != 0 && !matches!(reason, Reason::NotIp | Reason::Malformed) && {
        let is_strangers = Sample::is_of_a_stranger(host, packet, reason, now);
        host.report_sample(packet, verdict, thinned, is_strangers)
    }
}

impl Kernel {
    global!(ratelimit_report_sample(context) if Features::ALL =>
        fn report_sample([packet: Packet], verdict: Verdict, weight: u32, is_strangers: bool) -> bool = report_sample);
    global!(ratelimit_record_offender if Features::ALL =>
        fn record_offender([packet: Packet], verdict: Verdict, weight: u32) -> bool = record_offender);
}

#[inline(always)]
fn report_sample(host: Kernel, packet: &Packet, verdict: Verdict, weight: u32, is_strangers: bool) -> bool {
    let sample = Sample::of(host, packet, verdict, weight, is_strangers, Now::of_last_tick(host));
    // The daemon reads them a few times a second, and need not be woken.
    maps::SAMPLES.output::<Sample>(&sample, BPF_RB_NO_WAKEUP.into()).is_ok()
}

/// Adds a sample of refusals to its source's count, for `top`.
#[inline(always)]
fn record_offender(host: Kernel, packet: &Packet, verdict: Verdict, weight: u32) -> bool {
    let (slot, reason) = (verdict.slot, verdict.reason as u32);
    let Address { high, low } = packet.client.address;
    // The frame ended before its source address.
    if high | low == 0 {
        return false;
    }
    let lengths = if slot == NO_RULE_SLOT {
        &host.config().prefix_lengths
    } else {
        &maps::rules().slot_prefix_lengths[opaque(slot as usize) % NO_RULE_SLOT as usize]
    };
    let source = packet.client.prefix(lengths, reason << 16 | slot);
    let Some(count) = kernel::counter(&maps::OFFENDERS, &source) else {
        return kernel::add_to(&maps::OFFENDERS, &source, 1);
    };
    // A forged source is sampled once, by chance, and must not get the weight of the thousands that were skipped.
    kernel::fetch_add(count, if count.get() < SAMPLES_BEFORE_TRUST { 1 } else { weight.into() });
    true
}
