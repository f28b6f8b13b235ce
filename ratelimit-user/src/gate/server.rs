//! Accepts connections, and bounds their number, size and time.

use std::{
    convert::Infallible,
    io,
    net::{IpAddr, SocketAddr},
    pin::Pin,
    sync::{Arc, Mutex, MutexGuard, PoisonError, atomic::Ordering::Relaxed},
    task::{Context, Poll},
    time::Duration,
};

use hyper::{server::conn::http1, service::service_fn};
use hyper_util::rt::TokioIo;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use tokio::{
    io::{AsyncRead, AsyncWriteExt, ReadBuf},
    net::{TcpListener, TcpSocket, TcpStream, tcp::ReadHalf},
    sync::Semaphore,
    time::{sleep, timeout},
};

use super::{routes::PATIENCE, state::Gate};
use crate::units::Prefix;

/// Longer than proxies keep an idle connection, so that they close first and lose no request.
const MAX_IDLE: Duration = Duration::from_secs(180);
const TICK: Duration = Duration::from_millis(500);
/// Twice what nginx accepts from a client.
const MAX_HEAD: usize = 64 * 1024;
const MAX_CONNECTIONS: u64 = 16_384;
/// Of those, for peers that are neither trusted proxies nor trusted callers.
const MAX_STRANGERS: usize = 256;
/// Left for the rest of the daemon.
const SPARE_DESCRIPTORS: u64 = 512;
const TOO_SLOW: &[u8] = b"HTTP/1.1 408 Request Timeout\r\nconnection: close\r\ncontent-length: 0\r\n\r\n";

pub fn listen(address: SocketAddr) -> io::Result<TcpListener> {
    let socket = if address.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() }?;
    socket.set_reuseaddr(true)?;
    socket.set_nodelay(true)?;
    socket.bind(address)?;
    // A proxy that finds the backlog full waits a second to try again.
    socket.listen(4096)
}

/// Raises the limit on open files, which is often 1024, as far as is allowed and needed.
fn connection_limit() -> usize {
    let Rlimit { current, maximum } = getrlimit(Resource::Nofile);
    let wanted = (MAX_CONNECTIONS + SPARE_DESCRIPTORS).min(maximum.unwrap_or(u64::MAX));
    let _ = setrlimit(Resource::Nofile, Rlimit { current: current.map(|current| current.max(wanted)), maximum });
    wanted.saturating_sub(SPARE_DESCRIPTORS).max(wanted / 2) as usize
}

pub async fn serve(gate: Arc<Gate>, listener: TcpListener) {
    let limit = connection_limit();
    let [room, strangers_room] = [limit, MAX_STRANGERS.min(limit / 4)].map(|count| Arc::new(Semaphore::new(count)));
    loop {
        let Ok((stream, peer)) = listener.accept().await else {
            // Out of descriptors, most likely.
            sleep(Duration::from_millis(100)).await;
            continue;
        };
        let (peer, settings) = (peer.ip().to_canonical(), gate.settings());
        let is_stranger = !settings.is_proxy(peer) && !settings.trusted_callers.covers(Prefix::from(peer));
        let as_stranger = is_stranger.then(|| strangers_room.clone().try_acquire_owned()).transpose();
        let (Ok(as_stranger), Ok(permit)) = (as_stranger, room.clone().try_acquire_owned()) else {
            gate.invalid.fetch_add(1, Relaxed);
            continue;
        };
        let gate = gate.clone();
        tokio::spawn(async move {
            converse(&gate, stream, peer).await;
            drop((as_stranger, permit));
        });
    }
}

#[derive(Clone, Copy, PartialEq)]
enum Phase {
    New,
    Reading,
    Deciding,
    Idle,
}

/// A connection's phase, and how long it has lasted. hyper's own timeout cannot tell a slow request from an idle
/// connection, and costs a timer for each request.
struct Progress(Mutex<(Phase, Duration)>);

impl Progress {
    fn lock(&self) -> MutexGuard<'_, (Phase, Duration)> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn enter(&self, phase: Phase) {
        *self.lock() = (phase, Duration::ZERO);
    }

    /// Returns the phase that has lasted too long.
    async fn overdue(&self) -> Phase {
        loop {
            sleep(TICK).await;
            let (phase, length) = &mut *self.lock();
            *length += TICK;
            match *phase {
                Phase::New | Phase::Reading if *length > PATIENCE => return *phase,
                Phase::Idle if *length > MAX_IDLE => return *phase,
                _ => {}
            }
        }
    }
}

/// Notes when a request starts to arrive.
struct Watched<'a>(ReadHalf<'a>, &'a Progress);

impl AsyncRead for Watched<'_> {
    fn poll_read(mut self: Pin<&mut Self>, context: &mut Context, buffer: &mut ReadBuf) -> Poll<io::Result<()>> {
        let read = Pin::new(&mut self.0).poll_read(context, buffer);
        if read.is_ready() && matches!(self.1.lock().0, Phase::New | Phase::Idle) {
            self.1.enter(Phase::Reading);
        }
        read
    }
}

async fn converse(gate: &Gate, mut stream: TcpStream, peer: IpAddr) {
    let progress = &Progress((Phase::New, Duration::ZERO).into());
    let service = service_fn(|request| async move {
        progress.enter(Phase::Deciding);
        let reply = gate.answer(request, peer).await;
        progress.enter(Phase::Idle);
        Ok::<_, Infallible>(reply)
    });
    let ended = {
        let (reader, writer) = stream.split();
        let mut builder = http1::Builder::new();
        builder.header_read_timeout(None).max_buf_size(MAX_HEAD).half_close(true).writev(false);
        let io = TokioIo::new(tokio::io::join(Watched(reader, progress), writer));
        let connection = builder.serve_connection(io, service);
        tokio::select! {
            biased;
            result = connection => Ok(result.is_err_and(|error| error.is_parse())),
            phase = progress.overdue() => Err(phase),
        }
    };
    let is_too_slow = ended == Err(Phase::Reading);
    gate.invalid.fetch_add(u64::from(is_too_slow || ended == Ok(true)), Relaxed);
    // Closing with unread bytes would reset the connection. A proxy would lose the refusal, and take the gate for down.
    let linger = async {
        stream.write_all(if is_too_slow { TOO_SLOW } else { b"" }).await?;
        stream.shutdown().await?;
        tokio::io::copy(&mut stream, &mut tokio::io::sink()).await
    };
    let _ = timeout(TICK, linger).await;
}
