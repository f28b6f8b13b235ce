//! Attacks: how they are shown, and what `--auto` does about them.
//!
//! The threshold and the floods are a tenth of the real ones, so that many can run at once. The benchmark has them whole.

mod floods;
mod harmless;
mod reports;

use ratelimit_tests::{Daemon, PATIENCE, internet::Family, trial::Scene};

const THRESHOLD: f64 = 1000.0;
const RATE: u32 = 3000;

fn scene(family: Family) -> Scene {
    Scene::enter(family, PATIENCE / 20)
}

fn start(flags: &str) -> Daemon {
    Daemon::start(&format!("--iface tap0 --attack-threshold {THRESHOLD}/s {flags}"))
}
