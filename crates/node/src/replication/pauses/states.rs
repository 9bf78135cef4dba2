//! The ownership of each sandbox, in memory and as a row of the node's records.

use std::collections::HashMap;

use jiff::Timestamp;
use ortet_ownership::{Offer, Ownership, PauseId, RepositoryId};
use ortet_store::{Digest, Version};
use parking_lot::Mutex;
use uuid::Uuid;

use crate::error::{Context, Result};
use crate::ownership::{PausedSandbox, SandboxView};
use crate::records::{Change, Kind, OfferRecord, OwnershipRecord, Records};

pub(super) type State = Ownership<Version>;

pub(super) struct States {
    /// Sandboxes in [`Ownership::Local`] have no entry, and no row.
    by_id: Mutex<HashMap<String, State>>,
    /// What the last server had published, until [`Self::notice_changes_at_start`].
    published_before: Mutex<Vec<(String, Digest)>>,
}

impl States {
    pub(super) fn load(records: &Records) -> Result<Self> {
        let (mut by_id, mut published_before) = (HashMap::new(), Vec::new());
        for OwnershipRecord { id, offer } in records.all(Kind::Offer)? {
            let Some(OfferRecord { repository, version, held, paused_at, content }) = offer else {
                by_id.insert(id, State::Recorded);
                continue;
            };
            let (repository, pause) = (repository.as_u128(), paused_at.as_nanosecond());
            let offer =
                Offer { repository: RepositoryId(repository), pause: PauseId(pause), version };
            published_before.push((id.clone(), content));
            by_id.insert(id, if held { State::Offering(offer) } else { State::Offered(offer) });
        }
        Ok(Self { by_id: Mutex::new(by_id), published_before: Mutex::new(published_before) })
    }

    pub(super) fn ids(&self) -> Vec<String> {
        self.by_id.lock().keys().cloned().collect()
    }

    pub(super) fn get(&self, id: &str) -> State {
        self.by_id.lock().get(id).cloned().unwrap_or(State::Local)
    }

    pub(super) fn set(&self, id: &str, state: State) {
        match state {
            State::Local => self.by_id.lock().remove(id),
            state => self.by_id.lock().insert(id.to_owned(), state),
        };
    }

    /// A server that starts may change a pause without a claim: it lifts an expiry that the config
    /// no longer asks for. Such a pause goes back to `Offering`, so that its record is written again.
    pub(super) fn notice_changes_at_start(&self, sandboxes: &dyn SandboxView) {
        let published_before = std::mem::take(&mut *self.published_before.lock());
        for (id, published) in published_before {
            if content(sandboxes.shown(&id).pause()).ok() != Some(published)
                && let Some(state) = self.by_id.lock().get_mut(&id)
                && let State::Offered(offer) = state
            {
                *state = State::Offering(offer.clone());
            }
        }
    }

    /// The change that stores `state`, for a sandbox that has this pause.
    pub(super) fn change(id: &str, state: &State, pause: Option<&PausedSandbox>) -> Result<Change> {
        let offer = match state {
            State::Local => return Ok(Change::Delete(Kind::Offer, id.to_owned())),
            State::Recorded => None,
            State::Offering(offer) | State::Offered(offer) => Some(OfferRecord {
                repository: Uuid::from_u128(offer.repository.0),
                version: offer.version.clone(),
                held: matches!(state, State::Offering(_)),
                paused_at: Timestamp::from_nanosecond(offer.pause.0).doing("record an offer")?,
                content: content(pause)?,
            }),
        };
        Ok(Change::put(Kind::Offer, id, &OwnershipRecord { id: id.to_owned(), offer }))
    }
}

fn content(pause: Option<&PausedSandbox>) -> Result<Digest> {
    let record = pause.map(PausedSandbox::record);
    serde_json::to_vec(&record).map(Digest::of).doing("encode a sandbox's record")
}
