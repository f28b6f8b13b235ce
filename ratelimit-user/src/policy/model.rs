//! The decision code's host, when that is plain memory and a clock that the caller sets.

mod table;

use std::{
    cell::{Cell, RefCell},
    collections::HashMap,
};

use ratelimit_common::{
    Atomics, Host, Now, Path, Reason, Socket, Verdict, Word,
    address::{Keying, Source},
    ban::{Ban, MAX_BANS, Override, OverrideKey},
    cache::Cache,
    decide,
    defence::{LookupBatch, Memory},
    first_rule,
    layout::{self, Features, HostLimits, NO_RULE_SLOT, ProgramConfig, SIMULATED_TICK_SHIFT, State},
    limit::{Algorithm, Bucket, Log},
    packet::{self, Frame, Packet, TCP},
    source_class,
    tables::Row,
};

use self::table::{Table, touch};
use super::{Policy, RuleSlots, Site, pack_lengths};
use crate::config::Invalid;

const NEVER_GIVES_UP: &str = "the full path never gives up";

/// Decides packets as the XDP program would. It has no sockets, so nothing is established unless it is told.
pub struct Model {
    policy: Policy,
    config: ProgramConfig,
    pub slots: RuleSlots,
    /// Whether every TCP packet finds a connected socket.
    pub tcp_is_established: bool,
    state: Box<State>,
    cache: Box<Cache>,
    known: Box<[Word]>,
    invitations: Box<[Cell<u32>]>,
    sightings: Box<[Cell<u16>]>,
    batch: LookupBatch,
    buckets: Table<Bucket>,
    logs: Table<Log>,
    bans: RefCell<HashMap<Source, Ban, lru::DefaultHasher>>,
    /// The second in which forgiven bans were last removed.
    swept: Cell<u64>,
    now: Cell<u64>,
}

impl Site {
    /// A place that keeps simulated time.
    pub fn simulated(policy: &Policy, largest_packet: u32) -> Self {
        let ssh_ports = policy.config.ssh_ports.clone().unwrap_or(vec![22]);
        Self { ssh_ports, largest_packet, tick_ns: 1 << SIMULATED_TICK_SHIFT, deadline: None }
    }
}

impl Model {
    /// Fails where `new` would run out of address space, which ends the process.
    pub fn check_memory(policy: &Policy) -> Result<(), Invalid> {
        const FOR_THE_REST: usize = 64 << 20;
        let sizes = policy.sizes();
        let tables = table::bytes_when_empty(sizes.buckets) + table::bytes_when_empty(sizes.logs);
        let bytes = tables + sizes.defence.map_or(0, |memory| memory.bytes() as usize) + FOR_THE_REST;
        let room = std::hint::black_box(&mut Vec::<u8>::new()).try_reserve_exact(bytes);
        room.map_err(|_| Invalid(format!("there is no room for tables of {} MiB: lower --max-sources", bytes >> 20)))
    }

    /// Windows start at `now`, in nanoseconds, which must not be zero.
    pub fn new(policy: &Policy, site: &Site, now: u64) -> Self {
        Self::with_slots(policy, site, RuleSlots::default().revised(policy, site.largest_packet, now))
    }

    /// As `new`, but with fixed hash keys, so that a flood gets the same verdicts on every run.
    pub fn repeatable(policy: &Policy, site: &Site, now: u64) -> Self {
        let mut slots = RuleSlots::default().revised(policy, site.largest_packet, now);
        let mut count = 0_u64;
        let mut secret = || {
            count += 1;
            count.wrapping_mul(0x9e37_79b9_7f4a_7c15)
        };
        slots.secret = secret();
        for record in &mut slots.records {
            record.stamp = secret();
            for pair in [&mut record.keying, &mut record.subnet_keying] {
                *pair = Keying::pair(pair.map(|keying| keying.length()), secret());
            }
        }
        Self::with_slots(policy, site, slots)
    }

    pub fn with_slots(policy: &Policy, site: &Site, slots: RuleSlots) -> Self {
        let sizes = policy.sizes();
        let state: Box<State> = bytemuck::zeroed_box();
        state.ban_filter_is_whole.set(1);
        for (family, lengths) in state.ban_lengths.iter().enumerate() {
            lengths.set(pack_lengths(policy.ban_lengths(family)).unwrap_or(0));
        }
        Self {
            policy: policy.clone(),
            config: policy.program_config(site, slots.secret),
            slots,
            tcp_is_established: false,
            state,
            cache: bytemuck::zeroed_box(),
            known: bytemuck::zeroed_slice_box(sizes.defence.map_or(0, |memory| memory.known_index(u64::MAX) + 1)),
            invitations: bytemuck::zeroed_slice_box(Memory::INVITATIONS),
            sightings: bytemuck::zeroed_slice_box(
                sizes.defence.map_or(0, |memory| memory.sighting_index(u64::MAX) + 1),
            ),
            batch: LookupBatch::default(),
            buckets: Table::new(sizes.buckets),
            logs: Table::new(sizes.logs),
            bans: RefCell::default(),
            swept: Cell::new(0),
            now: Cell::new(0),
        }
    }

    /// With `raw_ip` the frame has no link header. `packet` is left as far as the parser got.
    pub fn receive(&self, frame: impl Frame, raw_ip: bool, now: u64, packet: &mut Packet) -> Verdict {
        match packet::parse(frame, raw_ip, packet) {
            Ok(()) => self.decide(packet, now),
            Err(reason) => self.unparsed(reason),
        }
    }

    /// The verdict on a frame that the parser gave up on.
    pub fn unparsed(&self, reason: Reason) -> Verdict {
        Verdict::new(reason, NO_RULE_SLOT, self.config.features.has(Features::DRY_RUN))
    }

    /// The index of the rule that would decide a packet under no ban, or the reason why none would.
    pub fn first_rule(&self, packet: &Packet) -> Result<usize, Reason> {
        first_rule(self, Path::Full, packet, source_class(self, packet))
            .expect(NEVER_GIVES_UP)
            .map(|index| index as usize)
    }

    /// Makes deciding these packets quicker, and changes nothing.
    pub fn prefetch<'a>(&self, packets: impl ExactSizeIterator<Item = &'a Packet>) {
        if !self.buckets.is_large() && !self.logs.is_large() {
            return;
        }
        let mut keys = [(); 2].map(|()| Vec::with_capacity(packets.len()));
        for packet in packets {
            let Ok(rule) = self.first_rule(packet).map(|index| &self.slots.records[index]) else { continue };
            keys[usize::from(rule.limit.is(Algorithm::SlidingLog))].push(packet.client.key(&rule.keying));
        }
        for keys in keys.iter().filter(|_| !self.known.is_empty()) {
            touch(keys, |key| self.known_word(key).get());
            if self.state.is_defending(self.now.get()) {
                touch(keys, |key| self.sighting(key).get().into());
            }
        }
        self.buckets.prefetch(&keys[0]);
        self.logs.prefetch(&keys[1]);
    }

    pub fn bans_started(&self) -> u64 {
        self.state.bans_started.word.get()
    }

    pub fn decide(&self, packet: &Packet, now: u64) -> Verdict {
        self.now.set(now);
        Now::read(self, Path::Full).and_then(|now| decide(self, Path::Full, packet, now)).expect(NEVER_GIVES_UP)
    }
}

/// It has one thread, so these need no lock.
impl Atomics for &Model {
    fn compare_and_swap(self, word: &Word, old: u64, new: u64) -> u64 {
        let found = word.get();
        word.set(if found == old { new } else { found });
        found
    }

    fn set_bits(self, word: &Word, bits: u64) {
        word.set(word.get() | bits);
    }

    fn fetch_add(self, word: &Word, amount: u64) -> u64 {
        let found = word.get();
        word.set(found.wrapping_add(amount));
        found
    }
}

fn overwrite(bucket: &Bucket, with: &Bucket) {
    let Bucket { cells: [first, second], mark, strikes, unreported } = bucket;
    [first, second, mark, strikes, unreported].into_iter().zip(with.words()).for_each(|(word, value)| word.set(value));
}

impl<'a> Host<'a> for &'a Model {
    type Bucket = &'a Bucket;
    type Log = &'a Log;

    fn config(self) -> &'a ProgramConfig {
        &self.config
    }

    fn features(self) -> Features {
        self.config.features
    }

    fn limits(self) -> &'a HostLimits {
        &self.config.limits
    }

    fn cache(self) -> &'a Cache {
        &self.cache
    }

    fn state(self) -> &'a State {
        &self.state
    }

    fn rule(self, index: u32) -> &'a layout::Rule {
        &self.slots.records[index as usize]
    }

    fn row(self, index: u32) -> Option<&'a Row> {
        self.policy.tables.rows.get(index as usize)
    }

    fn known_word(self, key: u64) -> &'a Word {
        &self.known[self.config.defence.known_index(key)]
    }

    fn invitation(self, key: u64) -> &'a Cell<u32> {
        &self.invitations[Memory::invitation_index(key)]
    }

    fn sighting(self, key: u64) -> &'a Cell<u16> {
        &self.sightings[self.config.defence.sighting_index(key)]
    }

    fn lookup_batch(self) -> Option<&'a LookupBatch> {
        Some(&self.batch)
    }

    fn clock(self) -> u64 {
        self.now.get()
    }

    fn tick(self) -> u64 {
        self.now.get() >> SIMULATED_TICK_SHIFT
    }

    fn bucket(self, key: u64) -> Option<&'a Bucket> {
        self.buckets.get(key)
    }

    fn insert_bucket(self, key: u64, bucket: &Bucket) -> bool {
        self.buckets.insert(key).map(|entry| overwrite(entry, bucket)).is_some()
    }

    fn log(self, key: u64) -> Option<&'a Log> {
        self.logs.get(key)
    }

    fn insert_log(self, key: u64) -> bool {
        let Some(log) = self.logs.insert(key) else { return false };
        overwrite(&log.bucket, &Bucket::default());
        log.ring.iter().for_each(|word| word.set(0));
        true
    }

    fn ban(self, source: &Source) -> Option<Ban> {
        self.bans.borrow().get(source).copied()
    }

    fn store_ban(self, source: &Source, ban: &Ban) -> bool {
        let mut bans = self.bans.borrow_mut();
        // What the daemon does in passing is done here when it matters, and at most once a second.
        let second = self.now.get() / 1_000_000_000;
        if bans.len() >= MAX_BANS && self.swept.replace(second) != second {
            bans.retain(|_, ban| self.now.get() < ban.forgiven_at);
        }
        let fits = bans.len() < MAX_BANS || bans.contains_key(source);
        if fits {
            bans.insert(*source, *ban);
        }
        fits
    }

    fn longest_override(self, _: &OverrideKey) -> Option<Override> {
        None
    }

    fn socket(self, packet: &Packet) -> Socket {
        if self.tcp_is_established && packet.protocol == TCP { Socket::Connected } else { Socket::Unconnected }
    }

    fn is_peer(self, _: &Source) -> bool {
        false
    }

    fn report(self, _: &Source, _: u64) -> bool {
        true
    }
}
