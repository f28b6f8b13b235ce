//! The path of a packet, from the parser to its verdict.

use crate::{
    Action, Host, Now, Path, Reason, Verdict,
    ban::{self, BanStatus},
    budgets,
    challenge::{self, Outcome},
    exempt::{self, Origin},
    flows, fragments,
    layout::{Features, NO_RULE_SLOT, Rule},
    matching,
    packet::{Fragment, Packet},
    passed, source,
    tables::{RuleSet, class},
};

pub const MAX_EXTRA_RULES: usize = 16;

/// The full path, which also follows fragments.
#[inline(always)]
pub fn receive<'a>(host: impl Host<'a>, packet: &mut Packet, now: Now) -> Verdict {
    let follows = host.features().has(Features::FOLLOW_FRAGMENTS.with(Features::FLOWS));
    if follows && packet.fragment == Fragment::Later {
        fragments::follow(host, packet, now);
    }
    let verdict = screen(host, Path::Full, packet, now).unwrap_or(Verdict::new(Reason::NoRule, NO_RULE_SLOT, false));
    learn(host, Path::Full, packet, verdict, now);
    if follows && packet.fragment == Fragment::First && !verdict.reason.refuses() {
        fragments::remember(host, packet, verdict.reason == Reason::Outbound, now);
    }
    verdict
}

/// The short path: decides a packet, charges whatever it spends, and hands the verdict to `finish`. None if it gives up.
#[inline(always)]
pub fn decide_usual<'a, T>(
    host: impl Host<'a>,
    packet: &Packet,
    now: Now,
    finish: impl FnOnce(Verdict) -> T,
) -> Option<T> {
    let verdict = screen(host, Path::Short, packet, now)?;
    // The commonest reasons each get a copy of the rest, in which the action and the counter's place are constants.
    macro_rules! finish {
        ($reason:expr) => {{
            let may_be_dry = host.features().has(Features::DRY_RUN.with(Features::DRY_RULES));
            let verdict = Verdict::new($reason, verdict.slot, may_be_dry && !verdict.drops());
            learn(host, Path::Short, packet, verdict, now);
            finish(verdict)
        }};
    }
    Some(match verdict.reason {
        Reason::OverLimit => finish!(Reason::OverLimit),
        Reason::WithinLimit => finish!(Reason::WithinLimit),
        Reason::NewSource => finish!(Reason::NewSource),
        Reason::TotalLimit => finish!(Reason::TotalLimit),
        other => finish!(other),
    })
}

#[inline(always)]
fn learn<'a>(host: impl Host<'a>, path: Path, packet: &Packet, verdict: Verdict, now: Now) {
    if host.features().has(Features::FLOWS.with(Features::REGULARS))
        && !verdict.drops()
        && verdict.reason != Reason::Outbound
    {
        passed::record(host, path, packet, verdict, now);
    }
}

/// The steps that go before the rules, in the order of docs/packets.md.
#[inline(always)]
fn screen<'a>(host: impl Host<'a>, path: Path, packet: &Packet, now: Now) -> Option<Verdict> {
    let features = host.features();
    let without_rule = |reason| Some(Verdict::new(reason, NO_RULE_SLOT, features.has(Features::DRY_RUN)));

    if features.has(Features::DEADLINE) && !now.is_before(host, host.config().deadline) {
        return without_rule(Reason::NoRule);
    }
    if exempt::is_candidate(host, packet) {
        path.full()?;
        if let Some(reason) = exempt::reason(host, packet, now) {
            return without_rule(reason);
        }
    }

    let class = matching::source_class(host, packet);
    if class == class::ALLOWED {
        return without_rule(Reason::Allowed);
    }
    let refusal = if class == class::DENIED { Reason::Denied } else { Reason::Banned };
    match ban::status(host, path, packet, now)? {
        BanStatus::Allowed => return without_rule(Reason::Allowed),
        BanStatus::BannedByOperator => return without_rule(refusal),
        BanStatus::BannedByRule => {
            return without_rule(if flows::is_spared(host, path, packet, now) { Reason::Outbound } else { refusal });
        }
        BanStatus::Ordinary if flows::is_spared(host, path, packet, now) => {
            return without_rule(Reason::Outbound);
        }
        BanStatus::Ordinary if class == class::DENIED => return without_rule(Reason::Denied),
        BanStatus::Ordinary => {}
    }
    if challenge::may_be_answer(host, packet, now) {
        path.full()?;
        if host.take_reset(packet, now) && !host.is_established(packet, now) {
            return without_rule(Reason::Challenged);
        }
    }
    apply_rules(host, path, packet, matching::candidates(host, packet, class), now)
}

/// The first rule that matches, and then for a stranger the extra ones and an automatic one.
#[inline(always)]
fn apply_rules<'a>(host: impl Host<'a>, path: Path, packet: &Packet, candidates: RuleSet, now: Now) -> Option<Verdict> {
    let features = host.features();
    let first = matching::first_rule(host, path, packet, candidates, now)?;
    let mut extra =
        RuleSet(if features.has(Features::EXTRA_RULES) { host.config().extra_rules } else { [0; 2] }).and(candidates);
    let mut automatic =
        features.has(Features::AUTO).then(|| matching::automatic_rule(host, path, packet, now)).flatten();
    // The short path must give up now if at all, as the first rule may charge something.
    if !extra.is_empty() || automatic.is_some_and(|rule| rule.challenge != 0) {
        path.full()?;
    }
    if !extra.is_empty() || automatic.is_some() {
        match exempt::origin(host, path, packet, now)? {
            Origin::Stranger => {}
            Origin::Tunnel => automatic = None,
            Origin::Established => (extra, automatic) = (RuleSet([0; 2]), None),
        }
    }

    let mut run = Run { verdict: Verdict::new(Reason::NoRule, NO_RULE_SLOT, false), is_proven: false };
    match first {
        Err(Reason::NoRule) => {}
        Err(reason) => return Some(Verdict::new(reason, NO_RULE_SLOT, false)),
        Ok(index) => {
            let rule = host.rule(index);
            if features.has(Features::CHALLENGES) && rule.challenge != 0 {
                path.full()?;
            }
            let reason =
                if path == Path::Full { host.apply(packet, rule, now) } else { apply(host, path, packet, rule, now)? };
            run.step(host, path, packet, rule, reason, now);
            if !features.has(Features::EXTRA_RULES.with(Features::AUTO))
                || reason == Reason::PassAction
                || run.verdict.drops()
            {
                return Some(run.verdict);
            }
        }
    }
    if path == Path::Full && features.has(Features::EXTRA_RULES) {
        for _ in 0..MAX_EXTRA_RULES {
            run.verdict = host.blur(run.verdict);
            let Some(index) = matching::first_of(host, packet, extra, now) else { break };
            let rule = host.rule(index);
            run.step(host, path, packet, rule, host.apply(packet, rule, now), now);
            if run.verdict.drops() {
                return Some(run.verdict);
            }
            extra = extra.after(index);
        }
    }
    if let Some(rule) = automatic {
        let is_served = budgets::take_automatic(host, path, packet, rule, now);
        run.step(host, path, packet, rule, if is_served { Reason::WithinLimit } else { Reason::TotalLimit }, now);
    }
    Some(run.verdict)
}

/// A packet's way through the rules. It is counted under the first that refuses it, or else the first that it met.
struct Run {
    verdict: Verdict,
    is_proven: bool,
}

impl Run {
    #[inline(always)]
    fn step<'a>(&mut self, host: impl Host<'a>, path: Path, packet: &Packet, rule: &Rule, reason: Reason, now: Now) {
        let features = host.features();
        let dry_run = features.has(Features::DRY_RUN) || (features.has(Features::DRY_RULES) && rule.dry_run != 0);
        let mut verdict = Verdict::new(reason, rule.slot, dry_run);
        if path == Path::Full
            && features.has(Features::REPLIES)
            && rule.challenge != 0
            && challenge::answers(reason)
            && !dry_run
        {
            match host.challenge(packet, rule, self.is_proven, now) {
                Outcome::Refused => {}
                Outcome::Reply => (verdict.reason, verdict.action) = (Reason::Challenged, Action::Reply),
                Outcome::Admitted => {
                    (verdict, self.is_proven) = (Verdict::new(Reason::WithinLimit, rule.slot, false), true)
                }
            }
        }
        if self.verdict.reason == Reason::NoRule
            || verdict.drops()
            || (verdict.reason.refuses() && !self.verdict.reason.refuses())
        {
            self.verdict = verdict;
        }
    }
}

/// The body of [`Host::apply`].
#[inline(always)]
pub fn apply_fully<'a>(host: impl Host<'a>, packet: &Packet, rule: &Rule, now: Now) -> Reason {
    apply(host, Path::Full, packet, rule, now).unwrap_or(Reason::WithinLimit)
}

#[inline(always)]
fn apply<'a>(host: impl Host<'a>, path: Path, packet: &Packet, rule: &Rule, now: Now) -> Option<Reason> {
    let features = host.features();
    if features.has(Features::ACTIONS) && rule.action != Rule::LIMIT {
        return match rule.action {
            Rule::PASS => Some(Reason::PassAction),
            Rule::DROP => Some(Reason::DropAction),
            _ => path.full().map(|()| host.take_shared(packet, rule, true, now)),
        };
    }
    // Only within its own rule: anywhere else, a ban that passes packets would be a way round the other rules.
    if features.has(Features::DRY_RULES) && rule.dry_run != 0 && rule.ban.is_on() {
        path.full()?;
        if ban::is_banned_in_dry_run(host, packet, rule, now) {
            return Some(Reason::Banned);
        }
    }
    source::limit(host, path, packet, rule, now)
}
