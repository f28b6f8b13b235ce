//! The gate's shared decisions: one script for each request.

use std::sync::{LazyLock, atomic::Ordering::Relaxed};

use anyhow::{Result, bail, ensure};
use ratelimit_common::limit::Algorithm;
use redis::{Script, ScriptInvocation};
use tokio::time::{Instant, timeout_at};

use super::{
    connection::{Connection, PATIENCE, lua, within},
    keys::Keys,
    state::{Cluster, lock},
};
use crate::policy::requests::{self, Answer, Answers, Charge, KeyNews, Mode};

pub const CHARGE_SCRIPT: &str = lua!("charge");
static SCRIPT: LazyLock<Script> = LazyLock::new(|| Script::new(CHARGE_SCRIPT));

/// Gives `CHARGE_SCRIPT` its keys and arguments.
pub fn invocation<'a>(script: &'a Script, keys: &Keys, charges: &[Charge]) -> ScriptInvocation<'a> {
    let mut invocation = script.prepare_invoke();
    for Charge { rule, key, algorithm, rate, capacity, cost, max_delay_ns, dry_run } in charges {
        let meter = match algorithm.arithmetic() {
            Algorithm::TokenBucket => "bucket",
            Algorithm::FixedWindow => "fixed",
            Algorithm::SlidingWindow => "sliding",
            Algorithm::SlidingLog => "log",
        };
        let period = rate.pace().period_ns.div_ceil(1000);
        invocation.key(keys.budget("gate", *dry_run, rule, meter, key));
        invocation.arg((meter, rate.count, period, capacity, cost, max_delay_ns / 1000, dry_run));
    }
    invocation
}

/// Saves the first requests two round trips each.
pub async fn prepare(connection: &Connection) -> Result<()> {
    connection.command(redis::cmd("SCRIPT").arg("LOAD").arg(CHARGE_SCRIPT)).await
}

impl Cluster {
    /// None while the node is alone.
    async fn decide(&self, charges: &[Charge], mode: Mode) -> Result<Option<Vec<Answer>>> {
        let grace = self.settings.timeout / 8;
        let deadline = Instant::now() + self.settings.timeout - grace;
        if lock(&self.connection).is_none() {
            let _ = timeout_at(deadline, self.started()).await;
        }
        let Some(connection) = lock(&self.connection).clone() else { return Ok(None) };
        let mut script = invocation(&SCRIPT, &self.keys, charges);
        script.arg((mode == Mode::Peek).then_some("peek"));
        let patience = self.settings.timeout + PATIENCE;
        let mut call = Box::pin(async move { connection.run_within::<Vec<(u64, u64, u64)>>(patience, &script).await });
        let answers = match timeout_at(deadline, &mut call).await {
            Ok(answers) => answers?,
            // If it was this process that stalled, the answer is there and needs only a moment to be read.
            Err(_) => match within(grace, &mut call).await {
                Ok(answers) => answers?,
                Err(_) => {
                    // So that what the gate now admits alone is still taken from the fleet's budget.
                    tokio::spawn(call);
                    bail!("no answer within {:?}", self.settings.timeout)
                }
            },
        };
        ensure!(answers.len() == charges.len(), "the answer is for other charges");
        let answer = |(wait, remaining, reset): (u64, u64, u64)| Answer {
            wait_ns: wait.saturating_mul(1000),
            remaining,
            reset_ns: reset.saturating_mul(1000),
        };
        Ok(Some(answers.into_iter().map(answer).collect()))
    }
}

impl requests::Cluster for Cluster {
    fn charge<'a>(&'a self, charges: &'a [Charge], mode: Mode) -> Answers<'a> {
        Box::pin(async move {
            let answers = self.decide(charges, mode).await;
            let answers = answers.inspect_err(|error| lock(&self.health).lapsed(|| self.explain(error))).ok().flatten();
            let counters = &self.counters;
            if answers.is_some() { &counters.shared_decisions } else { &counters.local_decisions }
                .fetch_add(1, Relaxed);
            answers
        })
    }

    fn announce(&self, news: KeyNews) {
        self.publish([news.into()]);
    }
}
