//! Bans start, double, end and are forgiven in the kernel alone.

use ratelimit_common::{Reason, ban::Override};
use ratelimit_tests::{
    flood::Flood,
    frames::{from, udp},
    simulated::{Limiter, SECOND},
};

use crate::{A, B, V6};

const SSH: &str = "allow = '10.9.9.9'\nrule = [{ name = 'ssh', ports = 22, rate = '2/s', ban = { after = 3, for = '2s', max = '10s' } }]";

/// Earns a ban, and returns how many whole seconds it lasts.
fn offend(limiter: &Limiter, source: &str) -> u64 {
    assert_eq!(limiter.passed(&from(source).syn(22), 4), 2);
    assert_eq!(limiter.reason(&udp(source)), Reason::NoRule, "two refusals are not three");
    assert_eq!(limiter.reason(&from(source).syn(22)), Reason::OverLimit);
    (0..).find(|_| limiter.reason(&udp(source)) != Reason::Banned || (limiter.wait(SECOND), false).1).unwrap()
}

#[test]
fn a_ban_covers_all_traffic_doubles_up_to_its_maximum_and_is_forgiven() {
    let limiter = Limiter::new(SSH);
    for source in [A, V6] {
        assert_eq!([(); 5].map(|()| offend(&limiter, source)), [2, 4, 8, 10, 10]);
        limiter.wait(9 * SECOND);
        assert_eq!(offend(&limiter, source), 10);
        limiter.wait(10 * SECOND);
        assert_eq!(offend(&limiter, source), 2);
    }
}

#[test]
fn refusals_count_only_within_one_period_and_against_their_own_source() {
    let limiter = Limiter::new(SSH);
    for _ in 0..5 {
        assert_eq!([A, B].map(|source| limiter.passed(&from(source).syn(22), 4)), [2, 2]);
        limiter.wait(SECOND + SECOND / 100);
    }
    limiter.passed(&from(V6).syn(22), 9);
    assert_eq!(limiter.reason(&udp("2001:db8:1::ffff")), Reason::Banned, "the rule's source is a /64");
    assert_eq!(limiter.reason(&udp("2001:db8:1:1::1")), Reason::NoRule);
    assert_eq!(limiter.passed(&from("10.9.9.9").syn(22), 50), 50);
    assert_eq!(limiter.kernel.automatic_bans().all().unwrap().len(), 1);
}

#[test]
fn a_rule_in_a_dry_run_bans_nobody() {
    let limiter = Limiter::new(&SSH.replace("ports = 22,", "ports = 22, dry_run = true,"));
    assert_eq!(limiter.passed(&from(A).syn(22), 50), 50);
    let verdict = limiter.verdict(&from(A).syn(22));
    assert_eq!((verdict.reason, verdict.name()), (Reason::Banned, "would_drop"));
    assert_eq!(limiter.reason(&udp(A)), Reason::NoRule);
}

#[test]
fn the_operators_entries_nest_and_end_and_allowing_beats_everything() {
    let limiter = Limiter::new(&format!("deny = '10.1.2.4'\n{SSH}"));
    let mut overrides = limiter.kernel.manual_entries().unwrap();
    let after = |seconds| limiter.now() + seconds * SECOND;
    let mut set = |prefix: &str, allowed_until, banned_until| {
        overrides.set_all([(prefix.parse().unwrap(), Override { allowed_until, banned_until })]).unwrap();
    };
    set("10.0.0.0/8", 0, after(10));
    set("10.1.2.3", 0, after(2));
    set("10.1.2.4/30", after(5), 0);
    set("2001:db8::/29", 0, u64::MAX);
    let reasons =
        || ["10.1.2.3", "10.1.2.4", "10.1.2.5", "10.9.9.9", "11.0.0.0"].map(|source| limiter.reason(&udp(source)));
    use Reason::*;
    assert_eq!(reasons(), [Banned, Allowed, Allowed, Allowed, NoRule]);
    limiter.wait(5 * SECOND);
    assert_eq!(reasons(), [Banned, Denied, Banned, Allowed, NoRule]);
    limiter.wait(5 * SECOND);
    assert_eq!(reasons(), [NoRule, Denied, NoRule, Allowed, NoRule]);
    assert_eq!(["2001:dbf::1", "2001:dc0::1"].map(|source| limiter.reason(&udp(source))), [Banned, NoRule]);
}

#[test]
fn slow_a_full_table_of_bans_pushes_out_neither_an_operators_nor_an_older_one() {
    let limiter = Limiter::new("rule = [{ name = 'all', rate = '1/h', ban = { after = 1, for = '1h' } }]");
    let ban = Override { allowed_until: 0, banned_until: u64::MAX };
    limiter.kernel.manual_entries().unwrap().set_all([(B.parse().unwrap(), ban)]).unwrap();
    limiter.passed(&udp(A), 2);
    let flood = Flood::repeating(limiter.program(), "2000::/3", 4);
    for _ in 0..10 {
        flood.send(40_000);
        limiter.wait(SECOND);
    }
    assert!(limiter.kernel.state().bans_missed.word.get() > 0);
    assert_eq!([A, B].map(|source| limiter.reason(&udp(source))), [Reason::Banned; 2]);
}
