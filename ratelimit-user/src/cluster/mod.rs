//! One ban list and one budget over many nodes, through Redis. The manual calls those nodes a fleet.
//! Memcached can take its place, for the budgets of gate rules alone.
//!
//! Everything here runs in the background, but for the gate's decisions. A node never needs its store to enforce.

mod bans;
mod batch;
mod budgets;
mod config;
mod connection;
mod describe;
mod discovery;
mod entry;
mod health;
mod journal;
mod keys;
mod memcached;
mod node;
mod presence;
mod query;
mod replica;
mod requests;
mod resolver;
mod sentinel;
mod server;
mod session;
mod state;
mod status;
mod timeouts;

pub use self::{
    batch::{CHARGE_SCRIPT, answers, invocation},
    config::Section,
    describe::warnings,
    entry::{BanTerms, Change, Subject},
    journal::JournalFile,
    keys::Keys,
    node::{Budget, Node, Spender},
    state::Cluster,
    status::Status,
};
