//! Writes the log of a sandbox that exists.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};

use jiff::Timestamp;
use parking_lot::{Mutex, RwLock};
use prometheus_client::metrics::counter::Counter;

use crate::command::Unfinished;
use crate::exchange::TEXT_BYTES;
use crate::mask::Masks;
use crate::{Entry, Log, Mask, Share, SharedMask, What};

/// How much of a program's arguments is kept. The guest reads more, so that a value which this
/// cuts is still found.
const PROGRAM_BYTES: usize = 3 << 10;
/// How many commands that nobody reads are remembered, for a client that attaches to one again.
const MAX_DETACHED: usize = 64;

/// What all of a node's recorders may write, and what they have.
#[derive(Default)]
pub struct Allowance {
    /// A log that is larger than this is due to be shrunk. At twice this, it takes nothing more.
    pub log_bytes: AtomicU64,
    /// While this is set, no log takes anything.
    pub is_disk_short: AtomicBool,
    /// Entries and revisions that were written.
    pub written: Counter,
    /// Those that were not.
    pub dropped: Counter,
}

/// What a command gets unless its request says otherwise.
#[derive(Clone)]
pub struct Defaults {
    /// Its user.
    pub user: String,
    /// Its working directory.
    pub cwd: String,
}

/// Masks entries, bounds them, and writes them. No failure of this reaches a request.
pub struct Recorder {
    /// Where they go.
    pub log: Log,
    /// The values of the sandbox's variables. They are apart, so that no command's push them out.
    pub environment: RwLock<Mask>,
    /// The values of its commands' variables so far.
    pub variables: RwLock<Mask>,
    /// Absent where the host does not know them.
    pub defaults: Mutex<Option<Defaults>>,
    secrets: SharedMask,
    allowance: Arc<Allowance>,
    /// Oldest first. This is never locked by one who holds the lock of a command.
    unfinished: Mutex<Vec<Arc<Mutex<Unfinished>>>>,
    /// When the first entry was dropped that no gap stands for yet, and how many have been.
    dropped: Mutex<Option<(Timestamp, u64)>>,
    requests: AtomicU64,
}

impl Recorder {
    /// `secrets` has the values of the team's secrets.
    pub fn new(log: Log, variables: Mask, secrets: SharedMask, allowance: Arc<Allowance>) -> Self {
        let (environment, defaults, unfinished, dropped, requests) = Default::default();
        let variables = RwLock::new(variables);
        Self {
            log,
            environment,
            variables,
            defaults,
            secrets,
            allowance,
            unfinished,
            dropped,
            requests,
        }
    }

    /// Masks and bounds the texts of an entry that is no command.
    pub fn prepare(&self, entry: &mut Entry) {
        self.masked(|masks| match &mut entry.what {
            What::Program(program) => {
                program.argv = masks.clipped_all(&program.argv, PROGRAM_BYTES);
                program.cwd = program.cwd.as_ref().map(|cwd| masks.clipped(cwd, TEXT_BYTES));
            }
            What::Event(_) => masks.cover_entry(entry),
            _ => entry.texts().into_iter().for_each(|it| *it = masks.clipped(it, TEXT_BYTES)),
        });
    }

    /// Records entries that are no commands.
    pub fn add(&self, mut entries: Vec<Entry>) {
        entries.iter_mut().for_each(|entry| self.prepare(entry));
        self.write(&entries);
    }

    /// How many commands it has seen start.
    pub fn commands_started(&self) -> u64 {
        self.requests.load(Relaxed)
    }

    /// The commands that clients are reading, with what they have printed so far.
    pub fn followed(&self) -> Vec<Entry> {
        let all = self.unfinished.lock().clone();
        let entry = |it: &Arc<Mutex<Unfinished>>| {
            let unfinished = it.lock();
            (unfinished.readers > 0).then(|| self.masked(|masks| unfinished.entry(masks)))
        };
        all.iter().filter_map(entry).collect()
    }

    /// Writes what its commands have printed so far.
    pub fn save_output(&self) {
        let all = self.unfinished.lock().clone();
        for mut unfinished in all.iter().map(|it| it.lock()).filter(|it| it.has_news) {
            self.write_command(&mut unfinished);
        }
    }

    /// Shrinks the log if that is due, and says in it what has been dropped. This blocks.
    pub fn tidy(&self) -> std::io::Result<()> {
        let limit = self.allowance.log_bytes.load(Relaxed);
        if self.log.bytes() > limit {
            self.log.shrink(limit / 4 * 3)?;
        }
        let mut dropped = self.dropped.lock();
        if let Some((time, count)) = dropped.filter(|_| self.has_room()) {
            let reason = "the node had no room to record them";
            self.log.add(&[Entry::gap(time, Share::Requests, Some(count), reason)])?;
            *dropped = None;
        }
        Ok(())
    }

    /// Forgets the commands that nobody reads, whose pids may mean others from now on.
    pub fn forget_detached(&self) {
        self.unfinished.lock().retain(|it| it.lock().readers > 0);
    }

    pub(crate) fn masked<T>(&self, work: impl FnOnce(Masks<'_>) -> T) -> T {
        let (secrets, variables) = (self.secrets.read(), self.variables.read());
        let environment = self.environment.read();
        work(Masks(&[&secrets, &environment, &variables]))
    }

    pub(crate) fn follow(&self, command: &Arc<Mutex<Unfinished>>) {
        self.requests.fetch_add(1, Relaxed);
        let mut all = self.unfinished.lock();
        all.push(command.clone());
        if all.len() > MAX_DETACHED {
            let is_detached = |it: &Arc<Mutex<Unfinished>>| it.lock().readers == 0;
            let mut excess = all.iter().filter(|it| is_detached(it)).count();
            all.retain(|it| {
                let goes = excess > MAX_DETACHED && is_detached(it);
                excess -= usize::from(goes);
                !goes
            });
        }
    }

    pub(crate) fn attach(&self, pid: u32, service: Option<&str>) -> Option<Arc<Mutex<Unfinished>>> {
        let is_it = |it: &&Arc<Mutex<Unfinished>>| {
            let command = &it.lock().command;
            command.pid == Some(pid) && command.service.as_deref() == service
        };
        self.unfinished.lock().iter().rfind(is_it).inspect(|it| it.lock().readers += 1).cloned()
    }

    pub(crate) fn forget(&self, command: &Arc<Mutex<Unfinished>>) {
        self.unfinished.lock().retain(|it| !Arc::ptr_eq(it, command));
    }

    pub(crate) fn write_command(&self, unfinished: &mut Unfinished) {
        unfinished.has_news = false;
        self.write(&[self.masked(|masks| unfinished.entry(masks))]);
    }

    fn has_room(&self) -> bool {
        let Allowance { log_bytes, is_disk_short, .. } = &*self.allowance;
        !is_disk_short.load(Relaxed) && self.log.bytes() < 2 * log_bytes.load(Relaxed)
    }

    fn write(&self, entries: &[Entry]) {
        let Some(first) = entries.first() else { return };
        let count = entries.len() as u64;
        if self.has_room() && self.log.add(entries).is_ok() {
            self.allowance.written.inc_by(count);
        } else {
            self.allowance.dropped.inc_by(count);
            self.dropped.lock().get_or_insert((first.time, 0)).1 += count;
        }
    }
}
