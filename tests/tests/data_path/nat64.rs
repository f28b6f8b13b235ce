//! Clients behind a NAT64 translator are told apart by their IPv4 part.

use ratelimit_common::Reason;
use ratelimit_tests::{frames::udp, simulated::Limiter};

use crate::rule;

#[test]
fn each_has_its_own_bucket_which_is_that_of_its_ipv4_address() {
    let limiter = rule("rate = '10/h'");
    assert!((1..=50).all(|host| limiter.passed(&udp(format!("64:ff9b::203.0.113.{host}")), 12) == 10));
    assert_eq!(limiter.reason(&udp("203.0.113.50")), Reason::OverLimit);
    // The rest of that /64 is not NAT64.
    assert_eq!(["64:ff9b::1:0:1", "64:ff9b::2:0:1"].map(|source| limiter.passed(&udp(source), 8)), [8, 2]);
}

#[test]
fn a_ban_takes_only_the_one_client() {
    let limiter = rule("rate = '1/h'; ban = { after = 1, for = '1h' }");
    assert_eq!(limiter.passed(&udp("64:ff9b::203.0.113.1"), 2), 1);
    let reasons = ["64:ff9b::203.0.113.1", "203.0.113.1", "64:ff9b::203.0.113.2"].map(|ip| limiter.reason(&udp(ip)));
    assert_eq!(reasons, [Reason::Banned, Reason::Banned, Reason::WithinLimit]);
}

#[test]
fn lists_name_it_by_either_address() {
    let limiter = Limiter::new("rate = '1/h'\ndeny = ['203.0.113.1', '64:ff9b::203.0.113.2']\nallow = '203.0.113.3'");
    let reasons = [1, 2, 3, 4].map(|host| limiter.reason(&udp(format!("64:ff9b::203.0.113.{host}"))));
    assert_eq!(reasons, [Reason::Denied, Reason::Denied, Reason::Allowed, Reason::WithinLimit]);
}
