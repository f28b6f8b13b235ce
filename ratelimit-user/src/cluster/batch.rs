//! Answers the gate's queries with Redis: one script for all that have come since the last.

use std::{sync::LazyLock, time::Duration};

use anyhow::{Result, ensure};
use redis::{Script, ScriptInvocation};
use tokio::{sync::mpsc::Receiver, task::JoinSet, time::timeout};

use super::{
    connection::{Connection, lua},
    keys::{Keys, meter},
    query::{self, Query},
};
use crate::policy::requests::{Answer, Charge, Mode};

/// Keeps a script to a millisecond or two.
const MAX_BATCH: usize = 128;
const MAX_IN_FLIGHT: usize = 32;
/// The longest that a batch waits for the one before it. A distant Redis thus costs one round trip, not two.
const HOLD: Duration = Duration::from_millis(1);

pub const CHARGE_SCRIPT: &str = lua!("charge");
static SCRIPT: LazyLock<Script> = LazyLock::new(|| Script::new(CHARGE_SCRIPT));

/// Gives `CHARGE_SCRIPT` its keys and arguments.
pub fn invocation<'a>(script: &'a Script, keys: &Keys, queries: &[(&[Charge], Mode)]) -> ScriptInvocation<'a> {
    let mut invocation = script.prepare_invoke();
    // With the start of their keys.
    let (mut known, mut key) = (Vec::<(_, String)>::new(), Vec::new());
    for &(charges, mode) in queries {
        for (place, charge) in (1..).zip(charges) {
            let Charge { rule, algorithm, rate, capacity, cost, max_delay_ns, dry_run, .. } = charge;
            let (meter, period) = (meter(*algorithm), rate.pace().period_ns.div_ceil(1000));
            let flags = (dry_run, mode == Mode::Spend, place == charges.len());
            let terms = (rule, (meter, rate.count, period, capacity, cost, max_delay_ns / 1000, flags));
            let index = known.iter().position(|(each, _)| *each == terms).unwrap_or(known.len());
            invocation.arg(index);
            if index == known.len() {
                invocation.arg(terms.1);
                known.push((terms, keys.budget("gate", *dry_run, rule, meter, "")));
            }
            key.clear();
            key.extend_from_slice(known[index].1.as_bytes());
            key.extend_from_slice(&charge.key.hex());
            invocation.key(&key[..]);
        }
    }
    invocation
}

/// Saves the first requests two round trips each.
pub async fn prepare(connection: &Connection) -> Result<()> {
    connection.command(redis::cmd("SCRIPT").arg("LOAD").arg(CHARGE_SCRIPT)).await
}

/// `time_limit` is how long Redis may take over a batch.
pub async fn serve(connection: Connection, keys: Keys, time_limit: Duration, mut queries: Receiver<Query>) {
    let (mut in_flight, mut batch) = (JoinSet::new(), Vec::new());
    while queries.recv_many(&mut batch, MAX_BATCH).await > 0 {
        let (connection, batch) = (connection.clone(), std::mem::take(&mut batch));
        let script = invocation(&SCRIPT, &keys, &Vec::from_iter(batch.iter().map(|each| (&*each.charges, each.mode))));
        in_flight.spawn(async move {
            let answers = connection.run_within(time_limit, &script).await.and_then(|numbers| split(numbers, &batch));
            query::answer_all(batch, answers);
        });
        if queries.len() < MAX_BATCH {
            let _ = timeout(HOLD, async { while in_flight.join_next().await.is_some() {} }).await;
        }
        if in_flight.len() >= MAX_IN_FLIGHT {
            in_flight.join_next().await;
        }
    }
}

/// The answers in what the script returns.
pub fn answers(packed: &[u8]) -> impl ExactSizeIterator<Item = Answer> {
    packed.as_chunks::<8>().0.as_chunks().0.iter().map(|numbers| {
        let [wait, remaining, refill, reset] = numbers.map(|bytes| f64::from_le_bytes(bytes) as u64);
        let [wait_ns, refill_ns, reset_ns] = [wait, refill, reset].map(|micros| micros.saturating_mul(1000));
        Answer { wait_ns, remaining, refill_ns, reset_ns }
    })
}

fn split(packed: Vec<u8>, batch: &[Query]) -> Result<Vec<Vec<Answer>>> {
    let mut answers = answers(&packed);
    ensure!(
        answers.len() == batch.iter().map(|query| query.charges.len()).sum::<usize>(),
        "the answer is for other charges"
    );
    Ok(batch.iter().map(|query| answers.by_ref().take(query.charges.len()).collect()).collect())
}
