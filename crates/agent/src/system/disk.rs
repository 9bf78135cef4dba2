//! Grows the root filesystem while it is mounted.

use std::fs::File;
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::fs::FileExt;
use std::sync::OnceLock;

use ortet_agent_proto::control::Grow;
use rustix::fs::StatVfs;
use rustix::mount::{
    FsPickFlags, fsconfig_reconfigure, fsconfig_set_flag, fsconfig_set_string, fspick,
};

use crate::error::{Code, Context, Result, check, on_file};

const EXT4_IOC_RESIZE_FS: libc::Ioctl = 0x4008_6610;

/// ext4 grows by block groups, which are this large with 4 KiB blocks.
const GROUP_BYTES: u64 = 128 << 20;

/// What an unpacking leaves free, for folders, extent trees and the steps between archives.
const SPARE_BYTES: u64 = 64 << 20;
const SPARE_INODES: u64 = 4096;

/// A VM's is not open until the host has given it an identity.
#[derive(Default)]
pub struct Disk(OnceLock<Opened>);

struct Opened {
    root: File,
    /// A container has none, and its filesystem has the size of the device from the start.
    device: Option<File>,
    device_bytes: u64,
}

impl Disk {
    /// Call this once the filesystem is the root.
    pub fn open(&self, device: Option<File>, device_bytes: u64) -> Result<()> {
        let root = File::open("/").doing(on_file("open", "/"))?;
        self.0.get_or_init(|| Opened { root, device, device_bytes });
        Ok(())
    }

    pub fn is_open(&self) -> bool {
        self.0.get().is_some()
    }

    fn opened(&self) -> Result<&Opened> {
        self.0.get().ok_or_else(|| Code::FailedPrecondition.error("the root disk is not mounted"))
    }

    /// The root filesystem of a container, which cannot grow while it is mounted.
    pub fn fixed(device_bytes: u64) -> Result<Self> {
        let disk = Self::default();
        disk.open(None, device_bytes).map(|()| disk)
    }

    pub fn usage(&self) -> Result<StatVfs> {
        rustix::fs::fstatvfs(&self.opened()?.root).doing("measure the root filesystem")
    }

    /// The filesystem's size, from its superblock: statfs leaves out the space that metadata takes.
    fn size(&self) -> Result<u64> {
        let Opened { device, device_bytes, .. } = self.opened()?;
        let Some(device) = device else { return Ok(*device_bytes) };
        let field = |offset: u64| {
            let mut bytes = [0; 4];
            device.read_exact_at(&mut bytes, 1024 + offset).doing("read the superblock")?;
            Result::Ok(u64::from(u32::from_le_bytes(bytes)))
        };
        Ok((field(0x150)? << 32 | field(0x4)?) * self.usage()?.f_bsize)
    }

    /// Grows the filesystem and gives its size.
    pub fn grow(&self, grow: Grow) -> Result<u64> {
        loop {
            let (size, usage) = (self.size()?, self.usage()?);
            let wanted = match grow {
                Grow::To(bytes) => bytes,
                Grow::Free(bytes) => match bytes.saturating_sub(usage.f_bavail * usage.f_bsize) {
                    0 => size,
                    short => size
                        .saturating_add(short)
                        .checked_next_multiple_of(GROUP_BYTES)
                        .unwrap_or(u64::MAX),
                },
            };
            let most = self.opened()?.device_bytes;
            if wanted > most {
                return Err(Code::DiskFull.error(format!(
                    "the disk cannot grow to {wanted} bytes: the limit is {most}"
                )));
            }
            if wanted > size {
                self.resize(wanted / usage.f_bsize)?;
            }
            // New groups spend some space on metadata, so free space may take another round.
            if self.size()? == size {
                return Ok(size);
            }
        }
    }

    fn resize(&self, blocks: u64) -> Result<()> {
        // Under `noinit_itable` a resize zeroes the new inode tables at once. Under `init_itable` it
        // leaves them to a background thread, which this factor keeps from getting anywhere.
        self.reconfigure(|context| fsconfig_set_string(context, "init_itable", "1000000"))?;
        let root = self.opened()?.root.as_raw_fd();
        // SAFETY: the request reads one u64 through the pointer.
        let resized = check(unsafe { libc::ioctl(root, EXT4_IOC_RESIZE_FS, &blocks) });
        self.reconfigure(|context| fsconfig_set_flag(context, "noinit_itable"))?;
        resized.doing("grow the root filesystem")
    }

    fn reconfigure(&self, change: impl FnOnce(&OwnedFd) -> rustix::io::Result<()>) -> Result<()> {
        fspick(
            &self.opened()?.root,
            "",
            FsPickFlags::FSPICK_EMPTY_PATH | FsPickFlags::FSPICK_CLOEXEC,
        )
        .and_then(|context| change(&context).and_then(|()| fsconfig_reconfigure(&context)))
        .doing("remount the root filesystem")
    }
}

/// Grows the filesystem as an archive is unpacked, without checking the free space for every entry.
pub struct SpaceReserver<'a> {
    disk: &'a Disk,
    bytes: u64,
    inodes: u64,
}

impl<'a> SpaceReserver<'a> {
    pub fn new(disk: &'a Disk) -> Self {
        Self { disk, bytes: 0, inodes: 0 }
    }

    /// Makes room for `bytes` and one inode. If the device has none left, the write will say so.
    pub fn reserve(&mut self, bytes: u64) -> Result<()> {
        if self.bytes < bytes || self.inodes == 0 {
            let mut usage = self.disk.usage()?;
            if usage.f_bavail * usage.f_bsize < 2 * SPARE_BYTES + bytes
                || usage.f_favail < 2 * SPARE_INODES
            {
                let size = self.disk.size()?;
                let wanted = (size + (size / 4).max(4 * GROUP_BYTES)).next_multiple_of(GROUP_BYTES);
                self.disk.grow(Grow::To(wanted.min(self.disk.opened()?.device_bytes)))?;
                usage = self.disk.usage()?;
            }
            self.bytes = (usage.f_bavail * usage.f_bsize).saturating_sub(SPARE_BYTES);
            self.inodes = usage.f_favail.saturating_sub(SPARE_INODES);
        }
        self.bytes = self.bytes.saturating_sub(bytes);
        self.inodes = self.inodes.saturating_sub(1);
        Ok(())
    }
}
