//! The programs that start inside sandboxes. A VM's agent notes its own, and the node fetches them.
//! For containers the node listens to the host's kernel, and knows each by its range of uids.

use std::collections::BTreeMap;
use std::os::fd::OwnedFd;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use jiff::Timestamp;
use ortet_agent_client::Agent;
use ortet_agent_proto::container::IDS;
use ortet_agent_proto::control::Programs;
use ortet_execs::{Backlog, Listener, Process};
use ortet_history::{Entry, Program, Recorder, Share, What};
use parking_lot::{Mutex, RwLock};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::process::{Pid, PidfdFlags, pidfd_open};

use super::HistoryLogs;

/// Enough to empty a guest's backlog. A hostile one could go on for ever.
const MOST_BATCHES: usize = 5;
/// More than a batch can truly have.
const MOST_IN_BATCH: usize = 2000;

type ByFirstUid = RwLock<BTreeMap<u32, Arc<ContainerPrograms>>>;

/// The containers whose programs are recorded.
#[derive(Default)]
pub(super) struct Containers {
    watched: Arc<ByFirstUid>,
    listener: OnceLock<Result<Listener, String>>,
}

pub(super) struct ContainerPrograms {
    first_uid: u32,
    /// Another container can get the same uids only once this process has ended.
    init: OwnedFd,
    backlog: Mutex<Backlog>,
}

impl Containers {
    /// The error is for the sandbox's history.
    pub(super) fn watch(
        &self,
        (pid, first_uid): (u32, u32),
    ) -> Result<Arc<ContainerPrograms>, String> {
        let deaf = |why: &dyn std::fmt::Display| {
            format!("programs are not listed, since the node cannot hear of them: {why}")
        };
        let listener = self.listener.get_or_init(|| {
            let watched = self.watched.clone();
            let started = Listener::start(move |pid| _ = note(&watched, pid));
            started.map_err(|error| deaf(&error)).inspect_err(|why| tracing::warn!("{why}"))
        });
        let listener = listener.as_ref().map_err(Clone::clone)?;
        let pid = Pid::from_raw(pid.cast_signed()).ok_or_else(|| deaf(&"it has no pid"))?;
        let init = pidfd_open(pid, PidfdFlags::empty()).map_err(|error| deaf(&error))?;
        let programs = Arc::new(ContainerPrograms { first_uid, init, backlog: Mutex::default() });
        let mut watched = self.watched.write();
        if watched.is_empty() {
            listener.subscribe(true).map_err(|error| deaf(&error))?;
        }
        watched.insert(first_uid, programs.clone());
        Ok(programs)
    }

    pub(super) fn unwatch(&self, programs: &Arc<ContainerPrograms>) {
        let mut watched = self.watched.write();
        if watched.get(&programs.first_uid).is_some_and(|it| Arc::ptr_eq(it, programs)) {
            watched.remove(&programs.first_uid);
            if let (Some(Ok(listener)), true) = (self.listener.get(), watched.is_empty()) {
                // A failure costs only a look at each program's uid.
                let _ = listener.subscribe(false);
            }
        }
    }
}

/// Of a process outside the watched containers, nothing is read but its uid.
fn note(watched: &ByFirstUid, pid: u32) -> Option<()> {
    let process = Process::open(pid)?;
    let uid = process.uid()?;
    let container = watched.read().range(..=uid).next_back()?.1.clone();
    let own_uid = Some(uid - container.first_uid).filter(|uid| *uid < IDS)?;
    container.backlog.lock().admit().then_some(())?;
    let program = process.program(own_uid).filter(|it| !is_of_criu(&it.argv))?;
    let ended =
        poll(&mut [PollFd::new(&container.init, PollFlags::IN)], Some(&Timespec::default()));
    (ended == Ok(0)).then(|| container.backlog.lock().push(program))
}

/// CRIU runs `tar` inside a container, through the agent's wrapper, to store and restore each tmpfs.
fn is_of_criu(argv: &[String]) -> bool {
    argv.iter().take(2).any(|it| it.ends_with("/tar"))
        && argv.windows(2).any(|pair| pair == ["--no-unquote", "--no-wildcards"])
}

impl ContainerPrograms {
    pub(super) fn collect(&self, recorder: &Recorder) {
        let now = Timestamp::now();
        let programs = self.backlog.lock().take(usize::MAX);
        recorder.add(entries(programs, now));
    }
}

/// Their ages count back from `now`.
fn entries(Programs { started, missed, .. }: Programs, now: Timestamp) -> Vec<Entry> {
    let time = |age| now.checked_sub(Duration::from_micros(age)).unwrap_or(Timestamp::MIN);
    let started = started.into_iter().map(|it| {
        let (argv, pid, parent_pid, uid, cwd) = (it.argv, it.pid, it.parent_pid, it.uid, it.cwd);
        Entry::at(time(it.age_micros), What::Program(Program { argv, pid, parent_pid, uid, cwd }))
    });
    let reason = "programs started faster than they are recorded";
    let gap =
        missed.map(|it| Entry::gap(time(it.age_micros), Share::Programs, Some(it.count), reason));
    started.chain(gap).collect()
}

impl HistoryLogs {
    /// Records the programs that a VM's agent has noted.
    pub(crate) async fn fetch_programs(&self, id: &str, agent: &Agent) {
        let Some(open) = self.get(id).filter(|open| open.is_on) else { return };
        for _ in 0..MOST_BATCHES {
            let asked_at = Timestamp::now();
            let Ok(mut programs) = agent.programs().await else { return };
            // The guest's clock is not believed, and only how long ago it says each was.
            let answered_at = asked_at + Timestamp::now().duration_since(asked_at) / 2;
            let (has_more, since) = (programs.has_more, *open.machine_since.lock());
            programs.started.truncate(MOST_IN_BATCH);
            let mut entries = entries(programs, answered_at);
            entries.retain(|entry| entry.time >= since);
            open.recorder.add(entries);
            if !has_more {
                return;
            }
        }
    }
}
