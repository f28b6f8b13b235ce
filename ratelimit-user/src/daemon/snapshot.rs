//! Names the optional parts of a snapshot.

use std::fmt;

use serde::{Deserialize, Serialize};

use crate::{
    cluster, gate,
    observe::{self, Families, Metrics},
};

pub type Snapshot = observe::Snapshot<Parts, gate::RuleStatus>;
pub type Rule = observe::Rule<gate::RuleStatus>;
pub type Top = observe::Top<Snapshot>;

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Parts {
    pub gate: Option<gate::Status>,
    pub cluster: Option<cluster::Status>,
}

impl Parts {
    /// Their lines of `status`.
    pub fn lines(&self, rules: &[Rule]) -> Vec<String> {
        let Self { gate, cluster } = self;
        gate.iter().flat_map(|gate| gate.lines(rules)).chain(cluster.iter().flat_map(cluster::Status::lines)).collect()
    }
}

impl Metrics for Snapshot {
    fn encode(&self, out: &mut Families) -> fmt::Result {
        let Parts { gate, cluster } = &self.parts;
        self.own_metrics(out)?;
        gate.iter().try_for_each(|gate| gate.metrics(&self.rules, out))?;
        cluster.iter().try_for_each(|cluster| cluster.metrics(out))
    }
}
