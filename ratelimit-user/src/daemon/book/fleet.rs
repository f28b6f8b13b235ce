//! The book's bans on their way to the fleet, and the fleet's on their way in.

use std::{collections::HashSet, time::Duration};

use anyhow::{Result, anyhow};
use ratelimit_common::ban::Ban;
use tracing::{debug, info};

use super::{Book, FOREVER, MAX_ENTRIES, NO_SLOT};
use crate::{
    cluster::{BanTerms, Change, Subject},
    kernel,
    units::{Period, Prefix},
};

fn left(until: u64) -> Duration {
    Duration::from_nanos(until.saturating_sub(kernel::now()))
}

pub fn manual(source: Prefix, until: u64) -> Change {
    let left = (until != FOREVER).then(|| left(until));
    Change::new(Subject::Manual(source), Some(BanTerms { left, ..BanTerms::default() }))
}

pub fn automatic(source: Prefix, ban: Ban, reason: &str) -> Change {
    let sentence = BanTerms {
        left: Some(left(ban.until)),
        length: Duration::from_nanos(ban.length_ns),
        forgiven_in: left(ban.forgiven_at),
        reason: reason.into(),
        address: None,
    };
    let age = kernel::now().saturating_sub(ban.until.saturating_sub(ban.length_ns));
    Change { age: Some(Duration::from_nanos(age)), ..Change::new(Subject::Automatic(source), Some(sentence)) }
}

impl Book {
    /// From now on `take_news` has every change to the bans, starting with those that are here already.
    pub fn keep_news(&mut self) {
        let manual = self.manual.bans.iter().map(|(&source, &until)| Change { age: None, ..manual(source, until) });
        let automatic = self.automatic.iter().filter(|((_, trial), _)| !trial).map(|(&(source, _), each)| {
            let change = automatic(source, each.ban, &each.reason);
            // Only the kernel's own have been timed by one clock all along.
            Change { age: change.age.filter(|_| each.ban.slot != NO_SLOT), ..change }
        });
        self.news = Some(manual.chain(automatic).collect());
    }

    pub fn take_news(&mut self) -> Vec<Change> {
        self.news.as_mut().map(std::mem::take).unwrap_or_default()
    }

    /// Makes other nodes' changes, as far as there is room. They are stored within a second.
    pub fn follow_fleet(&mut self, changes: Vec<Change>) -> Result<()> {
        let now = kernel::now();
        let after = |time: Duration| now + time.as_nanos() as u64;
        let (mut touched, mut lifted, mut result) = (Vec::new(), HashSet::new(), Ok(()));
        for Change { subject, ban, .. } in changes {
            match (subject, ban) {
                (Subject::Manual(source), ban) => {
                    let until = ban.map(|ban| ban.left.map_or(FOREVER, after)).filter(|&until| now < until);
                    match self.set_manual(source, until) {
                        Ok(changed) => touched.extend(changed.then_some((source, until))),
                        Err(error) => result = Err(error),
                    }
                }
                (Subject::Automatic(source), Some(BanTerms { left, length, forgiven_in, reason, .. })) => {
                    debug!("the fleet banned {source}: {reason}");
                    lifted.remove(&source);
                    let (until, forgiven_at) = (after(left.unwrap_or_default()), after(forgiven_in));
                    let ban = Ban { until, length_ns: length.as_nanos() as u64, forgiven_at, slot: NO_SLOT };
                    result = result.and(self.impose(source, ban, reason));
                }
                (Subject::Automatic(source), None) => _ = lifted.insert(source),
                (Subject::Key { .. }, _) => {}
            }
        }
        match touched[..] {
            [] => {}
            [(source, None)] => info!("the fleet lifted the ban of {source}"),
            [(source, Some(FOREVER))] => info!("the fleet banned {source} until that is lifted"),
            [(source, Some(until))] => info!("the fleet banned {source} for {}", Period::rounded(until - now)),
            _ => info!("the fleet made or lifted {} manual bans", touched.len()),
        }
        if !lifted.is_empty() {
            self.unsaved |= !self.dry_run;
            result = result.and(self.remove_automatic(|source, _| lifted.contains(&source)));
        }
        result.and(self.write_through(&Vec::from_iter(touched.into_iter().map(|(source, _)| source))))
    }

    /// Says whether that changed anything.
    fn set_manual(&mut self, source: Prefix, until: Option<u64>) -> Result<bool> {
        let entries = if self.dry_run { &mut self.manual.trial_bans } else { &mut self.manual.bans };
        let old = match until {
            Some(_) if entries.len() >= MAX_ENTRIES && !entries.contains_key(&source) => {
                return Err(anyhow!("there are already {MAX_ENTRIES} manual bans"));
            }
            Some(until) => entries.insert(source, until),
            None => entries.remove(&source),
        };
        self.unsaved |= old != until && !self.dry_run;
        Ok(old != until)
    }
}
