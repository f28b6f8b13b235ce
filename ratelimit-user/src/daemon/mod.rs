//! The running daemon. It wires the other modules together, and is the only writer of the maps.

mod book;
mod commands;
mod explain;
mod fleet;
mod gate;
mod lockout;
mod offenders;
mod settings;
mod snapshot;
mod status;
mod store;
mod upkeep;

use std::{
    io::Write,
    sync::{Arc, Mutex, MutexGuard, PoisonError},
    time::Duration,
};

use anyhow::{Context, Result};
use sd_notify::NotifyState;
use tokio::{
    net::TcpListener,
    signal::unix::{SignalKind, signal},
    sync::Notify,
};
use tracing::{info, warn};

use self::{book::Book, fleet::Fleet, offenders::Offenders, store::Store};
pub use self::{
    settings::Settings,
    snapshot::{Rule, Snapshot, Top},
};
use crate::{
    config::{Instance, LogLevel, Metrics, Origin},
    control::{Listener, Paths},
    gate::Gate,
    kernel::{self, Limiter, Setup},
    observe::{self, Reloads},
    policy::describe,
};

/// Commands and the gate need few, whatever the host has.
const MAX_THREADS: usize = 4;

struct Daemon {
    origin: Origin,
    /// On the monotonic clock.
    started: u64,
    deadline: Option<u64>,
    core: Mutex<Core>,
    /// Held while a reload reads its files, which must not hold up `status`.
    reloading: Mutex<()>,
    stop: Notify,
}

/// Everything that changes.
struct Core {
    settings: Settings,
    /// None with no interfaces, and once the daemon has let go of them.
    limiter: Option<Limiter>,
    gate: Option<Arc<Gate>>,
    fleet: Option<Fleet>,
    ssh_ports: Vec<u16>,
    book: Book,
    offenders: Offenders,
    reloads: Reloads,
}

impl Daemon {
    fn core(&self) -> MutexGuard<'_, Core> {
        // A bug in one command must not take the others with it.
        self.core.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn start(origin: Origin, settings: Settings, paths: &Paths, gate: Option<Arc<Gate>>) -> Result<Self> {
        let process = &settings.config().process;
        let started = kernel::now();
        let deadline = process.run_for.map(|length| started + length.nanos());
        let setup = Setup {
            instance: process.instance.clone(),
            mode: process.mode,
            debug: process.log_level >= LogLevel::Debug,
            deadline,
        };
        // Its bans would part from this daemon's, and detaching it unasked could be the start of an outage.
        let is_left = || kernel::attached_links(&process.instance).is_ok_and(|links| !links.is_empty());
        anyhow::ensure!(
            !settings.config().interfaces.is_empty() || !is_left(),
            "this instance's limiter is still attached, and no interface is named: name them, or run {} first",
            process.instance.command("detach")
        );
        let limiter = (!settings.config().interfaces.is_empty()).then(|| Limiter::open(setup)).transpose()?;
        // Before the program is attached, so that no banned packet gets in first.
        let book = Book::open(Store::new(paths.store()), limiter.as_ref(), process.dry_run)?;

        let fleet = Fleet::open(&settings, paths);
        let (offenders, reloads) = Default::default();
        let mut core =
            Core { settings: settings.clone(), limiter, gate, fleet, ssh_ports: Vec::new(), book, offenders, reloads };
        core.enforce(settings, true)?;
        core.sync_gate();
        let report = core.describe();
        report.lines.iter().for_each(|line| info!("{line}"));
        report.warnings.iter().for_each(|line| warn!("{line}"));
        describe::slow_download_hint(&core.settings.policy).inspect(|hint| info!("{hint}"));
        Ok(Self { origin, started, deadline, core: core.into(), reloading: Mutex::default(), stop: Notify::new() })
    }

    /// With `persist` the limiter stays in the kernel, if it is pinned.
    fn finish(&self, persist: bool) -> Result<()> {
        let mut totals = Vec::new();
        let result = {
            let mut core = self.core();
            core.finish_gate(&mut totals).and(core.finish_limiter(persist, &mut totals))
        };
        // The terminal may be long gone, or may have stopped reading.
        let (printed, wait) = std::sync::mpsc::channel();
        std::thread::spawn(move || {
            printed.send(totals.iter().try_for_each(|line| writeln!(std::io::stdout(), "{line}")))
        });
        let _ = wait.recv_timeout(Duration::from_secs(1));
        result
    }
}

impl Core {
    fn finish_limiter(&mut self, persist: bool, totals: &mut Vec<String>) -> Result<()> {
        let Some(mut limiter) = self.limiter.take() else { return Ok(()) };
        let stays = persist && limiter.is_pinned();
        let detached = if stays { Ok(()) } else { limiter.detach() };
        if let Err(error) = self.book.save_automatic(&limiter) {
            warn!("{error:#}");
        }
        let (packets, bytes) = status::totals(&status::counters(&limiter, &self.settings.policy)?);
        let dry_run =
            if packets.would_drop == 0 { String::new() } else { format!(", would drop {}", packets.would_drop) };
        let state = if stays {
            format!("still enforcing, until {}", self.settings.policy.config.process.instance.command("detach"))
        } else {
            "detached".into()
        };
        totals.push(format!(
            "{state}; totals: passed {} packets ({} bytes), dropped {} packets ({} bytes){dry_run}",
            packets.passed, bytes.passed, packets.dropped, bytes.dropped
        ));
        detached
    }

    /// Replaces the policy, or fails and changes nothing. `look_around` searches for the SSH ports anew.
    fn enforce(&mut self, settings: Settings, look_around: bool) -> Result<()> {
        if let Some(limiter) = &mut self.limiter {
            let search = || if look_around { kernel::ssh::ports() } else { self.ssh_ports.clone() };
            let ssh_ports = settings.config().ssh_ports.clone().unwrap_or_else(search);
            let enforced = limiter.enforce(&settings.policy, &ssh_ports);
            kernel::release_free_memory();
            enforced?;
            self.ssh_ports = ssh_ports;
        }
        self.gate.iter().zip(&settings.gate).for_each(|(gate, section)| gate.configure(section, settings.config()));
        self.settings = settings;
        Ok(())
    }

    fn largest_packet(&self) -> u32 {
        self.limiter.as_ref().map_or(1500, Limiter::largest_packet)
    }

    fn describe(&self) -> crate::control::Report {
        self.settings.report(&self.ssh_ports, self.largest_packet())
    }
}

/// Stores the automatic bans that the kernel has made with no daemon running. The caller holds the instance's lock.
pub fn store_orphaned_bans(instance: &Instance) -> Result<()> {
    let Some(limiter) = Limiter::orphan(instance)? else { return Ok(()) };
    Book::open(Store::new(Paths::system(instance).store()), Some(&limiter), false)?.save_automatic(&limiter)
}

pub fn run(origin: Origin, settings: Settings) -> Result<()> {
    settings.check_purpose()?;
    if !settings.is_gate_alone() {
        kernel::check_host()?;
    }
    let threads = std::thread::available_parallelism().map_or(1, usize::from).min(MAX_THREADS);
    let runtime = tokio::runtime::Builder::new_multi_thread().worker_threads(threads).enable_all().build()?;
    let result = runtime.block_on(serve(origin, settings));
    // Long enough to answer the `detach` that stopped us, without waiting for a reload that hangs on a file.
    runtime.shutdown_timeout(Duration::from_millis(200));
    result
}

async fn serve(origin: Origin, settings: Settings) -> Result<()> {
    // First, so that a signal during start-up is handled once there is something to clean up.
    let mut interrupt = signal(SignalKind::interrupt())?;
    let mut terminate = signal(SignalKind::terminate())?;
    let mut hangup = signal(SignalKind::hangup())?;

    let process = settings.config().process.clone();
    let paths = settings.paths();
    let lock = paths.lock()?;
    let scrapes = listen_for_scrapes(process.metrics).await?;
    let gate = gate::open(&settings)?;
    // Commands wait in the socket's queue until the limiter is enforcing.
    let commands = Listener::bind(&paths, &lock)?;
    let daemon = Arc::new(Daemon::start(origin, settings, &paths, gate.as_ref().map(|(gate, _)| gate.clone()))?);
    // Before anything says that the daemon is up, so that the log sums up every drop from then on.
    upkeep::spawn(daemon.clone());
    let cluster = daemon.join_fleet();
    gate.into_iter().for_each(gate::serve);
    if let Some(cluster) = cluster {
        // So that a node which says that it is up is sharing, if Redis is up too.
        cluster.started().await;
    }

    if let Some(listener) = scrapes {
        info!("metrics are at http://{}/metrics", listener.local_addr()?);
        let daemon = daemon.clone();
        tokio::spawn(observe::serve(listener, move || daemon.snapshot()));
    }
    tokio::spawn(commands.serve({
        let daemon = daemon.clone();
        move |request| daemon.handle(request)
    }));
    let _ = sd_notify::notify(&[NotifyState::Ready]);

    let left = daemon.deadline.map(|deadline| Duration::from_nanos(deadline.saturating_sub(kernel::now())));
    let mut expiry = std::pin::pin!(tokio::time::sleep(left.unwrap_or(Duration::MAX)));
    let persist = loop {
        tokio::select! {
            _ = interrupt.recv() => break false,
            _ = terminate.recv() => break process.persist,
            () = daemon.stop.notified() => break false,
            () = &mut expiry => break false,
            _ = hangup.recv() => {
                let daemon = daemon.clone();
                // It logs its own result.
                tokio::task::spawn_blocking(move || drop(daemon.reload()));
            }
        }
    };
    let _ = sd_notify::notify(&[NotifyState::Stopping]);
    daemon.leave_fleet().await;
    daemon.finish(persist)
}

async fn listen_for_scrapes(metrics: Metrics) -> Result<Option<TcpListener>> {
    let advice = "choose another with --metrics ADDR, or --metrics off";
    match metrics {
        Metrics::Off => Ok(None),
        Metrics::At(address) => TcpListener::bind(address)
            .await
            .map(Some)
            .with_context(|| format!("cannot serve metrics on {address} ({advice})")),
        Metrics::Default => Ok(TcpListener::bind(observe::DEFAULT_ADDRESS)
            .await
            .inspect_err(|error| warn!("no metrics: cannot listen on {}: {error}; {advice}", observe::DEFAULT_ADDRESS))
            .ok()),
    }
}
