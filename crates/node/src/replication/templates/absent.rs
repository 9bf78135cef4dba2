//! The templates that the repository is known not to have.
//!
//! A team's own template takes a name from the operator's public one. So a node may start the
//! public one only once it has heard that the team has none. It stores what it has heard, and can
//! then go on while the repository is away, also after a restart.

use std::collections::BTreeSet;

use parking_lot::Mutex;

use crate::error::Result;
use crate::records::{Change, Kind, Records};

const KEY: &str = "absent_templates";

/// Beyond this many, the node forgets them all, and asks about each once more.
const MOST: usize = 10_000;

pub(super) struct AbsentTemplates {
    records: Records,
    ids: Mutex<BTreeSet<String>>,
    /// Keeps an older list from being written over a newer one.
    writing: tokio::sync::Mutex<()>,
}

impl AbsentTemplates {
    pub(super) fn load(records: &Records) -> Result<Self> {
        let ids = Mutex::new(records.get(Kind::Setting, KEY)?.unwrap_or_default());
        Ok(Self { records: records.clone(), ids, writing: Default::default() })
    }

    pub(super) fn contains(&self, id: &str) -> bool {
        self.ids.lock().contains(id)
    }

    pub(super) fn ids(&self) -> BTreeSet<String> {
        self.ids.lock().clone()
    }

    pub(super) async fn add(&self, id: &str) {
        self.change(|ids| {
            if ids.len() >= MOST && !ids.contains(id) {
                ids.clear();
            }
            ids.insert(id.to_owned())
        })
        .await;
    }

    /// Forgets these, since another node has written their records.
    pub(super) async fn forget(&self, written: &[String]) {
        self.change(|ids| written.iter().filter(|id| ids.remove(*id)).count() > 0).await;
    }

    /// Stores the list if `change` says that it has changed. A full disk must not fail a lookup.
    async fn change(&self, change: impl FnOnce(&mut BTreeSet<String>) -> bool) {
        if !change(&mut self.ids.lock()) {
            return;
        }
        let _writing = self.writing.lock().await;
        if let Err(error) =
            self.records.write(vec![Change::put(Kind::Setting, KEY, &self.ids())]).await
        {
            tracing::warn!(%error, "cannot record which templates the repository lacks");
        }
    }
}
