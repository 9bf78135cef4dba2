//! What becomes of a sandbox when something goes wrong, and the events that say whose doing it was.

use std::time::Duration;

use futures_util::FutureExt;
use jiff::Timestamp;

use super::actor::{Actor, State};
use crate::error::{Error, Result};
use crate::events::{Blame, Event, EventKind};
use crate::{Node, Paused, Retention, SandboxInfo};

impl Node {
    /// Records that `what` failed for a sandbox. A request that was only refused leaves no event.
    pub(super) async fn note_failure(&self, info: &SandboxInfo, what: &str, error: &Error) {
        if let Some((kind, blame)) = error.cause() {
            self.note(info, Event::now(kind, blame, format!("{what} failed: {error}"))).await;
        }
    }
}

impl SandboxInfo {
    /// Why it no longer runs and where to read more, if it was paused for a failure.
    pub fn failure(&self) -> Option<String> {
        let (id, paused) = (&self.id, self.paused?);
        let what = match paused {
            Paused { crashed: true, .. } => "its VM ended, and only its disk is kept",
            Paused { unresponsive: true, .. } => "its guest did not answer, and it is paused",
            _ => return None,
        };
        Some(format!("{what}; `ortet events {id}` says why"))
    }

    /// Refuses to treat a crashed sandbox as a paused one. Its processes are gone, and so are the
    /// files that they had not synced, so only a request for its disk alone can be met.
    pub(super) fn check_not_crashed(&self) -> Result<()> {
        match self.failure().filter(|_| self.paused.is_some_and(|paused| paused.crashed)) {
            Some(failure) => Err(Error::Conflict(format!(
                "sandbox {:?} has crashed: {failure}. To get at its files, resume or fork it with \
                 memory set to false",
                self.id
            ))),
            None => Ok(()),
        }
    }
}

impl Actor {
    /// Says whose doing it was that `what` failed. If the VM has ended, that is the cause, and its
    /// own event follows.
    pub(super) async fn account_for<T>(&self, outcome: Result<T>, what: &str) -> Result<T> {
        let Err(error) = &outcome else { return outcome };
        match self.exited().now_or_never() {
            Some(end) if error.cause().is_some() => return Err(Error::of_end(&end, &end.detail)),
            Some(_) => {}
            None => self.node.note_failure(&self.info, what, error).await,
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
        let (node, now) = (self.node.clone(), Timestamp::now());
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
            snapshot.sync(&node.0.host.layers).await?;
            let state = State::Paused(Box::new(snapshot));
            node.record(&info, &state, Some(kept)).await?;
            node.0.db.sync().await.map(|()| state)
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
