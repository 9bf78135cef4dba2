//! Who a machine is, and what it may do.

use std::collections::BTreeMap;

use ortet_net::Policy;
use ortet_vmm::RateLimit;

use crate::meters::Operation;
use crate::model::snapshot::Snapshot;
use crate::{SandboxInfo, VolumeMount, random};

#[derive(Clone, Default)]
pub(crate) struct Launch {
    pub id: String,
    pub template_id: String,
    /// Whose secrets, recordings and services its connections use.
    pub team: String,
    pub env: BTreeMap<String, String>,
    pub egress: Policy,
    pub disk_limit: Option<RateLimit>,
    pub volumes: Vec<VolumeMount>,
    pub operation: Operation,
    /// Whether the processes in a restored RAM are killed before they can run.
    pub without_processes: bool,
    pub purpose: Purpose,
    /// Whether a VM without memory may restore a kept kernel, in place of a boot.
    pub skips_boot: bool,
    /// Whether the memory that it restores is such a kernel.
    pub is_on_kept_kernel: bool,
}

#[derive(Clone, Copy, Default, PartialEq)]
pub(crate) enum Purpose {
    /// To build or to read its disks. A boot starts nothing of the image's.
    #[default]
    Disks,
    /// To become the state that sandboxes start from. Its caller runs [`Machine::start_init`](super::Machine::start_init).
    Template,
    /// To run a user's commands.
    Sandbox,
}

impl Launch {
    pub(crate) fn sandbox(info: &SandboxInfo, operation: Operation) -> Self {
        let settings = &info.settings;
        let limit = RateLimit {
            bytes_per_second: settings.disk_bytes_per_second,
            ops_per_second: settings.disk_ops_per_second,
        };
        let limited = limit.bytes_per_second.or(limit.ops_per_second).is_some();
        Self {
            id: info.id.clone(),
            template_id: info.template_id.clone(),
            team: info.team.clone(),
            env: settings.env.clone(),
            egress: settings.egress.clone(),
            disk_limit: limited.then_some(limit),
            volumes: settings.volumes.clone(),
            operation,
            without_processes: false,
            purpose: Purpose::Sandbox,
            skips_boot: true,
            is_on_kept_kernel: false,
        }
    }

    /// The same without a network, and without the processes that are in `snapshot`.
    pub(crate) fn inert(self, snapshot: &Snapshot) -> Self {
        let egress = Policy { allow_internet: false, ..Policy::default() };
        Self {
            egress,
            without_processes: snapshot.memory.is_some(),
            purpose: Purpose::Disks,
            ..self
        }
    }

    /// A machine that works on a template and belongs to no user.
    pub(crate) fn builder(template_id: &str) -> Self {
        let id = format!("b{}", random::id());
        Self { id, template_id: template_id.to_owned(), ..Self::default() }
    }
}
