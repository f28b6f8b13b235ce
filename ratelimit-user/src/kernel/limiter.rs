//! The limiter on a host's interfaces: starting, taking over, changing and stopping it.

mod ports;

use std::os::fd::AsFd;

use anyhow::{Context, Result};
use ratelimit_common::{Verdict, layout::State, tally::Count};
use tracing::warn;

use self::ports::Port;
use super::{
    Bans, Overrides,
    data_path::DataPath,
    link::Link,
    maps::Maps,
    network::{self, Interface},
    pins::{self, Pins},
    program::Program,
    tallies::Tallies,
};
use crate::{
    config::{Instance, Mode},
    observe,
    policy::{Policy, RuleSlots, Site},
};

/// What is fixed for a daemon's life.
pub struct Setup {
    pub instance: Instance,
    pub mode: Mode,
    pub debug: bool,
    pub deadline: Option<u64>,
}

pub struct Limiter {
    setup: Setup,
    pins: Option<Pins>,
    /// Whether the pins hold all that is in force.
    pinned: bool,
    pub(super) path: DataPath,
    ports: Vec<Port>,
    largest_packet: u32,
    /// Whether the pins were those of a dry run. None if there were none.
    pub inherited_dry_run: Option<bool>,
}

impl Limiter {
    /// Opens what an earlier daemon left, if anything, and changes none of it.
    pub fn open(setup: Setup) -> Result<Self> {
        let pins = Pins::prepare(&setup.instance)
            .inspect_err(|error| warn!("running unpinned, so the limiter stops when this process does: {error:#}"))
            .ok();
        Self::from_pins(setup, pins)
    }

    /// What a daemon that is gone has left, if anything, to read its bans from.
    pub fn orphan(instance: &Instance) -> Result<Option<Self>> {
        let pins = Pins::at(instance);
        let setup = Setup { instance: instance.clone(), mode: Mode::Auto, debug: false, deadline: None };
        pins.manifest()?.map(|_| Self::from_pins(setup, Some(pins))).transpose()
    }

    fn from_pins(setup: Setup, pins: Option<Pins>) -> Result<Self> {
        let manifest = pins.as_ref().map(Pins::manifest).transpose()?.flatten();
        let inherited_dry_run = manifest.as_ref().map(|manifest| manifest.dry_run);
        let slots = manifest.map_or_else(RuleSlots::default, |manifest| manifest.slots);
        let path = DataPath { maps: Maps::open(pins.as_ref())?, slots, running: None };

        let mut ports = Vec::new();
        if let Some(pins) = &pins {
            let port = |name: String, link| {
                anyhow::Ok(Port { tallies: Tallies::open(Some(pins), &name)?, name, link, refusal: None })
            };
            for name in pins.interfaces()? {
                ports.push(port(name, None)?);
            }
            for interface in network::interfaces()? {
                let Some(link) = Link::inherit(pins, &interface)? else { continue };
                match ports.iter_mut().find(|port| interface.is_called(&port.name)) {
                    Some(port) => port.link = Some(link),
                    // It has been renamed since.
                    None => ports.push(port(interface.name, Some(link))?),
                }
            }
        }
        Ok(Self { setup, pins, pinned: false, path, ports, largest_packet: 0, inherited_dry_run })
    }

    /// Puts a policy in force on its interfaces, or fails and leaves the old one whole.
    pub fn enforce(&mut self, policy: &Policy, ssh_ports: &[u16]) -> Result<()> {
        let (names, present) = (&policy.config.interfaces, network::interfaces()?);
        let mut steps = self.steps(names, &present)?;
        let largest_packet = largest_mtu(present.iter().filter(|each| names.iter().any(|name| each.is_called(name))));
        let site = Site {
            ssh_ports: ssh_ports.into(),
            largest_packet,
            tick_ns: super::tick_ns(),
            deadline: self.setup.deadline,
        };
        let next = self.path.stage(policy, policy.program_config(&site, self.path.slots.secret))?;

        let generation = next.as_ref().or(self.path.running.as_ref()).context("no program is staged")?;
        for step in steps.iter_mut().filter(|step| next.is_some() || step.linked.is_none()) {
            if let Some(interface) = &step.interface {
                step.program = Some(generation.load(interface.is_raw_ip()?, &step.tallies, self.setup.debug)?);
            }
        }
        self.bans().make_room_for(policy)?;
        let revise = |slots: &RuleSlots| slots.revised(policy, largest_packet, super::now());
        let primed = self.path.prime(next, revise, steps.iter().map(|step| &step.tallies))?;

        let (first, dry_run) = (self.path.running.is_none(), policy.config.process.dry_run);
        let pins = self.pins.as_ref().filter(|_| self.pinned || self.inherited_dry_run.is_some());
        // As it is, so that the version which wrote it can still take over if this one fails.
        let old_manifest = pins.and_then(|pins| pins.get(pins::MANIFEST).ok()?);
        // Whatever stops these pins stops those below too, and is reported there.
        let _ = pins.filter(|_| first).map(|pins| self.pin_additions(pins));
        let _ = pins.map(|pins| pins.put_manifest(&primed.slots.for_both(&self.path.slots), dry_run));
        if let Err(error) = self.switch(&mut steps) {
            let _ = pins.zip(old_manifest).map(|(pins, old)| pins.put(pins::MANIFEST, old.as_fd()));
            return Err(error);
        }

        self.path.commit(primed, super::now);
        self.largest_packet = largest_packet;
        self.adopt(steps, first);
        self.try_to_pin(dry_run);
        Ok(())
    }

    fn try_to_pin(&mut self, dry_run: bool) {
        let pinned =
            self.pin(dry_run).inspect_err(|error| warn!("the limiter may not outlive this process: {error:#}"));
        self.pinned = self.pins.is_some() && pinned.is_ok();
    }

    /// Pins the limiter again if someone has removed a link's pin.
    pub fn restore_pins(&mut self, dry_run: bool) {
        let Some(Ok(present)) = self.pins.as_ref().filter(|_| self.pinned).map(Pins::names) else { return };
        let mut links = self.ports.iter().filter_map(|port| port.link.as_ref());
        if links.any(|link| !present.contains(&link.pin_names()[1])) {
            warn!("the limiter's pins were removed, and are made again: use `detach` to stop it");
            self.try_to_pin(dry_run);
        }
    }

    /// The manifest comes first and the links last, so that a crash at any point leaves a state that can be opened.
    fn pin(&self, dry_run: bool) -> Result<()> {
        let Some(pins) = &self.pins else { return Ok(()) };
        pins.put_manifest(&self.path.slots, dry_run)?;
        self.path.maps.all().into_iter().try_for_each(|(name, _, fd)| pins.put(name, fd))?;
        let mut wanted = Vec::new();
        for port in &self.ports {
            wanted.extend(pins::tallies(&port.name));
            port.tallies.pin(pins, &port.name)?;
            if let Some(link) = &port.link {
                wanted.extend(link.pin_names());
                link.pin(pins)?;
            }
        }
        let is_left_over = |name: &&String| pins::is_optional(name) && !wanted.contains(name);
        Ok(pins.names()?.iter().filter(is_left_over).try_for_each(|name| pins.remove(name))?)
    }

    /// Pins the maps that an older layout lacks before any packet is counted in them. Its own version ignores them.
    fn pin_additions(&self, pins: &Pins) -> Result<()> {
        pins.put("cache", self.path.maps.cache.map.fd.as_fd())?;
        self.ports.iter().try_for_each(|port| port.tallies.pin(pins, &port.name))
    }

    /// Whether an interface has gone, come back or changed its MTU since `enforce`.
    pub fn is_outdated(&self) -> Result<bool> {
        let present = network::interfaces()?;
        let find = |port: &Port| present.iter().find(|interface| interface.is_called(&port.name));
        let settled = self.ports.iter().all(|port| port.is_settled(find(port)));
        Ok(!settled || largest_mtu(self.ports.iter().filter_map(find)) != self.largest_packet)
    }

    /// The counters can still be read afterwards.
    pub fn detach(&mut self) -> Result<()> {
        self.ports.iter_mut().filter_map(|port| port.link.take()).for_each(|link| link.detach());
        self.pins.as_ref().map(Pins::remove_all).transpose().context("cannot remove the pins")?;
        Ok(())
    }

    pub fn is_pinned(&self) -> bool {
        self.pinned
    }

    pub fn largest_packet(&self) -> u32 {
        self.largest_packet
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

    pub fn interfaces(&self) -> Vec<observe::Interface> {
        let describe = |port: &Port| observe::Interface {
            name: port.name.clone(),
            mode: port.link.as_ref().map_or("detached".into(), |link| link.mode.to_string()),
        };
        self.ports.iter().map(describe).collect()
    }

    /// Every counter that is not zero, with its interface.
    pub fn counts(&self) -> Result<Vec<(&str, Verdict, Count)>> {
        let mut all = Vec::new();
        for port in &self.ports {
            all.extend(
                self.path
                    .counts(&port.tallies)?
                    .into_iter()
                    .map(|(verdict, count)| (port.name.as_str(), verdict, count)),
            );
        }
        Ok(all)
    }

    pub fn log_diagnostics(&mut self) {
        self.ports
            .iter_mut()
            .filter_map(|port| port.link.as_mut()?.program.as_mut())
            .for_each(Program::log_diagnostics);
    }
}

fn largest_mtu<'a>(interfaces: impl Iterator<Item = &'a Interface>) -> u32 {
    interfaces.map(|interface| interface.mtu).max().unwrap_or(1500)
}
