//! The flow that an ICMP packet is about.

use super::Flow;
use crate::{
    Host,
    address::{Address, Family},
    packet::{Header, ICMP, ICMPV6, Packet, SCTP, TCP, UDP},
};

const ICMP_HEADER: u32 = 8;
pub(super) const ECHO_REQUEST: [u32; 2] = [8, 128];

/// An echo reply's own flow, or that of the packet which an error quotes.
#[inline(always)]
pub(super) fn flow<'a>(host: impl Host<'a>, packet: &Packet) -> Option<Flow> {
    match (packet.family, packet.icmp >> 8) {
        (Family::V4, 0) | (Family::V6, 129) => {
            Some(Flow { local_port: packet.words[0] >> 16, ..Flow::arriving(packet) })
        }
        (Family::V4, 3 | 11 | 12) | (Family::V6, 1..=4) => quoted(host, packet),
        _ => None,
    }
}

#[inline(always)]
fn quoted<'a>(host: impl Host<'a>, packet: &Packet) -> Option<Flow> {
    let (family, mut at) = (packet.family, u32::from(packet.transport_at) + ICMP_HEADER);
    let word = |at| host.load::<8>(at, 8).map(u64::from_be_bytes);
    let (protocol, remote) = match family {
        Family::V4 => {
            let (first, second, remote) = (word(at)?, word(at + 8)?, word(at + 12)? << 32);
            at += (first >> 56 & 0xf) as u32 * 4;
            ((second >> 48) as u8, Address { high: remote, low: 0 })
        }
        Family::V6 => {
            let found = ((word(at)? >> 8) as u8, Address { high: word(at + 24)?, low: word(at + 32)? });
            at += 40;
            found
        }
    };
    // An error goes to the quoted packet's source, so that need not be read.
    let flow =
        Flow { family, protocol: protocol.into(), remote, local: packet.destination, remote_port: 0, local_port: 0 };
    let header = host.load::<8>(at, 8)?;
    let number = |at| u32::from(header.as_slice().u16(at));
    Some(match flow.protocol {
        TCP | UDP | SCTP => Flow { local_port: number(0), remote_port: number(2), ..flow },
        ICMP | ICMPV6 => Flow { local_port: number(4), ..flow },
        _ => flow,
    })
}
