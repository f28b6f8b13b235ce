//! The flows that this host and its guests take part in, as the egress program has seen them.

mod handshakes;
mod key;
mod quoted;
mod sent;
mod table;

pub use self::{
    handshakes::Handshakes,
    key::{Flow, FlowKey, FlowKeying},
    sent::{Sender, sent},
    table::{CAPACITY, Entry, Kind, Table, seconds},
};
use crate::{
    Atomics, HalfWord, Host, Now, Path,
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
    pub outbound: Table,
    /// TCP connections that the other side began.
    pub inbound: Table,
    pub answered: Table,
    /// By local port: until when it opens no flow.
    crowded_until: [HalfWord; 1 << 16],
    pub handshakes: Handshakes,
}

/// Which side sent a flow's first packet.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Direction {
    Outbound,
    Inbound,
}

impl Flows {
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

/// Whether the packet is a reply to a flow that this side began, and within that flow's budget.
#[inline(always)]
pub(crate) fn is_reply<'a>(host: impl Host<'a>, path: Path, packet: &Packet, key: FlowKey, now: Now) -> bool {
    if path == Path::Full && packet.is_icmp() {
        return host.is_about_a_flow(packet, now);
    }
    !packet.is_connection_attempt()
        && packet.fragment != Fragment::Later
        && host.flows().outbound.may_have(key)
        && host.admit_reply(key, packet.protocol != TCP, now)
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
pub(crate) fn is_accepted<'a>(host: impl Host<'a>, packet: &Packet, key: FlowKey, now: Now) -> bool {
    let flows = host.flows();
    flows.inbound.holds(key, now.earliest) || flows.handshakes.is_completed_by(key, packet, now.earliest)
}
