//! A tar as a tree that can be looked up, and parts of it as a new tar.

use std::cell::Cell;
use std::collections::{BTreeMap, HashMap};
use std::ffi::OsStr;
use std::fs::File;
use std::io::{self, Read, Seek, SeekFrom, Write};
use std::ops::Bound;
use std::os::unix::ffi::OsStrExt;
use std::path::{Component, Path, PathBuf};

use sha2::{Digest, Sha256};
use tar::{EntryType, Header};

use super::unpack::Compression;
use super::{Allowance, ArchiveError, Blob, unpack};

const MOST_ENTRIES: usize = 1_000_000;

/// The most bytes of names, link targets and attributes in one tar.
const MOST_NAME_BYTES: usize = 256 << 20;

/// The most bytes of headers that one entry may have. The tar crate holds them in memory.
const MOST_HEADER_BYTES: u64 = 1 << 20;

const MOST_PATH_BYTES: usize = 4096;

/// As many as Linux follows.
const MOST_LINKS: usize = 40;

/// A file, folder, link or device.
#[derive(Clone)]
pub(crate) struct Member {
    kind: EntryType,
    mode: u32,
    owner: (u64, u64),
    mtime: u64,
    device: (u32, u32),
    link: Vec<u8>,
    /// Extended attributes and the precise time, as PAX records.
    records: Vec<(String, Vec<u8>)>,
    size: u64,
    /// For a sparse file, the tar from its header on.
    content: Blob,
    /// Equal for hard links to one file.
    inode: u64,
}

impl Member {
    /// A plain file that belongs to root.
    pub(crate) fn file(content: Blob, mtime: u64) -> Self {
        Self {
            kind: EntryType::Regular,
            mode: 0o644,
            owner: (0, 0),
            mtime,
            device: (0, 0),
            link: Vec::new(),
            records: Vec::new(),
            size: content.len(),
            content,
            inode: 0,
        }
    }

    /// The content, if this is a plain file.
    pub(crate) fn blob(&self) -> Option<&Blob> {
        self.kind.is_file().then_some(&self.content)
    }

    pub(crate) fn is_folder(&self) -> bool {
        self.kind.is_dir()
    }

    /// Hashes all but the owner and the time, which a fresh checkout changes.
    pub(crate) fn hash(&self, hasher: &mut Sha256) -> io::Result<()> {
        let attributes: Vec<_> = self.records.iter().filter(|(key, _)| key != "mtime").collect();
        let facts =
            (self.kind.as_byte(), self.mode, self.device, &self.link, attributes, self.size);
        hasher.update(serde_json::to_vec(&facts)?);
        self.read(|content| {
            let mut buffer = [0; 32 << 10];
            loop {
                match content.read(&mut buffer)? {
                    0 => return Ok(()),
                    count => hasher.update(&buffer[..count]),
                }
            }
        })
    }

    fn read(&self, with: impl FnOnce(&mut dyn Read) -> io::Result<()>) -> io::Result<()> {
        if !self.kind.is_gnu_sparse() {
            return with(&mut self.content.clone());
        }
        let mut archive = tar::Archive::new(self.content.clone());
        with(&mut archive.entries()?.next().ok_or(io::ErrorKind::UnexpectedEof)??)
    }
}

/// Paths are relative and have no `.` or `..`. Folders need not have entries of their own.
pub(crate) struct Tarball(BTreeMap<PathBuf, Member>);

impl Tarball {
    /// Indexes `blob`. If it is compressed, `spare` takes the plain tar.
    pub(crate) fn new(
        blob: Blob,
        mut spare: File,
        allowance: &Allowance,
    ) -> Result<Self, ArchiveError> {
        if Compression::of(&blob).map_err(ArchiveError::Damaged)? == Compression::None {
            return Self::plain(&blob, allowance);
        }
        unpack(&blob, allowance, &mut spare, drop)?;
        Self::plain(&Blob::whole(spare).map_err(ArchiveError::Output)?, allowance)
    }

    /// Indexes an uncompressed tar. Only the holes of sparse files draw on `allowance`.
    pub(crate) fn plain(blob: &Blob, allowance: &Allowance) -> Result<Self, ArchiveError> {
        let ration = Cell::new(MOST_HEADER_BYTES);
        let mut archive = tar::Archive::new(Rationed { blob: blob.clone(), ration: &ration });
        let mut members = BTreeMap::<PathBuf, Member>::new();
        let mut name_bytes = 0;
        for entry in archive.entries_with_seek().map_err(ArchiveError::Damaged)? {
            let mut entry = entry.map_err(ArchiveError::Damaged)?;
            ration.set(MOST_HEADER_BYTES);
            if entry.header().entry_type().is_pax_global_extensions() {
                continue;
            }
            let path = clean(&entry.path_bytes())?;
            let refuse = |problem| ArchiveError::Entry { path: path.clone(), problem };
            let mut member = describe(&mut entry, blob).map_err(ArchiveError::Damaged)?;
            match member.kind {
                EntryType::Link => {
                    let target = members.get(&clean(&member.link)?);
                    let target = target.filter(|target| !target.is_folder());
                    member = target.ok_or_else(|| refuse("is a hard link to no file"))?.clone();
                }
                EntryType::GNUSparse => allowance.spend(member.size)?,
                EntryType::Regular if member.size > member.content.len() => {
                    return Err(refuse("is cut short"));
                }
                _ if member.records.iter().any(|(key, _)| key.starts_with("GNU.sparse.")) => {
                    return Err(refuse("is sparse in a format that is not supported here"));
                }
                _ => {}
            }
            let records = member.records.iter().map(|(key, value)| key.len() + value.len() + 48);
            name_bytes += path.as_os_str().len() + member.link.len() + records.sum::<usize>();
            if members.len() >= MOST_ENTRIES || name_bytes > MOST_NAME_BYTES {
                let (entries, bytes) = (MOST_ENTRIES, MOST_NAME_BYTES);
                return Err(ArchiveError::TooManyEntries { entries, bytes });
            }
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
                        if links > MOST_LINKS {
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
    let path = Path::new(OsStr::from_bytes(&name[..name.len().min(MOST_PATH_BYTES)]));
    if name.len() > MOST_PATH_BYTES {
        let problem = "has a name of over 4096 bytes";
        return Err(ArchiveError::Entry { path: path.into(), problem });
    }
    if path.components().any(|component| component == Component::ParentDir) {
        return Err(ArchiveError::Escapes(path.into()));
    }
    Ok(path.components().filter(|component| matches!(component, Component::Normal(_))).collect())
}

fn describe(entry: &mut tar::Entry<'_, impl Read>, tar: &Blob) -> io::Result<Member> {
    let mut records = Vec::new();
    for record in entry.pax_extensions()?.into_iter().flatten() {
        let record = record?;
        let key = record.key().map_err(io::Error::other)?;
        if key == "mtime" || key.starts_with("SCHILY.xattr.") || key.starts_with("GNU.sparse.") {
            records.push((key.to_owned(), record.value_bytes().to_vec()));
        }
    }
    let header = entry.header();
    let kind = match header.entry_type() {
        EntryType::Continuous => EntryType::Regular,
        kind => kind,
    };
    let size = if kind.is_file() || kind.is_gnu_sparse() { entry.size() } else { 0 };
    let number = |field: io::Result<Option<u32>>| field.ok().flatten().unwrap_or(0);
    Ok(Member {
        kind,
        mode: header.mode()? & 0o7777,
        // Some writers leave fields blank that they have no value for.
        owner: (header.uid().unwrap_or(0), header.gid().unwrap_or(0)),
        mtime: header.mtime().unwrap_or(0),
        device: (number(header.device_major()), number(header.device_minor())),
        link: entry.link_name_bytes().unwrap_or_default().into_owned(),
        records,
        size,
        content: match kind {
            EntryType::GNUSparse => tar.slice(entry.raw_header_position(), u64::MAX),
            _ => tar.slice(entry.raw_file_position(), size),
        },
        inode: entry.raw_header_position(),
    })
}

/// Bounds what is read for one entry. Content is passed over by seeking, so that is its headers.
struct Rationed<'a> {
    blob: Blob,
    ration: &'a Cell<u64>,
}

impl Read for Rationed<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let count = self.blob.read(buffer)?;
        let left = self.ration.get().checked_sub(count as u64);
        self.ration.set(left.ok_or_else(|| io::Error::other("an entry's headers exceed 1 MiB"))?);
        Ok(count)
    }
}

impl Seek for Rationed<'_> {
    fn seek(&mut self, to: SeekFrom) -> io::Result<u64> {
        self.blob.seek(to)
    }
}

/// Writes members of one tar, under new names, as another.
pub(crate) fn write_members<'a>(
    members: impl IntoIterator<Item = (&'a Path, &'a Member)>,
    output: &mut dyn Write,
) -> Result<(), ArchiveError> {
    let mut tar = tar::Builder::new(output);
    let mut first_names = HashMap::new();
    let appended = members.into_iter().try_for_each(|(path, member)| {
        let first = *first_names.entry(member.inode).or_insert(path);
        let (kind, size, link) = match member.kind {
            _ if first != path => (EntryType::Link, 0, first.as_os_str().as_bytes()),
            EntryType::GNUSparse => (EntryType::Regular, member.size, &[][..]),
            kind => (kind, member.size, &member.link[..]),
        };
        let mut header = Header::new_gnu();
        header.set_entry_type(kind);
        header.set_size(size);
        header.set_mode(member.mode);
        header.set_uid(member.owner.0);
        header.set_gid(member.owner.1);
        header.set_mtime(member.mtime);
        header.set_device_major(member.device.0)?;
        header.set_device_minor(member.device.1)?;
        let long_link = header.set_link_name_literal(link).is_err().then_some(("linkpath", link));
        let records = member.records.iter().map(|(key, value)| (key.as_str(), &value[..]));
        tar.append_pax_extensions(records.chain(long_link))?;
        member.read(|content| tar.append_data(&mut header, path, content.take(size)))
    });
    appended.and_then(|()| tar.finish()).map_err(|error| match error.kind() {
        io::ErrorKind::BrokenPipe => ArchiveError::Output(error),
        _ => ArchiveError::Damaged(error),
    })
}
