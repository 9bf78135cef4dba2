//! An entry of a tar, and entries written out as a new tar.

use std::collections::HashMap;
use std::io::{self, Read, Write};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use tar::{EntryType, Header};
use tar_core::parse::ParsedEntry;
use tar_core::{PaxExtensions, SparseEntry};

use super::{ArchiveError, Blob};

pub(super) const BLOCK: u64 = 512;

/// A file, folder, link or device.
#[derive(Clone)]
pub(crate) struct Member {
    pub(super) kind: EntryType,
    pub(crate) mode: u32,
    owner: (u64, u64),
    mtime: u64,
    device: (u32, u32),
    pub(super) link: Vec<u8>,
    /// Extended attributes and the precise time, as PAX records.
    records: Vec<(String, Vec<u8>)>,
    /// Holes included.
    pub(super) size: u64,
    /// What the tar holds of the content.
    pub(super) stored: Blob,
    /// For a sparse file, where that goes.
    extents: Option<Box<[SparseEntry]>>,
    /// Equal for hard links to one file.
    inode: u64,
}

impl Member {
    /// A plain file that belongs to root.
    pub(crate) fn file(stored: Blob, mtime: u64) -> Self {
        Self {
            kind: EntryType::Regular,
            mode: 0o644,
            owner: (0, 0),
            mtime,
            device: (0, 0),
            link: Vec::new(),
            records: Vec::new(),
            size: stored.len(),
            stored,
            extents: None,
            inode: 0,
        }
    }

    /// The entry whose headers end at `offset` in `tar`. `sparse` is its map and its whole size.
    pub(super) fn parsed(
        entry: &ParsedEntry<'_>,
        sparse: Option<(Vec<SparseEntry>, u64)>,
        tar: &Blob,
        offset: u64,
    ) -> Result<Self, &'static str> {
        let kind = match EntryType::new(entry.entry_type.to_byte()) {
            // The oldest format had no type for folders.
            EntryType::Regular if entry.path.ends_with(b"/") => EntryType::Directory,
            EntryType::Continuous | EntryType::GNUSparse => EntryType::Regular,
            kind => kind,
        };
        let stored_bytes = if kind.is_file() { entry.size } else { 0 };
        let stored = tar.slice(offset, stored_bytes);
        if stored.len() < stored_bytes {
            return Err("is cut short");
        }
        if let Some((extents, size)) = &sparse {
            let totals = extents.iter().try_fold((0, 0), |(end, sum): (u64, u64), extent| {
                let next = extent.offset.checked_add(extent.length)?;
                (end <= extent.offset && next <= *size).then_some((next, sum + extent.length))
            });
            if totals.is_none_or(|(_, sum)| sum != stored_bytes) {
                return Err("has a sparse map that does not match its content");
            }
        }
        let pax = PaxExtensions::new(entry.pax.unwrap_or_default()).map_while(Result::ok);
        let time = pax.filter(|record| record.key() == Ok("mtime"));
        let time = time.map(|record| ("mtime".into(), record.value_bytes().into()));
        let attributes = entry.xattrs.iter().map(|(name, value)| {
            (format!("SCHILY.xattr.{}", String::from_utf8_lossy(name)), value.to_vec())
        });
        Ok(Self {
            kind,
            mode: entry.mode & 0o7777,
            owner: (entry.uid, entry.gid),
            mtime: entry.mtime,
            device: (entry.dev_major.unwrap_or(0), entry.dev_minor.unwrap_or(0)),
            link: entry.link_target.as_deref().unwrap_or_default().into(),
            records: time.chain(attributes).collect(),
            size: sparse.as_ref().map_or(stored_bytes, |(_, size)| *size),
            stored,
            extents: sparse.map(|(extents, _)| extents.into()),
            inode: offset,
        })
    }

    /// The content, if this is a file without holes.
    pub(crate) fn blob(&self) -> Option<&Blob> {
        (self.kind.is_file() && self.extents.is_none()).then_some(&self.stored)
    }

    pub(crate) fn is_folder(&self) -> bool {
        self.kind.is_dir()
    }

    /// About how much memory its parts of varying size take.
    pub(super) fn weight(&self) -> usize {
        let records = self.records.iter().map(|(key, value)| key.len() + value.len() + 48);
        self.link.len() + records.sum::<usize>() + self.extents.as_deref().map_or(0, size_of_val)
    }

    /// Writes what a cache key depends on: not the owner or time, which a fresh checkout changes.
    pub(crate) fn fingerprint(&self, output: &mut dyn Write) -> io::Result<()> {
        let attributes: Vec<_> = self.records.iter().filter(|(key, _)| key != "mtime").collect();
        let facts =
            (self.kind.as_byte(), self.mode, self.device, &self.link, attributes, self.size);
        serde_json::to_writer(&mut *output, &facts)?;
        self.write_content(output)
    }

    fn write_content(&self, output: &mut dyn Write) -> io::Result<()> {
        let whole = [SparseEntry { offset: 0, length: self.size }];
        let mut stored = io::BufReader::with_capacity(64 << 10, self.stored.clone());
        let mut end = 0;
        for extent in self.extents.as_deref().unwrap_or(&whole) {
            zeros(extent.offset - end, output)?;
            io::copy(&mut stored.by_ref().take(extent.length), output)?;
            end = extent.offset + extent.length;
        }
        zeros(self.size - end, output)
    }

    /// `first` is the name under which the same file was written before, if it was.
    fn append(
        &self,
        tar: &mut tar::Builder<&mut dyn Write>,
        path: &Path,
        first: Option<&Path>,
    ) -> io::Result<()> {
        let (kind, size, link) = match first {
            Some(first) => (EntryType::Link, 0, first.as_os_str().as_bytes()),
            None => (self.kind, self.size, &self.link[..]),
        };
        let mut header = Header::new_gnu();
        header.set_entry_type(kind);
        header.set_size(size);
        header.set_mode(self.mode);
        header.set_uid(self.owner.0);
        header.set_gid(self.owner.1);
        header.set_mtime(self.mtime);
        header.set_device_major(self.device.0)?;
        header.set_device_minor(self.device.1)?;
        let long_link = header.set_link_name_literal(link).is_err().then_some(("linkpath", link));
        let records = self.records.iter().map(|(key, value)| (key.as_str(), &value[..]));
        tar.append_pax_extensions(records.chain(long_link))?;
        tar.append_data(&mut header, path, io::empty())?;
        if size > 0 {
            self.write_content(tar.get_mut())?;
        }
        zeros(size.wrapping_neg() % BLOCK, tar.get_mut())
    }
}

fn zeros(count: u64, output: &mut dyn Write) -> io::Result<()> {
    io::copy(&mut io::repeat(0).take(count), output).map(drop)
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
        member.append(&mut tar, path, (first != path).then_some(first))
    });
    appended.and_then(|()| tar.finish()).map_err(|error| match error.kind() {
        io::ErrorKind::BrokenPipe => ArchiveError::Output(error),
        _ => ArchiveError::Damaged(error),
    })
}
