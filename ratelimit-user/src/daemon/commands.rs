//! Takes each request on the socket to the task that it is for.

use std::sync::PoisonError;

use anyhow::Result;
use tracing::{error, info, warn};

use super::{handles::Daemon, lists::Lists, settings::Settings};
use crate::{
    bans::Kind,
    control::{Answer, Report, Request, answer},
    kernel,
};

impl Daemon {
    pub fn handle(&self, request: Request) -> Result<Answer> {
        let report = match request {
            Request::Status => return answer(&self.snapshot()?),
            Request::Top => return answer(&self.top()?),
            Request::Bans => return answer(&self.all_bans()?),
            Request::Explain { address } => return answer(&self.explain(address.to_canonical())?),
            Request::Reload => return answer(&self.reload()?),
            Request::Set { rule, rate, burst } => {
                self.enforcer.call(move |enforcer| enforcer.set(rule.as_deref(), rate.as_deref(), burst))??
            }
            Request::Ban(addition) => self.add(Kind::Ban, addition)?,
            Request::Allow(addition) => self.add(Kind::Allow, addition)?,
            Request::Unban(removal) => self.lift(Kind::Ban, removal)?,
            Request::Unallow(removal) => self.lift(Kind::Allow, removal)?,
            Request::Detach => {
                let unstored = self.storage.flush().err();
                self.stop.notify_one();
                Report { lines: vec!["stopping, as `detach` asks".into()], warnings: Vec::from_iter(unstored) }
            }
        };
        log(&report);
        answer(&report)
    }

    /// The files are read here, so that one that hangs holds up only other reloads.
    pub fn reload(&self) -> Result<Report> {
        let _only_one = self.reloading.lock().unwrap_or_else(PoisonError::into_inner);
        let read = Settings::load(&self.origin).and_then(|settings| settings.check_purpose().map(|()| settings));
        let reloaded = self.enforcer.call(|enforcer| enforcer.reload(read.map_err(Into::into)))?;
        kernel::release_free_memory();
        reloaded.inspect_err(|error| error!("{error:#}"))?;
        self.lists.call(Lists::follow_reloads)?;
        let mut report = self.enforcer.view().describe();
        report.lines.insert(0, "reloaded".into());
        log(&report);
        Ok(report)
    }
}

pub fn log(report: &Report) {
    report.lines.iter().for_each(|line| info!("{line}"));
    report.warnings.iter().for_each(|line| warn!("{line}"));
}
