//! Disks that are damaged or built to do harm, and whose fault each failure is.

use std::cell::RefCell;
use std::collections::HashSet;
use std::io;
use std::path::{Component, Path};

use ortet_diskreader::{Disk, Error, Kind, Limits, Query, Reader};
use rustix::process::{Pid, Signal, kill_process};

use crate::rig::{self, ImageFile, Rig, program, query, read};

const TREE: &str =
    "mkdir -p top/a/b; seq 9000 >top/a/file; ln top/a/file top/twin; ln -s a top/link
    for i in 0 2 4 6 8 10; do echo $i | dd of=top/holes bs=8192 seek=$i status=none; done";

#[track_caller]
fn assert_disks_fault<T: std::fmt::Debug>(outcome: Result<T, Error>, words: &str) {
    assert!(matches!(&outcome, Err(Error::Disk(why)) if why.contains(words)), "{outcome:?}");
}

#[test]
fn loops_giants_and_damage_are_the_disks_fault() {
    let deep = format!("cd top\n{}", format!("mkdir {0}\ncd {0}\n", "d".repeat(200)).repeat(21));
    let rig = Rig::new(TREE);
    rig.sh("cp disk whole");
    for (commands, words) in [
        ("ln top top/a/b/loop", "inside itself"),
        ("sif top/a/file size 0x10000000000", "more than its whole disk"),
        ("sif top/a/file block[5] 0x7fffffff", "beyond the end"),
        ("sif top/link size 0", "no valid target"),
        ("clri top/a/file", "damaged"),
        ("zap_block 0", "damaged"),
        (&deep, "longer than 4095 bytes"),
    ] {
        rig.sh("cp whole disk");
        rig.debugfs(commands);
        assert_disks_fault(rig.read(&["/top"]), words);
    }
}

#[test]
fn a_name_that_is_both_a_link_and_a_folder_or_that_climbs_is_refused() {
    for forged in ["folder", "../../"] {
        let rig = Rig::without_checksums("mkdir -p top/folder/inner; ln -s /etc top/zzzzzz");
        rig.sh(&format!("LC_ALL=C sed -i s,zzzzzz,{forged}, disk"));
        assert_disks_fault(rig.read(&["/top"]), "bad or repeated name");
    }
}

#[test]
fn more_than_the_limits_is_refused() {
    let disk = Rig::new(TREE).disk();
    let within = |entries, bytes| {
        read(&disk, &Query { limits: Limits { entries, bytes }, ..query(&["/top/a"]) })
    };
    let length = within(3, u64::MAX).unwrap()[2].1.len() as u64;
    assert_eq!(within(3, length).unwrap().len(), 3);
    assert_disks_fault(within(2, length), "limit of 2 files");
    assert_disks_fault(within(3, length - 1), "limit of");
}

/// A disk whose reads pass through a function.
struct Altered<F>(ImageFile, F);

impl<F: Fn(u64, &mut [u8]) -> io::Result<()>> Disk for Altered<F> {
    fn size(&self) -> u64 {
        self.0.size()
    }

    fn read(&self, offset: u64, buffer: &mut [u8]) -> io::Result<()> {
        self.0.read(offset, buffer).and_then(|()| self.1(offset, buffer))
    }
}

#[test]
fn unreadable_layers_and_a_killed_process_are_not_the_disks_fault() {
    let (rig, query) = (Rig::new(TREE), query(&["/top"]));
    let failing = Altered(rig.disk(), |offset, _: &mut [u8]| match offset {
        ..8192 => Ok(()),
        _ => Err(io::Error::other("away")),
    });
    assert!(matches!(read(&failing, &query), Err(Error::Layers(_))));

    let disk = rig.disk();
    let mut reader = Reader::start(program(), &disk, &query).unwrap();
    kill_process(Pid::from_raw(rig::own_child()).unwrap(), Signal::KILL).unwrap();
    assert!(matches!(reader.next_entry(), Err(Error::Process(_))));
    let silent = Reader::start(std::process::Command::new("/bin/true"), &disk, &query);
    assert!(matches!(silent, Err(Error::Process(_))));
}

#[test]
fn random_damage_gives_a_sound_tree_or_is_the_disks_fault() {
    let (rig, query) = (Rig::without_checksums(TREE), query(&["/top"]));
    // Damage goes where the reader looks and something is stored, or most would change nothing.
    let seen = RefCell::new(Vec::new());
    let watching = Altered(rig.disk(), |offset, bytes: &mut [u8]| {
        let stored = (offset..).zip(&*bytes).filter(|(_, byte)| **byte != 0 && bytes.len() <= 4096);
        seen.borrow_mut().extend(stored.map(|(at, _)| at));
        Ok(())
    });
    read(&watching, &query).unwrap();
    let (seen, mut refused) = (seen.take(), 0);
    for seed in 0..300 {
        let mut random = fastrand::Rng::with_seed(seed);
        let mut hit = |_| (seen[random.usize(..seen.len())] + random.u64(..3), random.u8(..));
        let damage: Vec<_> = (0..6).map(&mut hit).collect();
        let damaged = Altered(rig.disk(), |offset, bytes: &mut [u8]| {
            for (at, value) in &damage {
                let index = at.checked_sub(offset).and_then(|it| usize::try_from(it).ok());
                index.and_then(|it| bytes.get_mut(it)).into_iter().for_each(|byte| *byte = *value);
            }
            Ok(())
        });
        let entries = match read(&damaged, &query) {
            Ok(entries) => entries,
            Err(Error::Disk(_)) => {
                refused += 1;
                continue;
            }
            Err(error) => panic!("seed {seed}: {error}"),
        };
        let (mut folders, mut paths) = (HashSet::from([Path::new("/")]), HashSet::new());
        for (entry, _) in &entries {
            let climbs = entry.path.components().any(|part| part == Component::ParentDir);
            assert!(entry.path.starts_with("/top") && !climbs, "seed {seed}: {entry:?}");
            assert!(folders.contains(entry.path.parent().unwrap()), "seed {seed}: {entry:?}");
            assert!(paths.insert(&entry.path), "seed {seed}: {entry:?}");
            if entry.kind == Kind::Folder {
                folders.insert(&entry.path);
            }
        }
    }
    assert!((30..300).contains(&refused), "{refused} of 300 were refused");
}
