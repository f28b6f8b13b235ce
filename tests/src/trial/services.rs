//! The host's services, their real clients, and a botnet's connections.

use std::{
    io::{self, Read, Write},
    net::{IpAddr, Ipv6Addr, SocketAddr, TcpStream, UdpSocket},
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicU64, Ordering::Relaxed},
    },
    thread::{self, JoinHandle},
    time::{Duration, Instant},
};

use rustix::net::{AddressFamily, SocketFlags, SocketType, sockopt};

use crate::{PATIENCE, frames::dns_query, internet::Family, tcp};

pub const WEB: u16 = 443;
pub const GAME: u16 = 7000;
pub const DNS: u16 = 53;
/// How long a server waits before it looks whether it should stop.
const POLL: Duration = Duration::from_millis(50);

/// Threads that repeat a step until this is dropped, and at most for `limit`.
pub struct Loops {
    stop: Arc<AtomicBool>,
    threads: Vec<JoinHandle<()>>,
    limit: Duration,
}

impl Default for Loops {
    fn default() -> Self {
        Self::lasting(PATIENCE)
    }
}

impl Loops {
    pub fn lasting(limit: Duration) -> Self {
        Self { stop: Arc::default(), threads: Vec::new(), limit }
    }

    /// The thread is in the caller's namespace.
    pub fn repeat(&mut self, mut step: impl FnMut() + Send + 'static) {
        let (stop, start, limit) = (self.stop.clone(), Instant::now(), self.limit);
        self.threads.push(thread::spawn(move || {
            while !stop.load(Relaxed) && start.elapsed() < limit {
                step();
            }
        }));
    }

    pub fn echo(&mut self, address: impl Into<SocketAddr>) {
        let (socket, mut buffer) = (UdpSocket::bind(address.into()).unwrap(), [0; 2000]);
        socket.set_read_timeout(Some(POLL)).unwrap();
        // What the limiter lets through must not be lost while this thread waits for a CPU.
        sockopt::set_socket_recv_buffer_size_force(&socket, 16 << 20).unwrap();
        self.repeat(move || {
            if let Ok((length, client)) = socket.recv_from(&mut buffer) {
                _ = socket.send_to(&buffer[..length], client);
            }
        });
    }

    /// Accepts connections, and closes them.
    pub fn accept(&mut self, port: u16) {
        let listener = tcp::listen(port);
        sockopt::set_socket_timeout(&listener, sockopt::Timeout::Recv, Some(POLL)).unwrap();
        self.repeat(move || drop(listener.accept()));
    }

    /// The host's side.
    pub fn serve(&mut self) {
        [GAME, DNS].into_iter().for_each(|port| self.echo((Ipv6Addr::UNSPECIFIED, port)));
        [WEB, DNS].into_iter().for_each(|port| self.accept(port));
    }

    /// Each of `bots` addresses connects in turn, with the kernel's own TCP, and hangs up a little later.
    pub fn botnet(&mut self, family: Family, bots: u64, per_second: u32, begun: Arc<AtomicU64>) {
        let (start, mut open) = (Instant::now(), std::collections::VecDeque::new());
        self.repeat(move || {
            let n = begun.load(Relaxed);
            if n as f64 >= start.elapsed().as_secs_f64() * f64::from(per_second) {
                return thread::sleep(Duration::from_millis(1));
            }
            let domain = if family == Family::V4 { AddressFamily::INET } else { AddressFamily::INET6 };
            let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
            let socket = rustix::net::socket_with(domain, SocketType::STREAM, flags, None).unwrap();
            sockopt::set_socket_linger(&socket, Some(Duration::ZERO)).unwrap();
            rustix::net::bind(&socket, &SocketAddr::new(bot(family, (n % bots) as u16), 0)).unwrap();
            _ = rustix::net::connect(&socket, &SocketAddr::new(family.server(), WEB));
            open.push_back(socket);
            open.drain(..open.len().saturating_sub(per_second as usize / 25));
            begun.store(n + 1, Relaxed);
        });
    }
}

impl Drop for Loops {
    fn drop(&mut self) {
        self.stop.store(true, Relaxed);
        self.threads.drain(..).for_each(|thread| _ = thread.join());
    }
}

/// In 100.64.0.0/16 or 2001:db8:b::/48.
fn bot(family: Family, n: u16) -> IpAddr {
    match family {
        Family::V4 => [100, 64, (n >> 8) as u8, n as u8].into(),
        Family::V6 => [0x2001, 0xdb8, 0xb, n, 0, 0, 0, 1].into(),
    }
}

/// One datagram each way, from a socket that is not connected.
fn exchange(from: IpAddr, to: (IpAddr, u16), request: &[u8], patience: Duration) -> io::Result<Vec<u8>> {
    let (socket, mut answer) = (UdpSocket::bind((from, 0))?, vec![0; 2000]);
    socket.set_read_timeout(Some(patience))?;
    socket.send_to(request, to)?;
    let length = socket.recv(&mut answer)?;
    Ok(answer[..length].to_vec())
}

#[derive(Clone, Copy, Debug)]
pub enum Request {
    Connect,
    Play,
    /// As a resolver does it: over TCP if the answer is truncated.
    Resolve,
}

impl Request {
    /// `n` varies the request.
    pub fn is_served(self, family: Family, from: IpAddr, n: usize, patience: Duration) -> bool {
        let connects = |port| tcp::connect(Some(from), (family.server(), port), patience).is_ok();
        let ask = |port, request: &[u8]| exchange(from, (family.server(), port), request, patience);
        match self {
            Self::Connect => connects(WEB),
            Self::Play => ask(GAME, &b"hello".repeat(40)[..10 + n * 37 % 180]).is_ok(),
            Self::Resolve => ask(DNS, &dns_query(n as u16, "www.example.test", false))
                .is_ok_and(|answer| answer[2] & 2 == 0 || connects(DNS)),
        }
    }
}

/// Whether the host gets an answer from the outside's DNS or NTP server, as large as a reflector's.
pub fn is_host_answered(family: Family, port: u16, patience: Duration) -> bool {
    exchange(family.server(), (family.client(250), port), &[0; 440], patience).is_ok()
}

/// Both ends of a connection.
pub struct Connection(pub TcpStream, pub TcpStream);

impl Connection {
    /// A segment that is lost comes again only later, and the kernel counts that.
    pub fn carries(&mut self, patience: Duration) -> bool {
        let before = tcp::Handshake::of(&self.0).retries;
        self.1.set_read_timeout(Some(patience)).unwrap();
        self.0.write_all(b"x").is_ok()
            && self.1.read_exact(&mut [0]).is_ok()
            && tcp::Handshake::of(&self.0).retries == before
    }
}
