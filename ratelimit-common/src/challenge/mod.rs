//! Answers a refused SYN or DNS query in a way that only the true owner of its address can use.
//!
//! A SYN gets a SYN-ACK whose acknowledgement is wrong, and holds a cookie. A real client resets that and sends its SYN
//! again, which is then *vouched for*. But any live host resets a SYN-ACK that it did not ask for, so a forger can have
//! the owner vouch. Such attempts therefore have a bucket of their own. When that is empty, the next is *probed* with a
//! correct ACK, which a connecting client ignores and any other host resets. If no reset comes, it is *confirmed*.

mod attempts;
mod cookie;
mod dns;
pub mod reply;

use self::attempts::Attempts;
use crate::{
    Host, Now, Reason, Word, ban,
    budgets::Budget,
    layout::{Features, Rule},
    limit::{Request, token_bucket},
    packet::{Packet, RST, TCP},
    tables::MAX_RULES,
};

const SOURCES: usize = 1 << 16;
/// A proof is timed in these bits, in units of 2 to this power nanoseconds, 17 ms.
const PROOF_TIME: u64 = (1 << 36) - 1;
const PROOF_TIME_SHIFT: u32 = 24;

/// Host-wide and pinned, where a policy needs it.
#[cfg_attr(not(target_arch = "bpf"), derive(bytemuck::Zeroable))]
#[repr(C)]
pub struct Challenges {
    sources: [ProvenSource; SOURCES],
    /// `proven_total_rate`, by slot.
    totals: [Budget; 2 * MAX_RULES],
    attempts: Attempts,
    /// For `explain`: the high bits of a client's key, and when it last got in by a proof.
    proven: [Word; SOURCES],
}

/// Three token buckets at the rule's rate. Forged packets can touch only the first.
#[cfg_attr(not(target_arch = "bpf"), derive(bytemuck::Zeroable))]
#[repr(C)]
struct ProvenSource {
    key: Word,
    vouched: Word,
    confirmed: Word,
    /// Every handshake that the source completes spends this, into debt.
    completed: Word,
    strikes: Word,
}

impl Challenges {
    /// Nanoseconds since this client got in by a proof. None if it never has, or another has taken its place.
    pub fn proven_ago(&self, key: u64, now: u64) -> Option<u64> {
        let word = self.proven[key as usize % SOURCES].get();
        (word != 0 && word ^ key <= PROOF_TIME).then(|| now.saturating_sub((word & PROOF_TIME) << PROOF_TIME_SHIFT))
    }
}

/// What becomes of a refused packet.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(u32)]
pub enum Outcome {
    Refused,
    Reply,
    Admitted,
}

/// How sure it is that an attempt is real. The number is how far back that puts it in a shared budget.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Proof {
    Confirmed = 0,
    Vouched = 2,
    Retried = 4,
}

/// The body of [`Host::challenge`]. `is_proven` if an earlier rule has admitted this packet as such.
#[inline(always)]
pub fn challenge<'a>(host: impl Host<'a>, packet: &Packet, rule: &Rule, is_proven: bool, now: Now) -> Outcome {
    let or_refused = |is_done: bool, outcome| if is_done { outcome } else { Outcome::Refused };
    if !packet.is_connection_attempt() {
        return or_refused(dns::is_query(host, packet) && reply::is_allowed(host, packet, now), Outcome::Reply);
    }
    let attempts = &host.challenges().attempts;
    let attempt = attempts::key(host, packet);
    let proof = match attempts.probed_for(attempt, packet, now) {
        _ if is_proven => Some(Proof::Vouched),
        Some(age) if age >= attempts::CONFIRMED_AFTER => Some(Proof::Confirmed),
        Some(_) => return Outcome::Refused,
        None if attempts.take_reset(attempt, packet, now) => Some(Proof::Vouched),
        None if rule.admits_retries != 0 && attempts.is_retry(attempt, packet, now) => Some(Proof::Retried),
        None => None,
    };
    if let Some(proof) = proof {
        if admits(host, packet, rule, proof as u64, now) {
            attempts.end_probe(attempt, packet.words[0]);
            return Outcome::Admitted;
        }
        if (proof != Proof::Retried && strike_if_over(host, packet, rule)) || proof == Proof::Confirmed {
            return Outcome::Refused;
        }
    }
    if !reply::is_allowed(host, packet, now) {
        let may_pass = rule.admits_retries != 0 && proof.is_none();
        return or_refused(may_pass && admits(host, packet, rule, Proof::Retried as u64, now), Outcome::Admitted);
    }
    if proof == Some(Proof::Vouched) {
        attempts.begin_probe(attempt, packet, now);
    }
    Outcome::Reply
}

#[inline(always)]
fn source<'a>(host: impl Host<'a>, packet: &Packet, rule: &Rule) -> &'a ProvenSource {
    let key = packet.client.key(&rule.keying);
    let source = &host.challenges().sources[key as usize % SOURCES];
    if source.key.get() != key {
        source.key.set(key);
        for word in [&source.vouched, &source.confirmed, &source.completed, &source.strikes] {
            word.set(0);
        }
    }
    source
}

/// Inlined, as one more call would not fit the stack on Linux 6.1.
#[inline(always)]
fn admits<'a>(host: impl Host<'a>, packet: &Packet, rule: &Rule, proof: u64, now: Now) -> bool {
    if rule.proven.capacity != 0 {
        let (source, clock, cost) = (source(host, packet, rule), host.clock(), rule.proven.cost(packet, rule.cost));
        let is_confirmed = proof == Proof::Confirmed as u64;
        if is_confirmed && token_bucket::balance(&rule.proven, source.completed.get(), clock) < cost as i64 {
            return false;
        }
        let word = if is_confirmed { &source.confirmed } else { &source.vouched };
        if !token_bucket::spend(host, &rule.proven, word, clock, cost) {
            return false;
        }
    }
    let client = packet.client.key(&host.config().client_keying);
    let is_admitted = rule.proven_total.capacity == 0 || {
        // Its load is that of its proven attempts, which forged packets do not add to.
        let rank = host.rank(client, !rule.slot, now).behind(proof);
        let budget = &host.challenges().totals[rule.slot as usize % (2 * MAX_RULES)];
        host.serve(&rule.proven_total, budget, rank, rule.proven_total.cost(packet, rule.cost), now)
    };
    if is_admitted && proof != Proof::Retried as u64 {
        let word = client & !PROOF_TIME | now.earliest >> PROOF_TIME_SHIFT & PROOF_TIME;
        host.challenges().proven[client as usize % SOURCES].set(word);
    }
    is_admitted
}

/// Whether completed handshakes show the source to be over its rate. Only then does a refusal count towards a ban.
#[inline(always)]
fn strike_if_over<'a>(host: impl Host<'a>, packet: &Packet, rule: &Rule) -> bool {
    if rule.proven.capacity == 0 {
        return false;
    }
    let (source, clock) = (source(host, packet, rule), host.clock());
    let is_over = token_bucket::balance(&rule.proven, source.completed.get(), clock) < 0;
    if is_over && rule.ban.is_on() {
        ban::punish(host, packet, rule, &source.strikes, clock);
    }
    is_over
}

/// For the packet that completes a handshake whose SYN this rule passed.
#[inline(never)]
pub(crate) fn completed<'a>(host: impl Host<'a>, packet: &Packet, rule: &Rule) {
    if rule.challenge != 0 && rule.proven.capacity != 0 {
        let request = Request { limit: &rule.proven, now: host.clock(), cost: rule.proven.cost(packet, rule.cost) };
        host.draw(&request, &source(host, packet, rule).completed, rule.proven.capacity as i64);
        strike_if_over(host, packet, rule);
    }
}

/// Whether the packet is a reset, and a challenge may be waiting for one.
#[inline(always)]
pub(crate) fn may_be_answer<'a>(host: impl Host<'a>, packet: &Packet, now: Now) -> bool {
    host.features().has(Features::REPLIES)
        && packet.protocol == TCP
        && packet.tcp_flags & RST != 0
        && now.earliest < host.cache().controls.challenged_at.get() + cookie::LIFETIME_NS
}

/// The body of [`Host::take_reset`]. True if the reset answers a challenge or a probe.
#[inline(always)]
pub fn take_reset<'a>(host: impl Host<'a>, packet: &Packet, now: Now) -> bool {
    let (attempts, attempt, sequence) = (&host.challenges().attempts, attempts::key(host, packet), packet.words[0]);
    if attempts.end_probe(attempt, sequence.wrapping_sub(1)) {
        return true;
    }
    let is_valid = cookie::is_valid(host, packet, now);
    if is_valid {
        attempts.note_reset(attempt, sequence, now);
    }
    is_valid
}

/// The reasons that a challenge stands in for.
#[inline(always)]
pub(crate) fn answers(reason: Reason) -> bool {
    use Reason::*;
    matches!(reason, OverLimit | NewSource | SubnetLimit | TotalLimit | DestinationLimit)
}
