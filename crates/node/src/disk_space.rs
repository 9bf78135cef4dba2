//! The free space of the data directory, and the reserve that is kept there for pauses and records.
//!
//! What the repository has too gives way at twice the reserve. Once only the reserve is left, the node refuses new work and drops its build cache, and the
//! storage daemon has the guests that wrote the most wait.

use std::fs::File;
use std::path::Path;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use ortet_blockd::Urgency;
use tokio::time::sleep;

use crate::Node;
use crate::error::{Doing, Error, Result};
use crate::machine::Host;
use crate::snapshot::MIB;

const CHECK_INTERVAL: Duration = Duration::from_secs(1);
const COLLECT_INTERVAL: Duration = Duration::from_secs(60);
/// Well within the second for which the storage daemon heeds one request to hurry.
const HURRY_INTERVAL: Duration = Duration::from_millis(250);

pub(crate) struct DiskSpace {
    data_dir: File,
    pub total_bytes: u64,
    pub reserve_bytes: u64,
}

impl DiskSpace {
    pub(crate) fn open(data_dir: &Path, reserve_mib: Option<u64>) -> Result<Self> {
        let data_dir = File::open(data_dir).doing("open the data directory")?;
        let usage = rustix::fs::fstatvfs(&data_dir).doing("measure the data directory")?;
        let total_bytes = usage.f_blocks * usage.f_frsize;
        let reserve_mib = reserve_mib.unwrap_or((total_bytes / MIB / 20).clamp(64, 2048));
        Ok(Self { data_dir, total_bytes, reserve_bytes: reserve_mib * MIB })
    }

    pub(crate) fn free_bytes(&self) -> Result<u64> {
        let usage = rustix::fs::fstatvfs(&self.data_dir).doing("measure the data directory")?;
        Ok(usage.f_bavail * usage.f_frsize)
    }

    /// What can be stored without touching the reserve.
    pub(crate) fn room_bytes(&self) -> Result<u64> {
        Ok(self.free_bytes()?.saturating_sub(self.reserve_bytes))
    }

    pub(crate) fn check_room(&self, bytes: u64) -> Result<()> {
        match self.room_bytes()? {
            room if room >= bytes => Ok(()),
            room => Err(Error::NoRoom(format!(
                "the node has reached its maximum number of concurrent MiB stored: this takes {} \
                 MiB more of its disk, and {} are free beyond the reserve",
                bytes.div_ceil(MIB),
                room / MIB
            ))),
        }
    }

    /// Why nothing new should be stored now.
    pub(crate) fn shortage(&self) -> Result<Option<String>> {
        let (free, reserve) = (self.free_bytes()? / MIB, self.reserve_bytes / MIB);
        Ok((free <= reserve).then(|| format!("{free} MiB of disk is free, and {reserve} reserved")))
    }

    /// A VMM cannot stop its guest while a write waits, and on a full disk nothing ends that wait.
    pub(crate) fn check_not_full(&self) -> Result<()> {
        match self.free_bytes()? < MIB {
            true => Err(Error::Platform("No space left in the node's data directory".into())),
            false => Ok(()),
        }
    }
}

impl Host {
    /// Does `work`, during which the writes of the VM `holder` do not wait for room.
    pub(crate) async fn hurrying<T>(
        &self,
        holder: &str,
        urgency: Urgency,
        work: impl Future<Output = T>,
    ) -> T {
        let hurry = async {
            loop {
                sleep(HURRY_INTERVAL).await;
                // The last release's daemon refuses this, and has no write that waits.
                let _ = self.blockd.hurry(holder, urgency).await;
            }
        };
        tokio::select! {
            biased;
            outcome = work => outcome,
            never = hurry => never,
        }
    }
}

impl Node {
    /// Follows what running sandboxes have written, and makes room when the disk is short.
    pub(crate) async fn guard_disk(self) {
        let (host, quotas) = (&self.0.host, &self.0.quotas);
        let has_quota =
            quotas.teams.values().chain([&quotas.default]).any(|it| it.storage_mb.is_some());
        let mut collected: Option<Instant> = None;
        loop {
            sleep(CHECK_INTERVAL).await;
            if has_quota && let Ok(unsealed) = host.blockd.unsealed().await {
                for (holder, bytes) in unsealed {
                    host.entry(&holder).inspect(|it| it.unsealed_bytes.store(bytes, Relaxed));
                }
            }
            let lacking =
                host.disk.free_bytes().map(|it| (2 * host.disk.reserve_bytes).saturating_sub(it));
            if let (Ok(lacking @ 1..), Some(sharing)) = (lacking, self.sharing())
                && let Err(error) = sharing.call(move |it| it.evict_local_copies(lacking)).await
            {
                tracing::warn!(%error, "cannot drop the copies of published layers");
            }
            let Ok(Some(why)) = host.disk.shortage() else { continue };
            if collected.is_none_or(|time| time.elapsed() >= COLLECT_INTERVAL) {
                collected = Some(Instant::now());
                tracing::warn!("the node is short of disk space: {why}");
                // With a repository, the build cache is there and not on this disk.
                if self.sharing().is_none()
                    && let Err(error) = self.collect_garbage(false).await
                {
                    tracing::warn!(%error, "cannot drop the build cache");
                }
            }
        }
    }
}
