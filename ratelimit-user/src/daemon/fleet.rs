//! Joins the fleet to the book, the gate and the kernel.

use std::{
    collections::{BTreeSet, HashMap},
    fs,
    io::ErrorKind,
    net::SocketAddr,
    path::{Path, PathBuf},
    sync::Arc,
};

use anyhow::{Context, Result, ensure};
use ratelimit_common::layout;
use serde::{Deserialize, Serialize};
use tracing::warn;

use super::{Core, Daemon, Settings, store, upkeep::Complaint};
use crate::{
    cluster::{Budget, Change, Cluster, Journal, Node, Spender},
    control::Paths,
    kernel,
};

const VERSION: u64 = 1;
/// Twice what the most entries take.
const MAX_BYTES: u64 = 256 << 20;

#[derive(Serialize, Deserialize)]
struct Stored {
    version: u64,
    /// What was lifted in one fleet means nothing in another.
    prefix: String,
    journal: Journal,
}

pub struct Fleet {
    pub cluster: Arc<Cluster>,
    prefix: String,
    /// None in a dry run, which stores nothing.
    path: Option<PathBuf>,
    unsaved: Option<Stored>,
    about_bans: Complaint,
    about_budgets: Complaint,
}

fn load(path: &Path, prefix: &str) -> Result<Journal> {
    match fs::metadata(path) {
        Err(error) if error.kind() == ErrorKind::NotFound => return Ok(Journal::default()),
        found => ensure!(found.is_ok_and(|file| file.is_file() && file.len() <= MAX_BYTES), "it is no likely file"),
    }
    let stored = serde_json::from_slice::<Stored>(&fs::read(path)?).ok();
    let stored = stored.filter(|stored| stored.version == VERSION && stored.journal.is_sound());
    let stored = stored.context("it is damaged, or of another version")?;
    Ok(if stored.prefix == prefix { stored.journal } else { Journal::default() })
}

impl Fleet {
    pub fn open(settings: &Settings, paths: &Paths) -> Option<Self> {
        let (process, settings) = (&settings.config().process, settings.cluster.clone()?);
        let path = (!process.dry_run).then(|| paths.store().with_extension("fleet.json"));
        let journal = path.as_ref().and_then(|path| {
            let complain =
                |error: &_| warn!("ignoring {}, so Redis alone says what was lifted: {error}", path.display());
            load(path, &settings.prefix).inspect_err(complain).ok()
        });
        let prefix = settings.prefix.clone();
        let cluster = Arc::new(Cluster::new(settings, process, journal.unwrap_or_default()));
        let (unsaved, about_bans, about_budgets) = Default::default();
        Some(Self { cluster, prefix, path, unsaved, about_bans, about_budgets })
    }

    pub fn save(&mut self) -> Result<()> {
        let Some(path) = &self.path else { return Ok(()) };
        if let Some(journal) = self.cluster.take_journal() {
            self.unsaved = Some(Stored { version: VERSION, prefix: self.prefix.clone(), journal });
        }
        if let Some(stored) = &self.unsaved {
            store::replace(path, stored).with_context(|| format!("cannot write {}", path.display()))?;
            self.unsaved = None;
            kernel::release_free_memory();
        }
        Ok(())
    }
}

impl Core {
    pub(super) fn tell_fleet(&mut self) {
        if let Some(fleet) = &self.fleet {
            fleet.cluster.publish(self.book.take_news());
        }
    }

    /// For a command that has changed the bans. Returns what its user should know.
    pub(super) fn tell_fleet_durably(&mut self) -> Vec<String> {
        self.tell_fleet();
        let Some(fleet) = &mut self.fleet else { return Vec::new() };
        let reach = match (self.settings.policy.config.process.dry_run, fleet.cluster.status().warning_for_bans()) {
            (true, _) => Some("this is a dry run, so the other nodes are not told"),
            (false, warning) => warning,
        };
        reach.map(String::from).into_iter().chain(fleet.save().err().map(|error| format!("{error:#}"))).collect()
    }

    fn shared_rules(&self) -> impl Iterator<Item = (Budget, &layout::Rule)> {
        let records = self.limiter.iter().flat_map(|limiter| &limiter.slots().records);
        self.settings.policy.rules.iter().zip(records).filter_map(|(rule, record)| {
            let budget = Budget {
                rate: rule.limits().filter(|limits| limits.shared)?.quota.rate,
                rule: rule.name.clone(),
                capacity: record.limit.capacity,
                report_after: record.report_after,
                dry_run: rule.dry_run || self.settings.policy.config.process.dry_run,
            };
            Some((budget, record))
        })
    }

    fn spent(&self) -> Result<Vec<(Spender, u64)>> {
        let budgets: HashMap<_, _> = self.shared_rules().map(|(budget, rule)| (rule.slot, Arc::new(budget))).collect();
        let Some(limiter) = self.limiter.as_ref().filter(|_| !budgets.is_empty()) else { return Ok(Vec::new()) };
        let reports = limiter.take_reports()?.into_iter();
        Ok(reports.filter_map(|(source, slot, spent)| Some(((budgets.get(&slot)?.clone(), source), spent))).collect())
    }

    /// A debt to a budget that `set` or a reload has since changed is void.
    fn owe(&self, debts: &[(Spender, u64)]) -> Result<()> {
        let Some(limiter) = &self.limiter else { return Ok(()) };
        let rules: HashMap<_, _> = self.shared_rules().collect();
        debts.iter().try_for_each(|((budget, source), tokens)| {
            rules.get(budget).map_or(Ok(()), |rule| limiter.impose_debt(rule, *source, *tokens))
        })
    }

    fn note_of_budgets(&mut self, result: Result<()>) {
        if let Some(fleet) = &mut self.fleet {
            fleet.about_budgets.note(result.context("cannot share packet budgets"));
        }
    }
}

impl Daemon {
    pub(super) fn join_fleet(self: &Arc<Self>) -> Option<Arc<Cluster>> {
        let (cluster, mut core) = (self.cluster()?, self.core());
        core.gate.iter().for_each(|gate| gate.join(cluster.clone()));
        core.book.keep_news();
        core.tell_fleet();
        cluster.join(self.clone());
        Some(cluster)
    }

    pub(super) async fn leave_fleet(&self) {
        let Some(cluster) = self.cluster() else { return };
        let refreshed = self.core().refreshed().map(drop);
        cluster.leave().await;
        if let Err(error) = refreshed.and(self.core().fleet.as_mut().map_or(Ok(()), Fleet::save)) {
            warn!("{error:#}");
        }
    }

    fn cluster(&self) -> Option<Arc<Cluster>> {
        self.core().fleet.as_ref().map(|fleet| fleet.cluster.clone())
    }
}

impl Node for Daemon {
    fn revise_bans(&self, merge: &mut dyn FnMut() -> Vec<Change>) {
        let mut core = self.core();
        // Upkeep reports a failure of this.
        let _ = core.refreshed();
        let changes = merge();
        if changes.is_empty() {
            return;
        }
        if let Some(gate) = &core.gate {
            changes.iter().filter_map(Change::key_news).for_each(|news| gate.hear(news));
        }
        let followed = core.book.follow_fleet(changes).context("some of the fleet's bans are not in force here");
        core.sync_gate();
        if let Some(fleet) = core.fleet.as_mut().filter(|_| followed.is_err()) {
            fleet.about_bans.note(followed);
        }
    }

    fn spent(&self) -> Vec<(Spender, u64)> {
        let mut core = self.core();
        core.spent().map_err(|error| core.note_of_budgets(Err(error))).unwrap_or_default()
    }

    fn owe(&self, debts: &[(Spender, u64)]) {
        let mut core = self.core();
        let result = core.owe(debts);
        core.note_of_budgets(result);
    }

    fn exempt(&self, servers: &BTreeSet<SocketAddr>) {
        if let Some(Err(error)) = self.core().limiter.as_ref().map(|limiter| limiter.exempt(servers)) {
            warn!("{error:#}");
        }
    }
}
