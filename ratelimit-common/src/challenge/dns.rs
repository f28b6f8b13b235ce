//! Recognises a DNS query that can be sent back as its own truncated answer.

use crate::{
    Host, opaque,
    packet::{Header, Packet, UDP},
};

const HEADER: u32 = 12;
/// No real query is longer.
pub(super) const MAX_QUERY: u32 = 512;
/// A reverse lookup in IPv6 has 34.
const MAX_LABELS: usize = 40;
/// The root's name, then the type OPT.
const OPT: [u8; 3] = [0, 0, 41];

/// A standard query with one question, and nothing else but perhaps EDNS.
#[inline(never)]
pub(super) fn is_query<'a>(host: impl Host<'a>, packet: &Packet) -> bool {
    let (start, end, length) = (u32::from(packet.payload_at), packet.end(), packet.payload_length());
    if packet.protocol != UDP || length > MAX_QUERY || packet.words[0] >> 16 != length + 8 {
        return false;
    }
    let Some(header) = host.load::<12>(start, HEADER) else { return false };
    let header = header.as_slice();
    // Not a response, opcode zero, and not truncated. Then the four counts.
    if header.u16(2) & 0xfa00 != 0 || header.u64(4) & !1 != 1 << 48 {
        return false;
    }
    let has_edns = header.u8(11) == 1;
    let Some(name_end) = skip_name(host, start + HEADER).filter(|name_end| name_end - start - HEADER <= 255) else {
        return false;
    };
    let question_end = name_end + 4;
    if !has_edns {
        return question_end == end;
    }
    host.load::<11>(question_end, 11)
        .is_some_and(|record| record[..3] == OPT && question_end + 11 + u32::from(record.as_slice().u16(9)) == end)
}

#[inline(always)]
fn skip_name<'a>(host: impl Host<'a>, mut at: u32) -> Option<u32> {
    for _ in 0..=MAX_LABELS {
        let [length] = host.load::<1>(at, 1)?;
        at = opaque(at as usize + 1 + usize::from(length)) as u32;
        match length {
            0 => return Some(at),
            1..64 => {}
            _ => return None,
        }
    }
    None
}
