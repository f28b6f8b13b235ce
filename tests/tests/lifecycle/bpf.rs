//! Looks at BPF objects, and makes some, without the code under test.

use std::{
    collections::{BTreeMap, BTreeSet},
    ffi::CString,
    os::fd::{AsFd, AsRawFd, BorrowedFd, FromRawFd, OwnedFd},
};

use ratelimit_tests::sh;

use crate::{PINS, names_in};

const MAP_LOOKUP: u32 = 1;
const MAP_UPDATE: u32 = 2;
const PROG_LOAD: u32 = 5;
const OBJ_PIN: u32 = 6;
const OBJ_GET: u32 = 7;
const PROG_BY_ID: u32 = 13;
const MAP_BY_ID: u32 = 14;
const LINK_BY_ID: u32 = 30;
const LINK_DETACH: u32 = 34;

/// `words` are the start of `union bpf_attr`. Returns the descriptor, for a command that makes one.
#[expect(unsafe_code, reason = "the bpf system call")]
fn bpf(command: u32, words: &[u64]) -> std::io::Result<Option<OwnedFd>> {
    // SAFETY: every caller in this file passes pointers to live buffers of the size that its command uses.
    match unsafe { libc::syscall(libc::SYS_bpf, command, words.as_ptr(), size_of_val(words)) } {
        ..0 => Err(std::io::Error::last_os_error()),
        0 => Ok(None),
        // SAFETY: it is new, and nothing else owns it.
        fd => Ok(Some(unsafe { OwnedFd::from_raw_fd(fd as i32) })),
    }
}

fn open_pin(name: &str) -> OwnedFd {
    let path = CString::new(format!("{PINS}/{name}")).unwrap();
    bpf(OBJ_GET, &[path.as_ptr() as u64]).unwrap().unwrap()
}

/// What the kernel says of a descriptor.
pub type Info = BTreeMap<String, String>;

fn parse_info(text: &str) -> Info {
    text.lines().filter_map(|line| line.split_once(':')).map(|(key, value)| (key.into(), value.trim().into())).collect()
}

pub fn info(fd: BorrowedFd) -> Info {
    parse_info(&std::fs::read_to_string(format!("/proc/self/fdinfo/{}", fd.as_raw_fd())).unwrap())
}

pub fn pinned() -> BTreeMap<String, Info> {
    names_in(PINS).into_iter().map(|name| (name.clone(), info(open_pin(&name).as_fd()))).collect()
}

/// Of every descriptor that a process has.
pub fn held_by(process: u32) -> Vec<Info> {
    let folder = format!("/proc/{process}/fdinfo");
    let read = |fd: String| std::fs::read_to_string(format!("{folder}/{fd}")).ok();
    names_in(&folder).into_iter().filter_map(read).map(|text| parse_info(&text)).collect()
}

/// A map, program or link.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Object {
    opener: u32,
    id: u64,
}

impl Object {
    pub fn all_in(infos: impl IntoIterator<Item = Info>) -> BTreeSet<Self> {
        let kinds = [("map_id", MAP_BY_ID), ("prog_id", PROG_BY_ID), ("link_id", LINK_BY_ID)];
        let objects = |info: Info| kinds.map(|(key, opener)| Some(Self { opener, id: info.get(key)?.parse().ok()? }));
        infos.into_iter().flat_map(objects).flatten().collect()
    }

    pub fn exists(&self) -> bool {
        bpf(self.opener, &[self.id]).is_ok()
    }
}

/// The pins with the objects behind them, to show that nothing has changed.
pub fn pinned_objects() -> Vec<(String, BTreeSet<Object>)> {
    pinned().into_iter().map(|(name, info)| (name, Object::all_in([info]))).collect()
}

/// Returns the manifest as it is after `change`, which cannot alter its length.
pub fn edit_manifest(change: impl FnOnce(&mut [u8])) -> Vec<u8> {
    let map = open_pin("manifest");
    let (key, mut value) = (0_u32, vec![0_u8; info(map.as_fd())["value_size"].parse().unwrap()]);
    let element = |value: &mut [u8]| [map.as_raw_fd() as u64, &raw const key as u64, value.as_mut_ptr() as u64];
    bpf(MAP_LOOKUP, &element(&mut value)).unwrap();
    change(&mut value);
    bpf(MAP_UPDATE, &element(&mut value)).unwrap();
    value
}

/// As `bpftool link detach` does, to the only link.
pub fn detach_link() {
    detach_pinned(&names_in(PINS).into_iter().find(|name| name.starts_with("link-")).unwrap());
}

pub fn detach_pinned(name: &str) {
    let link = open_pin(name);
    bpf(LINK_DETACH, &[link.as_raw_fd() as u64]).unwrap();
}

/// Attaches a program named `stranger` that passes everything, as `ip` does.
pub fn attach_stranger(interface: &str) {
    const XDP: u64 = 6;
    let return_pass: [u64; 2] = [0xb7 | 2 << 32, 0x95];
    let name = u64::from_le_bytes(*b"stranger");
    let program = bpf(PROG_LOAD, &[XDP | 2 << 32, return_pass.as_ptr() as u64, c"MIT".as_ptr() as u64, 0, 0, 0, name]);
    let program = program.unwrap().unwrap();
    bpf(OBJ_PIN, &[c"/sys/fs/bpf/stranger".as_ptr() as u64, program.as_raw_fd() as u64]).unwrap();
    sh(&format!("ip link set dev {interface} xdpgeneric pinned /sys/fs/bpf/stranger && rm /sys/fs/bpf/stranger"));
}
