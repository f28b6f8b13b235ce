//! Whether the node is sharing, for the log, `status` and the metrics.

use std::{
    sync::atomic::AtomicU64,
    time::{Duration, Instant},
};

use tracing::{info, warn};

use super::status::Member;

const COMPLAIN_EVERY: Duration = Duration::from_secs(60);
/// Longer than it takes to find that Redis is lost, which has a line of its own.
const COMPLAIN_AFTER: Duration = Duration::from_secs(2);

#[derive(Default)]
pub struct Counters {
    pub calls: AtomicU64,
    pub junk: AtomicU64,
    /// Requests that Redis decided, and those that it should have.
    pub shared_decisions: AtomicU64,
    pub local_decisions: AtomicU64,
}

#[derive(Default)]
pub enum State {
    #[default]
    Starting,
    /// Through this server.
    Sharing(String),
    /// For this reason.
    Alone(String),
}

#[derive(Default)]
pub struct Health {
    pub state: State,
    pub members: Vec<Member>,
    pub outages: u64,
    /// The first request since the last complaint that Redis failed while it was up.
    lapse: Option<(Instant, String)>,
    complained: Option<Instant>,
}

impl Health {
    pub fn found(&mut self, server: String) {
        let again = if matches!(self.state, State::Alone(_)) { "has resumed" } else { "has begun" };
        info!("sharing with the fleet {again}, through Redis at {server}");
        (self.state, self.lapse) = (State::Sharing(server), None);
    }

    pub fn lost(&mut self, why: String) {
        if !matches!(self.state, State::Alone(_)) {
            warn!("Redis is unavailable ({why}): enforcing locally until it is back");
            self.outages += 1;
        }
        self.state = State::Alone(why);
        self.members.clear();
    }

    pub fn lapsed(&mut self, why: impl FnOnce() -> String) {
        self.lapse.get_or_insert_with(|| (Instant::now(), why()));
    }

    pub fn complain_of_lapses(&mut self) {
        let quiet = self.complained.is_none_or(|last| last.elapsed() >= COMPLAIN_EVERY);
        if let Some((_, why)) = self.lapse.take_if(|(since, _)| quiet && since.elapsed() >= COMPLAIN_AFTER) {
            warn!("Redis is up, but the gate had to decide some requests locally ({why})");
            self.complained = Some(Instant::now());
        }
    }
}
