//! What the tests, the benchmark and the demo share. Everything here needs root, and panics on failure.
//!
//! A test starts with [`Sandbox::enter`], after which its thread, and all that it starts, has a network and a `/run`,
//! `/var/lib` and bpffs of its own. They vanish with the thread, however the test ends.

pub mod fleet;
pub mod flood;
pub mod frames;
pub mod internet;
pub mod memcached;
pub mod mmdb;
mod process;
pub mod release;
mod sandbox;
pub mod simulated;
pub mod tcp;
pub mod tracer;
pub mod web;

use std::time::{Duration, Instant};

pub use self::{
    process::{Daemon, Outcome, Process, Program, binary, http_get, ratelimit, run, sh},
    sandbox::{Peer, Sandbox},
};

/// Generous, as the machine may be busy or emulated. Only a failing test waits this long.
pub const PATIENCE: Duration = Duration::from_secs(120);

#[track_caller]
pub fn eventually(what: &str, mut holds: impl FnMut() -> bool) {
    let start = Instant::now();
    while !holds() {
        assert!(start.elapsed() < PATIENCE, "gave up waiting until {what}");
        std::thread::sleep(Duration::from_millis(20));
    }
}

/// The same numbers on every run, unless `RATELIMIT_TEST_SEED` asks for others.
pub fn rng() -> fastrand::Rng {
    fastrand::Rng::with_seed(
        std::env::var("RATELIMIT_TEST_SEED").map_or(1, |seed| seed.parse().expect("a seed is a number")),
    )
}
