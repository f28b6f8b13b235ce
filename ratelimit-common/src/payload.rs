//! The `payload` and `not_payload` keys.

use bytemuck::{Pod, Zeroable};

use crate::{Host, packet::Packet, tables::Row};

/// For each of a rule's two keys.
pub const MAX_PAYLOADS: u32 = 8;
pub const MAX_BYTES: usize = 16;

/// Where in the rows a rule's payloads are: those of which one must match, and then those of which none may.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Pod, Zeroable)]
#[repr(C)]
pub struct Payloads {
    pub row: u32,
    pub wanted: u16,
    pub unwanted: u16,
}

/// Three rows.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Pod, Zeroable)]
#[repr(C)]
pub struct Payload {
    /// From the packet's end if it is negative.
    pub offset: i64,
    pub length: u64,
    pub value: [u8; MAX_BYTES],
    pub mask: [u8; MAX_BYTES],
}

/// The offsets of a packet's payload in its frame. It is empty where there is none.
#[derive(Clone, Copy)]
#[repr(transparent)]
pub struct Extent(pub u64);

impl Extent {
    #[inline(always)]
    pub fn of(packet: &Packet) -> Self {
        Self(u64::from(packet.payload_length()) << 32 | u64::from(packet.payload_at))
    }
}

#[inline(always)]
pub(crate) fn accepts<'a>(host: impl Host<'a>, payloads: Payloads, extent: Extent) -> bool {
    let Payloads { row, wanted, unwanted } = payloads;
    (wanted == 0 || host.has_any_payload(row, wanted.into(), extent))
        && (unwanted == 0 || !host.has_any_payload(row + 3 * u32::from(wanted), unwanted.into(), extent))
}

/// The body of [`Host::has_any_payload`].
#[inline(always)]
pub fn has_any<'a>(host: impl Host<'a>, row: u32, count: u32, extent: Extent) -> bool {
    (0..MAX_PAYLOADS).take_while(|&index| index < count).any(|index| has(host, row + 3 * index, extent) == Some(true))
}

/// None if it lies beyond the packet.
#[inline(always)]
fn has<'a>(host: impl Host<'a>, row: u32, extent: Extent) -> Option<bool> {
    let (start, present) = (extent.0 as u32, (extent.0 >> 32) as i64);
    let [offset, length] = host.row(row)?.map(|word| word as i64);
    let offset = if offset < 0 { present + offset } else { offset };
    (0 <= offset && offset + length <= present).then_some(())?;
    let found: Row = bytemuck::cast(host.load::<MAX_BYTES>(start + offset as u32, length as u32)?);
    let mask = *host.row(row + 2)?;
    Some([found[0] & mask[0], found[1] & mask[1]] == *host.row(row + 1)?)
}

/// The first eight bytes, filled up with zeros.
#[inline(always)]
pub fn first_bytes<'a>(host: impl Host<'a>, packet: &Packet) -> u64 {
    host.load::<8>(packet.payload_at.into(), packet.payload_length()).map_or(0, u64::from_be_bytes)
}
