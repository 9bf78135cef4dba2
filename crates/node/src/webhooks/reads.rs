//! How lately a team's webhooks were read. Its dispatcher reads them, and its couriers ask for that.

use std::sync::Arc;
use std::time::Duration;

use tokio::sync::{Notify, watch};
use tokio::time::{Instant, timeout};

use crate::records::WebhookRecord;

/// A courier does not wait for a read while the last one is this young, and else waits this long.
const FRESH: Duration = Duration::from_secs(3);
/// How long a read serves while the repository is away. A node that is cut off from it must not
/// post to a deleted webhook for ever.
const OLDEST: Duration = Duration::from_secs(300);

#[derive(Default)]
pub(super) struct Reads {
    /// When the last read began, and the webhooks that it has put in force.
    pub last: watch::Sender<Option<(Instant, Arc<[WebhookRecord]>)>>,
    pub wanted: Notify,
}

impl Reads {
    /// Waits for a read whose beginning `will_do`, and gives its webhooks.
    pub(super) async fn one_that(&self, will_do: impl Fn(Instant) -> bool) -> Arc<[WebhookRecord]> {
        let mut reads = self.last.subscribe();
        loop {
            let last = reads.borrow_and_update().clone();
            if let Some((_, webhooks)) = last.filter(|(began, _)| will_do(*began)) {
                return webhooks;
            }
            reads.changed().await.expect("the sender is in self");
        }
    }

    /// Returns once a courier may trust that its webhook is as it knows it. If that has changed,
    /// the courier is stopped meanwhile.
    pub(super) async fn confirm(&self) {
        let asked_at = Instant::now();
        self.wanted.notify_one();
        if timeout(FRESH, self.one_that(|began| began + FRESH > asked_at)).await.is_err() {
            self.one_that(|began| began + OLDEST > asked_at).await;
        }
    }
}
