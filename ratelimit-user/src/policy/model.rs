//! The decision code's host, when that is plain memory and a clock that the caller sets.

mod host;
pub mod route;
mod table;

use std::{
    cell::{Cell, OnceCell, RefCell},
    collections::HashMap,
};

use ratelimit_common::{
    Action, Host, Now, Path, Reason, Verdict, Word,
    address::{Keying, Source},
    ban::Ban,
    cache::Cache,
    challenge::{Challenges, reply},
    defence::{LookupBatch, Memory},
    flows::{self, Flows, Sender},
    layout::{self, Clients, Controls, Features, Interface, NO_RULE_SLOT, ProgramConfig, SIMULATED_TICK_SHIFT, State},
    limit::{Algorithm, Bucket, Log},
    matching,
    packet::{self, Packet},
    receive,
};

use self::table::{Table, touch};
use super::{Policy, RuleSlots, Site, pack_lengths};
use crate::config::Invalid;

/// Its address is 02:00:00:00:00:02.
pub const SIMULATED_INTERFACE: Interface = Interface { mac: 0x0200_0000_0002, index: 1, padding: 0 };
const NEVER_GIVES_UP: &str = "the full path never gives up";

/// Decides packets as the XDP program would. It has no sockets, so nothing is established unless it is told.
pub struct Model {
    policy: Policy,
    config: ProgramConfig,
    pub slots: RuleSlots,
    /// Whether every TCP packet finds a connected socket.
    pub tcp_is_established: bool,
    udp_is_established: bool,
    state: Box<State>,
    cache: Box<Cache>,
    flows: OnceCell<Box<Flows>>,
    clients: OnceCell<Box<Clients>>,
    challenges: OnceCell<Box<Challenges>>,
    /// What the rules after the last one look like.
    blank_rule: layout::Rule,
    /// The frame in hand, or what has been made of it.
    frame: RefCell<Vec<u8>>,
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
        Self {
            ssh_ports,
            largest_packet,
            tick_ns: 1 << SIMULATED_TICK_SHIFT,
            deadline: None,
            has_flows: policy.wants_flows(),
        }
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
            config: ProgramConfig { interface: SIMULATED_INTERFACE, ..policy.program_config(site, slots.secret) },
            slots,
            tcp_is_established: false,
            udp_is_established: false,
            state,
            cache: bytemuck::zeroed_box(),
            flows: OnceCell::new(),
            clients: OnceCell::new(),
            challenges: OnceCell::new(),
            blank_rule: bytemuck::Zeroable::zeroed(),
            frame: RefCell::default(),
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

    /// Decides an Ethernet frame, and turns it into its reply if it gets one.
    pub fn receive(&self, frame: &mut Vec<u8>, now: u64) -> Verdict {
        let mut packet = Packet::EMPTY;
        if let Err(reason) = packet::parse(&frame[..], false, &mut packet) {
            return self.unparsed(reason);
        }
        self.hold(frame);
        let verdict = self.decide(&mut packet, now);
        if verdict.action == Action::Reply {
            reply::write(self, self, &packet, Now::of_last_tick(self));
            frame.clone_from(&self.frame.borrow());
        }
        verdict
    }

    /// Makes these the bytes that the next packet's offsets are in.
    pub fn hold(&self, frame: &[u8]) {
        frame.clone_into(&mut self.frame.borrow_mut());
    }

    /// Does what the egress program would with a packet that leaves.
    pub fn send(&self, packet: &Packet, sender: Sender, now: u64) {
        if self.config.features.has(Features::FLOWS) {
            flows::sent(self, packet, sender, || false, now);
        }
    }

    /// For a policy that differs only in its automatic rules.
    pub fn revise(&mut self, policy: &Policy, largest_packet: u32, now: u64) {
        self.slots = self.slots.revised(policy, largest_packet, now);
    }

    /// Where the rule with this index is counted.
    pub fn slot(&self, index: usize) -> usize {
        self.slots.records[index].slot as usize
    }

    pub fn controls(&self) -> &Controls {
        &self.cache.controls
    }

    /// The verdict on a frame that the parser gave up on.
    pub fn unparsed(&self, reason: Reason) -> Verdict {
        Verdict::new(reason, NO_RULE_SLOT, self.config.features.has(Features::DRY_RUN))
    }

    /// The index of the rule that would decide a packet under no ban, or the reason why none would.
    pub fn first_rule(&self, packet: &Packet) -> Result<usize, Reason> {
        let (rules, now) =
            (matching::candidates(self, packet, matching::source_class(self, packet)), Now::of_last_tick(self));
        matching::first_rule(self, Path::Full, packet, rules, now).expect(NEVER_GIVES_UP).map(|index| index as usize)
    }

    /// Makes deciding these packets quicker, and changes nothing.
    pub fn prefetch<'a>(&self, packets: impl ExactSizeIterator<Item = &'a Packet>) {
        // Asking whether a packet is established spends its flow's budget.
        if (!self.buckets.is_large() && !self.logs.is_large()) || self.config.features.has(Features::FLOWS) {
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

    pub fn decide(&self, packet: &mut Packet, now: u64) -> Verdict {
        self.now.set(now);
        receive(self, packet, Now::read(self, Path::Full).expect(NEVER_GIVES_UP))
    }
}
