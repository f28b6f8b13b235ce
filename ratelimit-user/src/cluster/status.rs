//! The fleet, as one node sees it.

use std::fmt;

use serde::{Deserialize, Serialize};

use crate::{observe::Families, units::join};

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Status {
    pub connected: bool,
    /// The address of the server in use, or else why there is none.
    pub redis: Option<String>,
    pub error: Option<String>,
    pub node: Member,
    /// Those that are alive, with this one. Empty while Redis is unavailable.
    pub nodes: Vec<Member>,
    pub outages: u64,
    /// Bans and liftings made here that Redis does not have yet.
    pub unsent_bans: u64,
    pub calls: u64,
    /// Values in Redis that made no sense, and were skipped.
    pub junk: u64,
    /// Requests under shared gate rules that Redis decided, and that the node had to.
    pub shared_decisions: u64,
    pub local_decisions: u64,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Member {
    pub name: String,
    /// New with every start.
    pub id: String,
    pub version: String,
}

impl Status {
    /// Its lines of `status`.
    pub fn lines(&self) -> Vec<String> {
        let state = match (&self.redis, &self.error) {
            (Some(server), _) => format!("sharing through Redis at {server}"),
            (None, why) => format!("ALONE, as Redis is unavailable ({})", why.as_deref().unwrap_or_default()),
        };
        let notes = [(self.unsent_bans, "changes to bans unsent"), (self.junk, "junk values skipped")];
        let notes = notes.iter().filter(|(count, _)| *count > 0).map(|(count, what)| format!("; {count} {what}"));
        let name = |node: &Member| format!("{}{}", node.name, if *node == self.node { " (this one)" } else { "" });
        let mut lines = vec![format!("{:<11} {state}{}", "fleet", notes.collect::<String>())];
        if self.connected {
            lines.push(format!("{:<11} {} live: {}", "nodes", self.nodes.len(), join(self.nodes.iter().map(name))));
        }
        lines
    }

    pub fn metrics(&self, out: &mut Families) -> fmt::Result {
        out.gauge("cluster_connected", "0 while the node enforces alone, without Redis.", self.connected.into())?;
        out.counter("cluster_outages", "Times that Redis became unavailable.", self.outages)?;
        out.gauge("cluster_nodes", "Live nodes, with this one.", self.nodes.len() as u64)?;
        out.gauge("cluster_unsent_bans", "Bans and liftings that Redis does not have yet.", self.unsent_bans)?;
        out.counter("cluster_calls", "Scripts and commands sent to Redis.", self.calls)?;
        out.counter("cluster_junk", "Values in Redis that made no sense, and were skipped.", self.junk)?;
        let decisions = [("redis", self.shared_decisions), ("node", self.local_decisions)];
        out.counters(
            "cluster_gate_decisions",
            "Requests that needed Redis, by who decided them.",
            decisions.map(|(by, count)| (vec![("by", by)], count)),
        )
    }
}
