//! The flows that are under way, from the kernel's sockets and its connection tracking.

use std::{collections::HashSet, net::IpAddr};

use netlink_sys::protocols::{NETLINK_NETFILTER, NETLINK_SOCK_DIAG};
use ratelimit_common::{
    address::{Address, Family},
    flows::{Direction, Flow},
    packet::{ICMP, ICMPV6, TCP, UDP},
};

use super::{netlink, network};

const SOCK_DIAG_BY_FAMILY: u16 = 20;
const CONNTRACK_GET: u16 = 1 << 8 | 1;
const LISTEN: u8 = 10;
/// UDP with no peer.
const CLOSE: u8 = 7;
/// Linux's TCP states, but for those of a half-open connection that may be forged, and of a dead one.
const STATES: u32 = !(1 << 3 | 1 << 6 | 1 << 12);

struct Socket {
    flow: Flow,
    is_listening: bool,
    /// The interface that it is bound to, or zero.
    device: u32,
    has_unread_data: bool,
}

fn address(bytes: &[u8]) -> Option<IpAddr> {
    let v4 = <[u8; 4]>::try_from(bytes).map(IpAddr::from);
    v4.or_else(|_| <[u8; 16]>::try_from(bytes).map(IpAddr::from)).ok().map(|ip| ip.to_canonical())
}

fn number(bytes: &[u8]) -> u32 {
    bytes.iter().fold(0, |number, &byte| number << 8 | u32::from(byte))
}

fn flow(protocol: u32, (remote, remote_port): (IpAddr, u32), (local, local_port): (IpAddr, u32)) -> Flow {
    Flow { family: Family::of(remote), protocol, remote: remote.into(), local: local.into(), remote_port, local_port }
}

/// Empty where the kernel has no `sock_diag`.
fn sockets(protocol: u32) -> Vec<Socket> {
    let of_family = |(family, length): (i32, usize)| {
        // A `struct inet_diag_req_v2`, and in answer a `struct inet_diag_msg`.
        let request = [&[family as u8, protocol as u8, 0, 0][..], &STATES.to_ne_bytes(), &[0; 48]].concat();
        let read = |message: &[u8]| {
            let message = message.get(..60)?;
            let end =
                |at: usize, port: usize| Some((address(&message[at..at + length])?, number(&message[port..port + 2])));
            let device = bytemuck::pod_read_unaligned(&message[40..44]);
            Some(Socket {
                flow: flow(protocol, end(24, 6)?, end(8, 4)?),
                is_listening: matches!(message[1], LISTEN | CLOSE),
                device,
                has_unread_data: number(&message[56..60]) != 0,
            })
        };
        netlink::dump(NETLINK_SOCK_DIAG, SOCK_DIAG_BY_FAMILY, &request, read).unwrap_or_default()
    };
    [(libc::AF_INET, 4), (libc::AF_INET6, 16)].into_iter().flat_map(of_family).collect()
}

/// Whether a server on one of these ports is bound to a device or VRF other than these. XDP cannot find its sockets.
pub fn is_bound_elsewhere(ports: &[u16], interfaces: &[u32]) -> bool {
    let is_elsewhere = |socket: &Socket| socket.device != 0 && interfaces != [socket.device];
    sockets(TCP).iter().any(|socket| ports.contains(&(socket.flow.local_port as u16)) && is_elsewhere(socket))
}

/// A tracked connection's packets as they arrive from the side that began it, and from the other.
fn tracked(message: &[u8]) -> Option<[Flow; 2]> {
    const SEEN_REPLY: u32 = 1 << 1;
    const ASSURED: u32 = 1 << 2;
    let attributes = message.get(4..)?;
    // CTA_TUPLE_ORIG or _REPLY, then CTA_TUPLE_IP or _PROTO, then the field.
    let tuple = |side: u16| {
        let field =
            |group, kinds: [u16; 2]| kinds.into_iter().find_map(|kind| netlink::find(attributes, &[side, group, kind]));
        let protocol = number(field(2, [1, 1])?);
        let is_ping = matches!(protocol, ICMP | ICMPV6);
        let port = |kinds| field(2, kinds).map_or(0, number);
        let ports = if is_ping {
            [0, port([4, 7])]
        } else if matches!(protocol, TCP | UDP) {
            [port([2, 2]), port([3, 3])]
        } else {
            [0, 0]
        };
        Some(flow(protocol, (address(field(1, [1, 3])?)?, ports[0]), (address(field(1, [2, 4])?)?, ports[1])))
    };
    let (flows, status) = ([tuple(1)?, tuple(2)?], number(netlink::find(attributes, &[3])?));
    // A flood leaves many that were never answered, or never got past their SYN-ACK.
    (status & if flows[0].protocol == TCP { ASSURED } else { SEEN_REPLY } != 0).then_some(flows)
}

/// The UDP ports whose sockets have packets yet to read.
pub fn ports_with_backlog() -> HashSet<u16> {
    sockets(UDP).iter().filter(|socket| socket.has_unread_data).map(|socket| socket.flow.local_port as u16).collect()
}

/// The UDP ports at which this host or a guest seems to serve strangers.
pub fn served_ports() -> HashSet<u16> {
    let range = std::fs::read_to_string("/proc/sys/net/ipv4/ip_local_port_range").unwrap_or_default();
    let ends = Vec::from_iter(range.split_whitespace().filter_map(|word| word.parse::<u32>().ok()));
    let is_ephemeral = |port| matches!(ends[..], [first, last] if (first..=last).contains(&port));
    let bound = sockets(UDP).into_iter().filter(|socket| socket.is_listening && !is_ephemeral(socket.flow.local_port));
    let answered = all().into_iter().filter(|&(flow, way)| flow.protocol == UDP && way == Direction::Inbound);
    bound.map(|socket| socket.flow).chain(answered.map(|(flow, _)| flow)).map(|flow| flow.local_port as u16).collect()
}

/// A flow comes twice where it is not known which side of this host began it.
pub fn all() -> Vec<(Flow, Direction)> {
    let own: HashSet<_> = network::own_addresses().unwrap_or_default().into_iter().map(Address::from).collect();
    let connections = netlink::dump(NETLINK_NETFILTER, CONNTRACK_GET, &[0; 4], tracked).unwrap_or_default();
    let mut flows = Vec::new();
    for [first, reply] in connections {
        flows.extend((!own.contains(&first.remote)).then_some((first, Direction::Inbound)));
        flows.extend((!own.contains(&first.local)).then_some((reply, Direction::Outbound)));
    }
    let accepted: HashSet<Flow> =
        flows.iter().filter(|(_, way)| *way == Direction::Inbound).map(|(flow, _)| *flow).collect();
    for sockets in [TCP, UDP].map(sockets) {
        let served: HashSet<_> =
            sockets.iter().filter(|socket| socket.is_listening).map(|socket| socket.flow.local_port).collect();
        for Socket { flow, .. } in sockets.into_iter().filter(|socket| !socket.is_listening) {
            let is_inbound = served.contains(&flow.local_port) || accepted.contains(&flow);
            flows.push((flow, if is_inbound { Direction::Inbound } else { Direction::Outbound }));
        }
    }
    flows
}
