//! In the confined process: what an inode says.

use fs_ext4::inode::{self, Inode};
use fs_ext4::path::EXT4_ROOT_INODE;
use fs_ext4::{Filesystem, acl, extent, file_io, xattr};

use crate::serve::Result;
use crate::wire::Piece;
use crate::{Attributes, Special};

pub(crate) type Xattrs = Vec<(String, Vec<u8>)>;

/// The number of the inode that these names lead to.
pub(crate) fn find(fs: &Filesystem, names: &[Vec<u8>]) -> Result<Option<u32>> {
    let mut number = EXT4_ROOT_INODE;
    for name in names {
        number = match fs.lookup_at(number, name) {
            Err(fs_ext4::Error::NotFound | fs_ext4::Error::NotADirectory) => return Ok(None),
            found => found?,
        };
    }
    Ok(Some(number))
}

/// The parts of a file that are not holes, and the blocks that list them. Space that was allocated
/// and never written is a hole.
pub(crate) fn pieces(fs: &Filesystem, file: &Inode) -> Result<(Vec<Piece>, Vec<u64>)> {
    file_io::refuse_encrypted(file)?;
    let (mut pieces, mut nodes) = (vec![(0..file.size, None)], Vec::new());
    if file.has_extents() && !file.has_inline_data() {
        let block_size = fs.sb.block_size();
        let bytes = |blocks: u64| blocks.saturating_mul(block_size.into());
        let extents;
        (extents, nodes) = extent::collect_all_with_nodes(&file.block, &*fs.dev, block_size)?;
        let written = extents.into_iter().filter(|extent| !extent.uninitialized);
        let piece = |extent: extent::Extent| {
            let start = bytes(extent.logical_block.into());
            let end = file.size.min(start + bytes(extent.length.into()));
            (start..end, Some(bytes(extent.physical_block)))
        };
        pieces = written.map(piece).collect();
    }
    pieces.retain(|(range, _)| !range.is_empty());
    Ok((pieces, nodes))
}

/// What an inode is that is no file, folder or link.
pub(crate) fn special(found: &Inode) -> Result<Special> {
    let (major, minor) = device(found);
    Ok(match found.file_type() {
        inode::S_IFCHR => Special::Character(major, minor),
        inode::S_IFBLK => Special::Block(major, minor),
        inode::S_IFIFO => Special::Fifo,
        inode::S_IFSOCK => Special::Socket,
        _ => return Err("a file is of no known type".into()),
    })
}

pub(crate) fn attributes(found: &Inode, xattrs: Xattrs) -> Attributes {
    Attributes {
        mode: u32::from(found.mode) & 0o7777,
        uid: found.uid,
        gid: found.gid,
        modified: (found.mtime, found.mtime_nsec),
        xattrs,
    }
}

pub(crate) fn xattrs(fs: &Filesystem, found: &Inode, raw: &[u8]) -> Result<Xattrs> {
    let all = xattr::read_all_resolved(fs, found, raw)?.into_iter();
    let kept = all.filter_map(|it| match &*it.name {
        "system.posix_acl_access" | "system.posix_acl_default" => {
            Some(portable_acl(&it.value).map(|acl| (it.name, acl)))
        }
        // These are the filesystem's own.
        name if name.starts_with("system.") => None,
        _ => Some(Ok((it.name, it.value))),
    });
    kept.collect()
}

/// An ACL as `setxattr` takes it. ext4 stores a shorter form.
fn portable_acl(stored: &[u8]) -> Result<Vec<u8>> {
    const VERSION: u32 = 2;
    let mut bytes = VERSION.to_le_bytes().to_vec();
    for entry in acl::decode(stored)? {
        bytes.extend([entry.tag as u16, entry.perm].map(u16::to_le_bytes).as_flattened());
        bytes.extend(entry.id.unwrap_or(u32::MAX).to_le_bytes());
    }
    Ok(bytes)
}

/// A device's numbers are in the first word of its block map if both fit a byte, else in the second.
fn device(found: &Inode) -> (u32, u32) {
    let words = found.block.as_chunks::<4>().0;
    match [words[0], words[1]].map(u32::from_le_bytes) {
        [0, wide] => ((wide >> 8) & 0xfff, (wide & 0xff) | ((wide >> 12) & 0xf_ff00)),
        [narrow, _] => ((narrow >> 8) & 0xff, narrow & 0xff),
    }
}
