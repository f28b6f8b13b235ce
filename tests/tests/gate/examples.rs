//! The shipped configs do what their comments say.

use std::time::Instant;

use jsonwebtoken::{Algorithm, EncodingKey};
use ratelimit_tests::{Daemon, Sandbox, sh};

use crate::{
    bans,
    config::bearer,
    http::{Answer, check, passed},
    shipped,
};

/// Runs a copy of an example, with `files` in place of its own.
pub fn start_example(sandbox: &Sandbox, name: &str, interface: &str, files: &[(&str, &str)]) -> Daemon {
    sh(&format!("cp {}/{name}* {}", shipped("examples").display(), sandbox.path("").display()));
    files.iter().for_each(|(name, text)| drop(sandbox.write(name, text)));
    let config = std::fs::read_to_string(shipped(&format!("examples/{name}.toml"))).unwrap();
    crate::start(sandbox, &config.replace("eth0", interface))
}

/// Asserts that `count` pass before the first refusal, and no more than the time taken can have refilled.
#[track_caller]
fn allows(count: usize, period_seconds: f64, ask: impl Fn(usize) -> Answer) {
    let begun = Instant::now();
    let passed = (0..count * 20).position(|n| ask(n).status == 429).expect("one is refused");
    let refilled = (begun.elapsed().as_secs_f64() * count as f64 / period_seconds) as usize;
    assert!((count..=count + refilled).contains(&passed), "{passed} passed");
}

#[test]
fn the_api_example_has_its_five_throttles() {
    let sandbox = Sandbox::enter();
    sandbox.idle_interface("d0");
    let _daemon =
        start_example(&sandbox, "api", "d0", &[("api-jwt.secret", "s3cret\n"), ("api-premium.keys", "gold\n")]);
    let roaming = |n: usize| format!("2001:db8:{n:x}::1");

    allows(300, 300.0, |_| check("192.0.2.1", "GET /", &[]));
    let preflight = ["Origin: https://app.example", "Access-Control-Request-Method: PUT"];
    allows(300, 300.0, |_| check("192.0.2.1", "OPTIONS /", &preflight));
    allows(1000, 3600.0, |n| check(&roaming(n), "GET /api/items", &["X-API-Key: a"]));
    assert_eq!(check("192.0.2.2", "GET /about", &["X-API-Key: a"]).status, 200);
    let premium = check("192.0.2.2", "GET /api/items", &["X-API-Key: gold"]);
    assert!(premium.header("ratelimit-policy").unwrap().contains(r#""api-key";q=10000;w=3600"#));
    let user = bearer(Algorithm::HS256, &EncodingKey::from_secret(b"s3cret"), "u");
    allows(100, 60.0, |n| check(&roaming(n), "GET /", &[&user]));
    allows(5, 20.0, |_| check("192.0.2.3", "POST /login", &[]));
    assert_eq!(check("192.0.2.3", "GET /login", &[]).status, 200);
    allows(10, 3600.0, |_| check("192.0.2.4", "GET /api/export", &["X-API-Key: b"]));
    allows(2, 3600.0, |_| check("192.0.2.4", "GET /api/export", &["X-API-Key: c", "X-Request-Cost: 250"]));
}

#[test]
fn the_cdn_example_bans_a_visitor_and_never_limits_its_edge() {
    let sandbox = Sandbox::enter();
    let edge = sandbox.peer(0);
    let daemon = start_example(&sandbox, "cdn", "d0", &[("cdn-edges.txt", &edge.address().to_string())]);
    let _nginx = crate::proxies::nginx(&sandbox, None);
    let site = format!("{}:80", edge.server());
    edge.run(|| {
        let via_edge = |visitor: &str, request| {
            crate::http::send(&site, request, &[&format!("X-Forwarded-For: 192.0.2.99, {visitor}")], "")
        };
        assert_eq!(passed(20, |_| via_edge("203.0.113.1", "POST /login")), 5);
        assert_eq!(via_edge("203.0.113.1", "POST /login").json()["error"], "banned");
        assert_eq!(passed(320, |n| via_edge(&format!("2001:db8:f:{n:x}::1"), "POST /login")), 320);
        // Such as the CDN's own health checks.
        assert_eq!(passed(320, |_| crate::http::send(&site, "POST /login", &[], "")), 320);
    });
    assert_eq!(bans(&daemon), ["203.0.113.1: gate rule login (that rule only)"]);
    assert_eq!(daemon.count(&[("verdict", "drop")]), 0);
    assert!(daemon.count(&[("reason", "allowed")]) > 2000);
    daemon.run("unban 203.0.113.1").ok();
    assert_eq!(bans(&daemon).len(), 0);
}
