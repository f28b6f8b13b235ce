//! The real program in the real kernel, attached to nothing, on a clock that the caller sets. For the tests.

use std::os::fd::{AsFd, BorrowedFd};

use anyhow::{Context, Result};
use ratelimit_common::{
    Verdict,
    layout::{Features, State},
    tally::Count,
};

use super::{Bans, Overrides, data_path::DataPath, maps::Maps, program::Program, tallies::Tallies};
use crate::policy::{Policy, RuleSlots, Site};

pub struct Simulation {
    path: DataPath,
    tallies: Tallies,
    program: Option<Program>,
    raw_ip: bool,
}

impl Simulation {
    pub fn new(policy: &Policy, raw_ip: bool, now: u64) -> Result<Self> {
        let path = DataPath { maps: Maps::open(None)?, slots: RuleSlots::default(), running: None };
        let mut simulation = Self { path, tallies: Tallies::open(None, "simulated")?, program: None, raw_ip };
        simulation.set_time(now);
        simulation.enforce(policy)?;
        Ok(simulation)
    }

    /// As `set` and `reload` do.
    pub fn enforce(&mut self, policy: &Policy) -> Result<()> {
        let site = Site::simulated(policy, 1500);
        let mut config = policy.program_config(&site, self.path.slots.secret);
        config.features.set(Features::SIMULATED_TIME, true);
        let next = self.path.stage(policy, config)?;
        if let Some(next) = &next {
            self.program = Some(next.load(self.raw_ip, &self.tallies, false)?);
        }
        self.bans().make_room_for(policy)?;
        let now = self.state().simulated_time.word.get();
        let primed = self.path.prime(
            next,
            |slots| slots.revised(policy, site.largest_packet, now),
            [&self.tallies].into_iter(),
        )?;
        self.path.commit(primed, || now);
        Ok(())
    }

    pub fn set_time(&self, now: u64) {
        self.state().simulated_time.word.set(now);
    }

    pub fn program(&self) -> Result<BorrowedFd<'_>> {
        Ok(self.program.as_ref().context("nothing is loaded")?.fd.as_fd())
    }

    pub fn counts(&self) -> Result<Vec<(Verdict, Count)>> {
        self.path.counts(&self.tallies)
    }

    pub fn slots(&self) -> &RuleSlots {
        &self.path.slots
    }

    pub fn state(&self) -> &State {
        &self.path.maps.state
    }

    pub fn bans(&self) -> Bans {
        self.path.bans()
    }

    pub fn overrides(&self) -> Result<Overrides> {
        Overrides::open(&self.path.maps)
    }
}
