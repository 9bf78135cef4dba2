//! Writes local files as a tar, in name order, with modes, times and links but not owners.

use std::fs::{self, File, Metadata};
use std::io::{self, BufWriter, Read, Seek, Write};
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use tar::{EntryType, Header};

use super::BUFFER;
use crate::output::note;

const PAGE: u64 = 4096;

/// What to do with a path.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Choice {
    Take,
    /// Leave it out, with all that it holds.
    Skip,
    /// Leave it out, unless it is a folder that holds something to take.
    Search,
}

pub struct Packer<'a, W: Write> {
    tar: tar::Builder<BufWriter<W>>,
    follow_links: bool,
    choose: &'a dyn Fn(&Path) -> Choice,
    /// Folders being searched, which are written when something in them is taken.
    pending: Vec<(PathBuf, Metadata)>,
}

impl<'a, W: Write> Packer<'a, W> {
    pub fn new(output: W) -> Self {
        let tar = tar::Builder::new(BufWriter::with_capacity(BUFFER, output));
        Self { tar, follow_links: false, choose: &|_| Choice::Take, pending: Vec::new() }
    }

    /// Stores what links point to, instead of the links.
    pub fn following_links(self) -> Self {
        Self { follow_links: true, ..self }
    }

    /// Asks `choose` about each entry, by its name in the tar.
    pub fn choosing(self, choose: &'a dyn Fn(&Path) -> Choice) -> Self {
        Self { choose, ..self }
    }

    /// Writes the whole tar: `source` as `name`, or only its contents if `name` is empty.
    pub fn tree(mut self, source: &Path, name: &Path) -> Result<()> {
        let metadata = fs::metadata(source).with_context(|| cannot_read(source))?;
        if metadata.file_type().is_fifo() {
            self.append_to_its_end(source, name, &metadata).with_context(|| cannot_read(source))?;
        } else if !name.as_os_str().is_empty() {
            self.append(source, name, &metadata).with_context(|| cannot_read(source))?;
        }
        if metadata.is_dir() {
            self.contents(source, name)?;
        }
        Ok(self.tar.into_inner()?.flush()?)
    }

    fn contents(&mut self, folder: &Path, name: &Path) -> Result<()> {
        let list = || {
            fs::read_dir(folder)?
                .map(|entry| Ok(entry?.file_name()))
                .collect::<io::Result<Vec<_>>>()
        };
        let mut children = list().with_context(|| cannot_read(folder))?;
        children.sort();
        for child in children {
            let (path, name) = (folder.join(&child), name.join(&child));
            let choice = (self.choose)(&name);
            if choice == Choice::Skip {
                continue;
            }
            let metadata =
                if self.follow_links { path.metadata() } else { path.symlink_metadata() };
            let metadata = metadata.with_context(|| cannot_read(&path))?;
            let is_folder = metadata.is_dir();
            if choice == Choice::Take {
                for (parent, metadata) in std::mem::take(&mut self.pending) {
                    self.tar.append_data(
                        &mut header(EntryType::Directory, &metadata),
                        parent,
                        io::empty(),
                    )?;
                }
                self.append(&path, &name, &metadata).with_context(|| cannot_read(&path))?;
            } else if is_folder {
                self.pending.push((name.clone(), metadata));
            }
            if is_folder {
                self.contents(&path, &name)?;
                self.pending.pop_if(|(pending, _)| *pending == name);
            }
        }
        Ok(())
    }

    fn append(&mut self, path: &Path, name: &Path, metadata: &Metadata) -> Result<()> {
        if metadata.is_dir() {
            self.tar.append_data(&mut header(EntryType::Directory, metadata), name, io::empty())?;
        } else if metadata.is_symlink() {
            let (mut header, target) = (header(EntryType::Symlink, metadata), fs::read_link(path)?);
            // `append_link` tidies a target that fits in the header, and a link's text must not change.
            if header.set_link_name_literal(target.as_os_str().as_encoded_bytes()).is_ok() {
                self.tar.append_data(&mut header, name, io::empty())?;
            } else {
                self.tar.append_link(&mut header, name, target)?;
            }
        } else if metadata.is_file() && metadata.blocks() == 0 && metadata.len() <= PAGE {
            // The files in /proc and /sys have no true size.
            self.append_to_its_end(path, name, metadata)?;
        } else if metadata.is_file() {
            let mut header = header(EntryType::Regular, metadata);
            header.set_size(metadata.len());
            let mut contents = File::open(path)?.take(metadata.len());
            self.tar.append_data(&mut header, name, &mut contents)?;
            ensure!(contents.limit() == 0, "it shrank while it was being read");
        } else {
            note(&format!("Left out {}: it is not a file, folder or link", path.display()));
        }
        Ok(())
    }

    /// Stores what `cat` would give.
    fn append_to_its_end(&mut self, path: &Path, name: &Path, metadata: &Metadata) -> Result<()> {
        let mut header = header(EntryType::Regular, metadata);
        let mut contents = tempfile::spooled_tempfile(BUFFER);
        header.set_size(io::copy(&mut File::open(path)?, &mut contents)?);
        contents.rewind()?;
        Ok(self.tar.append_data(&mut header, name, contents)?)
    }
}

fn header(kind: EntryType, metadata: &Metadata) -> Header {
    let mut header = Header::new_gnu();
    header.set_entry_type(kind);
    header.set_mode(metadata.mode() & 0o7777);
    header.set_mtime(metadata.mtime().try_into().unwrap_or(0));
    header.set_uid(0);
    header.set_gid(0);
    header.set_size(0);
    header
}

fn cannot_read(path: &Path) -> String {
    format!("cannot read {}", path.display())
}
