//! Reads the taken paths of one disk, and writes the archives that replace them. All of this blocks.

use std::collections::{BTreeMap, BTreeSet};
use std::io::Write;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::{Duration, Instant};

use ortet_diskreader::{
    Attributes, Entry, Error as ReadError, Kind, Limits, Query, Reader, TarWriter,
};
use ortet_store::{Layers, Stack};

use super::Failure;
use super::links::stays_inside;
use super::paths::Group;
use crate::disk_reader::{SealedDisk, WHITEOUT};
use crate::error::Error;

/// For the paths of one disk together.
const LIMITS: Limits = Limits { entries: 1_000_000, bytes: 16 << 30 };

/// A million honest links take seconds.
const LINKS_LIMIT: Duration = Duration::from_secs(300);

/// In a layer, this name in a folder empties it.
const OPAQUE: &str = ".wh..wh..opq";

const SET_ID_BITS: u32 = 0o6000;

pub(super) struct Transfer {
    program: fn() -> Command,
    group: Group,
    start: SealedDisk,
    parent: SealedDisk,
}

impl Transfer {
    pub(super) fn open(
        program: fn() -> Command,
        layers: &Layers,
        group: Group,
        start: &Stack,
        parent: &Stack,
    ) -> Result<Self, Failure> {
        let open = |stack| SealedDisk::open(layers, stack);
        Ok(Self { program, group, start: open(start)?, parent: open(parent)? })
    }

    /// A layer that removes what the starting state has at the taken paths.
    pub(super) fn removals(&self) -> Result<Vec<u8>, Failure> {
        let paths = &self.group.paths;
        let above: BTreeSet<_> = paths.iter().flat_map(|path| path.ancestors()).collect();
        let before = self.look_in_start(above)?;
        let now = self.look(&self.parent, paths.iter().map(PathBuf::as_path))?;
        let mut layer = TarWriter::new(Vec::new());
        for path in paths {
            check_no_link_is_followed(path, &before, now.get(path))?;
            let whiteout = match (before.get(path), now.get(path)) {
                (None, _) => continue,
                // The folder itself stays, as it may be a process's working directory.
                (Some(Kind::Folder), Some(Kind::Folder)) => path.join(OPAQUE),
                _ if self.group.on_disk(path).is_some_and(|path| path.parent().is_none()) => {
                    return Err(Failure::Parent(format!("the drive at {path:?} has no root")));
                }
                _ => {
                    let name = path.file_name().unwrap_or_default().to_string_lossy();
                    path.with_file_name(format!("{WHITEOUT}{name}"))
                }
            };
            let (kind, attributes) = (Kind::File { size: 0, data: vec![] }, Attributes::default());
            layer.append(&Entry { path: whiteout, kind, attributes }, |_| Ok(()))?;
        }
        Ok(layer.finish()?)
    }

    /// Writes the parent's files as a tar, without what could give the agent a hold on the grader.
    /// Gives the paths that were left out.
    pub(super) fn write(&self, to: &mut dyn Write) -> Result<Vec<PathBuf>, Failure> {
        let query = self.query(self.group.paths.iter().map(PathBuf::as_path), true);
        let (mut tar, mut links, mut left_out) = (TarWriter::new(to), Vec::new(), Vec::new());
        self.new_folders_above()?.iter().try_for_each(|it| tar.append(it, |_| Ok(())))?;
        let mut reader = Reader::start((self.program)(), &self.parent, &query)?;
        while let Some(mut entry) = reader.next_entry()? {
            entry.path = self.group.in_guest(&entry.path);
            // The other kinds hold file capabilities and the like.
            entry.attributes.xattrs.retain(|(name, _)| name.starts_with("user."));
            if entry.kind != Kind::Folder {
                entry.attributes.mode &= !SET_ID_BITS;
            }
            match &mut entry.kind {
                Kind::Symlink(_) => links.push(entry),
                // A device opens the disk or RAM to anyone, and a pipe would hang its reader.
                Kind::Special(_) => left_out.push(entry.path),
                kind => {
                    if let Kind::HardLink(first) = kind {
                        *first = self.group.in_guest(first);
                    }
                    tar.append(&entry, |to| reader.copy_content(to))?;
                }
            }
        }
        drop(reader);

        let targets: BTreeMap<_, _> = links.iter().filter_map(link_and_target).collect();
        let leaving = self.leaving(&targets)?;
        // A link that the starting state has too is not the agent's.
        let before = self.look_in_start(leaving.iter().copied())?;
        for link in &links {
            if leaving.contains(&*link.path) && before.get(&link.path) != Some(&link.kind) {
                left_out.push(link.path.clone());
            } else {
                tar.append(link, |_| Ok(()))?;
            }
        }
        tar.finish()?;
        Ok(left_out)
    }

    /// The folders above the taken files that the starting state lacks, with the parent's owner
    /// and mode. Made by root, they would be closed to a grader that runs as the agent did.
    fn new_folders_above(&self) -> Result<Vec<Entry>, Failure> {
        let taken = self.look(&self.parent, self.group.paths.iter().map(PathBuf::as_path))?;
        let above: BTreeSet<_> = taken.keys().flat_map(|path| path.ancestors().skip(1)).collect();
        let before = self.look_in_start(above.iter().copied())?;
        let mut new =
            self.entries(&self.parent, above.into_iter().filter(|it| !before.contains_key(*it)))?;
        new.retain(|entry| entry.kind == Kind::Folder);
        new.iter_mut().for_each(|folder| folder.attributes.xattrs.clear());
        Ok(new)
    }

    /// The links that lead out of the taken paths.
    fn leaving<'a>(
        &self,
        targets: &BTreeMap<&'a Path, &Path>,
    ) -> Result<BTreeSet<&'a Path>, Failure> {
        let (began, mut leaving) = (Instant::now(), BTreeSet::new());
        for link in targets.keys() {
            if began.elapsed() > LINKS_LIMIT {
                let seconds = LINKS_LIMIT.as_secs();
                return Err(Failure::Parent(format!("its links take over {seconds} s to follow")));
            }
            if !stays_inside(link, targets, &self.group.paths) {
                leaving.insert(*link);
            }
        }
        Ok(leaving)
    }

    fn query<'a>(&self, paths: impl IntoIterator<Item = &'a Path>, whole: bool) -> Query {
        let paths = paths.into_iter().filter_map(|path| self.group.on_disk(path)).collect();
        Query { paths, recursive: whole, content: whole, limits: LIMITS }
    }

    /// What is at each of these paths, if anything is.
    fn look<'a>(
        &self,
        disk: &SealedDisk,
        paths: impl IntoIterator<Item = &'a Path>,
    ) -> Result<BTreeMap<PathBuf, Kind>, ReadError> {
        Ok(self.entries(disk, paths)?.into_iter().map(|entry| (entry.path, entry.kind)).collect())
    }

    fn entries<'a>(
        &self,
        disk: &SealedDisk,
        paths: impl IntoIterator<Item = &'a Path>,
    ) -> Result<Vec<Entry>, ReadError> {
        let (query, mut found) = (self.query(paths, false), Vec::new());
        if !query.paths.is_empty() {
            let mut reader = Reader::start((self.program)(), disk, &query)?;
            while let Some(entry) = reader.next_entry()? {
                found.push(Entry { path: self.group.in_guest(&entry.path), ..entry });
            }
        }
        Ok(found)
    }

    fn look_in_start<'a>(
        &self,
        paths: impl IntoIterator<Item = &'a Path>,
    ) -> Result<BTreeMap<PathBuf, Kind>, Failure> {
        self.look(&self.start, paths).map_err(|error| match error {
            ReadError::Disk(why) => {
                Error::Conflict(format!("cannot read the starting state's disk: {why}")).into()
            }
            error => error.into(),
        })
    }
}

fn link_and_target(entry: &Entry) -> Option<(&Path, &Path)> {
    match &entry.kind {
        Kind::Symlink(target) => Some((&entry.path, target)),
        _ => None,
    }
}

/// Files would land outside a path that leads through a link of the starting state's. And of a path
/// that is such a link, the link would be taken, and not the work behind it.
fn check_no_link_is_followed(
    path: &Path,
    before: &BTreeMap<PathBuf, Kind>,
    now: Option<&Kind>,
) -> Result<(), Error> {
    for at in path.ancestors() {
        let why = match before.get(at) {
            Some(link @ Kind::Symlink(target)) if at != path || now == Some(link) => {
                format!("is a link to {target:?}; name the path that it leads to")
            }
            Some(kind) if at != path && *kind != Kind::Folder => "is not a folder".into(),
            _ => continue,
        };
        let message = format!("cannot take {path:?}: in the starting state, {at:?} {why}");
        return Err(Error::Invalid(message));
    }
    Ok(())
}
