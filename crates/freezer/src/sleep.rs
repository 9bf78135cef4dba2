//! How long a thread had slept in its call when the freeze woke it.
//!
//! Most calls do not report the time that is left. But the scheduler notes when each thread last
//! ran, on a clock that each CPU has to itself. That clock leaves out stolen time, so it is never
//! ahead of the real one, and a timeout that is shortened by it never ends early.

use std::time::{Duration, Instant};

use rustix::thread::{CpuSet, gettid, sched_getaffinity, sched_setaffinity};

use crate::call::Call;
use crate::procfs::{self, Schedule};
use crate::timeout;

/// A thread as it was before the freeze.
pub struct Sleeper {
    pub call: Call,
    /// The kernel function that it slept in, if the call is `restart_syscall`.
    pub kernel_function: Option<String>,
    schedule: Schedule,
    cpu: usize,
}

impl Sleeper {
    /// Gives `None` if the time does not matter to this call.
    pub fn note(thread: i32, call: Call) -> Option<Self> {
        let restarted = call.number == libc::SYS_restart_syscall;
        if !restarted && !timeout::may_have_one(&call) {
            return None;
        }
        let (schedule, cpu) = (Schedule::of(thread)?, procfs::cpu(thread)?);
        let kernel_function = restarted.then(|| procfs::read(thread, "wchan").ok()).flatten();
        Some(Self { call, kernel_function, schedule, cpu })
    }

    /// Call this when the thread is frozen and not yet traced. Gives `None` unless the thread
    /// slept until the freeze, in which case the freezer is the only place where it slept since.
    pub fn slept(&self, thread: i32, clocks: &mut Clocks) -> Option<Duration> {
        // A thread counts as frozen a moment before its sleep is counted. This waits for that.
        let (call, _) = procfs::blocked_in(thread)?;
        let (before, after) = (&self.schedule, Schedule::of(thread)?);
        if call != self.call || after.sleeps != before.sleeps + 1 {
            return None;
        }
        let woke = if after.migrations == before.migrations {
            after.last_ran
        } else {
            clocks.at_freeze(self.cpu)?
        };
        // The scheduler can move a thread that has just gone to sleep. Then only `last_queued` is
        // on the clock of its CPU.
        woke.checked_sub(before.last_ran.max(before.last_queued))
    }
}

/// What the clock of each CPU showed when the cgroup was told to freeze.
pub struct Clocks {
    freeze: Instant,
    known: Vec<(usize, Option<Duration>)>,
}

impl Clocks {
    pub fn new(freeze: Instant) -> Self {
        Self { freeze, known: Vec::new() }
    }

    fn at_freeze(&mut self, cpu: usize) -> Option<Duration> {
        if let Some(&(_, time)) = self.known.iter().find(|(known, _)| *known == cpu) {
            return time;
        }
        let time = clock_of(cpu).and_then(|now| now.checked_sub(self.freeze.elapsed()));
        self.known.push((cpu, time));
        time
    }
}

/// Reads a CPU's clock by running on that CPU.
fn clock_of(cpu: usize) -> Option<Duration> {
    let allowed = sched_getaffinity(None).ok().filter(|_| cpu < CpuSet::MAX_CPU)?;
    let mut only = CpuSet::new();
    only.set(cpu);
    sched_setaffinity(None, &only).ok()?;
    // Asking for the thread's CPU time makes the scheduler bring its notes up to date.
    let _ = rustix::time::clock_gettime(rustix::time::ClockId::ThreadCPUTime);
    let schedule = Schedule::of(gettid().as_raw_pid());
    let _ = sched_setaffinity(None, &allowed);
    Some(schedule?.last_ran)
}
