//! Keeps the data directory from filling up.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use tokio::time::sleep;

use super::Storage;
use crate::capacity::Capacity;

const CHECK_INTERVAL: Duration = Duration::from_secs(1);
const COLLECT_INTERVAL: Duration = Duration::from_secs(60);

impl Storage {
    /// Follows what running sandboxes have written, and makes room when the disk is short.
    pub(crate) async fn guard_disk(self: Arc<Self>) {
        let (machines, Capacity { quotas, disk, .. }) = (&self.machines, &*self.capacity);
        let has_quota = quotas.limit_storage();
        let mut collected: Option<Instant> = None;
        loop {
            sleep(CHECK_INTERVAL).await;
            if has_quota && let Ok(unsealed) = machines.blockd.unsealed().await {
                for (holder, bytes) in unsealed {
                    machines
                        .roster
                        .entry(&holder)
                        .inspect(|it| it.unsealed_bytes.store(bytes, Relaxed));
                }
            }
            let lacking = disk.free_bytes().map(|it| (2 * disk.reserve_bytes).saturating_sub(it));
            if let (Ok(lacking), Some(replication)) = (lacking, &self.replication)
                && let Err(error) = replication.repository.evict_local_copies(lacking).await
            {
                tracing::warn!(%error, "cannot drop the copies of published layers");
            }
            let downloads = self.downloads.clone();
            drop(ortet_util::blocking(move || downloads.trim()).await);
            let Ok(Some(why)) = disk.shortage() else { continue };
            if collected.is_none_or(|time| time.elapsed() >= COLLECT_INTERVAL) {
                collected = Some(Instant::now());
                tracing::warn!("the node is short of disk space: {why}");
                self.machines.kernels.forget_all();
                // With a repository, the build cache is there and not on this disk.
                if self.replication.is_none()
                    && let Err(error) = self.collect_garbage(false).await
                {
                    tracing::warn!(%error, "cannot drop the build cache");
                }
            }
        }
    }
}
