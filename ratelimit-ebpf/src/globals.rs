//! Makes a step a global function, which the verifier goes through only once, however many call it.
//!
//! Such a function takes up to five numbers, contexts, and pointers to writable memory that the verifier takes to be
//! null until they are checked. Its caller knows nothing of what it returns, or of what it may have written.

use aya_ebpf::bindings::xdp_md;
use ratelimit_common::{
    Action, Host, Now, Reason, Socket, Verdict,
    ban::BanStatus,
    budgets::Rank,
    cache::CacheKey,
    challenge::Outcome,
    flows::FlowKey,
    layout::Features,
    masked,
    packet::{self, Packet},
    payload::Extent,
};

use crate::{frame::AllBuffers, kernel::Kernel};

/// What goes to and from a global function as a number.
pub trait Number {
    fn to_number(self) -> u64;
    fn from_number(number: u64) -> Self;
}

macro_rules! numbers {
    ($($kind:ty: |$value:ident| $to:expr, |$number:ident| $from:expr;)*) => {$(
        impl Number for $kind {
            #[inline(always)]
            fn to_number(self) -> u64 {
                let $value = self;
                $to
            }

            #[inline(always)]
            fn from_number($number: u64) -> Self {
                $from
            }
        }
    )*};
}

numbers! {
    u64: |value| value, |number| number;
    u32: |value| value.into(), |number| number as u32;
    bool: |value| value.into(), |number| number != 0;
    Now: |now| now.earliest, |earliest| Now { earliest };
    CacheKey: |key| key.0, |number| CacheKey(number);
    FlowKey: |key| key.0, |number| FlowKey(number);
    Rank: |rank| rank.0, |number| Rank(number);
    Extent: |extent| extent.0, |number| Extent(number);
    BanStatus: |status| status as u64, |number| BanStatus::of_bits(number);
    Socket: |socket| socket as u64, |number| match number {
        1 => Socket::Unconnected,
        2 => Socket::Connecting,
        3 => Socket::Connected,
        _ => Socket::None,
    };
    Outcome: |outcome| outcome as u64, |number| match number {
        1 => Outcome::Reply,
        2 => Outcome::Admitted,
        _ => Outcome::Refused,
    };
    // SAFETY: the number was made of a valid reason. The mask is for the verifier.
    Reason: |reason| reason as u64, |number| unsafe {
        core::mem::transmute::<u8, Reason>(masked(number as usize, Reason::ROOM - 1) as u8)
    };
    Verdict: |verdict| u64::from(verdict.slot) << 16 | (verdict.reason as u64) << 8 | verdict.action as u64, |number| Verdict {
        slot: (number >> 16) as u32 & 0xffff,
        reason: <Reason as Number>::from_number(number >> 8),
        // SAFETY: as for a reason.
        action: unsafe { core::mem::transmute::<u32, Action>(number as u32 & 0xff) },
    };
}

/// Defines a method of [`Host`] as a call of a global function that runs `body`.
///
/// The body gets a host, which has the context if `context` is named, and then the arguments. Linux 6.1 verifies even
/// the functions that a policy never calls, so each names the features without which it does nothing.
macro_rules! global {
    (
        $name:ident $(($context:ident))? if $features:expr =>
        $visibility:vis fn $method:ident([$($pointer:ident: $target:ty),*] $(, $number:ident: $kind:ty)*) -> $result:ty = $body:expr
    ) => {
        #[inline(always)]
        $visibility fn $method(self, $($pointer: &$target,)* $($number: $kind),*) -> $result {
            use $crate::globals::Number;

            #[unsafe(no_mangle)]
            #[inline(never)]
            extern "C" fn $name(
                $($context: *mut aya_ebpf::bindings::xdp_md,)? $($pointer: *const $target,)* $($number: u64),*
            ) -> u64 {
                let context = $crate::frame::Context::NONE $(.or($context))?;
                let host: Kernel = Kernel { context };
                if $features != Features::ALL && !host.features().has($features) {
                    return 0;
                }
                // SAFETY: the verifier checks that each pointer that is not null has memory of its type's size.
                $(let Some($pointer) = (unsafe { $pointer.as_ref() }) else { return 0 };)*
                let result: $result = $body(host, $($pointer,)* $(<$kind as Number>::from_number($number)),*);
                result.to_number()
            }
            $(let $context = self.context.as_ptr();)?
            <$result as Number>::from_number($name($($context,)? $($pointer,)* $($number.to_number()),*))
        }
    };
}
pub(crate) use global;

/// As [`packet::parse`], for the frame in hand.
#[inline(always)]
pub fn parse(host: Kernel, packet: &mut Packet) -> Result<(), Reason> {
    match ratelimit_parse(host.context.as_ptr(), packet) {
        0 => Ok(()),
        1 => Err(Reason::NotIp),
        _ => Err(Reason::Malformed),
    }
}

#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn ratelimit_parse(context: *mut xdp_md, packet: *mut Packet) -> u32 {
    let host = Kernel::of(context);
    // SAFETY: as in `global!`.
    let Some(packet) = (unsafe { packet.as_mut() }) else { return 2 };
    match packet::parse(&AllBuffers::new(host.context), host.features().has(Features::RAW_IP), packet) {
        Ok(()) => 0,
        Err(Reason::NotIp) => 1,
        Err(_) => 2,
    }
}
