//! What the decision code needs from wherever it runs.

use core::{cell::Cell, ops::Deref};

use crate::{
    Now, Word,
    address::Source,
    ban::{self, Ban, BanStatus, Override, OverrideKey},
    cache::{Cache, CacheKey},
    defence::LookupBatch,
    layout::{Features, HostLimits, ProgramConfig, Rule, State},
    limit::{Bucket, Log, Mode, Request, Wait, token_bucket},
    packet::Packet,
    source,
    tables::Row,
};

/// Read-modify-write, which `core` does not offer on the BPF target.
///
/// The methods with a body, here and in [`Host`], are the same everywhere. They are methods so that the XDP program can
/// make each a global function, which the verifier goes through once and not once for each caller.
pub trait Atomics: Copy {
    /// Returns what the word held.
    fn compare_and_swap(self, word: &Word, old: u64, new: u64) -> u64;
    fn set_bits(self, word: &Word, bits: u64);
    /// Returns what the word held.
    fn fetch_add(self, word: &Word, amount: u64) -> u64;

    /// Takes from a token bucket that CPUs share, and may leave it `overdraft` tokens in debt.
    fn draw(self, request: &Request, word: &Word, overdraft: u64) -> bool {
        token_bucket::draw(self, request, word, overdraft)
    }

    fn take_from_window(self, bucket: &Bucket, request: &Request, mode: Mode) -> Wait {
        bucket.take_from_window(self, request, mode)
    }
}

/// The local socket that a packet is addressed to.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(u32)]
pub enum Socket {
    /// None, or one that has no peer yet.
    Unconnected,
    /// TCP, waiting for its SYN-ACK.
    Connecting,
    Connected,
}

/// Clocks, maps and sockets: the kernel's in the XDP program, plain memory in `replay`.
///
/// `'a` is how long the policy and the shared state last.
pub trait Host<'a>: Atomics {
    type Bucket: Deref<Target = Bucket>;
    type Log: Deref<Target = Log>;

    fn config(self) -> &'a ProgramConfig;
    /// The config's. A host that knows at compile time that some are off spares each packet the questions.
    fn features(self) -> Features;
    /// The config's, in memory that a global function can be handed.
    fn limits(self) -> &'a HostLimits;
    fn state(self) -> &'a State;
    fn cache(self) -> &'a Cache;
    /// The rule's limits as they are now. A packet asks once, so it never sees half of a change.
    fn rule(self, index: u32) -> &'a Rule;
    fn row(self, index: u32) -> Option<&'a Row>;
    /// The flood defence's three tables, by the indexes that [`crate::defence::Memory`] gives.
    fn known_word(self, key: u64) -> &'a Word;
    fn invitation(self, key: u64) -> &'a Cell<u32>;
    fn sighting(self, key: u64) -> &'a Cell<u16>;
    /// This CPU's.
    fn lookup_batch(self) -> Option<&'a LookupBatch>;

    /// Monotonic nanoseconds. Slow.
    fn clock(self) -> u64;
    /// A number that changes with every timer interrupt. Nearly free.
    fn tick(self) -> u64;

    fn bucket(self, key: u64) -> Option<Self::Bucket>;
    /// False if the key is there already.
    fn insert_bucket(self, key: u64, bucket: &Bucket) -> bool;
    fn log(self, key: u64) -> Option<Self::Log>;
    /// Adds an empty log. False if the key is there already.
    fn insert_log(self, key: u64) -> bool;

    fn ban(self, source: &Source) -> Option<Ban>;
    /// False if the table is full.
    fn store_ban(self, source: &Source, ban: &Ban) -> bool;
    /// The longest of the operator's prefixes that covers the key.
    fn longest_override(self, key: &OverrideKey) -> Option<Override>;

    fn socket(self, packet: &Packet) -> Socket;
    /// Whether this address, with its port as the tag, is a Redis server of ours.
    fn is_peer(self, server: &Source) -> bool;
    /// Tells the daemon what a source, tagged with its rule's slot, has spent of a fleet's budget.
    fn report(self, source: &Source, spent: u64) -> bool;

    /// Whether a source's own budget has room for this cost.
    fn charge(self, rule: &Rule, key: CacheKey, bucket: &Bucket, cost: u64, now: Now) -> bool {
        source::charge(self, rule, key, bucket, cost, now)
    }

    fn look_up_bans(self, packet: &Packet, tag: u64, now: Now) -> BanStatus {
        ban::look_up(self, packet, tag, now)
    }
}
