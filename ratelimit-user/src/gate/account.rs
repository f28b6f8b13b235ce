//! One key's budget in the gate: a meter, and the queue of requests that wait for it.

use ratelimit_common::limit::{Limit, Request};

use crate::policy::{Meter, requests::Answer};

/// A delayed request is spent at once, as of the time of its turn, and no later request goes before it. So the meter's
/// time never runs backwards, and every algorithm can queue.
#[derive(Clone, Debug)]
pub struct Account {
    meter: Meter,
    last_turn: u64,
}

impl Account {
    pub fn fresh(limit: &Limit) -> Self {
        Self { meter: Meter::fresh(limit), last_turn: 0 }
    }

    /// Nanoseconds until the request's turn. A cost above the capacity never has one, and gets `u64::MAX`.
    pub fn wait(&self, request: &Request) -> u64 {
        let start = request.now.max(self.last_turn);
        self.meter.wait(&Request { now: start, ..*request }).map_or(u64::MAX, |wait| start - request.now + wait)
    }

    /// Spends a request whose turn is `wait` from now.
    pub fn spend(&mut self, request: &Request, wait: u64) {
        self.last_turn = self.last_turn.max(request.now.saturating_add(wait));
        self.meter.spend(&Request { now: self.last_turn, ..*request });
    }

    pub fn remaining(&self, limit: &Limit, now: u64) -> u64 {
        if now < self.last_turn { 0 } else { self.meter.remaining(limit, now) }
    }

    pub fn answer(&self, limit: &Limit, now: u64, wait_ns: u64) -> Answer {
        let reset_ns = self.wait(&Request { limit, now, cost: limit.capacity });
        Answer { wait_ns, remaining: self.remaining(limit, now), reset_ns }
    }

    /// What it holds beyond its own size.
    pub fn heap_bytes(&self) -> usize {
        if let Meter::Log(times) = &self.meter { times.capacity() * size_of::<u64>() } else { 0 }
    }
}
