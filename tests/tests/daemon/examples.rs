//! The shipped configs do what their comments say.

use ratelimit_tests::{
    frames::{fragment, from},
    run,
    simulated::Limiter,
};

use crate::{A, B};

fn example(name: &str) -> Limiter {
    let path = format!("{}/../ratelimit-user/dist/examples/{name}.toml", env!("CARGO_MANIFEST_DIR"));
    let checked = run(&format!("check --config {path}"));
    assert!(!checked.stderr.contains("rule"), "{checked:#?}");
    checked.ok();
    Limiter::new(&std::fs::read_to_string(path).unwrap())
}

#[test]
fn web() {
    let limiter = example("web");
    assert_eq!(limiter.passed(&from(A).syn(443), 500), 100);
    assert_eq!(limiter.passed(&from(A).udp(443), 1000), 1000);
    assert_eq!(limiter.passed(&from(A).port(11211).udp(443), 1), 0);
    assert_eq!(limiter.passed(&from(A).port(123).udp(443), 1), 0);
    assert_eq!(limiter.passed(&from(B).syn(22), 100), 5);
    assert_eq!(limiter.passed(&from(B).syn(443), 1), 1, "SYNs alone ban nobody");
    assert_eq!(limiter.passed(&from("192.0.2.10").syn(22), 100), 100);
}

#[test]
fn dns() {
    let limiter = example("dns");
    assert_eq!([A, B].map(|source| limiter.passed(&from(source).udp(53), 150)), [150, 50]);
    assert_eq!(limiter.passed(&from("2001:db8:53::1").udp(53), 30_000), 20_000);
    assert_eq!(limiter.passed(&from(A).syn(53), 300), 200);
    assert_eq!(limiter.rule(&fragment(&from(A).udp(53), 8)), "fragments");
}

#[test]
fn game() {
    let limiter = example("game");
    assert_eq!(limiter.passed(&from(A).udp(27020), 1000), 300);
    assert_eq!(limiter.passed(&from(B).port(123).udp(27020), 1), 0);
    assert_eq!(limiter.passed(&from(B).port(123).udp(123), 1), 1, "the host's own clock is still set");
    assert_eq!(limiter.passed(&from(B).syn(27015), 9), 5);
    assert_eq!(limiter.passed(&from(B).icmp(8, 0), 9), 1);
}
