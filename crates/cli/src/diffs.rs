//! `ortet diff` and `ortet files`.

use std::io::{self, IsTerminal, Write};
use std::path::{Path, PathBuf};

use anyhow::Result;
use indicatif::HumanBytes;
use ortet_api::client::{Client, DiffOf, Response};
use ortet_api::{DiskEntry, FileChange, FileInfo, header};

use crate::output::{Format, Row, note, printable};

const UNFLUSHED: &str = "The files that a guest had not synced are missing, since the node could \
    not flush them from its memory";

#[derive(Debug, clap::Args)]
pub struct Diff {
    /// A sandbox, snapshot or template. Alone, it is compared with where it was forked or created
    #[arg(value_name = "A")]
    first: String,
    /// Another one, to list the changes from A to B
    #[arg(value_name = "B")]
    second: Option<String>,
    /// Only this file or folder. Repeat it for several
    #[arg(long = "path", value_name = "PATH")]
    paths: Vec<PathBuf>,
    /// Print a patch that `git apply` takes. On a terminal, print one that is only to be read
    #[arg(short, long, conflicts_with_all = ["json", "quiet"])]
    patch: bool,
    /// Make the patch for this folder, such as a repository, and count its paths from there
    #[arg(long, value_name = "FOLDER", requires = "patch")]
    relative: Option<PathBuf>,
    #[command(flatten)]
    format: Format,
}

#[derive(Debug, clap::Subcommand)]
pub enum Files {
    /// List a folder
    Ls {
        /// A sandbox, snapshot or template
        state: String,
        /// An absolute path. No link is followed
        #[arg(default_value = "/")]
        path: PathBuf,
        #[command(flatten)]
        format: Format,
    },
    /// Print a file
    Cat {
        /// A sandbox, snapshot or template
        state: String,
        /// An absolute path. No link is followed
        path: PathBuf,
    },
}

impl Diff {
    pub(crate) async fn run(self, client: &Client) -> Result<()> {
        let of = match self.second {
            Some(to) => DiffOf { from: Some(self.first), to, paths: self.paths },
            None => DiffOf { from: None, to: self.first, paths: self.paths },
        };
        if self.patch {
            let folder = self.relative.as_deref().unwrap_or(Path::new("/"));
            return print(client.patch(&of, folder, !io::stdout().is_terminal()).await?).await;
        }
        let ortet_api::Diff { from, to, added, changed, removed, changes, .. } =
            client.diff(&of).await?;
        self.format.many(&changes)?;
        let (from, to) = (from.description, to.description);
        note(&format!(
            "{added} added, {changed} changed and {removed} removed in {to} since {from}"
        ));
        Ok(())
    }
}

impl Files {
    pub(crate) async fn run(self, client: &Client) -> Result<()> {
        match self {
            Self::Cat { state, path } => print(client.disk_content(&state, &path).await?).await,
            Self::Ls { state, path, format } => {
                let listing = client.disk_entries(&state, &path).await?;
                if !listing.of.flushed {
                    note(UNFLUSHED);
                }
                match &*listing.entry.info.kind {
                    "folder" => format.many(&listing.entries),
                    _ => format.many(&[listing.entry]),
                }
            }
        }
    }
}

/// Prints a guest's bytes: as they are, or on a terminal as text that cannot steer it.
async fn print(mut response: Response) -> Result<()> {
    if response.headers().contains_key(header::FLUSHED) {
        note(UNFLUSHED);
    }
    let as_text = |bytes: &[u8]| {
        Vec::from_iter(String::from_utf8_lossy(bytes).split('\n').map(printable)).join("\n")
    };
    let (mut out, mut held) = (io::stdout(), Vec::new());
    while let Some(chunk) = response.chunk().await? {
        if !out.is_terminal() {
            out.write_all(&chunk)?;
            continue;
        }
        // The next chunk may have the rest of the last character.
        held.extend(chunk);
        let unfinished = held.utf8_chunks().last().map_or(0, |last| last.invalid().len());
        let rest = held.split_off(held.len() - unfinished);
        out.write_all(as_text(&std::mem::replace(&mut held, rest)).as_bytes())?;
    }
    out.write_all(as_text(&held).as_bytes())?;
    Ok(out.flush()?)
}

fn size(info: &FileInfo) -> String {
    if info.kind == "file" { HumanBytes(info.size).to_string() } else { String::new() }
}

impl Row for FileChange {
    const COLUMNS: &[&str] = &["PATH", "CHANGE", "TYPE", "SIZE"];

    fn cells(&self) -> Vec<String> {
        let change = match &self.differs[..] {
            [] => self.change.clone(),
            differs => format!("{}: {}", self.change, differs.join(", ")),
        };
        let info = self.after.as_ref().or(self.before.as_ref());
        let (kind, size) = info.map(|info| (info.kind.clone(), size(info))).unwrap_or_default();
        vec![self.path.clone(), change, kind, size]
    }
}

impl Row for DiskEntry {
    const COLUMNS: &[&str] = &["NAME", "TYPE", "SIZE", "MODE", "OWNER", "MODIFIED", "TARGET"];

    fn cells(&self) -> Vec<String> {
        let info = &self.info;
        vec![
            self.name.clone(),
            info.kind.clone(),
            size(info),
            format!("{:04o}", info.mode),
            format!("{}:{}", info.uid, info.gid),
            info.modified.map(|time| format!("{time:.0}")).unwrap_or_default(),
            info.target.clone().unwrap_or_default(),
        ]
    }
}
