//! Writes a tree as a tar stream.

use std::collections::HashMap;
use std::fs::{self, File, Metadata};
use std::io::{self, BufReader, Read, Write};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use rustix::fs::FileType;
use tar_core::builder::EntryBuilder;
use tar_core::{EntryType, HeaderError};

use super::BLOCK_BYTES;
use crate::error::{Code, Context, Result};
use crate::web::CHUNK_BYTES;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Fidelity {
    /// For another image: also hard links, devices, FIFOs, extended attributes and nanoseconds.
    Exact,
    /// For a user's own machine: only files, folders and symbolic links.
    Portable,
}

/// Fails if [`pack`] would find nothing, while there is still time for a proper error.
pub fn check_source(path: &Path) -> Result<()> {
    match fs::metadata(path) {
        Ok(_) => Ok(()),
        Err(error) => {
            Err(Code::NotFound.error(format!("cannot find '{}': {error}", path.display())))
        }
    }
}

/// Writes the tree at `top` under `name`, in order of names. Only a link at `top` is followed.
pub fn pack(top: &Path, name: &Path, fidelity: Fidelity, out: &mut dyn Write) -> Result<()> {
    let mut packer = Packer { fidelity, out, linked: HashMap::new() };
    let mut pending = vec![(fs::canonicalize(top).cannot("read", top)?, name.to_owned())];
    while let Some((path, name)) = pending.pop() {
        let found = fs::symlink_metadata(&path).cannot("read", &path)?;
        packer.add(&path, &name, &found).cannot("pack", &path)?;
        if found.is_dir() {
            let children = fs::read_dir(&path)
                .and_then(|entries| entries.map(|entry| Ok(entry?.file_name())).collect());
            let mut children: Vec<_> = children.cannot("list", &path)?;
            children.sort_unstable();
            pending.extend(children.iter().rev().map(|child| (path.join(child), name.join(child))));
        }
    }
    packer.pad(2 * BLOCK_BYTES).context("cannot end the archive")
}

struct Packer<'a> {
    fidelity: Fidelity,
    out: &'a mut dyn Write,
    /// The first name of each file that has several, by device and inode.
    linked: HashMap<(u64, u64), PathBuf>,
}

impl Packer<'_> {
    fn add(&mut self, path: &Path, name: &Path, found: &Metadata) -> io::Result<()> {
        let exact = self.fidelity == Fidelity::Exact;
        let first_name = (exact && found.nlink() > 1 && !found.is_dir())
            .then(|| {
                self.linked.entry((found.dev(), found.ino())).or_insert_with(|| name.into()).clone()
            })
            .filter(|first| first != name);
        let (kind, target) = match FileType::from_raw_mode(found.mode()) {
            FileType::Socket | FileType::Unknown => return Ok(()),
            _ if first_name.is_some() => (EntryType::Link, first_name),
            FileType::RegularFile => (EntryType::Regular, None),
            FileType::Directory => (EntryType::Directory, None),
            FileType::Symlink => (EntryType::Symlink, Some(fs::read_link(path)?)),
            _ if !exact => return Ok(()),
            FileType::CharacterDevice => (EntryType::Char, None),
            FileType::BlockDevice => (EntryType::Block, None),
            FileType::Fifo => (EntryType::Fifo, None),
        };
        let size = if kind == EntryType::Regular { found.len() } else { 0 };
        let mut header = header(kind, size, found, exact).map_err(io::Error::other)?;
        header
            .path([name.as_os_str().as_bytes(), if found.is_dir() { b"/" } else { b"" }].concat());
        if let Some(target) = target {
            header.link_name(target.as_os_str().as_bytes());
        }
        if exact {
            if found.mtime_nsec() != 0 && found.mtime() >= 0 {
                header.add_pax("mtime", format!("{}.{:09}", found.mtime(), found.mtime_nsec()));
            }
            for (name, value) in super::xattrs_of(path) {
                header.add_pax(&format!("SCHILY.xattr.{}", String::from_utf8_lossy(&name)), value);
            }
        }
        self.out.write_all(&header.finish_bytes())?;
        if size > 0 {
            let capacity = usize::try_from(size).map_or(CHUNK_BYTES, |size| size.min(CHUNK_BYTES));
            if io::copy(
                &mut BufReader::with_capacity(capacity, File::open(path)?.take(size)),
                self.out,
            )? < size
            {
                return Err(io::Error::other("it shrank while it was being read"));
            }
        }
        self.pad(size.wrapping_neg() % BLOCK_BYTES)
    }

    fn pad(&mut self, length: u64) -> io::Result<()> {
        io::copy(&mut io::repeat(0).take(length), self.out).map(drop)
    }
}

fn header(
    kind: EntryType,
    size: u64,
    found: &Metadata,
    pax: bool,
) -> Result<EntryBuilder, HeaderError> {
    // GNU's long names where they will do: some readers end a PAX record at a newline in a name.
    let mut header = if pax { EntryBuilder::new_ustar() } else { EntryBuilder::new_gnu() };
    header
        .entry_type(kind)
        .size(size)?
        .mode(found.mode() & 0o7777)?
        .mtime(found.mtime().try_into().unwrap_or(0))?;
    header.uid(found.uid().into())?.gid(found.gid().into())?;
    header.device(rustix::fs::major(found.rdev()), rustix::fs::minor(found.rdev()))?;
    Ok(header)
}
