//! What the daemon shows of itself: the snapshot, and the metrics that are made from it.

mod metrics;
mod server;
mod snapshot;
mod verdict;

pub use self::{
    metrics::{Families, Metrics},
    server::{DEFAULT_ADDRESS, serve},
    snapshot::{
        Bans, Counter, Defence, Interface, Listing, Lists, Offender, Reloads, Rule, Snapshot, Sources, Top, Totals,
    },
    verdict::{Reason, Verdict},
};
