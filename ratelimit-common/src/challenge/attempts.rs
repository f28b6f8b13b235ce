//! What is known of single connection attempts, each by its addresses, port and first sequence number.
//!
//! The source port is left out, since a NAT may choose another after a reset.

use crate::{
    HalfWord, Host, Now, Word,
    address::mix,
    flows::{Flow, FlowKey},
    packet::Packet,
};

const SLOTS: usize = 1 << 17;
const CHALLENGED: usize = 1 << 21;
/// Time is in units of 2 to this power nanoseconds, 134 ms.
const TIME_SHIFT: u32 = 27;
const LIFETIME: u64 = 128;
/// A probe's reset has come by then, and a real client's next SYN has not.
pub(super) const CONFIRMED_AFTER: u64 = 5;
/// A real client's next SYN has come by then.
const PROBE_KEPT: u64 = 24;

#[cfg_attr(not(target_arch = "bpf"), derive(bytemuck::Zeroable))]
#[repr(C)]
pub(super) struct Attempts {
    /// 32 bits of a hash, the time, and for a reset its cookie.
    resets: [Word; SLOTS],
    probes: [Word; SLOTS],
    /// 22 bits of a hash, whether it has been retried, and 9 bits of the time.
    challenged: [HalfWord; CHALLENGED],
}

#[inline(always)]
pub(super) fn key<'a>(host: impl Host<'a>, packet: &Packet) -> FlowKey {
    host.config().flow_keying.key(Flow { remote_port: 0, ..Flow::arriving(packet) })
}

#[inline(always)]
fn hash(key: FlowKey, number: u32) -> u64 {
    mix(key.0.wrapping_add(number.into()), 0xbf58_476d_1ce4_e5b9)
}

#[inline(always)]
fn stamped(hash: u64, now: Now) -> u64 {
    hash >> 32 << 32 | (now.earliest >> TIME_SHIFT & 0xffff) << 16
}

/// None if the word is another's, or too old.
#[inline(always)]
fn age(word: u64, hash: u64, now: Now) -> Option<u64> {
    let age = (now.earliest >> TIME_SHIFT).wrapping_sub(word >> 16) & 0xffff;
    ((word ^ hash) >> 32 == 0 && age < LIFETIME).then_some(age)
}

impl Attempts {
    #[inline(always)]
    pub fn note_reset(&self, key: FlowKey, sequence: u32, now: Now) {
        let hash = hash(key, sequence >> 16);
        self.resets[hash as usize % SLOTS].set(stamped(hash, now) | u64::from(sequence & 0xffff));
    }

    /// Whether this SYN's challenge has been answered. One answer serves one SYN.
    #[inline(always)]
    pub fn take_reset(&self, key: FlowKey, packet: &Packet, now: Now) -> bool {
        let sequence = packet.words[0];
        [sequence >> 16, sequence.wrapping_sub(1 << 16) >> 16].into_iter().any(|high| {
            let hash = hash(key, high);
            let place = &self.resets[hash as usize % SLOTS];
            let word = place.get();
            let is_its =
                age(word, hash, now).is_some() && sequence.wrapping_sub(high << 16 | word as u32 & 0xffff) <= 0xffff;
            if is_its {
                place.set(0);
            }
            is_its
        })
    }

    /// Does nothing while another waits in its place. A forger's are reset at once, and must not push out real ones.
    #[inline(always)]
    pub fn begin_probe(&self, key: FlowKey, packet: &Packet, now: Now) {
        let hash = hash(key, packet.words[0]);
        let place = &self.probes[hash as usize % SLOTS];
        let other = place.get();
        if other == 0 || age(other, other, now).is_none_or(|age| age >= PROBE_KEPT) {
            place.set(stamped(hash, now));
        }
    }

    /// How long ago this SYN was probed, if it was and nobody has disowned it.
    #[inline(always)]
    pub fn probed_for(&self, key: FlowKey, packet: &Packet, now: Now) -> Option<u64> {
        let hash = hash(key, packet.words[0]);
        age(self.probes[hash as usize % SLOTS].get(), hash, now)
    }

    /// False if there was none.
    #[inline(always)]
    pub fn end_probe(&self, key: FlowKey, sequence: u32) -> bool {
        let hash = hash(key, sequence);
        let place = &self.probes[hash as usize % SLOTS];
        let is_its = (place.get() ^ hash) >> 32 == 0;
        if is_its {
            place.set(0);
        }
        is_its
    }

    /// Notes a SYN. True, once, if it comes again after a pause like a real client's.
    #[inline(always)]
    pub fn is_retry(&self, key: FlowKey, packet: &Packet, now: Now) -> bool {
        const TIME: u32 = 0x1ff;
        const USED: u32 = 0x200;
        let hash = hash(key, packet.words[0]);
        let (place, time) = (&self.challenged[hash as usize % CHALLENGED], (now.earliest >> TIME_SHIFT) as u32 & TIME);
        let (old, new) = (place.get(), (hash >> 32) as u32 & !(TIME | USED) | time);
        let (is_its, pause) = (old ^ new <= TIME | USED, time.wrapping_sub(old) & TIME);
        let is_retry = is_its && old & USED == 0 && (6..32).contains(&pause);
        // One that repeats sooner than that is no client's.
        place.set(if is_retry || (is_its && (old & USED != 0 || pause < 6)) { new | USED } else { new });
        is_retry
    }
}
