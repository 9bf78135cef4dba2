//! The folders and files of one state.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use ortet_diskreader::{FileKind, Listing, Tree};

use super::states::State;
use super::{Diffs, Side, checked_path, disks};
use crate::disk_reader::{SealedDisk, of_reader};
use crate::download::Download;
use crate::error::{Error, Result};
use crate::meters::Operation;

impl Diffs {
    /// What is at `path`, with at most `most` entries if it is a folder. Also gives the state,
    /// and the path without needless slashes and dots.
    pub async fn list(
        self: &Arc<Self>,
        team: &str,
        name: &str,
        path: &Path,
        most: usize,
    ) -> Result<(Side, PathBuf, Listing)> {
        let path = checked_path(path)?;
        let state = Box::pin(self.state(team, name, Operation::Browse)).await?;
        self.read(move |diffs| {
            let listing = diffs.at_path(&state, &path, |tree, inside| tree.list(inside, most))?;
            Ok((state.side, path, listing))
        })
        .await
    }

    /// The first `most` bytes of a regular file, and whether the state [is whole](Side::is_whole).
    pub async fn content(
        self: &Arc<Self>,
        team: &str,
        name: &str,
        path: &Path,
        most: u64,
    ) -> Result<(Download, bool)> {
        let path = checked_path(path)?;
        let state = Box::pin(self.state(team, name, Operation::Browse)).await?;
        let is_whole = state.side.is_whole;
        let written = self.download(team, move |diffs, spool| {
            let info =
                diffs.at_path(&state, &path, |tree, inside| tree.copy(inside, most, spool))?;
            let what = match info.kind {
                FileKind::File => return Ok(()),
                FileKind::Folder => "a folder".into(),
                FileKind::Symlink(target) => {
                    format!("a link to {:?}", String::from_utf8_lossy(&target))
                }
                FileKind::Special(_) => "a device, pipe or socket".into(),
            };
            Err(Error::Invalid(format!("{path:?} is {what}, and not a regular file")))
        });
        Ok((written.await?, is_whole))
    }

    /// Gives `work` the disk that holds `path`, and the path on that disk. This blocks.
    fn at_path<T>(
        &self,
        state: &State,
        path: &Path,
        work: impl FnOnce(&mut Tree<'_>, &Path) -> ortet_diskreader::Result<Option<T>>,
    ) -> Result<T> {
        let mut stopwatch = self.meters.stopwatch(Operation::Browse);
        let missing = || {
            let state = &state.side.description;
            Error::NotFound(format!("{path:?} is not in {state}; links in a path are not followed"))
        };
        // The root disk comes first, and no drive is inside another.
        let holding = disks(&state.disks)
            .filter_map(|(root, stack)| Some((path.strip_prefix(root).ok()?, stack)));
        let (inside, stack) = holding.last().ok_or_else(missing)?;
        let disk = SealedDisk::open(&self.layers, stack)?;
        let mut tree = Tree::open((self.readers.program)(), &disk).map_err(of_reader)?;
        let found = work(&mut tree, &Path::new("/").join(inside)).map_err(of_reader)?;
        stopwatch.lap("read");
        found.ok_or_else(missing)
    }
}
