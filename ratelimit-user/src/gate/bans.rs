//! How the gate's bans start, are listed and lifted, and travel to the book and the cluster.
//!
//! A ban of an address as a whole belongs to the daemon's book. Any other belongs to the rule that started it.

use std::sync::Arc;

use ratelimit_common::ban::{Ban, BanPolicy, MAX_BANS};

use super::{
    address_bans::AddressBans,
    budgets::RuleBan,
    descriptors::Descriptor,
    state::{Gate, NewBan, State},
};
use crate::{
    observe::Listing,
    policy::requests::{Digest, KeyBan, KeyNews},
    units::Prefix,
};

impl RuleBan {
    fn for_cluster(&self, rule: &Arc<str>, key: Digest, now: u64) -> KeyBan {
        let Self { ban, address } = *self;
        KeyBan { rule: rule.clone(), key, address, left_ns: ban.until - now, length_ns: ban.length_ns }
    }
}

impl State {
    /// Starts a ban. Returns its length, and what the cluster must hear of it.
    pub(super) fn ban(&mut self, descriptor: &Descriptor, policy: BanPolicy, now: u64) -> (u64, Option<KeyNews>) {
        let rule = &descriptor.rule;
        let Some(budgets) = self.rules.get_mut(&rule.name) else { return (0, None) };
        budgets.bans_started += 1;
        let address = descriptor.address.map(|address| address.source);
        // XDP would drop a trusted proxy along with its neighbour.
        let spares_proxies = descriptor.address.is_some_and(|address| !address.has_proxy);
        if let Some(source) = address
            && rule.bans_in_xdp
            && spares_proxies
            && !rule.dry_run
            && self.new_bans.len() < MAX_BANS
        {
            let ban = policy.next(self.address_bans.history.get(&source).copied(), now, 0);
            self.address_bans.ban_automatically(source, ban);
            self.new_bans.push((source, ban, rule.name.clone()));
            return (ban.length_ns, None);
        }
        let ban =
            RuleBan { ban: policy.next(budgets.bans.peek(&descriptor.key).map(|last| last.ban), now, 0), address };
        budgets.keep_ban(descriptor.key, ban);
        let news = budgets.shares_bans().then(|| KeyNews::Banned(ban.for_cluster(&rule.name, descriptor.key, now)));
        (ban.ban.length_ns, news)
    }
}

impl Gate {
    /// They stay in force here until the next `set_standing`.
    pub fn take_new_bans(&self) -> Vec<NewBan> {
        std::mem::take(&mut self.state().0.new_bans)
    }

    pub fn standing_revision(&self) -> Option<u64> {
        self.state().0.address_bans.revision
    }

    pub fn set_standing(&self, mut address_bans: AddressBans) {
        let (mut state, _) = self.state();
        state.new_bans.iter().for_each(|&(source, ban, _)| address_bans.ban_automatically(source, ban));
        std::mem::swap(&mut state.address_bans, &mut address_bans);
    }

    /// The running bans that the cluster should know of.
    pub fn key_bans(&self) -> Vec<KeyBan> {
        let (state, now) = self.state();
        let shared = state.rules.iter().filter(|(_, budgets)| budgets.shares_bans());
        shared.flat_map(|(rule, all)| all.running_bans(now).map(|(key, ban)| ban.for_cluster(rule, key, now))).collect()
    }

    /// The running bans of addresses that hold under one rule.
    pub fn rule_bans(&self) -> Vec<Listing> {
        let (state, now) = self.state();
        let mut listed = Vec::new();
        for (name, budgets) in &state.rules {
            let reach = if budgets.rule.dry_run { "dry run" } else { "that rule only" };
            listed.extend(budgets.running_bans(now).filter_map(|(_, each)| {
                Some(Listing {
                    source: each.address?,
                    expires_in_seconds: Some((each.ban.until - now).div_ceil(1_000_000_000)),
                    reason: format!("gate rule {name} ({reach})"),
                })
            }));
        }
        listed
    }

    /// Lifts those of `rule_bans` that overlap `source`, and returns them.
    pub fn lift_addresses(&self, source: Prefix) -> Vec<Prefix> {
        let mut within = Vec::new();
        let (state, now) = self.state();
        for (name, budgets) in &state.rules {
            let addresses =
                budgets.running_bans(now).filter_map(|(key, each)| Some((name.clone(), key, each.address?)));
            within.extend(addresses.filter(|&(.., address)| source.overlaps(address)));
        }
        drop(state);
        within.into_iter().filter(|(rule, key, _)| self.lift(rule, *key)).map(|(.., address)| address).collect()
    }

    /// Lifts and forgives a ban under one rule, on every node. Says whether one was running here.
    pub(super) fn lift(&self, rule: &Arc<str>, key: Digest) -> bool {
        let (mut state, now) = self.state();
        let Some(budgets) = state.rules.get_mut(rule) else { return false };
        let was_running = budgets.bans.pop(&key).is_some_and(|each| now < each.ban.until);
        let news = budgets.shares_bans().then(|| KeyNews::Lifted { rule: rule.clone(), key });
        drop(state);
        self.announce(news);
        was_running
    }

    pub(super) fn announce(&self, news: impl IntoIterator<Item = KeyNews>) {
        if let Some(cluster) = self.cluster.get() {
            news.into_iter().for_each(|news| cluster.announce(news));
        }
    }

    /// Takes in another node's news. That of a rule which is not shared here, or does not ban, is ignored.
    pub fn hear(&self, news: KeyNews) {
        let (mut state, now) = self.state();
        let (KeyNews::Banned(KeyBan { rule, key, .. }) | KeyNews::Lifted { rule, key }) = &news;
        let Some(budgets) = state.rules.get_mut(rule).filter(|budgets| budgets.rule.shared) else { return };
        match (&news, budgets.rule.ban) {
            (&KeyNews::Banned(KeyBan { address, left_ns, length_ns, .. }), Some(terms)) => {
                let max_ns = terms.max.nanos();
                let until = now + left_ns.min(max_ns);
                if budgets.bans.peek(key).is_none_or(|known| known.ban.until < until) {
                    let ban = Ban { until, length_ns: length_ns.min(max_ns), forgiven_at: until + max_ns, slot: 0 };
                    budgets.keep_ban(*key, RuleBan { ban, address });
                }
            }
            (KeyNews::Banned(_), None) => {}
            (KeyNews::Lifted { .. }, _) => drop(budgets.bans.pop(key)),
        }
    }
}
