//! The values that components pass to each other. Nothing here has a task, a lock or a file of its own.

mod baseline;
mod build;
mod dataset;
mod drives;
mod failure;
pub(crate) mod family;
mod labels;
mod layer_use;
mod sandbox;
mod sandbox_info;
mod size;
pub(crate) mod snapshot;
mod source;
mod starting;
mod team;
mod template;
pub(crate) mod volume;

pub(crate) use self::baseline::{Baseline, BaselineKind};
pub use self::build::*;
pub(crate) use self::dataset::{DATASET_PREFIX, DatasetDrive, DatasetVersion};
pub use self::dataset::{DatasetInfo, DatasetMount, MAX_DATASETS};
pub(crate) use self::drives::mounts;
pub(crate) use self::failure::PlatformCause;
pub use self::labels::LabelChange;
pub(crate) use self::layer_use::{LayerSizes, LayerUse, layer_sizes};
pub use self::sandbox::*;
pub(crate) use self::sandbox_info::Provenance;
pub use self::sandbox_info::{Child, Paused, SandboxInfo};
pub use self::size::{Ceiling, MIN_MEMORY_MIB, Size, SizeRequest};
pub(crate) use self::source::SourceSettings;
pub(crate) use self::starting::StartingPoint;
pub use self::starting::StartingState;
pub use self::team::ADMIN_TEAM;
pub(crate) use self::template::{
    Build, Head, IMPORTED, MAX_TAGS, Startup, Template, Warm, trim_warm,
};
