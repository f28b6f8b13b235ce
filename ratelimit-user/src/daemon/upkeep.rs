//! What the daemon does unasked: follows interfaces, keeps the books, and sums up in the log.

use std::{
    collections::BTreeMap,
    sync::{Arc, mpsc},
    time::{Duration, Instant},
};

use anyhow::Result;
use tracing::{info, warn};

use super::{Core, Daemon, Fleet, Snapshot};
use crate::{kernel, observe::Reason, units::join};

const TICK: Duration = Duration::from_millis(200);
const SECOND: Duration = Duration::from_secs(1);
const SUMMARY_EVERY: Duration = Duration::from_secs(5);

pub fn spawn(daemon: Arc<Daemon>) {
    let (wake, woken) = mpsc::sync_channel(1);
    let wake_up = wake.clone();
    if let Err(error) = kernel::network::watch(move || _ = wake_up.try_send(())) {
        warn!("interfaces will be checked only once a second: {error:#}");
    }
    let mut summary = Summary::new(daemon.snapshot().unwrap_or_default());
    std::thread::spawn(move || {
        // Held so that the channel stays open without the watcher.
        let _wake = wake;
        let mut second = Instant::now().checked_sub(SECOND).unwrap_or_else(Instant::now);
        let mut complaints = <[Complaint; 5]>::default();
        let mut links_changed = false;
        loop {
            let is_due = second.elapsed() >= SECOND;
            complaints[0].note(daemon.core().each_tick());
            if links_changed || is_due {
                complaints[1].note(daemon.core().follow_interfaces());
            }
            if is_due {
                second = Instant::now();
                complaints[2].note(daemon.core().each_second());
                complaints[3].note(daemon.core().fleet.as_mut().map_or(Ok(()), Fleet::save));
                complaints[4].note(daemon.snapshot().map(|snapshot| summary.update(&daemon, snapshot)));
            }
            links_changed = woken.recv_timeout(TICK).is_ok();
        }
    });
}

/// Logs a failure that repeats only once.
#[derive(Default)]
pub struct Complaint(Option<String>);

impl Complaint {
    pub fn note(&mut self, result: Result<()>) {
        let text = result.err().map(|error| format!("{error:#}"));
        if let Some(text) = text.as_ref().filter(|&text| self.0.as_ref() != Some(text)) {
            warn!("{text}");
        }
        self.0 = text;
    }
}

impl Core {
    fn each_tick(&mut self) -> Result<()> {
        if let Some(limiter) = &mut self.limiter {
            limiter.log_diagnostics();
        }
        self.refreshed().map(drop)
    }

    fn follow_interfaces(&mut self) -> Result<()> {
        if self.limiter.as_ref().map(kernel::Limiter::is_outdated).transpose()? == Some(true) {
            self.enforce(self.settings.clone(), false)?;
        }
        Ok(())
    }

    fn each_second(&mut self) -> Result<()> {
        self.book.tidy(&self.settings.policy)?;
        if let Some(limiter) = &mut self.limiter {
            limiter.restore_pins(self.settings.policy.config.process.dry_run);
            self.offenders.take_reading(limiter)?;
        }
        self.store_bans()
    }

    pub(super) fn store_bans(&mut self) -> Result<()> {
        match &self.limiter {
            Some(limiter) => self.book.save_automatic(limiter),
            None => self.book.save_unsaved(),
        }
    }
}

/// One line every few seconds while anything is refused, and one when the flood defence starts or stops.
struct Summary {
    /// The last line's counters, or the last second's while nothing is refused.
    base: Snapshot,
    since: Instant,
    logged: Option<Instant>,
    defending: bool,
}

impl Summary {
    fn new(base: Snapshot) -> Self {
        Self { base, since: Instant::now(), logged: None, defending: false }
    }

    fn update(&mut self, daemon: &Daemon, now: Snapshot) {
        let table = format!("the table holds {} of {} sources", now.sources.tracked, now.sources.capacity);
        match (std::mem::replace(&mut self.defending, now.defence.active), now.defence.active, now.defence.new_sources)
        {
            (false, true, Some(rate)) => {
                warn!(
                    "the flood defence is active: new sources are over their budget of {rate}, or too many for the table; {table}"
                )
            }
            (true, false, _) => info!("the flood defence has stood down; {table}"),
            _ => {}
        }

        if now.packets.refused() > self.base.packets.refused() {
            if self.logged.is_some_and(|logged| logged.elapsed() < SUMMARY_EVERY) {
                return;
            }
            let core = daemon.core();
            let worst =
                core.limiter.as_ref().and_then(|limiter| core.offenders.worst(limiter).ok()?.into_iter().next());
            // One packet of a forged flood stands for thousands in the sample, and is nobody worth naming.
            let worst = worst
                .filter(|worst| worst.reason != Reason::NewSource)
                .map(|worst| format!("; worst source {}", worst.source));
            info!("{}{}", self.line(&now), worst.unwrap_or_default());
            self.logged = Some(Instant::now());
        }
        (self.base, self.since) = (now, Instant::now());
    }

    fn line(&self, now: &Snapshot) -> String {
        let (before, after) = (self.base.packets, now.packets);
        let mut reasons = BTreeMap::<String, i128>::new();
        for (snapshot, sign) in [(now, 1), (&self.base, -1)] {
            for counter in snapshot.counters.iter().filter(|counter| counter.verdict.refuses()) {
                *reasons.entry(counter.reason.to_string()).or_default() += sign * i128::from(counter.packets);
            }
        }
        let refusals =
            [("dropped", after.dropped, before.dropped), ("would drop", after.would_drop, before.would_drop)];
        format!(
            "{} packets in {:.0}s ({}), passed {}",
            join(
                refusals
                    .iter()
                    .filter(|(_, after, before)| after > before)
                    .map(|(verb, after, before)| format!("{verb} {}", after - before))
            ),
            self.since.elapsed().as_secs_f64().max(1.0),
            join(reasons.iter().filter(|(_, count)| **count > 0).map(|(reason, count)| format!("{reason} {count}"))),
            after.passed.saturating_sub(before.passed),
        )
    }
}
