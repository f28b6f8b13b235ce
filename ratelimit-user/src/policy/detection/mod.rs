//! Finds attacks in sampled packets, and makes the rules that stop them. It has no clock and does no I/O, so the daemon
//! and `replay` share it.

mod attack;
mod baseline;
mod detector;
mod observation;
mod rule;
mod search;
mod signature;
#[cfg(test)]
mod tests;
mod traffic;
mod tunnels;

pub use self::{
    attack::{Attack, Mitigation},
    baseline::Baseline,
    detector::{Detector, MAX_KEPT, TICK, Terms, Time},
    observation::{Observation, Stretch},
    traffic::{Recent, Sender, Traffic},
};
