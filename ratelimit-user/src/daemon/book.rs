//! Every ban and run-time allow entry, kept the same on disk and in the kernel.
//!
//! A change goes to disk first. So a full disk changes nothing, and after a crash the two can simply be merged.

mod fleet;
mod gate;

use std::collections::BTreeMap;

use anyhow::{Context, Result, ensure};
use ratelimit_common::ban::{Ban, Override};
use tracing::{info, warn};

use super::store::{Clocks, Record, Store};
use crate::{
    cluster::{Change, Subject},
    kernel::{self, Bans, Limiter, Overrides},
    observe::{self, Listing},
    policy::Policy,
    units::{Period, Prefix},
};

/// Of each kind.
const MAX_ENTRIES: usize = 100_000;
const FOREVER: u64 = u64::MAX;
/// In a ban that the daemon wrote, not a rule.
const NO_SLOT: u64 = u64::MAX;
const MAX_LOGGED_EACH_SECOND: u64 = 10;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    Ban,
    Allow,
}

/// When each ends, on the monotonic clock.
type Entries = BTreeMap<Prefix, u64>;

/// The operator's entries.
#[derive(Clone, Default)]
struct Manual {
    bans: Entries,
    allowed: Entries,
    /// Bans made during a dry run, which are never stored.
    trial_bans: Entries,
}

struct Automatic {
    ban: Ban,
    reason: String,
}

pub struct Book {
    store: Store,
    kernel: Option<(Overrides, Bans)>,
    dry_run: bool,
    manual: Manual,
    /// A copy of the kernel's table, by source and whether a dry run made the ban.
    automatic: BTreeMap<(Prefix, bool), Automatic>,
    /// The kernel's count of started bans when the copy was made.
    copied_at: Option<u64>,
    unsaved: bool,
    /// Bans started since the last `tidy`.
    announced: u64,
    /// Grows with every change, so that the gate's copy is made only when needed.
    pub revision: u64,
    /// Changes made here that the fleet has yet to be told of. None if there is no fleet.
    news: Option<Vec<Change>>,
}

fn listing(source: Prefix, until: u64, now: u64, reason: &str) -> Option<Listing> {
    let expires_in_seconds = (until != FOREVER).then(|| until.saturating_sub(now).div_ceil(1_000_000_000));
    (now < until).then(|| Listing { source, expires_in_seconds, reason: reason.into() })
}

impl Book {
    /// Merges the stored entries with those that the kernel still has.
    pub fn open(mut store: Store, limiter: Option<&Limiter>, dry_run: bool) -> Result<Self> {
        let records = store.load();
        let kernel = limiter.map(|limiter| anyhow::Ok((limiter.overrides()?, limiter.bans()))).transpose()?;
        let (manual, automatic) = Default::default();
        let mut book = Self {
            store,
            kernel,
            dry_run,
            manual,
            automatic,
            copied_at: None,
            unsaved: false,
            announced: 0,
            revision: 0,
            news: None,
        };
        let clocks = Clocks::read();
        let mut touched = Vec::new();

        for record in records {
            let (entries, source, until) = match record {
                Record::Ban { source, until } => (&mut book.manual.bans, source, until),
                Record::Allow { source, until } => (&mut book.manual.allowed, source, until),
                Record::Automatic { source, until, length_ms, forgiven_at, reason } => {
                    let (until, forgiven_at) = (clocks.to_monotonic(until), clocks.to_monotonic(forgiven_at));
                    let ban = Ban { until, length_ns: length_ms.saturating_mul(1_000_000), forgiven_at, slot: NO_SLOT };
                    book.automatic.insert((source, false), Automatic { ban, reason });
                    continue;
                }
            };
            entries.insert(source, until.map_or(FOREVER, |until| clocks.to_monotonic(until)));
            touched.push(source);
        }

        if let Some(((overrides, bans), limiter)) = book.kernel.as_ref().zip(limiter) {
            for (source, pinned) in overrides.all() {
                let banned_until = if limiter.inherited_dry_run == Some(true) { 0 } else { pinned.banned_until };
                for (entries, until) in
                    [(&mut book.manual.bans, banned_until), (&mut book.manual.allowed, pinned.allowed_until)]
                {
                    if clocks.monotonic < until && !entries.contains_key(&source) {
                        entries.insert(source, until);
                        book.unsaved = true;
                    }
                }
                touched.push(source);
            }
            for (source, ..) in bans.all()?.into_iter().filter(|&(_, trial, _)| trial && !dry_run) {
                bans.remove(source, true)?;
            }
            for (&(source, _), stored) in &book.automatic {
                if bans.get(source, false)?.is_none() {
                    bans.put(source, false, stored.ban)
                        .unwrap_or_else(|error| warn!("the ban of {source} is lost: {error:#}"));
                }
            }
            book.refresh(limiter)?;
        }
        // Narrow prefixes first, so that each is written once more at most for every wider one.
        touched.sort_unstable_by_key(|source| std::cmp::Reverse(*source));
        touched.dedup();
        book.write_through(&touched)?;
        Ok(book)
    }

    pub fn add(&mut self, kind: Kind, source: Prefix, length: Option<Period>) -> Result<()> {
        let mut manual = self.manual.clone();
        let entries = match kind {
            Kind::Ban if self.dry_run => &mut manual.trial_bans,
            Kind::Ban => &mut manual.bans,
            Kind::Allow => &mut manual.allowed,
        };
        let until = length.map_or(FOREVER, |length| kernel::now() + length.nanos());
        entries.insert(source, until);
        ensure!(entries.len() <= MAX_ENTRIES, "there are already {MAX_ENTRIES} such entries: put long lists in a file");
        if !(self.dry_run && kind == Kind::Ban) {
            self.save(&manual, |_| true).context("nothing was changed")?;
        }
        self.manual = manual;
        if let (Some(news), Kind::Ban) = (&mut self.news, kind) {
            news.push(fleet::manual(source, until));
        }
        self.write_through(&[source])
    }

    /// Lifts the entries within `source`, and the automatic bans around it, which are all of one sender. Returns them.
    pub fn lift(&mut self, kind: Kind, source: Prefix) -> Result<Vec<Prefix>> {
        let now = kernel::now();
        let mut manual = self.manual.clone();
        let sets = match kind {
            Kind::Ban => vec![&mut manual.bans, &mut manual.trial_bans],
            Kind::Allow => vec![&mut manual.allowed],
        };
        let within: Vec<_> = sets
            .into_iter()
            .flat_map(|entries| entries.extract_if(.., move |&entry, _| source.covers(entry)))
            .collect();
        let goes = |entry: Prefix| kind == Kind::Ban && source.overlaps(entry);
        let running = self
            .automatic
            .iter()
            .filter(|((entry, _), _)| goes(*entry))
            .map(|((entry, _), each)| (*entry, each.ban.until));
        let mut lifted: Vec<_> =
            within.iter().copied().chain(running).filter(|&(_, until)| now < until).map(|(entry, _)| entry).collect();
        lifted.dedup();
        if lifted.is_empty() {
            return Ok(lifted);
        }

        self.save(&manual, |entry| !goes(entry)).context("nothing was changed")?;
        self.manual = manual;
        if let (Some(news), Kind::Ban) = (&mut self.news, kind) {
            let automatic = self.automatic.keys().filter(|&&(entry, trial)| !trial && goes(entry));
            let subjects = within.iter().map(|&(entry, _)| Subject::Manual(entry));
            let subjects = subjects.chain(automatic.map(|&(entry, _)| Subject::Automatic(entry)));
            news.extend(subjects.map(|subject| Change::new(subject, None)));
        }
        self.remove_automatic(|entry, _| goes(entry))?;
        self.write_through(&within.into_iter().map(|(entry, _)| entry).collect::<Vec<_>>())?;
        Ok(lifted)
    }

    /// Brings the kernel's entries for these prefixes in line with ours.
    fn write_through(&mut self, sources: &[Prefix]) -> Result<()> {
        self.revision += sources.len() as u64;
        let Some((overrides, _)) = &mut self.kernel else { return Ok(()) };
        let mut removed = false;
        for &source in sources {
            let until = |entries: &Entries| entries.get(&source).copied().unwrap_or(0);
            let banned_until = until(&self.manual.bans).max(until(&self.manual.trial_bans));
            let times = Override { allowed_until: until(&self.manual.allowed), banned_until };
            removed |= times == Override::default();
            overrides.set(source, times)?;
        }
        if removed {
            overrides.tidy();
        }
        Ok(())
    }

    fn remove_automatic(&mut self, goes: impl Fn(Prefix, &Ban) -> bool) -> Result<()> {
        for ((source, trial), _) in self.automatic.extract_if(.., |&(source, _), each| goes(source, &each.ban)) {
            self.revision += 1;
            // The program may have banned it again since the copy was made.
            if let Some((_, bans)) = &self.kernel
                && bans.get(source, trial)?.is_some_and(|ban| goes(source, &ban))
            {
                bans.remove(source, trial)?;
            }
        }
        Ok(())
    }

    fn save(&mut self, manual: &Manual, keeps_automatic: impl Fn(Prefix) -> bool) -> Result<()> {
        let clocks = Clocks::read();
        let running = |entries: &Entries| {
            let running = entries.iter().filter(|&(_, &until)| clocks.monotonic < until);
            running
                .map(|(&source, &until)| (source, (until != FOREVER).then(|| clocks.to_wall(until))))
                .collect::<Vec<_>>()
        };
        let bans = running(&manual.bans).into_iter().map(|(source, until)| Record::Ban { source, until });
        let allowed = running(&manual.allowed).into_iter().map(|(source, until)| Record::Allow { source, until });
        let automatic = self.automatic.iter().filter(|&(&(source, trial), _)| !trial && keeps_automatic(source));
        let automatic = automatic.map(|(&(source, _), Automatic { ban, reason })| Record::Automatic {
            source,
            until: clocks.to_wall(ban.until),
            length_ms: ban.length_ns / 1_000_000,
            forgiven_at: clocks.to_wall(ban.forgiven_at),
            reason: reason.clone(),
        });
        self.store.save(bans.chain(allowed).chain(automatic).collect())?;
        self.unsaved = false;
        Ok(())
    }

    /// Copies the kernel's automatic bans if it has started any, and logs those.
    pub fn refresh(&mut self, limiter: &Limiter) -> Result<()> {
        let started = Some(limiter.state().bans_started.word.get());
        if self.copied_at == started {
            return Ok(());
        }
        for (source, trial, ban) in limiter.bans().all()? {
            let known = self.automatic.get(&(source, trial));
            if known.is_some_and(|known| known.ban == ban) {
                continue;
            }
            let rule = limiter.slots().names.get(ban.slot as usize).map(|name| format!("rule {name}"));
            let mut reason = rule.or(known.map(|known| known.reason.clone())).unwrap_or("automatic".into());
            reason += if trial { " (dry run)" } else { "" };
            // Those found at start-up are not news.
            self.announced += u64::from(self.copied_at.is_some());
            if self.copied_at.is_some() && self.announced <= MAX_LOGGED_EACH_SECOND {
                info!("banned {source} for {}: {reason}", Period::rounded(ban.length_ns));
            }
            if let (Some(news), false) = (&mut self.news, trial) {
                news.push(fleet::automatic(source, ban, &reason));
            }
            self.automatic.insert((source, trial), Automatic { ban, reason });
            self.unsaved |= !trial;
            self.revision += 1;
        }
        self.copied_at = started;
        Ok(())
    }

    pub fn save_automatic(&mut self, limiter: &Limiter) -> Result<()> {
        self.refresh(limiter)?;
        self.save_unsaved()
    }

    pub fn save_unsaved(&mut self) -> Result<()> {
        if self.unsaved { self.save(&self.manual.clone(), |_| true) } else { Ok(()) }
    }

    /// Once a second: forgets what has ended, which the kernel has stopped enforcing by itself.
    pub fn tidy(&mut self, policy: &Policy) -> Result<()> {
        if let Some(more) =
            std::mem::take(&mut self.announced).checked_sub(MAX_LOGGED_EACH_SECOND).filter(|&more| more > 0)
        {
            info!("banned {more} more sources in the last second; `ratelimit-user bans` lists them");
        }
        let now = kernel::now();
        let Manual { bans, allowed, trial_bans } = &mut self.manual;
        let ended = [bans, allowed, trial_bans]
            .into_iter()
            .flat_map(|entries| entries.extract_if(.., move |_, until| *until <= now));
        let ended: Vec<_> = ended.map(|(source, _)| source).collect();
        self.write_through(&ended)?;
        self.remove_automatic(|_, ban| ban.forgiven_at <= now)?;
        if let Some((_, bans)) = &self.kernel {
            bans.trim_lengths(
                policy,
                self.automatic.iter().filter(|(_, each)| now < each.ban.until).map(|((source, _), _)| *source),
            );
        }
        Ok(())
    }

    /// The operator's, then the automatic ones.
    pub fn bans(&self) -> impl Iterator<Item = Listing> {
        let now = kernel::now();
        let manual = [(&self.manual.bans, "manual"), (&self.manual.trial_bans, "manual (dry run)")].into_iter();
        let manual = manual.flat_map(move |(entries, reason)| {
            entries.iter().map(move |(&source, &until)| listing(source, until, now, reason))
        });
        manual
            .chain(
                self.automatic
                    .iter()
                    .map(move |(&(source, _), each)| listing(source, each.ban.until, now, &each.reason)),
            )
            .flatten()
    }

    pub fn allowed(&self) -> impl Iterator<Item = Listing> {
        let now = kernel::now();
        self.manual.allowed.iter().filter_map(move |(&source, &until)| listing(source, until, now, "manual"))
    }

    /// Of the entries that cover `source`, the one that lasts longest.
    pub fn covering(&self, kind: Kind, source: Prefix) -> Option<Listing> {
        let entries: Box<dyn Iterator<Item = _>> =
            if kind == Kind::Ban { Box::new(self.bans()) } else { Box::new(self.allowed()) };
        entries
            .filter(|entry| entry.source.covers(source))
            .max_by_key(|entry| entry.expires_in_seconds.unwrap_or(FOREVER))
    }

    pub fn is_allowed(&self, source: Prefix) -> bool {
        source.and_wider().any(|wider| self.manual.allowed.get(&wider).is_some_and(|&until| kernel::now() < until))
    }

    pub fn counts(&self) -> observe::Bans {
        let now = kernel::now();
        observe::Bans {
            manual: self
                .manual
                .bans
                .values()
                .chain(self.manual.trial_bans.values())
                .filter(|&&until| now < until)
                .count() as u64,
            automatic: self.automatic.values().filter(|each| now < each.ban.until).count() as u64,
            ..Default::default()
        }
    }
}
