//! From bytes of a disk to the inodes that are read from them, and from those up to the root.
//!
//! ext4 records neither direction, so an index takes one walk of the disk. It then serves every
//! disk that was made by writing to that one.

use std::collections::{HashMap, HashSet};
use std::ops::Range;

use crate::process::damaged;
use crate::ranges::{Ranges, on_disk};
use crate::tree::{BATCH, Link, ROOT};
use crate::wire::{Geometry, Piece};
use crate::{FileKind, Result, Tree};

/// Which inode each byte of a disk belongs to, and the names of each inode.
pub struct Index {
    format: [u32; 4],
    inode_tables: Vec<u64>,
    pub(crate) replayed: Vec<Range<u64>>,
    /// By their starts. They overlap where inodes share a block.
    owned: Vec<Owned>,
    /// The inodes that are read from bytes whose place is not known.
    unplaced: Vec<u32>,
    /// By their inodes.
    names: Vec<Name>,
    text: Vec<u8>,
    folders: HashMap<u32, Vec<Piece>>,
}

struct Owned {
    range: Range<u64>,
    /// The greatest end of this and all earlier ranges.
    reach: u64,
    inode: u32,
}

struct Name {
    inode: u32,
    folder: u32,
    in_text: Range<usize>,
}

/// The part of an index's tree that some writes may have changed.
pub(crate) struct Touched<'a> {
    index: &'a Index,
    /// The inodes that were written to, and all folders above them.
    inodes: HashSet<u32>,
    /// The entries of each folder that lead to one of those.
    links: HashMap<u32, Vec<Link>>,
}

impl Index {
    /// Walks all of `tree`. It reads no file's content.
    pub fn of(mut tree: Tree<'_>) -> Result<Self> {
        let mut index = Self {
            format: tree.geometry.format,
            inode_tables: tree.geometry.inode_tables.clone(),
            replayed: tree.geometry.replayed.clone(),
            owned: Vec::new(),
            unplaced: Vec::new(),
            names: Vec::new(),
            text: Vec::new(),
            folders: HashMap::new(),
        };
        let mut pending = vec![ROOT];
        while !pending.is_empty() {
            let batch = pending.split_off(pending.len().saturating_sub(BATCH));
            for (stat, inode) in tree.stat(batch.clone())?.into_iter().zip(batch) {
                let content = stat.pieces.iter().map(on_disk).collect::<Option<Vec<_>>>();
                match content.zip(stat.metadata) {
                    Some((content, metadata)) => {
                        let ranges = content.into_iter().chain(metadata);
                        index.owned.extend(ranges.map(|range| Owned { range, reach: 0, inode }));
                    }
                    None => index.unplaced.push(inode),
                }
                if stat.info.kind != FileKind::Folder {
                    continue;
                }
                if index.folders.insert(inode, stat.pieces).is_some() {
                    return Err(damaged("a folder is inside itself, or has two names"));
                }
                let mut links = tree.links(inode)?;
                // Neighbours share a block of the inode table, which is then read only once.
                links.sort_unstable_by_key(|(_, child)| *child);
                for (name, child) in links {
                    let in_text = index.text.len()..index.text.len() + name.len();
                    index.text.extend(name);
                    index.names.push(Name { inode: child, folder: inode, in_text });
                    pending.push(child);
                }
            }
        }
        index.names.sort_unstable_by_key(|name| name.inode);
        index.owned.sort_unstable_by_key(|owned| owned.range.start);
        let mut reach = 0;
        for owned in &mut index.owned {
            reach = owned.range.end.max(reach);
            owned.reach = reach;
        }
        index.names.shrink_to_fit();
        index.owned.shrink_to_fit();
        index.text.shrink_to_fit();
        Ok(index)
    }

    /// About how much memory it takes.
    pub fn bytes(&self) -> usize {
        let folder = |pieces: &Vec<Piece>| size_of::<(u32, Vec<Piece>)>() + size_of_val(&**pieces);
        size_of_val(&*self.owned)
            + size_of_val(&*self.names)
            + size_of_val(&*self.replayed)
            + size_of_val(&*self.inode_tables)
            + self.text.len()
            + self.folders.values().map(folder).sum::<usize>()
    }

    /// Whether a filesystem has its inodes where this one has. It may have grown.
    pub(crate) fn fits(&self, other: &Geometry) -> bool {
        self.format == other.format && other.inode_tables.starts_with(&self.inode_tables)
    }

    pub(crate) fn touched_by(&self, written: &Ranges) -> Touched<'_> {
        let (mut pending, mut next) = (self.unplaced.clone(), 0);
        // No range is looked at twice, however they overlap.
        for write in written.iter() {
            let first = self.owned.partition_point(|it| it.reach <= write.start).max(next);
            next = self.owned.partition_point(|it| it.range.start < write.end).max(first);
            let hit = self.owned[first..next].iter().filter(|it| it.range.end > write.start);
            pending.extend(hit.map(|owned| owned.inode));
        }
        let mut touched = Touched { index: self, inodes: HashSet::new(), links: HashMap::new() };
        while let Some(inode) = pending.pop() {
            if !touched.inodes.insert(inode) {
                continue;
            }
            for Name { folder, in_text, .. } in self.names_of(inode) {
                let link = (self.text[in_text.clone()].to_vec(), inode);
                touched.links.entry(*folder).or_default().push(link);
                pending.push(*folder);
            }
        }
        touched
    }

    fn names_of(&self, inode: u32) -> impl Iterator<Item = &Name> {
        let first = self.names.partition_point(|name| name.inode < inode);
        self.names[first..].iter().take_while(move |name| name.inode == inode)
    }
}

impl Touched<'_> {
    /// Whether the inode, and all below it, is as it was on the indexed disk.
    pub fn spares(&self, inode: u32) -> bool {
        let is_indexed = inode == ROOT || self.index.names_of(inode).next().is_some();
        is_indexed && !self.inodes.contains(&inode)
    }

    /// Where a folder's entries were on the indexed disk.
    pub fn pieces_of(&self, folder: u32) -> Option<&[Piece]> {
        self.index.folders.get(&folder).map(Vec::as_slice)
    }

    /// Those of a folder's entries on the indexed disk that it does not spare.
    pub fn links_of(&self, folder: u32) -> &[Link] {
        self.links.get(&folder).map_or(&[], Vec::as_slice)
    }
}
