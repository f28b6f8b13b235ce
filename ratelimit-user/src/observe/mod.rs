//! What the daemon shows of itself: the snapshot, and the metrics that are made from it.

mod connections;
mod metrics;
mod server;
mod snapshot;
mod verdict;

pub use self::{
    connections::Connections,
    metrics::{Families, Metrics},
    server::{DEFAULT_ADDRESS, serve},
    snapshot::{
        Bans, Counter, Defence, Interface, Listing, Lists, Offender, Reloads, Rule, Snapshot, Sources, Store, Top,
        Totals,
    },
    verdict::{Reason, Verdict},
};
