//! Joins the gate to the policy and the book.

use std::{net::IpAddr, sync::Arc};

use anyhow::{Context, Result};
use tokio::net::TcpListener;
use tracing::info;

use super::{Core, Settings};
use crate::{
    gate::{self, AddressBans, Gate},
    kernel,
    observe::Listing,
    units::Prefix,
};

/// Connections wait in the listener's queue until `serve`.
pub fn open(settings: &Settings) -> Result<Option<(Arc<Gate>, TcpListener)>> {
    let Some(address) = settings.gate.as_ref().map(|gate| gate.listen) else { return Ok(None) };
    let listener = gate::listen(address)
        .with_context(|| format!("the gate cannot listen on {address} (choose another `listen` in [gate])"))?;
    Ok(Some((Arc::new(Gate::new(listener.local_addr()?, kernel::now)), listener)))
}

impl Core {
    /// Enters the gate's new bans in the book, and shows the gate the book if that has changed.
    pub(super) fn sync_gate(&mut self) {
        let Some(gate) = &self.gate else { return };
        for (source, ban, rule) in gate.take_new_bans() {
            self.book.impose_for_gate(source, ban, &rule);
        }
        if gate.standing_revision() != Some(self.book.revision) {
            let mut standing = AddressBans::as_of(self.book.revision);
            self.book.copy_to(&mut standing);
            gate.set_standing(standing);
        }
    }

    /// The book's, then the bans of addresses that only the gate holds.
    pub(super) fn all_bans(&self) -> Vec<Listing> {
        self.book.bans().chain(self.gate.iter().flat_map(|gate| gate.rule_bans())).collect()
    }

    pub(super) fn lift_in_gate(&self, source: Prefix) -> Vec<Prefix> {
        self.gate.as_ref().map(|gate| gate.lift_addresses(source)).unwrap_or_default()
    }

    pub(super) fn explain_gate(&self, ip: IpAddr) -> Vec<String> {
        self.gate.as_ref().map(|gate| gate.explain(ip)).unwrap_or_default()
    }

    /// What a daemon with no interfaces has to do as it stops, too.
    pub(super) fn finish_gate(&mut self, totals: &mut Vec<String>) -> Result<()> {
        self.sync_gate();
        let Some(gate) = &self.gate else { return Ok(()) };
        totals.push(format!("gate totals: {}", gate.snapshot().0.requests));
        if self.limiter.is_none() { self.book.save_unsaved() } else { Ok(()) }
    }
}

pub fn serve((gate, listener): (Arc<Gate>, TcpListener)) {
    info!("the gate is at http://{}", gate.address());
    tokio::spawn(gate::serve(gate, listener));
}
