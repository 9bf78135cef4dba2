//! Reads disks that `mke2fs` and `debugfs` made, and compares with `tar` on the files themselves.

mod diffs;
mod hostile;
mod rig;

use std::fs;
use std::os::unix::fs::MetadataExt;

use ortet_diskreader::{Kind, Reader};

use self::rig::{Rig, program, query};

/// Every kind of entry, with names, times and layouts that are legal but unusual.
const TREE: &str = r#"
mkdir -p top/empty top/many "top/$(printf 'long%.0s' $(seq 60))/inner" other; cd top
echo text >plain; : >nothing; head -c 3000001 /dev/urandom >large
echo odd >"$(printf 'line\nbreak \377=')"; echo not-a-whiteout >.wh.plain
ln plain second-name; ln -s plain near; ln -s "/$(printf 'far/%.0s' $(seq 70))/../." far
truncate -s 50M all-hole
for i in $(seq 0 2 40); do echo $i | dd of=holes bs=8192 seek=$i conv=notrunc status=none; done
truncate -s 9M holes
for i in $(seq 600); do echo $i >many/a-rather-long-name-$i; done
mkfifo pipe; chmod 4751 plain; chmod 1777 empty
find .. -depth -exec touch -h -d @1700000000 {} +
touch -d @-86400 nothing
"#;

const LIST: &str = "tar --numeric-owner --full-time --sort=name -cf - top | tar --full-time -tvf -";

#[test]
fn a_tree_comes_out_as_tar_on_the_host_gives_it() {
    let rig = Rig::new(TREE);
    // This indexes the large folder, as the guest's kernel would have.
    rig.sh("e2fsck -fyD disk >/dev/null || [ $? = 1 ]");
    let (disk, query) = (rig.disk(), query(&["/missing", "/top", "/top/near/x", "/top/plain/x"]));
    let tar = Reader::start(program(), &disk, &query).unwrap().into_tar(Vec::new()).unwrap();
    fs::write(rig.path("read.tar"), tar).unwrap();
    rig.sh("mkdir out; tar -C out -xpf read.tar; tar -C tree -df read.tar");
    assert_eq!(rig.sh(&format!("cd out; {LIST}")), rig.sh(&format!("cd tree; {LIST}")));
    assert_eq!(rig.sh("ls out"), "top\n");
    let stored = |name| fs::metadata(rig.path(name)).unwrap().blocks() * 512;
    assert!(stored("out/top/all-hole") + stored("out/top/holes") < 1 << 20);
}

#[test]
fn an_acl_comes_out_as_it_was_given() {
    // Version 2, and then the tag, permissions and id of each entry, as <linux/posix_acl_xattr.h> has them.
    let entries = [
        (1_u32, 6, u32::MAX),
        (2, 4, 1000),
        (4, 0, u32::MAX),
        (16, 4, u32::MAX),
        (32, 0, u32::MAX),
    ];
    let words =
        entries.into_iter().flat_map(|(tag, permissions, id)| [tag | permissions << 16, id]);
    let acl: Vec<_> = [2].into_iter().chain(words).flat_map(u32::to_le_bytes).collect();
    let rig = Rig::new("echo text >file");
    fs::write(rig.path("acl"), &acl).unwrap();
    rig.debugfs("ea_set -f acl file system.posix_acl_access");
    let xattrs = &rig.read(&["/file"]).unwrap()[0].0.attributes.xattrs;
    assert_eq!(*xattrs, [("system.posix_acl_access".into(), acl)]);
}

#[test]
fn owners_exact_times_attributes_and_devices_come_out() {
    let rig = Rig::new("echo text >file");
    rig.debugfs(
        "sif file uid 70000\nsif file gid 80000\nsif file mtime @-2\nsif file mtime_extra 1000000000\n\
         ea_set file user.colour blue\nmknod null c 1 3\nmknod wide b 259 300",
    );
    let (disk, query) = (rig.disk(), query(&["/file", "/null", "/wide"]));
    let tar = Reader::start(program(), &disk, &query).unwrap().into_tar(Vec::new()).unwrap();
    fs::write(rig.path("read.tar"), tar).unwrap();
    let list = rig.sh("TZ=UTC tar --full-time --xattrs --xattrs-include='*' -tvvf read.tar");
    for wanted in ["70000/80000", "x: 4 user.colour", " 1,3 ", " 259,300 "] {
        assert!(list.contains(wanted), "{wanted} in {list}");
    }
    assert_eq!(
        rig.sh("tar -xf read.tar --no-same-owner file; stat -c %.9Y file"),
        "-1.750000000\n"
    );
}

#[test]
fn space_that_was_allocated_and_never_written_holds_no_old_data() {
    let rig = Rig::new("yes secret | head -c 400000 >old; : >new");
    rig.debugfs("rm old\nfallocate new 0 99\nsif new size 409600");
    let found = rig.read(&["/new"]).unwrap();
    assert_eq!(found[0].0.kind, Kind::File { size: 409_600, data: Vec::new() });
}

#[test]
fn what_is_only_in_the_journal_is_read() {
    let rig = Rig::new("mkdir work; echo text >work/before-crash");
    let block = rig.debugfs("bmap work 0");
    let block = block.trim();
    rig.sh("cp disk old-disk");
    rig.debugfs("ln work/before-crash work/after-crash\nunlink work/before-crash");
    rig.sh(&format!("dd if=disk of=block bs=4096 skip={block} count=1; mv old-disk disk"));
    let names = || rig.read(&["/work"]).unwrap().pop().unwrap().0.path;
    assert_eq!(names().to_str(), Some("/work/before-crash"));
    rig.debugfs(&format!("journal_open -c\njournal_write -b {block} block\njournal_close"));
    assert_eq!(names().to_str(), Some("/work/after-crash"));
}

#[test]
fn the_process_has_no_privileges_no_files_and_a_filter() {
    let rig = Rig::new("echo text >file");
    let (disk, query) = (rig.disk(), query(&["/file"]));
    let _reader = Reader::start(program(), &disk, &query).unwrap();
    let folder = format!("/proc/{}", rig::own_child());
    let status = fs::read_to_string(format!("{folder}/status")).unwrap();
    for wanted in ["CapEff:\t0000000000000000", "NoNewPrivs:\t1", "Seccomp:\t2"] {
        assert!(status.contains(wanted), "{wanted} in {status}");
    }
    assert!(!status.contains("Uid:\t0"), "{status}");
    let limits = fs::read_to_string(format!("{folder}/limits")).unwrap();
    for limit in ["Max cpu time", "Max data size"] {
        let line = limits.lines().find(|line| line.starts_with(limit)).unwrap();
        assert!(!line.contains("unlimited"), "{line}");
    }
}
