//! Writes the records and the events of sandboxes.

use crate::error::{Error, Result};
use crate::events::Event;
use crate::lifecycle::LifecycleEvent;
use crate::meters::Meters;
use crate::model::SandboxInfo;
use crate::records::{Change, Kind, Record, Records, SandboxRecord, StateRecord};

#[derive(Clone)]
pub(crate) struct Journal {
    pub records: Records,
    pub meters: Meters,
}

impl Journal {
    /// The transaction that stores a sandbox in `state`. Without a state, it ends the sandbox.
    pub(crate) fn changes(
        &self,
        info: &SandboxInfo,
        state: Option<StateRecord>,
        event: Option<Event>,
    ) -> Vec<Change> {
        let has_ended = state.is_none();
        let record = match state {
            Some(state) => Change::put(
                Kind::Sandbox,
                &info.id,
                &SandboxRecord { info: Record::of(info), state },
            ),
            None => Change::End(info.id.clone()),
        };
        let events = event.into_iter().flat_map(|event| self.told(info, event, has_ended));
        [record].into_iter().chain(events).collect()
    }

    /// Writes [`Self::changes`].
    pub(crate) async fn record(
        &self,
        info: &SandboxInfo,
        state: Option<StateRecord>,
        event: Option<Event>,
    ) -> Result<()> {
        self.records.write(self.changes(info, state, event)).await
    }

    /// Adds an event that changes nothing. Failing to is no reason to fail what it tells of.
    pub(crate) async fn note(&self, info: &SandboxInfo, event: Event) {
        if let Err(error) = self.records.write(self.told(info, event, false)).await {
            tracing::warn!(sandbox = info.id, %error, "cannot record an event");
        }
    }

    /// Records that `what` failed for a sandbox. A request that was only refused leaves no event.
    pub(crate) async fn note_failure(&self, info: &SandboxInfo, what: &str, error: &Error) {
        if let Some((kind, blame)) = error.cause() {
            self.note(info, Event::now(kind, blame, format!("{what} failed: {error}"))).await;
        }
    }

    /// The event, and the lifecycle events that stand for it.
    fn told(&self, info: &SandboxInfo, event: Event, has_ended: bool) -> Vec<Change> {
        let lifecycle = LifecycleEvent::for_event(info, &event, has_ended);
        lifecycle.into_iter().map(Change::from).chain([self.logged(info, event)]).collect()
    }

    fn logged(&self, info: &SandboxInfo, event: Event) -> Change {
        let (kind, blame): (&str, &str) = (event.kind.into(), event.blame.into());
        tracing::info!(sandbox = info.id, team = info.team, kind, blame, detail = event.detail);
        self.meters.count(&event);
        self.meters.activity.count_event(&info.team, Some(&info.id), &event);
        Change::Event { sandbox: info.id.clone(), team: info.team.clone(), event }
    }
}
