//! The decision code's host, when that is the kernel.

use core::{
    cell::Cell,
    intrinsics::{AtomicOrdering::SeqCst, atomic_cxchg, atomic_or, atomic_xadd},
    ptr,
};

use aya_ebpf::{
    bindings::{BPF_ANY, BPF_NOEXIST, xdp_md},
    helpers::generated::{bpf_jiffies64, bpf_ktime_get_ns},
    maps::{HashMap, lpm_trie::Key},
};
use ratelimit_common::{
    Atomics, Host, Now, Path, Reason, Socket, Verdict, Word,
    address::Source,
    ban::{self, Ban, BanStatus, Override, OverrideKey},
    budgets::{self, Budget, Rank},
    cache::{Cache, CacheKey},
    challenge::{self, Challenges, Outcome},
    decide,
    defence::{LookupBatch, Memory},
    exempt,
    flows::{self, Flow, FlowKey, Flows},
    layout::{Clients, Features, HostLimits, ProgramConfig, Rule, SIMULATED_TICK_SHIFT, State},
    limit::{Bucket, Limit, Log, Mode, Request, Wait, token_bucket},
    masked, matching,
    packet::{self, Frame, Header, Packet},
    passed,
    payload::{self, Extent},
    source,
    tables::{MAX_RULES, Row},
};

use crate::{
    frame::Context,
    globals::{Number, global},
    maps, socket,
};

/// The features in `CERTAIN` are on, those in neither are off, and asking about either kind costs nothing.
#[derive(Clone, Copy)]
pub struct Kernel<const CERTAIN: u64 = 0, const OPTIONAL: u64 = { Features::ALL.bits() }> {
    pub context: Context,
}

impl Kernel {
    /// For the steps that need no frame.
    pub const WITHOUT_FRAME: Self = Self { context: Context::NONE };

    #[inline(always)]
    pub fn of(context: *mut xdp_md) -> Self {
        Self { context: Context::NONE.or(context) }
    }
}

#[inline(always)]
pub fn fetch_add(word: &Word, amount: u64) -> u64 {
    // SAFETY: the pointer comes from a live atomic.
    unsafe { atomic_xadd::<u64, u64, { SeqCst }>(word.0.as_ptr(), amount) }
}

impl<const CERTAIN: u64, const OPTIONAL: u64> Atomics for Kernel<CERTAIN, OPTIONAL> {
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
    fn draw(self, request: &Request, word: &Word, overdraft: i64) -> bool {
        self.draw_apart(request.limit, word, request.now, request.cost, overdraft as u64)
    }

    #[inline(always)]
    fn take_from_window(self, bucket: &Bucket, request: &Request, mode: Mode) -> Wait {
        Wait(self.take_from_window_apart(bucket, request.limit, request.now, request.cost, mode == Mode::Spend))
    }
}

/// A request holds a pointer, which a global function could not follow, so these take it in parts.
impl<const CERTAIN: u64, const OPTIONAL: u64> Kernel<CERTAIN, OPTIONAL> {
    global!(ratelimit_draw if Features::ALL =>
        fn draw_apart([limit: Limit, word: Word], now: u64, cost: u64, overdraft: u64) -> bool =
            |host, limit, word, now, cost, overdraft| token_bucket::draw(host, &Request { limit, now, cost }, word, overdraft as i64));
    global!(ratelimit_take_from_window if Features::WINDOWS =>
    fn take_from_window_apart([bucket: Bucket, limit: Limit], now: u64, cost: u64, spends: bool) -> u64 =
        |host, bucket: &Bucket, limit, now, cost, spends| {
            bucket.take_from_window(host, &Request { limit, now, cost }, if spends { Mode::Spend } else { Mode::Peek }).0
        });
    global!(ratelimit_learn(context) if Features::CLIENTS =>
        fn learn_apart([packet: Packet], verdict: Verdict, now: Now) -> bool =
            |host, packet, verdict, now| (passed::learn(host, packet, verdict, now), true).1);
    global!(ratelimit_parse_and_learn(context) if Features::CLIENTS =>
    fn parse_and_learn([], verdict: Verdict, now: Now) -> bool = |host: Kernel, verdict, now| {
            maps::packet().is_some_and(|packet| parse_again(host, packet) && host.learn_apart(packet, verdict, now))
    });
}

/// For a frame that the short path has taken.
#[inline(never)]
fn parse_again(host: Kernel, packet: &mut Packet) -> bool {
    let frame = host.context.first_buffer();
    match packet::usual_v4(frame) {
        Some(usual) => *packet = usual,
        None => return packet::usual_v6(frame).map(|usual| *packet = usual).is_some(),
    }
    true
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

impl<const CERTAIN: u64, const OPTIONAL: u64> Host<'static> for Kernel<CERTAIN, OPTIONAL> {
    type Bucket = &'static Bucket;
    type Log = &'static Log;

    #[inline(always)]
    fn config(self) -> &'static ProgramConfig {
        maps::config()
    }

    #[inline(always)]
    fn features(self) -> Features {
        self.config().features.among(OPTIONAL).with(Features::ALL.among(CERTAIN))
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
        &rules.banks[masked(index as usize, MAX_RULES - 1)][rules.active_bank()]
    }

    #[inline(always)]
    fn rule_in_slot(self, slot: u32) -> Option<&'static Rule> {
        let index = maps::rules().slot_indexes[masked(slot as usize, 2 * MAX_RULES - 1)];
        Some(self.rule(index.into())).filter(|rule| rule.slot == slot)
    }

    #[inline(always)]
    fn automatic_until(self) -> u64 {
        maps::rules().automatic_until.get()
    }

    #[inline(always)]
    fn flows(self) -> &'static Flows {
        maps::flows()
    }

    #[inline(always)]
    fn clients(self) -> &'static Clients {
        maps::clients()
    }

    #[inline(always)]
    fn blur(self, verdict: Verdict) -> Verdict {
        Verdict::from_number(verdict.to_number() ^ maps::state().zero.word.get())
    }

    #[inline(always)]
    fn challenges(self) -> &'static Challenges {
        maps::challenges()
    }

    #[inline(always)]
    fn load<const N: usize>(self, at: u32, length: u32) -> Option<[u8; N]> {
        // The verifier takes no wide read of the stack that is not aligned.
        #[repr(align(8))]
        struct Aligned<T>(T);
        let mut bytes = Aligned([0; N]);
        self.context.load(at, &mut bytes.0, length).map(|()| bytes.0)
    }

    #[inline(always)]
    fn word_in_place(self, at: u32) -> Option<u64> {
        self.context.first_buffer().header(0, at as usize + 8).map(|frame| frame.u64(at as usize))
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

    global!(ratelimit_socket(context) if Features::ALL =>
        fn socket([packet: Packet]) -> Socket = |host: Kernel, packet| socket::look_up(host.context.as_ptr().cast(), Flow::arriving(packet)));

    #[inline(always)]
    fn is_peer(self, server: &Source) -> bool {
        maps::PEERS.get_ptr(server).is_some()
    }

    #[inline(always)]
    fn report(self, source: &Source, spent: u64) -> bool {
        add_to(&maps::REPORTS, source, spent)
    }

    #[inline(always)]
    fn learn(self, path: Path, packet: &Packet, verdict: Verdict, now: Now) {
        match path {
            Path::Short => self.parse_and_learn(verdict, now),
            Path::Full => self.learn_apart(packet, verdict, now),
        };
    }

    global!(ratelimit_charge if Features::ALL =>
        fn charge([rule: Rule, bucket: Bucket], key: CacheKey, cost: u64, now: Now) -> bool = source::charge);
    global!(ratelimit_look_up_bans if Features::ALL =>
        fn look_up_bans([packet: Packet], tag: u64, now: Now) -> BanStatus = ban::look_up);
    global!(ratelimit_apply if Features::ALL =>
        fn apply([packet: Packet, rule: Rule], now: Now) -> Reason = decide::apply_fully);
    global!(ratelimit_first_in_force(context) if Features::CONDITIONS =>
        fn first_in_force([], low: u64, high: u64, extent: Extent, now: Now) -> u32 = matching::first_in_force);
    global!(ratelimit_first_automatic(context) if Features::AUTO =>
        fn first_automatic([packet: Packet], now: Now) -> u32 = matching::first_automatic);
    global!(ratelimit_is_in_force(context) if Features::CONDITIONS =>
        fn is_in_force([], index: u32, extent: Extent, now: Now) -> bool = matching::is_in_force);
    global!(ratelimit_has_any_payload(context) if Features::CONDITIONS =>
        fn has_any_payload([], row: u32, count: u32, extent: Extent) -> bool = payload::has_any);
    global!(ratelimit_is_established(context) if Features::ALL =>
        fn is_established([packet: Packet], now: Now) -> bool = exempt::has_connection);
    global!(ratelimit_admit_reply if Features::FLOWS =>
        fn admit_reply([], key: FlowKey, spends: bool, now: Now) -> bool = flows::admit_reply);
    global!(ratelimit_is_about_a_flow(context) if Features::FLOWS =>
        fn is_about_a_flow([packet: Packet], now: Now) -> bool = flows::is_about_a_flow);
    global!(ratelimit_take_shared if Features::SHARED_BUDGETS =>
        fn take_shared([packet: Packet, rule: Rule], tracked: bool, now: Now) -> Reason = budgets::take);
    global!(ratelimit_rank if Features::REGULARS =>
        fn rank([], key: u64, budget: u32, now: Now) -> Rank = budgets::rank);
    global!(ratelimit_serve if Features::REGULARS =>
        fn serve([limit: Limit, budget: Budget], rank: Rank, cost: u64, now: Now) -> bool = budgets::serve);
    global!(ratelimit_challenge(context) if Features::REPLIES =>
        fn challenge([packet: Packet, rule: Rule], is_proven: bool, now: Now) -> Outcome = challenge::challenge);
    global!(ratelimit_take_reset if Features::REPLIES =>
        fn take_reset([packet: Packet], now: Now) -> bool = challenge::take_reset);
}
