//! A dataset: a disk that has the files of a tar or of an image, and nothing else.
//!
//! Only the kernel and the agent choose its blocks, so it is always trusted.

use std::io::{self, Write};

use ortet_agent_client::{DatasetTar, Grow};
use serde_json::json;

use super::DraftDisk;
use crate::archive::{Blob, feed, holds_tar, unpack};
use crate::error::{Error, Result, blocking};
use crate::{DatasetSource, Source};

impl DraftDisk<'_> {
    pub(crate) async fn fill_dataset(&mut self, source: &DatasetSource) -> Result<()> {
        self.is_dataset = true;
        match source {
            DatasetSource::Files { path, owner: (uid, gid) } => {
                let unpacked = self.unpack_files(Blob::open(path)?, DatasetTar::Files(*uid, *gid));
                unpacked.await.map_err(|error| error.about("the uploaded files"))
            }
            DatasetSource::Image(Source::Image { reference, credentials }) => {
                self.pull(reference, credentials.as_ref()).await.map(drop)
            }
            DatasetSource::Image(archive @ Source::Archive { .. }) => {
                self.start_from(archive).await.map(drop)
            }
            DatasetSource::Image(Source::Base | Source::Template(_)) => {
                Err(Error::Invalid("a dataset cannot be made from a template".into()))
            }
        }
    }

    /// The result is not cached, so that deleting the dataset frees its space.
    async fn unpack_files(&mut self, blob: Blob, kind: DatasetTar) -> Result<()> {
        let (probed, budget) = (blob.clone(), self.job.budget());
        let has_containers = self.job.workshop.has_containers();
        let tar_bytes = blocking(move || {
            if !holds_tar(&probed) {
                let why = "they are not a tar archive that holds a file. It may be plain, or \
                    compressed with gzip, zstd, xz or bzip2; unpack a zip file into a folder first";
                return Err(Error::Invalid(why.into()));
            }
            // A container's disk cannot grow meanwhile, and unpacking twice costs more than this.
            let mut counted = ByteCount(0);
            if has_containers {
                unpack(&probed, &budget, &mut counted, |_| {})?;
            }
            Ok(counted.0)
        })
        .await?;
        self.start_empty().await?;
        self.info(&format!("Unpacking the files ({} KiB)", blob.len().div_ceil(1024)));
        loop {
            let agent = self.agent_with_room(tar_bytes + tar_bytes / 4).await?;
            let (blob, budget, log) = (blob.clone(), self.job.budget(), self.job.log.clone());
            let produce = move |tar: &mut dyn Write| {
                unpack(&blob, &budget, tar, |read| log.progress("files", read, Some(blob.len())))
            };
            match feed(produce, |tar| agent.add_to_dataset(tar, kind)).await {
                Ok(()) => return self.seal(&agent).await,
                Err(error) if self.make_room_after(&error) => {}
                Err(error) => return Err(error),
            }
        }
    }

    /// Makes room for the changes of sandboxes, and takes away what the builder's boots have added.
    pub(super) async fn finish_dataset(&mut self) -> Result<()> {
        let grow = Grow::Free(self.job.size.min_free);
        self.info("Sizing the disk");
        let Some(mut work) = self.begin_trusted(json!(["dataset", grow])).await? else {
            unreachable!("this step is never cached");
        };
        self.grow(&mut work, grow).await?;
        work.agent.finish_dataset().await?;
        self.seal(&work.agent).await
    }
}

struct ByteCount(u64);

impl Write for ByteCount {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.0 += bytes.len() as u64;
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
