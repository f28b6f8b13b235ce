//! What a packet that leaves says about its flow.

use super::{CREDIT, Entry, Flow, FlowKey, Kind, MAX_CREDIT, Port, QUERY_CREDIT, Table, quoted::ECHO_REQUEST, seconds};
use crate::{
    Host,
    packet::{ACK, FIN, Fragment, ICMP, ICMPV6, Packet, RST, SYN, TCP},
    passed,
};

/// A port is serving for this many seconds after it has answered a stranger. It is crowded for as long, once it has
/// lost a flow that was answered within that time.
const CROWDED: u32 = 120;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Sender {
    Host,
    Guest,
}

#[inline(always)]
pub(super) fn is_query(flow: Flow) -> bool {
    matches!(flow.remote_port, 53 | 123) || matches!(flow.protocol, ICMP | ICMPV6)
}

/// `has_socket` says whether a UDP packet that arrived in this flow now would find a socket.
#[inline(always)]
pub fn sent<'a>(host: impl Host<'a>, packet: &Packet, sender: Sender, has_socket: impl FnOnce() -> bool, now: u64) {
    let mut flow = Flow::leaving(packet);
    if packet.is_icmp() {
        if packet.icmp >> 8 != *packet.family.pick(&ECHO_REQUEST) {
            return;
        }
        flow.local_port = packet.words[0] >> 16;
    }
    let key = host.config().flow_keying.key(flow);
    match (packet.fragment, packet.protocol) {
        (Fragment::Later, _) => {}
        (_, TCP) => segment(host, packet, key, sender, now),
        _ => datagram(host, flow, key, || is_answer(host, flow, key, sender, has_socket, now), now),
    }
}

#[inline(always)]
fn open<'a>(host: impl Host<'a>, table: &'a Table, key: FlowKey, now: u64) -> Option<&'a Entry> {
    table.find(key).or_else(|| table.claim(host, key, now))
}

#[inline(always)]
fn segment<'a>(host: impl Host<'a>, packet: &Packet, key: FlowKey, sender: Sender, now: u64) {
    let (flows, flags) = (host.flows(), packet.tcp_flags);
    if flags & (SYN | ACK) == SYN | ACK {
        return flows.handshakes.begin(key, packet.words[0], now);
    }
    let outbound = if flags & SYN != 0 { open(host, &flows.outbound, key, now) } else { flows.outbound.find(key) };
    if outbound.is_some() {
        flows.remotes.add(packet.destination, now);
    }
    let (entry, kind) = if flags & SYN != 0 {
        (outbound, Kind::Opening)
    } else if let Some(entry) = outbound.or_else(|| flows.inbound.find(key)) {
        let is_closing = flags & FIN != 0 || entry.kind() == Kind::Closing;
        (
            Some(entry),
            if flags & RST != 0 {
                Kind::Closed
            } else if is_closing {
                Kind::Closing
            } else {
                Kind::Open
            },
        )
    } else {
        // A stranger can draw a bare ACK from a guest, but only a connection sends data. The host's has its socket.
        let is_connected = sender == Sender::Guest && flags & RST == 0 && packet.payload_length() != 0;
        (is_connected.then(|| flows.inbound.claim(host, key, now)).flatten(), Kind::Open)
    };
    if let Some(entry) = entry
        && entry.renew(kind, now)
    {
        // For the ICMP errors about it.
        entry.credit.set(CREDIT);
    }
}

#[inline(always)]
fn datagram<'a>(host: impl Host<'a>, flow: Flow, key: FlowKey, is_answer: impl FnOnce() -> bool, now: u64) {
    let flows = host.flows();
    let saved = flows.outbound.find(key).filter(|entry| entry.holds(now)).map(|entry| entry.credit.get());
    if saved.is_none() && !matches!(flow.protocol, ICMP | ICMPV6) && is_answer() {
        return;
    }
    let (kind, earned) = if is_query(flow) { (Kind::Query, QUERY_CREDIT) } else { (Kind::Datagrams, CREDIT) };
    if let Some(entry) = open(host, &flows.outbound, key, now) {
        flows.remotes.add(flow.remote, now);
        entry.renew(kind, now);
        if saved.unwrap_or(0) + earned <= MAX_CREDIT {
            entry.credit.set(saved.unwrap_or(0) + earned);
        }
    }
}

/// Whether the other side spoke first. If so, that is remembered for as long as this side keeps sending.
#[inline(always)]
fn is_answer<'a>(
    host: impl Host<'a>,
    flow: Flow,
    key: FlowKey,
    sender: Sender,
    has_socket: impl FnOnce() -> bool,
    now: u64,
) -> bool {
    let flows = host.flows();
    let port = |number: u32| &flows.ports[crate::masked(number as usize, 0xffff)];
    if let Some(entry) = flows.answered.find(key).filter(|entry| entry.holds(now)) {
        entry.renew(Kind::Answered, now);
        return true;
    }
    let mut found_socket = passed::found_socket(host, key, now);
    if found_socket.is_none() && sender == Sender::Host {
        found_socket = passed::found_socket(host, passed::at_any_address(host, flow), now);
    }
    // A packet that found no socket, such as a reflected one, was not what a socket that is there now answers.
    if !found_socket.is_some_and(|found| found || !has_socket()) {
        // A server opens no flow where a flood may have wiped out the record of a stranger.
        let Port { serving_until, crowded_until } = port(flow.local_port);
        return seconds(now) < crowded_until.get()
            || (seconds(now) < serving_until.get() && passed::may_be_lost(host, key, now));
    }
    port(flow.local_port).serving_until.set(seconds(now) + CROWDED);
    if let Some(entry) = open(host, &flows.answered, key, now) {
        if entry.was_used_within(Kind::Answered, CROWDED, now) {
            port(entry.credit.get()).crowded_until.set(seconds(now) + CROWDED);
        }
        entry.credit.set(flow.local_port);
        entry.renew(Kind::Answered, now);
    }
    true
}
