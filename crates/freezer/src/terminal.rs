//! Controlling terminals, which CRIU keeps only in part.
//!
//! It cannot dump `/dev/tty` while another process holds the terminal's master, as the agent and
//! tmux do. So each such descriptor is replaced with one for the same terminal by its own name.

use std::fs;
use std::io;
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::fs::MetadataExt;

use rustix::fs::{OFlags, fcntl_getfl, major, makedev, minor};

use crate::call::{Call, Registers};
use crate::descriptor::Descriptor;
use crate::memory::Memory;
use crate::procfs;
use crate::tracee::Tracee;

const TIOCGDEV: libc::Ioctl = 0x8004_5432;
const PTS_MAJOR: u32 = 136;

/// A descriptor for `/dev/tty`.
pub struct TtyDescriptor {
    number: i32,
    /// The terminal's number in `/dev/pts`.
    terminal: u32,
    flags: OFlags,
}

/// Those of a process that can be replaced without its noticing. CRIU refuses the others.
pub fn aliases(process: i32, thread: i32) -> Vec<TtyDescriptor> {
    if !procfs::has_terminal(thread) {
        return Vec::new();
    }
    let all = fs::read_dir(format!("/proc/{thread}/fd")).into_iter().flatten().flatten();
    let numbers = Vec::from_iter(all.filter_map(|it| it.file_name().to_str()?.parse::<i32>().ok()));
    let info = |number| procfs::read(thread, &format!("fdinfo/{number}")).unwrap_or_default();
    // An epoll watches the file itself, and not its number.
    let is_watched = |number: i32| {
        let watch = format!("tfd: {number:8} ");
        numbers.iter().any(|other| info(*other).contains(&watch))
    };
    let alias = |&number: &i32| {
        let path = format!("/proc/{thread}/fd/{number}");
        fs::read_link(&path).ok().filter(|name| name.ends_with("dev/tty"))?;
        fs::metadata(&path).ok().filter(|file| file.rdev() == makedev(5, 0))?;
        let copy = Descriptor { process, thread, number }.copy()?;
        let mut flags = fcntl_getfl(&copy).ok().filter(|it| !it.contains(OFlags::ASYNC))?;
        let closes = procfs::descriptor_flags(thread, number)? & libc::O_CLOEXEC != 0;
        flags.set(OFlags::CLOEXEC, closes);
        Some(TtyDescriptor { number, terminal: terminal_of(&copy)?, flags })
            .filter(|_| !is_watched(number))
    };
    numbers.iter().filter_map(alias).collect()
}

fn terminal_of(file: &OwnedFd) -> Option<u32> {
    let mut device = 0u32;
    // SAFETY: this request writes one `unsigned int`.
    let known = unsafe { libc::ioctl(file.as_raw_fd(), TIOCGDEV, &raw mut device) } == 0;
    (known && major(device.into()) == PTS_MAJOR).then(|| minor(device.into()))
}

impl TtyDescriptor {
    /// The thread must be coming out of a call, and its cgroup must be thawed.
    pub fn replace(&self, tracee: &mut Tracee, memory: &Memory) -> io::Result<()> {
        let Registers { rsp: place, .. } = tracee.registers()?;
        let path = format!("/dev/pts/{}\0", self.terminal);
        let mut call =
            |number, [a, b, c]: [u64; 3]| tracee.call(Call { number, args: [a, b, c, 0, 0, 0] });
        let open = || call(libc::SYS_open, [place, (self.flags | OFlags::NOCTTY).bits().into(), 0]);
        let opened = memory.with_patch(place, path.as_bytes(), open)?;
        let (opened, closes) = (opened?, (self.flags & OFlags::CLOEXEC).bits().into());
        let replaced = call(libc::SYS_dup3, [opened, self.number.unsigned_abs().into(), closes]);
        call(libc::SYS_close, [opened, 0, 0]).and(replaced).map(drop)
    }
}
