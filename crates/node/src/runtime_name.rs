//! The names of the runtimes.

use serde::{Deserialize, Serialize};

/// What keeps a sandbox apart from its host.
#[derive(
    Clone,
    Copy,
    Debug,
    Default,
    PartialEq,
    Eq,
    Hash,
    Serialize,
    Deserialize,
    strum::Display,
    strum::IntoStaticStr,
)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub enum RuntimeName {
    /// A microVM, with a kernel of its own.
    #[default]
    Vm,
    /// Namespaces on the host's kernel.
    Process,
}
