//! The XDP program. It supplies maps, packet access and atomics; `ratelimit_common` makes every decision.
#![no_std]
#![no_main]
#![feature(asm_experimental_arch, core_intrinsics)]
#![expect(internal_features, reason = "the BPF target has compare-and-swap only as an intrinsic")]
#![expect(unsafe_code, reason = "maps and packets are raw pointers, which the verifier checks")]

mod frame;
mod globals;
mod kernel;
mod maps;
mod packed;
mod sample;
mod socket;

use aya_ebpf::{bindings::xdp_md, macros::xdp, programs::XdpContext};
use ratelimit_common::{
    Action, Host, Now, Path, Reason, Verdict, decide,
    layout::{Features, NO_RULE_SLOT},
    packet::{self, Frame, Packet},
};

use crate::{frame::Context, kernel::Kernel, packed::Packed};

/// What a short path returns when it gives up. No action has this number.
const UNDECIDED: u32 = 0;

#[xdp(frags)]
pub fn ratelimit(context: XdpContext) -> u32 {
    const PLAIN: u64 = Features::PLAIN.bits();
    let host: Kernel = Kernel { context: Context::new(&context) };
    // The verifier removes the side that a policy does not take.
    if host.config().is_plain != 0 {
        if let Some(action) = short_path(Kernel::<PLAIN> { context: host.context }) {
            return action as u32;
        }
    } else if let action @ 1.. = general_short_path(host) {
        return action;
    }
    let (verdict, frame_size) = Packed(ratelimit_full_path(context.ctx)).unpack();
    count(host, verdict, Now::of_last_tick(host), || frame_size) as u32
}

/// A call, so that its stack is free again for the full path.
#[inline(never)]
fn general_short_path(host: Kernel) -> u32 {
    short_path(host).map_or(UNDECIDED, |action| action as u32)
}

#[inline(always)]
fn short_path<const POSSIBLE: u64>(host: Kernel<POSSIBLE>) -> Option<Action> {
    if host.features().has(Features::RAW_IP) {
        return None;
    }
    let now = Now::read(host, Path::Short)?;
    let frame = host.context.first_buffer();
    // Each family gets a copy of what follows, in which it is a constant.
    match packet::usual_v4(frame) {
        Some(packet) => decide_usual(host, &packet, now),
        None => decide_usual(host, &packet::usual_v6(frame)?, now),
    }
}

#[inline(always)]
fn decide_usual<const POSSIBLE: u64>(host: Kernel<POSSIBLE>, packet: &Packet, now: Now) -> Option<Action> {
    let verdict = decide(host, Path::Short, packet, now)?;
    // The commonest verdicts each get a copy, in which the counter's place is a constant.
    let host = Kernel { context: host.context };
    // It reads the length again, which is quicker than keeping it.
    macro_rules! count {
        ($reason:expr) => {
            count(host, Verdict { reason: $reason, ..verdict }, now, || host.context.first_buffer().length() as u32)
        };
    }
    Some(match verdict.reason {
        Reason::OverLimit => count!(Reason::OverLimit),
        Reason::WithinLimit => count!(Reason::WithinLimit),
        Reason::NewSource => count!(Reason::NewSource),
        other => count!(other),
    })
}

/// A global function: the verifier goes through it once, not once for each way in which the short path can give up.
#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn ratelimit_full_path(context: *mut xdp_md) -> u64 {
    let host: Kernel = Kernel { context: Context::of_global(context) };
    let features = host.features();
    let mut packet = Packet::EMPTY;
    let verdict = Now::read(host, Path::Full).and_then(|now| match globals::parse(host, &mut packet) {
        Ok(()) => decide(host, Path::Full, &packet, now),
        Err(reason) => {
            let expired = features.has(Features::DEADLINE) && !now.is_before(host, host.config().deadline);
            Some(Verdict::new(reason, NO_RULE_SLOT, features.has(Features::DRY_RUN) || expired))
        }
    });
    Packed::new(verdict.unwrap_or(Verdict::new(Reason::NoRule, NO_RULE_SLOT, false)), packet.frame_size).0
}

#[inline(always)]
fn count(host: Kernel, verdict: Verdict, now: Now, frame_size: impl FnOnce() -> u32) -> Action {
    if maps::tally(verdict.slot).is_some_and(|tally| tally.add(verdict, frame_size(), now)) {
        sample::ratelimit_sample(host.context.as_ptr(), Packed::new(verdict, 0).0);
    }
    verdict.action
}

#[panic_handler]
fn panic(_: &core::panic::PanicInfo) -> ! {
    // The verifier rejects this loop, so a program that could panic does not load.
    loop {}
}

#[unsafe(link_section = "license")]
#[unsafe(no_mangle)]
static LICENSE: [u8; 13] = *b"Dual MIT/GPL\0";
