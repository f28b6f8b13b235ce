//! The egress program as a tc filter, for kernels before Linux 6.6. Unlike a link, it stays until it is removed.

use std::os::fd::{AsRawFd, BorrowedFd};

use anyhow::{Result, ensure};
use netlink_packet_core::{NLM_F_CREATE, NLM_F_EXCL, NLM_F_REPLACE};
use netlink_sys::protocols::NETLINK_ROUTE;

use super::netlink::{self, attribute};

const QDISC: u32 = 0xffff_0000;
const QDISC_PARENT: u32 = 0xffff_fff1;
const INGRESS: u32 = 0xffff_fff2;
const EGRESS: u32 = 0xffff_fff3;
/// "rl", by which a later daemon knows the filter.
const HANDLE: u32 = 0x726c;
/// A filter of another kind may have the first.
const PRIORITIES: std::ops::Range<u32> = 1..9;
const HEADER: usize = 20;

/// A `struct tcmsg`.
fn header(ifindex: u32, handle: u32, parent: u32, info: u32) -> Vec<u8> {
    [0, ifindex, handle, parent, info].map(u32::to_ne_bytes).concat()
}

/// The handle, parent, priority and protocol, and kind of each qdisc or filter.
fn list(request: u16, ifindex: u32, parent: u32) -> Result<Vec<([u32; 3], Vec<u8>)>> {
    netlink::dump(NETLINK_ROUTE, request, &header(ifindex, 0, parent, 0), |payload| {
        let (header, attributes) = payload.split_at_checked(HEADER)?;
        let [_, index, rest @ ..]: [u32; 5] = bytemuck::pod_read_unaligned(header);
        (index == ifindex).then_some((rest, netlink::find(attributes, &[libc::TCA_KIND])?.to_vec()))
    })
}

/// The priority and protocol of our filter.
fn find(ifindex: u32) -> Result<Option<u32>> {
    let filters = list(libc::RTM_GETTFILTER, ifindex, EGRESS)?;
    Ok(filters
        .into_iter()
        .find(|([handle, ..], kind)| *handle == HANDLE && kind == b"bpf\0")
        .map(|([.., info], _)| info))
}

pub fn is_attached(ifindex: u32) -> bool {
    find(ifindex).is_ok_and(|found| found.is_some())
}

/// Replaces our filter, if there is one, with no gap. Returns whether it had to make the qdisc.
pub fn attach(program: BorrowedFd, ifindex: u32) -> Result<bool> {
    let present = list(libc::RTM_GETQDISC, ifindex, 0)?.into_iter().find(|([_, parent, _], _)| *parent == QDISC_PARENT);
    // It would take the filter, and run it on what arrives.
    ensure!(
        present.as_ref().is_none_or(|(_, kind)| kind == b"clsact\0"),
        "it has an `ingress` qdisc: replace that with `clsact`"
    );
    if present.is_none() {
        let qdisc = [header(ifindex, QDISC, QDISC_PARENT, 0), attribute(libc::TCA_KIND, b"clsact\0")].concat();
        netlink::request(NETLINK_ROUTE, libc::RTM_NEWQDISC, NLM_F_CREATE | NLM_F_EXCL, &qdisc)?;
    }
    // TCA_BPF_FD, TCA_BPF_NAME, and TCA_BPF_FLAGS with "direct action".
    let options = [
        attribute(6, &program.as_raw_fd().to_ne_bytes()),
        attribute(7, b"ratelimit\0"),
        attribute(8, &1_u32.to_ne_bytes()),
    ];
    let add = |info| {
        let filter = [
            header(ifindex, HANDLE, EGRESS, info),
            attribute(libc::TCA_KIND, b"bpf\0"),
            attribute(libc::TCA_OPTIONS, &options.concat()),
        ];
        netlink::request(NETLINK_ROUTE, libc::RTM_NEWTFILTER, NLM_F_CREATE | NLM_F_REPLACE, &filter.concat())
    };
    let at = |priority: u32| priority << 16 | u32::from((libc::ETH_P_ALL as u16).to_be());
    let first = find(ifindex).and_then(|found| add(found.unwrap_or(at(PRIORITIES.start))));
    let added = PRIORITIES.skip(1).fold(first, |added, priority| added.or_else(|_| add(at(priority))));
    if added.is_err() {
        detach(ifindex, present.is_none());
    }
    added.map(|()| present.is_none())
}

/// With `owns_qdisc` that goes too, unless others have come to use it. It fails only if the interface is gone.
pub fn detach(ifindex: u32, owns_qdisc: bool) {
    if let Ok(Some(info)) = find(ifindex) {
        let filter = [header(ifindex, HANDLE, EGRESS, info), attribute(libc::TCA_KIND, b"bpf\0")].concat();
        let _ = netlink::request(NETLINK_ROUTE, libc::RTM_DELTFILTER, 0, &filter);
    }
    let is_unused = |parent| list(libc::RTM_GETTFILTER, ifindex, parent).is_ok_and(|filters| filters.is_empty());
    if owns_qdisc && is_unused(INGRESS) && is_unused(EGRESS) {
        let _ = netlink::request(NETLINK_ROUTE, libc::RTM_DELQDISC, 0, &header(ifindex, QDISC, QDISC_PARENT, 0));
    }
}
