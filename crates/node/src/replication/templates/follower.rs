//! Follows the repository's feed, and marks what this node must read again.

use std::collections::HashMap;
use std::sync::Arc;

use ortet_store::{Cursor, Kind};
use parking_lot::Mutex;
use tokio::time::Instant;

use super::absent::AbsentTemplates;
use super::exchange::Exchange;
use super::outlines::Outlines;
use super::rounds::Rounds;
use crate::error::Result;

/// Beyond this many, the node forgets which ids it watches, and asks about each once more.
const MOST_WATCHED: usize = 10_000;

pub(super) struct RepositoryFollower {
    exchange: Arc<Exchange>,
    outlines: Arc<Outlines>,
    pub absent: AbsentTemplates,
    cursor: Mutex<Cursor>,
    /// Ids that requests have asked for, and since when. If another node makes such a template,
    /// this node fetches it. So a name that the team's own template would take from a public one
    /// costs one request, and not one for each create.
    watched: Mutex<HashMap<String, Option<Instant>>>,
    rounds: Rounds<()>,
}

impl RepositoryFollower {
    pub(super) fn new(
        exchange: &Arc<Exchange>,
        outlines: &Arc<Outlines>,
        absent: AbsentTemplates,
    ) -> Arc<Self> {
        Arc::new(Self {
            exchange: exchange.clone(),
            outlines: outlines.clone(),
            absent,
            cursor: Mutex::default(),
            watched: Mutex::default(),
            rounds: Rounds::default(),
        })
    }

    /// Follows this template from now on, and marks it if it is new. Gives when it was first asked
    /// for since it last changed.
    pub(super) fn watch(&self, id: &str) -> Instant {
        let mut watched = self.watched.lock();
        if watched.len() >= MOST_WATCHED {
            watched.clear();
        }
        let asked_at = watched.entry(id.to_owned()).or_insert_with(|| {
            self.exchange.changed_there.set(id);
            None
        });
        *asked_at.get_or_insert_with(Instant::now)
    }

    /// Returns once all that other nodes had written before the call is marked.
    pub(super) fn read_feed(self: &Arc<Self>) -> impl Future<Output = Result<()>> + use<> {
        let follower = self.clone();
        self.rounds.ask((), move || follower.clone().round())
    }

    async fn round(self: Arc<Self>) -> Result<()> {
        let Exchange { repository, catalog, names, changed_there, .. } = &*self.exchange;
        let cursor = self.cursor.lock().clone();
        let (changes, next) = repository.call(move |it| it.changes(&cursor)).await?;
        if changes.names(Kind::Name).is_none_or(|changed| !changed.is_empty()) {
            names.mark_outdated();
        }
        let ids = changes.names(Kind::Template);
        if let Some(ids) = &ids {
            // One that is marked may be on its way into the catalog, so its mark is looked at first.
            let is_followed = |id: &&String| {
                changed_there.get(id).is_some()
                    || catalog.holds(id)
                    || self.absent.contains(id)
                    || self.watched.lock().contains_key(*id)
            };
            for id in ids.iter().filter(is_followed) {
                changed_there.set(id);
                // The next request for it waits for the repository again.
                self.watched.lock().entry(id.clone()).and_modify(|since| *since = None);
            }
            self.absent.forget(ids).await;
        } else {
            self.watched.lock().clear();
            self.absent.ids().iter().for_each(|id| changed_there.set(id));
            changed_there.ids().iter().for_each(|id| changed_there.set(id));
            self.exchange.mark_differences().await?;
        }
        self.outlines.mark_changed(ids.as_deref());
        *self.cursor.lock() = next;
        Ok(())
    }
}
