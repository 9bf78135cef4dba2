//! Undoes what CRIU does to the registers of a thread in a call.
//!
//! CRIU sends such a thread back to its `syscall` instruction. If a signal arrives before the
//! thread runs, the handler runs and then the call starts afresh: `alarm(1); pause()` never ends.
//! With the registers as they were, the kernel decides between that and `EINTR` as it always does.
//!
//! One call must not be made again. The kernel goes on with a `connect` that was interrupted, and
//! CRIU forgets that the program has yet to hear the result. The repeat would give `EISCONN`.

use std::collections::HashMap;
use std::io;
use std::path::Path;
use std::time::Duration;

use libc::{
    SYS_connect, SYS_lstat, SYS_newfstatat, SYS_open, SYS_openat, SYS_openat2, SYS_stat, SYS_statx,
};
use serde::{Deserialize, Serialize};

use crate::SHORT_KERNEL_TIMEOUT;
use crate::call::{self, Call, ERESTARTNOHAND, ERESTARTNOINTR, ERESTARTSYS, Registers};
use crate::descriptor::Descriptor;
use crate::error::{Error, Result};
use crate::group::Group;
use crate::locks::Lock;
use crate::procfs::{Status, has_terminal};
use crate::tracee::{Tracee, failure, on_tracer_thread};
use crate::wait::{Timeout, Wait, clock_of};

const LOOKUPS: [i64; 7] =
    [SYS_stat, SYS_lstat, SYS_newfstatat, SYS_statx, SYS_open, SYS_openat, SYS_openat2];

/// The system calls that threads were in when their cgroup was frozen, and the locks that they held.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Calls {
    threads: Vec<Thread>,
    pub(crate) locks: Vec<Lock>,
    /// Whether a thread was opening a file, or had just asked what a path leads to.
    #[serde(skip)]
    pub was_looking_up_a_file: bool,
    /// For each thread that is not PID 1's, the time until it runs by itself, if that is known.
    #[serde(skip)]
    idle_times: Vec<Option<Duration>>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
struct Thread {
    /// In the sandbox's pid namespace, where a restored thread has the same.
    id: i32,
    number: i64,
    result: i64,
    returns_to: u64,
    stack: u64,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    timeout: Option<Timeout>,
}

impl Calls {
    pub(crate) fn note(&mut self, thread: i32, status: &Status, registers: &Registers) {
        let timeout = self.note_wait(thread, status, registers);
        self.was_looking_up_a_file |= Call::ending_in(registers)
            .is_some_and(|(call, result)| result >= 0 && LOOKUPS.contains(&call.number));
        let (number, result) = match Call::ending_in(registers) {
            Some((call, result @ (ERESTARTSYS | ERESTARTNOHAND))) => (call.number, result),
            // An earlier freeze has interrupted it, and the thread has hardly run since.
            _ if call::is_about_to_repeat(registers, SYS_connect) => (SYS_connect, ERESTARTNOINTR),
            _ => return,
        };
        let (returns_to, stack) = (registers.rcx, registers.rsp);
        let id = status.inner_thread;
        self.threads.push(Thread { id, number, result, returns_to, stack, timeout });
    }

    /// Gives the thread's relative timeout, if it has one.
    fn note_wait(&mut self, thread: i32, status: &Status, from: &Registers) -> Option<Timeout> {
        if status.inner_process == 1 {
            return None;
        }
        // A restore takes the controlling terminal from most processes.
        let wait = Wait::of(status.process, thread, from).filter(|_| !has_terminal(thread));
        let Some(Wait::Timeout(left, place)) = wait else {
            self.idle_times.push(wait.map(Wait::left));
            return None;
        };
        let ends =
            clock_of(status.process, libc::CLOCK_MONOTONIC).and_then(|it| it.checked_add(left));
        self.idle_times.push(ends.map(|_| left));
        Some(Timeout { place, ends: ends? })
    }

    /// The time from the freeze until a call ends by itself, which may be [`Duration::MAX`]. `None`
    /// if a thread was at work, or in a call that [`Self::put_back`] could not end in time.
    /// PID 1 is left out.
    pub fn idle_time(&self) -> Option<Duration> {
        self.idle_times.iter().try_fold(Duration::MAX, |least, time| Some(least.min((*time)?)))
    }

    /// Call this on the frozen cgroup once CRIU has detached, after a dump and after a restore.
    /// Relative timeouts lose the time that the sandbox's monotonic clock has gained since the freeze.
    pub fn put_back(&self, cgroup: &Path) -> Result<()> {
        let group = Group(cgroup);
        if self.threads.is_empty() {
            return Ok(());
        }
        if !group.is_frozen()? {
            let action = format!("put calls back in {}", cgroup.display());
            return Err(Error::Io { action, source: io::Error::other("it is not frozen") });
        }
        group.wait_until_frozen(SHORT_KERNEL_TIMEOUT)?;
        let saved: HashMap<_, _> = self.threads.iter().map(|thread| (thread.id, thread)).collect();
        on_tracer_thread(|| {
            let mut seized = Vec::new();
            for thread in group.threads()? {
                let status = Status::of(thread)?.filter(|it| !it.traced && it.state != 'D');
                if let Some(status) = status
                    && let Some(saved) = saved.get(&status.inner_thread)
                {
                    seized.push((status.process, thread, saved, Tracee::seize(thread)));
                }
            }
            // Every thread must have stopped before we can detach from it, so an error does not end
            // this loop early.
            let mut outcome = Ok(());
            for (process, thread, saved, tracee) in seized {
                if let Err(error) = tracee.and_then(|tracee| saved.put_back(process, &tracee))
                    && let Some(error) = failure(thread, error)
                {
                    outcome = Err(error);
                }
            }
            outcome
        })
    }

    /// Call this after a restore, and after [`Self::put_back`].
    pub fn lock_again(&self, cgroup: &Path) -> Result<()> {
        let group = Group(cgroup);
        if self.locks.is_empty() {
            return Ok(());
        }
        group.wait_until_frozen(SHORT_KERNEL_TIMEOUT)?;
        on_tracer_thread(|| {
            // While the cgroup is thawed, only our tracing holds its threads.
            let (mut holders, mut others) = (HashMap::new(), Vec::new());
            for thread in group.threads()? {
                let Some(status) = Status::of(thread)? else { continue };
                let tracee = Tracee::seize(thread).and_then(|it| it.wait().map(|_| it));
                let tracee = tracee.map_err(Error::io(format_args!("trace thread {thread}")))?;
                others.extend(holders.insert(status.inner_process, tracee));
            }
            group.set_frozen(false)?;
            let taken = self.locks.iter().try_for_each(|lock| {
                let holder = holders.get_mut(&lock.process).ok_or(io::ErrorKind::NotFound.into());
                holder.and_then(|holder| lock.take(holder)).map_err(|error| {
                    let process = lock.process;
                    Error::Refused(format!("process {process} cannot lock its file again: {error}"))
                })
            });
            group.set_frozen(true).and(taken)
        })
    }
}

impl Thread {
    fn put_back(&self, process: i32, tracee: &Tracee) -> io::Result<()> {
        tracee.wait()?;
        let mut registers = tracee.registers()?;
        if call::is_about_to_repeat(&registers, self.number)
            && (registers.rcx, registers.rsp) == (self.returns_to, self.stack)
        {
            registers.rip = self.returns_to;
            registers.orig_rax = self.number.cast_unsigned();
            registers.rax = self.result.cast_unsigned();
            let has_connected = Call::ending_in(&registers).is_some_and(|(call, _)| {
                let socket = Descriptor { process, thread: tracee.thread, number: call.int(0) };
                call.number == SYS_connect && socket.is_tcp_connection()
            });
            if has_connected {
                registers.rax = 0;
            }
            tracee.set_registers(&registers)?;
        }
        if let Some(timeout) = self.timeout {
            timeout.shorten(process, tracee.thread, &mut registers)?;
            tracee.set_registers(&registers)?;
        }
        Ok(())
    }
}
