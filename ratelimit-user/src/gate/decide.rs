//! One verdict from all of a request's descriptors. They are spent together or not at all.

use std::{
    net::IpAddr,
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
    time::Duration,
};

use super::{
    descriptors::{Descriptor, Settings},
    state::{Gate, State},
    status::Requests,
};
use crate::policy::requests::{Answer, Charge, KeyNews, Mode, Reply};

/// The wait given for a ban with no end.
const ASK_AGAIN_NS: u64 = 86_400_000_000_000;
/// More than any ban with an end has left.
const ENDLESS_NS: u64 = u64::MAX / 4;

/// From the mildest.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Verdict {
    Pass,
    Delay,
    WouldRefuse,
    Refuse,
    Banned,
}

impl Verdict {
    pub fn refuses(self) -> bool {
        self >= Self::Refuse
    }

    fn count_in(self, requests: &mut Requests) {
        *match self {
            Self::Pass => &mut requests.passed,
            Self::Delay => &mut requests.delayed,
            Self::WouldRefuse => &mut requests.would_refuse,
            Self::Refuse => &mut requests.refused,
            Self::Banned => &mut requests.banned,
        } += 1;
    }
}

/// A descriptor, and what came of it. For a refusal, the answer's wait is the time until a retry is accepted.
pub struct Outcome {
    pub descriptor: Descriptor,
    pub answer: Answer,
}

pub struct Decision {
    pub verdict: Verdict,
    /// Until a retry is accepted, or for a request that passes, how long it was delayed.
    pub wait_ns: u64,
    /// For a refusal, only the rules that refuse.
    pub outcomes: Vec<Outcome>,
}

/// A descriptor on its way to an outcome.
#[derive(Clone)]
struct Case {
    descriptor: Descriptor,
    max_delay_ns: u64,
    ban_ns: u64,
    quote: Quote,
}

#[derive(Clone, Copy)]
enum Quote {
    /// The wait.
    Local(u64),
    /// Only the cluster can say. With `Charge::known_remaining`.
    Unknown(Option<u64>),
    Cluster(Answer),
    /// The cluster has refused this before.
    Remembered(Answer),
}

impl Case {
    fn wait_ns(&self) -> u64 {
        match self.quote {
            Quote::Local(wait) => wait,
            Quote::Unknown(_) => 0,
            Quote::Cluster(answer) | Quote::Remembered(answer) => answer.wait_ns,
        }
    }

    fn fits(&self) -> bool {
        self.ban_ns == 0 && self.wait_ns() <= self.max_delay_ns
    }

    fn refuses(&self) -> bool {
        !self.fits() && !self.descriptor.rule.dry_run
    }

    fn needs_cluster(&self, mode: Mode) -> bool {
        matches!(self.quote, Quote::Unknown(_))
            && if mode == Mode::Spend { self.fits() } else { !self.descriptor.rule.dry_run }
    }

    fn charge(&self) -> Charge {
        let Descriptor { rule, cost, .. } = &self.descriptor;
        let quota = self.descriptor.quota();
        Charge {
            rule: rule.name.clone(),
            key: self.descriptor.budget(),
            algorithm: quota.algorithm,
            rate: quota.rate,
            capacity: quota.capacity(1),
            cost: *cost,
            max_delay_ns: self.max_delay_ns,
            dry_run: rule.dry_run,
            known_remaining: if let Quote::Unknown(known) = self.quote { known } else { None },
        }
    }
}

/// A place in the queue of delayed requests.
struct Place<'a>(&'a AtomicUsize);

impl<'a> Place<'a> {
    fn take(queued: &'a AtomicUsize, max: usize) -> Option<Self> {
        queued.fetch_update(Relaxed, Relaxed, |count| (count < max).then_some(count + 1)).ok().map(|_| Self(queued))
    }
}

impl Drop for Place<'_> {
    fn drop(&mut self) {
        self.0.fetch_sub(1, Relaxed);
    }
}

/// A request's cases while the cluster is asked. What its local rules would spend is held, so that nobody else takes it.
struct Pending<'a> {
    gate: &'a Gate,
    cases: Vec<Case>,
    /// `Peek` for a request that is refused already. A shared budget may keep it waiting for longer.
    mode: Mode,
    address_ban: (u64, bool),
    asked_at: u64,
}

impl Pending<'_> {
    fn release(&mut self, state: &mut State) -> Vec<Case> {
        for case in self.cases.iter().filter(|case| self.mode == Mode::Spend && case.is_held()) {
            state
                .rules
                .get_mut(&case.descriptor.rule.name)
                .into_iter()
                .for_each(|budgets| budgets.release(&case.descriptor));
        }
        std::mem::take(&mut self.cases)
    }
}

impl Case {
    fn is_held(&self) -> bool {
        matches!(self.quote, Quote::Local(_)) && self.fits()
    }
}

impl Drop for Pending<'_> {
    fn drop(&mut self) {
        if !self.cases.is_empty() {
            self.release(&mut self.gate.state().0);
        }
    }
}

impl Gate {
    /// Returns when the request may go on, or is refused. `client` is None where the caller names no address.
    pub(super) async fn decide(
        self: &Arc<Self>,
        settings: &Settings,
        client: Option<IpAddr>,
        descriptors: Vec<Descriptor>,
    ) -> Decision {
        let delays =
            descriptors.iter().any(|descriptor| descriptor.rule.max_delay.is_some() && !descriptor.rule.dry_run);
        let place = delays.then(|| Place::take(&self.queued, settings.max_queue)).flatten();
        let (decision, news) = match self.open(settings, client, descriptors, place.is_some()) {
            Ok(concluded) => concluded,
            Err(pending) => self.ask_cluster(pending).await,
        };
        self.announce(news);
        if !decision.verdict.refuses() && decision.wait_ns > 0 {
            tokio::time::sleep(Duration::from_nanos(decision.wait_ns)).await;
        }
        decision
    }

    /// Concludes at once, unless it takes the cluster.
    fn open(
        &self,
        settings: &Settings,
        client: Option<IpAddr>,
        descriptors: Vec<Descriptor>,
        may_queue: bool,
    ) -> Result<(Decision, Vec<KeyNews>), Pending<'_>> {
        let client = client.filter(|&ip| !settings.allow.holds(ip));
        let is_denied = client.is_some_and(|ip| settings.deny.holds(ip));
        let (mut state, now) = self.state();
        let is_allowed = client.is_some_and(|ip| state.address_bans.allows(ip, now));
        let address_ban_ns = match client.map_or(0, |ip| state.address_bans.ban_left(ip, now)) {
            _ if is_allowed => 0,
            left if is_denied || left > ENDLESS_NS => ASK_AGAIN_NS,
            left => left,
        };

        let mut cases = Vec::with_capacity(descriptors.len());
        for descriptor in descriptors.into_iter().filter(|descriptor| !is_allowed || descriptor.address.is_none()) {
            let Some(budgets) = state.rules.get(&descriptor.rule.name) else { continue };
            let max_delay_ns =
                descriptor.rule.max_delay.filter(|_| may_queue || descriptor.rule.dry_run).map_or(0, |max| max.nanos());
            let quote = if descriptor.rule.shared && self.cluster.get().is_some() {
                let unknown = || Quote::Unknown(budgets.known_remaining(&descriptor, now));
                budgets.known_refusal(&descriptor, now, max_delay_ns).map_or_else(unknown, Quote::Remembered)
            } else {
                Quote::Local(budgets.wait_behind_held(&descriptor, now))
            };
            cases.push(Case {
                ban_ns: budgets.ban_left(&descriptor, now).max(address_ban_ns),
                descriptor,
                max_delay_ns,
                quote,
            });
        }

        let address_ban = (address_ban_ns, settings.dry_run);
        let refusing = cases.iter().find(|case| case.refuses());
        let mode = if refusing.is_some() { Mode::Peek } else { Mode::Spend };
        // The cluster answered for all of a request's budgets when it gave a refusal that is remembered.
        let mut is_worth_a_peek = |case: &Case| {
            let wait_ns = case.wait_ns().max(case.ban_ns);
            let budgets = state.rules.get_mut(&case.descriptor.rule.name);
            !matches!(case.quote, Quote::Remembered(_))
                && address_ban_ns != ASK_AGAIN_NS
                && budgets.is_some_and(|budgets| budgets.may_peek(&case.descriptor, now, wait_ns))
        };
        if !cases.iter().any(|case| case.needs_cluster(mode)) || refusing.is_some_and(|case| !is_worth_a_peek(case)) {
            return Ok(state.conclude(cases, address_ban, now));
        }
        for case in cases.iter().filter(|case| mode == Mode::Spend && case.is_held()) {
            state
                .rules
                .get_mut(&case.descriptor.rule.name)
                .into_iter()
                .for_each(|budgets| budgets.hold(&case.descriptor));
        }
        Err(Pending { gate: self, cases, mode, address_ban, asked_at: now })
    }

    async fn ask_cluster(self: &Arc<Self>, mut pending: Pending<'_>) -> (Decision, Vec<KeyNews>) {
        let mode = pending.mode;
        let shared = || pending.cases.iter().filter(|case| case.needs_cluster(mode));
        let reply = match self.cluster.get() {
            Some(cluster) => cluster.charge(shared().map(Case::charge).collect(), mode).await,
            None => Reply::Unavailable,
        };
        let mut answers = match reply {
            Reply::Answered(answers) => answers,
            Reply::Late(late) => {
                let (gate, cases, asked_at) = (self.clone(), Vec::from_iter(shared().cloned()), pending.asked_at);
                tokio::spawn(async move { gate.follow_late(&cases, late.await.unwrap_or_default(), asked_at) });
                Vec::new()
            }
            Reply::Unavailable => Vec::new(),
        }
        .into_iter();
        let (mut state, now) = self.state();
        let mut cases = pending.release(&mut state);
        for case in cases.iter_mut().filter(|case| case.fits() || case.needs_cluster(mode)) {
            let local = || {
                Quote::Local(
                    state.rules.get(&case.descriptor.rule.name).map_or(0, |all| all.wait(&case.descriptor, now)),
                )
            };
            case.quote = case.needs_cluster(mode).then(|| answers.next()).flatten().map_or_else(local, Quote::Cluster);
        }
        state.conclude(cases, pending.address_ban, now)
    }

    /// Learns from answers that came too late for their request, so that a slow store still stops a key's next ones.
    fn follow_late(&self, cases: &[Case], answers: Vec<Answer>, asked_at: u64) {
        let (mut state, now) = self.state();
        let answers = cases.iter().zip(answers.into_iter().map(|answer| answer.aged(now - asked_at)));
        // A budget that has been refilled since is no longer as low as its answer says.
        for (case, answer) in answers.filter(|(_, answer)| answer.refill_ns > 0) {
            let Some(budgets) = state.rules.get_mut(&case.descriptor.rule.name) else { continue };
            budgets.follow_cluster(&case.descriptor, now, answer, false);
            if answer.wait_ns > case.max_delay_ns {
                budgets.remember_refusal(&case.descriptor, now, answer);
            }
        }
    }
}

impl State {
    /// `address_ban` is what is left of a ban of the client as a whole, and whether that is only a dry run.
    fn conclude(&mut self, cases: Vec<Case>, address_ban: (u64, bool), now: u64) -> (Decision, Vec<KeyNews>) {
        let (verdict, wait_ns) = match address_ban {
            (0, _) => (Verdict::Pass, 0),
            (_, true) => (Verdict::WouldRefuse, 0),
            (left, false) => (Verdict::Banned, left),
        };
        let is_refused = verdict.refuses() || cases.iter().any(Case::refuses);
        let mut decision = Decision { verdict, wait_ns, outcomes: Vec::with_capacity(cases.len()) };
        let mut news = Vec::new();
        for case in cases {
            let settled = match case.fits() {
                true if is_refused => continue,
                true => self.admit(&case, now),
                false => self.refuse(&case, now, &mut news),
            };
            let Some((verdict, answer)) = settled else { continue };
            decision.verdict = decision.verdict.max(verdict);
            if !case.descriptor.rule.dry_run {
                decision.wait_ns = decision.wait_ns.max(answer.wait_ns);
            }
            decision.outcomes.push(Outcome { descriptor: case.descriptor, answer });
        }
        decision.verdict.count_in(&mut self.requests);
        (decision, news)
    }

    fn admit(&mut self, case: &Case, now: u64) -> Option<(Verdict, Answer)> {
        let budgets = self.rules.get_mut(&case.descriptor.rule.name)?;
        let answer = if let Quote::Cluster(answer) = case.quote {
            budgets.follow_cluster(&case.descriptor, now, answer, true);
            answer
        } else {
            budgets.spend(&case.descriptor, now, case.wait_ns())
        };
        let verdict = if answer.wait_ns == 0 || case.descriptor.rule.dry_run { Verdict::Pass } else { Verdict::Delay };
        verdict.count_in(&mut budgets.requests);
        Some((verdict, answer))
    }

    fn refuse(&mut self, case: &Case, now: u64, news: &mut Vec<KeyNews>) -> Option<(Verdict, Answer)> {
        let descriptor = &case.descriptor;
        let budgets = self.rules.get_mut(&descriptor.rule.name)?;
        let mut answer = match case.quote {
            Quote::Cluster(answer) => {
                budgets.follow_cluster(descriptor, now, answer, false);
                budgets.remember_refusal(descriptor, now, answer);
                answer
            }
            Quote::Remembered(answer) => answer,
            Quote::Local(_) | Quote::Unknown(_) => budgets.look(descriptor, now, case.wait_ns()),
        };
        let verdict = match case.ban_ns {
            _ if descriptor.rule.dry_run => Verdict::WouldRefuse,
            0 => Verdict::Refuse,
            _ => Verdict::Banned,
        };
        verdict.count_in(&mut budgets.requests);

        // Knocking during a ban does not lengthen it, and a queue that others have filled is no offence.
        let is_offence = case.ban_ns == 0 && case.wait_ns() > descriptor.rule.max_delay.map_or(0, |max| max.nanos());
        let mut ban_ns = case.ban_ns;
        if let Some(policy) = is_offence.then(|| budgets.strike(descriptor, now)).flatten() {
            let (length_ns, for_cluster) = self.ban(descriptor, policy, now);
            news.extend(for_cluster);
            ban_ns = length_ns;
        }
        answer.wait_ns = answer.wait_ns.saturating_sub(case.max_delay_ns).max(ban_ns);
        answer.reset_ns = answer.reset_ns.max(answer.wait_ns);
        if ban_ns > 0 {
            answer.remaining = 0;
        }
        Some((verdict, answer))
    }
}
