//! The decision code's host, when that is the kernel.

use core::{
    cell::Cell,
    intrinsics::{AtomicOrdering::SeqCst, atomic_cxchg, atomic_or, atomic_xadd},
    ptr,
};

use aya_ebpf::{
    bindings::{BPF_ANY, BPF_NOEXIST},
    helpers::generated::{bpf_jiffies64, bpf_ktime_get_ns},
    maps::{HashMap, lpm_trie::Key},
};
use ratelimit_common::{
    Atomics, Host, Now, Socket, Word,
    address::Source,
    ban::{Ban, BanStatus, Override, OverrideKey},
    cache::{Cache, CacheKey},
    defence::{LookupBatch, Memory},
    layout::{Features, HostLimits, ProgramConfig, Rule, SIMULATED_TICK_SHIFT, State},
    limit::{Bucket, Log, Mode, Request, Wait},
    masked,
    packet::Packet,
    tables::{MAX_RULES, Row},
};

use crate::{frame::Context, globals, maps, socket};

/// Features outside `POSSIBLE` are off, and asking about them costs nothing.
#[derive(Clone, Copy)]
pub struct Kernel<const POSSIBLE: u64 = { Features::ALL.bits() }> {
    pub context: Context,
}

#[inline(always)]
pub fn fetch_add(word: &Word, amount: u64) -> u64 {
    // SAFETY: the pointer comes from a live atomic.
    unsafe { atomic_xadd::<u64, u64, { SeqCst }>(word.0.as_ptr(), amount) }
}

impl<const POSSIBLE: u64> Atomics for Kernel<POSSIBLE> {
    #[inline(always)]
    fn compare_and_swap(self, word: &Word, old: u64, new: u64) -> u64 {
        // SAFETY: the pointer comes from a live atomic.
        unsafe { atomic_cxchg::<u64, { SeqCst }, { SeqCst }>(word.0.as_ptr(), old, new).0 }
    }

    #[inline(always)]
    fn set_bits(self, word: &Word, bits: u64) {
        // SAFETY: the pointer comes from a live atomic.
        unsafe { atomic_or::<u64, u64, { SeqCst }>(word.0.as_ptr(), bits) };
    }

    #[inline(always)]
    fn fetch_add(self, word: &Word, amount: u64) -> u64 {
        fetch_add(word, amount)
    }

    #[inline(always)]
    fn draw(self, request: &Request, word: &Word, overdraft: u64) -> bool {
        globals::ratelimit_draw(request.limit, word, request.now, request.cost, overdraft) != 0
    }

    #[inline(always)]
    fn take_from_window(self, bucket: &Bucket, request: &Request, mode: Mode) -> Wait {
        Wait(globals::ratelimit_take_from_window(bucket, request.limit, request.now, request.cost, mode as u32))
    }
}

#[inline(always)]
fn get<K, V>(map: &'static HashMap<K, V>, key: &K) -> Option<&'static V> {
    // SAFETY: a map's memory stays a `V` while the program runs, even if the entry is evicted and reused.
    unsafe { map.get(key) }
}

#[inline(always)]
fn insert_counted<V>(map: &'static HashMap<u64, V>, key: u64, value: &V, count: &Word) -> bool {
    let inserted = map.insert(key, value, BPF_NOEXIST.into()).is_ok();
    if inserted {
        fetch_add(count, 1);
    }
    inserted
}

#[inline(always)]
pub fn counter(map: &'static HashMap<Source, u64>, source: &Source) -> Option<&'static Word> {
    // SAFETY: map values are aligned, and stay numbers while the program runs, even if the entry is reused.
    map.get_ptr_mut(source).map(|count| unsafe { &*count.cast::<Word>() })
}

/// Adds to a counter, creating it if need be. False if the map is full.
#[inline(always)]
pub fn add_to(map: &'static HashMap<Source, u64>, source: &Source, amount: u64) -> bool {
    counter(map, source).map(|count| fetch_add(count, amount)).is_some()
        || map.insert(source, amount, BPF_NOEXIST.into()).is_ok()
}

impl<const POSSIBLE: u64> Host<'static> for Kernel<POSSIBLE> {
    type Bucket = &'static Bucket;
    type Log = &'static Log;

    #[inline(always)]
    fn config(self) -> &'static ProgramConfig {
        maps::config()
    }

    #[inline(always)]
    fn features(self) -> Features {
        let features = self.config().features.among(POSSIBLE);
        if POSSIBLE == Features::PLAIN.bits() { features.with(Features::DEFENCE) } else { features }
    }

    #[inline(always)]
    fn limits(self) -> &'static HostLimits {
        maps::limits()
    }

    #[inline(always)]
    fn cache(self) -> &'static Cache {
        maps::cache()
    }

    #[inline(always)]
    fn state(self) -> &'static State {
        maps::state()
    }

    #[inline(always)]
    fn rule(self, index: u32) -> &'static Rule {
        let rules = maps::rules();
        &rules.banks[masked(index as usize, MAX_RULES - 1)][rules.active.word.get() as usize % 2]
    }

    #[inline(always)]
    fn row(self, index: u32) -> Option<&'static Row> {
        maps::ROWS.get(index)
    }

    #[inline(always)]
    fn known_word(self, key: u64) -> &'static Word {
        // SAFETY: in all three, the daemon has made the memory as large as the config says, and the verifier checks it.
        unsafe { maps::defence(Memory::KNOWN_START, self.config().defence.known_index(key)) }
    }

    #[inline(always)]
    fn invitation(self, key: u64) -> &'static Cell<u32> {
        // SAFETY: as above. CPUs race for these cells, and any mix of what they write is a valid number.
        unsafe { maps::defence(0, Memory::invitation_index(key)) }
    }

    #[inline(always)]
    fn sighting(self, key: u64) -> &'static Cell<u16> {
        let memory = &self.config().defence;
        // SAFETY: as for an invitation.
        unsafe { maps::defence(memory.sightings_start as usize, memory.sighting_index(key)) }
    }

    #[inline(always)]
    fn lookup_batch(self) -> Option<&'static LookupBatch> {
        maps::lookup_batch()
    }

    #[inline(always)]
    fn clock(self) -> u64 {
        if self.features().has(Features::SIMULATED_TIME) {
            return self.state().simulated_time.word.get();
        }
        // SAFETY: the helper takes no arguments.
        unsafe { bpf_ktime_get_ns() }
    }

    #[inline(always)]
    fn tick(self) -> u64 {
        if self.features().has(Features::SIMULATED_TIME) {
            return self.clock() >> SIMULATED_TICK_SHIFT;
        }
        // SAFETY: the helper takes no arguments.
        unsafe { bpf_jiffies64() }
    }

    #[inline(always)]
    fn bucket(self, key: u64) -> Option<&'static Bucket> {
        get(&maps::BUCKETS, &key)
    }

    #[inline(always)]
    fn insert_bucket(self, key: u64, bucket: &Bucket) -> bool {
        insert_counted(&maps::BUCKETS, key, bucket, &self.state().added[0].word)
    }

    #[inline(always)]
    fn log(self, key: u64) -> Option<&'static Log> {
        get(&maps::LOGS, &key)
    }

    #[inline(always)]
    fn insert_log(self, key: u64) -> bool {
        // SAFETY: it has a `Log`'s size and alignment, zeros are an empty one, and the helper only reads it.
        let empty = unsafe { &*ptr::from_ref(&maps::EMPTY_LOG).cast::<Log>() };
        insert_counted(&maps::LOGS, key, empty, &self.state().added[1].word)
    }

    #[inline(always)]
    fn ban(self, source: &Source) -> Option<Ban> {
        get(&maps::BANS, source).copied()
    }

    #[inline(always)]
    fn store_ban(self, source: &Source, ban: &Ban) -> bool {
        maps::BANS.insert(source, ban, BPF_ANY.into()).is_ok()
    }

    #[inline(always)]
    fn longest_override(self, key: &OverrideKey) -> Option<Override> {
        // SAFETY: both are a 32-bit length and 20 bytes.
        maps::OVERRIDES.get(unsafe { &*ptr::from_ref(key).cast::<Key<[u32; 5]>>() }).copied()
    }

    #[inline(always)]
    fn socket(self, packet: &Packet) -> Socket {
        socket::look_up(self.context, packet)
    }

    #[inline(always)]
    fn is_peer(self, server: &Source) -> bool {
        maps::PEERS.get_ptr(server).is_some()
    }

    #[inline(always)]
    fn report(self, source: &Source, spent: u64) -> bool {
        add_to(&maps::REPORTS, source, spent)
    }

    #[inline(always)]
    fn charge(self, rule: &Rule, key: CacheKey, bucket: &Bucket, cost: u64, now: Now) -> bool {
        globals::ratelimit_charge(rule, bucket, key.0, cost, now.earliest) != 0
    }

    #[inline(always)]
    fn look_up_bans(self, packet: &Packet, tag: u64, now: Now) -> BanStatus {
        BanStatus::of_bits(globals::ratelimit_look_up_bans(packet, tag, now.earliest).into())
    }
}
