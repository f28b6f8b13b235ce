//! Runs scripts and commands on one connection to Redis.

use std::{
    sync::{Arc, atomic::Ordering::Relaxed},
    time::Duration,
};

use anyhow::{Result, anyhow};
use redis::{FromRedisValue, ScriptInvocation, aio::MultiplexedConnection};
use tokio::time::timeout;

use super::health::Counters;

/// A server that takes longer than this to answer counts as lost.
pub const PATIENCE: Duration = Duration::from_secs(1);
/// Looking up a name, and the TCP, TLS and login round trips.
pub const CONNECT_PATIENCE: Duration = Duration::from_secs(2);
pub const RETRY_EVERY: Duration = Duration::from_millis(250);

/// The text of a script in `scripts/`. Each returns how much junk it met, then its answer.
macro_rules! lua {
    ($name:literal) => {
        concat!(include_str!("scripts/prelude.lua"), include_str!(concat!("scripts/", $name, ".lua")))
    };
}
pub(super) use lua;

#[derive(Clone)]
pub struct Connection {
    pub redis: MultiplexedConnection,
    pub counters: Arc<Counters>,
}

impl Connection {
    pub async fn run<T: FromRedisValue>(&self, script: &ScriptInvocation<'_>) -> Result<T> {
        self.run_within(PATIENCE, script).await
    }

    pub async fn run_within<T: FromRedisValue>(&self, patience: Duration, script: &ScriptInvocation<'_>) -> Result<T> {
        self.counters.calls.fetch_add(1, Relaxed);
        let (junk, answer) = within(patience, script.invoke_async(&mut self.redis.clone())).await??;
        self.counters.junk.fetch_add(junk, Relaxed);
        Ok(answer)
    }

    pub async fn command<T: FromRedisValue>(&self, command: &redis::Cmd) -> Result<T> {
        self.counters.calls.fetch_add(1, Relaxed);
        Ok(within(PATIENCE, command.query_async(&mut self.redis.clone())).await??)
    }
}

pub async fn within<T>(patience: Duration, work: impl Future<Output = T>) -> Result<T> {
    timeout(patience, work).await.map_err(|_| anyhow!("no answer within {patience:?}"))
}
