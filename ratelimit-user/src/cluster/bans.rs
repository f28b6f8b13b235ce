//! Keeps a node's copy of the ban list the same as the one in Redis.

use std::{
    sync::{Arc, LazyLock, atomic::Ordering::Relaxed},
    time::{Duration, Instant, SystemTime, UNIX_EPOCH},
};

use anyhow::Result;
use redis::Script;
use tokio::task::block_in_place;

use super::{
    connection::{Connection, lua},
    entry::{Change, Entry, MAX_LEAD, Millis},
    health::lock,
    node::Node,
    replica::{MAX_ENTRIES, MEMORY, Page},
    state::Cluster,
};

pub const EVERY: Duration = Duration::from_millis(200);
/// Entries in one round trip, which keep a script to a few milliseconds.
const MAX_READ: usize = 1000;
const MAX_OFFERED: usize = 200;
/// Changes that wait to be recorded, should the task that does so be held up.
const MAX_QUEUED: usize = 2 * MAX_ENTRIES;

static SCRIPT: LazyLock<Script> = LazyLock::new(|| Script::new(lua!("bans")));

/// The node's clock. It is never set while the process runs, and is comparable with that of an earlier run.
pub fn now() -> Millis {
    static START: LazyLock<(Instant, Duration)> =
        LazyLock::new(|| (Instant::now(), SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default()));
    (START.1 + START.0.elapsed()).as_millis() as Millis
}

/// How far one connection has read the list. Redis may have lost writes between two, so each starts afresh.
#[derive(Default)]
pub struct Cursor {
    epoch: i64,
    read: u64,
}

/// Redis's time, the list's epoch, whether reading began again, how far it got, whether there is more, and the entries.
type Reply = (Millis, i64, bool, u64, bool, Vec<(Vec<u8>, Vec<u8>)>);

impl Cluster {
    /// Tells the fleet of changes that this node has made. It does not block.
    pub fn publish(&self, changes: impl IntoIterator<Item = Change>) {
        if !self.publishes_bans {
            return;
        }
        let mut queue = lock(&self.queue);
        let room = MAX_QUEUED.saturating_sub(queue.len());
        queue.extend(changes.into_iter().take(room).map(|change| (change.subject.clone(), Entry::new(change, now()))));
    }

    pub(super) fn record_queued(&self) {
        // Locked first, so that two threads cannot record their parts of the queue out of order.
        let mut replica = lock(&self.replica);
        let mut queue = lock(&self.queue);
        self.last_backlog.store(replica.backlog() + queue.len(), Relaxed);
        let queued = std::mem::take(&mut *queue);
        drop(queue);
        queued.into_iter().for_each(|(subject, entry)| replica.record(subject, entry));
    }

    pub(super) fn tidy(&self) {
        self.record_queued();
        lock(&self.replica).tidy(now(), *lock(&self.offset));
    }

    /// Sends and reads for a moment at most. Returns whether nothing is left of either.
    pub(super) async fn exchange_bans(
        self: &Arc<Self>,
        connection: &Connection,
        node: &dyn Node,
        cursor: &mut Cursor,
    ) -> Result<bool> {
        let start = Instant::now();
        let mut page = self.round_trip(connection, cursor).await?;
        // Each part is a line in the log and a write to the disk, so a long run of changes is applied in few.
        while !page.last && start.elapsed() < EVERY {
            page = page.followed_by(self.round_trip(connection, cursor).await?);
        }
        let cluster = self.clone();
        Ok(block_in_place(|| {
            node.revise_bans(Box::new(move || {
                cluster.record_queued();
                lock(&cluster.replica).merge(Page { now: now() + page.offset, ..page })
            }));
            lock(&self.replica).is_settled()
        }))
    }

    async fn round_trip(&self, connection: &Connection, cursor: &mut Cursor) -> Result<Page> {
        let mut script = SCRIPT.key(&self.keys.bans());
        script.arg((cursor.epoch, cursor.read, MAX_READ, MAX_ENTRIES, MEMORY, MAX_LEAD));
        let offers = block_in_place(|| lock(&self.replica).offers(MAX_OFFERED));
        for (subject, entry) in offers.into_iter().filter(|_| self.publishes_bans) {
            script.arg(subject.to_string()).arg(serde_json::to_string(&entry)?);
        }
        let sent = now();
        let (time, epoch, first, read, more, texts): Reply = connection.run(&script).await?;
        let offset = time.saturating_sub(sent.midpoint(now()));
        *cursor = Cursor { epoch, read };
        *lock(&self.offset) = Some(offset);

        let count = texts.len();
        let entries =
            Vec::from_iter(texts.into_iter().filter_map(|(subject, text)| Entry::parse(subject, &text, time)));
        self.counters.junk.fetch_add((count - entries.len()) as u64, Relaxed);
        Ok(Page { now: time, offset, began: epoch / 1000, first, last: !more, entries })
    }
}
