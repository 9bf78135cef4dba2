//! All the runtimes of one node: those that the operator allows, and those that its records need.

use std::collections::HashSet;
use std::path::Path;
use std::sync::Arc;

use ortet_net::Network;
use ortet_store::{Layers, Stack};
use ortet_vmm::{Fingerprint, Needs};

use super::Runtime;
use super::process::ProcessRuntime;
use super::vm::VmRuntime;
use crate::error::{Error, Result};
use crate::model::snapshot::{Capturer, Origin};
use crate::records::{InstanceRecord, Kind, Records, SandboxRecord, StateRecord, TemplateRecord};
use crate::{Config, RuntimeName};

/// What runtimes are made from.
pub(crate) struct Dependencies<'a> {
    pub config: &'a Config,
    pub data_dir: &'a Path,
    pub records: &'a Records,
    pub layers: &'a Layers,
    pub network: &'a Network,
    /// The guest agent, a static executable.
    pub agent: &'static [u8],
    pub has_repository: bool,
}

/// There is at least one. `vm` comes first.
pub(crate) struct Runtimes(pub(super) Vec<(RuntimeName, Arc<dyn Runtime>)>);

/// What the sandboxes and snapshots in a node's records depend on.
#[derive(Default)]
struct InUse {
    running_on: HashSet<RuntimeName>,
    stored_for: HashSet<RuntimeName>,
    vmms: HashSet<Fingerprint>,
}

impl InUse {
    fn read(records: &Records) -> Result<Self> {
        let sandboxes: Vec<SandboxRecord> = records.all(Kind::Sandbox)?;
        let templates: Vec<TemplateRecord> = records.all(Kind::Template)?;
        let mut in_use = Self::default();
        for SandboxRecord { info, state } in &sandboxes {
            match state {
                StateRecord::Running(_) | StateRecord::Aside(_) => {
                    in_use.running_on.insert(info.runtime)
                }
                StateRecord::Paused(_) => in_use.stored_for.insert(info.runtime),
            };
        }
        // A template's own RAM snapshots are left out, since they can be made again.
        let builds = templates.iter().flat_map(|template| &template.builds);
        let images = builds.filter_map(|build| build.image.as_ref());
        // A fresh fork restores the state that its sandbox started from.
        let starts = sandboxes.iter().filter_map(|it| Some(&it.info.start.as_ref()?.snapshot));
        let snapshots = images.chain(starts).filter_map(|it| it.origin());
        for origin in sandboxes.iter().filter_map(SandboxRecord::origin).chain(snapshots) {
            in_use.stored_for.insert(origin.capturer.runtime());
            if let Capturer::Vmm(vmm) = origin.capturer {
                in_use.vmms.insert(vmm);
            }
        }
        Ok(in_use)
    }
}

impl Runtimes {
    pub(crate) async fn open(dependencies: Dependencies<'_>) -> Result<Self> {
        let InUse { running_on, stored_for, vmms } = InUse::read(dependencies.records)?;
        let mut all = Vec::new();
        for name in [RuntimeName::Vm, RuntimeName::Process] {
            let is_required =
                dependencies.config.runtime.allows_anywhere(name) || running_on.contains(&name);
            if !is_required && !stored_for.contains(&name) {
                continue;
            }
            let opened = match name {
                RuntimeName::Vm => {
                    let unknown_snapshots = dependencies.has_repository;
                    let needs = Needs { made_on: vmms.clone(), unknown_snapshots };
                    VmRuntime::open(&dependencies, needs).await.map(|it| Arc::new(it) as _)
                }
                RuntimeName::Process => {
                    ProcessRuntime::open(&dependencies).await.map(|it| Arc::new(it) as _)
                }
            };
            match opened {
                Ok(runtime) => all.push((name, runtime)),
                Err(error) if is_required => return Err(error),
                Err(error) => {
                    tracing::warn!(%error, "pauses and snapshots of the {name} runtime cannot start");
                }
            }
        }
        Ok(Self(all))
    }

    pub(crate) fn get(&self, name: RuntimeName) -> Result<&Arc<dyn Runtime>> {
        let found = self.0.iter().find(|(own, _)| *own == name);
        found.map(|(_, runtime)| runtime).ok_or_else(|| Error::Unfit {
            message: format!(
                "this node does not have the {name} runtime; its operator can add \"{name}\" to \
                 runtime.allowed"
            ),
            class: name.to_string(),
        })
    }

    fn all(&self) -> impl Iterator<Item = &Arc<dyn Runtime>> {
        self.0.iter().map(|(_, runtime)| runtime)
    }

    /// What memory from `origin` depends on once it is restored here, or why it cannot be.
    pub(crate) fn restored_origin(&self, origin: &Origin) -> Result<Origin> {
        let Origin { capturer, agent_protocol, .. } = origin;
        let refuse = |why| Error::Unfit {
            message: format!("this node cannot restore the snapshot: {why}"),
            class: capturer.class(),
        };
        if *agent_protocol > ortet_agent_proto::VERSION {
            return Err(refuse(format!(
                "its agent speaks protocol {agent_protocol}, and this ortet only up to {}",
                ortet_agent_proto::VERSION
            )));
        }
        let runtime = self.get(capturer.runtime()).map_err(|error| refuse(error.to_string()))?;
        let capturer = runtime.restorer(capturer).map_err(refuse)?;
        Ok(Origin { capturer, ..origin.clone() })
    }

    /// The VMM that guests boot on, if the node has VMs.
    pub(crate) fn vmm(&self) -> Option<&Fingerprint> {
        self.all().find_map(|runtime| runtime.vmm())
    }

    /// The node's own class: that of its VMM, or else the name of its runtime.
    pub(crate) fn class(&self) -> String {
        self.vmm().map_or_else(|| RuntimeName::Process.to_string(), Fingerprint::class)
    }

    /// The names of the runtimes, and every class of memory that they can restore.
    pub(crate) fn classes(&self) -> impl Iterator<Item = String> {
        let names = self.0.iter().map(|(name, _)| name.to_string());
        self.all().flat_map(|runtime| runtime.classes()).chain(names)
    }

    /// The layers that the runtimes hold for all sandboxes.
    pub(crate) fn own_stacks(&self) -> Vec<Stack> {
        self.all().filter_map(|runtime| runtime.modules().cloned()).collect()
    }

    /// See [`Runtime::reap`]. It goes on after a failure.
    pub(crate) fn reap(&self, keep: &[InstanceRecord]) -> Result<()> {
        let outcomes: Vec<_> = self.all().map(|runtime| runtime.reap(keep)).collect();
        outcomes.into_iter().collect()
    }
}
