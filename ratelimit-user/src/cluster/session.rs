//! Stays connected to Redis, and runs every exchange over that connection.

use std::{sync::Arc, time::Duration};

use anyhow::Result;
use redis::ConnectionAddr;
use tokio::{
    task::block_in_place,
    time::{sleep, timeout},
};

use super::{
    bans,
    connection::Connection,
    discovery,
    node::Node,
    presence, requests,
    state::{COURTESY, Cluster, briefly_until, lock},
};

const RETRY_EVERY: Duration = Duration::from_millis(250);
const TIDY_EVERY: Duration = Duration::from_secs(5);
const LIST_MEMBERS_EVERY: Duration = Duration::from_secs(60);

impl Cluster {
    /// Starts sharing, in the background.
    pub fn join(self: &Arc<Self>, node: Arc<dyn Node>) {
        let (sharing, tidying, mut tasks) = (self.clone(), self.clone(), lock(&self.tasks));
        tasks.spawn(async move { sharing.stay_connected(node).await });
        tasks.spawn(async move {
            loop {
                sleep(TIDY_EVERY).await;
                block_in_place(|| tidying.tidy());
            }
        });
    }

    /// Sends the last changes, if Redis is up, and takes the node off the list.
    pub async fn leave(&self) {
        briefly_until(|| lock(&self.connection).is_none() || self.backlog() == 0).await;
        let mut tasks = std::mem::take(&mut *lock(&self.tasks));
        let _ = timeout(COURTESY, tasks.shutdown()).await;
        let Some(connection) = lock(&self.connection).take() else { return };
        let _ = timeout(COURTESY, self.withdraw(&connection)).await;
    }

    async fn stay_connected(self: &Arc<Self>, node: Arc<dyn Node>) {
        let mut spares = Vec::new();
        loop {
            let ended = match self.find(&node, &spares).await {
                Ok((server, connection)) => self
                    .share(&server, &connection, &*node, &mut spares)
                    .await
                    .map_err(|why| why.context(server.to_string())),
                Err(error) => Err(error),
            };
            *lock(&self.connection) = None;
            if let Err(error) = ended {
                let why = block_in_place(|| self.explain(&error));
                lock(&self.health).lost(why);
            }
            sleep(RETRY_EVERY).await;
        }
    }

    /// Runs until Redis fails.
    async fn share(
        &self,
        server: &ConnectionAddr,
        connection: &Connection,
        node: &dyn Node,
        spares: &mut Vec<ConnectionAddr>,
    ) -> Result<()> {
        requests::prepare(connection).await?;
        let mut cursor = bans::Cursor::default();
        let mut settled = self.exchange_bans(connection, node, &mut cursor).await?;
        *lock(&self.connection) = Some(connection.clone());
        lock(&self.health).found(server.to_string());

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
                self.attend(connection).await?;
                lock(&self.health).complain_of_lapses();
            }
        };
        let topology = async {
            while let members @ [_, ..] = &discovery::members(connection, server).await[..] {
                *spares = members.into();
                sleep(LIST_MEMBERS_EVERY).await;
            }
            std::future::pending().await
        };
        tokio::select! {
            failed = bans => failed,
            failed = presence => failed,
            failed = topology => failed,
            failed = self.share_budgets(connection, node) => failed,
        }
    }
}
