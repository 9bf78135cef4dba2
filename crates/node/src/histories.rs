//! Takes requests about histories and labels, for sandboxes that exist or have ended and for snapshots.

use std::collections::{BTreeMap, HashSet};
use std::sync::Arc;

use jiff::Timestamp;
use ortet_history::{Exchange, Point, SharedMask, Timeline};

use crate::catalog::Catalog;
use crate::error::{Error, Result};
use crate::history::{EndedQuery, EndedSandbox, HistoryLogs};
use crate::model::LabelChange;
use crate::sandbox::{SandboxTable, Sandboxes};
use crate::templates::Templates;

/// Histories, labels and ended sandboxes.
pub struct Histories {
    pub(crate) logs: Arc<HistoryLogs>,
    pub(crate) sandboxes: Arc<Sandboxes>,
    pub(crate) table: Arc<SandboxTable>,
    pub(crate) templates: Arc<Templates>,
    pub(crate) catalog: Arc<Catalog>,
}

fn not_kept(id: &str) -> Error {
    Error::NotFound(format!("{}, and its history is not kept", Error::no_sandbox(id)))
}

impl Histories {
    /// Begins to record a request to the guest agent of the sandbox `id`, if it is one to record.
    pub fn watch<B>(&self, id: &str, request: &hyper::Request<B>) -> Option<Exchange> {
        Exchange::begin(self.logs.recorder(id)?, request)
    }

    /// The history of a sandbox, which may have ended.
    pub async fn of_sandbox(&self, team: &str, id: &str) -> Result<Timeline> {
        match self.table.peek(id).filter(|info| info.team == team) {
            Some(info) => {
                let parent = info.parent.as_deref().unwrap_or_default();
                tokio::join!(self.sandboxes.catch_up(id), self.sandboxes.catch_up(parent));
            }
            None => _ = self.ended(team, id).await?,
        }
        self.logs.timeline(team, Point { sandbox: id.into(), until: Timestamp::MAX }).await
    }

    /// The history of a snapshot's sandbox, up to the snapshot.
    pub async fn of_snapshot(&self, team: &str, reference: &str) -> Result<Timeline> {
        let end = self.source_of(team, reference).await?;
        self.sandboxes.catch_up(&end.sandbox).await;
        self.logs.timeline(team, end).await
    }

    /// When a snapshot was taken, and of which sandbox.
    pub async fn source_of(&self, team: &str, reference: &str) -> Result<Point> {
        let point = self.templates.snapshot_build(team, reference).await?.history_point();
        let imported = || format!("snapshot {reference:?} was imported, and so has no history");
        point.ok_or_else(|| Error::NotFound(imported()))
    }

    /// What to mask in the entries that a team is shown. A secret may be newer than an entry.
    pub async fn secrets(&self, team: &str) -> SharedMask {
        self.logs.secrets(team).await
    }

    /// A sandbox that has ended on this node.
    pub async fn ended(&self, team: &str, id: &str) -> Result<EndedSandbox> {
        self.logs.ended(team, id).await?.ok_or_else(|| not_kept(id))
    }

    /// The team's sandboxes that have ended on this node.
    pub async fn list_ended(&self, team: &str, query: EndedQuery) -> Result<Vec<EndedSandbox>> {
        self.logs.list_ended(team, query).await
    }

    /// When an ended sandbox is forgotten, unless something that comes from it is still there.
    pub fn expiry(&self, ended: &EndedSandbox) -> Timestamp {
        ended.used_at + self.logs.retention()
    }

    /// Changes the labels of a sandbox, which may have ended, and gives them all.
    pub async fn label(
        &self,
        team: &str,
        id: &str,
        change: LabelChange,
    ) -> Result<BTreeMap<String, String>> {
        // First, since a request about an unknown sandbox would ask the repository for it.
        if self.table.peek(id).is_none()
            && let Some(labels) = self.logs.label_ended(team, id, change.clone()).await?
        {
            return Ok(labels);
        }
        match self.sandboxes.label(team, id, change.clone()).await {
            Err(Error::NotFound(_)) => {
                self.logs.label_ended(team, id, change.clone()).await?.ok_or_else(|| not_kept(id))
            }
            labelled => labelled,
        }
    }

    pub(crate) async fn keep_tidy(self: Arc<Self>) {
        self.logs.clone().keep_tidy(move || self.ancestors()).await;
    }

    /// All that some sandbox or snapshot comes from.
    fn ancestors(&self) -> HashSet<String> {
        let (sandboxes, templates) = (self.table.all(), self.catalog.listed(|_| true));
        let builds = templates.iter().flat_map(|template| &template.builds);
        let lines = builds.map(|it| &it.ancestors).chain(sandboxes.iter().map(|it| &it.ancestors));
        lines.flatten().cloned().collect()
    }
}
