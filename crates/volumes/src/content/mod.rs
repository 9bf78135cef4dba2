//! A volume's files, by path, for the API.
//!
//! The kernel resolves each path beneath the volume's top folder, and refuses a link that leads out
//! of it. The last name of a path is not followed, except to read or list what it leads to.

mod upload;

use std::fs::{File, Metadata};
use std::io;
use std::os::unix::fs::FileExt;
use std::sync::Arc;

use bytes::Bytes;
use futures_util::{Stream, StreamExt, stream};
use rustix::fs::{AtFlags, Mode, OFlags, ResolveFlags};
use rustix::io::Errno;

use crate::error::{Error, Result};
use crate::store::unless_missing;
use crate::volume::{look_up, open_content, open_folder, set_mode, set_owner};
use crate::{Volume, tree};

/// The most levels that one listing has.
pub const MAX_DEPTH: u32 = 10;
const MAX_ENTRIES: usize = 200_000;
/// For one listing's paths and links' texts together. A guest can make each several KiB long.
const MAX_LISTED_BYTES: usize = 32 << 20;
const MAX_PATH_BYTES: usize = 4095;
const CHUNK_BYTES: usize = 1 << 20;

/// The kernel gives up on a path with `..` in a link whenever anything on the host is renamed.
const RESOLVE_ATTEMPTS: usize = 64;

/// A file, a folder or a link.
#[derive(Debug)]
pub struct Entry {
    /// From the volume's top, which is `/`.
    pub path: String,
    /// What it is.
    pub kind: Kind,
    /// Its size, owner, mode and times.
    pub metadata: Metadata,
}

/// What an [`Entry`] is.
#[derive(Debug, PartialEq, Eq)]
pub enum Kind {
    /// A regular file.
    File,
    /// A folder.
    Folder,
    /// A link, with its text.
    Link(String),
    /// A pipe or a socket.
    Other,
}

/// The owner and the mode that a request asks for.
#[derive(Clone, Copy, Debug, Default)]
pub struct Permissions {
    /// The user.
    pub uid: Option<u32>,
    /// The group.
    pub gid: Option<u32>,
    /// The permission bits.
    pub mode: Option<u32>,
}

impl Permissions {
    fn check(self) -> Result<Self> {
        let why = match self {
            Self { mode: Some(0o10000..), .. } => "mode must be at most 4095, which is 0o7777",
            Self { uid: Some(u32::MAX), .. } => "uid must be below 4294967295",
            Self { gid: Some(u32::MAX), .. } => "gid must be below 4294967295",
            _ => return Ok(self),
        };
        Err(Error::Invalid(why.into()))
    }

    fn apply(self, file: &File) -> io::Result<()> {
        set_owner(file, self.uid, self.gid)?;
        self.mode.map_or(Ok(()), |mode| set_mode(file, mode))
    }
}

/// A path without `.`, `..` or empty names.
#[derive(Clone)]
struct CleanPath(Vec<String>);

impl CleanPath {
    fn parse(text: &str) -> Result<Self> {
        let names = text.split('/').filter(|name| !matches!(*name, "" | "."));
        let names: Vec<_> = names.map(str::to_owned).collect();
        let why = match text {
            "" => "is empty; the volume's top folder is /".into(),
            _ if text.len() > MAX_PATH_BYTES => format!("is over {MAX_PATH_BYTES} bytes"),
            _ if names.len() >= tree::MAX_LEVELS => {
                format!("has more than {} names", tree::MAX_LEVELS - 1)
            }
            _ if text.contains('\0') => "has a NUL byte".into(),
            _ if names.iter().any(|name| name == "..") => "must not have '..'".into(),
            _ => return Ok(Self(names)),
        };
        Err(Error::Invalid(format!("the path {why}")))
    }

    fn text(&self) -> String {
        format!("/{}", self.0.join("/"))
    }

    /// The names of its folder, and its own.
    fn split(&self) -> io::Result<(&[String], &str)> {
        let (name, folder) = self.0.split_last().ok_or(Errno::ISDIR)?;
        Ok((folder, name))
    }
}

fn describe(file: &File, path: String) -> io::Result<Entry> {
    let metadata = file.metadata()?;
    let kind = match metadata.file_type() {
        kind if kind.is_file() => Kind::File,
        kind if kind.is_dir() => Kind::Folder,
        kind if kind.is_symlink() => {
            Kind::Link(rustix::fs::readlinkat(file, "", Vec::new())?.to_string_lossy().into())
        }
        _ => Kind::Other,
    };
    Ok(Entry { path, kind, metadata })
}

#[derive(Default)]
struct Listing {
    entries: Vec<Entry>,
    bytes: usize,
}

impl Listing {
    fn push(&mut self, entry: Entry) {
        self.bytes += entry.path.len();
        if let Kind::Link(text) = &entry.kind {
            self.bytes += text.len();
        }
        self.entries.push(entry);
    }

    fn is_too_large(&self) -> bool {
        self.entries.len() > MAX_ENTRIES || self.bytes > MAX_LISTED_BYTES
    }
}

/// Stops once the listing is too large.
fn list_into(all: &mut Listing, folder: &File, path: &str, depth: u32) -> io::Result<()> {
    for name in tree::names(folder)? {
        let name = name?;
        if all.is_too_large() {
            break;
        }
        let Some(file) = unless_missing(look_up(folder, &name))? else { continue };
        let path = format!("{}/{}", path.trim_end_matches('/'), name.to_string_lossy());
        let entry = describe(&file, path.clone())?;
        let goes_on = entry.kind == Kind::Folder && depth > 1;
        all.push(entry);
        if goes_on {
            unless_missing(list_into(all, &file, &path, depth - 1))?;
        }
    }
    Ok(())
}

impl Volume {
    /// Does `work` about `path` on a thread that may block.
    async fn at<T: Send + 'static>(
        self: &Arc<Self>,
        path: &CleanPath,
        work: impl FnOnce(&Self, &CleanPath) -> io::Result<T> + Send + 'static,
    ) -> Result<T> {
        let (volume, path) = (self.clone(), path.clone());
        let work = move |_: &_| work(&volume, &path).map_err(|it| Error::at(&path.text(), it));
        self.store.run(work).await
    }

    fn resolve(&self, names: &[String], flags: OFlags) -> io::Result<File> {
        let path = if names.is_empty() { ".".into() } else { names.join("/") };
        let how = ResolveFlags::BENEATH | ResolveFlags::NO_MAGICLINKS | ResolveFlags::NO_XDEV;
        let flags = flags | OFlags::PATH | OFlags::CLOEXEC;
        let open = |_| rustix::fs::openat2(&self.root, &path, flags, Mode::empty(), how);
        let mut attempts = (0..RESOLVE_ATTEMPTS).map(open);
        let opened = attempts.find(|attempt| !matches!(attempt, Err(Errno::AGAIN)));
        Ok(opened.ok_or(Errno::LOOP)??.into())
    }

    /// Makes a folder in one that exists.
    fn make_one(&self, folder: &File, name: &str, wanted: Permissions) -> io::Result<File> {
        self.make_room_for_entry()?;
        rustix::fs::mkdirat(folder, name, Mode::RWXU)?;
        let made = look_up(folder, name)?;
        Permissions { mode: wanted.mode.or(Some(0o777)), ..wanted }.apply(&made)?;
        open_folder(folder)?.sync_all().map(|()| made)
    }

    /// Finds a folder, and makes what is missing of it for the owner in `wanted`.
    fn make_all(&self, names: &[String], wanted: Permissions) -> io::Result<File> {
        let mut folder = self.resolve(&[], OFlags::DIRECTORY)?;
        for (index, name) in names.iter().enumerate() {
            if unless_missing(look_up(&folder, name))?.is_none()
                && let Err(error) = self.make_one(&folder, name, wanted)
                && error.kind() != io::ErrorKind::AlreadyExists
            {
                return Err(error);
            }
            folder = self.resolve(&names[..=index], OFlags::empty())?;
            if !folder.metadata()?.is_dir() {
                return Err(Errno::EXIST.into());
            }
        }
        Ok(folder)
    }

    /// The folder that a new file or folder goes in.
    fn parent(&self, names: &[String], wanted: Permissions, force: bool) -> io::Result<File> {
        match force {
            true => self.make_all(names, Permissions { mode: None, ..wanted }),
            false => self.resolve(names, OFlags::DIRECTORY),
        }
    }

    /// Describes what is at `path`, after giving it whatever `wanted` has.
    pub async fn update(self: &Arc<Self>, path: &str, wanted: Permissions) -> Result<Entry> {
        let wanted = wanted.check()?;
        self.at(&CleanPath::parse(path)?, move |volume, path| {
            let file = volume.resolve(&path.0, OFlags::NOFOLLOW)?;
            wanted.apply(&file).and_then(|()| describe(&file, path.text()))
        })
        .await
    }

    /// Lists `depth` levels below a folder, by path.
    pub async fn list(self: &Arc<Self>, path: &str, depth: u32) -> Result<Vec<Entry>> {
        if !(1..=MAX_DEPTH).contains(&depth) {
            return Err(Error::Invalid(format!("depth is {depth}; use 1 to {MAX_DEPTH}")));
        }
        let clean = CleanPath::parse(path)?;
        let listed = self.at(&clean, move |volume, path| {
            let (folder, mut all) = (volume.resolve(&path.0, OFlags::empty())?, Listing::default());
            if !folder.metadata()?.is_dir() {
                return Ok(None);
            }
            list_into(&mut all, &folder, &path.text(), depth)?;
            all.entries.sort_by(|left, right| left.path.cmp(&right.path));
            Ok(Some(all))
        });
        match listed.await? {
            None => Err(Error::Invalid(format!("{path:?} is not a folder"))),
            Some(all) if all.is_too_large() => Err(Error::Invalid(format!(
                "{path:?} has more than {MAX_ENTRIES} entries, or {} MiB of paths and links, to \
                 this depth; list less at a time",
                MAX_LISTED_BYTES >> 20
            ))),
            Some(all) => Ok(all.entries),
        }
    }

    /// With `force`, it also makes the folders above, and accepts one that exists.
    pub async fn make_folder(
        self: &Arc<Self>,
        path: &str,
        wanted: Permissions,
        force: bool,
    ) -> Result<Entry> {
        let wanted = wanted.check()?;
        self.at(&CleanPath::parse(path)?, move |volume, path| {
            let made = path.split().and_then(|(folder, name)| {
                volume.make_one(&volume.parent(folder, wanted, force)?, name, wanted)
            });
            let made = match made.as_ref().map_err(Errno::from_io_error) {
                Err(Some(Errno::EXIST | Errno::ISDIR)) if force => volume.make_all(&path.0, wanted),
                _ => made,
            };
            describe(&made?, path.text())
        })
        .await
    }

    /// Removes a file, or a folder with all that is in it.
    pub async fn remove(self: &Arc<Self>, path: &str) -> Result<()> {
        let path = CleanPath::parse(path)?;
        if path.0.is_empty() {
            return Err(Error::Invalid("the volume's top folder cannot be removed".into()));
        }
        self.at(&path, |volume, path| {
            let (folder, name) = path.split()?;
            let folder = volume.resolve(folder, OFlags::DIRECTORY)?;
            let file = look_up(&folder, name)?;
            let flags = match file.metadata()?.is_dir() {
                true => tree::empty(&file).map(|()| AtFlags::REMOVEDIR)?,
                false => AtFlags::empty(),
            };
            rustix::fs::unlinkat(&folder, name, flags)?;
            open_folder(&folder)?.sync_all()
        })
        .await
    }

    /// A file's size and that many bytes. They end in an error if the file shrinks meanwhile.
    pub async fn read(
        self: &Arc<Self>,
        path: &str,
    ) -> Result<(u64, impl Stream<Item = Result<Bytes>> + Send + use<>)> {
        let path = CleanPath::parse(path)?;
        let opened = self.at(&path, |volume, path| {
            let file = open_content(&volume.resolve(&path.0, OFlags::empty())?, OFlags::RDONLY)?;
            Ok((file.metadata()?.len(), Arc::new(file)))
        });
        let ((size, file), volume) = (opened.await?, self.clone());
        let chunks = stream::iter((0..size).step_by(CHUNK_BYTES)).then(move |offset| {
            let (volume, path, file) = (volume.clone(), path.clone(), file.clone());
            let left = usize::try_from(size - offset).unwrap_or(usize::MAX);
            let read = move |volume: &Self, _: &CleanPath| {
                let mut chunk = vec![0; left.min(CHUNK_BYTES)];
                file.read_exact_at(&mut chunk, offset)?;
                volume.store.meters.read_bytes.inc_by(chunk.len() as u64);
                Ok(Bytes::from(chunk))
            };
            async move { volume.at(&path, read).await }
        });
        Ok((size, chunks))
    }
}
