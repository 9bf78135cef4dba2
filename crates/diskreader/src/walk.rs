//! In the confined process: walks the filesystem, and says what it finds.

use std::collections::HashSet;
use std::ops::Range;

use fs_ext4::Filesystem;
use fs_ext4::inode;

use crate::inodes::{attributes, find, pieces, special, xattrs};
use crate::serve::{Result, send_bytes, send_message};
use crate::wire::{CHUNK_BYTES, EntryLocation, Inode, Message, Piece, WalkJob};

/// Sends all that `job` asks for.
pub(crate) fn walk(fs: Filesystem, job: &WalkJob) -> Result<()> {
    let mut walk = Walk { fs, job, linked: HashSet::new() };
    (0..job.paths.len()).try_for_each(|index| walk.tree(index))
}

struct Walk<'a> {
    fs: Filesystem,
    job: &'a WalkJob,
    /// The files with several names whose content has been sent.
    linked: HashSet<u32>,
}

impl Walk<'_> {
    fn tree(&mut self, index: usize) -> Result<()> {
        let Some(top) = find(&self.fs, &self.job.paths[index])? else { return Ok(()) };
        let (mut pending, mut folders) =
            (vec![(EntryLocation::Asked(index), 0, top)], HashSet::new());
        while let Some((place, depth, number)) = pending.pop() {
            if !self.report(place, number)? || !self.job.recursive {
                continue;
            }
            if !folders.insert(number) {
                return Err("a folder is inside itself, or has two names".into());
            }
            let mut inside = self.fs.read_dir_ino(number)?;
            inside.retain(|entry| entry.name != b"." && entry.name != b"..");
            inside.sort_unstable_by(|a, b| b.name.cmp(&a.name));
            let place = |name| EntryLocation::Inside { depth, name };
            pending.extend(inside.into_iter().map(|it| (place(it.name), depth + 1, it.inode)));
        }
        Ok(())
    }

    /// Sends one entry with its content, and gives whether it is a folder.
    fn report(&mut self, place: EntryLocation, number: u32) -> Result<bool> {
        let (found, raw) = self.fs.read_inode_verified(number)?;
        if found.links_count == 0 {
            return Err("a folder lists a file that was deleted".into());
        }
        let (has_other_names, mut content) = (found.links_count > 1, Vec::new());
        let kind = match found.file_type() {
            inode::S_IFDIR => Inode::Folder,
            inode::S_IFREG if has_other_names && !self.linked.insert(number) => {
                Inode::SameAs(number)
            }
            inode::S_IFREG => {
                if self.job.content {
                    content = pieces(&self.fs, &found)?.0;
                }
                let (data, number) = (joined(&content), has_other_names.then_some(number));
                Inode::File { size: found.size, data, number }
            }
            inode::S_IFLNK => Inode::Symlink(self.fs.read_link(number)?),
            _ => Inode::Special(special(&found)?),
        };
        let attributes = attributes(&found, xattrs(&self.fs, &found, &raw)?);
        send_message(&Message::Found(place, kind, attributes))?;
        content.into_iter().try_for_each(|piece| self.send_content(number, piece))?;
        Ok(found.is_dir())
    }

    fn send_content(&self, number: u32, (range, on_disk): Piece) -> Result<()> {
        for start in range.clone().step_by(CHUNK_BYTES) {
            let mut chunk = vec![0; usize::try_from(range.end - start)?.min(CHUNK_BYTES)];
            match on_disk {
                Some(at) => {
                    self.fs.dev.read_at(at.saturating_add(start - range.start), &mut chunk)?;
                }
                None if self.fs.read_ino(number, start, &mut chunk)? == chunk.len() => {}
                None => return Err("a file is shorter than it says".into()),
            }
            send_bytes(&chunk)?;
        }
        Ok(())
    }
}

fn joined(pieces: &[Piece]) -> Vec<Range<u64>> {
    let mut ranges: Vec<Range<u64>> = Vec::new();
    for (range, _) in pieces {
        match ranges.last_mut() {
            Some(last) if last.end == range.start => last.end = range.end,
            _ => ranges.push(range.clone()),
        }
    }
    ranges
}
