//! What `/proc` tells about a thread. A thread can end at any moment, which gives `None`.

use std::fs::File;
use std::io::{self, Read};
use std::str::FromStr;
use std::time::Duration;

use crate::call::Call;
use crate::error::{Error, Result};

/// From `/proc/TID/status`.
pub struct Status {
    /// The letter that `ps` shows.
    pub state: char,
    /// The id of its process on the host.
    pub process: i32,
    /// The ids of its process and of itself in the sandbox's pid namespace.
    pub inner_process: i32,
    pub inner_thread: i32,
    pub traced: bool,
}

impl Status {
    /// Gives `None` for a zombie too.
    pub fn of(thread: i32) -> Result<Option<Self>> {
        match read(thread, "status") {
            Ok(text) => Ok(Self::parse(&text).filter(|status| !matches!(status.state, 'Z' | 'X'))),
            Err(error) if has_ended(&error) => Ok(None),
            Err(error) => Err(Error::io(format_args!("read the status of thread {thread}"))(error)),
        }
    }

    fn parse(text: &str) -> Option<Self> {
        // The first line holds the name, which the thread chooses.
        let mut lines = text.split('\n').skip(1);
        let mut next = |key| lines.find_map(|line| line.strip_prefix(key)).map(str::trim_start);
        let inner = |ids: &str| ids.split('\t').take(2).last()?.parse().ok();
        Some(Self {
            state: next("State:")?.chars().next()?,
            process: next("Tgid:")?.parse().ok()?,
            traced: next("TracerPid:")? != "0",
            inner_process: inner(next("NStgid:")?)?,
            inner_thread: inner(next("NSpid:")?)?,
        })
    }
}

/// From `/proc/TID/sched`. The times are on the scheduler's clock of the thread's last CPU.
pub struct Schedule {
    pub last_ran: Duration,
    /// When a CPU's queue last counted the thread.
    pub last_queued: Duration,
    pub migrations: u64,
    /// How often it has gone to sleep.
    pub sleeps: u64,
}

impl Schedule {
    pub fn of(thread: i32) -> Option<Self> {
        let text = read(thread, "sched").ok()?;
        // From the end, because the name at the start can hold line breaks.
        let field = |key| {
            let line = text.rsplit('\n').find_map(|line| line.strip_prefix(key))?;
            line.rsplit(' ').next()
        };
        // Milliseconds with six decimals are nanoseconds with a dot in them.
        let nanoseconds = |text: &str| text.replace('.', "").parse().ok().map(Duration::from_nanos);
        Some(Self {
            last_ran: nanoseconds(field("se.exec_start ")?)?,
            last_queued: field("se.avg.last_update_time ")
                .and_then(nanoseconds)
                .unwrap_or_default(),
            migrations: field("se.nr_migrations ")?.parse().ok()?,
            sleeps: field("nr_voluntary_switches ")?.parse().ok()?,
        })
    }
}

/// The call that the thread sleeps in, and its stack pointer. Reading this waits until a thread
/// that is falling asleep has left its CPU.
pub fn blocked_in(thread: i32) -> Option<(Call, u64)> {
    let text = read(thread, "syscall").ok()?;
    let mut words = text.split_whitespace();
    let number = words.next()?.parse().ok()?;
    let mut next = || u64::from_str_radix(words.next()?.strip_prefix("0x")?, 16).ok();
    let args = [next()?, next()?, next()?, next()?, next()?, next()?];
    Some((Call { number, args }, next()?))
}

/// The CPU that the thread last ran on.
pub fn cpu(thread: i32) -> Option<usize> {
    stat_field(thread, 39)
}

/// Where the stack of the process's first thread starts.
pub fn stack_start(thread: i32) -> Option<u64> {
    stat_field(thread, 28).filter(|&address| address != 0)
}

/// Whether its process has a controlling terminal.
pub fn has_terminal(thread: i32) -> bool {
    stat_field::<i64>(thread, 7).is_some_and(|device| device != 0)
}

/// Whether it is a shell with job control, and has its terminal from another process. Such a shell
/// leads a group but no session, and ignores the signals that stop jobs.
pub fn is_inner_shell(process: i32) -> bool {
    const STOPS: u64 = 1 << (libc::SIGTSTP - 1) | 1 << (libc::SIGTTOU - 1);
    let ignores_stops = || stat_field::<u64>(process, 33).is_some_and(|set| set & STOPS == STOPS);
    let leads = |number| stat_field(process, number) == Some(process);
    has_terminal(process) && ignores_stops() && leads(5) && !leads(6)
}

/// As `open` takes them.
pub fn descriptor_flags(thread: i32, number: i32) -> Option<i32> {
    let text = read(thread, &format!("fdinfo/{number}")).ok()?;
    let flags = text.lines().find_map(|line| line.strip_prefix("flags:"))?;
    i32::from_str_radix(flags.trim(), 8).ok()
}

/// Fields have the numbers that proc_pid_stat(5) gives them.
fn stat_field<T: FromStr>(thread: i32, number: usize) -> Option<T> {
    let text = read(thread, "stat").ok()?;
    text.rsplit_once(") ")?.1.split(' ').nth(number - 3)?.parse().ok()
}

/// Reads one of the thread's own files, which do not add up all the threads of its process.
pub fn read(thread: i32, name: &str) -> io::Result<String> {
    let mut bytes = Vec::with_capacity(4096);
    // Through `take`, so that no system calls are spent on asking for the size.
    File::open(format!("/proc/{thread}/task/{thread}/{name}"))?
        .take(u64::MAX)
        .read_to_end(&mut bytes)?;
    Ok(String::from_utf8_lossy(&bytes).into_owned())
}

pub fn has_ended(error: &io::Error) -> bool {
    matches!(error.raw_os_error(), Some(libc::ENOENT | libc::ESRCH | libc::ECHILD))
}
