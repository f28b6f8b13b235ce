//! The maps and links of the policy in force. Any thread can use one, also while the next policy is being loaded.

use std::{net::IpAddr, sync::Arc};

use anyhow::Result;
use ratelimit_common::{
    Verdict,
    address::{Client, Family},
    budgets,
    challenge::Challenges,
    flows::{Direction, Flow, FlowKeying, Flows},
    layout::{Clients, Controls, NO_RULE_SLOT, Rule, State},
    packet::Packet,
    tally::Count,
};

use super::{clock, link::LinkStatus, maps::Maps, pins::Pins, tallies::Tallies};
use crate::{observe, policy::RuleSlots};

#[derive(Clone)]
pub struct Handle {
    pub(super) maps: Maps,
    pub(super) slots: Arc<RuleSlots>,
    pub(super) interfaces: Vec<(String, Tallies, Option<LinkStatus>)>,
    /// With the names that it should have. None if the limiter could not be pinned.
    pub(super) pins: Option<(Pins, Vec<String>)>,
    pub(super) largest_packet: u32,
    /// Why the policy runs without the egress program that it would use.
    pub no_egress: Option<String>,
    /// Whether the policy may send challenges.
    pub can_reply: bool,
}

impl Handle {
    pub fn is_pinned(&self) -> bool {
        self.pins.as_ref().is_some_and(|(pins, names)| pins.has_all(names))
    }

    pub fn largest_packet(&self) -> u32 {
        self.largest_packet
    }

    pub fn slots(&self) -> &RuleSlots {
        &self.slots
    }

    pub fn state(&self) -> &State {
        &self.maps.state
    }

    pub fn controls(&self) -> &Controls {
        &self.maps.cache.controls
    }

    /// The flows that this host and its guests have begun. None without the egress program.
    pub fn outbound_flows(&self) -> Result<Option<usize>> {
        Ok(Maps::start_of::<Flows>(&self.maps.flows)?.map(|flows| flows.outbound.count(clock::now())))
    }

    /// Which side began the flow that a packet would arrive in, if it is under way and counts as established.
    pub fn direction_of(&self, packet: &Packet) -> Result<Option<Direction>> {
        let (key, now) = (FlowKeying::new(self.slots.secret).key(Flow::arriving(packet)), clock::now());
        Ok(Maps::start_of::<Flows>(&self.maps.flows)?.and_then(|flows| flows.direction(key, now)))
    }

    pub fn has_flows(&self) -> bool {
        self.maps.flows.width() > 1
    }

    /// For how long a source has been served, in nanoseconds, or zero, and whether that makes it a regular: in the rule's
    /// total, and at each of these destinations.
    pub fn seniority(&self, rule: &Rule, ip: IpAddr, destinations: &[IpAddr]) -> Result<(u64, bool)> {
        let Some(clients) = Maps::start_of::<Clients>(&self.maps.clients)? else { return Ok((0, false)) };
        let now = clock::now();
        let age = clients.regulars.age(Client::from(ip).key(&self.slots.client_keying()), now);
        let budget_of = |&to: &IpAddr| {
            let key = budgets::destination_key(Family::of(to), to.into(), &self.slots.address_keying(), rule);
            budgets::find_destination(&clients.destinations, key).map(|index| &clients.destinations[index])
        };
        let mut budgets = destinations.iter().filter_map(budget_of).chain([&self.state().totals[rule.slot as usize]]);
        Ok((age, budgets.all(|budget| budget.is_regular(age, self.controls().attack(now), now))))
    }

    /// How many nanoseconds ago a source last got in by answering a challenge.
    pub fn proven_ago(&self, ip: IpAddr) -> Result<Option<u64>> {
        let (challenges, key) =
            (Maps::start_of::<Challenges>(&self.maps.challenges)?, Client::from(ip).key(&self.slots.client_keying()));
        Ok(challenges.and_then(|challenges| challenges.proven_ago(key, clock::now())))
    }

    pub fn interfaces(&self) -> Vec<observe::Interface> {
        let interfaces = self.interfaces.iter().map(|(name, _, link)| {
            let mode = link.as_ref().and_then(LinkStatus::mode);
            observe::Interface {
                name: name.clone(),
                mode: mode.map_or("detached".into(), |mode| mode.to_string()),
                generic_reason: mode.and(link.as_ref()).and_then(LinkStatus::generic_reason),
            }
        });
        interfaces.collect()
    }

    /// Every counter that is not zero, with its interface.
    pub fn counts(&self) -> Result<Vec<(&str, Verdict, Count)>> {
        let mut all = Vec::new();
        for (name, tallies, _) in &self.interfaces {
            let counts = tallies.counts((0..self.slots.names.len() as u32).chain([NO_RULE_SLOT]))?;
            all.extend(counts.into_iter().map(|(verdict, count)| (name.as_str(), verdict, count)));
        }
        Ok(all)
    }
}
