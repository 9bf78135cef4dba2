//! Passes on to sandboxes what goes wrong in the storage daemon.

use std::sync::Arc;
use std::time::Duration;

use tokio::time::sleep;

use super::SandboxTable;
use crate::events::{Blame, Event, EventKind};
use crate::journal::Journal;
use crate::machine::Machines;

const STORAGE_RETRY: Duration = Duration::from_secs(1);

/// Follows the storage daemon, and starts another when it dies.
pub(crate) async fn watch_storage(
    machines: Arc<Machines>,
    table: Arc<SandboxTable>,
    journal: Journal,
) {
    loop {
        let mut news = match machines.blockd.watch().await {
            Ok(news) => news,
            Err(error) => {
                tracing::error!(%error, "cannot restart the storage daemon");
                if matches!(error, ortet_blockd::Error::NotStarted(_)) {
                    machines.end_all_machines();
                }
                sleep(STORAGE_RETRY).await;
                continue;
            }
        };
        if let Err(error) = machines.end_machines_without_images().await {
            tracing::error!(%error);
            sleep(STORAGE_RETRY).await;
            continue;
        }
        while let Some(trouble) = news.next().await {
            let id = trouble.holder.split('-').next().unwrap_or_default();
            let event = match trouble.waits {
                // This guest may be the one that filled the disk, and it may not.
                true => Event::now(EventKind::DiskWait, Blame::Unknown, trouble.detail),
                false => Event::now(EventKind::StorageError, Blame::Platform, trouble.detail),
            };
            if let Some(info) = table.peek(id) {
                journal.note(&info, event).await;
            } else if !trouble.waits
                && let Some(entry) = machines.roster.entry(&trouble.holder)
            {
                // It is starting, building or in the pool, and nobody must get it as it is.
                entry.end_with(event);
            }
        }
        tracing::error!("the storage daemon died; sandboxes run on if its images are kept");
    }
}
