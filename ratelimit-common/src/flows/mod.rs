//! The flows that this host and its guests take part in, as the egress program has seen them.

mod handshakes;
mod key;
mod quoted;
mod remotes;
mod sent;
mod table;

use self::remotes::Remotes;
pub use self::{
    handshakes::Handshakes,
    key::{Flow, FlowKey, FlowKeying},
    sent::{Sender, sent},
    table::{CAPACITY, Entry, Kind, Table, seconds},
};
use crate::{
    Atomics, HalfWord, Host, Now, Path,
    layout::Features,
    packet::{Fragment, Packet, TCP},
};

/// The replies that each packet sent earns, and how many can be saved up.
pub const CREDIT: u32 = 2048;
pub const QUERY_CREDIT: u32 = 64;
pub const MAX_CREDIT: u32 = 1 << 20;

/// Strangers decide what goes into the other tables, so the host's own flows have one to themselves.
#[cfg_attr(not(target_arch = "bpf"), derive(bytemuck::Zeroable))]
#[repr(C)]
pub struct Flows {
    remotes: Remotes,
    pub outbound: Table,
    /// TCP connections that the other side began.
    pub inbound: Table,
    pub answered: Table,
    ports: [Port; 1 << 16],
    pub handshakes: Handshakes,
}

/// What is known of a local port that answers strangers, in the tables' seconds.
#[cfg_attr(not(target_arch = "bpf"), derive(bytemuck::Zeroable))]
#[repr(C)]
struct Port {
    serving_until: HalfWord,
    /// Until then it opens no flow.
    crowded_until: HalfWord,
}

/// Which side sent a flow's first packet.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Direction {
    Outbound,
    Inbound,
}

impl Flows {
    /// None unless the flow is under way. Datagrams that the other side began make no flow.
    #[cfg(not(target_arch = "bpf"))]
    pub fn direction(&self, key: FlowKey, now: u64) -> Option<Direction> {
        let tables = [(&self.outbound, Direction::Outbound), (&self.inbound, Direction::Inbound)];
        tables.into_iter().find(|(table, _)| table.holds(key, now)).map(|(_, direction)| direction)
    }

    /// For this long, what a UDP port sends to someone unknown counts as an answer, and opens no flow.
    #[cfg(not(target_arch = "bpf"))]
    pub fn presume_answers(&self, port: u16, span: u32, now: u64) {
        self.ports[usize::from(port)].crowded_until.set(seconds(now) + span);
    }

    /// Records a flow that is under way.
    #[inline(always)]
    pub fn adopt(&self, atomics: impl Atomics, keying: &FlowKeying, flow: Flow, direction: Direction, now: u64) {
        let key = keying.key(flow);
        let (table, kind, credit) = match (direction, flow.protocol == TCP) {
            (Direction::Outbound, true) => (&self.outbound, Kind::Open, CREDIT),
            (Direction::Outbound, false) if sent::is_query(flow) => (&self.outbound, Kind::Query, QUERY_CREDIT),
            (Direction::Outbound, false) => (&self.outbound, Kind::Datagrams, CREDIT),
            (Direction::Inbound, true) => (&self.inbound, Kind::Open, 0),
            (Direction::Inbound, false) => (&self.answered, Kind::Answered, flow.local_port),
        };
        if direction == Direction::Outbound {
            self.remotes.add(flow.remote, now);
        }
        if let Some(entry) = table
            .find(key)
            .or_else(|| table.claim(atomics, key, now).inspect(|entry| _ = entry.renew(Kind::Closed, now)))
            && !entry.holds(now)
        {
            entry.credit.set(credit);
            entry.renew(kind, now);
        }
    }
}

#[inline(always)]
pub(crate) fn key<'a>(host: impl Host<'a>, packet: &Packet) -> FlowKey {
    host.config().flow_keying.key(Flow::arriving(packet))
}

/// The key of the packet's flow, unless it is certain that this side did not begin that.
#[inline(always)]
pub(crate) fn outbound_key<'a>(host: impl Host<'a>, packet: &Packet, now: Now) -> Option<FlowKey> {
    let flows = host.flows();
    flows.remotes.may_have(packet.source, now.earliest).then_some(())?;
    Some(key(host, packet)).filter(|&key| flows.outbound.may_have(key))
}

/// Whether the packet is a reply to a flow that this side began, and within that flow's budget.
#[inline(always)]
pub(crate) fn is_reply<'a>(host: impl Host<'a>, path: Path, packet: &Packet, now: Now) -> bool {
    if path == Path::Full && packet.is_icmp() {
        return host.is_about_a_flow(packet, now);
    }
    if packet.is_connection_attempt() || packet.fragment == Fragment::Later {
        return false;
    }
    let Some(key) = outbound_key(host, packet, now) else { return false };
    host.admit_reply(key, packet.protocol != TCP, now)
}

#[inline(always)]
pub(crate) fn is_spared<'a>(host: impl Host<'a>, path: Path, packet: &Packet, now: Now) -> bool {
    host.features().has(Features::SPARE_OUTBOUND) && is_reply(host, path, packet, now)
}

/// The body of [`Host::admit_reply`].
#[inline(always)]
pub fn admit_reply<'a>(host: impl Host<'a>, key: FlowKey, spends: bool, now: Now) -> bool {
    let Some(entry) = host.flows().outbound.find(key).filter(|entry| entry.holds(now.earliest)) else { return false };
    !spends || entry.credit.get().checked_sub(1).map(|left| entry.credit.set(left)).is_some()
}

/// The body of [`Host::is_about_a_flow`].
#[inline(always)]
pub fn is_about_a_flow<'a>(host: impl Host<'a>, packet: &Packet, now: Now) -> bool {
    quoted::flow(host, packet).is_some_and(|flow| host.admit_reply(host.config().flow_keying.key(flow), true, now))
}

/// Whether a TCP packet belongs to a connection that the other side began, or completes its handshake.
#[inline(always)]
pub(crate) fn is_accepted<'a>(host: impl Host<'a>, packet: &Packet, now: Now) -> bool {
    let (flows, key) = (host.flows(), key(host, packet));
    flows.inbound.holds(key, now.earliest) || flows.handshakes.is_completed_by(key, packet, now.earliest)
}
