//! What becomes of a sandbox when something goes wrong, and the events that say whose doing it was.

use std::sync::Arc;
use std::time::Duration;

use futures_util::FutureExt;
use jiff::Timestamp;

use super::actor::{Actor, State};
use crate::error::{Error, Result};
use crate::events::{Blame, Event, EventKind};
use crate::{Paused, Retention, SandboxInfo};

impl Actor {
    /// Says whose doing it was that `what` failed. If the VM has ended, that is the cause, and its
    /// own event follows.
    pub(super) async fn with_blame<T>(&self, outcome: Result<T>, what: &str) -> Result<T> {
        let Err(error) = &outcome else { return outcome };
        match self.exited().now_or_never() {
            Some(end) if error.cause().is_some() => return Err(Error::of_end(&end, &end.detail)),
            Some(_) => {}
            None => self.services.journal.note_failure(&self.info, what, error).await,
        }
        outcome
    }

    /// Records that the node, for reasons of its own, has ended `count` connections.
    pub(super) async fn note_cut(&self, count: u32, why: &str) {
        if count > 0 {
            let detail = format!("{why}, with connections open into or out of it: {count}");
            self.note(Event::now(EventKind::ConnectionsCut, Blame::Platform, detail)).await;
        }
    }

    /// How long it is kept after a failure. One that was to be deleted at its deadline still is.
    pub(super) fn retention_after_failure(&self) -> Retention {
        if self.info.pauses_at_deadline {
            return self.unasked_retention();
        }
        let left = Duration::try_from(self.info.end_at.duration_since(Timestamp::now()));
        Retention::Seconds(left.unwrap_or_default().as_secs())
    }

    /// Keeps the disk of a sandbox whose VM has ended, as a power cut would have left it. Otherwise
    /// a guest could escape grading by a panic, and a user would lose files to our failure.
    pub(super) async fn keep_last_disk(&mut self, end: Event) {
        self.hold_traffic();
        let (services, now) = (self.services.clone(), Timestamp::now());
        let expires_at = self.retention_after_failure().expiry(now);
        let paused = Paused {
            disk_only: true,
            unresponsive: true,
            crashed: true,
            expires_at,
            time_left: self.info.time_left(),
        };
        let info = SandboxInfo {
            end_at: now,
            paused: Some(paused),
            frozen: false,
            ..(*self.info).clone()
        };
        let kept = Event::now(EventKind::Paused, end.blame, "its VM ended, and its disk is kept");
        self.note(end).await;
        let keep = async {
            let snapshot = self.machine()?.last_disks().await?;
            snapshot.sync(&services.layers).await?;
            let state = State::Paused(Arc::new(snapshot));
            services.journal.record(&info, state.record(), Some(kept)).await?;
            services.journal.records.sync().await.map(|()| state)
        };
        match keep.await {
            Ok(state) => self.enter(info, state).await,
            Err(error) => {
                let detail = format!("its last disk could not be kept: {error}");
                self.end(Event::now(EventKind::StorageError, Blame::Platform, detail)).await;
            }
        }
    }
}
