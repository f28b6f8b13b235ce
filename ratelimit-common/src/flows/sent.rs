//! What a packet that leaves says about its flow.

use super::{CREDIT, Entry, Flow, FlowKey, Kind, MAX_CREDIT, QUERY_CREDIT, Table, quoted::ECHO_REQUEST, seconds};
use crate::{
    Host,
    packet::{ACK, FIN, Fragment, ICMP, ICMPV6, Packet, RST, SYN, TCP},
    passed,
};

/// A port is crowded for this many seconds, once it has lost a flow that was answered within as many.
const CROWDED: u32 = 120;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Sender {
    /// A socket of this host that has the packet's own source port.
    Socket,
    /// The kernel, or a socket behind a redirected port.
    Host,
    Guest,
}

#[inline(always)]
pub(super) fn is_query(flow: Flow) -> bool {
    matches!(flow.remote_port, 53 | 123) || matches!(flow.protocol, ICMP | ICMPV6)
}

#[inline(always)]
pub fn sent<'a>(host: impl Host<'a>, packet: &Packet, sender: Sender, now: u64) {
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
        _ => datagram(host, flow, key, sender, now),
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
    let (entry, kind) = if flags & SYN != 0 {
        (open(host, &flows.outbound, key, now), Kind::Opening)
    } else if let Some(entry) = flows.outbound.find(key).or_else(|| flows.inbound.find(key)) {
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
fn datagram<'a>(host: impl Host<'a>, flow: Flow, key: FlowKey, sender: Sender, now: u64) {
    let flows = host.flows();
    let saved = flows.outbound.find(key).filter(|entry| entry.holds(now)).map(|entry| entry.credit.get());
    if saved.is_none() && !matches!(flow.protocol, ICMP | ICMPV6) && is_answer(host, flow.local_port, key, sender, now)
    {
        return;
    }
    let (kind, earned) = if is_query(flow) { (Kind::Query, QUERY_CREDIT) } else { (Kind::Datagrams, CREDIT) };
    if let Some(entry) = open(host, &flows.outbound, key, now) {
        entry.renew(kind, now);
        if saved.unwrap_or(0) + earned <= MAX_CREDIT {
            entry.credit.set(saved.unwrap_or(0) + earned);
        }
    }
}

/// Whether the other side spoke first. If so, that is remembered for as long as this side keeps sending.
#[inline(always)]
fn is_answer<'a>(host: impl Host<'a>, port: u32, key: FlowKey, sender: Sender, now: u64) -> bool {
    let flows = host.flows();
    let crowded_until = |port: u32| &flows.crowded_until[crate::masked(port as usize, 0xffff)];
    if let Some(entry) = flows.answered.find(key).filter(|entry| entry.holds(now)) {
        entry.renew(Kind::Answered, now);
        return true;
    }
    // A packet that found no socket, such as a reflected one, was not what a socket that is there now answers.
    if !passed::found_socket(host, key, now).is_some_and(|found| found || sender != Sender::Socket) {
        // A port whose strangers are too many to remember opens no flow, or a flood would open one for a stranger.
        return seconds(now) < crowded_until(port).get();
    }
    if let Some(entry) = open(host, &flows.answered, key, now) {
        if entry.was_used_within(Kind::Answered, CROWDED, now) {
            crowded_until(entry.credit.get()).set(seconds(now) + CROWDED);
        }
        entry.credit.set(port);
        entry.renew(Kind::Answered, now);
    }
    true
}
