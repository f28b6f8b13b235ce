//! A policy's way into the kernel: through the maps alone if it can, or else as new programs.

use std::{
    collections::HashSet,
    os::fd::{BorrowedFd, OwnedFd},
    sync::Arc,
};

use anyhow::Result;
use ratelimit_common::{
    Local,
    flows::Flows,
    layout::{Features, Interface, ProgramConfig, RuleBanks},
    tables::Row,
};

use super::{
    automatic_bans::AutomaticBans,
    clock, connections,
    map::{self, Kind, Map},
    maps::Maps,
    program::Program,
    sys::{Mapped, wait_for_packets_in_flight},
    tallies::Tallies,
};
use crate::policy::{Policy, RuleSlots, Tables};

/// What the programs of one policy have in common. No pin holds it, so it goes when they do.
pub struct Generation {
    config: ProgramConfig,
    tables: Arc<Tables>,
    rows: Map<u32, Row>,
    rules: Mapped<RuleBanks>,
    maps: Maps,
}

impl Generation {
    fn config_for(&self, interface: Interface, raw_ip: bool) -> ProgramConfig {
        let mut config = ProgramConfig { interface, ..self.config };
        config.features.set(Features::RAW_IP, raw_ip);
        config
    }

    fn shared_maps(&self) -> impl Iterator<Item = (&str, BorrowedFd<'_>)> {
        let own = [
            ("ROWS", self.rows.fd()),
            (".bss.rules", self.rules.map.fd()),
            ("SAMPLES", self.maps.samples.fd()),
            ("CAPTURES", self.maps.captures.fd()),
        ];
        self.maps.all().map(|(_, name, fd)| (name, fd)).into_iter().chain(own)
    }

    pub fn load(&self, interface: Interface, raw_ip: bool, tallies: &Tallies, debug: bool) -> Result<Program> {
        Program::load(
            &self.config_for(interface, raw_ip),
            self.shared_maps().chain([("TALLIES", tallies.current.fd())]),
            debug,
        )
    }

    pub fn load_egress(&self, raw_ip: bool, debug: bool) -> Result<OwnedFd> {
        Program::load_egress(&self.config_for(Interface::default(), raw_ip), self.shared_maps(), debug)
    }

    /// Records the flows that began before the egress program was there to see it.
    pub fn adopt_flows(&self) -> Result<()> {
        if let Some(flows) = Maps::start_of::<Flows>(&self.maps.flows)? {
            let now = clock::now();
            for (flow, direction) in connections::all() {
                flows.adopt(Local, &self.config.flow_keying, flow, direction, now);
            }
        }
        Ok(())
    }

    /// Keeps these ports from opening flows for so many seconds from now.
    pub fn presume_answers(&self, ports: &HashSet<u16>, seconds: u32) -> Result<()> {
        if let Some(flows) = Maps::start_of::<Flows>(&self.maps.flows)? {
            ports.iter().for_each(|&port| flows.presume_answers(port, seconds, clock::now()));
        }
        Ok(())
    }

    fn publish(&mut self, slots: &RuleSlots) {
        let lengths = |slot| slots.record(slot).filter(|rule| rule.limit.capacity != 0).map(|rule| rule.prefix_lengths);
        self.rules.publish(&slots.records, slots.automatic_until(), |slot| {
            lengths(slot).unwrap_or(self.config.prefix_lengths)
        });
    }
}

pub struct DataPath {
    pub maps: Maps,
    pub slots: RuleSlots,
    pub running: Option<Generation>,
    pub bans: AutomaticBans,
}

/// A policy whose maps are filled, and that nothing uses yet. Dropping it leaves the old one whole.
pub struct Primed {
    next: Option<Generation>,
    pub slots: RuleSlots,
    copied: [Option<u64>; 2],
}

impl DataPath {
    pub fn new(maps: Maps, slots: RuleSlots) -> Self {
        let bans = AutomaticBans::new(&maps);
        bans.name_rules(&slots);
        Self { maps, slots, running: None, bans }
    }

    /// None if the running programs can enforce this policy too.
    pub fn stage(&self, policy: &Policy, config: ProgramConfig) -> Result<Option<Generation>> {
        let same =
            self.running.as_ref().is_some_and(|running| running.config == config && running.tables == policy.tables);
        if same && self.maps.have(policy.sizes(), config.features)? {
            return Ok(None);
        }
        let maps = self.maps.resized(policy.sizes(), config.features)?;
        let rows =
            Map::new(map::create("rows", Kind::Array.shape(4, size_of::<Row>(), policy.tables.rows.len() as u32))?);
        rows.fill(&policy.tables.rows)?;
        let rules = Mapped::new(map::create("rules", Kind::Mappable.shape(4, size_of::<RuleBanks>(), 1))?)?;
        Ok(Some(Generation { config, tables: policy.tables.clone(), rows, rules, maps }))
    }

    /// Comes just before the swap, so that what it copies is fresh.
    pub fn prime<'a>(
        &self,
        mut next: Option<Generation>,
        slots: impl FnOnce(&RuleSlots) -> RuleSlots,
        tallies: impl Iterator<Item = &'a Tallies> + Clone,
    ) -> Result<Primed> {
        let copied = next.as_ref().map_or(Ok([None; 2]), |next| next.maps.fill_from(&self.maps, &next.config))?;
        let slots = slots(&self.slots);
        for record in &slots.records {
            let slot = record.slot as usize;
            if self.slots.names.get(slot) != slots.names.get(slot) {
                tallies.clone().try_for_each(|tallies| tallies.reset(record.slot))?;
            }
            if self.slots.record(record.slot).is_none_or(|old| !record.total.can_follow(&old.total)) {
                self.maps.state.totals[slot].reset();
            }
        }
        if let Some(next) = &mut next {
            next.publish(&slots);
        }
        self.bans.name_rules(&slots);
        Ok(Primed { next, slots, copied })
    }

    /// Comes once the new programs, if any, are attached. When it returns, no packet is under the old policy.
    pub fn commit(&mut self, Primed { next, mut slots, copied }: Primed, now: impl Fn() -> u64) {
        if let Some(next) = next {
            self.maps = next.maps.clone();
            self.running = Some(next);
        }
        for (added, count) in self.maps.state.added.iter().zip(copied) {
            count.inspect(|&count| added.word.set(count));
        }
        if let Some(running) = &mut self.running {
            running.publish(&slots);
            // Measured before the wait, as packets have left the old clocks by now.
            let swapped = now();
            wait_for_packets_in_flight();
            if slots.catch_up(&self.slots, swapped) {
                running.publish(&slots);
                wait_for_packets_in_flight();
            }
        }
        self.slots = slots;
        self.bans.complete_filter();
    }
}
