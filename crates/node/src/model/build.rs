//! What callers say about templates, builds and snapshots, and what they are told.

use std::collections::BTreeMap;

use jiff::Timestamp;
use ortet_image::{Init, Level, Recipe};
use ortet_net::Downloads;
use uuid::Uuid;

use crate::{CaptureCost, Ceiling, RuntimeName, Size, SizeRequest};

/// The tag that a reference without one means.
pub const DEFAULT_TAG: &str = "default";

/// A request for a new build of a template, which is created if its name is new.
#[derive(Clone, Debug, Default)]
pub struct NewBuild {
    /// `[team/]name[:tag]`.
    pub name: String,
    /// Further tags. With none at all, the build is tagged `default`.
    pub tags: Vec<String>,
    /// The size of its sandboxes.
    pub size: SizeRequest,
    /// The most that they may ask for.
    pub ceiling: Ceiling,
    /// Free space on its disk, in MiB.
    pub min_free_disk_mib: Option<u64>,
    /// What it is built on, and what its sandboxes run on unless they ask for another.
    pub runtime: Option<RuntimeName>,
}

/// How to make a build that was asked for earlier.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct BuildPlan {
    /// How to make the disk. Paths in it come from [`Uploads::find`](crate::Uploads::find).
    pub recipe: Recipe,
    /// Runs before RAM is captured, so that sandboxes begin with it running.
    pub start_cmd: Option<String>,
    /// Repeated until it succeeds, before RAM is captured.
    pub ready_cmd: Option<String>,
    /// What starts whenever the disk boots.
    pub init: InitPlan,
    /// How its steps download.
    pub downloads: Downloads,
    /// How the team's sandboxes from it download, unless their create says.
    pub default_downloads: Option<Downloads>,
}

/// What a request says that a template starts when it boots.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct InitPlan {
    /// Without one, it starts what its parent template does.
    pub kind: Option<Init>,
    /// Further variables for the entrypoint.
    pub env: BTreeMap<String, String>,
    /// The entrypoint's arguments, in place of the image's `CMD`. It only keeps a container alive,
    /// so without an entrypoint nothing runs.
    pub keep_alive_cmd: Option<Vec<String>>,
}

impl From<Recipe> for BuildPlan {
    fn from(recipe: Recipe) -> Self {
        Self {
            recipe,
            start_cmd: None,
            ready_cmd: None,
            init: InitPlan::default(),
            downloads: Downloads::Direct,
            default_downloads: None,
        }
    }
}

/// Where a build stands.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum BuildState {
    /// Asked for, and not yet given a plan.
    Waiting,
    /// Under way.
    Building,
    /// Sandboxes can start from it.
    Ready,
    /// Ended without a result.
    Failed,
}

/// Why a build failed.
#[derive(Clone, Debug)]
pub struct Failure {
    /// The cause, with the step's last output.
    pub message: String,
    /// `base`, `finalize` or a step's number.
    pub step: Option<String>,
    /// Present if neither the recipe nor the image was at fault.
    pub(crate) platform_cause: Option<super::PlatformCause>,
}

/// One build of a template.
#[derive(Clone, Debug)]
pub struct BuildInfo {
    /// Unique among all builds.
    pub id: Uuid,
    /// The template it belongs to.
    pub template_id: String,
    /// Where it stands.
    pub state: BuildState,
    /// Present once it has failed.
    pub failure: Option<Failure>,
    /// The tags that name it, or that will when it is ready.
    pub tags: Vec<String>,
    /// The size of its sandboxes.
    pub size: Size,
    /// The most that they may ask for.
    pub ceiling: Ceiling,
    /// Its disk's size in MiB; 0 until it is ready.
    pub disk_mib: u64,
    /// The runtime that its request named. See [`Self::default_runtime`].
    pub runtime: Option<RuntimeName>,
    /// The sandbox it was captured from, if it is a snapshot.
    pub sandbox_id: Option<String>,
    /// When it was asked for.
    pub created_at: Timestamp,
    /// When its state last changed.
    pub updated_at: Timestamp,
}

impl BuildInfo {
    /// What its sandboxes run on unless they ask for another, if that is not left to the node. A
    /// snapshot has the runtime of its sandbox.
    pub fn default_runtime(&self) -> Option<RuntimeName> {
        self.runtime.or(self.sandbox_id.as_ref().map(|_| RuntimeName::Vm))
    }
}

/// A template with all its builds.
#[derive(Clone, Debug)]
pub struct TemplateInfo {
    /// 20 characters of `[a-z0-9]`.
    pub id: String,
    /// The owner. Its full name is `<team>/<name>`.
    pub team: String,
    /// Absent for a snapshot that was given none.
    pub name: Option<String>,
    /// Whether other teams can start from it.
    pub public: bool,
    /// The teams that can even if it is not public.
    pub shared_with: Vec<String>,
    /// Whether it began as a snapshot of a sandbox.
    pub is_snapshot: bool,
    /// When it was first asked for.
    pub created_at: Timestamp,
    /// Sandboxes started from it since the node started.
    pub spawn_count: u64,
    /// The last of those starts.
    pub last_spawned_at: Option<Timestamp>,
    /// Oldest first, and never empty.
    pub builds: Vec<BuildInfo>,
}

impl TemplateInfo {
    /// The ready build tagged `default`, else the newest ready one, else the newest.
    pub fn main_build(&self) -> &BuildInfo {
        let rank = |build: &&BuildInfo| {
            let ready = build.state == BuildState::Ready;
            (ready, ready && build.tags.iter().any(|tag| tag == DEFAULT_TAG))
        };
        self.builds.iter().max_by_key(rank).expect("a template has a build")
    }
}

/// A tag and the build that it names.
#[derive(Clone, Debug)]
pub struct TagInfo {
    /// The tag.
    pub tag: String,
    /// A ready build, or one under way if the tag names no ready one yet.
    pub build_id: Uuid,
    /// When that build was asked for.
    pub created_at: Timestamp,
}

/// One line of a build's log.
#[derive(Clone, Debug)]
pub struct LogEntry {
    /// When it was written.
    pub time: Timestamp,
    /// How much it matters.
    pub level: Level,
    /// The step that wrote it.
    pub step: Option<String>,
    /// The text.
    pub message: String,
}

/// How far a long transfer has come.
#[derive(Clone, Debug)]
pub struct Progress {
    /// What is being moved.
    pub what: String,
    /// Bytes so far.
    pub done: u64,
    /// Bytes in all, if known.
    pub total: Option<u64>,
}

/// A build with a part of its log.
#[derive(Clone, Debug)]
pub struct BuildStatus {
    /// The build.
    pub build: BuildInfo,
    /// Log lines from the offset asked for.
    pub log: Vec<LogEntry>,
    /// The transfer under way.
    pub progress: Option<Progress>,
}

/// A snapshot of a sandbox.
#[derive(Clone, Debug)]
pub struct SnapshotInfo {
    /// `<team>/<name>:<build id>`, or `<template id>:default` if it was given no name. It never
    /// comes to mean another snapshot.
    pub id: String,
    /// `<team>/<name>:<tag>` for each tag that it has now. A later snapshot can take these.
    pub names: Vec<String>,
    /// The sandbox it was captured from.
    pub sandbox_id: String,
    /// When it was captured.
    pub created_at: Timestamp,
    /// What capturing it cost. Only the request that made it is told.
    pub cost: Option<CaptureCost>,
    /// Its labels, which at first are those that its sandbox had.
    pub metadata: BTreeMap<String, String>,
}
