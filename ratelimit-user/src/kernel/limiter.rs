//! The limiter on a host's interfaces: starting, taking over, changing and stopping it.

use std::os::fd::AsFd;

use anyhow::{Context, Result};
use tracing::{info, warn};

use super::{
    attachments::{Attachment, Attachments},
    automatic_bans::AutomaticBans,
    clock,
    data_path::DataPath,
    handle::Handle,
    link::Link,
    manual_entries::ManualEntries,
    maps::Maps,
    network::{self, Interface},
    pins::{self, Pins},
    program::Program,
    tallies::Tallies,
};
use crate::{
    config::Instance,
    policy::{Policy, RuleSlots, Site},
};

/// What is fixed for a daemon's life.
pub struct Setup {
    pub instance: Instance,
    pub dry_run: bool,
    pub debug: bool,
    pub deadline: Option<u64>,
}

pub struct Limiter {
    setup: Setup,
    pins: Option<Pins>,
    /// Whether the pins hold all that is in force.
    pinned: bool,
    path: DataPath,
    attachments: Attachments,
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
        let setup = Setup { instance: instance.clone(), dry_run: false, debug: false, deadline: None };
        pins.manifest()?.map(|_| Self::from_pins(setup, Some(pins))).transpose()
    }

    fn from_pins(setup: Setup, pins: Option<Pins>) -> Result<Self> {
        let manifest = pins.as_ref().map(Pins::manifest).transpose()?.flatten();
        let inherited_dry_run = manifest.as_ref().map(|manifest| manifest.dry_run);
        let slots = manifest.map_or_else(RuleSlots::default, |manifest| manifest.slots);
        let path = DataPath::new(Maps::open(pins.as_ref())?, slots);

        let mut attachments = Vec::new();
        if let Some(pins) = &pins {
            let attachment = |name: String, link| {
                anyhow::Ok(Attachment { tallies: Tallies::open(Some(pins), &name)?, name, link, refusal: None })
            };
            pins.finish_renaming()?;
            for name in pins.interfaces()? {
                attachments.push(attachment(name, None)?);
            }
            for interface in network::interfaces()? {
                let Some(link) = Link::inherit(pins, &interface)? else { continue };
                match attachments.iter_mut().find(|attachment| interface.is_called(&attachment.name)) {
                    Some(attachment) => attachment.link = Some(link),
                    // It has been renamed since.
                    None => attachments.push(attachment(interface.name, Some(link))?),
                }
            }
        }
        Ok(Self {
            setup,
            pins,
            pinned: false,
            path,
            attachments: Attachments(attachments),
            largest_packet: 0,
            inherited_dry_run,
        })
    }

    /// Puts a policy in force on its interfaces, or fails and leaves the old one whole.
    pub fn enforce(&mut self, policy: &Policy, ssh_ports: &[u16]) -> Result<()> {
        let (names, present) = (&policy.config.interfaces, network::interfaces()?);
        let mut steps = self.attachments.steps(&policy.config, &present, self.path.running.is_some())?;
        let largest_packet = largest_mtu(present.iter().filter(|each| names.iter().any(|name| each.is_called(name))));
        let site = Site {
            ssh_ports: ssh_ports.into(),
            largest_packet,
            tick_ns: clock::tick_ns(),
            deadline: self.setup.deadline,
        };
        let next = self.path.stage(policy, policy.program_config(&site, self.path.slots.secret))?;

        let generation = next.as_ref().or(self.path.running.as_ref()).context("no program is staged")?;
        for step in steps.iter_mut().filter(|step| next.is_some() || step.linked.is_none()) {
            if let Some(interface) = &step.interface {
                step.program = Some(generation.load(interface.is_raw_ip()?, &step.tallies, self.setup.debug)?);
            }
        }
        self.path.bans.make_room_for(policy)?;
        let revise = |slots: &RuleSlots| slots.revised(policy, largest_packet, clock::now());
        let primed = self.path.prime(next, revise, steps.iter().map(|step| &step.tallies))?;

        let first = self.path.running.is_none();
        let pins = self.pins.as_ref().filter(|_| self.pinned || self.inherited_dry_run.is_some());
        // As it is, so that the version which wrote it can still take over if this one fails.
        let old_manifest = pins.and_then(|pins| pins.get(pins::MANIFEST).ok()?);
        // Whatever stops these pins stops those below too, and is reported there.
        let _ = pins.filter(|_| first).map(|pins| self.pin_additions(pins));
        let _ = pins.map(|pins| self.put_manifest(pins, &primed.slots.for_both(&self.path.slots)));
        if let Err(error) = self.attachments.switch(&mut steps, policy.config.process.mode) {
            let _ = pins.zip(old_manifest).map(|(pins, old)| pins.put(pins::MANIFEST, old.as_fd()));
            return Err(error);
        }

        self.path.commit(primed, clock::now);
        self.path.bans.keep_room_only_for(policy);
        self.largest_packet = largest_packet;
        self.attachments.adopt(steps, first);
        self.try_to_pin();
        Ok(())
    }

    fn try_to_pin(&mut self) {
        let pinned = self.pin().inspect_err(|error| warn!("the limiter may not outlive this process: {error:#}"));
        self.pinned = self.pins.is_some() && pinned.is_ok();
    }

    /// Attaches the program again wherever someone has detached it. Says whether it did.
    pub fn restore_links(&mut self) -> bool {
        let mut restored = false;
        for Attachment { name, link, .. } in &mut self.attachments.0 {
            if link.as_mut().is_some_and(Link::restore) {
                warn!(
                    "another program detached the limiter from {name}, and it is attached again: use `detach` to stop it"
                );
                restored = true;
            }
        }
        if restored {
            self.try_to_pin();
        }
        restored
    }

    /// Pins the limiter again if a pin or all of bpffs has gone, or the last try failed. Says whether `handle` changed.
    pub fn restore_pins(&mut self) -> bool {
        let was_pinned = self.pinned;
        if self.pins.as_ref().is_none_or(|pins| was_pinned && pins.has_all(&self.pin_names())) {
            return false;
        }
        let result = Pins::prepare(&self.setup.instance).and_then(|_| self.pin());
        self.pinned = result.is_ok();
        match (was_pinned, result) {
            (true, Ok(())) => warn!("the limiter's pins were removed, and are made again: use `detach` to stop it"),
            (true, Err(error)) => {
                warn!("the limiter's pins were removed, so it stops when this process does: {error:#}")
            }
            (false, Ok(())) => info!("the limiter is pinned again"),
            (false, Err(_)) => {}
        }
        self.pinned != was_pinned
    }

    /// All that `pin` makes.
    fn pin_names(&self) -> Vec<String> {
        let shared = self.path.maps.all().map(|(name, ..)| name).into_iter().chain([pins::MANIFEST]).map(String::from);
        let own = self.attachments.0.iter().flat_map(|Attachment { name, tallies, link, .. }| {
            tallies.pin_names(name).chain(link.iter().flat_map(Link::pin_names))
        });
        shared.chain(own).collect()
    }

    fn put_manifest(&self, pins: &Pins, slots: &RuleSlots) -> Result<()> {
        pins.put_manifest(slots, self.setup.dry_run, self.setup.deadline)
    }

    /// The manifest comes first and the links last, so that a crash at any point leaves a state that can be opened.
    fn pin(&self) -> Result<()> {
        let Some(pins) = &self.pins else { return Ok(()) };
        self.put_manifest(pins, &self.path.slots)?;
        self.path.maps.all().into_iter().try_for_each(|(name, _, fd)| pins.put(name, fd))?;
        for Attachment { name, tallies, link, .. } in &self.attachments.0 {
            tallies.pin(pins, name)?;
            link.iter().try_for_each(|link| link.pin(pins))?;
        }
        let wanted = self.pin_names();
        let is_left_over = |name: &&String| pins::is_optional(name) && !wanted.contains(name);
        Ok(pins.names()?.iter().filter(is_left_over).try_for_each(|name| pins.remove(name))?)
    }

    /// Pins the maps that an older layout lacks before any packet is counted in them. Its own version ignores them.
    fn pin_additions(&self, pins: &Pins) -> Result<()> {
        pins.put("cache", self.path.maps.cache.map.fd())?;
        self.attachments.0.iter().try_for_each(|attachment| attachment.tallies.pin(pins, &attachment.name))
    }

    /// Whether an interface has gone, come back or changed its MTU since `enforce`.
    pub fn is_outdated(&self) -> Result<bool> {
        let present = network::interfaces()?;
        let find = |attachment: &Attachment| present.iter().find(|interface| interface.is_called(&attachment.name));
        let settled = self.attachments.0.iter().all(|attachment| attachment.is_settled(find(attachment)));
        Ok(!settled || largest_mtu(self.attachments.0.iter().filter_map(find)) != self.largest_packet)
    }

    /// The counters can still be read afterwards.
    pub fn detach(&mut self) -> Result<()> {
        self.attachments.0.iter_mut().filter_map(|attachment| attachment.link.take()).for_each(|link| link.detach());
        self.pins.as_ref().map(Pins::remove_all).transpose().context("cannot remove the pins")?;
        Ok(())
    }

    /// Good until the next change.
    pub fn handle(&self) -> Handle {
        let interface =
            |each: &Attachment| (each.name.clone(), each.tallies.clone(), each.link.as_ref().map(Link::status));
        Handle {
            maps: self.path.maps.clone(),
            slots: self.path.slots.clone().into(),
            interfaces: self.attachments.0.iter().map(interface).collect(),
            pins: self.pins.clone().filter(|_| self.pinned).map(|pins| (pins, self.pin_names())),
            largest_packet: self.largest_packet,
        }
    }

    pub fn automatic_bans(&self) -> AutomaticBans {
        self.path.bans.clone()
    }

    pub fn manual_entries(&self) -> Result<ManualEntries> {
        ManualEntries::open(&self.path.maps)
    }

    pub fn log_diagnostics(&mut self) {
        self.attachments
            .0
            .iter_mut()
            .filter_map(|attachment| attachment.link.as_mut()?.program.as_mut())
            .for_each(Program::log_diagnostics);
    }
}

fn largest_mtu<'a>(interfaces: impl Iterator<Item = &'a Interface>) -> u32 {
    interfaces.map(|interface| interface.mtu).max().unwrap_or(1500)
}
