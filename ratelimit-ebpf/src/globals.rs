//! The steps that many others call, each as a global function, which the verifier goes through only once.
//!
//! Such a function takes numbers, the context, and pointers to writable memory that the verifier takes to be null until
//! they are checked. Its caller knows nothing of what it returns, or of what it may have written.

use aya_ebpf::bindings::xdp_md;
use ratelimit_common::{
    Host, Now, Reason, Word, ban,
    cache::CacheKey,
    layout::{Features, Rule},
    limit::{Bucket, Limit, Mode, Request, token_bucket},
    packet::{self, Packet},
    source,
};

use crate::{
    frame::{AllBuffers, Context},
    kernel::Kernel,
};

/// For the steps that ask for no socket.
const HOST: Kernel = Kernel { context: Context::NONE };

/// The arguments in brackets are pointers, which the body sees as references.
macro_rules! global {
    (fn $name:ident([$($pointer:ident: $target:ty),*] $(, $number:ident: $kind:ty)*) -> $result:ty $body:block) => {
        #[unsafe(no_mangle)]
        #[inline(never)]
        pub extern "C" fn $name($($pointer: *const $target,)* $($number: $kind),*) -> $result {
            // SAFETY: the verifier checks that each pointer that is not null has memory of its type's size.
            $(let Some($pointer) = (unsafe { $pointer.as_ref() }) else { return 0 };)*
            $body
        }
    };
}

global!(fn ratelimit_draw([limit: Limit, word: Word], now: u64, cost: u64, overdraft: u64) -> u32 {
    token_bucket::draw(HOST, &Request { limit, now, cost }, word, overdraft).into()
});

global!(fn ratelimit_take_from_window([bucket: Bucket, limit: Limit], now: u64, cost: u64, spends: u32) -> u64 {
    let mode = if spends == 0 { Mode::Peek } else { Mode::Spend };
    bucket.take_from_window(HOST, &Request { limit, now, cost }, mode).0
});

global!(fn ratelimit_charge([rule: Rule, bucket: Bucket], key: u64, cost: u64, earliest: u64) -> u32 {
    source::charge(HOST, rule, CacheKey(key), bucket, cost, Now { earliest }).into()
});

global!(fn ratelimit_look_up_bans([packet: Packet], tag: u64, earliest: u64) -> u32 {
    ban::look_up(HOST, packet, tag, Now { earliest }) as u32
});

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
    // SAFETY: as in `global!`.
    let Some(packet) = (unsafe { packet.as_mut() }) else { return 2 };
    match packet::parse(&AllBuffers::new(Context::of_global(context)), HOST.features().has(Features::RAW_IP), packet) {
        Ok(()) => 0,
        Err(Reason::NotIp) => 1,
        Err(_) => 2,
    }
}
