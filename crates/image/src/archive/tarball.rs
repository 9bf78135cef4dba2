//! A tar as a tree that can be looked up.
//!
//! It is read with `tar-core`, since the `tar` crate cuts PAX values at a line break.

use std::collections::BTreeMap;
use std::ffi::OsStr;
use std::fs::File;
use std::io::{self, Read};
use std::ops::Bound;
use std::os::unix::ffi::OsStrExt;
use std::path::{Component, Path, PathBuf};

use tar_core::parse::{Limits, ParseEvent, Parser};

use super::member::BLOCK;
use super::unpack::Compression;
use super::{ArchiveError, Blob, Member, UnpackBudget, unpack};

const MAX_ENTRIES: usize = 1_000_000;

/// The most bytes of names, link targets and attributes in one tar.
const MAX_NAME_BYTES: usize = 256 << 20;

/// The most bytes of headers that one entry may have.
const MAX_HEADER_BYTES: usize = 4 << 20;

const MAX_PATH_BYTES: usize = 4096;

/// As many as Linux follows.
const MAX_LINKS: usize = 40;

/// Paths are relative and have no `.` or `..`. Folders need not have entries of their own.
pub(crate) struct Tarball(BTreeMap<PathBuf, Member>);

/// How much memory the indexes of some tars take together.
#[derive(Default)]
pub(crate) struct IndexSize {
    entries: usize,
    name_bytes: usize,
}

impl IndexSize {
    fn add(&mut self, path: &Path, member: &Member) -> Result<(), ArchiveError> {
        self.entries += 1;
        self.name_bytes += path.as_os_str().len() + member.weight();
        if self.entries > MAX_ENTRIES || self.name_bytes > MAX_NAME_BYTES {
            return Err(ArchiveError::TooManyEntries {
                entries: MAX_ENTRIES,
                bytes: MAX_NAME_BYTES,
            });
        }
        Ok(())
    }
}

impl Tarball {
    /// Indexes `blob`. If it is compressed, `spare` takes the plain tar.
    pub(crate) fn new(
        blob: Blob,
        mut spare: File,
        budget: &UnpackBudget,
    ) -> Result<Self, ArchiveError> {
        if Compression::of(&blob).map_err(ArchiveError::Damaged)? == Compression::None {
            return Self::plain(&blob, budget);
        }
        unpack(&blob, budget, &mut spare, drop)?;
        Self::plain(&Blob::whole(spare).map_err(ArchiveError::Output)?, budget)
    }

    /// Indexes an uncompressed tar. Only the holes of sparse files draw on `budget`.
    pub(crate) fn plain(blob: &Blob, budget: &UnpackBudget) -> Result<Self, ArchiveError> {
        let mut members = BTreeMap::<PathBuf, Member>::new();
        let (mut offset, mut size) = (0, IndexSize::default());
        while let Some((path, mut member)) = next_entry(blob, &mut offset)? {
            budget.spend(member.size - member.stored.len())?;
            if member.kind.is_hard_link() {
                let target = members.get(&clean(&member.link)?).filter(|found| !found.is_folder());
                let Some(target) = target else {
                    return Err(ArchiveError::Entry { path, problem: "is a hard link to no file" });
                };
                member = target.clone();
            }
            size.add(&path, &member)?;
            members.insert(path, member);
        }
        Ok(Self(members))
    }

    /// The entry at exactly `path`.
    pub(crate) fn get(&self, path: &Path) -> Option<&Member> {
        self.0.get(path)
    }

    /// All that is under `folder`, parents first, named relative to it.
    pub(crate) fn under<'a>(
        &'a self,
        folder: &'a Path,
    ) -> impl Iterator<Item = (&'a Path, &'a Member)> {
        let after = self.0.range::<Path, _>((Bound::Excluded(folder), Bound::Unbounded));
        after.map_while(move |(path, member)| Some((path.strip_prefix(folder).ok()?, member)))
    }

    /// A tar of what `keep` takes from under `folder`, and of the folders that lead to it.
    pub(crate) fn select(
        &self,
        folder: &Path,
        keep: impl Fn(&Path) -> bool,
        size: &mut IndexSize,
    ) -> Result<Self, ArchiveError> {
        let kept = self.under(folder).filter(|(path, _)| keep(path));
        let mut members = BTreeMap::new();
        for path in kept.flat_map(|(path, _)| path.ancestors()) {
            if !path.as_os_str().is_empty()
                && !members.contains_key(path)
                && let Some(member) = self.get(&folder.join(path))
            {
                size.add(path, member)?;
                members.insert(path.to_owned(), member.clone());
            }
        }
        Ok(Self(members))
    }

    pub(crate) fn members_mut(&mut self) -> impl Iterator<Item = &mut Member> {
        self.0.values_mut()
    }

    /// Follows the links in `path` as if the tar were the whole filesystem. `None` for a loop.
    pub(crate) fn resolve(&self, path: &Path) -> Option<PathBuf> {
        let mut ahead: Vec<_> = path.components().rev().collect();
        let (mut reached, mut links) = (PathBuf::new(), 0);
        while let Some(component) = ahead.pop() {
            match component {
                Component::RootDir => reached.clear(),
                Component::ParentDir => drop(reached.pop()),
                Component::Normal(name) => {
                    reached.push(name);
                    if let Some(link) = self.get(&reached).filter(|found| found.kind.is_symlink()) {
                        links += 1;
                        if links > MAX_LINKS {
                            return None;
                        }
                        reached.pop();
                        ahead.extend(Path::new(OsStr::from_bytes(&link.link)).components().rev());
                    }
                }
                Component::CurDir | Component::Prefix(_) => {}
            }
        }
        Some(reached)
    }
}

fn clean(name: &[u8]) -> Result<PathBuf, ArchiveError> {
    let path = Path::new(OsStr::from_bytes(&name[..name.len().min(MAX_PATH_BYTES)]));
    if name.len() > MAX_PATH_BYTES {
        let problem = "has a name of over 4096 bytes";
        return Err(ArchiveError::Entry { path: path.into(), problem });
    }
    if path.components().any(|component| component == Component::ParentDir) {
        return Err(ArchiveError::Escapes(path.into()));
    }
    Ok(path.components().filter(|component| matches!(component, Component::Normal(_))).collect())
}

/// Reads the entry at `offset`, and moves that to the next one.
fn next_entry(tar: &Blob, offset: &mut u64) -> Result<Option<(PathBuf, Member)>, ArchiveError> {
    let damaged = |why: String| ArchiveError::Damaged(io::Error::other(why));
    let mut wanted = 4096;
    loop {
        let mut headers = Vec::with_capacity(wanted);
        tar.slice(*offset, wanted as u64)
            .read_to_end(&mut headers)
            .map_err(ArchiveError::Damaged)?;
        let mut parser = Parser::new(Limits::default());
        // It would refuse times before 1970.
        parser.set_ignore_pax_errors(true);
        let event = parser.parse(&headers).map_err(|error| damaged(error.to_string()))?;
        let (consumed, entry, sparse) = match event {
            ParseEvent::Entry { consumed, entry } => (consumed, entry, None),
            ParseEvent::SparseEntry { consumed, entry, sparse_map, real_size } => {
                (consumed, entry, Some((sparse_map, real_size)))
            }
            ParseEvent::GlobalExtensions { consumed, .. } => {
                *offset += consumed as u64;
                continue;
            }
            ParseEvent::End { .. } => return Ok(None),
            ParseEvent::NeedData { .. } if headers.len() == wanted && wanted < MAX_HEADER_BYTES => {
                wanted *= 4;
                continue;
            }
            // The blocks that mark the end may be left out.
            ParseEvent::NeedData { .. } if headers.iter().all(|&byte| byte == 0) => {
                return Ok(None);
            }
            ParseEvent::NeedData { .. } => {
                return Err(damaged("an entry's headers are cut short, or exceed 4 MiB".into()));
            }
        };
        *offset += consumed as u64;
        let path = clean(&entry.path)?;
        return match Member::parsed(&entry, sparse, tar, *offset) {
            Ok(member) => {
                *offset += member.stored.len().next_multiple_of(BLOCK);
                Ok(Some((path, member)))
            }
            Err(problem) => Err(ArchiveError::Entry { path, problem }),
        };
    }
}
