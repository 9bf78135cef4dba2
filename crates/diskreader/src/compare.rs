//! Finds the files in which two disks differ.
//!
//! ```text
//!  written bytes ─ index of a disk that both come from ─► inodes that may differ, and their folders
//!                                                                  │
//!  both trees are walked side by side, and only into those ◄───────┘
//! ```
//!
//! Nothing rests on what a guest can set, such as a time. An inode is passed over only if every byte
//! that it was read from on the indexed disk is still the same on both sides. Without an index both
//! trees are walked whole, and the result is the same.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::ffi::OsStr;
use std::mem::discriminant;
use std::ops::Range;
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;

use crate::content::{self, Content};
use crate::index::Touched;
use crate::process::damaged;
use crate::ranges::Ranges;
use crate::tree::{BATCH, ROOT};
use crate::wire::Stat;
use crate::{Error, FileInfo, FileKind, Index, Result, Tree};

/// The most changes that one comparison gives.
pub const MAX_CHANGES: usize = 1_000_000;

/// Two disks, and what is known of how they differ.
pub struct Comparison<'a> {
    /// Before and after. A side without a disk has no files.
    pub trees: [Option<Tree<'a>>; 2],
    /// Where their roots are mounted, which begins every path.
    pub root: PathBuf,
    /// The index of a third disk.
    pub index: Option<&'a Index>,
    /// Outside these ranges, the two disks and the third have the same bytes.
    pub written: Vec<Range<u64>>,
}

/// A path at which two disks differ.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Change {
    /// An absolute path.
    pub path: PathBuf,
    /// What was there, unless it was added.
    pub before: Option<FileInfo>,
    /// What is there, unless it was removed.
    pub after: Option<FileInfo>,
    /// How those two differ, if there are both.
    pub differs: Vec<Aspect>,
    pub(crate) numbers: Numbers,
}

/// A way in which two files can differ. Their times do not count, nor do their other names.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Aspect {
    /// They are different kinds of thing.
    Type,
    /// The bytes of a file, or the numbers of a device.
    Content,
    /// Where a link leads.
    Target,
    /// The permission bits.
    Mode,
    /// The user or the group.
    Owner,
    /// Extended attributes, which include ACLs and capabilities.
    Xattrs,
}

/// The inode at one path on each side.
type Numbers = [Option<u32>; 2];

struct Pending {
    path: PathBuf,
    numbers: Numbers,
    /// False for a folder that only leads to wanted paths.
    is_wanted: bool,
}

struct Walk<'w, 'a> {
    trees: &'w mut [Option<Tree<'a>>; 2],
    paths: &'w [PathBuf],
    written: &'w Ranges,
    touched: Option<Touched<'w>>,
    pending: Vec<Pending>,
    /// The folders that have been entered on each side.
    entered: [HashSet<u32>; 2],
    /// Whether two files have the same content. With hard links, one pair comes many times.
    same_content: HashMap<Numbers, bool>,
    changes: Vec<Change>,
}

impl Comparison<'_> {
    /// The changes at or below `paths`, each after its folder and otherwise by name.
    pub fn changes(&mut self, paths: &[PathBuf]) -> Result<Vec<Change>> {
        let geometries = || self.trees.iter().flatten().map(|tree| &tree.geometry);
        let index = self.index.filter(|index| geometries().all(|it| index.fits(it)));
        let replayed = geometries().map(|it| &it.replayed).chain(index.map(|it| &it.replayed));
        let written = Ranges::new(replayed.flatten().chain(&self.written).cloned().collect());
        let numbers = self.trees.each_ref().map(|tree| tree.as_ref().map(|_| ROOT));
        let mut walk = Walk {
            trees: &mut self.trees,
            paths,
            written: &written,
            touched: index.map(|index| index.touched_by(&written)),
            pending: Vec::new(),
            entered: Default::default(),
            same_content: HashMap::new(),
            changes: Vec::new(),
        };
        walk.consider(numbers, false, || self.root.clone())?;
        while !walk.pending.is_empty() {
            walk.visit_batch()?;
        }
        walk.changes.sort_unstable_by(|a, b| a.path.cmp(&b.path));
        Ok(walk.changes)
    }
}

impl Walk<'_, '_> {
    /// Queues a path, unless it is known to be the same on both sides or is not wanted.
    fn consider(
        &mut self,
        numbers: Numbers,
        is_in_wanted: bool,
        path: impl FnOnce() -> PathBuf,
    ) -> Result<()> {
        if let ([Some(before), Some(after)], Some(touched)) = (numbers, &self.touched)
            && before == after
            && touched.spares(after)
        {
            return Ok(());
        }
        let path = path();
        let is_wanted = is_in_wanted || self.paths.iter().any(|wanted| path.starts_with(wanted));
        if is_wanted || self.paths.iter().any(|wanted| wanted.starts_with(&path)) {
            let tree = self.trees.iter_mut().flatten().next();
            tree.map_or(Ok(()), |tree| tree.spend_text(path.as_os_str().len()))?;
            self.pending.push(Pending { path, numbers, is_wanted });
        }
        Ok(())
    }

    fn visit_batch(&mut self) -> Result<()> {
        let batch = self.pending.split_off(self.pending.len().saturating_sub(BATCH));
        let mut stats = [Vec::new().into_iter(), Vec::new().into_iter()];
        for (side, tree) in self.trees.iter_mut().enumerate() {
            if let Some(tree) = tree {
                let numbers = batch.iter().filter_map(|pending| pending.numbers[side]);
                stats[side] = tree.stat(numbers.collect())?.into_iter();
            }
        }
        batch.into_iter().try_for_each(|pending| {
            let found = [0, 1].map(|side| pending.numbers[side].and_then(|_| stats[side].next()));
            self.visit(pending, found)
        })
    }

    fn visit(&mut self, pending: Pending, stats: [Option<Stat>; 2]) -> Result<()> {
        let Pending { path, numbers, is_wanted } = pending;
        for (name, numbers) in self.entries(numbers, &stats)? {
            self.consider(numbers, is_wanted, || path.join(OsStr::from_bytes(&name)))?;
        }
        let differs = match &stats {
            _ if !is_wanted => return Ok(()),
            [Some(before), Some(after)] => self.differences(numbers, before, after)?,
            _ => Vec::new(),
        };
        let [before, after] = stats.map(|stat| stat.map(|stat| stat.info));
        if differs.is_empty() && before.is_some() == after.is_some() {
            return Ok(());
        }
        if self.changes.len() == MAX_CHANGES {
            return Err(Error::Disk(format!("there are more than {MAX_CHANGES} changes")));
        }
        self.changes.push(Change { path, before, after, differs, numbers });
        Ok(())
    }

    /// The entries in which whichever sides are folders may differ.
    fn entries(
        &mut self,
        numbers: Numbers,
        stats: &[Option<Stat>; 2],
    ) -> Result<BTreeMap<Vec<u8>, Numbers>> {
        let is_folder = |stat: &Stat| stat.info.kind == FileKind::Folder;
        let folders =
            [0, 1].map(|side| numbers[side].filter(|_| stats[side].iter().any(is_folder)));
        for (folder, entered) in folders.iter().zip(&mut self.entered) {
            if folder.is_some_and(|folder| !entered.insert(folder)) {
                return Err(damaged("a folder is inside itself, or has two names"));
            }
        }
        // A folder that has the entries it had on the indexed disk need not be read, however large.
        if let ([Some(before), Some(folder)], Some(touched)) = (folders, &self.touched)
            && before == folder
            && let Some(pieces) = touched.pieces_of(folder)
            && stats.iter().flatten().all(|stat| stat.pieces == pieces)
            && pieces.iter().all(|piece| self.written.spares(piece))
        {
            let links = touched.links_of(folder).iter();
            return Ok(links.map(|(name, inode)| (name.clone(), [Some(*inode); 2])).collect());
        }
        let mut entries = BTreeMap::<_, Numbers>::new();
        for (side, tree) in self.trees.iter_mut().enumerate() {
            if let (Some(tree), Some(folder)) = (tree, folders[side]) {
                for (name, inode) in tree.links(folder)? {
                    entries.entry(name).or_default()[side] = Some(inode);
                }
            }
        }
        Ok(entries)
    }

    fn differences(
        &mut self,
        numbers: Numbers,
        before: &Stat,
        after: &Stat,
    ) -> Result<Vec<Aspect>> {
        use FileKind::{File, Folder, Symlink};
        let of_kind = match (&before.info.kind, &after.info.kind) {
            (Folder, Folder) => None,
            (File, File) => {
                (!self.has_same_content(numbers, before, after)?).then_some(Aspect::Content)
            }
            (Symlink(was), Symlink(is)) => (was != is).then_some(Aspect::Target),
            (FileKind::Special(was), FileKind::Special(is))
                if discriminant(was) == discriminant(is) =>
            {
                (was != is).then_some(Aspect::Content)
            }
            _ => return Ok(vec![Aspect::Type]),
        };
        let (was, is) = (&before.info.attributes, &after.info.attributes);
        let of_attributes = [
            (was.mode != is.mode).then_some(Aspect::Mode),
            ((was.uid, was.gid) != (is.uid, is.gid)).then_some(Aspect::Owner),
            (was.xattrs != is.xattrs).then_some(Aspect::Xattrs),
        ];
        Ok(of_kind.into_iter().chain(of_attributes.into_iter().flatten()).collect())
    }

    fn has_same_content(&mut self, numbers: Numbers, before: &Stat, after: &Stat) -> Result<bool> {
        let ([Some(old_tree), Some(new_tree)], [Some(old), Some(new)]) =
            (&mut *self.trees, numbers)
        else {
            unreachable!("both sides have a file");
        };
        if before.info.size != after.info.size {
            return Ok(false);
        }
        if let Some(is_same) = self.same_content.get(&numbers) {
            return Ok(*is_same);
        }
        let is_same = content::is_same(
            Content { tree: old_tree, number: old, pieces: &before.pieces },
            Content { tree: new_tree, number: new, pieces: &after.pieces },
            after.info.size,
            self.written,
        )?;
        self.same_content.insert(numbers, is_same);
        Ok(is_same)
    }
}
