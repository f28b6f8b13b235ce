//! The interfaces that challenges cannot leave by.
//!
//! Every driver with native XDP can send a frame back. A veth, though, loses it unless its peer has GRO on or an XDP
//! program. Linux tells which from 6.3 on.

use std::collections::BTreeSet;

use anyhow::Result;
use ratelimit_common::layout::Controls;
use tracing::{debug, info, warn};

use super::{ethtool, netlink, network::Interface};

const NETDEV_GET: u8 = 1;
const NETDEV_INDEX: u16 = 1;
const NETDEV_XDP_FEATURES: u16 = 3;
const XDP_XMIT: u64 = 1 << 2;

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
        let untagging =
            Vec::from_iter(replying.iter().filter(has_vlans).filter(|each| ethtool::strips_vlan_tags(&each.name)));
        for Interface { name, index, .. } in &untagging {
            if !self.untagging.contains(index) {
                warn!(
                    "{name} may strip VLAN tags before XDP sees them, and challenges then leave without theirs: \
                     run `ethtool -K {name} rxvlan off`"
                );
            }
        }
        self.untagging = untagging.iter().map(|each| each.index).collect();
    }

    /// Tells the program which are mute now.
    pub fn refresh(&mut self, controls: &Controls) {
        let mut mute = if self.veths.is_empty() { BTreeSet::new() } else { or_none(cannot_transmit()) };
        mute.retain(|&index| self.veths.iter().any(|veth| veth.index == index));
        for Interface { name, index, .. } in &self.veths {
            match (self.mute.contains(index), mute.contains(index)) {
                (false, true) => warn!(
                    "{name} cannot transmit from XDP, so it sends no challenge: \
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

fn cannot_transmit() -> Result<Vec<u32>> {
    netlink::dump_generic("netdev", NETDEV_GET, |attributes| {
        let features = u64::from_ne_bytes(*netlink::find(attributes, &[NETDEV_XDP_FEATURES])?.first_chunk()?);
        let index = u32::from_ne_bytes(*netlink::find(attributes, &[NETDEV_INDEX])?.first_chunk()?);
        (features & XDP_XMIT == 0).then_some(index)
    })
}
