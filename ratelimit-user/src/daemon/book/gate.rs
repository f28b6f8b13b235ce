//! Automatic bans that the XDP program did not start, and the gate's copy of the book.

use anyhow::{Result, ensure};
use ratelimit_common::ban::{Ban, MAX_BANS};
use tracing::{info, warn};

use super::{Automatic, Book, MAX_LOGGED_EACH_SECOND, NO_SLOT, fleet};
use crate::{
    gate::AddressBans,
    units::{Period, Prefix},
};

impl Book {
    /// Adds an automatic ban, unless one that ends later is there. It is stored within a second, except in a dry run.
    pub fn impose(&mut self, source: Prefix, ban: Ban, reason: String) -> Result<()> {
        let (key, ban) = ((source, self.dry_run), Ban { slot: NO_SLOT, ..ban });
        match self.automatic.get(&key) {
            Some(known) if known.ban.until >= ban.until => return Ok(()),
            Some(_) => {}
            None => ensure!(self.automatic.len() < MAX_BANS, "there are already {MAX_BANS} automatic bans"),
        }
        if let Some((_, bans)) = &self.kernel {
            bans.put(source, self.dry_run, ban)?;
        }
        self.automatic.insert(key, Automatic { ban, reason });
        self.unsaved |= !self.dry_run;
        self.revision += 1;
        Ok(())
    }

    pub fn impose_for_gate(&mut self, source: Prefix, ban: Ban, rule: &str) {
        // The gate's copy has the ban already, and must lose it if the book has no room.
        self.revision += 1;
        self.announced += 1;
        let reason = format!("gate rule {rule}");
        if let Some(news) = &mut self.news {
            news.push(fleet::automatic(source, ban, &reason));
        }
        match self.impose(source, ban, reason) {
            _ if self.announced > MAX_LOGGED_EACH_SECOND => {}
            Ok(()) => info!("banned {source} for {}: gate rule {rule}", Period::rounded(ban.length_ns)),
            Err(error) => warn!("cannot ban {source} for gate rule {rule}: {error:#}"),
        }
    }

    pub fn copy_to(&self, standing: &mut AddressBans) {
        let manual = &self.manual;
        manual.allowed.iter().for_each(|(&source, &until)| standing.allow(source, until));
        manual.bans.iter().chain(&manual.trial_bans).for_each(|(&source, &until)| standing.ban(source, until));
        for (&(source, _), each) in self.automatic.iter().filter(|((_, trial), _)| self.dry_run || !trial) {
            standing.ban_automatically(source, each.ban);
        }
    }
}
