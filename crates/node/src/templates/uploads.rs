//! Files that clients send for builds: COPY sources, build contexts and image archives.
//!
//! The client names each by a hash that the node cannot check, so every team has its own folder.

use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};
use std::pin::pin;
use std::time::{Duration, SystemTime};

use bytes::Bytes;
use futures_util::{Stream, StreamExt};
use tokio::io::AsyncWriteExt;

use crate::Node;
use crate::error::{Doing, Error, Result, blocking};
use crate::snapshot::MIB;

/// Holds uploads under way. Team folders are named in hex, so none can be called this.
const PARTIAL: &str = "partial";

pub(super) struct Uploads(PathBuf);

impl Uploads {
    pub(super) fn open(dir: PathBuf) -> Result<Self> {
        let partial = dir.join(PARTIAL);
        let _ = fs::remove_dir_all(&partial);
        fs::create_dir_all(&partial).doing(&format!("create {}", partial.display()))?;
        Ok(Self(dir))
    }

    fn path(&self, team: &str, hash: &str) -> Result<PathBuf> {
        if hash.len() != 64 || !hash.bytes().all(|byte| byte.is_ascii_hexdigit()) {
            return Err(Error::Invalid("a files hash must be 64 hex digits".into()));
        }
        Ok(self.0.join(hex::encode(team)).join(hash.to_ascii_lowercase()))
    }

    pub(super) async fn forget_unused(&self, age: Duration) -> Result<()> {
        let dir = self.0.clone();
        let forget = move || {
            for team in fs::read_dir(dir)? {
                for file in fs::read_dir(team?.path())? {
                    let file = file?;
                    if file.metadata()?.modified()?.elapsed().is_ok_and(|unused| unused > age) {
                        fs::remove_file(file.path())?;
                    }
                }
            }
            io::Result::Ok(())
        };
        blocking(move || forget().doing("remove old uploads")).await
    }
}

impl Node {
    /// Where the team's upload of this name is, if it has one. Asking counts as a use.
    pub fn upload(&self, team: &str, hash: &str) -> Result<Option<PathBuf>> {
        let path = self.0.templates.uploads.path(team, hash)?;
        match File::open(&path).and_then(|file| file.set_modified(SystemTime::now())) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
            other => other.map(|()| Some(path)).doing("open an upload"),
        }
    }

    /// Refuses an upload of `bytes` if that is over the limit.
    pub fn check_upload_size(&self, bytes: u64) -> Result<()> {
        let limit_mib = self.0.templates.config.max_upload_mb;
        if bytes > limit_mib.saturating_mul(MIB) {
            return Err(Error::TooLarge(format!(
                "the upload is over {limit_mib} MiB (the node's templates.max_upload_mb)"
            )));
        }
        Ok(())
    }

    /// Stores an upload. It appears whole or not at all.
    pub async fn store_upload(
        &self,
        team: &str,
        hash: &str,
        body: impl Stream<Item = io::Result<Bytes>>,
    ) -> Result<()> {
        const WHAT: &str = "store the upload";
        let uploads = &self.0.templates.uploads;
        let path = uploads.path(team, hash)?;
        self.check_storage(team)?;
        let partial = tempfile::NamedTempFile::new_in(uploads.0.join(PARTIAL)).doing(WHAT)?;
        let (file, partial) = partial.into_parts();
        let mut file = tokio::fs::File::from_std(file);
        let (mut body, mut size) = (pin!(body), 0);
        while let Some(chunk) = body.next().await {
            let chunk = chunk.map_err(|e| Error::Invalid(format!("the upload broke off: {e}")))?;
            size += chunk.len() as u64;
            self.check_upload_size(size)?;
            file.write_all(&chunk).await.doing(WHAT)?;
        }
        file.flush().await.doing(WHAT)?;
        file.sync_data().await.doing(WHAT)?;
        fs::create_dir_all(path.parent().unwrap_or(Path::new("."))).doing(WHAT)?;
        partial.persist(path).doing(WHAT)
    }
}
