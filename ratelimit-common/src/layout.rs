//! The memory that the daemon and the XDP program share. docs/stored-state.md states which parts are pinned.

use bytemuck::{Pod, Zeroable};

use crate::{
    Word,
    address::Keying,
    ban::BanPolicy,
    cache::{self, Memo},
    defence,
    limit::Limit,
    tables::{AddressTable, MAX_RULES},
};

/// Counter slots: the rules of two policies, as both are live during a reload, and one for no rule.
pub const SLOTS: usize = 2 * MAX_RULES + 1;
pub const NO_RULE_SLOT: u32 = 2 * MAX_RULES as u32;
pub const MAX_SSH_PORTS: usize = 16;
/// On simulated time a tick is 2 to this power nanoseconds, about 4 ms.
pub const SIMULATED_TICK_SHIFT: u32 = 22;
/// Per family, the operator's prefixes are filtered on this many bits.
pub const OVERRIDE_FILTER_BITS: u32 = 20;
pub const OVERRIDE_FILTER_WORDS: usize = 1 << (OVERRIDE_FILTER_BITS - 6);

/// A set of the constants below. What a policy leaves out, the verifier removes from the program.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Pod, Zeroable)]
#[repr(transparent)]
pub struct Features(u64);

impl Features {
    /// Frames start at the IP header.
    pub const RAW_IP: Self = Self(1);
    pub const DRY_RUN: Self = Self(1 << 1);
    pub const DEADLINE: Self = Self(1 << 2);
    pub const SPARE_ESTABLISHED: Self = Self(1 << 3);
    pub const DEFENCE: Self = Self(1 << 4);
    pub const PEERS: Self = Self(1 << 5);
    /// There is a list, or a rule with `from`.
    pub const SOURCE_TABLE: Self = Self(1 << 6);
    /// Not every packet goes to rule 0.
    pub const MATCHING: Self = Self(1 << 7);
    pub const DESTINATION_TABLE: Self = Self(1 << 8);
    pub const PORT_TABLE: Self = Self(1 << 9);
    pub const SOURCE_PORT_TABLE: Self = Self(1 << 10);
    pub const ESTABLISHED_RULES: Self = Self(1 << 11);
    pub const ACTIONS: Self = Self(1 << 12);
    pub const DRY_RULES: Self = Self(1 << 13);
    pub const BANNING_RULES: Self = Self(1 << 14);
    pub const SHARED_BUDGETS: Self = Self(1 << 15);
    pub const FLEET_RULES: Self = Self(1 << 16);
    pub const BYTE_RATES: Self = Self(1 << 17);
    pub const WINDOWS: Self = Self(1 << 18);
    pub const LOGS: Self = Self(1 << 19);
    /// The time comes from `State::simulated_time`. Only tests load the program so.
    pub const SIMULATED_TIME: Self = Self(1 << 20);

    pub const ALL: Self = Self(u64::MAX);
    /// All that `--rate` alone turns on. The short path has a copy that knows of no others.
    pub const PLAIN: Self = Self(Self::DEFENCE.0 | Self::SIMULATED_TIME.0);

    pub const fn bits(self) -> u64 {
        self.0
    }

    #[inline(always)]
    pub fn among(self, bits: u64) -> Self {
        Self(self.0 & bits)
    }

    #[inline(always)]
    pub const fn with(self, others: Self) -> Self {
        Self(self.0 | others.0)
    }

    pub fn are_plain(self) -> bool {
        self.with(Self::SIMULATED_TIME) == Self::PLAIN
    }

    #[inline(always)]
    pub fn has(self, feature: Self) -> bool {
        self.0 & feature.0 != 0
    }

    pub fn set(&mut self, feature: Self, on: bool) {
        self.0 = if on { self.0 | feature.0 } else { self.0 & !feature.0 };
    }
}

/// Constants of one loaded program. Changing one means loading a new program and swapping it in.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Pod, Zeroable)]
#[repr(C)]
pub struct ProgramConfig {
    pub features: Features,
    /// Whether the features are [`Features::PLAIN`], which is quicker to ask so.
    pub is_plain: u64,
    pub ssh_ports: [u16; MAX_SSH_PORTS],
    /// How far the true time can be past a reading taken in this tick.
    pub tick_slack_ns: u64,
    /// From then on everything passes.
    pub deadline: u64,
    pub defence: defence::Memory,
    pub ssh_port_count: u32,
    /// The timestamps in a sliding log, less one.
    pub ring_mask: u32,
    /// The rows where the tables of ports start. The table of shapes starts at row 0.
    pub port_rows: u32,
    pub source_port_rows: u32,
    /// The prefix length that `top` groups a source by when no rule refused it.
    pub prefix_lengths: [u32; 2],
    pub sources: AddressTable,
    pub destinations: AddressTable,
    /// The rules that take only established packets, and only others.
    pub established_rules: [u64; 2],
    pub unestablished_rules: [u64; 2],
    pub ssh_keying: [Keying; 2],
    /// Of whole addresses.
    pub address_keying: [Keying; 2],
    pub limits: HostLimits,
}

/// The limits that belong to no rule.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Pod, Zeroable)]
#[repr(C)]
pub struct HostLimits {
    pub upkeep: Limit,
    pub ssh: Limit,
    pub new_sources: Limit,
    pub inserts: Limit,
}

/// What a rule does with the packets that it matches.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Pod, Zeroable)]
#[repr(C)]
pub struct Rule {
    pub slot: u32,
    pub action: u32,
    pub dry_run: u32,
    pub cost: u32,
    /// New with every change, which voids the cached refusals and leases.
    pub stamp: u64,
    pub keying: [Keying; 2],
    pub limit: Limit,
    pub prefix_lengths: [u32; 2],
    pub ban: BanPolicy,
    /// How much a source spends before the fleet is told. Zero if the rule is not shared.
    pub report_after: u64,
    pub subnet_keying: [Keying; 2],
    /// A limit of zero capacity is off.
    pub subnet: Limit,
    pub total: Limit,
    /// With a tick no longer than this, [`crate::limit::by_tick`] applies.
    pub longest_tick_ns: u64,
    /// The tokens in a [`crate::cache::leases`] lease, or zero for none.
    pub lease: u64,
    /// Up to a power of two, so that indexing is a shift. A new field goes here, and is off when it is zero.
    pub padding: [u64; 69],
}

const _: () = assert!(size_of::<Rule>() == 1024);

impl Rule {
    pub const LIMIT: u32 = 0;
    pub const PASS: u32 = 1;
    pub const DROP: u32 = 2;
}

/// Two copies of every rule. The daemon writes the idle one, then flips `active`.
#[cfg_attr(not(target_arch = "bpf"), derive(Zeroable))]
#[repr(C)]
pub struct RuleBanks {
    pub active: CachePadded,
    pub banks: [[Rule; 2]; MAX_RULES],
    /// The prefix lengths that `top` groups sources by, by slot.
    pub slot_prefix_lengths: [[u32; 2]; 2 * MAX_RULES],
}

/// A word with a cache line to itself, so that writing it slows no reader of its neighbours.
#[cfg_attr(not(target_arch = "bpf"), derive(Zeroable))]
#[repr(C)]
pub struct CachePadded {
    pub word: Word,
    padding: [u64; 7],
}

/// Host-wide state, which outlives programs and daemons.
#[cfg_attr(not(target_arch = "bpf"), derive(Zeroable))]
#[repr(C)]
pub struct State {
    pub tick: Word,
    pub tick_time: Word,
    /// When the last of the operator's bans and allow entries ends.
    pub overrides_until: Word,
    /// When the last automatic ban ends.
    pub bans_until: Word,
    /// Per family, a byte for each prefix length that automatic bans have: the length plus one.
    pub ban_lengths: [Word; 2],
    /// Changes whenever the daemon changes a ban or an allow entry, which voids the cached statuses.
    pub ban_revision: Word,
    /// Zero while [`crate::ban::filter`] may lack a ban, and so is not asked.
    pub ban_filter_is_whole: Word,
    /// Never written. The verifier does not know that, which the XDP program makes use of.
    pub zero: CachePadded,
    pub simulated_time: CachePadded,
    /// For the rules in force, and for those in a dry run.
    pub pressure: [defence::Pressure; 2],
    /// Sources ever inserted.
    pub inserted: CachePadded,
    /// Entries ever added to the map of buckets, and to that of logs. Nothing but eviction removes one.
    pub added: [CachePadded; 2],
    pub bans_started: CachePadded,
    /// Bans that found their table full.
    pub bans_missed: CachePadded,
    pub upkeep: [CachePadded; 4],
    /// `total_rate` buckets, by slot.
    pub totals: [CachePadded; 2 * MAX_RULES],
    pub override_filter: [[Word; OVERRIDE_FILTER_WORDS]; 2],
    pub refusals: [Memo; cache::SLOTS],
}

const _: () = assert!(size_of::<State>() == 803_968, "it is pinned");

impl State {
    pub fn is_defending(&self, now: u64) -> bool {
        now < self.pressure[0].flooded_until.get()
    }
}
