//! What the daemon is told of the packets that a tally picks, and of those that it captures.

use bytemuck::{Pod, Zeroable};

use crate::{
    Host, Now, Reason, Verdict,
    address::{Address, Client, Family},
    flows::{self, Kind},
    layout::Features,
    packet::{Fragment, Packet, RST, TCP},
    payload,
};

/// Refusals are sampled more densely for the sake of `top`, and one in 2 to this power of those is enough here.
const REFUSAL_THINNING: u64 = 2;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Pod, Zeroable)]
#[repr(C)]
pub struct Sample {
    pub source: Address,
    pub destination: Address,
    pub first_bytes: u64,
    /// How many packets it stands for.
    pub weight: u32,
    pub length: u32,
    pub payload_length: u32,
    pub source_port: u16,
    pub port: u16,
    pub slot: u16,
    pub icmp: u16,
    pub protocol: u8,
    pub tcp_flags: u8,
    pub ttl: u8,
    pub reason: u8,
    family: u8,
    fragment: u8,
    flags: u8,
    padding: [u8; 5],
}

impl Sample {
    const STRANGER: u8 = 1;
    const ANSWERED: u8 = 2;
    const DROPPED: u8 = 4;

    /// The weight that a pick of this weight has if it is passed on, or zero if it is not.
    #[inline(always)]
    pub fn thinned<'a>(host: impl Host<'a>, reason: Reason, weight: u32, random: u32) -> u32 {
        let more = if reason.refuses() && reason != Reason::NewSource { REFUSAL_THINNING } else { 0 };
        let shift = (host.cache().controls.thinning.get() + more) % 16;
        if random & ((1 << shift) - 1) == 0 { weight << shift } else { 0 }
    }

    #[inline(always)]
    pub fn is_of_a_stranger<'a>(host: impl Host<'a>, packet: &Packet, reason: Reason, now: Now) -> bool {
        use Reason::*;
        match reason {
            NotIp | Upkeep | Ssh | Allowed | Established | Outbound | Malformed => false,
            // A client's answer to its challenge.
            Challenged => packet.tcp_flags & RST == 0,
            NoRule | PassAction | WithinLimit | Denied | Banned | DropAction | OverLimit | NewSource | SubnetLimit
            | TotalLimit | DestinationLimit => !host.is_established(packet, now),
        }
    }

    #[inline(always)]
    pub fn of<'a>(
        host: impl Host<'a>,
        packet: &Packet,
        verdict: Verdict,
        weight: u32,
        is_stranger: bool,
        now: Now,
    ) -> Self {
        let is_answered = host.features().has(Features::FLOWS) && packet.protocol != TCP && {
            let entry = host.flows().answered.find(flows::key(host, packet));
            entry.is_some_and(|entry| entry.was_used_within(Kind::Answered, 30, now.earliest))
        };
        let flag = |is_on: bool, flag: u8| if is_on { flag } else { 0 };
        Self {
            source: packet.source,
            destination: packet.destination,
            first_bytes: payload::first_bytes(host, packet),
            weight,
            length: packet.length,
            payload_length: packet.payload_length(),
            source_port: packet.source_port as u16,
            port: packet.port as u16,
            slot: verdict.slot as u16,
            icmp: packet.icmp as u16,
            protocol: packet.protocol as u8,
            tcp_flags: packet.tcp_flags as u8,
            ttl: packet.hop_limit as u8,
            reason: verdict.reason as u8,
            family: packet.family as u8,
            fragment: packet.fragment as u8,
            flags: flag(is_stranger, Self::STRANGER)
                | flag(is_answered, Self::ANSWERED)
                | flag(verdict.drops(), Self::DROPPED),
            padding: [0; 5],
        }
    }

    /// Not exempt, allowed, outbound or established.
    pub fn is_strangers(&self) -> bool {
        self.flags & Self::STRANGER != 0
    }

    /// Whether this host has sent something in its flow in the last half minute.
    pub fn is_answered(&self) -> bool {
        self.flags & Self::ANSWERED != 0
    }

    pub fn is_dropped(&self) -> bool {
        self.flags & Self::DROPPED != 0
    }

    /// As much of the packet as a sample keeps.
    pub fn packet(&self) -> Packet {
        let family = Family::BOTH[usize::from(self.family) % 2];
        let payload_at = if self.payload_length == 0 { 0 } else { self.length.saturating_sub(self.payload_length) };
        Packet {
            source: self.source,
            destination: self.destination,
            client: Client::new(family, self.source),
            family,
            fragment: [Fragment::Whole, Fragment::First, Fragment::Later, Fragment::Followed]
                [usize::from(self.fragment) % 4],
            protocol: self.protocol.into(),
            hop_limit: self.ttl.into(),
            size: self.length,
            length: self.length,
            source_port: self.source_port.into(),
            port: self.port.into(),
            tcp_flags: self.tcp_flags.into(),
            icmp: self.icmp.into(),
            payload_at: payload_at as u16,
            ..Packet::EMPTY
        }
    }
}

/// A capture has this many bytes of a frame at most, which is all of a jumbo one.
pub const SNAP_LENGTH: usize = 9216;

/// Goes before the bytes of each captured frame.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct Captured {
    /// On the monotonic clock.
    pub time: u64,
    pub interface: u32,
    pub frame_size: u32,
    pub slot: u32,
    pub reason: u16,
    pub action: u16,
}

/// Whether a running capture wants a frame with this verdict.
#[inline(always)]
pub fn is_wanted<'a>(host: impl Host<'a>, verdict: Verdict) -> bool {
    let controls = &host.cache().controls;
    let accepts = |wanted: u64, number: u64| wanted == 0 || wanted == number + 1;
    accepts(controls.capture_refusals.get(), verdict.reason.refuses().into())
        && accepts(controls.capture_slot.get(), verdict.slot.into())
}
