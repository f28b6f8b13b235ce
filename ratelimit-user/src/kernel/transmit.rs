//! The interfaces that challenges cannot leave by.
//!
//! Every driver with native XDP can send a frame back. A veth, though, loses it unless its peer has GRO on or an XDP
//! program. Linux tells which from 6.3 on.

use std::collections::BTreeSet;

use anyhow::Result;
use ratelimit_common::layout::Controls;
use tracing::{debug, info, warn};

use super::{netlink, network::Interface};

const NETDEV_GET: u8 = 1;
const NETDEV_INDEX: u16 = 1;
const NETDEV_XDP_FEATURES: u16 = 3;
const XDP_XMIT: u64 = 1 << 2;
const ETHTOOL_GET_FEATURES: u8 = 11;
const ETHTOOL_INDEX: [u16; 2] = [1, 1];
const ETHTOOL_ACTIVE: u16 = 4;

#[derive(Default)]
pub struct Transmitters {
    veths: Vec<Interface>,
    /// Both hold indexes.
    mute: BTreeSet<u32>,
    untagging: BTreeSet<u32>,
}

impl Transmitters {
    /// `replying` are those that send challenges in native mode.
    pub fn watch(&mut self, replying: &[&Interface], present: &[Interface]) {
        self.veths = replying.iter().copied().filter(|each| each.is_veth).cloned().collect();

        let has_vlans = |each: &&&Interface| present.iter().any(|other| other.vlan_of == Some(each.index));
        let trunks = Vec::from_iter(replying.iter().filter(has_vlans));
        let untagging = if trunks.is_empty() { BTreeSet::new() } else { or_none(strip_vlan_tags()) };
        for Interface { name, index, .. } in trunks {
            if untagging.contains(index) && !self.untagging.contains(index) {
                warn!(
                    "{name} may strip VLAN tags before XDP sees them, and challenges then leave without theirs: \
                     run `ethtool -K {name} rxvlan off`"
                );
            }
        }
        self.untagging = untagging;
    }

    /// Tells the program which are mute now.
    pub fn refresh(&mut self, controls: &Controls) {
        let mut mute = if self.veths.is_empty() { BTreeSet::new() } else { or_none(cannot_transmit()) };
        mute.retain(|&index| self.veths.iter().any(|veth| veth.index == index));
        for Interface { name, index, .. } in &self.veths {
            match (self.mute.contains(index), mute.contains(index)) {
                (false, true) => warn!(
                    "{name} cannot transmit from XDP, so it drops what it would challenge: \
                     run `ethtool -K PEER gro on` for the other end of this veth, or use --mode generic"
                ),
                (true, false) => info!("{name} can transmit from XDP again"),
                _ => {}
            }
        }
        let indexes = mute.iter().copied().chain(std::iter::repeat(0));
        controls.mute.iter().zip(indexes).for_each(|(place, index)| place.set(index));
        self.mute = mute;
    }
}

/// Trying to reply does no harm, so a kernel that does not tell is taken to mean that all is well.
fn or_none(indexes: Result<Vec<u32>>) -> BTreeSet<u32> {
    indexes
        .inspect_err(|error| debug!("cannot ask what the interfaces can do: {error:#}"))
        .into_iter()
        .flatten()
        .collect()
}

fn index(attributes: &[u8], path: &[u16]) -> Option<u32> {
    Some(u32::from_ne_bytes(*netlink::find(attributes, path)?.first_chunk()?))
}

fn cannot_transmit() -> Result<Vec<u32>> {
    netlink::dump_generic("netdev", NETDEV_GET, |attributes| {
        let features = u64::from_ne_bytes(*netlink::find(attributes, &[NETDEV_XDP_FEATURES])?.first_chunk()?);
        index(attributes, &[NETDEV_INDEX]).filter(|_| features & XDP_XMIT == 0)
    })
}

fn strip_vlan_tags() -> Result<Vec<u32>> {
    const FEATURE: &[u8] = b"rx-vlan-hw-parse\0";
    netlink::dump_generic("ethtool", ETHTOOL_GET_FEATURES, |attributes| {
        // It lists the names of those that are on.
        let active = netlink::find(attributes, &[ETHTOOL_ACTIVE])?;
        index(attributes, &ETHTOOL_INDEX).filter(|_| active.windows(FEATURE.len()).any(|name| name == FEATURE))
    })
}
