//! The files of past attacks and of usual traffic. docs/stored-state.md states their formats.

use std::sync::Arc;

use anyhow::{Result, anyhow, ensure};
use serde::{Deserialize, Serialize, de::DeserializeOwned};
use tracing::warn;

use crate::{
    bans::{Source, Store, Unsaved},
    policy::detection::{Attack, Baseline},
};

const VERSION: u64 = 1;
/// A running attack's figures change all the time, and are written this often.
const REFRESH_SECONDS: u64 = 10;

#[derive(Serialize, Deserialize)]
pub struct Stored<T> {
    version: u64,
    content: T,
}

/// Neither file is worth refusing to start for.
fn load<T: DeserializeOwned + Default>(store: &mut Store, what: &str) -> T {
    let parse = |text: &str| {
        let damaged = |error: serde_json::Error| anyhow!("is damaged, or of another version, at line {}", error.line());
        let Stored { version, content } = serde_json::from_str(text).map_err(damaged)?;
        ensure!(version == VERSION, "has version {version}, where this release knows {VERSION}");
        Ok(content)
    };
    let loaded = store.load::<T, ()>(parse);
    let loaded = loaded.inspect_err(|fault| warn!("{what}: {} {fault}", store.path().display()));
    loaded.ok().flatten().map(|(content, _)| content).unwrap_or_default()
}

pub struct AttackFile {
    current: Box<dyn Fn() -> Vec<Attack> + Send>,
    saved: Vec<Attack>,
}

impl AttackFile {
    pub fn load(store: &mut Store) -> Vec<Attack> {
        load(store, "the list of past attacks is lost")
    }

    pub fn new(saved: Vec<Attack>, current: impl Fn() -> Vec<Attack> + Send + 'static) -> Self {
        Self { current: Box::new(current), saved }
    }
}

impl Source for AttackFile {
    type Whole = Stored<Vec<Attack>>;
    type Change = ();

    fn take_unsaved(&mut self) -> Result<Unsaved<()>> {
        let is_saved = |(now, saved): (&Attack, &Attack)| {
            // The peaks are reached in its first seconds.
            let is_steady =
                now.last_seen_at > now.started_at + 2 && now.last_seen_at < saved.last_seen_at + REFRESH_SECONDS;
            now == saved || (now.id == saved.id && now.active && now.command == saved.command && is_steady)
        };
        let current = (self.current)();
        let is_same = current.len() == self.saved.len() && current.iter().zip(&self.saved).all(is_saved);
        Ok(if is_same { Unsaved::Nothing } else { Unsaved::Everything })
    }

    fn whole(&mut self) -> Result<Self::Whole> {
        self.saved = (self.current)();
        Ok(Stored { version: VERSION, content: self.saved.clone() })
    }
}

pub struct BaselineFile {
    current: Box<dyn Fn() -> Arc<Baseline> + Send>,
    saved: Arc<Baseline>,
}

impl BaselineFile {
    pub fn load(store: &mut Store) -> Arc<Baseline> {
        Arc::new(load(store, "the usual traffic is learnt anew"))
    }

    /// `current` gives the same one for as long as it is not worth writing again.
    pub fn new(saved: Arc<Baseline>, current: impl Fn() -> Arc<Baseline> + Send + 'static) -> Self {
        Self { current: Box::new(current), saved }
    }
}

impl Source for BaselineFile {
    type Whole = Stored<Baseline>;
    type Change = ();

    fn take_unsaved(&mut self) -> Result<Unsaved<()>> {
        Ok(if Arc::ptr_eq(&(self.current)(), &self.saved) { Unsaved::Nothing } else { Unsaved::Everything })
    }

    fn whole(&mut self) -> Result<Self::Whole> {
        self.saved = (self.current)();
        Ok(Stored { version: VERSION, content: Baseline::clone(&self.saved) })
    }
}
