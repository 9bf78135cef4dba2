//! The seam between a sandbox's lifecycle and what runs it.
//!
//! A [`Runtime`] starts or adopts an [`Instance`] on disks that the storage daemon serves. The
//! [machine](crate::machine) around the instance owns those disks, stores captures as layers and
//! talks to the agent, in the same way under every runtime.
//!
//! ```text
//!             own images ─ network ─ start                    adopt
//!                                      └───────► Instance ◄─────┘
//!  a capture:  copy ahead ─ freeze ─ copy ─ resume, thaw ─ (the machine stores it) ─ commit
//!  a wait:     suspend ─ resume
//!  the end:    kill, or exited, or detach
//! ```

mod all;
mod ended;
#[cfg(test)]
pub(crate) mod fake;
mod idle;
mod process;
mod vm;

use std::any::Any;
use std::collections::HashMap;
use std::ffi::OsString;
use std::io;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use futures_util::future::BoxFuture;
use ortet_agent_client::{Agent, Dial, Idle, Metrics};
use ortet_blockd::{Holding, RamLayout, Sharing};
use ortet_net::{Policy, SandboxNet};
pub(crate) use ortet_process::Volume as SharedFolder;
use ortet_store::Stack;
use ortet_vmm::{Fingerprint, RateLimit};
use tokio::net::TcpStream;

pub(crate) use self::all::{Dependencies, Runtimes};
pub(crate) use self::idle::IdleCopy;
use crate::Size;
use crate::error::Result;
use crate::events::Event;
use crate::model::snapshot::{Capturer, Origin, Pages, Snapshot};
use crate::records::InstanceRecord;

/// A smaller file cache is not worth dropping.
const LARGE_CACHE_BYTES: u64 = 64 << 20;

/// One way to run sandboxes.
#[async_trait]
pub(crate) trait Runtime: Send + Sync {
    /// Changes when what a new sandbox boots with does: the agent, and the kernel if it has one.
    fn guest_id(&self) -> &str;

    /// What would capture the memory of a sandbox that booted now.
    fn capturer(&self) -> Capturer;

    /// The classes of memory that it can restore.
    fn classes(&self) -> Vec<String>;

    /// What would restore memory that `made_by` has captured, or why nothing here can.
    fn restorer(&self, made_by: &Capturer) -> Result<Capturer, String>;

    /// The VMM that its guests boot on, if they have one.
    fn vmm(&self) -> Option<&Fingerprint> {
        None
    }

    /// The module disk that its guests boot with, if they have one.
    fn modules(&self) -> Option<&Stack> {
        None
    }

    /// Whether [`Self::advance_clocks`] knows the states that `made_by` gives.
    fn can_advance_clocks(&self, _made_by: &Capturer) -> bool {
        true
    }

    /// The state that a copy of an idle guest would have had `time` later. This blocks.
    fn advance_clocks(
        &self,
        guest: (&Capturer, Size),
        state: Vec<u8>,
        time: Duration,
    ) -> Option<Vec<u8>>;

    /// What has to be open beside the disks of `from`, for it to start.
    fn own_images(&self, from: &Snapshot) -> OwnImages<Stack>;

    /// How the RAM image of `from` may share pages with other images, if instances map it.
    fn ram_sharing(&self, _from: &Snapshot) -> Option<Sharing> {
        None
    }

    /// Makes the network that an instance is started in.
    async fn network(&self, holder: &str, egress: &Policy) -> ortet_net::Result<SandboxNet>;

    /// The way to the agent of the instance in `net`.
    fn dial(&self, net: &Arc<SandboxNet>) -> Arc<dyn Dial> {
        Arc::new(AgentLink(net.clone()))
    }

    /// Restores the snapshot's memory, or boots its disks if it has none. Giving up kills what has
    /// been started.
    async fn start(&self, spec: Spec<'_>) -> Result<Started>;

    /// Takes over an instance that an earlier server left, even if it has ended since. It may be
    /// suspended, until [`Instance::resume`].
    async fn adopt(
        &self,
        record: &InstanceRecord,
        holding: &Holding,
        egress: &Policy,
    ) -> Result<(Started, Arc<SandboxNet>)>;

    /// Kills its instances other than `keep`, and removes what they have left. This blocks.
    fn reap(&self, keep: &[InstanceRecord]) -> Result<()>;
}

/// The images that an instance needs beside its snapshot's disks: as stacks, or as open paths.
pub(crate) struct OwnImages<T> {
    pub ram: Option<T>,
    pub modules: Option<T>,
}

/// An instance to start.
pub(crate) struct Spec<'a> {
    /// Names it on the host.
    pub holder: &'a str,
    pub from: &'a Snapshot,
    /// What its memory depends on from now on.
    pub origin: &'a Origin,
    /// One for each of the snapshot's disks.
    pub disks: Vec<PathBuf>,
    pub own: OwnImages<PathBuf>,
    /// What to map over its RAM image.
    pub ram_layout: RamLayout,
    /// The volumes that the snapshot's memory has mounted.
    pub volumes: Vec<SharedFolder>,
    pub net: Arc<SandboxNet>,
    pub disk_limit: Option<RateLimit>,
}

pub(crate) struct Started {
    pub instance: Box<dyn Instance>,
    /// Whether nothing in it runs, not even the agent, until [`Instance::resume`].
    pub suspended: bool,
}

/// What a capture takes.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Scope {
    Disks,
    DisksAndMemory,
}

/// A call to the agent, which the machine waits for no longer than a guest deserves.
pub(crate) type AgentCall = BoxFuture<'static, ortet_agent_client::Result<()>>;

/// One running sandbox. Dropping it kills it; [`detach`](Self::detach) does not.
#[async_trait]
pub(crate) trait Instance: Send + Sync {
    /// Waits for the agent after a boot, unless [`Runtime::start`] has.
    fn booted(&self, _: &Agent) -> AgentCall {
        Box::pin(std::future::ready(Ok(())))
    }

    /// Tells a restored kernel the size of the root disk that has taken the place of its own.
    async fn announce_root_size(&mut self, _bytes: u64) -> Result<()> {
        Ok(())
    }

    /// Whether it takes a volume through [`Self::mount_folder`]. If not, its agent mounts volumes.
    fn mounts_folders(&self) -> bool {
        false
    }

    /// Adds a folder of the host's while it runs.
    async fn mount_folder(&mut self, _: SharedFolder) -> Result<()> {
        Ok(())
    }

    /// Copies what memory it can while the guest runs. After an error, resume it. If the result
    /// has a bulk, store that and call this again with the result.
    async fn copy_ahead(&mut self, so_far: HeadStart) -> Result<HeadStart> {
        Ok(so_far)
    }

    /// The guest's own part in keeping still for a capture, if it has one. Follow it with
    /// [`Self::thaw`] even if it fails.
    fn freeze(&self, _: &Agent, _: Scope) -> AgentCall {
        Box::pin(std::future::ready(Ok(())))
    }

    /// Undoes [`Self::freeze`], once the instance is resumed.
    fn thaw(&self, _: &Agent, _: Scope) -> AgentCall {
        Box::pin(std::future::ready(Ok(())))
    }

    /// Stops it, and awaits `cut` at the moment that the disks are to show. With a head start, its
    /// memory of that moment is copied too. Resume it or kill it afterwards, even after an error.
    async fn copy(
        &mut self,
        head_start: Option<HeadStart>,
        cut: BoxFuture<'_, Result<()>>,
    ) -> Result<Option<Copied>>;

    /// `None` if it is at work, or if it is not known when it next will be. It runs on.
    async fn idleness(&mut self, _: &Agent) -> Option<Idle> {
        None
    }

    /// Follows a [`Self::copy`] of the memory of an idle instance. `None` if that shows otherwise.
    async fn idle_copy(&mut self) -> Option<IdleCopy> {
        None
    }

    /// Whether every copy that it makes can be restored. If not, each is tried before it is kept.
    fn restores_all_it_captures(&self) -> bool {
        true
    }

    /// Notes that the last copy is stored. Until then, the next one holds its pages too.
    fn commit(&mut self) {}

    /// Stops everything in it, whatever it is doing. This also ends a [`Self::copy`].
    async fn suspend(&mut self) -> Result<()>;

    /// Undoes [`Self::suspend`] and [`Self::copy`]. It does no harm to one that runs.
    async fn resume(&mut self) -> Result<()>;

    /// Returns when it is gone. What it had not written to its disks is dropped.
    async fn kill(&mut self);

    /// The same, but whatever can still reach its disks does.
    async fn kill_and_flush(&mut self) {
        self.kill().await;
    }

    /// Completes when it ends, with the cause and whose doing that was.
    fn exited(&self) -> BoxFuture<'static, Event>;

    /// What [`Runtime::adopt`] needs.
    fn record(&self) -> InstanceRecord;

    fn probe(&self) -> Box<dyn Probe>;

    /// Lets go of it, and leaves it as it is.
    fn detach(self: Box<Self>);
}

/// What the host's kernel knows about an instance, for those who do not own it.
pub(crate) trait Probe: Send + Sync {
    /// Kills it, whatever its owner is waiting for.
    fn kill(&self);

    /// Memory that it shares with no other instance.
    fn private_bytes(&self) -> u64;

    /// Its threads that count in the host's load, but wait only for the instance's own CPUs.
    fn surplus_threads(&self) -> usize {
        0
    }

    /// If it shares the host's kernel: the pid of its first process, and the uid of its root.
    fn container(&self) -> Option<(u32, u32)> {
        None
    }

    /// Has an idle guest give back memory, if that would help the host.
    fn reclaim(&self, _: &Agent, _: &Metrics, _: Depth) -> AgentCall {
        Box::pin(std::future::ready(Ok(())))
    }

    /// Whether something other than the node has stopped it. `held` says whether the node has.
    fn is_stopped_from_outside(&self, held: bool) -> bool;

    /// How long each thread that an answer of its agent needs has waited for a host CPU, by its id.
    fn time_starved(&self) -> HashMap<OsString, Duration>;
}

/// How much an idle guest gives back.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Depth {
    /// The file cache that it is least likely to need.
    Cache,
    /// Also what makes its next command faster.
    Thorough,
}

/// Memory that was copied before a capture. Dropping it frees the copy.
#[derive(Default)]
pub(crate) struct HeadStart {
    /// How long the guest was stopped for it.
    pub stopped: Duration,
    /// Pages that are read straight from the running guest. The capture is laid over them.
    pub bulk: Option<Box<dyn Pages>>,
    /// Only the instance that made it knows its type.
    copy: Option<Box<dyn Any + Send>>,
}

/// An instance's memory, on its way to becoming a layer.
pub(crate) struct Copied {
    /// A few bytes that only the runtime can read, and that a restore gets back.
    pub state: Vec<u8>,
    pub pages: Arc<dyn Pages>,
}

struct AgentLink(Arc<SandboxNet>);

#[async_trait]
impl Dial for AgentLink {
    async fn dial(&self, port: u16) -> io::Result<TcpStream> {
        self.0.connect_agent(port).await
    }
}
