//! A template with its builds, their logs, and the disks that builds have cached.

use std::collections::{BTreeMap, BTreeSet};

use jiff::Timestamp;
use ortet_image::Level;
use ortet_store::{LayerId, Layers, StackRecord, Version};
use serde::{Deserialize, Serialize};
use uuid::Uuid;

use super::convert::record;
use super::sandbox::{PolicyRecord, StartRecord};
use super::snapshot::{CeilingRecord, ImageConfigRecord, SizeRecord, is_zero};
use super::{Record, SnapshotRecord};
use crate::model::snapshot::Snapshot;
use crate::model::{
    Baseline, BaselineKind, Build, Head, LayerSizes, LayerUse, PlatformCause, SourceSettings,
    Startup, Template, Warm,
};
use crate::{BuildInfo, BuildState, Failure, LogEntry, RuntimeName};

/// A [`Template`] that only names its layers.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub(crate) struct TemplateRecord {
    #[serde(flatten)]
    pub head: HeadRecord,
    pub builds: Vec<BuildRecord>,
}

#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub(crate) struct BuildRecord {
    pub info: BuildInfoRecord,
    pub min_free_disk_mib: Option<u64>,
    pub startup: StartupRecord,
    pub image: Option<SnapshotRecord>,
    pub warm: Vec<WarmRecord>,
    pub ancestors: Vec<String>,
    #[serde(default)]
    pub image_digest: Option<String>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub source: Option<SourceSettingsRecord>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub baseline: Option<BaselineRecord>,
}

record! {
    pub(crate) struct BaselineRecord for Baseline {
        kind: BaselineKindRecord,
        state: StartRecord,
    }
}

record! {
    pub(crate) enum BaselineKindRecord for BaselineKind {
        Fork,
        Create,
        Nearest,
    }
}

#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub(crate) struct WarmRecord {
    pub guest: String,
    pub snapshot: SnapshotRecord,
    pub for_others: bool,
}

/// The repository's record of a template, as this node last agreed on it.
#[derive(Serialize, Deserialize)]
pub(crate) struct PublishedTemplateRecord {
    pub repository: Uuid,
    pub version: Version,
    pub template: TemplateRecord,
}

/// A converted image layer, or the result of a build step.
#[derive(Serialize, Deserialize)]
pub(crate) struct CachedDiskRecord {
    /// `<team>/<key>`.
    pub id: String,
    pub disk: StackRecord,
    pub config: ImageConfigRecord,
    #[serde(default)]
    pub trusted: bool,
    pub used_at: Timestamp,
}

/// `snapshot.json` in an exported snapshot. Its stacks name no layers: each has one file there.
#[derive(Serialize, Deserialize)]
pub(crate) struct ExportRecord {
    pub snapshot: SnapshotRecord,
    pub startup: StartupRecord,
    pub source: Option<SourceSettingsRecord>,
}

impl Template {
    pub(crate) fn record(&self) -> TemplateRecord {
        let warm = |Warm { guest, snapshot, for_others }: &Warm| WarmRecord {
            guest: guest.clone(),
            snapshot: snapshot.record(),
            for_others: *for_others,
        };
        let build = |build: &Build| BuildRecord {
            info: Record::of(&build.info),
            min_free_disk_mib: build.min_free_disk_mib,
            startup: Record::of(&build.startup),
            image: build.image.as_ref().map(Snapshot::record),
            warm: build.warm.iter().map(warm).collect(),
            ancestors: build.ancestors.clone(),
            image_digest: build.image_digest.clone(),
            source: Record::of(&build.source),
            baseline: Record::of(&build.baseline),
        };
        let builds = self.builds.iter().map(build).collect();
        TemplateRecord { head: Record::of(&self.head), builds }
    }
}

impl TemplateRecord {
    /// A build that has lost a layer is kept, and starts again once that is back.
    pub(crate) fn hold(&self, layers: &Layers) -> Template {
        // A RAM snapshot that has lost a layer is simply made again.
        let warm = |warm: &WarmRecord| {
            let snapshot = warm.snapshot.load(layers).ok()?;
            Some(Warm { guest: warm.guest.clone(), snapshot, for_others: warm.for_others })
        };
        let build = |build: &BuildRecord| Build {
            image: build.image.as_ref().map(|image| image.hold(layers)),
            warm: build.warm.iter().filter_map(warm).collect(),
            baseline: build.baseline.value().and_then(|baseline| baseline.held(layers)),
            ..build.without_layers()
        };
        Template { head: self.head.value(), builds: self.builds.iter().map(build).collect() }
    }

    /// The template as lists and quotas see it. It holds no layer, so nothing can start from it.
    pub(crate) fn outline(&self, sizes: &LayerSizes) -> Template {
        let layer = |(id, is_charged)| Some(LayerUse { id, bytes: *sizes.get(&id)?, is_charged });
        let build = |build: &BuildRecord| Build {
            layers_elsewhere: build.layers().filter_map(layer).collect(),
            ..build.without_layers()
        };
        Template { head: self.head.value(), builds: self.builds.iter().map(build).collect() }
    }
}

impl BuildRecord {
    /// Each with whether it counts toward the owner's storage quota.
    pub(crate) fn layers(&self) -> impl Iterator<Item = (LayerId, bool)> {
        let warm = self.warm.iter().map(|warm| (&warm.snapshot, !warm.for_others));
        let baseline = self.baseline.iter().map(|baseline| &baseline.state.snapshot);
        let all = self.image.iter().chain(baseline).map(|image| (image, true)).chain(warm);
        all.flat_map(|(snapshot, is_charged)| snapshot.layers().map(move |id| (id, is_charged)))
    }

    fn without_layers(&self) -> Build {
        Build {
            info: self.info.value(),
            min_free_disk_mib: self.min_free_disk_mib,
            startup: self.startup.value(),
            image: None,
            warm: Vec::new(),
            layers_elsewhere: Vec::new(),
            ancestors: self.ancestors.clone(),
            image_digest: self.image_digest.clone(),
            source: self.source.value(),
            baseline: None,
        }
    }
}

record! {
    pub(crate) struct SourceSettingsRecord for SourceSettings {
        env: BTreeMap<String, String>,
        metadata: BTreeMap<String, String>,
        egress: PolicyRecord,
        #[serde(default, skip_serializing_if = "Vec::is_empty")]
        volumes: Vec<super::snapshot::VolumeMountRecord>,
    }
}

record! {
    pub(crate) struct HeadRecord for Head {
        id: String,
        team: String,
        name: Option<String>,
        public: bool,
        #[serde(default, skip_serializing_if = "BTreeSet::is_empty")]
        shared_with: BTreeSet<String>,
        is_snapshot: bool,
        created_at: Timestamp,
    }
}

record! {
    pub(crate) struct BuildInfoRecord for BuildInfo {
        id: Uuid,
        template_id: String,
        state: BuildStateRecord,
        failure: Option<FailureRecord>,
        tags: Vec<String>,
        size: SizeRecord,
        #[serde(default, skip_serializing_if = "is_zero")]
        ceiling: CeilingRecord,
        disk_mib: u64,
        #[serde(default, skip_serializing_if = "Option::is_none")]
        runtime: Option<RuntimeName>,
        sandbox_id: Option<String>,
        created_at: Timestamp,
        updated_at: Timestamp,
    }
}

record! {
    pub(crate) enum BuildStateRecord for BuildState {
        Waiting,
        Building,
        Ready,
        Failed,
    }
}

record! {
    pub(crate) struct FailureRecord for Failure {
        message: String,
        step: Option<String>,
        #[serde(rename = "setback")]
        platform_cause: Option<PlatformCauseRecord>,
    }
}

record! {
    pub(crate) enum PlatformCauseRecord for PlatformCause {
        NoRoom,
        Unavailable,
        Platform,
    }
}

record! {
    pub(crate) struct StartupRecord for Startup {
        start_cmd: Option<String>,
        ready_cmd: Option<String>,
        user: Option<String>,
        workdir: Option<String>,
    }
}

record! {
    /// A build's log is stored as a list of these.
    pub(crate) struct LogEntryRecord for LogEntry {
        time: Timestamp,
        level: LevelRecord,
        step: Option<String>,
        message: String,
    }
}

record! {
    pub(crate) enum LevelRecord for Level {
        Debug,
        Info,
        Warn,
        Error,
    }
}
