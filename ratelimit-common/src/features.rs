//! What a policy uses, and the copies of the short path that know of less.

use bytemuck::{Pod, Zeroable};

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
    /// The time comes from `State::simulated_time`. Only tests load the program so. The sign bit is the quickest to test.
    pub const SIMULATED_TIME: Self = Self(1 << 63);
    /// The egress program is attached, so the flows are known.
    pub const FLOWS: Self = Self(1 << 21);
    pub const SPARE_OUTBOUND: Self = Self(1 << 22);
    pub const FOLLOW_FRAGMENTS: Self = Self(1 << 23);
    /// Some budget serves regulars first.
    pub const REGULARS: Self = Self(1 << 24);
    pub const CHALLENGES: Self = Self(1 << 25);
    pub const EXTRA_RULES: Self = Self(1 << 26);
    /// Automatic rules may appear at any time.
    pub const AUTO: Self = Self(1 << 27);
    pub const NO_RULES: Self = Self(1 << 28);
    pub const LENGTH_TABLE: Self = Self(1 << 29);
    pub const TTL_TABLE: Self = Self(1 << 30);
    pub const FLAGS_TABLE: Self = Self(1 << 31);
    /// Some rule has a payload to match, or an end.
    pub const CONDITIONS: Self = Self(1 << 32);
    /// No automatic rule is running. No policy has this: a copy of the short path does, once it has looked.
    pub const QUIET: Self = Self(1 << 20);

    pub const NONE: Self = Self(0);
    pub const ALL: Self = Self(u64::MAX);
    /// Any of these needs [`crate::layout::Clients`].
    pub const CLIENTS: Self = Self::FLOWS.with(Self::FOLLOW_FRAGMENTS).with(Self::REGULARS);
    /// Any of these needs [`crate::challenge::Challenges`].
    pub const REPLIES: Self = Self::CHALLENGES.with(Self::AUTO);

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

    /// Whether it has any of them.
    #[inline(always)]
    pub fn has(self, feature: Self) -> bool {
        self.0 & feature.0 != 0
    }

    pub fn set(&mut self, feature: Self, on: bool) {
        self.0 = if on { self.0 | feature.0 } else { self.0 & !feature.0 };
    }
}

/// An XDP program whose short path has features compiled in or out, which spares each packet the questions.
#[derive(Clone, Copy)]
pub struct Variant {
    pub program: &'static str,
    pub certain: Features,
    pub optional: Features,
}

impl Variant {
    /// `--rate` alone.
    pub const PLAIN: Self =
        Self { program: "ratelimit", certain: Features::DEFENCE, optional: Features::SIMULATED_TIME };
    pub const OUTBOUND: Self = Self {
        program: "ratelimit_flows",
        certain: Features::DEFENCE.with(Features::FLOWS).with(Features::SPARE_OUTBOUND),
        optional: Features::SIMULATED_TIME.with(Features::FOLLOW_FRAGMENTS),
    };
    pub const AUTO: Self = Self {
        program: "ratelimit_auto",
        certain: Features::AUTO.with(Features::FLOWS).with(Features::SPARE_OUTBOUND).with(Features::REGULARS),
        optional: Self::OUTBOUND.optional.with(Features::DEFENCE).with(Features::NO_RULES),
    };
    pub const GENERAL: Self = Self { program: "ratelimit_rules", certain: Features::NONE, optional: Features::ALL };

    pub fn of(features: Features) -> Self {
        let fits = |variant: &Self| features.among(variant.optional.0).with(variant.certain) == features;
        [Self::PLAIN, Self::OUTBOUND, Self::AUTO].into_iter().find(fits).unwrap_or(Self::GENERAL)
    }
}
