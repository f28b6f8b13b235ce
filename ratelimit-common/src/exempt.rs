//! Traffic that keeps the host reachable, and passes before any list or rule is asked.

use crate::{
    Host, Path, Reason, Socket,
    address::{Family, Source},
    layout::{Features, MAX_SSH_PORTS},
    limit::{Bucket, token_bucket},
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
pub fn is_candidate<'a>(host: impl Host<'a>, packet: &Packet) -> bool {
    if packet.protocol == TCP {
        !packet.is_connection_attempt() && (host.features().has(Features::PEERS) || is_ssh_port(host, packet.port))
    } else {
        // One comparison, which takes in the DHCP ports and a few beside them.
        packet.icmp != 0
            || (host.features().has(Features::PEERS) && packet.source_port == DNS_PORT)
            || (packet.port as u16).to_be() & (!7_u16).to_be() == packet.family.pick(&[64_u16, 544]).to_be()
    }
}

/// For a candidate.
#[inline(always)]
pub fn reason<'a>(host: impl Host<'a>, packet: &Packet) -> Option<Reason> {
    if packet.protocol != TCP {
        if upkeep_admits(host, packet) {
            return Some(Reason::Upkeep);
        }
    } else if is_ssh_port(host, packet.port) && ssh_admits(host, packet) {
        return Some(Reason::Ssh);
    }
    (host.features().has(Features::PEERS) && is_from_peer(host, packet)).then_some(Reason::Upkeep)
}

/// Whether the packet belongs to a connection of this host, or answers its attempt at one.
#[inline(always)]
pub fn is_established<'a>(host: impl Host<'a>, path: Path, packet: &Packet) -> Option<bool> {
    if packet.is_connection_attempt() {
        return Some(false);
    }
    path.full()?;
    Some(has_socket(host, packet))
}

#[inline(never)]
fn has_socket<'a>(host: impl Host<'a>, packet: &Packet) -> bool {
    if !matches!(packet.protocol, TCP | UDP) || packet.fragment == Fragment::Later {
        return false;
    }
    match host.socket(packet) {
        Socket::Connected => true,
        // A refusal has no SYN, but is an answer too.
        Socket::Connecting => packet.tcp_flags & (SYN | ACK) != 0,
        Socket::Unconnected => false,
    }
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
    if !has_socket(host, packet) {
        return false;
    }
    let key = packet.client.key(&host.config().ssh_keying);
    let Some(bucket) = host.bucket(key) else {
        host.insert_bucket(key, &Bucket::default());
        return true;
    };
    token_bucket::spend(host, &host.limits().ssh, &bucket.cells[0], host.clock(), 1)
}

#[inline(never)]
fn is_from_peer<'a>(host: impl Host<'a>, packet: &Packet) -> bool {
    host.is_peer(&Source::new(packet.family, packet.source, 128, packet.source_port)) && has_socket(host, packet)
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
