//! The processes that clients have started, and for a while those that have ended.
//!
//! ```text
//!  running ──exit──► exited ──its pipes close, or a signal or──► ended ──10 minutes──► forgotten
//!                             the timeout cuts that wait short
//! ```
//!
//! A process is listed, and takes input and signals, until it has ended. Readers can attach until it
//! is forgotten.

mod handle;
mod launch;
pub mod log;
mod supervise;

use std::cell::{Cell, RefCell};
use std::collections::{HashMap, VecDeque};
use std::os::unix::process::ExitStatusExt;
use std::process::ExitStatus;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use ortet_agent_proto::control::{DEFAULT_OUTPUT_LIMIT, Identity};
use rustix::process::WaitOptions;
use serde::Deserialize;
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::Notify;
use tokio::time::Instant;

pub use handle::{Attachment, Process};
pub use launch::{Config, Size, StdioSetup};

use crate::error::{Code, Context, Result, blocking};
use crate::place::Place;
use crate::system::clock::RunningClock;
use crate::system::{Isolation, Placement};
use crate::trust::Trust;
use log::{Log, Stream};

/// How long, in running time, an ended process is remembered.
const ENDED_RETENTION: Duration = Duration::from_secs(600);

/// How many ended processes are remembered.
const MAX_ENDED: usize = 10_000;

/// All logs together may take this fraction of the guest's memory, or one log's limit if that is more.
const MEMORY_SHARE: u64 = 8;

/// How far a process may run ahead of its reader while the logs together are too large.
const TIGHT_WINDOW: u64 = 256 << 10;

/// A log of this cost is not worth forgetting, even once it has been delivered.
const SHORT_LOG: u64 = 1 << 10;

/// A request to start a process.
pub struct Start {
    pub config: Config,
    pub user: String,
    pub identity: Arc<Identity>,
    /// Where it runs, if not in the guest itself, and the name of that.
    pub place: Option<Arc<Place>>,
    pub place_name: String,
    pub stdio_setup: StdioSetup,
    pub tag: Option<String>,
    /// The running time after which it is killed.
    pub lifetime: Option<Duration>,
    /// Whether all that it starts is killed when it exits.
    pub contained: bool,
    /// How long after its exit its descendants may keep its output open. By default, for ever.
    pub output_grace: Option<Duration>,
    /// Whether signals go to its whole process group.
    pub kill_group: bool,
}

#[derive(Debug, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Selector {
    Pid(u32),
    Tag(String),
}

pub struct Processes {
    isolation: Isolation,
    clock: RunningClock,
    live: RefCell<Vec<(Rc<Process>, Config)>>,
    /// Oldest first, with the running time at which each ended.
    ended: RefCell<VecDeque<(Rc<Process>, Duration)>>,
    /// Launches under way. Their children can be reaped before their pids are known here, so exits
    /// that match no process are kept in `unclaimed` meanwhile.
    launching: Cell<usize>,
    unclaimed: RefCell<HashMap<u32, (ExitStatus, Instant)>>,
    output_limit: Cell<u64>,
    output_share: u64,
    output_cost: Cell<u64>,
    /// Notified whenever a process starts.
    pub started: Notify,
    /// The authority that new commands are to trust.
    pub trust: RefCell<Option<Arc<Trust>>>,
}

impl Processes {
    pub fn new(isolation: Isolation, clock: RunningClock, memory_bytes: u64) -> Self {
        Self {
            isolation,
            clock,
            live: RefCell::default(),
            ended: RefCell::default(),
            launching: Cell::new(0),
            unclaimed: RefCell::default(),
            output_limit: Cell::new(DEFAULT_OUTPUT_LIMIT),
            output_share: memory_bytes / MEMORY_SHARE,
            output_cost: Cell::new(0),
            started: Notify::new(),
            trust: RefCell::default(),
        }
    }

    pub fn set_output_limit(&self, bytes: u64) {
        // Whatever the node's setting, a small guest must keep most of its memory.
        self.output_limit.set(bytes.min(2 * self.output_share));
    }

    /// Starts a process, with a reader attached from its first byte. The future must not be dropped.
    pub async fn start(self: &Rc<Self>, start: Start) -> Result<Attachment> {
        let Start {
            config,
            user,
            identity,
            place,
            place_name,
            stdio_setup,
            tag,
            lifetime,
            contained,
            output_grace,
            kill_group,
        } = start;
        let step = contained.then(|| self.isolation.begin_step()).transpose()?;
        let (isolation, begun) = (self.isolation.clone(), Instant::now());
        let trust = self.trust.borrow().clone();
        self.launching.update(|count| count + 1);
        self.started.notify_one();
        let outcome = blocking(move || {
            let launch = |placement: Placement<'_>| {
                launch::launch(&config, &user, &identity, trust.as_deref(), stdio_setup, placement)
            };
            Ok((isolation.place(step.as_ref(), place.as_deref(), launch), config, step))
        })
        .await;
        self.launching.update(|count| count - 1);
        let (launched, config, step) = outcome?;
        let (process, outputs) =
            match launched.and_then(|(child, ends)| Process::new(child, place_name, tag, ends)) {
                Ok(started) => started,
                Err(error) => {
                    if let Some(step) = step {
                        self.isolation.end_step(step).await?;
                    }
                    return Err(error);
                }
            };
        if let Some((status, _)) =
            self.unclaimed.borrow_mut().remove(&process.outer_pid).filter(|(_, at)| *at >= begun)
        {
            process.exited(status);
        }
        process.kill_group.set(kill_group);
        self.live.borrow_mut().push((process.clone(), config));
        let deadline = lifetime.map(|lifetime| self.clock.now().saturating_add(lifetime));
        tokio::task::spawn_local(supervise::supervise(
            self.clone(),
            process.clone(),
            outputs,
            deadline,
            output_grace,
            step,
        ));
        process.attach(Some(0))
    }

    /// Whether a process is being started, which may not be in its cgroup yet.
    pub fn is_launching(&self) -> bool {
        self.launching.get() > 0
    }

    /// Whether no command runs or is being started.
    pub fn is_idle(&self) -> bool {
        !self.is_launching() && self.live.borrow().is_empty()
    }

    /// Whether a client's command runs, or any is being started.
    pub fn has_commands(&self) -> bool {
        self.is_launching() || self.live.borrow().iter().any(|(it, _)| !it.is_service.get())
    }

    /// Reaps every child, orphans included, for as long as the guest lives.
    pub async fn reap(&self) -> Result<()> {
        let mut exits = signal(SignalKind::child()).doing("watch for exits")?;
        while exits.recv().await.is_some() {
            if self.launching.get() == 0 {
                self.unclaimed.borrow_mut().clear();
            }
            while let Ok(Some((pid, status))) = rustix::process::wait(WaitOptions::NOHANG) {
                let (pid, status) =
                    (pid.as_raw_pid().unsigned_abs(), ExitStatus::from_raw(status.as_raw()));
                match self
                    .live
                    .borrow()
                    .iter()
                    .find(|(process, _)| process.outer_pid == pid && process.status().is_none())
                {
                    Some((process, _)) => process.exited(status),
                    None if self.launching.get() > 0 => {
                        self.unclaimed.borrow_mut().insert(pid, (status, Instant::now()));
                    }
                    None => {}
                }
                // A fork bomb can produce orphans as fast as they are reaped.
                tokio::task::coop::consume_budget().await;
            }
        }
        Ok(())
    }

    pub fn list(&self, place: &str) -> Vec<(Rc<Process>, Config)> {
        self.live.borrow().iter().filter(|(process, _)| process.place == place).cloned().collect()
    }

    /// The newest process that matches and has not ended.
    pub fn find(&self, place: &str, selector: &Selector) -> Result<Rc<Process>> {
        let live = self.live.borrow();
        let found = live.iter().rfind(|(process, _)| process.matches(place, selector));
        found.map(|(process, _)| process.clone()).ok_or_else(|| {
            Code::NotFound.error(match selector {
                Selector::Pid(pid) => format!("process with pid {pid} not found"),
                Selector::Tag(tag) => format!("process with tag {tag} not found"),
            })
        })
    }

    /// As [`Self::find`], or else the newest such process that is still remembered.
    pub fn find_running_or_ended(&self, place: &str, selector: &Selector) -> Result<Rc<Process>> {
        self.forget_old();
        self.find(place, selector).or_else(|error| {
            let ended = self.ended.borrow();
            ended
                .iter()
                .rfind(|(process, _)| process.matches(place, selector))
                .map(|(process, _)| process.clone())
                .ok_or(error)
        })
    }

    fn retire(&self, process: &Rc<Process>) {
        self.live.borrow_mut().retain(|(live, _)| !Rc::ptr_eq(live, process));
        self.ended.borrow_mut().push_back((process.clone(), self.clock.now()));
        self.forget_old();
    }

    fn forget_old(&self) {
        let (mut ended, now) = (self.ended.borrow_mut(), self.clock.now());
        while let Some((process, _)) =
            ended.front().filter(|(_, at)| ended.len() > MAX_ENDED || *at + ENDED_RETENTION < now)
        {
            self.output_cost.update(|cost| cost - process.log.borrow().cost());
            ended.pop_front();
        }
        self.charge_output();
    }

    fn charge_output(&self) {
        self.isolation.charge(self.output_cost.get()).unwrap_or_else(|error| error.report());
    }

    fn output_budget(&self) -> u64 {
        // One log alone, which is trimmed by whole chunks, must always fit.
        self.output_share.max(self.output_limit.get() + TIGHT_WINDOW)
    }

    /// How far a process may run ahead of its fastest reader.
    fn window(&self) -> u64 {
        let tight = self.output_cost.get() > self.output_budget();
        if tight { TIGHT_WINDOW } else { self.output_limit.get().max(TIGHT_WINDOW) }
    }

    fn change_log(&self, process: &Process, change: impl FnOnce(&mut Log)) {
        let mut log = process.log.borrow_mut();
        let others = self.output_cost.get() - log.cost();
        change(&mut log);
        self.output_cost.set(others + log.cost());
    }

    /// Adds to a process's output, within its own limit and the limit for all.
    fn record(&self, process: &Process, stream: Stream, bytes: &[u8]) {
        self.change_log(process, |log| {
            log.append(stream, bytes);
            log.trim(self.output_limit.get());
        });
        process.changed.notify_waiters();
        if self.output_cost.get() > self.output_budget() {
            self.reclaim();
        }
        self.charge_output();
    }

    /// Frees a good part of the budget at once: first output that has been delivered, and then the
    /// rest, each time from the largest log down, so that short outputs are the last to go.
    fn reclaim(&self) {
        let (ended, live) = (self.ended.borrow(), self.live.borrow());
        let mut all: Vec<_> = ended
            .iter()
            .map(|(process, _)| process)
            .chain(live.iter().map(|(process, _)| process))
            .collect();
        let excess = || self.output_cost.get().saturating_sub(self.output_budget() / 8 * 7);
        all.sort_by_key(|process| std::cmp::Reverse(process.log.borrow().cost()));
        for process in all.iter().take_while(|_| excess() > 0) {
            // The last bytes that were sent may never have arrived, and the reader would then ask
            // for them again.
            self.change_log(process, |log| log.forget_delivered(TIGHT_WINDOW));
        }
        if self.output_cost.get() > self.output_budget() {
            // If that was not enough, those last bytes go too, oldest first. They matter less than
            // output that no reader has had.
            let long = ended.iter().filter(|(process, _)| process.log.borrow().cost() > SHORT_LOG);
            for (process, _) in long.take_while(|_| excess() > 0) {
                self.change_log(process, |log| log.forget_delivered(0));
            }
        }
        // Logs shrink by whole chunks, so a small excess always remains. Short logs are not trimmed
        // to make up for it.
        for process in all.iter().take_while(|_| self.output_cost.get() > self.output_budget()) {
            let excess = excess();
            self.change_log(process, |log| {
                log.trim_to_fastest_reader(log.cost().saturating_sub(excess))
            });
        }
    }
}
