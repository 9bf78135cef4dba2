//! Images in the overlaybd format, whose layers are block layers already.

use std::io::{self, Seek};
use std::sync::Arc;

use ortet_store::Stack;
use ortet_util::Hashing;
use tokio::sync::watch;

use crate::archive::DownloadProgress;
use crate::config::gib;
use crate::draft::{DraftDisk, cache_key};
use crate::error::blocking;
use crate::error::{Error, Result};
use crate::oci::{Layer, OciDigest, Stored};

impl DraftDisk<'_> {
    /// Makes the layers of an overlaybd image the present disk. Those in a registry stay there.
    pub(crate) async fn link(&mut self, layers: Vec<Layer>) -> Result<()> {
        let (count, mut key) = (layers.len(), String::new());
        for (number, Layer { diff_id, stored }) in (1..).zip(layers) {
            let origin = match &stored {
                Stored::Remote { session, digest, .. } => format!("{digest} {}", session.place()),
                Stored::Local { digest, .. } => digest.unwrap_or(diff_id).to_string(),
            };
            key = cache_key("block", format!("{key} {origin}").as_bytes());
            let _claim = self.claim(&key).await?;
            if let Some(found) = self.cached(&key).await? {
                self.take_disk(&found);
                continue;
            }
            let title = format!("layer {number}/{count}");
            let (layer, size) = self
                .block_layer(&title, stored, diff_id)
                .await
                .map_err(|error| error.about(title))?;
            let most = self.job.node.config.max_disk_gb;
            if size > gib(most) {
                return Err(Error::DiskTooLarge { asked: size >> 20, most });
            }
            self.built.disk = Stack { size, ..self.built.disk.with(layer) };
            self.remember(&key).await?;
        }
        Ok(())
    }

    /// The layer, and the size of its disk.
    async fn block_layer(
        &self,
        title: &str,
        stored: Stored,
        diff_id: OciDigest,
    ) -> Result<(ortet_store::Layer, u64)> {
        let (layers, mut file) = (self.job.node.layers.clone(), self.job.scratch_file()?);
        match stored {
            Stored::Remote { session, digest, size } => {
                if session.read_range(digest, 0..1).await?.is_some() {
                    let (layers, place) = (layers.clone(), session.place());
                    if let Some(linked) =
                        blocking(move || layers.link(place, ortet_store::Digest(digest.0.0), size))
                            .await?
                    {
                        self.info(&format!("{title} stays in the registry, and is read on demand"));
                        return Ok(linked);
                    }
                }
                self.info(&format!(
                    "Downloading {title}: it has no checksums, or its registry no ranges"
                ));
                self.job.budget().spend(size)?;
                let (download_progress, _watcher) = watch::channel(DownloadProgress::default());
                session
                    .download(digest, size, Arc::new(file.try_clone()?), download_progress)
                    .await?;
            }
            Stored::Local { mut blob, digest } => {
                let mut copy = Hashing::new(file.try_clone()?);
                let found =
                    blocking(move || io::copy(&mut blob, &mut copy).map(|_| copy.finish().0))
                        .await?;
                digest.unwrap_or(diff_id).check(found)?;
            }
        }
        file.rewind()?;
        let most_bytes = gib(self.job.node.config.max_unpacked_gb);
        blocking(move || layers.convert(file, most_bytes)).await
    }
}
