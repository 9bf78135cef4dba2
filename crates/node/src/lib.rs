//! The lifecycle of sandboxes and templates on one machine.
//!
//! A node is a set of components. Each owns its state and is handed the others that it uses, and
//! [`Node`] wires them together. `docs/architecture.md` has their diagram. None knows of routes, or
//! of which VMM runs. Each call that concerns a team's property takes that team, and finds nothing
//! of any other's.

mod activity;
mod builds;
mod capacity;
mod catalog;
mod cluster;
mod config;
mod diffs;
mod disk_reader;
mod download;
mod downloads;
mod egress;
mod error;
mod events;
mod feed;
mod flights;
mod histories;
mod history;
mod journal;
mod launcher;
mod lifecycle;
mod lifetime;
mod lineage;
mod machine;
mod meters;
mod model;
mod monitor;
mod node;
mod ownership;
mod peers;
mod policy_check;
mod pool;
mod random;
mod receipts;
pub mod records;
mod replication;
mod repository;
mod runtime;
mod runtime_choice;
mod runtime_name;
mod sampling;
mod sandbox;
mod secrets;
mod services;
mod snapshots;
mod storage;
mod templates;
#[cfg(test)]
mod testing;
mod transfers;
mod uploads;
mod volumes;
mod webhooks;

pub use ortet_diskreader::{Aspect, Change, FileInfo, FileKind, Listing, Special};
pub use ortet_peers::{Holder, PeerDirectory};

pub use self::activity::{
    ACTIVITY_MINUTES, HostLoad, PERIOD_SECONDS, TeamActivity, TeamLoad, TeamPeriod,
};
pub use self::builds::Builds;
pub use self::capacity::{HostMemory, Usage};
pub use self::cluster::{Admitted, Adoption, Cluster, Membership, Needs, SandboxSummary};
pub use self::config::{
    Config, DownloadsConfig, HistoryConfig, PeersConfig, Quota, QuotasConfig, SandboxConfig,
    SecretsConfig, SetAside, StorageConfig, TemplatesConfig, VolumesConfig,
};
pub use self::diffs::{Diff, DiffRequest, Diffs, PatchOptions, Side, SideKind, is_sandbox_id};
pub use self::download::Download;
pub use self::downloads::{RecordingInfo, Recordings};
pub use self::error::{Elsewhere, Error, Meaning, Result};
pub use self::events::{Blame, Event, EventKind};
pub use self::histories::Histories;
pub use self::history::{EndedQuery, EndedSandbox, HISTORY_KEY};
pub use self::launcher::Launcher;
pub use self::lifecycle::{LIFECYCLE_VERSION, LifecycleEvent, LifecycleType, team_id};
pub use self::lifetime::Shutdown;
pub use self::lineage::{Lineage, Relative};
pub use self::model::LabelChange;
pub use self::model::family::MemberState;
pub use self::model::volume::{MAX_VOLUMES, VolumeMount, VolumeRequest};
pub use self::model::{
    ADMIN_TEAM, AttachedDrive, BuildInfo, BuildPlan, BuildState, BuildStatus, CaptureCost, Ceiling,
    Child, ColdStart, Create, DEFAULT_TAG, DatasetInfo, DatasetMount, Failure, Fork, Fresh,
    IdempotencyKey, Ingress, InitPlan, LogEntry, MAX_DATASETS, MAX_DRIVES, MAX_FORKS,
    MIN_MEMORY_MIB, NewBuild, Pause, Paused, Progress, Retention, Route, Sample, SandboxInfo,
    Settings, Size, SizeRequest, SnapshotInfo, StartingState, TagInfo, TemplateInfo, Wake,
};
pub use self::monitor::{Headroom, Monitor, NodeStatus};
pub use self::node::{Node, Programs};
pub use self::peers::Peers;
pub use self::policy_check::PolicyCheck;
pub use self::receipts::{Receipt, Receipts, Reply};
pub use self::runtime_choice::{RuntimeConfig, TeamRuntimes};
pub use self::runtime_name::RuntimeName;
pub use self::sandbox::{Drain, Drained, SandboxTable, Sandboxes, Summaries};
pub use self::secrets::{SecretInfo, Secrets};
pub use self::services::{Announce, NamedServices, Offer, Pipe, ServiceInfo, ServiceKind, Terms};
pub use self::snapshots::Snapshots;
pub use self::storage::{Storage, StorageUse};
pub use self::templates::{Share, Templates};
pub use self::transfers::{Export, ReceivedFile, SnapshotTransfers};
pub use self::uploads::Uploads;
pub use self::volumes::Volumes;
pub use self::webhooks::{WebhookInfo, WebhookSettings, WebhookStatus, Webhooks};
