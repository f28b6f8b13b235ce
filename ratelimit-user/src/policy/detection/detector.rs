//! Follows attacks from start to end, and learns what is usual between them.

use std::{collections::VecDeque, time::Duration};

use ratelimit_common::layout::Controls;

use super::{
    attack::{Attack, Mitigation, common_place},
    baseline::Baseline,
    observation::{Class, Observation, Standing, Stretch, group, packets, share, sources},
    rule::{Budget, Challenge},
    search::{Fit, SURGE, Search},
    signature::{Key, Signature},
    traffic::{Recent, Traffic},
    tunnels::{FEW_SOURCES, Tunnels},
};
use crate::{
    config::{Place, Rule},
    policy::Policy,
};

pub const TICK: Duration = Duration::from_millis(250);
/// Attacks that have ended.
pub const MAX_KEPT: usize = 100;

const SECOND: u64 = 1_000_000_000;
/// A rate is taken over about a second.
const WINDOW_SECONDS: f64 = 0.9;
/// Samples count as usual only this much later, by when a flood that began among them has been found.
const UNPROVEN_SECONDS: f64 = 2.0;
/// A flood is named a tick after it is found. At first it may be over the threshold only together with real traffic.
const NAMED_AFTER: u64 = SECOND / 5;
/// One with no trait is named after this long, as its parts may yet show one.
const LOOSE_AFTER: u64 = SECOND * 6 / 10;
/// By then a tunnel that was busy before the daemon started has been answered.
const TUNNELS_KNOWN_SECONDS: f64 = 2.0;
/// An attack ends after this long without a flood, so that its next pulse meets its rule.
const HOLD: u64 = 45 * SECOND;
/// The program lifts a rule by itself this long after the flood was last seen, at the latest.
const LIFTED_AFTER: u64 = 57 * SECOND;
const RENEWED_EVERY: u64 = 8 * SECOND;
const MAX_RUNNING: usize = 32;
/// A budget is this many times the usual traffic, at least.
const HEADROOM: f64 = 1.25;
/// The part of the threshold that a flood with a trait is held to.
const TIGHT: f64 = 0.005;

#[derive(Clone, Copy)]
pub struct Time {
    /// The program's clock, in nanoseconds.
    pub monotonic: u64,
    pub unix_seconds: u64,
}

pub struct Terms<'a> {
    pub policy: &'a Policy,
    pub can_challenge: bool,
    /// Whether some are not sent: the device cannot, or they are over `--reply-rate`.
    pub are_challenges_lost: bool,
    pub has_flows: bool,
}

struct Running {
    signature: Signature,
    fit: Fit,
    budget: Budget,
    standing: Standing,
    started: u64,
    last_seen: u64,
    /// Its load a second, now.
    rate: f64,
    has_rule: bool,
    attack: Attack,
}

#[derive(Default)]
pub struct Detector {
    /// The last ticks' samples, newest first.
    window: VecDeque<Stretch>,
    watched_seconds: f64,
    ticks: u64,
    baseline: Baseline,
    tunnels: Tunnels,
    /// Since when each class has had a flood with no name.
    unnamed: Vec<(Class, Standing, u64)>,
    /// In the order of their rules.
    running: Vec<Running>,
    /// Newest first.
    ended: Vec<Attack>,
    last_id: u64,
}

impl Detector {
    /// Goes on from what an earlier one knew. Its attacks have ended, and are found again if they have not.
    pub fn new(baseline: Baseline, mut attacks: Vec<Attack>) -> Self {
        attacks.iter_mut().for_each(Attack::end);
        let last_id = attacks.iter().map(|attack| attack.id).max().unwrap_or(0);
        attacks.truncate(MAX_KEPT);
        Self { baseline, ended: attacks, last_id, ..Self::default() }
    }

    /// Takes the samples since the last tick, and returns the attacks that have started or ended.
    pub fn tick(&mut self, samples: Stretch, terms: &Terms, time: Time) -> Vec<Attack> {
        self.watched_seconds += samples.seconds;
        self.ticks += 1;
        self.window.push_front(samples);
        let (first_new, threshold) = (self.last_id + 1, terms.policy.config.attack_threshold.each_second());
        let mut last = self.latest(WINDOW_SECONDS);
        let strangers = last.observations.iter().filter(|each| each.standing == Standing::Stranger);
        self.tunnels.learn(&Vec::from_iter(strangers), threshold, time.monotonic);
        for each in last.observations.iter_mut().filter(|each| each.standing == Standing::Stranger) {
            each.standing = if self.tunnels.has(each) { Standing::Spared } else { Standing::Stranger };
        }

        let baseline = std::mem::take(&mut self.baseline);
        let Terms { can_challenge, has_flows, .. } = *terms;
        let seconds = last.seconds.max(1.0);
        let calm = Search { baseline: &baseline, threshold, is_under_attack: false, can_challenge, has_flows, seconds };
        let having = |standing| Vec::from_iter(last.observations.iter().filter(|each| each.standing == standing));
        let (strangers, answers) = (having(Standing::Stranger), having(Standing::Answer));
        self.follow(&having(Standing::Spared), &[], Standing::Spared, &calm, time);
        let search = Search { is_under_attack: self.is_under_attack(&strangers, &calm), ..calm };
        self.follow(&strangers, &answers, Standing::Stranger, &search, time);
        self.baseline = baseline;

        // The program does the like for SYNs, packet by packet.
        let is_cut_off =
            |each: &&mut Running| terms.are_challenges_lost && each.budget.challenge == Some(Challenge::Dns);
        for each in self.running.iter_mut().filter(is_cut_off) {
            each.budget.total = each.budget.total.max(threshold as u64);
        }
        let ended = self.end_quiet_attacks(time.monotonic);
        self.assign_rules(terms.policy);
        self.learn();
        let started = self.running.iter_mut().filter(|each| each.attack.id >= first_new).map(|each| {
            let own = each.signature.select(&having(each.standing));
            each.attack.place = common_place(&own, |ip| terms.policy.config.geo.place(ip));
            each.attack.clone()
        });
        ended.into_iter().chain(started).collect()
    }

    /// Makes the next tick name each flood that it finds.
    pub fn name_the_unnamed(&mut self) {
        self.unnamed.iter_mut().for_each(|(.., since)| *since = 0);
    }

    /// The samples of at least the last so many seconds, if there are that many.
    fn latest(&self, seconds: f64) -> Stretch {
        let mut latest = Stretch::default();
        for stretch in &self.window {
            if latest.seconds < seconds {
                latest.extend(stretch, usize::MAX / 2);
            }
        }
        latest
    }

    /// Whether there is a flood now, of whatever signatures.
    fn is_under_attack(&self, strangers: &[&Observation], search: &Search) -> bool {
        let total = search.rate(strangers);
        let is_named = |each: &Running| each.standing == Standing::Stranger && each.rate > search.threshold;
        let is_flood = |(class, own): &(Class, Vec<&Observation>)| {
            search.is_flood(&Signature::of(*class), Fit::Loose, search.rate(own))
                && (*class != Class::Ack || search.has_flows)
        };
        total > search.threshold
            && (self.running.iter().any(is_named)
                || group(strangers.iter().copied(), |each| Some(each.class)).iter().any(is_flood)
                || (search.has_flows && total > 2.0 * search.threshold && total > SURGE * search.baseline.total()))
    }

    /// Gives each running attack its samples, and looks for new ones among the rest.
    fn follow(
        &mut self,
        all: &[&Observation],
        answers: &[&Observation],
        standing: Standing,
        search: &Search,
        time: Time,
    ) {
        let mut rest = all.to_vec();
        let own = |each: &&Running| each.standing == standing;
        // A flood with a trait may begin within one that has none.
        for tight in self.running.iter().filter(own).filter(|each| each.fit != Fit::Loose) {
            rest.retain(|each| !tight.signature.matches(each));
        }
        let waiting = Vec::from_iter(self.unnamed.extract_if(.., |(_, of, _)| *of == standing));
        for (class, mut rest) in group(rest, |each| Some(each.class)) {
            let since = waiting.iter().find(|(of, ..)| *of == class).map(|(.., since)| *since);
            // A flood with no trait stays among the samples, and searching it is most of the daemon's work.
            let is_searched = |known: &Running| known.fit == Fit::Loose && known.signature.class == class;
            if self.ticks % 2 == 1 && since.is_none() && self.running.iter().filter(own).any(is_searched) {
                continue;
            }
            while let Some((signature, fit)) = search.find(class, &rest) {
                let samples = Vec::from_iter(rest.extract_if(.., |each| signature.matches(each)));
                let is_known = |known: &Running| samples.iter().all(|each| known.signature.matches(each));
                if self.running.iter().filter(own).any(|known| fit == Fit::Loose && is_known(known)) {
                    continue;
                }
                let since = since.unwrap_or(time.monotonic);
                if time.monotonic < since + if fit == Fit::Loose { LOOSE_AFTER } else { NAMED_AFTER } {
                    self.unnamed.push((class, standing, since));
                } else {
                    self.name(signature, fit, &samples, standing, search, time);
                }
            }
        }

        let mut rest = all.to_vec();
        for running in self.running.iter_mut().filter(|each| each.standing == standing) {
            let samples = Vec::from_iter(rest.extract_if(.., |each| running.signature.matches(each)));
            running.measure(&samples, answers, search, time);
        }
    }

    /// Starts an attack, or widens one of which this flood is more.
    fn name(
        &mut self,
        new: Signature,
        fit: Fit,
        samples: &[&Observation],
        standing: Standing,
        search: &Search,
        time: Time,
    ) {
        let is_passed = standing == Standing::Spared && share(samples, |each| self.tunnels.has(each)) < 0.5;
        let budget = |signature: &Signature, fit| Budget {
            precedes_pass: is_passed,
            ..budget(signature, fit, samples, standing, search)
        };
        let joined = |known: &Running| {
            let signature = known.signature.joined(&new).filter(|_| known.standing == standing)?;
            let joint_fit = search.fit(&signature, samples);
            [known.fit, fit]
                .iter()
                .all(|&own| (own == Fit::Loose) == (joint_fit == Fit::Loose))
                .then_some((signature, joint_fit))
        };
        if let Some((index, (signature, fit))) =
            self.running.iter().enumerate().find_map(|(index, known)| Some((index, joined(known)?)))
        {
            let known = &mut self.running[index];
            (known.budget, known.fit, known.signature) = (budget(&signature, fit), fit, signature);
            known.describe();
        } else if self.running.len() < MAX_RUNNING {
            self.last_id += 1;
            let budget = budget(&new, fit);
            self.running.push(Running::new(self.last_id, new, fit, budget, standing, time));
            self.running.sort_by_key(|each| each.fit == Fit::Loose);
        }
    }

    fn end_quiet_attacks(&mut self, now: u64) -> Vec<Attack> {
        // A flood that keeps changing must always find room for its next shape.
        let stalest = self.running.iter().map(|each| each.last_seen).min();
        let crowded_out = stalest.filter(|&seen| self.running.len() == MAX_RUNNING && seen < now);
        let has_ended = |each: &mut Running| now >= each.last_seen + HOLD || Some(each.last_seen) == crowded_out;
        let mut ended = Vec::from_iter(self.running.extract_if(.., has_ended).map(|each| each.attack));
        if !ended.is_empty() {
            ended.iter_mut().for_each(Attack::end);
            self.ended.extend(ended.iter().cloned());
            self.ended.sort_by_key(|attack| std::cmp::Reverse(attack.id));
            self.ended.truncate(MAX_KEPT);
        }
        ended
    }

    /// When there are more attacks than rules, those that were seen last get them, and then the largest.
    fn assign_rules(&mut self, policy: &Policy) {
        let is_early = self.watched_seconds < TUNNELS_KNOWN_SECONDS;
        let mut queue = Vec::from_iter(self.running.iter_mut().filter(|each| each.standing == Standing::Stranger));
        queue.retain(|each| !(is_early && each.may_be_tunnel()));
        let worth = |each: &Running| each.rate * if each.has_rule { 2.0 } else { 1.0 };
        queue.sort_by(|a, b| b.last_seen.cmp(&a.last_seen).then(worth(b).total_cmp(&worth(a))));
        for (place, each) in queue.into_iter().enumerate() {
            each.has_rule = place < policy.room_for_automatic();
            each.attack.dry_run = policy.config.process.dry_run;
            each.attack.mitigation = match each.budget.challenge {
                _ if !each.has_rule => Mitigation::None,
                Some(_) => Mitigation::Challenge,
                None => Mitigation::Limit,
            };
        }
    }

    fn learn(&mut self) {
        let is_quiet = self.hostile().next().is_none() && self.unnamed.iter().all(|(_, of, _)| *of == Standing::Spared);
        while self.window.iter().rev().skip(1).map(|each| each.seconds).sum::<f64>() >= UNPROVEN_SECONDS {
            if let Some(mut oldest) = self.window.pop_back().filter(|_| is_quiet) {
                oldest.observations.retain(|each| matches!(each.standing, Standing::Stranger | Standing::Spared));
                self.baseline.learn(oldest);
            }
        }
    }

    fn hostile(&self) -> impl Iterator<Item = &Running> {
        self.running.iter().filter(|each| each.standing == Standing::Stranger)
    }

    /// The automatic rules that should be in force.
    pub fn rules(&self, policy: &Policy) -> Result<Vec<Rule>, String> {
        let rule = |each: &Running| {
            // Counters go by a rule's name.
            let mut name = each.attack.rule_name();
            while policy.written().iter().any(|rule| rule.name == name) {
                name.push('+');
            }
            each.signature.rule(&name, each.budget, each.until(), policy.config.prefix_lengths)
        };
        self.running.iter().filter(|each| each.has_rule).map(rule).collect()
    }

    /// Tells the program since when there is an attack, so that it makes no more regulars, and which flows are tunnels.
    pub fn inform(&self, controls: &Controls, now: u64) {
        if let Some(since) = self.hostile().map(|each| each.started).min() {
            // An earlier daemon may have seen it begin.
            controls.attack_since.set(controls.attack(now).map_or(since, |earlier| earlier.min(since)));
            controls.attack_until.set(self.hostile().map(|each| each.last_seen + HOLD).max().unwrap_or(0));
        }
        if self.watched_seconds >= TUNNELS_KNOWN_SECONDS {
            let keys = self.tunnels.keys();
            let mut wanted = Vec::from_iter(keys.into_iter().take(controls.tunnels.len()));
            // A key stays in its place, where the program cannot miss it.
            let free =
                controls.tunnels.iter().filter(|word| wanted.extract_if(.., |key| *key == word.get()).count() == 0);
            for word in Vec::from_iter(free) {
                word.set(wanted.pop().unwrap_or(0));
            }
        }
    }

    /// Newest first.
    pub fn attacks(&self) -> Vec<Attack> {
        let mut all = Vec::from_iter(self.running.iter().map(|each| &each.attack).chain(&self.ended).cloned());
        all.sort_by_key(|attack| std::cmp::Reverse(attack.id));
        all
    }

    pub fn baseline(&self) -> &Baseline {
        &self.baseline
    }

    /// What has arrived in the last two seconds, and from whom.
    pub fn recent(&self) -> Recent {
        let attacks = self.running.iter().map(|each| each.signature.clone()).collect();
        Recent { samples: self.latest(UNPROVEN_SECONDS), attacks }
    }

    pub fn traffic_in(&self, stretch: &Stretch) -> Vec<Traffic> {
        Traffic::of(stretch, self.running.iter().map(|each| &each.signature))
    }
}

fn budget(signature: &Signature, fit: Fit, samples: &[&Observation], standing: Standing, search: &Search) -> Budget {
    let is_tight = fit != Fit::Loose && standing == Standing::Stranger;
    // With no trait, any of the service's clients may match, whatever they sent before.
    let usual = search.baseline.usual(&if is_tight { signature.clone() } else { signature.target() });
    let at_least = |rate: f64| (HEADROOM * usual).max(rate).ceil() as u64;
    let challenge = match signature.class {
        _ if !search.can_challenge => None,
        Class::Syn => Some(Challenge::Tcp(at_least(search.threshold))),
        _ => (share(samples, Observation::is_query) > 0.5).then_some(Challenge::Dns),
    };
    Budget { total: at_least(search.threshold * if is_tight { TIGHT } else { 1.0 }), challenge, precedes_pass: false }
}

impl Running {
    fn new(id: u64, signature: Signature, fit: Fit, budget: Budget, standing: Standing, time: Time) -> Self {
        let attack = Attack {
            id,
            active: true,
            started_at: time.unix_seconds,
            last_seen_at: time.unix_seconds,
            ended_at: None,
            packets_per_second: 0,
            bits_per_second: 0,
            passing_per_second: 0,
            sources: 0,
            place: Place::default(),
            keys: Default::default(),
            description: String::new(),
            mitigation: Mitigation::None,
            dry_run: false,
            spared: standing == Standing::Spared,
            command: Vec::new(),
        };
        let (started, last_seen) = (time.monotonic.saturating_sub(SECOND), time.monotonic);
        let mut new = Self { signature, fit, budget, standing, started, last_seen, rate: 0.0, has_rule: false, attack };
        new.describe();
        new
    }

    fn describe(&mut self) {
        let (name, words) = (self.attack.added_rule_name(), self.signature.words(self.budget));
        self.attack.command =
            [vec!["rule".into(), "add".into(), name], words, vec!["--for".into(), "1h".into()]].concat();
        (self.attack.keys, self.attack.description) = (self.signature.json(), self.signature.to_string());
    }

    fn measure(&mut self, samples: &[&Observation], answers: &[&Observation], search: &Search, time: Time) {
        self.rate = search.rate(samples);
        if self.signature.class == Class::Syn {
            // A real client that is challenged sends its SYN twice, which must not keep the attack going.
            let target = self.signature.target();
            let is_own = |each: &&Observation| target.keys().all(|key: Key| key.matches(each));
            self.rate -= search.rate(&Vec::from_iter(answers.iter().copied().filter(is_own)));
        }
        let each_second = |count: f64| (count / search.seconds) as u64;
        self.attack.passing_per_second = each_second(packets(samples.iter().copied().filter(|each| !each.is_dropped)));
        if self.last_seen != time.monotonic && !search.is_flood(&self.signature, self.fit, self.rate) {
            return;
        }
        let attack = &mut self.attack;
        let rate = each_second(packets(samples.iter().copied()));
        let bits = each_second(samples.iter().map(|each| each.packets * f64::from(each.length) * 8.0).sum());
        if rate >= attack.packets_per_second / 10 * 9 {
            attack.sources = sources(samples);
        }
        attack.packets_per_second = attack.packets_per_second.max(rate);
        attack.bits_per_second = attack.bits_per_second.max(bits);
        (self.last_seen, attack.last_seen_at) = (time.monotonic, time.unix_seconds);
    }

    fn may_be_tunnel(&self) -> bool {
        matches!(self.signature.class, Class::Protocol(_))
            && !self.signature.class.is_icmp()
            && self.budget.challenge.is_none()
            && self.attack.sources < FEW_SOURCES as u64
    }

    /// It moves in steps, as each is a change of policy.
    fn until(&self) -> u64 {
        self.last_seen - self.last_seen % RENEWED_EVERY + LIFTED_AFTER
    }
}
