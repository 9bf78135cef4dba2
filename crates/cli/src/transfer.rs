//! `ortet snapshot push`, `export` and `import`.

use std::fs::File;
use std::io::Write;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use futures_util::TryStreamExt;
use ortet_api::client::{self, Body, Client};
use ortet_api::{ExportRequest, ImportQuery, PushedImage};
use tokio_util::io::ReaderStream;

use crate::image::{credentials, interruptible};
use crate::output::{Format, Progress, Row, note, waiting};

const BUFFER: usize = 256 << 10;

#[derive(Debug, clap::Args)]
pub struct Push {
    /// The snapshot or template
    snapshot: String,
    #[arg(
        help = "REGISTRY/NAME[:TAG] for an overlaybd image, with the login of `docker push`; or \
                  oci-archive:FILE[:NAME[:TAG]] or docker-archive:FILE[:NAME[:TAG]] for a plain image"
    )]
    image: String,
    #[command(flatten)]
    format: Format,
}

impl Push {
    pub(crate) async fn run(self, client: &Client) -> Result<()> {
        let target = match self.image.split_once(':') {
            Some(("oci-archive" | "docker-archive", target)) => target,
            Some(("oci", _)) => bail!("a push writes no folder; use oci-archive:FILE"),
            _ => {
                let image = self.image.strip_prefix("docker://").unwrap_or(&self.image);
                let image = credentials::for_image(image.to_owned())?;
                let pushed = waiting("Pushing", client.push(&self.snapshot, &image)).await?;
                return self.format.one(&pushed);
            }
        };
        // As in skopeo, the path ends at the first colon.
        let (path, name) = target.split_once(':').unwrap_or((target, "snapshot:latest"));
        let request = ExportRequest { image: Some(name.into()), memory: None };
        save(client, &self.snapshot, &request, Path::new(path)).await?;
        note(&format!("Wrote the image {name} to {path}"));
        Ok(())
    }
}

#[derive(Debug, clap::Args)]
pub struct Export {
    /// The snapshot or template
    snapshot: String,
    /// The file to write
    file: PathBuf,
    /// Include its RAM, and so its processes. The file then holds the sandbox's secrets too
    #[arg(long)]
    with_memory: bool,
    /// Include only its files and its template's settings
    #[arg(long, conflicts_with = "with_memory")]
    disk_only: bool,
}

impl Export {
    pub(crate) async fn run(self, client: &Client) -> Result<()> {
        let memory = (self.with_memory || self.disk_only).then_some(self.with_memory);
        save(client, &self.snapshot, &ExportRequest { memory, image: None }, &self.file).await
    }
}

/// The file appears whole or not at all, and only its owner can read it.
async fn save(client: &Client, snapshot: &str, how: &ExportRequest, path: &Path) -> Result<()> {
    let cannot_write = || format!("cannot write {}", path.display());
    ensure!(path.file_name().is_some(), "{path:?} names no file");
    ensure!(path.is_file() || !path.exists(), "{} is not a regular file", path.display());
    let draft = tempfile::NamedTempFile::new_in(Path::new(".").join(path.with_file_name("")));
    let mut draft = draft.with_context(cannot_write)?;
    let progress = Progress::new("Packing");
    interruptible(async {
        let mut reply = client.export(snapshot, how).await?;
        progress.bytes("Downloading", 0, reply.content_length());
        while let Some(chunk) = reply.chunk().await.map_err(client::Error::from)? {
            draft.write_all(&chunk).with_context(cannot_write)?;
            progress.bar().inc(chunk.len() as u64);
        }
        Ok(())
    })
    .await?;
    draft.as_file().sync_all().with_context(cannot_write)?;
    draft.persist(path).map(drop).with_context(cannot_write)
}

#[derive(Debug, clap::Args)]
pub struct Import {
    /// A file that `ortet snapshot export` wrote
    file: PathBuf,
    /// A name to start sandboxes by; using it again moves it to the new snapshot
    #[arg(long)]
    name: Option<String>,
    #[command(flatten)]
    format: Format,
}

impl Import {
    pub(crate) async fn run(self, client: &Client) -> Result<()> {
        let path = self.file.display();
        ensure!(!self.file.is_dir(), "{path} is a folder");
        let file = File::open(&self.file).with_context(|| format!("cannot read {path}"))?;
        let progress = Progress::new("Importing");
        progress.bytes("Importing", 0, Some(file.metadata()?.len()).filter(|bytes| *bytes > 0));
        let bar = progress.bar().clone();
        let chunks = ReaderStream::with_capacity(tokio::fs::File::from_std(file), BUFFER);
        let body = Body::wrap_stream(chunks.inspect_ok(move |chunk| bar.inc(chunk.len() as u64)));
        let imported = client.import(&ImportQuery { name: self.name }, body).await;
        drop(progress);
        self.format.one(&imported.with_context(|| format!("cannot import {path}"))?)
    }
}

impl Row for PushedImage {
    const COLUMNS: &[&str] = &["IMAGE", "DIGEST"];

    fn cells(&self) -> Vec<String> {
        vec![self.image.clone(), self.digest.clone()]
    }
}
