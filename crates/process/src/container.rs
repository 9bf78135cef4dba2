//! One running container.

use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use futures_util::future::BoxFuture;
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;
use tokio::sync::Mutex;

use crate::capture::Capture;
use crate::cgroup::Cgroup;
use crate::containers::Host;
use crate::disk::Mounted;
use crate::error::{Context, Error, Result, blocking};
use crate::launcher::open_process;
use crate::{Dump, Record, Volume};

/// A container's exit is blamed on a lack of memory only if it ran out about this recently.
const MEMORY_WATCH: Duration = Duration::from_secs(5);

/// How a container ended. Nothing in a container can kill its PID 1 but a lack of memory.
#[derive(Clone, Debug)]
pub struct Exit {
    /// Whether it had just run into its own limit on memory.
    pub out_of_memory: bool,
    /// The cause, as a message.
    pub detail: String,
}

impl Exit {
    pub(crate) fn unseen() -> Self {
        Self { out_of_memory: false, detail: "the sandbox ended while no server ran".into() }
    }

    fn seen(out_of_memory: bool) -> Self {
        let detail = match out_of_memory {
            true => "the sandbox ran out of memory, with no command left to kill",
            false => "the sandbox's first process ended, or was killed from outside",
        };
        Self { out_of_memory, detail: detail.into() }
    }
}

/// The host's resources that a container uses. Dropping this ends the container.
pub(crate) struct HostResources {
    cgroup: Option<Cgroup>,
    pub(crate) disks: Vec<Mounted>,
}

impl HostResources {
    pub(crate) fn new(cgroup: Cgroup, disks: Vec<Mounted>) -> Self {
        Self { cgroup: Some(cgroup), disks }
    }

    /// This blocks.
    pub(crate) fn end(&mut self) {
        self.disks.iter().for_each(Mounted::abandon);
        self.end_processes();
        self.disks.clear();
    }

    fn end_processes(&mut self) {
        let Some(cgroup) = self.cgroup.take() else { return };
        cgroup.kill();
        if let Err(error) = cgroup.await_empty().and_then(|()| cgroup.remove()) {
            tracing::warn!(cgroup = %cgroup.v2.display(), %error, "cannot end a container");
        }
    }
}

impl Drop for HostResources {
    fn drop(&mut self) {
        self.end();
    }
}

/// Changed only on threads that may block, by one call at a time.
pub(crate) struct State {
    pub(crate) host: Arc<Host>,
    pub(crate) record: Record,
    // Declared before `resources`: no process ends while CRIU still traces it.
    pub(crate) capture: Capture,
    pub(crate) resources: HostResources,
}

struct Init {
    process: AsyncFd<OwnedFd>,
    cgroup: Cgroup,
    /// How often it had run out of memory a while ago.
    earlier_oom_count: AtomicU64,
}

/// Dropping a container kills it.
pub struct Container {
    record: Record,
    init: Arc<Init>,
    /// Taken when it is dropped.
    state: Option<Arc<Mutex<State>>>,
}

impl Container {
    pub(crate) fn new(host: Arc<Host>, resources: HostResources, record: Record) -> Result<Self> {
        // SAFETY: an OwnedFd is open, and stays the same, for as long as the AsyncFd owns it.
        let watch = |fd| Ok(unsafe { AsyncFd::register_with_interest(fd, Interest::READABLE) }?);
        let process = open_process(record.pid).and_then(watch).doing("watch the sandbox")?;
        let earlier_oom_count = record.cgroup.times_out_of_memory().into();
        let init = Arc::new(Init { process, cgroup: record.cgroup.clone(), earlier_oom_count });
        let state = State { host, record: record.clone(), capture: Capture::default(), resources };
        Ok(Self { record, init, state: Some(Arc::new(Mutex::new(state))) })
    }

    /// Runs `work` on the container's state. Calls take effect in order, even those that their
    /// callers have cancelled.
    async fn with<T: Send + 'static>(
        &mut self,
        work: impl FnOnce(&mut State) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let Some(state) = self.state.clone() else { unreachable!("it has not been dropped") };
        let mut state = state.lock_owned().await;
        let outcome = blocking(move || work(&mut state)).await;
        match outcome {
            Err(_) if !self.record.cgroup.members().contains(&self.record.pid) => {
                Err(Error::Ended(self.init.exit()))
            }
            outcome => outcome,
        }
    }

    /// Adds a volume while it runs. [`Error::Unclear`] says why it cannot have that mount.
    pub async fn mount(&mut self, volume: Volume) -> Result<()> {
        self.record = self.with(|state| state.mount(volume).map(|()| state.record.clone())).await?;
        Ok(())
    }

    /// Stops all its processes, the agent too, in such a way that none can notice.
    pub async fn freeze(&mut self) -> Result<()> {
        self.with(State::freeze).await
    }

    /// Like [`Self::freeze`], but the container stays frozen even if a process may notice.
    pub async fn freeze_anyway(&mut self) -> Result<()> {
        self.with(State::freeze_anyway).await
    }

    /// Copies its frozen processes. The disks must be cut before the thaw.
    pub async fn dump(&mut self) -> Result<Dump> {
        self.with(State::dump).await
    }

    /// The time until one of its processes will run by itself, which may be [`Duration::MAX`].
    /// `None` if one is at work, or if that is not known. It is frozen for a moment to find out.
    pub async fn idle_time(&mut self) -> Result<Option<Duration>> {
        self.with(State::look_for_idleness).await
    }

    /// The same from the moment of its freeze, between a dump and the thaw.
    pub async fn idle_time_in_dump(&mut self) -> Result<Option<Duration>> {
        self.with(|state| Ok(state.idle_time_in_dump())).await
    }

    /// Flushes its disks, and has their writers wait. This needs nothing of the container.
    pub async fn hold_disks(&mut self) -> Result<()> {
        self.with(State::hold_disks).await
    }

    /// Lets it run on, whatever has been frozen or held.
    pub async fn thaw(&mut self) -> Result<()> {
        self.with(State::thaw).await
    }

    /// Ends it, and drops what it has not written yet.
    pub async fn kill(&mut self) {
        self.end(HostResources::end).await;
    }

    /// Ends it, and writes all that it has cached to its disks.
    pub async fn kill_and_flush(&mut self) {
        self.end(|resources| {
            resources.disks.iter().for_each(|disk| drop(disk.release()));
            resources.end_processes();
            // Unmounting alone would do, but a process that has not ended yet would put that off.
            for disk in resources.disks.drain(..) {
                if let Err(error) = disk.hold().and(disk.release()) {
                    tracing::warn!(%error, "cannot flush the disk of a sandbox that has ended");
                }
            }
        })
        .await;
    }

    async fn end(&mut self, how: fn(&mut HostResources)) {
        self.record.kill();
        let end = move |state: &mut State| {
            state.capture = Capture::default();
            how(&mut state.resources);
            Ok(())
        };
        // Its only error is a panic, which has been logged.
        let _ = self.with(end).await;
    }

    /// Resolves once it has ended.
    pub fn exited(&self) -> BoxFuture<'static, Exit> {
        let init = self.init.clone();
        Box::pin(async move {
            let mut seen = None;
            while tokio::time::timeout(MEMORY_WATCH, init.process.readable()).await.is_err() {
                let earlier = seen.replace(init.cgroup.times_out_of_memory());
                init.earlier_oom_count.fetch_max(earlier.unwrap_or(0), Relaxed);
            }
            init.exit()
        })
    }

    /// The record by which a later server finds the container.
    pub fn record(&self) -> Record {
        self.record.clone()
    }

    /// Leaves it running, for the next server to adopt.
    pub fn detach(mut self) {
        let Some(state) = self.state.take() else { return };
        match state.try_lock() {
            Ok(mut state) => {
                state.resources.cgroup = None;
                state.resources.disks.clear();
            }
            // A cancelled call is still running, and would end the container afterwards.
            Err(_) => std::mem::forget(state.clone()),
        };
    }
}

impl Init {
    fn exit(&self) -> Exit {
        Exit::seen(self.cgroup.times_out_of_memory() > self.earlier_oom_count.load(Relaxed))
    }
}

impl Drop for Container {
    fn drop(&mut self) {
        let Some(state) = self.state.take() else { return };
        self.record.kill();
        // Unmounting waits for the storage daemon.
        if let Ok(runtime) = tokio::runtime::Handle::try_current() {
            runtime.spawn_blocking(move || drop(state));
        }
    }
}
