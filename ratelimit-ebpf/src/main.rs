//! The BPF programs. They supply maps, packet access and atomics; `ratelimit_common` makes every decision.
#![no_std]
#![no_main]
#![feature(asm_experimental_arch, core_intrinsics)]
#![expect(internal_features, reason = "the BPF target has compare-and-swap only as an intrinsic")]
#![expect(unsafe_code, reason = "maps and packets are raw pointers, which the verifier checks")]

mod capture;
mod egress;
mod frame;
mod globals;
mod kernel;
mod maps;
mod sample;
mod socket;

use aya_ebpf::{bindings::xdp_md, macros::xdp, programs::XdpContext};
use ratelimit_common::{
    Action, Host, Now, Path, Reason, Verdict,
    challenge::reply,
    decide_usual,
    layout::{Features, NO_RULE_SLOT, Variant},
    packet::{self, Frame, Packet, TCP, UDP},
    receive,
};

use crate::{
    globals::{Number, global},
    kernel::Kernel,
};

/// The daemon loads the one of these that fits its policy.
macro_rules! program {
    ($name:ident, $variant:expr, $short_path:ident) => {
        #[xdp(frags)]
        #[inline(always)]
        pub fn $name(context: XdpContext) -> u32 {
            let host = Kernel::of(context.ctx);
            let variant = Kernel::<{ $variant.certain.bits() }, { $variant.optional.bits() }> { context: host.context };
            $short_path(variant).unwrap_or_else(|| full_path(host)) as u32
        }
    };
}

program!(ratelimit, Variant::PLAIN, short_path);
program!(ratelimit_flows, Variant::OUTBOUND, short_path);
program!(ratelimit_auto, Variant::AUTO, auto_short_path);
program!(ratelimit_rules, Variant::GENERAL, short_path_apart);

/// A call, so that its stack is free again for the full path.
#[inline(never)]
fn short_path_apart<const CERTAIN: u64, const OPTIONAL: u64>(host: Kernel<CERTAIN, OPTIONAL>) -> Option<Action> {
    short_path(host)
}

#[inline(always)]
fn short_path<const CERTAIN: u64, const OPTIONAL: u64>(host: Kernel<CERTAIN, OPTIONAL>) -> Option<Action> {
    if host.features().has(Features::RAW_IP) {
        return None;
    }
    parse_and_decide(host, Now::read(host, Path::Short)?)
}

/// Matching automatic rules takes registers and stack, which quiet traffic is spared by a copy of its own.
#[inline(always)]
fn auto_short_path<const CERTAIN: u64, const OPTIONAL: u64>(host: Kernel<CERTAIN, OPTIONAL>) -> Option<Action> {
    const QUIET: u64 = Variant::AUTO.certain.with(Features::QUIET).bits();
    let now = Now::read(host, Path::Short)?;
    if now.earliest < host.automatic_until() {
        return parse_and_decide_apart(host, now);
    }
    parse_and_decide(Kernel::<QUIET, OPTIONAL> { context: host.context }, now)
}

#[inline(never)]
fn parse_and_decide_apart<const CERTAIN: u64, const OPTIONAL: u64>(
    host: Kernel<CERTAIN, OPTIONAL>,
    now: Now,
) -> Option<Action> {
    parse_and_decide(host, now)
}

#[inline(always)]
fn parse_and_decide<const CERTAIN: u64, const OPTIONAL: u64>(
    host: Kernel<CERTAIN, OPTIONAL>,
    now: Now,
) -> Option<Action> {
    let frame = host.context.first_buffer();
    // Each family gets a copy of what follows, in which it is a constant.
    match packet::usual_v4(frame) {
        Some(packet) => decide_family(host, &packet, now),
        None => decide_family(host, &packet::usual_v6(frame)?, now),
    }
}

#[inline(always)]
fn decide_family<const CERTAIN: u64, const OPTIONAL: u64>(
    host: Kernel<CERTAIN, OPTIONAL>,
    packet: &Packet,
    now: Now,
) -> Option<Action> {
    // Following flows asks about the protocol at several steps, so there each protocol gets a copy too.
    if !Features::ALL.among(CERTAIN).has(Features::FLOWS) {
        return decide_and_count(host, packet, now);
    }
    match packet.protocol {
        UDP => decide_and_count(
            host,
            &Packet { protocol: UDP, tcp_flags: 0, payload_at: packet.transport_at + 8, ..*packet },
            now,
        ),
        _ => decide_and_count(host, &Packet { protocol: TCP, ..*packet }, now),
    }
}

#[inline(always)]
fn decide_and_count<const CERTAIN: u64, const OPTIONAL: u64>(
    host: Kernel<CERTAIN, OPTIONAL>,
    packet: &Packet,
    now: Now,
) -> Option<Action> {
    let counter = Kernel { context: host.context };
    decide_usual(
        host,
        packet,
        now,
        #[inline(always)]
        |verdict| count(counter, Path::Short, verdict, now),
    )
}

#[inline(always)]
fn full_path(host: Kernel) -> Action {
    let verdict = Verdict::from_number(ratelimit_full_path(host.context.as_ptr()));
    let now = Now::of_last_tick(host);
    if Now::is_capturing(host) {
        host.capture(verdict);
    }
    // All that reads the frame comes before the reply, which overwrites it.
    let action = count(host, Path::Full, verdict, now);
    if action == Action::Reply && !host.reply(now) { Action::Drop } else { action }
}

/// A global function: the verifier goes through it once, not once for each way in which the short path can give up.
#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn ratelimit_full_path(context: *mut xdp_md) -> u64 {
    let host = Kernel::of(context);
    let features = host.features();
    let (Some(now), Some(packet)) = (Now::read(host, Path::Full), maps::packet()) else {
        return Verdict::new(Reason::NoRule, NO_RULE_SLOT, false).to_number();
    };
    match globals::parse(host, packet) {
        Ok(()) => receive(host, packet, now),
        Err(reason) => {
            let expired = features.has(Features::DEADLINE) && !now.is_before(host, host.config().deadline);
            Verdict::new(reason, NO_RULE_SLOT, features.has(Features::DRY_RUN) || expired)
        }
    }
    .to_number()
}

impl Kernel {
    global!(ratelimit_reply(context) if Features::REPLIES => fn reply([], now: Now) -> bool = |host: Kernel, now| {
        maps::packet().and_then(|packet| reply::write(host, host.context, packet, now)).is_some()
    });
}

#[inline(always)]
fn count(host: Kernel, path: Path, verdict: Verdict, now: Now) -> Action {
    // Reading the length again is quicker than keeping it.
    let length = || if path == Path::Short { host.context.first_buffer().length() } else { host.context.length() };
    if maps::tally(verdict.slot).is_some_and(|tally| tally.add(verdict, length() as u32, now)) {
        host.sample(verdict, path == Path::Full);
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
