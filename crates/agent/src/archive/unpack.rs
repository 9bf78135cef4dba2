//! Decides where each entry of an archive goes, and what it replaces.

use std::collections::{BTreeMap, HashSet};
use std::ffi::{OsStr, OsString};
use std::fs::{self, DirBuilder, File};
use std::hash::{BuildHasher, RandomState};
use std::io::{self, ErrorKind, Read};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{DirBuilderExt, lchown, symlink};
use std::path::{Component, Path, PathBuf};

use rustix::fs::{CWD, FileType, Mode, Timestamps};

use super::reader::{Entry, Kind, Reader};
use super::store::{self, Reserve};
use crate::error::{Context, Result, invalid, on_file};
use crate::system::{container, times_of};
use crate::users::Owner;

const WHITEOUT: &[u8] = b".wh.";
const OPAQUE: &[u8] = b".wh..opq";
/// AUFS's own bookkeeping, which very old layers contain.
const AUFS_PREFIX: &[u8] = b".wh..wh.";

const MAX_LINKS_FOLLOWED: usize = 255;

/// What an entry takes apart from its content, at most.
const ENTRY_BYTES: u64 = 8192;

pub enum Rules {
    /// An OCI layer: it has whiteouts, any entry replaces any other, and folders that it does not
    /// name keep their times.
    Layer,
    Merge(Merge),
}

/// A copy: a link to a folder counts as that folder, and folders and files never replace each other.
pub struct Merge {
    pub destination: PathBuf,
    /// The name in the archive that stands for `destination`, if that is not the archive's root.
    pub top: Option<&'static str>,
    pub owner: Option<Owner>,
    pub mode: Option<u32>,
    /// Whether folders that were there before keep their attributes.
    pub keep_folders: bool,
}

pub fn unpack(source: &mut dyn Read, rules: &Rules, reserve: Reserve<'_>) -> Result<()> {
    let merge = match rules {
        Rules::Layer => None,
        Rules::Merge(merge) => Some(merge),
    };
    let mut unpacker = Unpacker { merge, ..Unpacker::default() };
    if let Some(Merge { destination, top: None, .. }) = merge {
        unpacker.resolve(destination, true).doing(on_file("create", destination))?;
    }
    let mut tar = Reader::new(source);
    while let Some(entry) = tar.next()? {
        reserve(ENTRY_BYTES)?;
        unpacker.apply(entry, &mut tar, reserve)?;
    }
    // Last, because every change inside a folder sets its time.
    unpacker.folder_times.iter().try_for_each(|(folder, times)| {
        store::set_times(folder, times).doing(on_file("set the times of", folder))
    })
}

/// No path that it holds contains a symbolic link, except the first path in `last_folder`.
#[derive(Default)]
struct Unpacker<'a> {
    merge: Option<&'a Merge>,
    /// The folder that was last asked for, and where that led.
    last_folder: Option<(PathBuf, PathBuf)>,
    folder_times: BTreeMap<PathBuf, Timestamps>,
    /// For a layer: every path that the layer has written, and their parent folders. The layer's
    /// whiteouts do not remove these. For a copy: the folders that the copy has made. Paths are
    /// kept as hashes, since there may be millions.
    ours: HashSet<u64>,
    hasher: RandomState,
    /// The device nodes that a container has left out, by their names in the archive.
    skipped: HashSet<PathBuf>,
}

impl Unpacker<'_> {
    fn apply(
        &mut self,
        mut entry: Entry,
        tar: &mut Reader<'_>,
        reserve: Reserve<'_>,
    ) -> Result<()> {
        let wanted = self.place(&entry.path)?;
        if let Some(merge) = self.merge {
            entry.owner = merge.owner.unwrap_or(entry.owner);
            entry.mode = merge.mode.unwrap_or(entry.mode);
        } else if let Some(name) =
            wanted.file_name().and_then(|name| name.as_bytes().strip_prefix(WHITEOUT))
        {
            return self
                .white_out(wanted.parent().unwrap_or(&wanted), name)
                .doing(on_file("apply the whiteout", &entry.path));
        } else if wanted.iter().any(|name| name.as_bytes().starts_with(AUFS_PREFIX)) {
            return Ok(());
        }
        container::check_owner(entry.owner, &wanted)?;
        self.skipped.remove(&wanted);
        let path =
            self.resolve_parent(&wanted, true).doing(on_file("create the folder of", &wanted))?;
        match &entry.kind {
            Kind::Folder => self.put_folder(&path, &entry).doing(on_file("create", &path))?,
            _ if path.parent().is_none() => {
                return Err(invalid("the archive's root is not a folder"));
            }
            Kind::File { size, extents } => self.put_file(&path, |file, at| {
                store::fill(file, &path, *size, extents, tar, reserve)?;
                store::set_attributes(at, Some(file), &entry)
                    .and_then(|()| Ok(rustix::fs::futimens(file, &entry.times)?))
                    .doing(on_file("set the attributes of", &path))
            })?,
            Kind::HardLink(target) if self.skipped.contains(&self.place(target)?) => {
                self.skip(&path, wanted)?;
            }
            Kind::HardLink(target) => {
                let target = self.place(target)?;
                self.put_hard_link(&path, &target).doing(format_args!(
                    "link '{}' to '{}'",
                    path.display(),
                    target.display()
                ))?;
            }
            Kind::Symlink(target) => {
                self.put_special(&path, &entry, |path| symlink(target, path))?
            }
            // A container can make no device, and could open none. Docker without root skips them too.
            Kind::Node(kind, _) if *kind != FileType::Fifo && container::size().is_some() => {
                self.skip(&path, wanted)?;
            }
            Kind::Node(kind, device) => {
                self.put_special(&path, &entry, |path| {
                    Ok(rustix::fs::mknodat(CWD, path, *kind, Mode::empty(), *device)?)
                })?;
            }
        }
        if self.merge.is_none() {
            for path in path.ancestors() {
                if !self.ours.insert(self.hasher.hash_one(path)) {
                    break;
                }
            }
        }
        Ok(())
    }

    /// Leaves nothing at `path`, where the entry `name` belongs.
    fn skip(&mut self, path: &Path, name: PathBuf) -> Result<()> {
        self.skipped.insert(name);
        let made = self.replace(path, store::create_file);
        made.and_then(|_| fs::remove_file(path)).doing(on_file("replace", path))
    }

    /// The absolute path that a name in the archive stands for.
    fn place(&self, name: &Path) -> Result<PathBuf> {
        if name.components().any(|component| component == Component::ParentDir) {
            return Err(invalid(format!(
                "the archive's entry '{}' has '..' in its path",
                name.display()
            )));
        }
        let mut names =
            name.components().filter(|component| matches!(component, Component::Normal(_)));
        if let Some(top) = self.merge.and_then(|merge| merge.top)
            && names.next().is_none_or(|first| first.as_os_str() != top)
        {
            return Err(invalid(format!(
                "the archive's entry '{}' is not under '{top}'",
                name.display()
            )));
        }
        let mut path = self.merge.map_or_else(|| "/".into(), |merge| merge.destination.clone());
        path.extend(names);
        Ok(path)
    }

    fn is_ours(&self, path: &Path) -> bool {
        self.ours.contains(&self.hasher.hash_one(path))
    }

    /// Resolves all but the last component. With `create`, the entry is about to be put there.
    fn resolve_parent(&mut self, path: &Path, create: bool) -> io::Result<PathBuf> {
        let (Some(parent), Some(name)) = (path.parent(), path.file_name()) else {
            return Ok(path.into());
        };
        if let Some((_, resolved)) =
            self.last_folder.as_ref().filter(|(asked, _)| asked.as_os_str() == parent.as_os_str())
        {
            return Ok(resolved.join(name));
        }
        let resolved = self.resolve(parent, create)?;
        let path = resolved.join(name);
        if create {
            self.keep_times(&resolved)?;
            self.last_folder = Some((parent.into(), resolved));
        }
        Ok(path)
    }

    /// Follows every link in the path of a folder. With `create` it makes what is missing, also
    /// where a dangling link points.
    fn resolve(&mut self, folder: &Path, create: bool) -> io::Result<PathBuf> {
        let reversed = |path: &Path| path.iter().rev().map(OsString::from).collect::<Vec<_>>();
        let (mut resolved, mut pending, mut links, mut missing) =
            (PathBuf::new(), reversed(folder), 0, false);
        while let Some(name) = pending.pop() {
            if name == ".." {
                resolved.pop();
            } else if name != "." {
                resolved.push(name);
                match fs::symlink_metadata(&resolved) {
                    Ok(found) if found.is_dir() => {}
                    Ok(found) if found.is_symlink() && links < MAX_LINKS_FOLLOWED => {
                        links += 1;
                        pending.extend(reversed(&fs::read_link(&resolved)?));
                        resolved.pop();
                    }
                    Ok(found) => {
                        return Err(io::Error::from_raw_os_error(if found.is_symlink() {
                            libc::ELOOP
                        } else {
                            libc::ENOTDIR
                        }));
                    }
                    Err(error) if error.kind() == ErrorKind::NotFound && create => missing = true,
                    Err(error) => return Err(error),
                }
            }
        }
        if missing {
            let absent: Vec<_> =
                resolved.ancestors().take_while(|folder| !folder.exists()).collect();
            absent.into_iter().rev().try_for_each(|folder| self.imply_folder(folder))?;
        }
        Ok(resolved)
    }

    /// Makes a folder that the archive needs and has not named, at least so far.
    fn imply_folder(&mut self, folder: &Path) -> io::Result<()> {
        self.keep_times(folder.parent().unwrap_or(folder))?;
        DirBuilder::new().mode(0o755).create(folder)?;
        let Some(merge) = self.merge else { return Ok(()) };
        self.ours.insert(self.hasher.hash_one(folder));
        merge.owner.map_or(Ok(()), |owner| lchown(folder, Some(owner.uid), Some(owner.gid)))
    }

    /// In a layer, notes the times of a folder that is about to change, unless it has some already.
    fn keep_times(&mut self, folder: &Path) -> io::Result<()> {
        if self.merge.is_none() && !self.folder_times.contains_key(folder) {
            self.folder_times.insert(folder.into(), times_of(&fs::symlink_metadata(folder)?));
        }
        Ok(())
    }

    /// Runs `create`, after removing what is in its way.
    fn replace<T>(
        &mut self,
        path: &Path,
        create: impl Fn(&Path) -> io::Result<T>,
    ) -> io::Result<T> {
        match create(path) {
            Err(error) if error.kind() == ErrorKind::AlreadyExists => {
                if self.merge.is_some() {
                    self.last_folder = None;
                    fs::remove_file(path)?;
                } else {
                    self.remove(path)?;
                }
                create(path)
            }
            created => created,
        }
    }

    fn remove(&mut self, path: &Path) -> io::Result<()> {
        self.last_folder = None;
        let inside = self
            .folder_times
            .range(path.to_owned()..)
            .map(|(folder, _)| folder)
            .take_while(|folder| folder.starts_with(path));
        for folder in inside.cloned().collect::<Vec<_>>() {
            self.folder_times.remove(&folder);
        }
        super::remove(path)
    }

    /// For a copy, an existing file is replaced only once the new one is complete, and a partly
    /// written file is removed.
    fn put_file(
        &mut self,
        path: &Path,
        fill: impl FnOnce(&File, &Path) -> Result<()>,
    ) -> Result<()> {
        if self.merge.is_none() {
            return fill(
                &self.replace(path, store::create_file).doing(on_file("create", path))?,
                path,
            );
        }
        let (file, draft) = match store::create_file(path) {
            Err(error) if error.kind() == ErrorKind::AlreadyExists => {
                self.last_folder = None;
                let draft = path.with_file_name(format!(".ortet-{:x}", self.hasher.hash_one(path)));
                (store::create_file(&draft), Some(draft))
            }
            created => (created, None),
        };
        let (file, at) = (file.doing(on_file("create", path))?, draft.as_deref().unwrap_or(path));
        let rename = |()| {
            draft.iter().try_for_each(|it| fs::rename(it, path)).doing(on_file("create", path))
        };
        fill(&file, at).and_then(rename).inspect_err(|_| drop(fs::remove_file(at)))
    }

    fn put_folder(&mut self, path: &Path, entry: &Entry) -> io::Result<()> {
        let create = |path: &Path| DirBuilder::new().mode(0o700).create(path);
        match (fs::symlink_metadata(path), self.merge) {
            (Err(_), _) => create(path)?,
            (Ok(found), None) if found.is_dir() => store::clear_xattrs(path)?,
            (Ok(_), None) => self.replace(path, create)?,
            (Ok(found), Some(merge)) if found.is_dir() => {
                let is_destination = merge.top.is_none()
                    && entry.path.components().all(|name| !matches!(name, Component::Normal(_)));
                if is_destination || merge.keep_folders && !self.is_ours(path) {
                    return Ok(());
                }
            }
            (Ok(_), Some(_)) => return self.resolve(path, true).map(drop),
        }
        self.folder_times.insert(path.into(), entry.times.clone());
        store::set_attributes(path, None, entry)
    }

    fn put_hard_link(&mut self, path: &Path, target: &Path) -> io::Result<()> {
        let target = self.resolve_parent(target, false)?;
        if target == path {
            Ok(())
        } else {
            self.replace(path, |path| fs::hard_link(&target, path))
        }
    }

    fn put_special(
        &mut self,
        path: &Path,
        entry: &Entry,
        create: impl Fn(&Path) -> io::Result<()>,
    ) -> Result<()> {
        self.replace(path, create)
            .and_then(|()| store::set_attributes(path, None, entry))
            .and_then(|()| store::set_times(path, &entry.times))
            .doing(on_file("create", path))
    }

    /// Applies the whiteout `.wh.<name>` in `folder`.
    fn white_out(&mut self, folder: &Path, name: &[u8]) -> io::Result<()> {
        if matches!(name, b"" | b"." | b"..") {
            return Err(io::Error::new(ErrorKind::InvalidData, "it names no file"));
        }
        let folder = match self.resolve(folder, false) {
            Err(error)
                if matches!(error.kind(), ErrorKind::NotFound | ErrorKind::NotADirectory) =>
            {
                return Ok(());
            }
            resolved => resolved?,
        };
        if name == OPAQUE {
            return self.purge_inside(&folder);
        }
        self.keep_times(&folder)?;
        self.purge(&folder.join(OsStr::from_bytes(name)))
    }

    /// Removes what lower layers have at `path`. A whiteout may come after this layer's own entries.
    fn purge(&mut self, path: &Path) -> io::Result<()> {
        if !self.is_ours(path) {
            self.remove(path)
        } else if fs::symlink_metadata(path).is_ok_and(|found| found.is_dir()) {
            self.purge_inside(path)
        } else {
            Ok(())
        }
    }

    fn purge_inside(&mut self, folder: &Path) -> io::Result<()> {
        self.keep_times(folder)?;
        fs::read_dir(folder)?.try_for_each(|entry| self.purge(&entry?.path()))
    }
}
