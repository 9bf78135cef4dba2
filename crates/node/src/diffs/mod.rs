//! What changed between two states, and the files of one. A state is a sandbox, a snapshot or a
//! template, and is read from its sealed disks.
//!
//! ```text
//!  name ─ states ─► snapshot ─ flush ─► disks ─┬─ layers above the common ones ─► written ranges ─┐
//!                                              └─ common layers ─ indexes ───────► index ─────────┴─► comparison
//! ```

mod browse;
mod flush;
mod indexes;
mod loans;
mod states;

use std::collections::BTreeSet;
use std::path::{Component, Path, PathBuf};
use std::sync::Arc;

use futures_util::StreamExt;
use ortet_diskreader::{Change, Comparison, Patch, Tree};
use ortet_store::{Layers, Stack};
use tokio::sync::Semaphore;

pub(crate) use self::flush::Flusher;
use self::indexes::Indexes;
pub use self::states::{Side, SideKind, is_sandbox_id};
use crate::disk_reader::{DiskReaders, SealedDisk, of_reader};
use crate::download::{Download, Spool};
use crate::error::{Context, Error, Result, blocking};
use crate::meters::{Meters, Operation};
use crate::model::snapshot::Snapshot;
use crate::repository::RepositoryClient;
use crate::sandbox::Sandboxes;
use crate::templates::Templates;
use crate::transfers::TransferTurns;

const MAX_PATHS: usize = 256;
const MAX_PATH_BYTES: usize = 4095;

/// Takes requests for diffs, patches, listings and files.
pub struct Diffs {
    pub(crate) sandboxes: Arc<Sandboxes>,
    pub(crate) templates: Arc<Templates>,
    pub(crate) readers: Arc<DiskReaders>,
    /// Half of the readers' turns, so that no queue of diffs holds up grading.
    pub(crate) share_of_readers: Arc<Semaphore>,
    pub(crate) flusher: Arc<Flusher>,
    pub(crate) indexes: Indexes,
    /// For answers that wait on the node's disk until their clients have read them.
    pub(crate) turns: TransferTurns,
    pub(crate) layers: Layers,
    pub(crate) meters: Meters,
    /// The way by which a sandbox's disks reach another node.
    pub(crate) repository: Option<RepositoryClient>,
}

/// What to compare.
#[derive(Clone, Debug, Default)]
pub struct DiffRequest {
    /// The earlier state. Without it, that is where `to` began.
    pub from: Option<String>,
    /// What [`Diffs::lend`] gave on the node that has `from`, if that is another node.
    pub loan: Option<String>,
    /// The later state.
    pub to: String,
    /// Only these files and folders, unless there are none.
    pub paths: Vec<PathBuf>,
}

/// How to write a patch.
#[derive(Clone, Debug)]
pub struct PatchOptions {
    /// The folder that it is for, from which its paths are counted.
    pub folder: PathBuf,
    /// False for a patch that is only to be read, and needs no binary data.
    pub binary: bool,
}

/// What changed.
#[derive(Debug)]
pub struct Diff {
    /// The earlier state.
    pub from: Side,
    /// The later state.
    pub to: Side,
    /// By path.
    pub changes: Vec<Change>,
}

impl Diffs {
    /// The files that were added, changed or removed.
    pub async fn diff(self: &Arc<Self>, team: &str, request: DiffRequest) -> Result<Diff> {
        let paths = checked_paths(&request.paths, Path::new("/"))?;
        let (from, to) = Box::pin(self.both_states(team, &request)).await?;
        self.read(move |diffs| {
            let mut changes = Vec::new();
            diffs.compare([&from.disks, &to.disks], &paths, |_, found| {
                changes.extend(found);
                Ok(())
            })?;
            changes.sort_by(|a, b| a.path.cmp(&b.path));
            Ok(Diff { from: from.side, to: to.side, changes })
        })
        .await
    }

    /// The same as a patch, and whether both states [are whole](Side::is_whole).
    pub async fn patch(
        self: &Arc<Self>,
        team: &str,
        request: DiffRequest,
        PatchOptions { folder, binary }: PatchOptions,
    ) -> Result<(Download, bool)> {
        let folder = checked_path(&folder)?;
        let paths = checked_paths(&request.paths, &folder)?;
        let (from, to) = Box::pin(self.both_states(team, &request)).await?;
        let is_whole = from.side.is_whole && to.side.is_whole;
        let written = self.download(team, move |diffs, spool| {
            let mut patch = Patch::new(spool, folder, binary);
            diffs.compare([&from.disks, &to.disks], &paths, |comparison, found| {
                patch.add(comparison, &found).map_err(of_reader)
            })
        });
        Ok((written.await?, is_whole))
    }

    /// Does `work` on a thread, in a turn at the disk readers.
    async fn read<T: Send + 'static>(
        self: &Arc<Self>,
        work: impl FnOnce(&Self) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let mut turns = Vec::new();
        for queue in [&self.share_of_readers, &self.readers.turns] {
            turns.push(queue.clone().acquire_owned().await.doing("wait for a disk reader")?);
        }
        let diffs = self.clone();
        blocking(move || {
            let _turns = turns;
            work(&diffs)
        })
        .await
    }

    /// The same, for work that writes a file for the client. A failure is known before any is sent.
    async fn download(
        self: &Arc<Self>,
        team: &str,
        write: impl FnOnce(&Self, &mut Spool) -> Result<()> + Send + 'static,
    ) -> Result<Download> {
        let turn = self.turns.transfer(team).await?;
        let written = self.read(move |diffs| {
            let mut spool = diffs.readers.spool()?;
            write(diffs, &mut spool)?;
            Ok((spool.finish()?, turn))
        });
        let (file, turn) = written.await?;
        let Download { bytes, body } = Download::file(file);
        Ok(Download { bytes, body: body.inspect(move |_| _ = &turn).boxed() })
    }

    /// Gives `take` the changes of each disk. This blocks.
    fn compare(
        &self,
        states: [&Snapshot; 2],
        paths: &[PathBuf],
        mut take: impl FnMut(&mut Comparison<'_>, Vec<Change>) -> Result<()>,
    ) -> Result<()> {
        let roots: BTreeSet<_> = states.into_iter().flat_map(disks).map(|(root, _)| root).collect();
        for root in roots {
            let stacks = states.map(|it| disks(it).find(|(at, _)| *at == root).map(|it| it.1));
            let is_wanted = paths.iter().any(|it| it.starts_with(root) || root.starts_with(it));
            let [old, new] = stacks.map(|stack| stack.map(Stack::record));
            if !is_wanted || old == new {
                continue;
            }
            let mut stopwatch = self.meters.stopwatch(Operation::Diff);
            let open = |stack: Option<&Stack>| stack.map(|it| SealedDisk::open(&self.layers, it));
            let sealed = [open(stacks[0]).transpose()?, open(stacks[1]).transpose()?];
            let (common, index) = match stacks {
                [Some(old), Some(new)] => self.index_below(old, new, &mut stopwatch)?,
                _ => (0, Arc::default()),
            };
            let tree = |side: usize| {
                let tree = sealed[side].as_ref().map(|it| Tree::open((self.readers.program)(), it));
                tree.transpose().map_err(of_reader)
            };
            let mut comparison = Comparison {
                trees: [tree(0)?, tree(1)?],
                root: root.into(),
                index: Option::as_ref(&index),
                written: sealed.iter().flatten().flat_map(|it| it.written_above(common)).collect(),
            };
            let mut changes = comparison.changes(paths).map_err(of_reader)?;
            // The root disk has the folder on which a drive is mounted.
            changes.retain(|change| change.path != root || !change.differs.is_empty());
            take(&mut comparison, changes)?;
            stopwatch.lap("compare");
        }
        Ok(())
    }
}

/// Each disk with the folder that it is mounted on.
fn disks(snapshot: &Snapshot) -> impl Iterator<Item = (&Path, &Stack)> {
    let mounts = snapshot.layout.mounts.iter().map(|mount| Path::new(&mount.path));
    std::iter::once(Path::new("/")).chain(mounts).zip(&snapshot.disks)
}

fn checked_path(path: &Path) -> Result<PathBuf> {
    let bytes = path.as_os_str().as_encoded_bytes();
    if bytes.len() > MAX_PATH_BYTES {
        let why = format!("a path has {} bytes; the limit is {MAX_PATH_BYTES}", bytes.len());
        return Err(Error::Invalid(why));
    }
    let climbs = path.components().any(|part| part == Component::ParentDir);
    if !path.is_absolute() || climbs || bytes.contains(&0) {
        let why = format!("the path {path:?} must be absolute, without '..' and without NUL");
        return Err(Error::Invalid(why));
    }
    Ok(path.components().collect())
}

/// `paths`, which must be inside `folder`, or else that folder.
fn checked_paths(paths: &[PathBuf], folder: &Path) -> Result<Vec<PathBuf>> {
    if paths.len() > MAX_PATHS {
        return Err(Error::Invalid(format!("{} paths; the limit is {MAX_PATHS}", paths.len())));
    }
    if paths.is_empty() {
        return Ok(vec![folder.into()]);
    }
    let check = |path: &PathBuf| match checked_path(path)? {
        path if path.starts_with(folder) => Ok(path),
        path => Err(Error::Invalid(format!("the path {path:?} is outside {folder:?}"))),
    };
    paths.iter().map(check).collect()
}
