//! Compares disks that were written behind their filesystem's back, as root in a VM can.
//! `tests/e2e/diffs` compares what a real kernel has written.

use std::cell::Cell;
use std::fs::File;
use std::io;
use std::ops::Range;

use ortet_diskreader::{Change, Comparison, Disk, Error, Index, Patch, Result, Tree};

use crate::rig::{ImageFile, Rig, program};

const TREE: &str = "mkdir -p work/deep other; seq 9000 >work/deep/test; echo same >work/same
    ln work/deep/test other/twin; ln -s $(printf 'far/%.0s' $(seq 20)) work/link";

/// A rig whose disk has a copy named `before`.
fn rig_of(script: &str) -> Rig {
    let rig = Rig::without_checksums(script);
    rig.sh("cp disk before");
    rig
}

fn before(rig: &Rig) -> ImageFile {
    ImageFile(File::open(rig.path("before")).unwrap())
}

/// The blocks in which two disks differ, as the layers of the second would name them.
fn written(disks: [&dyn Disk; 2]) -> Vec<Range<u64>> {
    let block = |disk: &dyn Disk, start| {
        let mut bytes = [0; 4096];
        disk.read(start, &mut bytes).map(|()| bytes).unwrap()
    };
    let starts = (0..disks[0].size()).step_by(4096);
    starts
        .filter(|at| block(disks[0], *at) != block(disks[1], *at))
        .map(|at| at..at + 4096)
        .collect()
}

fn index_of(disk: &dyn Disk) -> Index {
    Index::of(Tree::open(program(), disk).unwrap()).unwrap()
}

fn comparison<'a>(
    [before, after]: [&'a dyn Disk; 2],
    index: Option<&'a Index>,
    written: Vec<Range<u64>>,
) -> Result<Comparison<'a>> {
    let trees = [Some(Tree::open(program(), before)?), Some(Tree::open(program(), after)?)];
    Ok(Comparison { trees, root: "/".into(), index, written })
}

fn changes(
    disks: [&dyn Disk; 2],
    index: Option<&Index>,
    at: Vec<Range<u64>>,
) -> Result<Vec<Change>> {
    comparison(disks, index, at)?.changes(&["/".into()])
}

fn everywhere() -> Vec<Range<u64>> {
    std::iter::once(0..u64::MAX).collect()
}

fn lines(changes: &[Change]) -> Vec<String> {
    let line = |change: &Change| match (&change.before, &change.after) {
        (None, _) => format!("+{}", change.path.display()),
        (_, None) => format!("-{}", change.path.display()),
        _ => format!("{} {:?}", change.path.display(), change.differs),
    };
    changes.iter().map(line).collect()
}

/// The changes from `before` to the rig's disk, which must be the same with and without an index.
#[track_caller]
fn diff(rig: &Rig) -> Vec<String> {
    let disks: [&dyn Disk; 2] = [&before(rig), &rig.disk()];
    let quick = changes(disks, Some(&index_of(disks[0])), written(disks)).unwrap();
    assert_eq!(quick, changes(disks, None, everywhere()).unwrap());
    lines(&quick)
}

fn overwrite(rig: &Rig, path: &str, block: u32) {
    let at = rig.debugfs(&format!("bmap {path} {block}"));
    rig.sh(&format!("printf X | dd of=disk bs=4096 seek={} conv=notrunc", at.trim()));
}

#[test]
fn a_write_that_leaves_the_inode_alone_shows_under_each_of_its_names() {
    let rig = rig_of(TREE);
    overwrite(&rig, "work/deep/test", 7);
    overwrite(&rig, "work/link", 0);
    rig.debugfs("sif work/same mtime @5\nsif work/same ctime @5");
    assert_eq!(
        diff(&rig),
        ["/other/twin [Content]", "/work/deep/test [Content]", "/work/link [Target]"]
    );
}

#[test]
fn a_change_that_is_only_in_the_journal_shows() {
    let rig = rig_of(TREE);
    let block = rig.debugfs("bmap work 0");
    let block = block.trim();
    rig.debugfs("ln work/same work/moved\nunlink work/same");
    rig.sh(&format!("dd if=disk of=block bs=4096 skip={block} count=1; cp before disk"));
    rig.debugfs(&format!("journal_open\njournal_write -b {block} block\njournal_close"));
    assert_eq!(diff(&rig), ["+/work/moved", "-/work/same"]);
    // Now it is the indexed disk that has the journal, and the other one has dropped it.
    rig.sh("mv disk swap; mv before disk; mv swap before");
    assert_eq!(diff(&rig), ["-/work/moved", "+/work/same"]);
}

#[test]
fn a_change_in_a_moved_table_of_inodes_shows() {
    let rig = rig_of(TREE);
    let table =
        rig.sh("dumpe2fs disk | sed -n 's/.*Inode table at \\([0-9]*\\)-.*/\\1/p' | head -1");
    let copy = format!("skip={} seek=20000 count=2", table.trim());
    rig.sh(&format!("dd if=before of=disk bs=4096 {copy} conv=notrunc"));
    rig.debugfs("set_bg 0 inode_table 20000");
    rig.debugfs("sif work/same uid 7");
    assert_eq!(diff(&rig), ["/work/same [Owner]"]);
}

#[test]
fn attributes_show_even_if_their_names_are_not_text() {
    let rig = rig_of(TREE);
    rig.debugfs("ea_set work/same user.colour blue\nea_set other user.zzzzzz 1\nmknod null c 1 3");
    rig.sh("LC_ALL=C sed -i 's/zzzzzz/zzzzz\\xff/' disk");
    assert_eq!(diff(&rig), ["+/null", "/other [Xattrs]", "/work/same [Xattrs]"]);
}

#[test]
fn disks_with_nothing_in_common_are_compared_by_their_files() {
    let old = Rig::new(&format!("{TREE}; truncate -s 1M holes; echo a >kind"));
    let new =
        Rig::new(&format!("mkdir a kind; {TREE}; head -c 1M /dev/zero >holes; chmod 700 work"));
    let found = changes([&old.disk(), &new.disk()], None, everywhere()).unwrap();
    assert_eq!(lines(&found), ["+/a", "/kind [Type]", "/work [Mode]"]);
}

/// Counts the bytes that are read.
struct Counted(ImageFile, Cell<usize>);

impl Disk for Counted {
    fn size(&self) -> u64 {
        self.0.size()
    }

    fn read(&self, offset: u64, buffer: &mut [u8]) -> io::Result<()> {
        self.1.set(self.1.get() + buffer.len());
        self.0.read(offset, buffer)
    }
}

#[test]
fn what_is_read_does_not_grow_with_the_tree_or_with_the_file() {
    let bytes_read = |files: u32| {
        let rig = rig_of(&format!("seq {files} | xargs touch; seq {files}000 >changed"));
        overwrite(&rig, "changed", 1);
        let (old, new) = (before(&rig), Counted(rig.disk(), Cell::new(0)));
        let found = changes([&old, &new], Some(&index_of(&old)), written([&old, &new.0]));
        assert_eq!(lines(&found.unwrap()), ["/changed [Content]"]);
        new.1.get()
    };
    let (few, many) = (bytes_read(20), bytes_read(1500));
    assert!(many <= few + 4 * 4096, "{few} bytes for few files, and {many} for many");
}

#[test]
fn loops_and_giants_are_the_disks_fault() {
    let rig = rig_of(TREE);
    rig.debugfs("sif work/same size 0x10000000000");
    assert_eq!(diff(&rig), ["/work/same [Content]"]);
    let (old, new) = (before(&rig), rig.disk());
    let mut both = comparison([&old, &new], None, everywhere()).unwrap();
    let found = both.changes(&["/".into()]).unwrap();
    let patch = Patch::new(&mut io::sink(), "/".into(), true).add(&mut both, &found);
    assert!(matches!(&patch, Err(Error::Disk(why)) if why.contains("for a patch")), "{patch:?}");

    rig.debugfs("ln work work/deep/loop");
    let looped = changes([&old, &new], Some(&index_of(&old)), written([&old, &new]));
    assert!(
        matches!(&looped, Err(Error::Disk(why)) if why.contains("inside itself")),
        "{looped:?}"
    );
}

/// A disk with one byte replaced.
struct Damaged<'a>(&'a ImageFile, u64, u8);

impl Disk for Damaged<'_> {
    fn size(&self) -> u64 {
        self.0.size()
    }

    fn read(&self, offset: u64, buffer: &mut [u8]) -> io::Result<()> {
        self.0.read(offset, buffer)?;
        let index = self.1.checked_sub(offset).and_then(|it| usize::try_from(it).ok());
        index.and_then(|it| buffer.get_mut(it)).into_iter().for_each(|byte| *byte = self.2);
        Ok(())
    }
}

/// Notes where the bytes are that are read and are not zero, and few of a file's.
struct Watched<'a>(&'a ImageFile, Cell<Vec<u64>>);

impl Disk for Watched<'_> {
    fn size(&self) -> u64 {
        self.0.size()
    }

    fn read(&self, offset: u64, buffer: &mut [u8]) -> io::Result<()> {
        self.0.read(offset, buffer)?;
        let stored = (offset..).zip(&*buffer).filter(|(_, byte)| **byte != 0).map(|(at, _)| at);
        let mut seen = self.1.take();
        seen.extend(stored.take(if buffer.len() > 4096 { 50 } else { 400 }));
        self.1.set(seen);
        Ok(())
    }
}

#[test]
fn an_index_hides_no_random_write() {
    let rig = rig_of(TREE);
    let disk = rig.disk();
    let (index, watched) = (index_of(&disk), Watched(&disk, Cell::default()));
    changes([&disk, &watched], None, everywhere()).unwrap();
    let (seen, mut shown) = (watched.1.take(), 0);
    for seed in 0..80 {
        let mut random = fastrand::Rng::with_seed(seed);
        let at = seen[random.usize(..seen.len())];
        let damaged = Damaged(&disk, at, random.u8(..));
        let quick = changes([&disk, &damaged], Some(&index), std::iter::once(at..at + 1).collect());
        match (quick, changes([&disk, &damaged], None, everywhere())) {
            (Ok(quick), Ok(whole)) => {
                assert_eq!(quick, whole, "seed {seed}");
                shown += usize::from(!quick.is_empty());
            }
            (Ok(_) | Err(Error::Disk(_)), Err(Error::Disk(_))) => {}
            other => panic!("seed {seed}: {other:?}"),
        }
    }
    assert!(shown >= 5, "only {shown} writes changed a file");
}
