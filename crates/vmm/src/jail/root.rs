//! Builds a jail's filesystem from detached mounts.

use std::ffi::CString;
use std::fs::{self, File};
use std::io::{self, Write};
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::os::unix::net::UnixListener;
use std::path::Path;

use rustix::fs::{AtFlags, CWD, FileType, Mode, OFlags, chmodat, mkdirat, mknodat, openat};
use rustix::mount::{self, FsMountFlags, FsOpenFlags, MountAttrFlags, OpenTreeFlags};

use crate::error::Context;
use crate::{Disk, Result};

/// A tmpfs that is mounted nowhere yet, and the mounts to attach inside it.
///
/// Root owns all of it, so the VMM can change nothing but `/run` and its disks. Modes are open to
/// everyone, because only one uid ever sees the tree.
pub(crate) struct Root {
    pub(super) tmpfs: OwnedFd,
    pub(super) binds: Vec<(CString, OwnedFd)>,
}

impl Root {
    pub(super) fn new(size_bytes: u64) -> io::Result<Self> {
        let context = mount::fsopen("tmpfs", FsOpenFlags::FSOPEN_CLOEXEC)?;
        mount::fsconfig_set_string(&context, "size", size_bytes.to_string())?;
        mount::fsconfig_set_string(&context, "nr_inodes", "128")?;
        mount::fsconfig_set_string(&context, "mode", "755")?;
        // A huge page would turn the holes of a sparse capture into data. Only a kernel without
        // huge pages refuses the option.
        let _ = mount::fsconfig_set_string(&context, "huge", "never");
        // Pages are only reserved for a capture where this holds, which is from Linux 6.4 on.
        let _ = mount::fsconfig_set_flag(&context, "noswap");
        mount::fsconfig_create(&context)?;
        let attributes = MountAttrFlags::MOUNT_ATTR_NOSUID | MountAttrFlags::MOUNT_ATTR_NOEXEC;
        let tmpfs = mount::fsmount(&context, FsMountFlags::FSMOUNT_CLOEXEC, attributes)?;
        let root = Self { tmpfs, binds: Vec::new() };
        root.folder(Path::new("run"), 0o777)?;
        Ok(root)
    }

    pub(super) fn with_devices(self, kvm: bool) -> Result<Self> {
        self.folder(Path::new("dev/net"), 0o755).doing("make the jail's /dev")?;
        for name in
            ["dev/null", "dev/urandom", "dev/net/tun"].iter().chain(kvm.then_some(&"dev/kvm"))
        {
            fs::metadata(Path::new("/").join(name))
                .and_then(|host| self.node(name, FileType::CharacterDevice, host.rdev(), 0o666))
                .doing(format_args!("give the jail /{name}"))?;
        }
        Ok(self)
    }

    pub(super) fn add_disk(&mut self, name: &str, disk: &Disk) -> Result<()> {
        let action = format_args!("give the jail {}", disk.path.display());
        let host = fs::metadata(&disk.path).doing(action)?;
        if !host.file_type().is_block_device() {
            return self.bind(name, &disk.path, disk.read_only);
        }
        let mode = if disk.read_only { 0o444 } else { 0o666 };
        self.node(name, FileType::BlockDevice, host.rdev(), mode).doing(action)
    }

    /// Adds `/name` as a sparse file, which the VMM can open for writing.
    pub(crate) fn add_blank_disk(&self, name: &str, bytes: u64) -> Result<()> {
        let add = || {
            let flags = OFlags::CREATE | OFlags::WRONLY | OFlags::CLOEXEC;
            File::from(openat(&self.tmpfs, name, flags, Mode::empty())?).set_len(bytes)?;
            self.set_mode(Path::new(name), 0o666)
        };
        add().doing(format_args!("make /{name} in the jail"))
    }

    /// Shows a file of the host, or a folder of programs, as `/name`.
    pub(crate) fn bind(&mut self, name: &str, source: &Path, read_only: bool) -> Result<()> {
        self.try_bind(name, source, read_only)
            .doing(format_args!("give the jail {}", source.display()))
    }

    fn try_bind(&mut self, name: &str, source: &Path, read_only: bool) -> io::Result<()> {
        let flags = OpenTreeFlags::OPEN_TREE_CLONE | OpenTreeFlags::OPEN_TREE_CLOEXEC;
        let tree = File::from(mount::open_tree(CWD, source, flags)?);
        let mut attributes = libc::mount_attr {
            attr_set: libc::MOUNT_ATTR_NOSUID | libc::MOUNT_ATTR_NODEV,
            attr_clr: 0,
            propagation: libc::MS_PRIVATE,
            userns_fd: 0,
        };
        if read_only {
            attributes.attr_set |= libc::MOUNT_ATTR_RDONLY;
        }
        if tree.metadata()?.is_dir() {
            attributes.attr_clr |= libc::MOUNT_ATTR_NOEXEC;
            self.folder(Path::new(name), 0o755)?;
        } else {
            attributes.attr_set |= libc::MOUNT_ATTR_NOEXEC;
            mknodat(&self.tmpfs, name, FileType::RegularFile, Mode::empty(), 0)?;
        }
        let (fd, path, size) = (tree.as_raw_fd(), c"".as_ptr(), size_of_val(&attributes));
        // SAFETY: the path is a C string, and `attributes` is a `mount_attr` of the size given.
        let status = unsafe {
            libc::syscall(libc::SYS_mount_setattr, fd, path, libc::AT_EMPTY_PATH, &attributes, size)
        };
        if status != 0 {
            return Err(io::Error::last_os_error());
        }
        self.binds.push((CString::new(name)?, tree.into()));
        Ok(())
    }

    /// Adds `/name`, which the VMM can only read, and returns it open for reading.
    pub(crate) fn write(&self, name: &str, content: &[u8]) -> Result<OwnedFd> {
        let write = || {
            let flags = OFlags::CREATE | OFlags::WRONLY | OFlags::CLOEXEC;
            File::from(openat(&self.tmpfs, name, flags, Mode::empty())?).write_all(content)?;
            self.set_mode(Path::new(name), 0o444)?;
            io::Result::Ok(openat(&self.tmpfs, name, OFlags::CLOEXEC, Mode::empty())?)
        };
        write().doing(format_args!("write /{name} in the jail"))
    }

    /// Listens at `/name`, so that the server can connect before the VMM has started.
    pub(crate) fn listen(&self, name: &str) -> Result<OwnedFd> {
        let path = format!("/proc/self/fd/{}/{name}", self.tmpfs.as_raw_fd());
        Ok(UnixListener::bind(path).doing("make the control socket")?.into())
    }

    /// Makes the absolute path `at` a link to `target`.
    pub(super) fn link(&self, at: &Path, target: &str) -> io::Result<()> {
        let at = at.strip_prefix("/").map_err(io::Error::other)?;
        self.folder(at.parent().unwrap_or(Path::new("")), 0o755)?;
        Ok(rustix::fs::symlinkat(target, &self.tmpfs, at)?)
    }

    /// Makes a folder and its parents, none of which may exist.
    fn folder(&self, path: &Path, mode: u32) -> io::Result<()> {
        let Some(parent) = path.parent() else { return Ok(()) };
        self.folder(parent, mode)?;
        mkdirat(&self.tmpfs, path, Mode::empty())?;
        self.set_mode(path, mode)
    }

    fn node(&self, name: &str, kind: FileType, device: u64, mode: u32) -> io::Result<()> {
        mknodat(&self.tmpfs, name, kind, Mode::empty(), device)?;
        self.set_mode(Path::new(name), mode)
    }

    /// A mode given at creation would be cut by the server's umask.
    fn set_mode(&self, path: &Path, mode: u32) -> io::Result<()> {
        Ok(chmodat(&self.tmpfs, path, Mode::from_raw_mode(mode), AtFlags::empty())?)
    }
}
