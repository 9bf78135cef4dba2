//! Builds the tree of files that a container sees. This runs as its PID 1.
//!
//! CRIU stores each tmpfs with a run of `tar`, so there are only two: `/dev` and `/dev/shm`.

use std::ffi::CString;
use std::fs::{self, File};
use std::os::fd::OwnedFd;
use std::os::unix::fs::symlink;

use ortet_agent_proto::container::{Kind, Mount, Size};
use rustix::mount::{
    FsMountFlags, FsOpenFlags, MountAttrFlags, MountFlags, MountPropagationFlags, fsconfig_create,
    fsconfig_set_string, fsmount, fsopen, mount, mount_change,
};

use super::host_mounts::read_only;
use crate::error::{Context, Result, on_file};
use crate::system::mounts::{
    self, AGENT_DIR, NO_SUID_DEV_EXEC, attach, copy_of, make_mount_point, write_agent_file,
    write_common_files,
};

/// These folders would reveal the host's firmware and other sandboxes' disks.
const HIDDEN: [&str; 2] = ["/sys/firmware", "/sys/devices/virtual/block"];

/// `given` holds the plan's mounts, the root disk first.
pub fn enter(given: &[(&Mount, OwnedFd)], size: Size) -> Result<()> {
    mount_change("/", MountPropagationFlags::PRIVATE | MountPropagationFlags::REC)
        .doing("part from the host's mounts")?;
    // The kernel allows new mounts of proc and sysfs only while the host's own are still visible.
    let proc = open_special("proc", MountAttrFlags::empty()).doing(on_file("mount", "/proc"))?;
    let sys =
        open_special("sysfs", MountAttrFlags::MOUNT_ATTR_RDONLY).doing(on_file("mount", "/sys"))?;
    let [(_, root), rest @ ..] = given else { unreachable!("a plan has a root disk") };
    mounts::replace_root(root).doing("switch to the root disk")?;

    for (tree, path) in [(proc, "/proc"), (sys, "/sys")] {
        make_mount_point(path).and_then(|()| attach(&tree, path))?;
    }
    populate_dev(size)?;
    mask_host_info(rest, size)?;
    mounts::ensure_etc();
    for (mount, tree) in rest {
        match mount.kind {
            Kind::Agent | Kind::Device => File::create(&mount.path).map(drop),
            Kind::Disk { .. } | Kind::Cgroup | Kind::Volume => fs::create_dir_all(&mount.path),
        }
        .doing(on_file("create", &mount.path))?;
        let path = fs::canonicalize(&mount.path).doing(on_file("find", &mount.path))?;
        attach(tree, &path.to_string_lossy())?;
    }
    Ok(())
}

fn open_special(kind: &str, more: MountAttrFlags) -> rustix::io::Result<OwnedFd> {
    let context = fsopen(kind, FsOpenFlags::FSOPEN_CLOEXEC)?;
    fsconfig_set_string(&context, "source", kind)?;
    fsconfig_create(&context)?;
    let inert = MountAttrFlags::MOUNT_ATTR_NOSUID
        | MountAttrFlags::MOUNT_ATTR_NODEV
        | MountAttrFlags::MOUNT_ATTR_NOEXEC;
    fsmount(&context, FsMountFlags::FSMOUNT_CLOEXEC, inert | more)
}

/// Mounts `/dev`. The sizes of its two tmpfs add up to less than the container's memory. If files
/// could fill the memory, the kernel would have nothing to kill but the agent.
fn populate_dev(size: Size) -> Result<()> {
    let data = MountFlags::NOSUID | MountFlags::NODEV;
    let terminals = "newinstance,gid=5,mode=620,ptmxmode=666,max=256".to_owned();
    let special = [
        ("/dev", "tmpfs", data, format!("mode=755,size={}", size.memory_bytes / 8)),
        ("/dev/pts", "devpts", MountFlags::NOSUID | MountFlags::NOEXEC, terminals),
        ("/dev/shm", "tmpfs", data, format!("mode=1777,size={}", size.memory_bytes / 2)),
        ("/dev/mqueue", "mqueue", NO_SUID_DEV_EXEC, String::new()),
    ];
    for (path, kind, flags, options) in special {
        make_mount_point(path)?;
        let options = CString::new(options).unwrap_or_default();
        mount(kind, path, kind, flags, &*options).doing(on_file("mount", path))?;
    }
    symlink("pts/ptmx", "/dev/ptmx").doing(on_file("link", "/dev/ptmx"))?;
    write_common_files()
}

/// Mounts files with the container's own values over the files in /proc and /sys that describe the
/// host.
fn mask_host_info(given: &[(&Mount, OwnedFd)], size: Size) -> Result<()> {
    let own = |name: &str| format!("{AGENT_DIR}/{name}");
    let cgroups = given.iter().filter_map(|(mount, _)| mount.path.strip_prefix("/sys/fs/"));
    let hidden = HIDDEN.into_iter().filter(|path| fs::exists(path).unwrap_or(false));
    // CRIU could not restore two mounts of one folder that a user has removed.
    let hidden: Vec<_> =
        hidden.enumerate().map(|(at, path)| (format!("empty-{at}"), path)).collect();
    for folder in
        cgroups.map(|path| format!("fs/{path}")).chain(hidden.iter().map(|it| it.0.clone()))
    {
        fs::create_dir_all(own(&folder)).doing(on_file("create", folder))?;
    }
    let cpuinfo = fs::read_to_string("/proc/cpuinfo").doing(on_file("read", "/proc/cpuinfo"))?;
    let cpus: Vec<_> = cpuinfo.split_inclusive("\n\n").take(size.cpus as usize).collect();
    write_agent_file("cpuinfo", &cpus.concat())?;
    write_agent_file(
        "online",
        &if cpus.len() > 1 { format!("0-{}\n", cpus.len() - 1) } else { "0\n".into() },
    )?;
    write_agent_file("meminfo", "")?;
    let random = "/proc/sys/kernel/random/uuid";
    write_agent_file("boot_id", &fs::read_to_string(random).doing(on_file("read", random))?)?;

    let covers = [
        (own("meminfo"), "/proc/meminfo"),
        (own("cpuinfo"), "/proc/cpuinfo"),
        (own("boot_id"), "/proc/sys/kernel/random/boot_id"),
        (own("online"), "/sys/devices/system/cpu/online"),
        (own("fs"), "/sys/fs"),
    ];
    let mut covers = covers.into_iter().chain(hidden.iter().map(|(name, path)| (own(name), *path)));
    covers.try_for_each(|(source, path)| attach(&read_only(copy_of(source)?)?, path))
}
