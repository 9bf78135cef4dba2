//! One thread for each CPU, which takes that CPU away from everything else for the length of a hold.

use std::hint::spin_loop;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicU32};
use std::sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError};
use std::time::{Duration, Instant};

use ortet_agent_proto::hold::Answer;
use rustix::process::Pid;
use rustix::thread::{CpuSet, futex, gettid, sched_getaffinity, sched_setaffinity};
use rustix::time::Timespec;

use super::port::{Port, Request};
use super::scheduler::{self, FairServer, Policy, set_policy};
use crate::error::{Context, Result};
use crate::system::cgroup::Cgroups;

/// How long a spinner may take to get its CPU, before it is pushed ahead of whatever has it.
const TIMEOUT: Duration = Duration::from_millis(100);

const STACK_BYTES: usize = 256 << 10;

const NO_SWITCH: &str = "cannot stop the kernel's fair server, which would let processes run; \
                         from 6.12 on, a guest kernel needs sched/fair_server in debugfs";

pub struct Spinners {
    /// Counts the starts and ends of holds, and so is odd during one.
    round: AtomicU32,
    /// The [`Request`] that has ended the hold, which the first spinner tells the event loop.
    ending: AtomicU32,
    may_rehearse: AtomicBool,
    rehearsing: AtomicBool,
    cpus: Vec<Cpu>,
    priority: u32,
    port: Mutex<Port>,
    cgroups: Arc<Cgroups>,
}

struct Cpu {
    spinner: OnceLock<Pid>,
    fair_server: FairServer,
    /// Root can take a CPU offline.
    online: AtomicBool,
    /// The last round in which the CPU's spinner was running on it.
    taken_in: AtomicU32,
    /// Whether no other thread can run on the CPU during that round.
    exclusive: AtomicBool,
}

impl Cpu {
    fn spinner(&self) -> Pid {
        *self.spinner.wait()
    }
}

impl Spinners {
    /// Starts the threads, which sleep until a hold.
    pub fn start(port: Port, cgroups: Arc<Cgroups>) -> Result<Arc<Self>> {
        let cpu = |number| Cpu {
            spinner: OnceLock::new(),
            fair_server: FairServer::of(number),
            online: true.into(),
            taken_in: 0.into(),
            exclusive: false.into(),
        };
        let count = sched_getaffinity(None).doing("count the CPUs")?.count();
        let all = Arc::new(Self {
            round: 0.into(),
            ending: 0.into(),
            may_rehearse: false.into(),
            rehearsing: false.into(),
            cpus: (0..count as usize).map(cpu).collect(),
            priority: scheduler::prepare()?,
            port: Mutex::new(port),
            cgroups,
        });
        for (number, cpu) in all.cpus.iter().enumerate() {
            let (thread, shared) = (std::thread::Builder::new(), all.clone());
            (thread.name("ortet-hold".into()).stack_size(STACK_BYTES))
                .spawn(move || shared.run(number))
                .and_then(|_| set_policy(cpu.spinner(), Policy::RealTime(all.priority)))
                .doing("start a real-time thread")?;
        }
        Ok(all)
    }

    /// The event loop has the port, except while it waits in [`Self::hold`].
    pub fn port(&self) -> MutexGuard<'_, Port> {
        self.port.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Takes every CPU, answers the host, and blocks until a request ends the hold.
    pub fn hold(&self, may_rehearse: bool) -> Request {
        self.end_rehearsal();
        for (number, cpu) in self.cpus.iter().enumerate() {
            let mut only = CpuSet::new();
            only.set(number);
            cpu.online.store(sched_setaffinity(Some(cpu.spinner()), &only).is_ok(), SeqCst);
        }
        self.may_rehearse.store(may_rehearse, SeqCst);
        self.ending.store(Request::Hold as u32, SeqCst);
        let round = self.round.fetch_add(1, SeqCst).wrapping_add(1);
        wake_all(&self.round);
        loop {
            let limit = Timespec::try_from(TIMEOUT).ok();
            let waited = wait_while(&self.ending, Request::Hold as u32, limit.as_ref());
            let endings = [Request::Release, Request::Rehearse, Request::Wake];
            match endings.into_iter().find(|it| *it as u32 == self.ending.load(SeqCst)) {
                Some(request) => return request,
                None if waited == Err(rustix::io::Errno::TIMEDOUT) => self.push_ahead(round),
                None => {}
            }
        }
    }

    fn run(&self, number: usize) {
        block_signals();
        let cpu = &self.cpus[number];
        cpu.spinner.get_or_init(gettid);
        loop {
            let round = self.round.load(SeqCst);
            if round.is_multiple_of(2) || !cpu.online.load(SeqCst) {
                let _ = wait_while(&self.round, round, None);
                continue;
            }
            // Each spinner stops its own CPU's fair server, so that no thread which that server has
            // picked is still running.
            let runtime = cpu.fair_server.stop();
            cpu.exclusive.store(runtime.is_ok(), SeqCst);
            cpu.taken_in.store(round, SeqCst);
            self.await_others(round);
            // The first CPU cannot go offline.
            if number == 0 {
                self.ending.store(self.take_orders() as u32, SeqCst);
                wake_all(&self.ending);
            }
            while self.round.load(SeqCst) == round {
                spin_loop();
            }
            if let Ok(runtime) = runtime {
                let started = cpu.fair_server.start(&runtime);
                started.doing("restart the fair server").unwrap_or_else(|it| it.report());
            }
        }
    }

    fn late(&self, round: u32) -> impl Iterator<Item = &Cpu> {
        let online = self.cpus.iter().filter(|cpu| cpu.online.load(SeqCst));
        online.filter(move |cpu| cpu.taken_in.load(SeqCst) != round)
    }

    fn await_others(&self, round: u32) {
        let mut since = Instant::now();
        while self.late(round).next().is_some() && self.round.load(SeqCst) == round {
            if since.elapsed() > TIMEOUT {
                self.push_ahead(round);
                since = Instant::now();
            }
            spin_loop();
        }
    }

    /// A user's thread that has the spinners' own priority would keep its CPU for ever. A thread
    /// that comes down from a higher class goes to the front of its new queue.
    fn push_ahead(&self, round: u32) {
        for cpu in self.late(round) {
            // If this fails, the hold is late, and the host says so.
            let _ = set_policy(cpu.spinner(), Policy::Deadline);
            let _ = set_policy(cpu.spinner(), Policy::RealTime(self.priority));
        }
    }

    fn take_orders(&self) -> Request {
        let mut port = self.port();
        let mut request = Some(Request::Hold);
        let exclusive = |cpu: &Cpu| cpu.exclusive.load(SeqCst) || !cpu.online.load(SeqCst);
        loop {
            match request {
                None => spin_loop(),
                Some(Request::Hold) if self.cpus.iter().all(exclusive) => port.answer(Answer::Done),
                Some(Request::Hold) => port.fail(&NO_SWITCH),
                Some(Request::Rehearse) if self.begin_rehearsal() => return Request::Rehearse,
                Some(Request::Rehearse) => port.answer(Answer::Declined),
                Some(ending @ (Request::Release | Request::Wake)) => {
                    self.round.fetch_add(1, SeqCst);
                    if ending == Request::Release {
                        // The event loop may now have to queue behind busy processes.
                        port.answer(Answer::Done);
                    }
                    return ending;
                }
            }
            request = port.next(false);
        }
    }

    /// Puts the agent's threads, and so the commands that they start, above the spinners. They may
    /// then wait for a held process's lock, but no sandbox depends on a rehearsal.
    fn begin_rehearsal(&self) -> bool {
        let lower = self.priority - 1;
        let stay_held = |users: Vec<Pid>| !users.iter().any(|it| scheduler::can_pass(*it, lower));
        let possible = self.may_rehearse.load(SeqCst)
            && self.cgroups.user_threads().is_ok_and(stay_held)
            && self.set_agent_policy(Policy::RealTime(self.priority)).is_ok();
        if possible {
            self.rehearsing.store(true, SeqCst);
            // This thread is changed last, since the agent's other threads may preempt it at once.
            self.set_spinner_priority(lower);
        }
        possible
    }

    /// Releases the processes, if they are held for a rehearsal.
    pub fn end_rehearsal(&self) {
        if self.rehearsing.swap(false, SeqCst) {
            self.round.fetch_add(1, SeqCst);
            self.set_spinner_priority(self.priority);
            let lowered = self.set_agent_policy(Policy::Normal);
            lowered.doing("end a rehearsal").unwrap_or_else(|error| error.report());
        }
    }

    fn set_spinner_priority(&self, priority: u32) {
        for cpu in self.cpus.iter().rev() {
            // This worked when the thread started.
            let _ = set_policy(cpu.spinner(), Policy::RealTime(priority));
        }
    }

    /// For every thread but the spinners. The event loop's comes last.
    fn set_agent_policy(&self, policy: Policy) -> std::io::Result<()> {
        let threads = scheduler::ids_in("/proc/self/task")?.into_iter().rev();
        for thread in threads.filter(|it| self.cpus.iter().all(|cpu| cpu.spinner() != *it)) {
            // It may have ended.
            let _ = set_policy(thread, policy);
        }
        Ok(())
    }
}

/// Sleeps unless `word` has changed. It may also return for no reason.
fn wait_while(word: &AtomicU32, value: u32, limit: Option<&Timespec>) -> rustix::io::Result<()> {
    futex::wait(word, futex::Flags::PRIVATE, value, limit)
}

/// One call for all, since the first spinner that wakes may take the caller's CPU.
fn wake_all(word: &AtomicU32) {
    // This fails only for a bad address.
    let _ = futex::wake(word, futex::Flags::PRIVATE, i32::MAX.unsigned_abs());
}

/// A handler could take a lock that a held thread has.
fn block_signals() {
    // SAFETY: sigfillset makes the set valid, and the mask is this thread's alone.
    unsafe {
        let mut all = std::mem::zeroed();
        libc::sigfillset(&mut all);
        libc::pthread_sigmask(libc::SIG_BLOCK, &all, std::ptr::null_mut());
    }
}
