//! A live VMM's jail, as the host sees it. This module also runs in the nested host.

use std::collections::BTreeSet;
use std::fs::{self, File, Metadata};
use std::io::ErrorKind;
use std::os::fd::AsFd;
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::path::{Path, PathBuf};

use rustix::process::{Gid, Uid};
use rustix::thread::{self, LinkNameSpaceType, UnshareFlags};

use crate::harness::{Node, Process, needs_vm};

/// All that a jail may hold, besides the VMM's own files in `/vmm` and `/run`.
const ALLOWED: &[&str] = &[
    "dev/kvm",
    "dev/net/tun",
    "dev/null",
    "dev/urandom",
    "disk0",
    "disk1",
    "disk2",
    "disk3",
    "disk4",
    "disk5",
    "lib64/ld-linux-x86-64.so.2",
    "ram",
    "ram.01",
    "ram.02",
    "ram.map",
    "state",
];

#[tokio::test]
async fn a_vmm_has_no_privileges_and_reaches_only_its_own_images() {
    if needs_vm("it is about VMMs") {
        return;
    }
    let node = Node::start().await;
    let parent = node.sandbox().await;
    // The child runs on another RAM image than the parent.
    parent.fork(1).await;
    let [one, other] = &node.vmms()[..] else { panic!("not two VMMs") };

    assert_ne!(uid(one), uid(other));
    for (vmm, neighbour) in [(one, other), (other, one)] {
        assert_unprivileged(vmm);
        assert_in_own_namespaces(vmm, neighbour);
        assert_limited(vmm);
        assert_ram_is_read_only(vmm);
        assert_disk_is_of_the_kind_asked_for(vmm);
        assert_sees_only_its_own(vmm, neighbour, &node.data_dir());
    }
    let mounts = node.mounts();
    assert_eq!(mounts.len(), 1, "the host should have only the storage daemon's: {mounts:?}");
}

#[tokio::test]
async fn a_guest_is_offered_no_virtualization() {
    if needs_vm("it is about VMMs") {
        return;
    }
    let node = Node::start().await;
    let flags = node.sandbox().await.sh("grep ^flags /proc/cpuinfo").await;
    let has = |wanted| flags.split_whitespace().any(|flag| flag == wanted);
    assert!(has("sse2") && !has("vmx") && !has("svm"), "{flags}");
}

#[tokio::test]
async fn a_vmm_does_not_inherit_the_servers_limit_on_descriptors() {
    if needs_vm("it is about VMMs") {
        return;
    }
    let node = Node::start().await;
    node.sandbox().await;
    let vmm = &node.vmms()[0];
    let limits = fs::read_to_string(vmm.proc("limits")).unwrap();
    let line = limits.lines().find_map(|line| line.strip_prefix("Max open files")).unwrap();
    // The size of its table is what costs the kernel's memory.
    let table: u32 = vmm.status("FDSize").parse().unwrap();
    assert!(table <= 2048, "its table has room for {table} descriptors");
    assert_eq!(Vec::from_iter(line.split_whitespace()), ["2048", "2048", "files"]);
}

/// A node falls back to FUSE by itself, and a run that is meant to test ublk must notice that.
fn assert_disk_is_of_the_kind_asked_for(vmm: &Process) {
    let kind = fs::metadata(vmm.proc("root/disk0")).unwrap().file_type();
    match std::env::var("ORTET_TEST_FRONTEND").as_deref() {
        Ok("ublk") => assert!(std::os::unix::fs::FileTypeExt::is_block_device(&kind), "{kind:?}"),
        Ok("fuse") => assert!(kind.is_file(), "{kind:?}"),
        _ => {}
    }
}

fn uid(vmm: &Process) -> u32 {
    vmm.status("Uid").split('\t').next().unwrap().parse().unwrap()
}

fn assert_unprivileged(vmm: &Process) {
    let id = uid(vmm).to_string();
    assert_ne!(id, "0");
    assert!(!vmm.status("Groups").split(' ').any(|group| group == "0"));
    let (ids, none) = ([&*id; 4].join("\t"), "0".repeat(16));
    let mut expected = vec![("Uid", &*ids), ("Gid", &ids), ("NoNewPrivs", "1"), ("Seccomp", "2")];
    expected.extend(["CapInh", "CapPrm", "CapEff", "CapBnd", "CapAmb"].map(|set| (set, &*none)));
    for thread in fs::read_dir(vmm.proc("task")).unwrap() {
        // Idle I/O threads come and go.
        let Ok(status) = fs::read_to_string(thread.unwrap().path().join("status")) else {
            continue;
        };
        for (name, value) in &expected {
            assert!(status.contains(&format!("\n{name}:\t{value}\n")), "{name} in {status}");
        }
    }

    let filters = |process: &Process| process.status("Seccomp_filters").parse::<u32>().unwrap();
    let test = Process { pid: rustix::process::getpid(), program: String::new(), contained: false };
    let added = filters(vmm) - filters(&test);
    assert!(added >= 2, "{added} seccomp filter: the jail adds one, and a release build its own");
}

fn assert_in_own_namespaces(vmm: &Process, neighbour: &Process) {
    for kind in ["mnt", "pid", "net", "ipc", "uts"] {
        let name = format!("ns/{kind}");
        let links = [vmm.proc(&name), neighbour.proc(&name), format!("/proc/self/{name}")];
        let distinct = BTreeSet::from(links.map(|link| fs::read_link(link).unwrap()));
        assert_eq!(distinct.len(), 3, "{distinct:?}");
    }
}

fn assert_limited(vmm: &Process) {
    let membership = fs::read_to_string(vmm.proc("cgroup")).unwrap();
    let limit = |controller: &str, v1: &str, v2: &str| {
        let read = |line: &str| {
            let (names, path) = line.split_once(':')?.1.split_once(":/")?;
            let file = if names.is_empty() { v2 } else { v1 };
            let mine = names.is_empty() || names.split(',').any(|name| name == controller);
            let folder = Path::new("/sys/fs/cgroup").join(names).join(path);
            assert!(!mine || !folder.join(file).exists() || path.contains("ortet-"), "{line}");
            fs::read_to_string(folder.join(file)).ok().filter(|_| mine)
        };
        let text = membership.lines().find_map(read).unwrap_or_else(|| panic!("{membership}"));
        text.split_whitespace().next().unwrap().parse::<u64>().expect(controller)
    };
    assert!((256 << 20..2 << 30).contains(&limit("memory", "memory.limit_in_bytes", "memory.max")));
    assert_eq!(limit("cpu", "cpu.cfs_quota_us", "cpu.max"), 200_000);
    assert_eq!(limit("pids", "pids.max", "pids.max"), 256);
}

fn assert_ram_is_read_only(vmm: &Process) {
    let files = ["ram", "ram.01", "ram.02"].map(|name| vmm.proc(&format!("root/{name}")));
    for file in files.iter().filter(|file| Path::new(file).exists()) {
        let as_root = File::options().write(true).open(file);
        assert_eq!(as_root.unwrap_err().kind(), ErrorKind::ReadOnlyFilesystem);
    }

    let maps = fs::read_to_string(vmm.proc("maps")).unwrap();
    let mappings = Vec::from_iter(maps.lines().filter(|line| line.contains(" /ram")));
    assert!(!mappings.is_empty() && mappings.iter().all(|line| line.contains("-p ")), "{maps}");
    for descriptor in descriptors(vmm) {
        // A link's own mode tells how its file was opened.
        let writable = descriptor.symlink_metadata().is_ok_and(|link| link.mode() & 0o200 != 0);
        assert!(!writable || fs::read_link(&descriptor).unwrap_or_default() != Path::new("/ram"));
    }
}

fn assert_sees_only_its_own(vmm: &Process, neighbour: &Process, data_dir: &Path) {
    let root = PathBuf::from(vmm.proc("root"));
    let files = files_under(&root);
    for file in &files {
        let name = file.strip_prefix(&root).unwrap();
        let own = name.starts_with("vmm") || name.starts_with("run");
        assert!(own || ALLOWED.contains(&name.to_str().unwrap()), "the jail has {name:?}");
    }

    // Neither by any name in the jail, nor through a descriptor that the VMM was left with.
    // A child does see its parent's RAM image, since it has inherited that.
    let of_child = Path::new(&neighbour.proc("root/ram.02")).exists();
    let names =
        ["disk0", "run/control", "ram", "ram.02"].into_iter().take(if of_child { 4 } else { 2 });
    let theirs = names.map(|it| neighbour.proc(&format!("root/{it}")));
    let mut secrets = Vec::from_iter(theirs.map(PathBuf::from));
    secrets.push(data_dir.join("api-key"));
    let forbidden = Vec::from_iter(secrets.iter().map(|path| identity(&path.metadata().unwrap())));
    for path in files.iter().chain(&descriptors(vmm)) {
        let Ok(file) = path.metadata() else { continue };
        assert!(!forbidden.contains(&identity(&file)), "{path:?} is not the VMM's own");
        assert!(!file.is_dir(), "{path:?} may lead out of the jail");
    }

    as_the_vmm(vmm, || {
        let write = |path: &str| File::options().write(true).open(path).map(drop);
        write("/disk0").expect("its own disk is writable");
        for path in ["/ram", "/disk1"] {
            assert!(File::open(path).is_ok() && write(path).is_err(), "{path}");
        }
        for folder in ["/", "/dev", "/vmm"] {
            assert!(File::create(Path::new(folder).join("new")).is_err(), "{folder} is writable");
        }
        for path in secrets.iter().map(PathBuf::as_path).chain([data_dir]) {
            let above_the_root = Path::new("/../..").join(path.strip_prefix("/").unwrap());
            assert_eq!(above_the_root.metadata().unwrap_err().kind(), ErrorKind::NotFound);
        }
    });
}

/// Runs `probe` on a thread that has the VMM's filesystem and user.
fn as_the_vmm(vmm: &Process, probe: impl FnOnce() + Send) {
    let (namespace, id) = (File::open(vmm.proc("ns/mnt")).unwrap(), uid(vmm));
    std::thread::scope(|scope| {
        scope.spawn(|| {
            // SAFETY: this thread only stops sharing its root and working directory.
            unsafe { thread::unshare_unsafe(UnshareFlags::FS) }.unwrap();
            let kind = Some(LinkNameSpaceType::Mount);
            thread::move_into_link_name_space(namespace.as_fd(), kind).unwrap();
            thread::set_thread_groups(&[]).unwrap();
            thread::set_thread_gid(Gid::from_raw(id)).unwrap();
            thread::set_thread_uid(Uid::from_raw(id)).unwrap();
            probe();
        });
    });
}

/// What makes two names the same file, or the same disk.
fn identity(file: &Metadata) -> (u64, u64) {
    if file.file_type().is_block_device() { (0, file.rdev()) } else { (file.dev(), file.ino()) }
}

fn descriptors(vmm: &Process) -> Vec<PathBuf> {
    fs::read_dir(vmm.proc("fd")).unwrap().map(|entry| entry.unwrap().path()).collect()
}

fn files_under(folder: &Path) -> Vec<PathBuf> {
    let expand = |entry: fs::DirEntry| match entry.file_type().unwrap().is_dir() {
        true => files_under(&entry.path()),
        false => vec![entry.path()],
    };
    fs::read_dir(folder).unwrap().map(Result::unwrap).flat_map(expand).collect()
}
