//! A container's ext4 disks, as the server holds them.
//!
//! The server has a mount of its own of each, attached nowhere. Through it the disk is flushed
//! whatever the container does, and even after the container has ended.

use std::fs::File;
use std::io::{self, Seek, SeekFrom};
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::process::{Command, Stdio};

use rustix::fs::{Mode, OFlags};
use rustix::mount::{
    FsMountFlags, FsOpenFlags, MountAttrFlags, fsconfig_create, fsconfig_set_flag,
    fsconfig_set_string, fsmount, fsopen,
};

use crate::loop_device::{self, LoopDevice};

const FIFREEZE: libc::Ioctl = 0xC004_5877;
const FITHAW: libc::Ioctl = 0xC004_5878;
const EXT4_IOC_SHUTDOWN: libc::Ioctl = 0x8004_587D;
const EXT4_IOC_CHECKPOINT: libc::Ioctl = 0x4004_662B;
const WITHOUT_FLUSHING: u32 = 2;

const EXT4_MAGIC: u32 = 0xEF53;
const NEEDS_RECOVERY: u32 = 4;

/// ext4 leaves a last block group unused if it would hold little but its own metadata.
const LEAST_GROWTH_BYTES: u64 = 4 << 20;

pub(crate) struct Mounted {
    // Declared first, so that the mount goes before its device.
    root: OwnedFd,
    device: LoopDevice,
    read_only: bool,
}

impl Mounted {
    pub(crate) fn new(file: &Path, read_only: bool, preferred: Option<u32>) -> io::Result<Self> {
        Self::on(LoopDevice::attach(file, read_only, preferred)?, read_only)
    }

    /// The disk that a running container has on the loop device `number`.
    pub(crate) fn adopt(number: u32, read_only: bool) -> io::Result<Self> {
        Self::on(LoopDevice::adopt(number)?, read_only)
    }

    fn on(device: LoopDevice, read_only: bool) -> io::Result<Self> {
        let context = fsopen("ext4", FsOpenFlags::FSOPEN_CLOEXEC)?;
        fsconfig_set_string(&context, "source", loop_device::path(device.number()))?;
        // Whatever the superblock asks for, no error may panic the host.
        fsconfig_set_string(&context, "errors", "remount-ro")?;
        // Each container has its own cache of what it reads, and the default of 32 blocks would be
        // a tenth of an idle container's memory.
        fsconfig_set_string(&context, "inode_readahead_blks", "4")?;
        // Each clone would do this background work again, and would store the result.
        let idle = ["noinit_itable", "no_prefetch_block_bitmaps"];
        let mut flags = idle.into_iter().chain(read_only.then_some("ro"));
        flags.try_for_each(|flag| fsconfig_set_flag(&context, flag))?;
        fsconfig_create(&context)?;
        let inert = MountAttrFlags::MOUNT_ATTR_NODEV | MountAttrFlags::MOUNT_ATTR_NOEXEC;
        let mount = fsmount(&context, FsMountFlags::FSMOUNT_CLOEXEC, inert)?;
        let root = rustix::fs::openat(mount, ".", OFlags::RDONLY | OFlags::CLOEXEC, Mode::empty())?;
        Ok(Self { root, device, read_only })
    }

    pub(crate) fn number(&self) -> u32 {
        self.device.number()
    }

    /// Writes out all that is cached, leaves the filesystem clean, and has writers wait.
    pub(crate) fn hold(&self) -> io::Result<()> {
        self.control(FIFREEZE, 0, libc::EBUSY)?;
        // A freeze does not tell of file data that could not be written.
        Ok(rustix::fs::syncfs(&self.root)?)
    }

    /// A faster form of [`Self::hold`], for when all writers are frozen. It takes a tenth of the
    /// time, and leaves the filesystem marked as in use, with an empty journal.
    pub(crate) fn flush(&self) -> io::Result<()> {
        rustix::fs::syncfs(&self.root)?;
        self.control(EXT4_IOC_CHECKPOINT, 0, libc::ENODEV)
    }

    pub(crate) fn release(&self) -> io::Result<()> {
        self.control(FITHAW, 0, libc::EINVAL)
    }

    /// Makes all further I/O fail at once, so that nothing is written for a disk that nobody wants.
    pub(crate) fn abandon(&self) {
        let _ = self.release();
        let _ = self.control(EXT4_IOC_SHUTDOWN, WITHOUT_FLUSHING, 0);
    }

    /// The error `done` means that there was nothing to do.
    fn control(&self, request: libc::Ioctl, argument: u32, done: i32) -> io::Result<()> {
        // SAFETY: these requests read one u32 at most.
        if self.read_only || unsafe { libc::ioctl(self.root.as_raw_fd(), request, &argument) } == 0
        {
            return Ok(());
        }
        let error = io::Error::last_os_error();
        if error.raw_os_error() == Some(done) { Ok(()) } else { Err(error) }
    }
}

/// Grows the filesystem in `file` to fill it, and gives its size. Growing one that is mounted
/// takes `CAP_SYS_RESOURCE`, which root lacks on many hosts.
pub(crate) fn fill(file: &Path) -> io::Result<u64> {
    let found = Superblock::read(file)?;
    if found.file_bytes < found.bytes + LEAST_GROWTH_BYTES {
        return Ok(found.bytes);
    }
    if found.needs_recovery {
        // Mounting replays the journal, which would otherwise undo part of the growth.
        Mounted::new(file, false, None)?;
    }
    let mut resize = Command::new("resize2fs");
    resize.env("PATH", "/usr/local/sbin:/usr/sbin:/sbin:/usr/bin:/bin").stdin(Stdio::null());
    // With a size that is given, it takes the file as it is.
    let ran = resize.arg("-f").arg(file).arg((found.file_bytes / 4096).to_string()).output()?;
    if !ran.status.success() {
        return Err(io::Error::other(String::from_utf8_lossy(&ran.stderr).trim().to_owned()));
    }
    Ok(Superblock::read(file)?.bytes)
}

struct Superblock {
    bytes: u64,
    file_bytes: u64,
    needs_recovery: bool,
}

impl Superblock {
    fn read(file: &Path) -> io::Result<Self> {
        let (mut file, mut block) = (File::open(file)?, [0; 4096]);
        file.read_exact_at(&mut block, 0)?;
        let (words, _) = block[1024..].as_chunks();
        let field = |offset: usize| u32::from_le_bytes(words[offset / 4]);
        if field(0x38) & 0xffff != EXT4_MAGIC || field(0x18) != 2 {
            return Err(io::Error::other("it holds no ext4 with blocks of 4 KiB"));
        }
        Ok(Self {
            bytes: (u64::from(field(0x150)) << 32 | u64::from(field(0x4))).saturating_mul(4096),
            file_bytes: file.seek(SeekFrom::End(0))?,
            needs_recovery: field(0x60) & NEEDS_RECOVERY != 0,
        })
    }
}
