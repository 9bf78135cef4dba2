//! `ortet upload` and `ortet download`, which place things as `cp -r` does. A tree travels as a tar
//! whose one top entry is named [`ROOT`].

pub mod pack;
mod unpack;

use std::io;
use std::os::unix::fs::FileTypeExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use futures_util::{StreamExt, TryStreamExt, stream};
use ortet_api::client::{self, Body, Client, Envd};
use ortet_api::{DownloadRequest, SandboxState};
use tokio::task::spawn_blocking;
use tokio_util::io::{ReaderStream, StreamReader, SyncIoBridge};

use self::pack::Packer;
use crate::output::{Progress, waiting};
use crate::sandboxes;

const ROOT: &str = "root";
/// The last entry of a tar from a guest that could not read all of the tree. It says what went wrong.
const PROBLEMS: &str = "problems";
/// In such a tar, the entry after each file that could not be read to its end.
const DAMAGED: &str = "damaged";
const BUFFER: usize = 256 << 10;
const PLACEMENT: &str = "If DEST is a folder or ends in /, the copy goes inside it. A SOURCE that ends in /. copies the folder's contents.";

#[derive(Debug, clap::Args)]
#[command(after_help = PLACEMENT)]
pub struct Upload {
    /// The sandbox
    id: String,
    /// A file or folder on this machine
    source: String,
    /// A path in the sandbox; a relative one starts at the user's home
    dest: String,
    /// The user who will own the copy; by default the template's
    #[arg(short, long)]
    user: Option<String>,
    /// The Compose service, or @host for the VM itself; by default the project's main one
    #[arg(long, value_name = "NAME")]
    service: Option<String>,
}

impl Upload {
    pub(crate) async fn run(self, client: &Client) -> Result<()> {
        let source = PathBuf::from(&self.source);
        let kind = source.metadata().with_context(|| format!("cannot read {}", self.source))?;
        let is_readable = kind.is_file() || kind.is_dir() || kind.file_type().is_fifo();
        ensure!(is_readable, "{} is not a file, folder or pipe", self.source);
        let envd = sandboxes::open(client, &self.id, self.user.as_deref())
            .await?
            .in_service(self.service.as_deref());
        let dest = match own_name(&self.source) {
            Some(name) if self.dest.ends_with('/') || envd.is_folder(&self.dest).await? => {
                format!("{}/{name}", self.dest.trim_end_matches('/'))
            }
            _ => self.dest,
        };
        let progress = Progress::new("Uploading");
        progress.bytes("Uploading", 0, None);
        let (writer, reader) = tokio::io::duplex(BUFFER);
        let writer = progress.bar().wrap_write(SyncIoBridge::new(writer));
        let (report, packed) = tokio::sync::oneshot::channel();
        let packer = spawn_blocking(move || {
            let result = Packer::new(writer).tree(&source, Path::new(ROOT));
            let _ = report.send(result.is_ok());
            result
        });
        // A failure here must abort the request, or the guest would take half a tree for all of it.
        let verdict = stream::once(packed).filter_map(async |packed| {
            (packed != Ok(true)).then(|| Err(io::Error::other("packing failed")))
        });
        let body = Body::wrap_stream(ReaderStream::with_capacity(reader, BUFFER).chain(verdict));
        let sent = envd.write_tree(&dest, body).await;
        if matches!(sent, Ok(()) | Err(client::Error::Broken(_))) {
            let closed = |error: &io::Error| error.kind() == io::ErrorKind::BrokenPipe;
            match packer.await? {
                Err(error) if !error.downcast_ref().is_some_and(closed) => return Err(error),
                _ => {}
            }
        }
        sent.with_context(|| format!("cannot write {dest}"))
    }
}

#[derive(Debug, clap::Args)]
#[command(after_help = PLACEMENT)]
pub struct Download {
    /// The sandbox
    id: String,
    /// A file or folder in the sandbox; a relative path starts at the user's home
    source: String,
    /// A path on this machine
    #[arg(default_value = ".")]
    dest: String,
    /// The user whose home relative paths start at; by default the template's
    #[arg(short, long)]
    user: Option<String>,
    /// The Compose service, or @host for the VM itself; by default the project's main one
    #[arg(long, value_name = "NAME")]
    service: Option<String>,
    /// Stop if the files come to more than this many MiB
    #[arg(long, value_name = "MIB", default_value_t = 64 << 10)]
    max_size_mb: u64,
}

impl Download {
    pub(crate) async fn run(self, client: &Client) -> Result<()> {
        let dest = PathBuf::from(&self.dest);
        let (folder, name) = match (own_name(&self.source), dest.file_name()) {
            (name, _) if self.dest.ends_with('/') || dest.is_dir() => {
                (dest.clone(), name.unwrap_or(".").into())
            }
            (_, name) => (dest.with_file_name(""), name.context("DEST names no file")?.to_owned()),
        };
        let sandbox = client.sandbox(&self.id).await?;
        let tar = if sandbox.listed.state == SandboxState::Paused {
            ensure!(self.service.is_none(), "--service needs a sandbox that runs; resume it first");
            let request = DownloadRequest { path: self.source.clone(), username: self.user };
            waiting("Opening", client.download(&self.id, &request)).await?
        } else {
            let envd = Envd::new(client, &self.id, sandbox.envd_access_token.as_deref());
            envd.as_user(self.user.as_deref())
                .in_service(self.service.as_deref())
                .read_tree(&self.source)
                .await?
        };
        let tar = tar.bytes_stream();
        let tar =
            StreamReader::new(tar.map_err(|error| io::Error::other(client::Error::from(error))));
        let progress = Progress::new("Downloading");
        progress.bytes("Downloading", 0, None);
        let tar = progress.bar().wrap_read(SyncIoBridge::new(tar));
        let limit = self.max_size_mb.saturating_mul(1 << 20);
        spawn_blocking(move || unpack::unpack(tar, &Path::new(".").join(folder), &name, limit))
            .await?
            .with_context(|| format!("cannot download {}", self.source))
    }
}

/// The name that a copy of `path` gets inside a folder. Without one, only its contents are copied.
fn own_name(path: &str) -> Option<&str> {
    let name = path.trim_end_matches('/').rsplit('/').next();
    name.filter(|name| !matches!(*name, "" | "." | ".." | "~"))
}

#[cfg(test)]
mod tests {
    use super::own_name;

    #[test]
    fn a_path_that_ends_in_a_dot_has_no_name_of_its_own() {
        assert_eq!(["a/b", "/a/b/", "b"].map(own_name), [Some("b"); 3]);
        assert_eq!(["a/.", ".", "/", "~", "a/.."].map(own_name), [None; 5]);
    }
}
