//! Finds the server that holds a fleet's keys.
//!
//! All the keys are in one slot. So a Redis Cluster needs one plain connection too, to that slot's primary, and every
//! kind of fault has the same cure: look for the server again.

use std::{collections::BTreeSet, sync::Arc};

use anyhow::{Context, Result};
use redis::{FromRedisValue, RedisError, Value};
use tokio::task::JoinSet;

use super::{config::Redis, connection::Connection, resolver::Resolver, server::Server, state::Cluster};

/// Other members of a Redis Cluster to ask when the known ones are gone.
const MAX_SPARES: usize = 16;

/// The members of a Redis Cluster that `server` knows, or none if it is not part of one.
pub async fn members(connection: &Connection, server: &Server) -> Vec<Server> {
    let ranges: Vec<Vec<Value>> = connection.command(redis::cmd("CLUSTER").arg("SLOTS")).await.unwrap_or_default();
    let member = |fields: Value| {
        let [host, port, ..] = fields.as_sequence()? else { return None };
        Some((String::from_redis_value_ref(host).unwrap_or_default(), u16::from_redis_value_ref(port).ok()?))
    };
    let members: BTreeSet<_> =
        ranges.into_iter().flat_map(|range| range.into_iter().skip(2)).flat_map(member).collect();
    members.iter().take(MAX_SPARES).map(|(host, port)| server.referral(host, *port)).collect()
}

impl Cluster {
    /// Asks every known server at once, as any of them may be frozen, and takes the first that accepts a write.
    pub(super) async fn find(
        self: &Arc<Self>,
        redis: &Arc<Redis>,
        resolver: &Arc<Resolver>,
        spares: &[Server],
    ) -> Result<(Server, Connection)> {
        let configured = Vec::from_iter(redis.servers.iter().map(Server::from));
        let mut attempts = JoinSet::new();
        for server in configured.iter().chain(spares.iter().filter(|spare| !configured.contains(spare))).cloned() {
            let (cluster, redis, resolver) = (self.clone(), redis.clone(), resolver.clone());
            attempts.spawn(async move { cluster.follow(server, &redis, &resolver).await });
        }
        let mut failure = None;
        while let Some(attempt) = attempts.join_next().await {
            match attempt? {
                Ok(found) => return Ok(found),
                Err(error) => _ = failure.get_or_insert(error),
            }
        }
        Err(failure.context("there is no server")?)
    }

    async fn follow(
        &self,
        mut server: Server,
        redis: &Redis,
        resolver: &Arc<Resolver>,
    ) -> Result<(Server, Connection)> {
        let mut opened = self.open(&server, redis, resolver).await;
        let redirect = opened.as_ref().err().and_then(|error| error.downcast_ref::<RedisError>()?.redirect_node());
        if let Some((address, _)) = redirect {
            let (host, port) = address.rsplit_once(':').context("a redirection names no port")?;
            server = server.referral(host, port.parse()?);
            opened = self.open(&server, redis, resolver).await;
        }
        let connection = opened.with_context(|| server.to_string())?;
        Ok((server, connection))
    }

    /// Fails unless the server accepts a write.
    pub(super) async fn open(&self, server: &Server, redis: &Redis, resolver: &Arc<Resolver>) -> Result<Connection> {
        let redis = server.connect(redis, &redis.login, resolver).await?;
        let connection = Connection { redis, counters: self.counters.clone() };
        self.heartbeat(&connection).await?;
        Ok(connection)
    }
}
