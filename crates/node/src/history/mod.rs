//! The node's logs of what was done in its sandboxes. The crate [`ortet_history`] writes and reads them.
//!
//! ```text
//!  history/<sandbox id>   one log for each sandbox that the node has, has had, or descends from
//!  history/index.db       those that it no longer has: to list them, and to delete them in time
//! ```
//!
//! Nothing here can fail a sandbox or a request into one, and nothing here holds a layer.

mod connections;
mod index;
mod programs;
mod reading;
mod sharing;
mod upkeep;

use std::collections::HashMap;
use std::fs::DirBuilder;
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};

use jiff::Timestamp;
use ortet_history::{Allowance, Defaults, Entry, Log, Mask, Point, Recorder, Share, Summary, What};
use ortet_net::ConnectionLog;
use parking_lot::{Mutex, RwLock};

use self::connections::Connections;
use self::index::Index;
pub use self::index::{EndedQuery, EndedSandbox};
use self::programs::{ContainerPrograms, Containers};
use self::sharing::Sharing;
use crate::HistoryConfig;
use crate::capacity::Capacity;
use crate::model::SandboxInfo;
use crate::model::snapshot::MIB;
use crate::records::Records;
use crate::repository::RepositoryClient;
use crate::secrets::Secrets;

/// The label whose value `off` switches a sandbox's history off.
pub const HISTORY_KEY: &str = "ortet.history";

/// What the logs are handed.
pub(crate) struct LogServices {
    pub node_id: String,
    pub config: HistoryConfig,
    pub records: Records,
    pub repository: Option<RepositoryClient>,
    pub secrets: Arc<Secrets>,
    pub capacity: Arc<Capacity>,
}

/// All logs of a node.
pub(crate) struct HistoryLogs {
    services: LogServices,
    folder: PathBuf,
    index: Index,
    /// The node's sandboxes, and for a moment those that have just ended or left.
    open: RwLock<HashMap<String, Arc<OpenLog>>>,
    allowance: Arc<Allowance>,
    containers: Containers,
    sharing: Sharing,
    /// The size of the logs that are open, and of the others.
    open_bytes: AtomicU64,
    closed_bytes: AtomicU64,
}

struct OpenLog {
    team: String,
    recorder: Arc<Recorder>,
    /// If not, it gets only the sandbox's summary and events.
    is_on: bool,
    has_left: AtomicBool,
    /// Present once the sandbox has ended or left.
    last_summary: Mutex<Option<Summary>>,
    /// Programs from before this were started on the machine that the present one was captured from.
    machine_since: Mutex<Timestamp>,
    connections: Mutex<Connections>,
    programs: Mutex<Option<Arc<ContainerPrograms>>>,
}

/// The machine that a sandbox runs on, as far as its history is concerned.
pub(crate) struct MachineFacts {
    pub defaults: Option<Defaults>,
    pub connections: Arc<ConnectionLog>,
    /// For a container: the host's pid of its first process, and the host's uid of its root.
    pub container: Option<(u32, u32)>,
    /// Whether it ran before this server did.
    pub is_adopted: bool,
}

impl OpenLog {
    /// Records the connections and programs that the host has seen since the last call.
    fn collect(&self) {
        self.connections.lock().collect(&self.recorder);
        let programs = self.programs.lock().clone();
        programs.inspect(|programs| programs.collect(&self.recorder));
    }
}

impl HistoryLogs {
    pub(crate) fn open(data_dir: &Path, services: LogServices) -> Arc<Self> {
        let folder = data_dir.join("history");
        // A full disk must not keep the node from starting.
        if let Err(error) = DirBuilder::new().recursive(true).mode(0o700).create(&folder) {
            tracing::warn!(%error, "cannot make the folder for histories");
        }
        let log_bytes = (services.config.sandbox_mb * MIB).into();
        Arc::new(Self {
            index: Index::open(folder.join("index.db")),
            folder,
            services,
            open: RwLock::default(),
            allowance: Arc::new(Allowance { log_bytes, ..Allowance::default() }),
            containers: Containers::default(),
            sharing: Sharing::default(),
            open_bytes: AtomicU64::default(),
            closed_bytes: AtomicU64::default(),
        })
    }

    fn get(&self, id: &str) -> Option<Arc<OpenLog>> {
        self.open.read().get(id).cloned()
    }

    /// Does `work` on a sandbox's log, open or not.
    fn with_log<T>(&self, id: &str, work: impl FnOnce(&Log) -> T) -> T {
        match self.get(id) {
            Some(open) => work(&open.recorder.log),
            None => work(&Log::at(self.folder.join(id))),
        }
    }

    /// Where a sandbox's requests are recorded, unless they are not.
    pub(crate) fn recorder(&self, id: &str) -> Option<Arc<Recorder>> {
        let open = self.get(id).filter(|open| open.is_on)?;
        self.services.secrets.keep_mask_fresh(&open.team);
        Some(open.recorder.clone())
    }

    /// Opens the log of a new sandbox, which continues the history `from`.
    pub(crate) fn begin(&self, info: &SandboxInfo, from: Option<Point>) {
        // Its processes may still have the values that it was given others for.
        let parent = from.as_ref().and_then(|from| self.get(&from.sandbox));
        let Some(open) = self.open_log(info, parent.as_deref()) else { return };
        let begins_at = from.filter(|_| open.is_on);
        if begins_at.as_ref().is_some_and(|from| self.get(&from.sandbox).is_none()) {
            self.fetch_soon(info);
        }
        write_summary(&open, &Summary { begins_at, ..self.summary(info) });
    }

    /// Opens the log of a sandbox that the last server had, or that has come from another node.
    pub(crate) fn take_up(&self, info: &SandboxInfo) {
        if self.get(&info.id).is_some_and(|open| open.last_summary.lock().is_none()) {
            return;
        }
        let Some(open) = self.open_log(info, None) else { return };
        if info.moves > 0 {
            self.index.remove(&info.id);
            self.fetch_soon(info);
        }
        if info.moves > 0 || open.recorder.log.bytes() == 0 {
            write_summary(&open, &self.summary(info));
        }
    }

    fn open_log(&self, info: &SandboxInfo, parent: Option<&OpenLog>) -> Option<Arc<OpenLog>> {
        if !self.services.config.enabled {
            return None;
        }
        let mut environment: Mask =
            parent.map(|it| it.recorder.environment.read().clone()).unwrap_or_default();
        let variables = parent.map(|it| it.recorder.variables.read().clone()).unwrap_or_default();
        environment.add_variables(&info.settings.env);
        let (log, secrets) =
            (Log::at(self.folder.join(&info.id)), self.services.secrets.mask(&info.team));
        let open = Arc::new(OpenLog {
            team: info.team.clone(),
            recorder: Arc::new(Recorder::new(log, variables, secrets, self.allowance.clone())),
            is_on: info.settings.metadata.get(HISTORY_KEY).is_none_or(|value| value != "off"),
            has_left: AtomicBool::default(),
            last_summary: Mutex::default(),
            machine_since: Mutex::default(),
            connections: Mutex::default(),
            programs: Mutex::default(),
        });
        *open.recorder.environment.write() = environment;
        self.open.write().insert(info.id.clone(), open.clone());
        Some(open)
    }

    /// Says that a sandbox runs on another machine from now on, or on none.
    pub(crate) fn set_machine(&self, info: &SandboxInfo, machine: Option<MachineFacts>) {
        let Some(open) = self.get(&info.id).filter(|open| open.is_on) else { return };
        open.collect();
        let (now, recorder) = (Timestamp::now(), &open.recorder);
        let mut programs = None;
        if let Some(machine) = &machine {
            self.services.secrets.keep_mask_fresh(&info.team);
            recorder.environment.write().add_variables(&info.settings.env);
            recorder.defaults.lock().clone_from(&machine.defaults);
            *open.machine_since.lock() = if machine.is_adopted { info.started_at } else { now };
            match machine.container.map(|container| self.containers.watch(container)) {
                Some(Ok(watched)) => programs = Some(watched),
                Some(Err(why)) => recorder.add(vec![Entry::gap(now, Share::Programs, None, &why)]),
                None => {}
            }
        }
        open.connections.lock().follow(machine.map(|machine| machine.connections));
        let earlier = std::mem::replace(&mut *open.programs.lock(), programs);
        earlier.inspect(|earlier| self.containers.unwatch(earlier));
    }

    /// Notes that a sandbox's labels have changed.
    pub(crate) fn describe(&self, info: &SandboxInfo) {
        self.get(&info.id).inspect(|open| write_summary(open, &self.summary(info)));
    }

    /// Notes that at `time`, which is that of the event, a sandbox went back to the point `to`.
    pub(crate) fn roll_back(&self, id: &str, time: Timestamp, to: Option<Point>) {
        let Some(open) = self.get(id).filter(|open| open.is_on) else { return };
        // An imported snapshot continues no history, so nothing earlier lasts.
        let to = to.unwrap_or(Point { sandbox: id.into(), until: Timestamp::UNIX_EPOCH });
        open.recorder.forget_detached();
        open.recorder.add(vec![Entry::at(time, What::Rollback(to))]);
    }

    /// Says that the sandbox's end here, which comes next, is only a move to another node.
    pub(crate) fn leave(&self, id: &str) {
        self.get(id).inspect(|open| open.has_left.store(true, Relaxed));
    }

    /// From now on the sandbox is among those that have ended.
    pub(crate) fn end(&self, info: &SandboxInfo) {
        self.take_up(info);
        self.set_machine(info, None);
        let Some(open) = self.get(&info.id) else { return };
        let has_left = open.has_left.load(Relaxed);
        let ended_at = (!has_left).then(Timestamp::now);
        let summary = Summary { has_left, ended_at, ..self.summary(info) };
        write_summary(&open, &summary);
        self.index.add(&summary, !has_left, None);
        *open.last_summary.lock() = Some(summary);
    }

    fn summary(&self, info: &SandboxInfo) -> Summary {
        Summary {
            id: info.id.clone(),
            team: info.team.clone(),
            node: self.services.node_id.clone(),
            written_at: Timestamp::now(),
            moves: info.moves,
            has_left: false,
            begins_at: None,
            ancestors: info.ancestors.clone(),
            template_id: info.template_id.clone(),
            alias: info.alias.clone(),
            runtime: <&str>::from(info.runtime).into(),
            vcpus: info.size.vcpus,
            memory_mib: info.size.memory_mib,
            disk_mib: info.disk_mib,
            started_at: info.started_at,
            ended_at: None,
            metadata: info.settings.metadata.clone(),
        }
    }
}

fn write_summary(open: &OpenLog, summary: &Summary) {
    if let Err(error) = open.recorder.log.describe(summary) {
        tracing::warn!(sandbox = summary.id, %error, "cannot write a sandbox's history");
    }
}
