//! Finds the server that holds a fleet's keys.
//!
//! All the keys are in one slot. So a Redis Cluster needs one plain connection too, to that slot's primary, and every
//! kind of fault has the same cure: look for the server again.

use std::{
    collections::BTreeSet,
    net::SocketAddr,
    sync::{Arc, Mutex},
    time::Duration,
};

use anyhow::{Context, Result};
use redis::{
    AsyncConnectionConfig, ConnectionAddr, FromRedisValue, RedisError, RedisFuture, Value, io::AsyncDNSResolver,
};
use tokio::task::{JoinSet, block_in_place};

use super::{
    connection::{Connection, within},
    node::Node,
    state::{Cluster, lock},
};

/// Looking up a name, and the TCP, TLS and login round trips.
const CONNECT_PATIENCE: Duration = Duration::from_secs(2);
/// Other members of a Redis Cluster to ask when the known ones are gone.
const MAX_SPARES: usize = 16;

/// Lets a server's packets through the limiter before the first of them can arrive.
#[derive(Clone)]
struct Resolver {
    node: Arc<dyn Node>,
    resolved: Arc<Mutex<BTreeSet<SocketAddr>>>,
}

impl AsyncDNSResolver for Resolver {
    fn resolve<'a, 'b: 'a>(
        &'a self,
        host: &'b str,
        port: u16,
    ) -> RedisFuture<'a, Box<dyn Iterator<Item = SocketAddr> + Send + 'a>> {
        Box::pin(async move {
            let addresses: Vec<_> = tokio::net::lookup_host((host, port)).await?.collect();
            block_in_place(|| {
                let mut resolved = lock(&self.resolved);
                resolved.extend(&addresses);
                self.node.exempt(&resolved);
            });
            Ok(Box::new(addresses.into_iter()) as Box<dyn Iterator<Item = _> + Send>)
        })
    }
}

/// A server like `other`, at another address. Redis leaves out the host when it is that of `other`.
fn beside(other: &ConnectionAddr, host: &str, port: u16) -> ConnectionAddr {
    let or = |same: &str| if matches!(host, "" | "?") { same } else { host }.to_owned();
    match other {
        ConnectionAddr::TcpTls { host, .. } => {
            ConnectionAddr::TcpTls { host: or(host), port, insecure: false, tls_params: None }
        }
        ConnectionAddr::Tcp(host, _) => ConnectionAddr::Tcp(or(host), port),
        _ => ConnectionAddr::Tcp(or("localhost"), port),
    }
}

/// The members of a Redis Cluster that `server` knows, or none if it is not part of one.
pub async fn members(connection: &Connection, server: &ConnectionAddr) -> Vec<ConnectionAddr> {
    let ranges: Vec<Vec<Value>> = connection.command(redis::cmd("CLUSTER").arg("SLOTS")).await.unwrap_or_default();
    let member = |fields: Value| {
        let [host, port, ..] = fields.as_sequence()? else { return None };
        Some((String::from_redis_value_ref(host).unwrap_or_default(), u16::from_redis_value_ref(port).ok()?))
    };
    let members: BTreeSet<_> =
        ranges.into_iter().flat_map(|range| range.into_iter().skip(2)).flat_map(member).collect();
    members.iter().take(MAX_SPARES).map(|(host, port)| beside(server, host, *port)).collect()
}

impl Cluster {
    /// Asks every known server at once, as any of them may be frozen, and takes the first that accepts a write.
    pub(super) async fn find(
        self: &Arc<Self>,
        node: &Arc<dyn Node>,
        spares: &[ConnectionAddr],
    ) -> Result<(ConnectionAddr, Connection)> {
        let resolver = Resolver { node: node.clone(), resolved: Arc::default() };
        let configured = &self.settings.servers;
        let mut attempts = JoinSet::new();
        for server in configured.iter().chain(spares.iter().filter(|spare| !configured.contains(spare))).cloned() {
            let (cluster, resolver) = (self.clone(), resolver.clone());
            attempts.spawn(async move { cluster.follow(server, resolver).await });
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

    async fn follow(&self, mut server: ConnectionAddr, resolver: Resolver) -> Result<(ConnectionAddr, Connection)> {
        let mut opened = self.open(&server, resolver.clone()).await;
        let redirect = opened.as_ref().err().and_then(|error| error.downcast_ref::<RedisError>()?.redirect_node());
        if let Some((address, _)) = redirect {
            let (host, port) = address.rsplit_once(':').context("a redirection names no port")?;
            server = beside(&server, host, port.parse()?);
            opened = self.open(&server, resolver).await;
        }
        let connection = opened.with_context(|| server.to_string())?;
        Ok((server, connection))
    }

    async fn open(&self, server: &ConnectionAddr, resolver: Resolver) -> Result<Connection> {
        let client = block_in_place(|| self.settings.client(server.clone())).map_err(anyhow::Error::msg)?;
        let config = AsyncConnectionConfig::new()
            .set_connection_timeout(None)
            .set_response_timeout(None)
            .set_dns_resolver(resolver);
        let redis = within(CONNECT_PATIENCE, client.get_multiplexed_async_connection_with_config(&config)).await??;
        let connection = Connection { redis, counters: self.counters.clone() };
        self.attend(&connection).await?;
        Ok(connection)
    }
}
