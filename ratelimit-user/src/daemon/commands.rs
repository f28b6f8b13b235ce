//! What the daemon does for each request on its socket.

use std::sync::PoisonError;

use anyhow::{Context, Result};
use serde_json::{Value, to_value};
use tracing::{error, info, warn};

use super::{Core, Daemon, Settings, book::Kind, lockout};
use crate::{
    config::Invalid,
    control::{Report, Request},
    units::{Amount, Period, Prefix},
};

impl Daemon {
    pub(super) fn handle(&self, request: Request) -> Result<Value> {
        let report = match request {
            Request::Status => return Ok(to_value(self.snapshot()?)?),
            Request::Top => return Ok(to_value(self.top()?)?),
            Request::Bans => return Ok(to_value(self.core().refreshed()?.all_bans())?),
            Request::Explain { address } => {
                return Ok(to_value(self.core().refreshed()?.explain(address.to_canonical())?)?);
            }
            Request::Reload => return Ok(to_value(self.reload()?)?),
            Request::Set { rule, rate, burst } => self.core().set(rule.as_deref(), rate.as_deref(), burst)?,
            Request::Ban { source, length } => self.core().add(Kind::Ban, source, length)?,
            Request::Allow { source, length } => self.core().add(Kind::Allow, source, length)?,
            Request::Unban { source } => self.core().refreshed()?.lift(Kind::Ban, source)?,
            Request::Unallow { source } => self.core().lift(Kind::Allow, source)?,
            Request::Detach => {
                let unstored = self.core().store_bans().err().map(|error| format!("{error:#}"));
                self.stop.notify_one();
                Report { lines: vec!["stopping, as `detach` asks".into()], warnings: Vec::from_iter(unstored) }
            }
        };
        log(&report);
        Ok(to_value(report)?)
    }

    pub(super) fn reload(&self) -> Result<Report> {
        let _only_one = self.reloading.lock().unwrap_or_else(PoisonError::into_inner);
        let result = self.try_reload().context("the reload changed nothing");
        crate::kernel::release_free_memory();
        let reloads = &mut self.core().reloads;
        reloads.last_error = result.as_ref().err().map(|error| format!("{error:#}"));
        match &result {
            Ok(report) => {
                reloads.succeeded += 1;
                log(report);
            }
            Err(error) => {
                reloads.failed += 1;
                error!("{error:#}");
            }
        }
        result
    }

    fn try_reload(&self) -> Result<Report> {
        let mut settings = Settings::load(&self.origin)?;
        settings.check_purpose()?;
        let mut core = self.core();
        settings.follow(&core.settings)?;
        core.enforce(settings, true)?;
        let mut report = core.describe();
        report.lines.insert(0, "reloaded".into());
        Ok(report)
    }
}

fn log(report: &Report) {
    report.lines.iter().for_each(|line| info!("{line}"));
    report.warnings.iter().for_each(|line| warn!("{line}"));
}

impl Core {
    /// With the automatic bans as the kernel has them now.
    pub(super) fn refreshed(&mut self) -> Result<&mut Self> {
        if let Some(limiter) = &self.limiter {
            self.book.refresh(limiter)?;
        }
        self.sync_gate();
        self.tell_fleet();
        Ok(self)
    }

    fn set(&mut self, rule: Option<&str>, rate: Option<&str>, burst: Option<Amount>) -> Result<Report> {
        let rate = rate.map(str::parse).transpose().map_err(Invalid)?;
        let (settings, line) = self.settings.retuned(rule, rate, burst, self.largest_packet())?;
        self.enforce(settings, false)?;
        Ok(line.into())
    }

    fn add(&mut self, kind: Kind, source: Prefix, length: Option<Period>) -> Result<Report> {
        self.book.add(kind, source, length)?;
        self.sync_gate();
        let length = length.map_or("until that is lifted".into(), |length| format!("for {length}"));
        if kind == Kind::Allow {
            return Ok(format!("allowed {source} {length}").into());
        }
        let mut report =
            Report { lines: vec![format!("banned {source} {length}")], warnings: self.tell_fleet_durably() };
        let config = &self.settings.policy.config;
        let is_allowed = |source: Prefix| config.allow.covers(source) || self.book.is_allowed(source);
        if is_allowed(source) {
            report.warnings.push(format!("{source} is allowed, and that beats the ban"));
        }
        if config.process.dry_run {
            report.warnings.push("this is a dry run, so the ban drops nothing and is not stored".into());
        }
        let covered = lockout::vital_addresses(&self.ssh_ports)
            .into_iter()
            .filter(|&(ip, _)| source.covers(ip) && !is_allowed(ip.into()));
        report.warnings.extend(covered.map(|(ip, role)| format!("the ban covers {ip}, {role}")));
        Ok(report)
    }

    fn lift(&mut self, kind: Kind, source: Prefix) -> Result<Report> {
        let config = &self.settings.policy.config;
        let (noun, list, in_list) = match kind {
            Kind::Ban => ("ban", "deny", config.deny.overlaps(source)),
            Kind::Allow => ("allow entry", "allow", config.allow.overlaps(source)),
        };
        let mut lifted = self.book.lift(kind, source)?;
        self.sync_gate();
        if kind == Kind::Ban {
            lifted.extend(self.lift_in_gate(source));
        }
        let mut warnings = if kind == Kind::Ban && !lifted.is_empty() { self.tell_fleet_durably() } else { Vec::new() };
        if let Some(wider) = self.book.covering(kind, source) {
            warnings.push(format!("{source} is still covered by the {noun} of {}", wider.source));
        }
        if in_list {
            warnings.push(format!("{source} is still in the {list} list, which only its flag, key or file changes"));
        }
        match &lifted[..] {
            [] => anyhow::bail!([vec![format!("there is no {noun} of {source}")], warnings].concat().join("; ")),
            [only] => Ok(Report { lines: vec![format!("lifted the {noun} of {only}")], warnings }),
            many => Ok(Report { lines: vec![format!("lifted {} entries within {source}", many.len())], warnings }),
        }
    }
}
