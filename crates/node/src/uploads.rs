//! Files that clients send for builds: COPY sources, build contexts and image archives.
//!
//! The client names each by a hash that the node cannot check, so every team has its own folder.

use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};
use std::pin::pin;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use bytes::Bytes;
use futures_util::{Stream, StreamExt};
use tokio::io::AsyncWriteExt;

use crate::capacity::StorageQuota;
use crate::error::{Context, Error, Result, blocking};
use crate::model::snapshot::MIB;
use crate::{Config, QuotasConfig};

/// Starts the name of an upload under way. It is in its team's folder, so that it is counted.
const PARTIAL: &str = "partial-";

/// How much of an upload arrives between two counts of its team's folder.
const RECOUNT_BYTES: u64 = 8 * MIB;

/// An upload that nobody has asked about for this long may be removed to make room for another.
const IDLE: Duration = Duration::from_secs(3 * 3600);

/// Stores each team's uploads.
pub struct Uploads {
    dir: PathBuf,
    limit_mib: u64,
    quotas: QuotasConfig,
    storage_quota: Arc<StorageQuota>,
}

impl Uploads {
    pub(crate) fn open(
        config: &Config,
        data_dir: &Path,
        storage_quota: &Arc<StorageQuota>,
    ) -> Result<Arc<Self>> {
        let dir = data_dir.join("uploads");
        let tidy = || {
            fs::create_dir_all(&dir)?;
            for team in fs::read_dir(&dir)? {
                for file in fs::read_dir(team?.path())? {
                    let file = file?;
                    if file.file_name().to_string_lossy().starts_with(PARTIAL) {
                        fs::remove_file(file.path())?;
                    }
                }
            }
            io::Result::Ok(())
        };
        tidy().doing(format!("open {}", dir.display()))?;
        let (limit_mib, quotas) = (config.templates.max_upload_mb, config.quotas.clone());
        Ok(Arc::new(Self { dir, limit_mib, quotas, storage_quota: storage_quota.clone() }))
    }

    fn path(&self, team: &str, hash: &str) -> Result<PathBuf> {
        if hash.len() != 64 || !hash.bytes().all(|byte| byte.is_ascii_hexdigit()) {
            return Err(Error::Invalid("a files hash must be 64 hex digits".into()));
        }
        Ok(self.dir.join(hex::encode(team)).join(hash.to_ascii_lowercase()))
    }

    pub(crate) async fn forget_unused(&self, age: Duration) -> Result<()> {
        let dir = self.dir.clone();
        let forget = move || {
            for team in fs::read_dir(dir)? {
                remove_unused(&team?.path(), age)?;
            }
            io::Result::Ok(())
        };
        blocking(move || forget().doing("remove old uploads")).await
    }
}

/// Removes the files that have not been used for `age`, and gives the bytes of the rest.
fn remove_unused(folder: &Path, age: Duration) -> io::Result<u64> {
    let mut kept = 0;
    for file in fs::read_dir(folder)? {
        let file = file?;
        let weight = file.metadata().and_then(|metadata| {
            if metadata.modified()?.elapsed().is_ok_and(|unused| unused > age) {
                return fs::remove_file(file.path()).map(|()| 0);
            }
            Ok(metadata.len())
        });
        match weight {
            // Another upload has just ended, or made room.
            Err(error) if error.kind() == io::ErrorKind::NotFound => {}
            weight => kept += weight?,
        }
    }
    Ok(kept)
}

/// Whether a team's uploads are under `limit` bytes, if need be without its idle ones.
fn has_room(folder: &Path, limit: u64) -> io::Result<bool> {
    Ok(remove_unused(folder, Duration::MAX)? < limit || remove_unused(folder, IDLE)? < limit)
}

impl Uploads {
    /// A team cannot delete its uploads, so they do not use up its storage quota. They have an
    /// allowance of the same size to themselves.
    async fn check_room(&self, team: &str, folder: &Path) -> Result<()> {
        let Some(limit) = self.quotas.of(team).storage_mb else { return Ok(()) };
        let folder = folder.to_owned();
        let look = move || has_room(&folder, limit.saturating_mul(MIB)).doing("count the uploads");
        if blocking(look).await? {
            return Ok(());
        }
        Err(Error::Exhausted(format!(
            "team {team:?} has reached its maximum number of concurrent MiB uploaded ({limit}); \
             an upload makes way {} hours after its last use",
            IDLE.as_secs() / 3600
        )))
    }

    /// Where the team's upload of this name is, if it has one. Asking counts as a use.
    pub fn find(&self, team: &str, hash: &str) -> Result<Option<PathBuf>> {
        let path = self.path(team, hash)?;
        match File::open(&path).and_then(|file| file.set_modified(SystemTime::now())) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
            other => other.map(|()| Some(path)).doing("open an upload"),
        }
    }

    /// Refuses an upload of `bytes` if that is over the node's limit or the team's whole quota.
    pub fn check_size(&self, team: &str, bytes: u64) -> Result<()> {
        let quota = self.quotas.of(team).storage_mb;
        if let Some(quota) = quota.filter(|quota| bytes >= quota.saturating_mul(MIB)) {
            return Err(Error::TooLarge(format!(
                "the upload does not fit in the {quota} MiB of team {team:?} (its quota's storage_mb)"
            )));
        }
        let limit_mib = self.limit_mib;
        if bytes > limit_mib.saturating_mul(MIB) {
            return Err(Error::TooLarge(format!(
                "the upload is over {limit_mib} MiB (the node's templates.max_upload_mb)"
            )));
        }
        Ok(())
    }

    /// Stores an upload. It appears whole or not at all.
    pub async fn store(
        &self,
        team: &str,
        hash: &str,
        body: impl Stream<Item = io::Result<Bytes>>,
    ) -> Result<()> {
        const WHAT: &str = "store the upload";
        let path = self.path(team, hash)?;
        self.storage_quota.check(team)?;
        let folder = path.parent().unwrap_or(Path::new("."));
        fs::create_dir_all(folder).doing(WHAT)?;
        self.check_room(team, folder).await?;
        let partial = tempfile::NamedTempFile::with_prefix_in(PARTIAL, folder).doing(WHAT)?;
        let (file, partial) = partial.into_parts();
        let mut file = tokio::fs::File::from_std(file);
        let (mut body, mut size, mut counted) = (pin!(body), 0, 0);
        while let Some(chunk) = body.next().await {
            let chunk = chunk.map_err(|e| Error::Invalid(format!("the upload broke off: {e}")))?;
            size += chunk.len() as u64;
            self.check_size(team, size)?;
            file.write_all(&chunk).await.doing(WHAT)?;
            if size - counted >= RECOUNT_BYTES {
                counted = size;
                self.check_room(team, folder).await?;
            }
        }
        file.flush().await.doing(WHAT)?;
        self.check_room(team, folder).await?;
        file.sync_data().await.doing(WHAT)?;
        partial.persist(path).doing(WHAT)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_idle_uploads_make_way_and_only_when_room_is_short() {
        let folder = tempfile::tempdir().unwrap();
        let [idle, fresh] = ["idle", "fresh"].map(|name| folder.path().join(name));
        for path in [&idle, &fresh] {
            fs::write(path, [0; 10]).unwrap();
        }
        File::open(&idle).unwrap().set_modified(SystemTime::now() - 2 * IDLE).unwrap();
        assert!(has_room(folder.path(), 21).unwrap() && idle.exists());
        assert!(has_room(folder.path(), 20).unwrap() && !idle.exists());
        assert!(!has_room(folder.path(), 10).unwrap() && fresh.exists());
    }
}
