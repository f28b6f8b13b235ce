//! Puts the gate's requests to the store, and waits no longer than `timeout` for it.

use std::sync::atomic::Ordering::Relaxed;

use tokio::time::{Instant, timeout, timeout_at};

use super::{health::lock, query::Query, state::Cluster};
use crate::policy::requests::{self, Charge, KeyBanChange, Mode, PendingReply, Reply};

impl Cluster {
    async fn ask(&self, charges: Vec<Charge>, mode: Mode) -> Reply {
        let grace = self.settings.timeout / 8;
        let deadline = Instant::now() + self.settings.timeout - grace;
        if lock(&self.health).is_starting() {
            // Boxed, so that every other request has a smaller future to move.
            let _ = Box::pin(timeout_at(deadline, self.started())).await;
        }
        let (query, mut result) = Query::new(charges, mode);
        if lock(&self.queries).as_ref().is_none_or(|queries| queries.try_send(query).is_err()) {
            return Reply::Unavailable;
        }
        let answered = match timeout_at(deadline, &mut result).await {
            // If it was this process that stalled, the answer is there and needs only a moment to be read.
            Err(_) => timeout(grace, &mut result).await,
            answered => answered,
        };
        match answered {
            Ok(Ok(Ok(answers))) => Reply::Answered(answers),
            Ok(Ok(Err(why))) => {
                lock(&self.health).missed(|| why.to_string());
                Reply::Unavailable
            }
            Ok(Err(_dropped)) => Reply::Unavailable,
            Err(_) => {
                lock(&self.health).missed(|| format!("no answer within {:?}", self.settings.timeout));
                Reply::Late(Box::pin(async { result.await.ok()?.ok() }))
            }
        }
    }
}

impl requests::Cluster for Cluster {
    fn charge(&self, charges: Vec<Charge>, mode: Mode) -> PendingReply<'_> {
        Box::pin(async move {
            let (reply, counters) = (self.ask(charges, mode).await, &self.counters);
            if matches!(reply, Reply::Answered(_)) { &counters.shared_decisions } else { &counters.local_decisions }
                .fetch_add(1, Relaxed);
            reply
        })
    }

    fn publish_key_ban(&self, change: KeyBanChange) {
        self.publish([change.into()]);
    }
}
