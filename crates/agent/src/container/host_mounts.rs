//! Makes the mounts that a container gets from the host. This runs as the host's root.
//!
//! Each has the same flags on every host, since CRIU cannot change them when it restores.

use std::os::fd::{AsRawFd, BorrowedFd, OwnedFd};

use ortet_agent_proto::container::{Kind, Mount};
use rustix::mount::{
    FsMountFlags, FsOpenFlags, MountAttrFlags, fsconfig_create, fsconfig_set_flag,
    fsconfig_set_string, fsmount, fsopen,
};

use crate::error::{Context, Result, check, on_file};
use crate::system::mounts::copy_of;

const UNCHANGING: u64 = libc::MOUNT_ATTR_NODEV | libc::MOUNT_ATTR_RDONLY;
const NO_PROGRAMS: u64 = libc::MOUNT_ATTR_NOSUID | libc::MOUNT_ATTR_NOEXEC;

/// Gives a mount that must be [set up](set_up) before it is attached.
pub fn open(mount: &Mount) -> Result<OwnedFd> {
    match mount.kind {
        Kind::Disk { read_only } => {
            open_disk(mount, read_only).doing(on_file("mount", &mount.source))
        }
        _ => copy_of(&mount.source),
    }
}

/// `users` is a user namespace with the container's ids.
pub fn set_up(mount: &Mount, tree: &OwnedFd, users: BorrowedFd<'_>) -> Result<()> {
    let flags = match mount.kind {
        // An image can hold a node for any device of the host's.
        Kind::Disk { read_only: false } => libc::MOUNT_ATTR_IDMAP | libc::MOUNT_ATTR_NODEV,
        Kind::Disk { read_only: true } => libc::MOUNT_ATTR_IDMAP | UNCHANGING,
        Kind::Agent => libc::MOUNT_ATTR_NOSUID | UNCHANGING,
        Kind::Device => NO_PROGRAMS,
        Kind::Cgroup => NO_PROGRAMS | UNCHANGING,
        // Other sandboxes put files there.
        Kind::Volume => libc::MOUNT_ATTR_IDMAP | libc::MOUNT_ATTR_NODEV | libc::MOUNT_ATTR_NOSUID,
    };
    let attributes = libc::mount_attr {
        attr_set: flags | libc::MOUNT_ATTR_NOATIME,
        attr_clr: libc::MOUNT_ATTR__ATIME | libc::MOUNT_ATTR_NODIRATIME | libc::MOUNT_ATTR_NOEXEC,
        propagation: libc::MS_PRIVATE,
        userns_fd: users.as_raw_fd().unsigned_abs().into(),
    };
    let outcome = set_attributes(tree, &attributes);
    match mount.kind {
        Kind::Volume => outcome.doing("make an id-mapped mount, which the filesystem must support"),
        _ => outcome.doing(on_file("set up the mount of", &mount.source)),
    }
}

/// Makes a mount that is not attached yet read-only.
pub fn read_only(tree: OwnedFd) -> Result<OwnedFd> {
    let attr_set = libc::MOUNT_ATTR_RDONLY;
    let attributes = libc::mount_attr { attr_set, attr_clr: 0, propagation: 0, userns_fd: 0 };
    set_attributes(&tree, &attributes).doing("make a mount read-only").map(|()| tree)
}

fn set_attributes(tree: &OwnedFd, attributes: &libc::mount_attr) -> std::io::Result<()> {
    let (tree, size) = (tree.as_raw_fd(), size_of_val(attributes));
    // SAFETY: the kernel reads an empty C string, and `size` bytes of `attributes`.
    check(unsafe {
        libc::syscall(
            libc::SYS_mount_setattr,
            tree,
            c"".as_ptr(),
            libc::AT_EMPTY_PATH,
            attributes,
            size,
        )
    })
}

/// The server has mounted the disk already, so this gets the same filesystem, with its options.
fn open_disk(mount: &Mount, read_only: bool) -> rustix::io::Result<OwnedFd> {
    let context = fsopen("ext4", FsOpenFlags::FSOPEN_CLOEXEC)?;
    fsconfig_set_string(&context, "source", &mount.source)?;
    if read_only {
        fsconfig_set_flag(&context, "ro")?;
    }
    fsconfig_create(&context)?;
    fsmount(&context, FsMountFlags::FSMOUNT_CLOEXEC, MountAttrFlags::empty())
}
