//! Writes a tree as a tar stream.

use std::collections::HashMap;
use std::fs::{self, File, Metadata};
use std::io::{self, BufRead, BufReader, Read, Seek, Write};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use rustix::fs::FileType;
use tar_core::builder::EntryBuilder;
use tar_core::{EntryType, HeaderError};

use super::BLOCK_BYTES;
use crate::error::{Code, Context, Result, on_file};
use crate::web::CHUNK_BYTES;

/// The name of a last entry, outside the tree, that says what could not be read.
const PROBLEMS: &str = "problems";
/// The name of an empty entry, outside the tree, that follows a file whose end is made-up zeros.
const DAMAGED: &str = "damaged";
const MAX_PROBLEM_BYTES: usize = 4096;
const MAX_KERNEL_FILE_BYTES: u64 = 64 << 20;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum ExportMode {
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
///
/// A portable copy goes on past what it cannot read, as `tar` does, and ends with [`PROBLEMS`].
pub fn pack(top: &Path, name: &Path, export_mode: ExportMode, out: &mut dyn Write) -> Result<()> {
    let mut packer = Packer { export_mode, out, linked: HashMap::new(), problems: String::new() };
    let mut pending = vec![(fs::canonicalize(top).doing(on_file("read", top))?, name.to_owned())];
    while let Some((path, name)) = pending.pop() {
        let Some(found) = packer.read(&path, fs::symlink_metadata(&path))? else { continue };
        packer.add(&path, &name, &found)?;
        if found.is_dir() {
            let children = fs::read_dir(&path)
                .and_then(|entries| entries.map(|entry| Ok(entry?.file_name())).collect());
            let mut children: Vec<_> = packer.read(&path, children)?.unwrap_or_default();
            children.sort_unstable();
            pending.extend(children.iter().rev().map(|child| (path.join(child), name.join(child))));
        }
    }
    packer.end().doing("end the archive")
}

/// A regular file, and how much of it is sent.
fn open(path: &Path) -> io::Result<(File, u64)> {
    let mut options = File::options();
    // Reading some files in /proc and /sys blocks until there is new data.
    let file = options.read(true).custom_flags(libc::O_NONBLOCK).open(path)?;
    if !super::is_virtual_file(&file) {
        return file.metadata().map(|found| (file, found.len()));
    }
    let mut copy = crate::spool::file()?;
    match io::copy(&mut BufReader::new(file.take(MAX_KERNEL_FILE_BYTES)), &mut copy)? {
        MAX_KERNEL_FILE_BYTES => Err(io::ErrorKind::FileTooLarge.into()),
        size => copy.rewind().map(|()| (copy, size)),
    }
}

struct Packer<'a> {
    export_mode: ExportMode,
    out: &'a mut dyn Write,
    /// The first name of each file that has several, by device and inode.
    linked: HashMap<(u64, u64), PathBuf>,
    problems: String,
}

impl Packer<'_> {
    /// What a read of `path` gave, or `None` if the copy goes on without it.
    fn read<T>(&mut self, path: &Path, outcome: io::Result<T>) -> Result<Option<T>> {
        match outcome.doing(on_file("read", path)) {
            Err(error) if self.export_mode == ExportMode::Portable => {
                if self.problems.len() < MAX_PROBLEM_BYTES {
                    self.problems += &format!("{error}\n");
                }
                Ok(None)
            }
            outcome => outcome.map(Some),
        }
    }

    fn add(&mut self, path: &Path, name: &Path, found: &Metadata) -> Result<()> {
        let exact = self.export_mode == ExportMode::Exact;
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
            FileType::Symlink => match self.read(path, fs::read_link(path))? {
                None => return Ok(()),
                target => (EntryType::Symlink, target),
            },
            _ if !exact => return Ok(()),
            FileType::CharacterDevice => (EntryType::Char, None),
            FileType::BlockDevice => (EntryType::Block, None),
            FileType::Fifo => (EntryType::Fifo, None),
        };
        let content = (kind == EntryType::Regular).then(|| open(path)).transpose();
        let Some(content) = self.read(path, content)? else { return Ok(()) };
        let size = content.as_ref().map_or(0, |(_, size)| *size);
        let header = header(kind, size, found, exact).map_err(io::Error::other);
        let mut header = header.doing(on_file("pack", path))?;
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
        self.out.write_all(&header.finish_bytes()).doing(on_file("pack", path))?;
        let Some((file, _)) = content else { return Ok(()) };
        let capacity = usize::try_from(size).map_or(CHUNK_BYTES, |size| size.min(CHUNK_BYTES));
        let (mut file, mut left) = (BufReader::with_capacity(capacity, file.take(size)), size);
        while left > 0 {
            let shrank = || io::Error::other("it shrank while it was being read");
            let chunk =
                file.fill_buf().and_then(|it| if it.is_empty() { Err(shrank()) } else { Ok(it) });
            let Some(chunk) = self.read(path, chunk)? else { break };
            self.out.write_all(chunk).doing(on_file("pack", path))?;
            let length = chunk.len();
            file.consume(length);
            left -= length as u64;
        }
        self.pad(left + size.wrapping_neg() % BLOCK_BYTES).doing(on_file("pack", path))?;
        if left > 0 { self.add_note(DAMAGED, "").doing(on_file("pack", path)) } else { Ok(()) }
    }

    fn add_note(&mut self, name: &str, text: &str) -> io::Result<()> {
        let (mut header, size) = (EntryBuilder::new_gnu(), text.len() as u64);
        header.entry_type(EntryType::Regular).path(name);
        header.size(size).and_then(|it| it.mode(0o644)).map_err(io::Error::other)?;
        self.out.write_all(&[&header.finish_bytes(), text.as_bytes()].concat())?;
        self.pad(size.wrapping_neg() % BLOCK_BYTES)
    }

    fn end(mut self) -> io::Result<()> {
        let problems = std::mem::take(&mut self.problems);
        if !problems.is_empty() {
            self.add_note(PROBLEMS, &problems)?;
        }
        self.pad(2 * BLOCK_BYTES)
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
