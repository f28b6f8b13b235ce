//! Requests that get no decision.

use std::{sync::Arc, time::Duration};

/// Why a request got no decision. Its text never holds a key.
#[derive(Debug)]
pub enum Fault {
    Malformed(String),
    CostTooLarge { rule: Arc<str>, cost: u64, capacity: u64 },
    UnknownRule(String),
    UnknownRoute,
    NotPost,
    Stranger,
    TooLarge(usize),
    TooSlow(Duration),
}
