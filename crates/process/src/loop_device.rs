//! Loop devices, which turn the storage daemon's files into disks that the kernel can mount.
//!
//! A container's ids follow from the number of its root disk's device. No two containers on a host
//! have the same, so nodes need no agreement about them.

use std::collections::BTreeSet;
use std::fs::File;
use std::io::{self, ErrorKind};
use std::os::fd::AsRawFd;
use std::path::{Path, PathBuf};

use ortet_agent_proto::container::IDS;
use parking_lot::Mutex;

pub(crate) const CONTROL: &str = "/dev/loop-control";

const LOOP_CONFIGURE: libc::Ioctl = 0x4C0A;
const LOOP_CTL_ADD: libc::Ioctl = 0x4C80;
const BLKRASET: libc::Ioctl = 0x1262;
const READ_ONLY: u32 = 1;
const AUTOCLEAR: u32 = 4;
/// Without it, the host would cache each block a second time.
const DIRECT_IO: u32 = 16;

/// 512 KiB. Each page fault in a program reads this much around it, into a cache that no other
/// container shares. Newer kernels would give a loop device five times as much.
const READ_AHEAD_SECTORS: libc::c_ulong = 1024;

/// Above the ids that people, `/etc/subuid`, systemd's containers and VMMs get.
const FIRST_ID: u32 = 1 << 31;

/// As many as there are ids for. The last id of all means "none".
const NUMBERS: u32 = (u32::MAX - FIRST_ID) / IDS;

/// The numbers that this process holds, so that it need not try each.
static HELD: Mutex<BTreeSet<u32>> = Mutex::new(BTreeSet::new());

/// The numbers that a [`Reservation`] has.
static RESERVED: Mutex<BTreeSet<u32>> = Mutex::new(BTreeSet::new());

/// Keeps the device numbers of a container's disks for its restore, since programs see them. Until
/// it is dropped, this process gives them to another container only if that had them too, or if no
/// others are left.
pub struct Reservation(Vec<u32>);

impl Reservation {
    pub(crate) fn of(numbers: impl Iterator<Item = u32>) -> Self {
        let mut reserved = RESERVED.lock();
        Self(numbers.filter(|number| reserved.insert(*number)).collect())
    }
}

impl Drop for Reservation {
    fn drop(&mut self) {
        RESERVED.lock().retain(|number| !self.0.contains(number));
    }
}

/// `struct loop_config`.
#[repr(C)]
struct Config {
    fd: u32,
    block_size: u32,
    before_flags: [u32; 13],
    flags: u32,
    after_flags: [u64; 30],
}

/// The kernel frees the device once this is dropped and its last mount has gone.
pub(crate) struct LoopDevice {
    number: Number,
    _open: File,
}

struct Number(u32);

impl Drop for Number {
    fn drop(&mut self) {
        HELD.lock().remove(&self.0);
    }
}

pub(crate) fn path(number: u32) -> PathBuf {
    format!("/dev/loop{number}").into()
}

/// The host's id for the root of the container whose root disk has this number.
pub(crate) fn first_id(number: u32) -> u32 {
    FIRST_ID + number * IDS
}

impl LoopDevice {
    /// Takes the number `preferred` if it is free.
    pub(crate) fn attach(file: &Path, read_only: bool, preferred: Option<u32>) -> io::Result<Self> {
        let file = File::options().read(true).write(!read_only).open(file)?;
        let config = Config {
            fd: file.as_raw_fd().unsigned_abs(),
            block_size: 4096,
            before_flags: [0; 13],
            flags: AUTOCLEAR | DIRECT_IO | if read_only { READ_ONLY } else { 0 },
            after_flags: [0; 30],
        };
        let unreserved = (0..NUMBERS).filter(|number| !RESERVED.lock().contains(number));
        let others = unreserved.chain(0..NUMBERS);
        for number in preferred.filter(|number| *number < NUMBERS).into_iter().chain(others) {
            if !HELD.lock().insert(number) {
                continue;
            }
            let number = Number(number);
            let device = match open_or_add(number.0) {
                // The kernel is still freeing this device.
                Err(error) if error.raw_os_error() == Some(libc::ENXIO) => continue,
                other => other?,
            };
            // SAFETY: `config` has the layout of the struct that this request reads.
            if unsafe { libc::ioctl(device.as_raw_fd(), LOOP_CONFIGURE, &config) } == 0 {
                // SAFETY: this request takes a number. If it fails, reads are only larger.
                unsafe { libc::ioctl(device.as_raw_fd(), BLKRASET, READ_AHEAD_SECTORS) };
                return Ok(Self { number, _open: device });
            }
            let error = io::Error::last_os_error();
            if error.kind() != ErrorKind::ResourceBusy {
                return Err(error);
            }
        }
        Err(io::Error::other(format!("all {NUMBERS} loop devices are in use")))
    }

    /// Joins the users of a device that a running container has mounted.
    pub(crate) fn adopt(number: u32) -> io::Result<Self> {
        let device = File::open(path(number))?;
        HELD.lock().insert(number);
        Ok(Self { number: Number(number), _open: device })
    }

    pub(crate) fn number(&self) -> u32 {
        self.number.0
    }
}

fn open_or_add(number: u32) -> io::Result<File> {
    let open = || File::options().read(true).write(true).open(path(number));
    open().or_else(|error| {
        if error.kind() != ErrorKind::NotFound {
            return Err(error);
        }
        let control = File::open(CONTROL)?;
        // SAFETY: this request takes a number. If it fails, so does the opening.
        unsafe { libc::ioctl(control.as_raw_fd(), LOOP_CTL_ADD, libc::c_ulong::from(number)) };
        open()
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_config_is_as_large_as_the_kernels() {
        assert_eq!(size_of::<Config>(), 304);
    }

    #[test]
    fn the_last_container_has_all_its_ids() {
        assert!(first_id(NUMBERS - 1).checked_add(IDS).is_some());
    }
}
