//! What is mounted where.
//!
//! The root is the image itself, as plain ext4. The agent's own files live in memory under [`AGENT_DIR`].
//! Three of them are bound over their namesakes in `/etc`, as Docker does it, so the image's
//! versions stay as they are. All that a build's agent adds to the disk is missing mount points and
//! a missing `/tmp`. For a sandbox's, see [`super::plain_machine`].

use std::ffi::CStr;
use std::fs::{self, File, Permissions};
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::Path;

use ortet_agent_proto::control::Mount;
use ortet_agent_proto::link;
use rustix::fs::{AtFlags, CWD, FileType, Mode, StatxAttributes, StatxFlags};
use rustix::mount::{
    FsMountFlags, FsOpenFlags, MountAttrFlags, MountFlags, MountPropagationFlags, MoveMountFlags,
    OpenTreeFlags, UnmountFlags, fsconfig_create, fsmount, fsopen, mount, mount_bind_recursive,
    mount_change, mount_move, move_mount, open_tree, unmount,
};
use rustix::thread::UnshareFlags;

use super::{container, modules, times_of};
use crate::error::{Context, Result, check, invalid, on_file};
use crate::login;

pub const AGENT_DIR: &str = "/dev/.ortet";

pub(super) const ROOT_DEVICE: &str = "/dev/vda";

pub(super) const ETC_FILES: [&str; 3] = ["hosts", "hostname", "resolv.conf"];

/// The kernel must not zero inode tables or read bitmaps in the background: each clone would do it
/// again, and would store the result.
const EXT4_OPTIONS: &CStr = c"noinit_itable,no_prefetch_block_bitmaps";

pub const NO_SUID_DEV_EXEC: MountFlags =
    MountFlags::NOSUID.union(MountFlags::NODEV).union(MountFlags::NOEXEC);

/// The kernel's filesystems: where, which, and how.
const SPECIAL: &[(&str, &str, MountFlags, &CStr)] = &[
    ("/proc", "proc", NO_SUID_DEV_EXEC, c""),
    ("/sys", "sysfs", NO_SUID_DEV_EXEC, c""),
    ("/sys/fs/cgroup", "cgroup2", NO_SUID_DEV_EXEC, c""),
    ("/dev", "devtmpfs", MountFlags::NOSUID, c""),
    (
        "/dev/pts",
        "devpts",
        MountFlags::NOSUID.union(MountFlags::NOEXEC),
        c"gid=5,mode=620,ptmxmode=666",
    ),
    ("/dev/shm", "tmpfs", MountFlags::NOSUID.union(MountFlags::NODEV), c"mode=1777"),
    ("/dev/mqueue", "mqueue", NO_SUID_DEV_EXEC, c""),
];

/// Devices whose drivers load when they are first opened, so their device files must exist
/// beforehand. Each has a path, a minor number (the major is 10) and a mode.
const NODES: &[(&str, u32, u32)] =
    &[("/dev/net/tun", 200, 0o666), ("/dev/fuse", 229, 0o666), ("/dev/loop-control", 237, 0o660)];

/// Leaves the initramfs for the root disk, and takes the kernel's filesystems along.
pub fn switch_root() -> Result<()> {
    make_mount_point("/root")?;
    mount(ROOT_DEVICE, "/root", "ext4", MountFlags::NOATIME, EXT4_OPTIONS)
        .doing("mount the root disk")?;
    // Mounts are listed by age, and programs expect the root first. So these are copied, not moved.
    for folder in ["/proc", "/sys", "/dev"] {
        let target = format!("/root{folder}");
        make_mount_point(&target)?;
        mount_bind_recursive(folder, &target)
            .and_then(|()| unmount(folder, UnmountFlags::DETACH))
            .doing(on_file("mount", folder))?;
    }
    rustix::process::chdir("/root")
        .and_then(|()| mount_move(".", "/"))
        .and_then(|()| rustix::process::chroot("."))
        .doing("switch to the root disk")
}

/// Mounts `/dev` in the initramfs, and fills it.
pub fn make_dev() -> Result<()> {
    mount("devtmpfs", "/dev", "devtmpfs", MountFlags::NOSUID, None)
        .doing(on_file("mount", "/dev"))?;
    for folder in ["/dev/net", modules::TREE] {
        fs::create_dir_all(folder).doing(on_file("create", folder))?;
    }
    for &(path, minor, mode) in NODES {
        // It exists already if the driver is built in; any other failure shows in the next line.
        let _ = rustix::fs::mknodat(
            CWD,
            path,
            FileType::CharacterDevice,
            Mode::empty(),
            rustix::fs::makedev(10, minor),
        );
        fs::set_permissions(path, Permissions::from_mode(mode)).doing(on_file("create", path))?;
    }
    write_common_files()
}

/// Writes what every guest has in `/dev`.
pub fn write_common_files() -> Result<()> {
    fs::create_dir_all(AGENT_DIR).doing(on_file("create", AGENT_DIR))?;
    for (name, target) in [("fd", ""), ("stdin", "/0"), ("stdout", "/1"), ("stderr", "/2")] {
        symlink(format!("/proc/self/fd{target}"), format!("/dev/{name}"))
            .doing(on_file("link", name))?;
    }
    write_agent_file("hosts", "127.0.0.1\tlocalhost\n::1\tlocalhost ip6-localhost ip6-loopback\n")?;
    write_agent_file("hostname", "")?;
    write_agent_file("resolv.conf", &format!("nameserver {}\n", link::USER.host_ip))?;
    login::SCRIPTS.into_iter().try_for_each(|(name, text)| write_agent_file(name, text))
}

pub fn write_agent_file(name: &str, text: &str) -> Result<()> {
    fs::write(Path::new(AGENT_DIR).join(name), text).doing(on_file("write", name))
}

/// Puts the host name in `/etc/hostname` and `/etc/hosts`, keeping the lines that users have added.
pub fn write_names(old: &str, new: &str) -> Result<()> {
    let line = |name| format!("{}\t{name}\n", link::USER.guest_ip);
    let hosts = fs::read(Path::new(AGENT_DIR).join("hosts")).unwrap_or_default();
    write_agent_file(
        "hosts",
        &(String::from_utf8_lossy(&hosts).replace(&line(old), "") + &line(new)),
    )?;
    write_agent_file("hostname", &format!("{new}\n"))
}

/// Mounts whatever a VM should have mounted and has not.
pub fn ensure() -> Result<()> {
    ensure_kernels().inspect(|()| ensure_etc())
}

/// The same for the kernel's filesystems and its modules alone.
pub fn ensure_kernels() -> Result<()> {
    for &(path, kind, flags, options) in SPECIAL {
        if !is_mounted(path) {
            make_mount_point(path)?;
            mount(kind, path, kind, flags, options).doing(on_file("mount", path))?;
        }
    }
    if !is_mounted(modules::TREE) {
        mount(
            "/dev/vdb",
            modules::TREE,
            "ext4",
            NO_SUID_DEV_EXEC | MountFlags::RDONLY,
            EXT4_OPTIONS,
        )
        .doing("mount the kernel's modules")?;
    }
    Ok(())
}

/// Makes `path` a folder, whatever the image has there.
pub fn make_mount_point(path: &str) -> Result<()> {
    if fs::symlink_metadata(path).is_ok_and(|found| found.is_dir()) {
        return Ok(());
    }
    create_keeping_folder_times(path, || {
        fs::remove_file(path).or(Ok(())).and_then(|()| fs::create_dir(path))
    })
}

const MAX_LINKS_FOLLOWED: usize = 40;

/// Makes `/tmp`, and binds `hosts`, `hostname` and `resolv.conf` into `/etc`. A failure, as with an
/// unusual image or a full disk, is only reported.
pub fn ensure_etc() {
    let results = [ensure_folder("/tmp", 0o1777), ensure_folder("/etc", 0o755)].into_iter().chain(
        ETC_FILES.into_iter().filter(|_| !super::plain_machine::is_prepared()).map(bind_into_etc),
    );
    results.filter_map(Result::err).for_each(|error| error.report());
}

/// The root of one of the kernel's filesystems, mounted where no user sees it.
pub fn detached(kind: &str) -> rustix::io::Result<OwnedFd> {
    let context = fsopen(kind, FsOpenFlags::FSOPEN_CLOEXEC)?;
    fsconfig_create(&context)?;
    fsmount(&context, FsMountFlags::FSMOUNT_CLOEXEC, MountAttrFlags::empty())
}

fn is_mounted(path: &str) -> bool {
    rustix::fs::statx(CWD, path, AtFlags::SYMLINK_NOFOLLOW, StatxFlags::empty())
        .is_ok_and(|found| found.stx_attributes.contains(StatxAttributes::MOUNT_ROOT))
}

/// Creates `path` without changing the times of its folder.
fn create_keeping_folder_times(
    path: &str,
    create: impl FnOnce() -> std::io::Result<()>,
) -> Result<()> {
    let folder = Path::new(path).parent().unwrap_or(Path::new("/"));
    let times = times_of(&fs::metadata(folder).doing(on_file("read", folder))?);
    create().doing(on_file("create", path))?;
    rustix::fs::utimensat(CWD, folder, &times, AtFlags::empty())
        .doing(on_file("restore the times of", folder))
}

fn ensure_folder(path: &str, mode: u32) -> Result<()> {
    if fs::symlink_metadata(path).is_ok() {
        return Ok(());
    }
    create_keeping_folder_times(path, || {
        fs::create_dir(path).and_then(|()| fs::set_permissions(path, Permissions::from_mode(mode)))
    })
}

pub(super) fn bind_into_etc(name: &str) -> Result<()> {
    let mut target = format!("/etc/{name}");
    // CRIU cannot restore a mount on a link. So a container follows the link, as Docker does.
    for _ in 0..if container::size().is_some() { MAX_LINKS_FOLLOWED } else { 0 } {
        let Ok(next) = fs::read_link(&target) else { break };
        let next = Path::new(&target).with_file_name(next);
        next.parent()
            .map_or(Ok(()), fs::create_dir_all)
            .doing(on_file("create the folder of", &next))?;
        target = next.to_string_lossy().into_owned();
    }
    if is_mounted(&target) {
        return Ok(());
    }
    if fs::symlink_metadata(&target).is_err() {
        create_keeping_folder_times(&target, || File::create(&target).map(drop))?;
    }
    attach(&copy_of(Path::new(AGENT_DIR).join(name))?, &target)
}

/// A new mount of `path`, which is not attached anywhere yet.
pub fn copy_of(path: impl AsRef<Path>) -> Result<OwnedFd> {
    let flags = OpenTreeFlags::OPEN_TREE_CLONE | OpenTreeFlags::OPEN_TREE_CLOEXEC;
    open_tree(CWD, path.as_ref(), flags).doing(on_file("open", path))
}

/// Unlike mount(2), this covers a link instead of following it, and resolv.conf often dangles.
pub fn attach(mount: &OwnedFd, path: &str) -> Result<()> {
    move_mount(mount, "", CWD, path, MoveMountFlags::MOVE_MOUNT_F_EMPTY_PATH)
        .doing(on_file("mount", path))
}

pub fn mount_drive(drive: &Mount) -> Result<()> {
    let letter = ('a'..='z').nth(drive.slot as usize).filter(|letter| *letter > 'b');
    let letter = letter
        .ok_or_else(|| invalid(format!("drive slot {} is not between 2 and 25", drive.slot)))?;
    let flags = if drive.read_only { MountFlags::RDONLY } else { MountFlags::NOATIME };
    fs::create_dir_all(&drive.path).doing(on_file("create", &drive.path))?;
    let device = format!("/dev/vd{letter}");
    if drive.read_only {
        forbid_writes(&device).doing(on_file("protect", &device))?;
    }
    mount(device, &drive.path, "ext4", flags, EXT4_OPTIONS)
        .doing(on_file("mount a drive at", &drive.path))
}

/// The VMM takes writes to a drive that was a spare one, so `mount -o remount,rw` would succeed.
fn forbid_writes(device: &str) -> std::io::Result<()> {
    const BLKROSET: libc::Ioctl = 0x125d;
    let (device, on): (_, libc::c_int) = (File::open(device)?, 1);
    // SAFETY: the request reads one int through the pointer.
    check(unsafe { libc::ioctl(device.as_raw_fd(), BLKROSET, &on) })
}

/// Makes `tree` the root of the caller's mount namespace, and detaches all that was there.
pub fn replace_root(tree: &OwnedFd) -> rustix::io::Result<()> {
    move_mount(tree, "", CWD, "/", MoveMountFlags::MOVE_MOUNT_F_EMPTY_PATH)?;
    rustix::process::fchdir(tree)?;
    // This stacks the old root on the new one, from where it is detached.
    rustix::process::pivot_root(".", ".")?;
    unmount(".", UnmountFlags::DETACH)?;
    rustix::process::chdir("/")
}

/// Runs `work` on a thread that sees the root filesystem with nothing mounted on it.
pub fn on_bare_root<T: Send>(work: impl FnOnce() -> Result<T> + Send) -> Result<T> {
    on_bare_folder("/", work)
}

/// The same, with `folder` as the thread's root.
pub fn on_bare_folder<T: Send>(folder: &str, work: impl FnOnce() -> Result<T> + Send) -> Result<T> {
    let enter = || {
        // SAFETY: the descriptor table stays shared, which is all that other threads rely on.
        unsafe { rustix::thread::unshare_unsafe(UnshareFlags::NEWNS) }?;
        mount_change("/", MountPropagationFlags::PRIVATE | MountPropagationFlags::REC)?;
        // Only a mount point in another namespace can be removed or replaced.
        let flags = OpenTreeFlags::OPEN_TREE_CLONE | OpenTreeFlags::OPEN_TREE_CLOEXEC;
        replace_root(&open_tree(CWD, folder, flags)?)
    };
    std::thread::scope(|scope| {
        let thread =
            std::thread::Builder::new().stack_size(super::STACK_BYTES).spawn_scoped(scope, || {
                enter().doing("look beneath the mounts")?;
                work()
            });
        thread
            .doing("start a thread")?
            .join()
            .unwrap_or_else(|panic| std::panic::resume_unwind(panic))
    })
}
