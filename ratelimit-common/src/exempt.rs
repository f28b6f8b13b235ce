//! Traffic that keeps the host reachable, and passes before any list or rule is asked.

use crate::{
    Host, Now, Path, Reason, Socket,
    address::{Family, Source},
    flows::{self, FlowKey},
    layout::{Features, MAX_SSH_PORTS},
    limit::{Bucket, token_bucket},
    opaque::unfolded,
    packet::{ACK, Fragment, Packet, SYN, TCP, UDP},
};

/// The only peers that answer over UDP are resolvers.
const DNS_PORT: u32 = 53;

/// Indexes `State::upkeep`.
#[derive(Clone, Copy)]
enum Upkeep {
    NeighbourDiscovery,
    MulticastListeners,
    Dhcp,
    PacketTooBig,
}

/// Rules out nearly every packet in a few comparisons.
#[inline(always)]
pub(crate) fn is_candidate<'a>(host: impl Host<'a>, packet: &Packet) -> bool {
    if packet.protocol == TCP {
        !packet.is_connection_attempt() && (host.features().has(Features::PEERS) || is_ssh_port(host, packet.port))
    } else {
        // One comparison, which takes in the DHCP ports and a few beside them.
        packet.icmp != 0
            || (host.features().has(Features::PEERS) && packet.source_port == DNS_PORT)
            || unfolded((packet.port as u16).to_be().into()) & u64::from((!7_u16).to_be())
                == packet.family.pick(&[64_u16, 544]).to_be().into()
    }
}

/// For a candidate.
#[inline(always)]
pub(crate) fn reason<'a>(host: impl Host<'a>, packet: &Packet, now: Now) -> Option<Reason> {
    if packet.protocol != TCP {
        if upkeep_admits(host, packet) {
            return Some(Reason::Upkeep);
        }
    } else if is_ssh_port(host, packet.port) && host.is_established(packet, now) && ssh_admits(host, packet) {
        return Some(Reason::Ssh);
    }
    (host.features().has(Features::PEERS) && is_from_peer(host, packet) && host.is_established(packet, now))
        .then_some(Reason::Upkeep)
}

/// Whether the packet belongs to a connection of this host or a guest, or is a reply to one of their flows.
#[inline(always)]
pub(crate) fn is_established<'a>(host: impl Host<'a>, path: Path, packet: &Packet, now: Now) -> Option<bool> {
    if packet.is_connection_attempt() {
        return Some(false);
    }
    path.full()?;
    Some(host.is_established(packet, now))
}

/// The body of [`Host::is_established`].
#[inline(always)]
pub fn has_connection<'a>(host: impl Host<'a>, packet: &Packet, now: Now) -> bool {
    if packet.fragment == Fragment::Later || packet.is_connection_attempt() {
        return false;
    }
    if host.features().has(Features::FLOWS)
        && (flows::is_reply(host, Path::Full, packet, now)
            || (packet.protocol == TCP && flows::is_accepted(host, packet, now)))
    {
        return true;
    }
    matches!(packet.protocol, TCP | UDP)
        && match host.socket(packet) {
            Socket::Connected => true,
            // A refusal has no SYN, but is an answer too.
            Socket::Connecting => packet.tcp_flags & (SYN | ACK) != 0,
            Socket::Unconnected | Socket::None => false,
        }
}

/// What extra and automatic rules make of a packet.
#[derive(Clone, Copy)]
pub(crate) enum Origin {
    Stranger,
    /// A stranger, but of a flow that the daemon has seen this host keep answering.
    Tunnel,
    Established,
}

#[inline(always)]
pub(crate) fn origin<'a>(host: impl Host<'a>, path: Path, packet: &Packet, now: Now) -> Option<Origin> {
    // A connected socket's flow is in one of the tables from its first packet on, which spares a flood the lookup.
    if host.features().has(Features::FLOWS)
        && packet.protocol == UDP
        && flows::outbound_key(host, packet, now).is_none()
        && !host.flows().answered.may_have(flows::key(host, packet))
    {
        return Some(Origin::Stranger);
    }
    Some(if is_established(host, path, packet, now)? {
        Origin::Established
    } else if packet.protocol != TCP && is_tunnel(host, flows::key(host, packet)) {
        Origin::Tunnel
    } else {
        Origin::Stranger
    })
}

#[inline(always)]
fn is_tunnel<'a>(host: impl Host<'a>, flow: FlowKey) -> bool {
    host.cache().controls.tunnels.iter().any(|key| key.get() == flow.0)
}

#[inline(always)]
fn is_ssh_port<'a>(host: impl Host<'a>, port: u32) -> bool {
    let config = host.config();
    for index in 0..MAX_SSH_PORTS {
        if index as u32 >= config.ssh_port_count {
            break;
        }
        if u32::from(config.ssh_ports[index]) == port {
            return true;
        }
    }
    false
}

#[inline(never)]
fn ssh_admits<'a>(host: impl Host<'a>, packet: &Packet) -> bool {
    let key = packet.client.key(&host.config().client_keying);
    let Some(bucket) = host.bucket(key) else {
        host.insert_bucket(key, &Bucket::default());
        return true;
    };
    token_bucket::spend(host, &host.limits().ssh, &bucket.cells[0], host.clock(), 1)
}

#[inline(never)]
fn is_from_peer<'a>(host: impl Host<'a>, packet: &Packet) -> bool {
    host.is_peer(&Source::new(packet.family, packet.source, 128, packet.source_port))
}

#[inline(never)]
fn upkeep_admits<'a>(host: impl Host<'a>, packet: &Packet) -> bool {
    upkeep_kind(packet).is_some_and(|kind| {
        let bucket = &host.state().upkeep[kind as usize].word;
        token_bucket::spend(host, &host.limits().upkeep, bucket, host.clock(), 1)
    })
}

#[inline(always)]
fn upkeep_kind(packet: &Packet) -> Option<Upkeep> {
    // A host that has no address yet reports from `::`.
    let on_link = packet.source.high >> 54 == 0xfe80 >> 6 || packet.source.high | packet.source.low == 0;
    match (packet.family, packet.protocol, packet.icmp >> 8) {
        (Family::V4, UDP, _) if matches!((packet.source_port, packet.port), (67 | 68, 67 | 68)) => Some(Upkeep::Dhcp),
        (Family::V4, _, 3) if packet.icmp & 0xff == 4 => Some(Upkeep::PacketTooBig),
        // DHCPv6 fixes only the destination port.
        (Family::V6, UDP, _) if matches!(packet.port, 546 | 547) => Some(Upkeep::Dhcp),
        (Family::V6, _, 2) => Some(Upkeep::PacketTooBig),
        (Family::V6, _, 130..=132 | 143) if on_link => Some(Upkeep::MulticastListeners),
        (Family::V6, _, 133..=137) if packet.hop_limit == 255 => Some(Upkeep::NeighbourDiscovery),
        _ => None,
    }
}
