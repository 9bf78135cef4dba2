//! The routes of histories and labels.

use reqwest::Method;

use super::{Client, Result, call};
use crate::{
    HistoryEntry, HistoryQuery, LabelUpdate, Labels, LineageQuery, ListedSandbox, Relative,
};

/// The first segment of the routes about `id`, which is a sandbox's id or else names a snapshot.
fn collection(id: &str) -> &'static str {
    let is_plain = id.bytes().all(|byte| byte.is_ascii_lowercase() || byte.is_ascii_digit());
    if id.len() == 21 && id.starts_with('i') && is_plain { "sandboxes" } else { "snapshots" }
}

impl Client {
    /// The history of a sandbox, which may have ended, or of a snapshot, from every page.
    pub async fn history(&self, id: &str, query: &HistoryQuery) -> Result<Vec<HistoryEntry>> {
        let query = HistoryQuery { limit: query.limit.or(Some(1000)), ..query.clone() };
        self.pages(&[collection(id), id, "history"], &query).await
    }

    /// Changes the labels of a sandbox, which may have ended, or of a snapshot.
    pub async fn label(&self, id: &str, update: &LabelUpdate) -> Result<Labels> {
        call(self.request(Method::PATCH, &[collection(id), id, "metadata"])?.json(update)).await
    }

    /// Describes a sandbox as a list would, also if it has ended.
    pub async fn summary(&self, id: &str) -> Result<ListedSandbox> {
        call(self.get(&["sandboxes", id, "summary"])?).await
    }

    /// Like [`Client::lineage`], with the sandboxes that have ended.
    pub async fn lineage_with_ended(&self, id: Option<&str>) -> Result<Vec<Relative>> {
        let request = match id {
            Some(id) => self.get(&["sandboxes", id, "lineage"]),
            None => self.get(&["lineage"]),
        };
        call(request?.query(&LineageQuery { ended: Some(true) })).await
    }
}
