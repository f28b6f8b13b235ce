//! The memory that the daemon and the XDP program share. docs/stored-state.md states which parts are pinned.

use bytemuck::{Pod, Zeroable};

pub use crate::features::{Features, Variant};
use crate::{
    HalfWord, Word,
    address::Keying,
    ban::BanPolicy,
    budgets::{self, Budget},
    cache::{self, Memo},
    defence,
    flows::FlowKeying,
    fragments,
    limit::Limit,
    passed,
    pattern::Pattern,
    payload::Payloads,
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

/// Constants of one loaded program. Changing one means loading a new program and swapping it in.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Pod, Zeroable)]
#[repr(C)]
pub struct ProgramConfig {
    pub features: Features,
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
    pub length_rows: u32,
    pub ttl_rows: u32,
    /// By TCP's flags, and then by ICMP's type.
    pub flag_rows: u32,
    /// The index after the last rule that the tables know.
    pub first_automatic: u32,
    /// The prefix length that `top` groups a source by when no rule refused it.
    pub prefix_lengths: [u32; 2],
    pub sources: AddressTable,
    pub destinations: AddressTable,
    /// The rules that take only established packets, and only others.
    pub established_rules: [u64; 2],
    pub unestablished_rules: [u64; 2],
    pub extra_rules: [u64; 2],
    /// Of an IPv4 address or an IPv6 /64.
    pub client_keying: [Keying; 2],
    pub flow_keying: FlowKeying,
    pub cookie_secret: [u64; 2],
    pub interface: Interface,
    /// Of whole addresses.
    pub address_keying: [Keying; 2],
    pub limits: HostLimits,
}

/// The one that a program is attached to.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Pod, Zeroable)]
#[repr(C)]
pub struct Interface {
    /// In the low 48 bits.
    pub mac: u64,
    pub index: u32,
    pub padding: u32,
}

/// The limits that belong to no rule.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Pod, Zeroable)]
#[repr(C)]
pub struct HostLimits {
    pub upkeep: Limit,
    pub ssh: Limit,
    pub new_sources: Limit,
    pub inserts: Limit,
    pub replies: Limit,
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
    /// From then on it matches nothing. Zero is never.
    pub until: u64,
    pub payloads: Payloads,
    pub destination: Limit,
    pub destination_salt: u64,
    pub challenge: u32,
    /// Whether a SYN that cannot be answered, or that is sent again with no answer, may draw on `proven_total`.
    pub admits_retries: u32,
    /// The rule's rate as a token bucket, for proven attempts.
    pub proven: Limit,
    pub proven_total: Limit,
    /// Only an automatic rule has one.
    pub pattern: Pattern,
    /// Up to a power of two, so that indexing is a shift. A new field goes here, and is off when it is zero.
    pub padding: [u64; 21],
}

const _: () = assert!(size_of::<Rule>() == 1024);

impl Rule {
    pub const LIMIT: u32 = 0;
    pub const PASS: u32 = 1;
    pub const DROP: u32 = 2;
    /// It has shared budgets, and no rate for each source.
    pub const BUDGET: u32 = 3;
}

/// Two copies of every rule. The daemon writes the idle one, then flips `active`.
#[cfg_attr(not(target_arch = "bpf"), derive(Zeroable))]
#[repr(C)]
pub struct RuleBanks {
    /// Zero or the size of a rule, which spares a packet the multiplication.
    pub active: Word,
    /// When the last automatic rule ends.
    pub automatic_until: Word,
    padding: [u64; 6],
    pub banks: [[Rule; 2]; MAX_RULES],
    /// The prefix lengths that `top` groups sources by, by slot.
    pub slot_prefix_lengths: [[u32; 2]; 2 * MAX_RULES],
    pub slot_indexes: [u8; 2 * MAX_RULES],
}

impl RuleBanks {
    #[inline(always)]
    pub fn active_bank(&self) -> usize {
        self.active.get() as usize / size_of::<Rule>() % 2
    }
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
    pub totals: [Budget; 2 * MAX_RULES],
    pub override_filter: [[Word; OVERRIDE_FILTER_WORDS]; 2],
    pub refusals: [Memo; cache::SLOTS],
}

const _: () = assert!(size_of::<State>() == 803_968, "it is pinned");

impl State {
    pub fn is_defending(&self, now: u64) -> bool {
        now < self.pressure[0].flooded_until.get()
    }
}

/// What is known of clients apart from their buckets. Host-wide and pinned, where a policy needs it.
#[cfg_attr(not(target_arch = "bpf"), derive(Zeroable))]
#[repr(C)]
pub struct Clients {
    pub regulars: budgets::Regulars,
    pub destinations: [Budget; budgets::DESTINATIONS],
    pub loads: [HalfWord; budgets::LOADS],
    pub passed: [Word; passed::SLOTS],
    pub fragments: [fragments::Datagram; fragments::SLOTS],
}

/// What the daemon tells running programs. It lies in the [`cache::Cache`].
#[cfg_attr(not(target_arch = "bpf"), derive(Zeroable))]
#[repr(C)]
pub struct Controls {
    /// When the running attacks began. It holds until `attack_until`.
    pub attack_since: Word,
    pub attack_until: Word,
    /// One sample in 2 to this power goes to the daemon.
    pub thinning: Word,
    /// Frames are captured until then.
    pub capture_until: Word,
    /// Each is its value plus one, or zero for any.
    pub capture_refusals: Word,
    pub capture_slot: Word,
    /// When a challenge was last sent, to the tick.
    pub challenged_at: Word,
    padding: u64,
    /// The indexes of interfaces that cannot transmit from XDP.
    pub mute: [HalfWord; 16],
    /// The keys of flows that no automatic rule may touch.
    pub tunnels: [Word; 16],
    pub reply_budget: Word,
    pub replies_sent: Word,
    /// Over `--reply-rate`.
    pub replies_withheld: Word,
    pub captures_missed: Word,
}

impl Controls {
    /// When the running attacks began, if there are any.
    #[inline(always)]
    pub fn attack(&self, now: u64) -> Option<u64> {
        (now < self.attack_until.get()).then(|| self.attack_since.get())
    }
}
