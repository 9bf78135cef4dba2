//! In the confined process: answers questions about single inodes.

use std::mem::replace;
use std::ops::Range;
use std::sync::Arc;

use fs_ext4::block_io::BlockDevice;
use fs_ext4::checksum::Checksummer;
use fs_ext4::dir::{DirBlockIter, DirEntry};
use fs_ext4::features::Incompat;
use fs_ext4::inode::{self, Inode};
use fs_ext4::superblock::Superblock;
use fs_ext4::{Filesystem, bgd, file_io, jbd2, journal};

use crate::inodes::{Xattrs, attributes, find, pieces, special, xattrs};
use crate::serve::{Result, receive, send_bytes, send_message};
use crate::wire::{CHUNK_BYTES, Geometry, Message, Piece, Request, Stat};
use crate::{FileInfo, FileKind};

/// A shorter target is stored in the link's inode.
const SHORTEST_TARGET_IN_A_BLOCK: u64 = 60;

/// Returns only with an error, since the caller ends the process.
pub(crate) fn answer(mut fs: Filesystem, disk: Arc<dyn BlockDevice>) -> Result<()> {
    send_message(&Message::Mounted(geometry(&mut fs, disk)?))?;
    let mut last_read: Option<OpenFile> = None;
    loop {
        match receive()? {
            Request::Find(names) => send_message(&Message::Number(find(&fs, &names)?))?,
            Request::Stat(numbers) => {
                let stats = numbers.into_iter().map(|number| stat(&fs, number));
                send_message(&Message::Stats(stats.collect::<Result<_>>()?))?;
            }
            Request::List(number) => list(&fs, number)?,
            Request::Read { number, offset, length } => {
                let file = match last_read.take().filter(|file| file.number == number) {
                    Some(file) => file,
                    None => OpenFile::open(&fs, number)?,
                };
                send_bytes(&last_read.insert(file).read(&fs, offset, length)?)?;
            }
        }
    }
}

fn geometry(fs: &mut Filesystem, disk: Arc<dyn BlockDevice>) -> Result<Geometry> {
    let replayed = if fs.cache_pinned_blocks() > 0 { replayed(fs, disk)? } else { Vec::new() };
    let sb = &fs.sb;
    let features = sb.feature_incompat & !Incompat::RECOVER.bits();
    Ok(Geometry {
        format: [sb.block_size(), sb.inode_size.into(), sb.inodes_per_group, features],
        inode_tables: fs.groups.iter().map(|group| group.inode_table).collect(),
        replayed,
    })
}

/// What the mount took from the journal. The journal is read again as the mount found it, since a
/// replay can overwrite the journal itself, or what says where the journal is.
fn replayed(fs: &mut Filesystem, disk: Arc<dyn BlockDevice>) -> Result<Vec<Range<u64>>> {
    let sb = Superblock::read(&*disk)?;
    let groups = bgd::read_all(&*disk, &sb, &Checksummer::from_superblock(&sb))?;
    let mounted =
        (replace(&mut fs.dev, disk), replace(&mut fs.sb, sb), replace(&mut fs.groups, groups));
    let plan = journal::walk(fs, &jbd2::read_superblock(fs)?.ok_or("the journal is gone")?)?;
    let ranges = plan.writes.iter().map(|write| block_range(fs, write.fs_block)).collect();
    (fs.dev, fs.sb, fs.groups) = mounted;
    Ok(ranges)
}

fn block_range(fs: &Filesystem, block: u64) -> Range<u64> {
    let size = u64::from(fs.sb.block_size());
    block.saturating_mul(size)..block.saturating_add(1).saturating_mul(size)
}

fn stat(fs: &Filesystem, number: u32) -> Result<Stat> {
    let (found, raw) = fs.read_inode_verified(number)?;
    if found.links_count == 0 {
        return Err("a folder lists a file that was deleted".into());
    }
    let (kind, size, has_content) = match found.file_type() {
        inode::S_IFDIR => (FileKind::Folder, 0, true),
        inode::S_IFREG => (FileKind::File, found.size, true),
        inode::S_IFLNK => {
            let kind = FileKind::Symlink(fs.read_link(number)?);
            (kind, found.size, found.size >= SHORTEST_TARGET_IN_A_BLOCK)
        }
        _ => (FileKind::Special(special(&found)?), 0, false),
    };
    let (pieces, mut blocks) = if has_content { pieces(fs, &found)? } else { Default::default() };
    blocks.extend(Some(found.file_acl).filter(|block| *block != 0));
    let (table_block, offset) = bgd::locate_inode(&fs.sb, &fs.groups, number)?;
    let start = block_range(fs, table_block).start + u64::from(offset);
    let mut metadata: Vec<_> = blocks.into_iter().map(|block| block_range(fs, block)).collect();
    metadata.push(start..start + raw.len() as u64);

    let mut xattrs = xattrs(fs, &found, &raw).or_else(|_| unparsed_xattrs(fs, &found, &raw))?;
    xattrs.sort();
    // With this feature, an attribute's value can be in the blocks of another inode.
    let is_elsewhere =
        !xattrs.is_empty() && fs.sb.feature_incompat & Incompat::EA_INODE.bits() != 0;
    let info = FileInfo { kind, size, attributes: attributes(&found, xattrs) };
    Ok(Stat { info, pieces, metadata: (!is_elsewhere).then_some(metadata) })
}

/// Any user can give an attribute a name that is not UTF-8, which the parser refuses. That must not
/// stop a diff, so the bytes that hold the attributes are compared instead.
fn unparsed_xattrs(fs: &Filesystem, found: &Inode, raw: &[u8]) -> Result<Xattrs> {
    // The inode's own fields end where it says, and a block has a header with a count of its users.
    const FIXED_BYTES: usize = 128;
    const HEADER_BYTES: usize = 32;
    let extra = raw.get(FIXED_BYTES..).and_then(<[u8]>::first_chunk).copied().unwrap_or_default();
    let start = FIXED_BYTES + usize::from(u16::from_le_bytes(extra));
    let mut bytes = raw.get(start..).unwrap_or_default().to_vec();
    if found.file_acl != 0 {
        bytes.extend(&fs.read_block(found.file_acl)?[HEADER_BYTES..]);
    }
    Ok(vec![(String::new(), bytes)])
}

/// Reads the very pieces that [`stat`] reports, so that the same pieces mean the same entries.
fn list(fs: &Filesystem, number: u32) -> Result<()> {
    let folder = OpenFile::open(fs, number)?;
    file_io::refuse_encrypted_names(&folder.inode)?;
    let send = |entries: Vec<DirEntry>| -> Result<()> {
        let mut frame = Vec::new();
        for entry in entries.iter().filter(|it| it.name != b"." && it.name != b"..") {
            frame.extend(entry.inode.to_le_bytes());
            frame.push(entry.name.len().try_into()?);
            frame.extend(&entry.name);
        }
        Ok(send_bytes(&frame)?)
    };
    if folder.inode.has_inline_data() {
        send(fs.read_dir_ino(number)?)?;
    } else {
        let has_types = fs.sb.feature_incompat & Incompat::FILETYPE.bits() != 0;
        for (range, _) in &folder.pieces {
            for start in range.clone().step_by(CHUNK_BYTES) {
                let length = usize::try_from(range.end - start)?.min(CHUNK_BYTES);
                let bytes = folder.read(fs, start, length)?;
                let blocks = bytes.chunks(fs.sb.block_size().try_into()?);
                let entries = blocks.flat_map(|block| DirBlockIter::new(block, has_types));
                send(entries.collect::<fs_ext4::Result<_>>()?)?;
            }
        }
    }
    Ok(send_message(&Message::Done)?)
}

struct OpenFile {
    number: u32,
    inode: Inode,
    raw: Vec<u8>,
    pieces: Vec<Piece>,
}

impl OpenFile {
    fn open(fs: &Filesystem, number: u32) -> Result<Self> {
        let (inode, raw) = fs.read_inode_verified(number)?;
        Ok(Self { number, pieces: pieces(fs, &inode)?.0, inode, raw })
    }

    /// Holes read as zeros.
    fn read(&self, fs: &Filesystem, offset: u64, length: usize) -> Result<Vec<u8>> {
        let (mut bytes, end) = (vec![0; length], offset + length as u64);
        let first = self.pieces.partition_point(|(range, _)| range.end <= offset);
        for (range, on_disk) in self.pieces[first..].iter().take_while(|it| it.0.start < end) {
            let (from, to) = (range.start.max(offset), range.end.min(end));
            let part = &mut bytes[usize::try_from(from - offset)?..usize::try_from(to - offset)?];
            if let Some(at) = on_disk {
                fs.dev.read_at(at.saturating_add(from - range.start), part)?;
            } else {
                let Self { inode, raw, number, .. } = self;
                file_io::read_with_raw_verified(fs, inode, raw, *number, from, to - from, part)?;
            }
        }
        Ok(bytes)
    }
}
