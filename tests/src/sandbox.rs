//! Namespaces with no link to the outside.

use std::{
    fs::File,
    net::IpAddr,
    os::{
        fd::{AsFd, AsRawFd},
        unix::fs::OpenOptionsExt,
    },
    path::{Path, PathBuf},
};

use rustix::{
    mount::{MountFlags, MountPropagationFlags, mount, mount_bind, mount_change},
    thread::{LinkNameSpaceType, UnshareFlags, move_into_link_name_space},
};
use tempfile::TempDir;

use crate::sh;

pub struct Sandbox {
    folder: TempDir,
}

#[expect(unsafe_code, reason = "unshare")]
fn unshare(flags: UnshareFlags) {
    // SAFETY: only unsharing the descriptor table is unsound, and no caller does.
    unsafe { rustix::thread::unshare_unsafe(flags) }.expect("making namespaces needs root: use `cargo xtask test`");
}

/// Moves this thread into an empty network namespace, which lasts as long as the file.
pub(crate) fn new_network() -> File {
    unshare(UnshareFlags::NEWNET);
    File::open("/proc/thread-self/ns/net").unwrap()
}

#[expect(unsafe_code, reason = "an ioctl")]
pub(crate) fn open_tun(name: &str) -> File {
    let is_tun = name.starts_with("tun");
    // The driver runs XDP before it allocates a buffer only for a file that does not block.
    let file = File::options().read(true).write(true).custom_flags(libc::O_NONBLOCK).open("/dev/net/tun").unwrap();
    // A `struct ifreq`: a name, then flags.
    let mut request = [0_u8; size_of::<libc::ifreq>()];
    let flags = libc::IFF_NO_PI | if is_tun { libc::IFF_TUN } else { libc::IFF_TAP };
    request[..name.len()].copy_from_slice(name.as_bytes());
    request[libc::IFNAMSIZ..][..2].copy_from_slice(&(flags as u16).to_ne_bytes());
    // SAFETY: the buffer has the size that this request reads and writes.
    assert_eq!(unsafe { libc::ioctl(file.as_raw_fd(), libc::TUNSETIFF, request.as_mut_ptr()) }, 0);
    file
}

pub(crate) fn inside<T: Send>(namespace: &File, work: impl FnOnce() -> T + Send) -> T {
    let enter_and_work = || {
        move_into_link_name_space(namespace.as_fd(), Some(LinkNameSpaceType::Network)).unwrap();
        work()
    };
    std::thread::scope(|scope| scope.spawn(enter_and_work).join())
        .unwrap_or_else(|panic| std::panic::resume_unwind(panic))
}

/// The limiter warns of a ban that covers a resolver, and which those are must not depend on the machine.
fn forget_resolvers() {
    let file = Path::new("/etc/resolv.conf");
    // A link into /run has just lost its target.
    let target = std::fs::read_link(file)
        .ok()
        .and_then(|target| Some(Path::new("/run").join(target.to_str()?.split_once("/run/")?.1)));
    let empty = target.unwrap_or("/run/resolv.conf".into());
    std::fs::create_dir_all(empty.parent().unwrap()).unwrap();
    std::fs::write(&empty, "").unwrap();
    if file.exists() {
        mount_bind(empty, file).unwrap();
    }
}

impl Sandbox {
    /// Moves this thread into new namespaces, which have only a loopback interface.
    pub fn enter() -> Self {
        unshare(UnshareFlags::FS | UnshareFlags::NEWNS | UnshareFlags::NEWNET);
        mount_change("/", MountPropagationFlags::PRIVATE | MountPropagationFlags::REC).unwrap();
        for (kind, path) in [("tmpfs", "/run"), ("tmpfs", "/var/lib"), ("bpf", "/sys/fs/bpf")] {
            mount(kind, path, kind, MountFlags::empty(), c"mode=0755")
                .unwrap_or_else(|error| panic!("cannot mount {path}: {error}"));
        }
        forget_resolvers();
        sh("ip link set lo up");
        let folder = tempfile::Builder::new()
            .permissions(std::os::unix::fs::PermissionsExt::from_mode(0o755))
            .tempdir_in("/run");
        Self { folder: folder.unwrap() }
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.folder.path().join(name)
    }

    /// Returns the file's path.
    pub fn write(&self, name: &str, contents: impl AsRef<[u8]>) -> String {
        let path = self.path(name);
        std::fs::write(&path, contents).unwrap();
        path.display().to_string()
    }

    /// Another host, on a veth that is `d{n}` here and `eth0` there.
    ///
    /// This host is 198.18.n.1 and 2001:db8:n::1. The other is 198.18.n.2 and 2001:db8:n::2.
    pub fn peer(&self, n: u8) -> Peer {
        let peer = Peer::unconnected(n);
        peer.connect();
        peer
    }

    /// A device that receives what is written to the file: IP packets if its name starts with `tun`, and else frames.
    ///
    /// This host is 192.0.2.2 and 2001:db8:ffff::2 there, where [`crate::frames`] go.
    pub fn tun(&self, name: &str) -> File {
        let is_tun = name.starts_with("tun");
        let file = open_tun(name);
        let link_address = if is_tun { "" } else { "address 02:00:00:00:00:02" };
        sh(&format!(
            "ip link set {name} {link_address} up && ip address add 192.0.2.2/24 dev {name} \
             && ip address add 2001:db8:ffff::2/64 dev {name} nodad && ip route add default dev {name}"
        ));
        file
    }

    /// An interface with no traffic of its own, for tests that count frames which they hand to the program.
    pub fn idle_interface(&self, name: &str) {
        sh(&format!("ip link add {name} type veth peer name {name}p"));
    }
}

pub struct Peer {
    n: u8,
    namespace: File,
}

impl Peer {
    pub(crate) fn unconnected(n: u8) -> Self {
        Self { n, namespace: std::thread::spawn(new_network).join().unwrap() }
    }

    /// Makes the veth, again if it has been deleted.
    pub fn connect(&self) {
        let n = self.n;
        let namespace = format!("/proc/{}/fd/{}", std::process::id(), self.namespace.as_raw_fd());
        let configure = |device: &str, host: u8| {
            sh(&format!(
                "ip address add 198.18.{n}.{host}/24 dev {device} && ip address add 2001:db8:{n}::{host}/64 dev {device} nodad \
                 && ip link set {device} up && ip link set lo up"
            ))
        };
        sh(&format!("ip link add d{n} type veth peer name eth0 netns {namespace}"));
        configure(&format!("d{n}"), 1);
        self.run(|| configure("eth0", 2));
    }

    /// Runs `work` on that host. Sockets and processes that it makes stay there.
    pub fn run<T: Send>(&self, work: impl FnOnce() -> T + Send) -> T {
        inside(&self.namespace, work)
    }

    /// The address by which the peer reaches this host.
    pub fn server(&self) -> IpAddr {
        [198, 18, self.n, 1].into()
    }

    pub fn server_v6(&self) -> IpAddr {
        format!("2001:db8:{}::1", self.n).parse().unwrap()
    }

    pub fn address(&self) -> IpAddr {
        [198, 18, self.n, 2].into()
    }
}
