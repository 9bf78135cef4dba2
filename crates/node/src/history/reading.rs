//! Reads histories, and finds sandboxes that have ended.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use jiff::{SignedDuration, Timestamp};
use ortet_history::{Content, Entry, Point, Share, SharedMask, Timeline};

use super::{EndedQuery, EndedSandbox, HistoryLogs};
use crate::error::{Context, Result, blocking};
use crate::model::LabelChange;
use crate::model::snapshot::MIB;
use crate::repository::at_most;

/// How long a reader waits for the repository. It then gets what the node has.
const PATIENCE: Duration = Duration::from_secs(5);
/// One history reads no more than this many full logs take, and no more logs than this.
const MOST_FULL_LOGS: u64 = 8;
const MOST_LOGS: usize = 1024;

impl HistoryLogs {
    /// The history up to `end`, which the caller has found to be the team's.
    pub(crate) async fn timeline(self: &Arc<Self>, team: &str, end: Point) -> Result<Timeline> {
        let mut bytes_left = MOST_FULL_LOGS * self.services.config.sandbox_mb * MIB;
        let (mut timeline, mut logs_left) = (Timeline::up_to(end), MOST_LOGS);
        let mut can_fetch = self.services.repository.is_some() && self.services.config.enabled;
        while let Some(point) = timeline.wanted() {
            let id = point.sandbox.clone();
            if bytes_left == 0 || logs_left == 0 {
                timeline.lack(point, &format!("this history is too long; ask for that of {id}"));
                continue;
            }
            let (mut content, mut bytes) = self.read(team, &id).await?;
            let mut is_whole = true;
            if self.services.repository.is_some() && !self.is_all_here(&content) {
                let (logs, wanted) = (self.clone(), id.clone());
                let fetch = async move { logs.fetch(&wanted).await };
                can_fetch = can_fetch && at_most(PATIENCE, fetch).await.is_ok();
                is_whole = can_fetch || !self.services.config.enabled;
                (content, bytes) = self.read(team, &id).await?;
            }
            (bytes_left, logs_left) = (bytes_left.saturating_sub(bytes), logs_left - 1);
            if !is_whole {
                let why = "the repository is away, so what was done on other nodes may be missing";
                let time = point
                    .until
                    .min(content.summary.as_ref().map_or_else(Timestamp::now, |it| it.started_at));
                let gap = Entry::gap(time, Share::Events, None, why);
                content.add(Entry { id: "away".into(), ..gap });
            }
            match content.is_empty() || content.summary.as_ref().is_some_and(|it| it.team != team) {
                true if point.until == Timestamp::MAX => timeline.add(id, Content::default()),
                true => timeline.lack(point, &format!("the history of {id} is not kept")),
                false => timeline.add(id, content),
            }
        }
        Ok(timeline)
    }

    /// Whether no other node has recorded anything about the sandbox.
    fn is_all_here(&self, content: &Content) -> bool {
        let summary = content.summary.as_ref();
        summary.is_some_and(|it| it.node == self.services.node_id && it.moves == 0 && !it.has_left)
    }

    /// All that the node knows of one sandbox, with the size of its log.
    async fn read(self: &Arc<Self>, team: &str, id: &str) -> Result<(Content, u64)> {
        let (logs, id, events) = (self.clone(), id.to_owned(), self.events(team, id).await?);
        blocking(move || {
            let open = logs.get(&id);
            open.iter().for_each(|open| open.collect());
            // Before and after, for the commands that end or begin meanwhile.
            let followed = || open.iter().flat_map(|open| open.recorder.followed());
            let before = Vec::from_iter(followed());
            let lines = logs.with_log(&id, |log| log.read()).doing("read a history")?;
            let after = Vec::from_iter(followed());
            let mut content = Content::parse(&lines);
            before.into_iter().chain(after).for_each(|entry| content.add(entry));
            events.beyond(&content).into_entries().into_iter().for_each(|entry| content.add(entry));
            Ok((content, lines.len() as u64))
        })
        .await
    }

    /// A sandbox's events. They are in the node's records, and get into its log only when that is
    /// closed or leaves the node.
    pub(super) async fn events(&self, team: &str, id: &str) -> Result<Content> {
        let (open, mut content) = (self.get(id), Content::default());
        for event in self.services.records.events(team, id).await? {
            let (kind, blame) = (<&str>::from(event.kind).into(), <&str>::from(event.blame).into());
            let mut entry = Entry::of_event(
                event.time,
                ortet_history::Event { kind, blame, detail: event.detail },
            );
            open.iter().for_each(|open| open.recorder.prepare(&mut entry));
            content.add(entry);
        }
        Ok(content)
    }

    /// The values of the team's secrets as they are now, if those can be had in time.
    pub(crate) async fn secrets(&self, team: &str) -> SharedMask {
        let secrets = &self.services.secrets;
        let _ = tokio::time::timeout(PATIENCE, secrets.refresh_mask(team)).await;
        secrets.mask(team)
    }

    pub(crate) async fn ended(&self, team: &str, id: &str) -> Result<Option<EndedSandbox>> {
        self.index.ended(team, id).await
    }

    pub(crate) async fn list_ended(
        &self,
        team: &str,
        query: EndedQuery,
    ) -> Result<Vec<EndedSandbox>> {
        self.index.list(team, query).await
    }

    /// The ended members of the family whose first ancestor is `root`, or of all families.
    pub(crate) async fn ended_members(
        &self,
        team: &str,
        root: Option<&str>,
    ) -> Result<Vec<EndedSandbox>> {
        self.index.families(team, root).await
    }

    /// Changes the labels of an ended sandbox, and gives them.
    pub(crate) async fn label_ended(
        &self,
        team: &str,
        id: &str,
        change: LabelChange,
    ) -> Result<Option<BTreeMap<String, String>>> {
        self.index.label(team, id, change).await
    }

    /// How long a log is kept after its last use.
    pub(crate) fn retention(&self) -> SignedDuration {
        SignedDuration::from_secs(self.services.config.retention_seconds.cast_signed())
    }
}
