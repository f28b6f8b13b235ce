//! The kernel's own TCP, as a client and as a server.

use std::{
    io,
    net::{IpAddr, Ipv6Addr, SocketAddr, TcpListener, TcpStream},
    os::fd::AsRawFd,
    time::Duration,
};

use rustix::net::{
    AddressFamily, SocketFlags, SocketType,
    sockopt::{Timeout, set_socket_timeout},
};

/// Listens in both families. It takes up to 4,096 connections without anybody accepting them.
pub fn listen(port: u16) -> TcpListener {
    let listener = TcpListener::bind((Ipv6Addr::UNSPECIFIED, port)).unwrap();
    rustix::net::listen(&listener, 4096).unwrap();
    listener
}

/// With no `source`, the kernel chooses one.
pub fn connect(source: Option<IpAddr>, server: impl Into<SocketAddr>, patience: Duration) -> io::Result<TcpStream> {
    let server = server.into();
    let family = if server.is_ipv4() { AddressFamily::INET } else { AddressFamily::INET6 };
    let socket = rustix::net::socket_with(family, SocketType::STREAM, SocketFlags::CLOEXEC, None)?;
    source.iter().try_for_each(|&source| rustix::net::bind(&socket, &SocketAddr::new(source, 0)))?;
    set_socket_timeout(&socket, Timeout::Send, Some(patience))?;
    rustix::net::connect(&socket, &server)?;
    Ok(socket.into())
}

/// How a new connection's handshake went.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Handshake {
    /// Of the SYN. After a challenge the first comes within milliseconds. Any other takes a second or more.
    pub retries: u32,
    pub mss: u32,
    pub scales_windows: bool,
    pub has_sack: bool,
}

impl Handshake {
    #[expect(unsafe_code, reason = "getsockopt")]
    pub fn of(stream: &TcpStream) -> Self {
        const SACK: u8 = 2;
        const WINDOW_SCALE: u8 = 4;
        let mut length = size_of::<libc::tcp_info>() as libc::socklen_t;
        // SAFETY: the struct holds only integers, and the kernel is told its size.
        let info = unsafe {
            let mut info: libc::tcp_info = std::mem::zeroed();
            let to = (&raw mut info).cast();
            assert_eq!(libc::getsockopt(stream.as_raw_fd(), libc::SOL_TCP, libc::TCP_INFO, to, &raw mut length), 0);
            info
        };
        Self {
            retries: info.tcpi_total_retrans,
            mss: info.tcpi_snd_mss,
            scales_windows: info.tcpi_options & WINDOW_SCALE != 0,
            has_sack: info.tcpi_options & SACK != 0,
        }
    }
}
