//! `subnet_rate` and `total_rate`.

use ratelimit_common::Reason;
use ratelimit_tests::{
    flood::{Flood, cpus, on_cpus},
    frames::udp,
    internet::Family,
    simulated::SECOND,
};

use crate::{A, B, rule};

#[test]
fn a_subnet_shares_one_budget_however_modest_its_members() {
    let limiter = rule("rate = '10/s'; subnet_rate = '100/s'");
    let v4 = |subnet, host| format!("10.0.{subnet}.{host}");
    let v6 = |subnet, host| format!("2001:db8:{subnet}:{host}::1");
    for address in [&v4 as &dyn Fn(u8, u8) -> String, &v6] {
        let botnet = || (0..50).map(|host| limiter.passed(&udp(address(1, host)), 5)).sum::<u64>();
        assert_eq!(botnet(), 100);
        assert_eq!(limiter.reason(&udp(address(1, 99))), Reason::SubnetLimit);
        assert_eq!(limiter.passed(&udp(address(2, 0)), 20), 10);
        limiter.wait(SECOND / 2);
        assert_eq!(botnet(), 50);
    }
}

#[test]
fn all_sources_share_the_total_on_all_cpus() {
    let limiter = rule("rate = '1000/s'; total_rate = '5000/s'");
    let flood = Flood::new(limiter.program(), "10.0.0.0/22");
    for second in 1..=3 {
        on_cpus(&cpus(), || flood.send(10_000));
        // Heavy senders leave less than an eighth of a second's worth to light ones.
        let left = second * 5000 - limiter.count(|verdict| !verdict.drops());
        assert!(left < 5000 / 8, "{left}");
        assert_eq!(
            (0..1000).filter(|&n| limiter.passes(&udp(Family::V6.forged(second << 10 | n)))).count() as u64,
            left
        );
        assert_eq!(limiter.reason(&udp(A)), Reason::TotalLimit);
        limiter.wait(SECOND);
    }
}

#[test]
fn a_refused_packet_spends_no_budget() {
    for algorithm in ["token-bucket", "sliding-window", "sliding-log"] {
        let limiter =
            rule(&format!("rate = '10/h'; algorithm = '{algorithm}'; subnet_rate = '15/s'; total_rate = '20/s'"));
        assert_eq!(limiter.passed(&udp(A), 5000), 10, "{algorithm}");
        assert_eq!(limiter.passed(&udp(B), 5000), 5, "the offender left the subnet the rest");
        assert_eq!(limiter.passed(&udp("10.0.0.1"), 5000), 5, "and the subnet left the total the rest");
        limiter.wait(SECOND);
        assert_eq!([B, "10.0.0.1"].map(|source| limiter.passed(&udp(source), 50)), [5, 5], "their own were untouched");
    }
}
