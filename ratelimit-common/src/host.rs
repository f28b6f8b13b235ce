//! What the decision code needs from wherever it runs.

use core::{cell::Cell, ops::Deref};

use crate::{
    Now, Path, Reason, Verdict, Word,
    address::Source,
    ban::{self, Ban, BanStatus, Override, OverrideKey},
    budgets::{self, Budget, Rank},
    cache::{Cache, CacheKey},
    challenge::{self, Challenges, Outcome},
    decide,
    defence::LookupBatch,
    exempt,
    flows::{self, FlowKey, Flows},
    layout::{Clients, Features, HostLimits, ProgramConfig, Rule, State},
    limit::{Bucket, Limit, Log, Mode, Request, Wait, token_bucket},
    matching,
    packet::Packet,
    passed,
    payload::{self, Extent},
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

    /// Takes from a token bucket that CPUs share, and may leave it `overdraft` tokens in debt, or must leave some.
    fn draw(self, request: &Request, word: &Word, overdraft: i64) -> bool {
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
    None,
    /// One that has no peer yet.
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
    /// The rule in force that is counted in this slot.
    fn rule_in_slot(self, slot: u32) -> Option<&'a Rule>;
    /// When the last automatic rule ends.
    fn automatic_until(self) -> u64;
    /// These three are there only with the features that need them.
    fn flows(self) -> &'a Flows;
    fn clients(self) -> &'a Clients;
    fn challenges(self) -> &'a Challenges;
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

    /// Up to `N` bytes of the frame in hand, filled up with zeros. None if it lacks them, or `length` is zero.
    fn load<const N: usize>(self, at: u32, length: u32) -> Option<[u8; N]>;
    /// Eight bytes of the frame in hand, if they can be had more cheaply than by [`Self::load`].
    fn word_in_place(self, _at: u32) -> Option<u64> {
        None
    }
    fn socket(self, packet: &Packet) -> Socket;
    /// Whether this address, with its port as the tag, is a Redis server of ours.
    fn is_peer(self, server: &Source) -> bool;
    /// Tells the daemon what a source, tagged with its rule's slot, has spent of a fleet's budget.
    fn report(self, source: &Source, spent: u64) -> bool;

    /// Whether a source's own budget has room for this cost.
    fn charge(self, rule: &Rule, bucket: &Bucket, key: CacheKey, cost: u64, now: Now) -> bool {
        source::charge(self, rule, bucket, key, cost, now)
    }

    fn look_up_bans(self, packet: &Packet, tag: u64, now: Now) -> BanStatus {
        ban::look_up(self, packet, tag, now)
    }

    fn apply(self, packet: &Packet, rule: &Rule, now: Now) -> Reason {
        decide::apply_fully(self, packet, rule, now)
    }

    fn first_in_force(self, low: u64, high: u64, extent: Extent, now: Now) -> u32 {
        matching::first_in_force(self, low, high, extent, now)
    }

    /// The same verdict. A verifier forgets what it knew of it, and so goes on from here only once.
    fn blur(self, verdict: Verdict) -> Verdict {
        verdict
    }

    fn first_automatic(self, packet: &Packet, now: Now) -> u32 {
        matching::first_automatic(self, packet, now)
    }

    fn is_in_force(self, index: u32, extent: Extent, now: Now) -> bool {
        matching::is_in_force(self, index, extent, now)
    }

    fn has_any_payload(self, row: u32, count: u32, extent: Extent) -> bool {
        payload::has_any(self, row, count, extent)
    }

    fn is_established(self, packet: &Packet, now: Now) -> bool {
        exempt::has_connection(self, packet, now)
    }

    fn admit_reply(self, key: FlowKey, spends: bool, now: Now) -> bool {
        flows::admit_reply(self, key, spends, now)
    }

    fn is_about_a_flow(self, packet: &Packet, now: Now) -> bool {
        flows::is_about_a_flow(self, packet, now)
    }

    /// The short path cannot hand its packet over, so there the XDP program parses the frame again.
    fn learn(self, _: Path, packet: &Packet, verdict: Verdict, now: Now) {
        passed::learn(self, packet, verdict, now);
    }

    fn take_shared(self, packet: &Packet, rule: &Rule, tracked: bool, now: Now) -> Reason {
        budgets::take(self, packet, rule, tracked, now)
    }

    fn rank(self, key: u64, budget: u32, now: Now) -> Rank {
        budgets::rank(self, key, budget, now)
    }

    fn serve(self, limit: &Limit, budget: &Budget, rank: Rank, cost: u64, now: Now) -> bool {
        budgets::serve(self, limit, budget, rank, cost, now)
    }

    fn challenge(self, packet: &Packet, rule: &Rule, is_proven: bool, now: Now) -> Outcome {
        challenge::challenge(self, packet, rule, is_proven, now)
    }

    fn take_reset(self, packet: &Packet, now: Now) -> bool {
        challenge::take_reset(self, packet, now)
    }
}
