//! What a hold needs from the kernel's scheduler.

use std::fs::{self, File};
use std::io::{self, Write};
use std::os::unix::fs::FileExt;

use rustix::fs::{Mode, OFlags};
use rustix::process::Pid;

use crate::error::{Context, Result, check, on_file};
use crate::system::{self, mounts};

const HIGHEST_PRIORITY: u32 = 99;

#[derive(Clone, Copy)]
pub enum Policy {
    Normal,
    /// It runs until it sleeps, or a thread of a higher priority wakes.
    RealTime(u32),
    /// Above every real-time thread.
    Deadline,
}

/// Lifts the kernel's limit on real-time threads, and gives the priority at which spinners run.
pub fn prepare() -> Result<u32> {
    // From Linux 6.12 on, normal threads still get their share beside real-time ones, from the
    // fair server.
    system::set("kernel/sched_rt_runtime_us", "-1")?;
    if kernel_version() >= (6, 5) {
        return Ok(HIGHEST_PRIORITY);
    }
    // Older kernels process all packets on the ksoftirqd threads once those are awake, so those
    // threads must be able to run during a hold.
    let handles_packets = |pid: &Pid| {
        let name = fs::read_to_string(format!("/proc/{}/comm", pid.as_raw_pid()));
        name.is_ok_and(|name| name.starts_with("ksoftirqd/"))
    };
    let mut threads =
        ids_in("/proc").doing(on_file("list", "/proc"))?.into_iter().filter(handles_packets);
    threads
        .try_for_each(|thread| set_policy(thread, Policy::RealTime(HIGHEST_PRIORITY)))
        .doing("raise the priority of ksoftirqd")?;
    Ok(HIGHEST_PRIORITY - 1)
}

fn kernel_version() -> (u32, u32) {
    let names = rustix::system::uname();
    let release = names.release().to_string_lossy();
    let mut numbers = release.split(|c: char| !c.is_ascii_digit()).map(str::parse);
    let mut next = || numbers.next().and_then(Result::ok).unwrap_or(0);
    (next(), next())
}

/// The processes or threads that a folder of `/proc` lists.
pub fn ids_in(folder: &str) -> io::Result<Vec<Pid>> {
    let id = |entry: fs::DirEntry| Pid::from_raw(entry.file_name().to_str()?.parse().ok()?);
    Ok(fs::read_dir(folder)?.flatten().filter_map(id).collect())
}

pub fn set_policy(thread: Pid, policy: Policy) -> io::Result<()> {
    const PERIOD_NS: u64 = 100_000_000;
    let (id, mut attributes) = (thread.as_raw_pid(), no_attributes());
    match policy {
        Policy::Normal => {
            let none = libc::sched_param { sched_priority: 0 };
            // SAFETY: the kernel only reads `none`. Unlike the call below, this keeps the nice value.
            return check(unsafe { libc::sched_setscheduler(id, libc::SCHED_OTHER, &none) });
        }
        Policy::RealTime(priority) => {
            attributes.sched_policy = libc::SCHED_FIFO.unsigned_abs();
            attributes.sched_priority = priority;
        }
        Policy::Deadline => {
            attributes.sched_policy = libc::SCHED_DEADLINE.unsigned_abs();
            (attributes.sched_runtime, attributes.sched_deadline) = (PERIOD_NS, PERIOD_NS);
        }
    }
    // SAFETY: the kernel reads one sched_attr, and takes a size of zero for that of this layout.
    check(unsafe { libc::syscall(libc::SYS_sched_setattr, id, &attributes, 0) })
}

/// Whether `thread` would run before a real-time thread of `priority`, or might get in line first.
pub fn can_pass(thread: Pid, priority: u32) -> bool {
    let mut attributes = no_attributes();
    let (id, size) = (thread.as_raw_pid(), size_of_val(&attributes));
    // SAFETY: the kernel writes at most `size` bytes. For a thread that is gone it writes none.
    unsafe { libc::syscall(libc::SYS_sched_getattr, id, &mut attributes, size, 0) };
    attributes.sched_policy == libc::SCHED_DEADLINE.unsigned_abs()
        || attributes.sched_priority >= priority
}

fn no_attributes() -> libc::sched_attr {
    // SAFETY: sched_attr is plain integers, for which zero is valid.
    unsafe { std::mem::zeroed() }
}

/// The kernel's fair server, which reserves 5% of a CPU for normal threads even while real-time
/// threads are busy. It would let user processes run during a hold.
pub enum FairServer {
    /// The kernel is older than the fair server.
    Absent,
    Runtime(File),
    /// The kernel has a fair server, but no way to turn it off.
    Hidden,
}

/// A fair server's time in each period, as the kernel prints it.
#[derive(Default)]
pub struct Runtime([u8; 24], usize);

impl FairServer {
    pub fn of(cpu: usize) -> Self {
        let path = format!("sched/fair_server/cpu{cpu}/runtime");
        let runtime = mounts::detached("debugfs").and_then(|debugfs| {
            rustix::fs::openat(debugfs, path, OFlags::RDWR | OFlags::CLOEXEC, Mode::empty())
        });
        match runtime {
            Ok(runtime) => Self::Runtime(runtime.into()),
            Err(_) if kernel_version() < (6, 12) => Self::Absent,
            Err(_) => Self::Hidden,
        }
    }

    /// Gives what [`Self::start`] needs.
    pub fn stop(&self) -> io::Result<Runtime> {
        let mut had = Runtime::default();
        match self {
            Self::Absent => {}
            Self::Runtime(file) => {
                had.1 = file.read_at(&mut had.0, 0)?;
                (&*file).write_all(b"0")?;
            }
            Self::Hidden => return Err(io::ErrorKind::Unsupported.into()),
        }
        Ok(had)
    }

    pub fn start(&self, Runtime(text, length): &Runtime) -> io::Result<()> {
        match self {
            Self::Runtime(file) => (&*file).write_all(&text[..*length]),
            Self::Absent | Self::Hidden => Ok(()),
        }
    }
}
