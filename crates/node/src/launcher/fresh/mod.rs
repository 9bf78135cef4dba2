//! Fresh forks: sandboxes that begin in their parent's starting state, with some of its files.
//!
//! ```text
//!  parent ─ flush, seal ─► disks ─ disk reader ─ filter ─┐ tar
//!                                                        ▼
//!  starting state ─ restore, offline ─ empty the paths ─ unpack ─ capture ─► the children's source
//! ```
//!
//! The parent is hostile, and the starting state is trusted. The machine in the lower line is no
//! sandbox, so nobody sees it half filled, and a crash leaves only a VM that the next server kills.
//! Once it is captured, it goes on as one of the children.

mod filter;
mod links;
mod paths;

use std::io::{self, BufWriter};
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use futures_util::TryStreamExt;
use http_body_util::{BodyExt, StreamBody};
use hyper::body::Frame;
use ortet_agent_client::{Body, BoxError, Disks, full};
use ortet_diskreader::Error as ReadError;
use ortet_net::Policy;
use ortet_store::Stack;
use tokio::io::DuplexStream;
use tokio_util::io::{ReaderStream, SyncIoBridge};

use self::filter::Transfer;
use self::paths::Group;
use super::Launcher;
use crate::error::{Context, Error, Result, to_completion};
use crate::events::{Blame, Event, EventKind};
use crate::machine::{Afterwards, Capture, Launch, Machine};
use crate::meters::Operation;
use crate::model::StartingState;
use crate::model::snapshot::Snapshot;
use crate::{Fresh, RuntimeName, SandboxInfo, random};

/// How long the new machine may take to remove or to store the files of one disk.
const TRANSFER_LIMIT: Duration = Duration::from_secs(1800);
const BUFFER_BYTES: usize = 256 << 10;

/// How many paths an event names, and how much of each.
const PATHS_NAMED: usize = 5;
const PATH_CHARS_NAMED: usize = 200;

/// What the children of a fresh fork start from.
pub(super) struct FreshSource {
    pub snapshot: Snapshot,
    pub start: StartingState,
    /// For the parent's event.
    pub detail: String,
    /// The machine that the snapshot was taken of, if it can go on as a child.
    pub filled: Option<(Launch, Machine)>,
}

impl Launcher {
    pub(super) async fn fresh_source(
        self: &Arc<Self>,
        parent: Arc<SandboxInfo>,
        request: Fresh,
        runtime: RuntimeName,
    ) -> Result<FreshSource> {
        let paths = paths::checked(&request.paths)?;
        self.capacity.runtimes.check(&parent.team, runtime)?;
        let start = self.starting_state(&parent, request.start.as_deref(), runtime).await;
        let start = self.blame(&parent, start).await?;
        let from = Arc::new(start.load(&self.layers)?);
        if from.layout.config.init == ortet_image::Init::Compose {
            let why = "a fresh fork takes paths of a sandbox's own disks, and a Compose project's files \
                are in its containers; download them, and upload them to a new sandbox";
            return Err(Error::Invalid(why.into()));
        }
        // Where a boot will do, grading never depends on a capture of memory.
        let disk_only = from.memory.is_none() && from.boots_quickly();
        let groups = paths::by_disk(paths.clone(), &from.layout.mounts)?;
        // The machine is as large as a sandbox, so it counts as one of the team's.
        let lease = self.capacity.lease(&parent.team, from.layout.size)?;
        let launcher = self.clone();
        let (start, snapshot, left_out, filled) =
            to_completion(self.lifetime.tasks.track_future(async move {
                let _lease = lease;
                let egress = Policy { allow_internet: false, ..Policy::default() };
                let id = format!("i{}", random::id());
                let mut launch =
                    Launch { id, egress, ..Launch::sandbox(&parent, Operation::Fresh) };
                // The children mount the others, once the paths have been replaced.
                launch.volumes.retain(|volume| from.volumes_in_memory().contains(volume));
                let started = launcher.start_machine(&parent.team, start, from, &mut launch).await;
                let (start, mut machine) = launcher.blame(&parent, started).await?;
                let fill = launcher.fill(&mut machine, &parent, groups, disk_only);
                let filled = launcher.lifetime.stopping.run_until_cancelled(fill).await;
                let machine = if matches!(filled, Some(Ok(_))) && machine.wait_for_claim() {
                    Some((launch, machine))
                } else {
                    machine.stop().await;
                    None
                };
                let (snapshot, left_out) =
                    launcher.blame(&parent, filled.ok_or(Error::ShuttingDown)?).await?;
                Ok((start, snapshot, left_out, machine))
            }))
            .await?;
        let mut detail = format!("fresh from {} with {}", start.name, some_of(&paths));
        if !left_out.is_empty() {
            detail += &format!(", without the links and special files {}", some_of(&left_out));
        }
        Ok(FreshSource { snapshot, start, detail, filled })
    }

    /// Gives the machine the parent's files, and captures it. Also gives the paths left out.
    async fn fill(
        &self,
        machine: &mut Machine,
        parent: &SandboxInfo,
        groups: Vec<Group>,
        disk_only: bool,
    ) -> Result<(Snapshot, Vec<PathBuf>), Failure> {
        let capture = |disk_only, afterwards| Capture {
            operation: Operation::Fresh,
            ..Capture::of_builder(disk_only, afterwards)
        };
        let mounted = machine.ask("list its mounts", machine.agent().mount_points()).await?;
        groups.iter().try_for_each(|group| group.check_is_on_its_disk(&mounted))?;
        // Some of what the starting state holds may be only in its RAM so far.
        let start = machine.capture(capture(true, Afterwards::Run));
        let theirs = self.sandboxes.capture_disks(&parent.team, &parent.id, Operation::Fresh);
        let (start, theirs) = tokio::join!(start, theirs);
        let (theirs, start) = (theirs.map_err(Failure::Recorded)?, start?.snapshot);
        let mut stopwatch = self.meters.stopwatch(Operation::Fresh);
        let mut left_out = Vec::new();
        for group in groups {
            let disks = (group.disk_in(&start)?, group.disk_in(&theirs)?);
            left_out.extend(self.take(machine, group, disks).await?);
        }
        stopwatch.lap("take");
        Ok((machine.capture(capture(disk_only, Afterwards::Hold)).await?.snapshot, left_out))
    }

    /// Replaces the paths of one disk.
    async fn take(
        &self,
        machine: &Machine,
        group: Group,
        (start, parent): (Stack, Stack),
    ) -> Result<Vec<PathBuf>, Failure> {
        let (readers, layers) = (&self.disk_readers, self.layers.clone());
        let disks = if group.is_on_root_disk() { Disks::Root } else { Disks::Drives };
        let turn = readers.turns.clone().acquire_owned().await.doing("wait for a disk reader")?;
        let program = readers.program;
        let (transfer, removals) = on_thread(move || {
            let transfer = Transfer::open(program, &layers, group, &start, &parent)?;
            transfer.removals().map(|removals| (transfer, removals))
        })
        .await?;
        let remove = machine.agent().remove_from(disks, full(removals));
        machine.within(TRANSFER_LIMIT, "empty the paths", remove).await?;

        let (ours, theirs) = tokio::io::duplex(BUFFER_BYTES);
        let mut to = BufWriter::with_capacity(BUFFER_BYTES, SyncIoBridge::new(ours));
        let produce = async {
            // The stream outlives the thread, so a failure here is seen before the guest's that
            // would follow from it.
            let (written, _to) = on_thread(move || {
                let _turn = turn;
                let written = transfer.write(&mut to);
                Ok((written, to.into_parts().0))
            })
            .await?;
            match written {
                // The guest has stopped reading, and says why.
                Err(Failure::Stream) => Ok(None),
                written => written.map(Some),
            }
        };
        let unpack = machine.agent().copy_to(disks, body_of(theirs));
        let consume = async {
            let unpacked = machine.within(TRANSFER_LIMIT, "store them", unpack).await;
            unpacked.map_err(|error| match error {
                // It has answered until now, so the cause is in the files: they may not fit.
                Error::GuestUnresponsive(why) => Failure::Parent(why),
                error => Failure::Other(error),
            })
        };
        tokio::try_join!(biased; produce, consume)?.0.ok_or(Failure::Stream)
    }

    /// Records whose doing a failure was, so that an agent cannot dodge its grade unseen.
    async fn blame<T>(
        &self,
        parent: &SandboxInfo,
        outcome: Result<T, impl Into<Failure>>,
    ) -> Result<T> {
        let failure = match outcome {
            Ok(value) => return Ok(value),
            Err(failure) => failure.into(),
        };
        let error = match failure {
            Failure::Recorded(error) => return Err(error),
            Failure::Parent(why) => {
                let why = format!("cannot take the files of sandbox {:?}: {why}", parent.id);
                self.journal
                    .note(parent, Event::now(EventKind::GuestError, Blame::Guest, &why))
                    .await;
                return Err(Error::Conflict(why));
            }
            // This is about the new machine, so it does not show that the parent did anything.
            Failure::Other(Error::GuestUnresponsive(why)) => unknown_cause(&why),
            Failure::Stream => unknown_cause("the guest stopped reading the files"),
            Failure::Other(error) => error,
        };
        self.journal.note_failure(parent, "a fresh fork", &error).await;
        Err(error)
    }
}

pub(super) fn unknown_cause(why: &str) -> Error {
    let message = format!("the starting state failed: {why}");
    Error::Machine { kind: EventKind::GuestError, blame: Blame::Unknown, message }
}

/// Why files could not be taken.
enum Failure {
    /// The parent's disk is damaged, or holds too much.
    Parent(String),
    /// The new machine has stopped reading them.
    Stream,
    /// The parent has its event already.
    Recorded(Error),
    Other(Error),
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        Self::Other(error)
    }
}

impl From<ReadError> for Failure {
    fn from(error: ReadError) -> Self {
        match error {
            ReadError::Disk(why) => Self::Parent(why),
            ReadError::Output(error) if error.kind() == io::ErrorKind::BrokenPipe => Self::Stream,
            error => Self::Other(Error::Platform(error.to_string())),
        }
    }
}

async fn on_thread<T: Send + 'static>(
    work: impl FnOnce() -> Result<T, Failure> + Send + 'static,
) -> Result<T, Failure> {
    tokio::task::spawn_blocking(work).await.doing("read a disk")?
}

fn body_of(stream: DuplexStream) -> Body {
    let chunks = ReaderStream::with_capacity(stream, BUFFER_BYTES);
    StreamBody::new(chunks.map_ok(Frame::data).map_err(BoxError::from)).boxed_unsync()
}

fn some_of(paths: &[PathBuf]) -> String {
    // The parent chose some of these names, so they are escaped.
    let name = |path: &PathBuf| format!("{path:?}").chars().take(PATH_CHARS_NAMED).collect();
    let named = paths.iter().take(PATHS_NAMED).map(name).collect::<Vec<String>>().join(", ");
    match paths.len() {
        0 => "no files".into(),
        1..=PATHS_NAMED => named,
        count => format!("{named} and {} more", count - PATHS_NAMED),
    }
}
