//! Stays connected to the store, and runs every exchange with it.

use std::{convert::Infallible, sync::Arc, time::Duration};

use anyhow::{Context, Result};
use tokio::{
    task::{JoinSet, block_in_place},
    time::{Instant, sleep, sleep_until, timeout},
};

use super::{
    bans, batch,
    config::{MemcachedServer, Redis, Store},
    connection::Connection,
    discovery,
    health::{explain, lock},
    memcached,
    node::Node,
    presence, query,
    resolver::Resolver,
    sentinel::Sentinels,
    server::Server,
    state::{Cluster, GRACE_PERIOD, briefly_until},
    timeouts::{RESPONSE_TIMEOUT, RETRY_EVERY},
};

const TIDY_EVERY: Duration = Duration::from_secs(5);
const REVIEW_EVERY: Duration = Duration::from_millis(500);
const LIST_MEMBERS_EVERY: Duration = Duration::from_secs(60);

impl Cluster {
    /// Starts sharing, in the background.
    pub fn join(self: &Arc<Self>, node: Arc<dyn Node>) {
        let (reviewing, mut tasks) = (self.clone(), lock(&self.tasks));
        tasks.spawn(async move {
            loop {
                sleep(REVIEW_EVERY).await;
                lock(&reviewing.health).review(&reviewing.counters, Instant::now().into());
            }
        });
        match &self.settings.store {
            Store::Redis(redis) => self.join_redis(redis, node, &mut tasks),
            Store::Memcached(addresses) => self.join_memcached(addresses, node, &mut tasks),
        }
    }

    fn join_redis(self: &Arc<Self>, redis: &Arc<Redis>, node: Arc<dyn Node>, tasks: &mut JoinSet<()>) {
        let (sharing, tidying, redis) = (self.clone(), self.clone(), redis.clone());
        tasks.spawn(async move { sharing.stay_connected(&redis, node).await });
        tasks.spawn(async move {
            loop {
                sleep(TIDY_EVERY).await;
                block_in_place(|| tidying.tidy());
            }
        });
    }

    fn join_memcached(self: &Arc<Self>, addresses: &[MemcachedServer], node: Arc<dyn Node>, tasks: &mut JoinSet<()>) {
        let server =
            |address: &MemcachedServer| Arc::new(memcached::Server::new(address.clone(), self.counters.clone()));
        let (servers, resolver) = (Vec::from_iter(addresses.iter().map(server)), Resolver::new(node));
        for (index, server) in servers.iter().cloned().enumerate() {
            let (cluster, resolver) = (self.clone(), resolver.clone());
            let report = move |state| match state {
                Ok(address) => lock(&cluster.health).found(index, address),
                Err(error) => lock(&cluster.health).lost(index, explain(&error)),
            };
            tasks.spawn(async move { server.stay_connected(&resolver, report).await });
        }
        let (sender, queries) = query::channel();
        *lock(&self.queries) = Some(sender);
        tasks.spawn(memcached::serve(servers, self.keys.clone(), self.settings.timeout + RESPONSE_TIMEOUT, queries));
    }

    /// False if one of its tasks has died.
    pub fn is_running(&self) -> bool {
        lock(&self.tasks).try_join_next().is_none()
    }

    /// Sends the last changes, if Redis is up, and takes the node off the list.
    pub async fn leave(&self) {
        briefly_until(|| lock(&self.connection).is_none() || self.backlog() == 0).await;
        let mut tasks = std::mem::take(&mut *lock(&self.tasks));
        let _ = timeout(GRACE_PERIOD, tasks.shutdown()).await;
        let Some(connection) = lock(&self.connection).take() else { return };
        let _ = timeout(GRACE_PERIOD, self.deregister(&connection)).await;
    }

    async fn stay_connected(self: &Arc<Self>, redis: &Arc<Redis>, node: Arc<dyn Node>) {
        let (resolver, mut spares) = (Resolver::new(node.clone()), Vec::new());
        let mut sentinels = redis.sentinel.as_ref().map(|sentinel| Sentinels::watch(redis, sentinel, &resolver));
        loop {
            let next_attempt = Instant::now() + RETRY_EVERY;
            let Err(error) = match &mut sentinels {
                Some(sentinels) => self.share_through_primary(redis, &resolver, &*node, sentinels).await,
                None => self.share_through_any(redis, &node, &mut spares).await,
            };
            (*lock(&self.connection), *lock(&self.queries)) = (None, None);
            lock(&self.health).lost(0, explain(&error));
            sleep_until(next_attempt).await;
        }
    }

    /// `spares` become the other members, if the server is part of a Redis Cluster.
    async fn share_through_any(
        self: &Arc<Self>,
        redis: &Arc<Redis>,
        node: &Arc<dyn Node>,
        spares: &mut Vec<Server>,
    ) -> Result<Infallible> {
        let (server, connection) = self.find(redis, &Resolver::new(node.clone()), spares).await?;
        let list_members = async {
            while let members @ [_, ..] = &discovery::members(&connection, &server).await[..] {
                *spares = members.into();
                sleep(LIST_MEMBERS_EVERY).await;
            }
            std::future::pending().await
        };
        tokio::select! {
            failed = self.share(&server, &connection, &**node) => failed.context(server.to_string()),
            never = list_members => never,
        }
    }

    async fn share_through_primary(
        self: &Arc<Self>,
        redis: &Redis,
        resolver: &Arc<Resolver>,
        node: &dyn Node,
        sentinels: &mut Sentinels,
    ) -> Result<Infallible> {
        let primary = sentinels.primary().await?;
        let server = &primary.server;
        let ended = tokio::select! {
            failed = async { self.share(server, &self.open(server, redis, resolver).await?, node).await } => failed,
            moved = sentinels.failover(&primary) => Err(moved),
        };
        ended.context(server.to_string())
    }

    /// Runs until Redis fails.
    async fn share(self: &Arc<Self>, server: &Server, connection: &Connection, node: &dyn Node) -> Result<Infallible> {
        batch::prepare(connection).await?;
        let mut cursor = bans::Cursor::default();
        let mut settled = self.exchange_bans(connection, node, &mut cursor).await?;
        // A task of its own, as this one blocks while it applies bans.
        let ((sender, queries), mut batches) = (query::channel(), JoinSet::new());
        batches.spawn(batch::serve(
            connection.clone(),
            self.keys.clone(),
            self.settings.timeout + RESPONSE_TIMEOUT,
            queries,
        ));
        (*lock(&self.connection), *lock(&self.queries)) = (Some(connection.clone()), Some(sender));
        lock(&self.health).found(0, server.to_string());

        let bans = async {
            loop {
                if settled {
                    sleep(bans::EVERY).await;
                }
                settled = self.exchange_bans(connection, node, &mut cursor).await?;
            }
        };
        let presence = async {
            loop {
                sleep(presence::EVERY).await;
                self.heartbeat(connection).await?;
            }
        };
        tokio::select! {
            failed = bans => failed,
            failed = presence => failed,
            failed = self.share_budgets(connection, node) => failed,
        }
    }
}
