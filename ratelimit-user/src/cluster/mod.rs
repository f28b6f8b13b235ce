//! One ban list and one budget over many nodes, through Redis. The manual calls those nodes a fleet.
//!
//! Everything here runs in the background, but for the gate's decisions. A node never needs Redis to enforce.

mod bans;
mod budgets;
mod config;
mod connection;
mod describe;
mod discovery;
mod entry;
mod health;
mod keys;
mod node;
mod presence;
mod replica;
mod requests;
mod session;
mod state;
mod status;

pub use self::{
    config::Section,
    describe::warnings,
    entry::{BanTerms, Change, Subject},
    keys::Keys,
    node::{Budget, Node, Spender},
    replica::Journal,
    requests::{CHARGE_SCRIPT, invocation},
    state::Cluster,
    status::Status,
};
