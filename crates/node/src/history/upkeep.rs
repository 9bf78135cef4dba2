//! Keeps the logs up to date and within their limits.

use std::collections::HashSet;
use std::fs;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use jiff::Timestamp;
use ortet_history::{Content, Summary};
use prometheus_client::metrics::gauge::ConstGauge;
use prometheus_client::registry::Registry;

use super::{HistoryLogs, OpenLog};
use crate::error::{Context, Result, blocking};
use crate::model::snapshot::MIB;

const INTERVAL: Duration = Duration::from_secs(1);
/// How often the output of commands that still run is written, and old logs are looked for.
const LONG_INTERVAL: Duration = Duration::from_secs(60);
/// However many sandboxes a node has, each may keep this much.
const LEAST_LOG_BYTES: u64 = 64 << 10;
/// What a file takes at least.
const BLOCK_BYTES: u64 = 4096;

fn warn_if_failed(outcome: Result<()>) {
    outcome.unwrap_or_else(|error| tracing::warn!(%error, "cannot tidy the histories"));
}

impl HistoryLogs {
    /// `needed` gives the sandboxes that some sandbox or snapshot comes from. Call this once the
    /// sandboxes of the last server have their logs open.
    pub(crate) async fn keep_tidy(self: Arc<Self>, needed: impl Fn() -> HashSet<String>) {
        warn_if_failed(self.close_abandoned().await);
        let (retention, mut last_sweep) = (self.retention(), None::<Instant>);
        loop {
            let interval = LONG_INTERVAL.min(retention.unsigned_abs());
            let is_due = last_sweep.is_none_or(|time| time.elapsed() >= interval);
            warn_if_failed(self.tidy_open(is_due).await);
            let room =
                (self.services.config.node_mb * MIB).saturating_sub(self.open_bytes.load(Relaxed));
            if is_due || self.closed_bytes.load(Relaxed) > room {
                last_sweep = Some(Instant::now());
                // Somewhat more goes than must, so that a full node does not do this every second.
                let swept =
                    self.index.sweep(self.folder.clone(), (retention, room / 20 * 19), needed());
                warn_if_failed(swept.await.map(|left| self.closed_bytes.store(left, Relaxed)));
            }
            tokio::time::sleep(INTERVAL).await;
        }
    }

    /// Writes what is only in memory, for a node that is stopping.
    pub(crate) async fn stop(self: &Arc<Self>) {
        warn_if_failed(self.tidy_open(true).await);
        self.upload_before_stop().await;
    }

    async fn tidy_open(self: &Arc<Self>, saves_output: bool) -> Result<()> {
        let all = Vec::from_iter(self.open.read().values().cloned());
        let has_ended =
            |open: &Arc<OpenLog>| Some((open.clone(), open.last_summary.lock().clone()?));
        let ended = Vec::from_iter(all.iter().filter_map(has_ended));
        let logs = self.clone();
        let mut outcome = blocking(move || {
            logs.share_out_room(&all)?;
            let tidy = |open: &Arc<OpenLog>| {
                open.collect();
                if saves_output {
                    open.recorder.save_output();
                }
                open.recorder.tidy()
            };
            Vec::from_iter(all.iter().map(tidy))
                .into_iter()
                .collect::<Result<(), _>>()
                .doing("shrink a log")
        })
        .await;
        for (open, summary) in ended {
            outcome = outcome.and(self.close(summary, Some(open)).await);
        }
        outcome
    }

    /// Sets the size of one log, so that all that are open take at most half of the node's limit.
    fn share_out_room(&self, all: &[Arc<OpenLog>]) -> Result<()> {
        let (config, sizes) = (&self.services.config, all.iter().map(|it| it.recorder.log.bytes()));
        let (sizes, mut limit) = (Vec::from_iter(sizes), config.sandbox_mb * MIB);
        while limit > LEAST_LOG_BYTES
            && sizes.iter().map(|size| limit.min(*size)).sum::<u64>() > config.node_mb * MIB / 2
        {
            limit /= 2;
        }
        self.allowance.log_bytes.store(limit, Relaxed);
        self.open_bytes.store(sizes.iter().sum(), Relaxed);
        let is_short = self.services.capacity.disk.room_bytes()? == 0;
        self.allowance.is_disk_short.store(is_short, Relaxed);
        Ok(())
    }

    /// Completes the log of a sandbox that has ended or left. `open` is absent after a restart.
    async fn close(self: &Arc<Self>, summary: Summary, open: Option<Arc<OpenLog>>) -> Result<()> {
        let (logs, events) = (self.clone(), self.events(&summary.team, &summary.id).await?);
        blocking(move || {
            let id = &summary.id;
            let (merged, bytes) = logs.with_log(id, |log| (log.merge(events), log.bytes()));
            let mut all = logs.open.write();
            // Unless it has come back from another node meanwhile.
            if all.get(id).map(Arc::as_ptr) == open.as_ref().map(Arc::as_ptr) {
                all.remove(id);
                let has_ended_here = summary.node == logs.services.node_id && !summary.has_left;
                logs.list_closed(&summary, has_ended_here, bytes);
            }
            merged.doing("write a history")
        })
        .await
    }

    pub(super) fn list_closed(&self, summary: &Summary, has_ended_here: bool, log_bytes: u64) {
        // Its row repeats its labels.
        let labels = summary.metadata.iter().map(|(key, value)| (key.len() + value.len()) as u64);
        let bytes = log_bytes.next_multiple_of(BLOCK_BYTES) + BLOCK_BYTES / 4 + labels.sum::<u64>();
        self.index.add(summary, has_ended_here, Some(bytes));
        self.closed_bytes.fetch_add(bytes, Relaxed);
    }

    /// Closes the logs that the last server left open, and that belong to no sandbox now.
    async fn close_abandoned(self: &Arc<Self>) -> Result<()> {
        let folder = self.folder.clone();
        let names = blocking(move || {
            let files = fs::read_dir(folder).doing("list the histories")?.flatten();
            Ok(Vec::from_iter(files.filter_map(|file| file.file_name().into_string().ok())))
        });
        let (names, complete) = (names.await?, self.index.complete().await?);
        for id in
            names.into_iter().filter(|it| !it.starts_with("index.db") && !complete.contains(it))
        {
            if self.get(&id).is_some() {
                continue;
            }
            let path = self.folder.join(&id);
            let summary = blocking(move || {
                let summary = Content::parse(&fs::read(&path).doing("read a history")?).summary;
                // A draft, or the rest of a log that has been deleted.
                let summary = summary.filter(|summary| summary.id == id);
                summary
                    .is_none()
                    .then(|| fs::remove_file(path))
                    .transpose()
                    .doing("delete a history")?;
                Ok(summary)
            });
            if let Some(mut summary) = summary.await? {
                summary.ended_at.get_or_insert_with(Timestamp::now);
                self.close(summary, None).await?;
            }
        }
        Ok(())
    }

    pub(crate) fn register_in(&self, all: &mut Registry) {
        let bytes = self.open_bytes.load(Relaxed) + self.closed_bytes.load(Relaxed);
        let (written, dropped) = (self.allowance.written.clone(), self.allowance.dropped.clone());
        all.register("history_writes", "Entries and their revisions that were written", written);
        all.register("history_dropped", "Those that there was no room for", dropped);
        all.register("history_bytes", "All histories", ConstGauge::new(bytes.cast_signed()));
    }
}
