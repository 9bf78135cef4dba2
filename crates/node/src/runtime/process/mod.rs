//! The `process` runtime: namespaces on the host's kernel, with CRIU for memory.
//!
//! The host freezes a container and flushes its disks by itself, so a capture asks nothing of the
//! agent, and the disks in every capture can be booted. Memory is one whole dump, in one layer.

mod instance;

use std::any::Any;
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use ortet_blockd::Holding;
use ortet_net::{Network, Policy, SandboxNet};
use ortet_process::{Container, Containers, Disk, Options, Source};
use ortet_store::{Digest, Stack};

use self::instance::{ProcessInstance, failed, of_exit};
use super::ended::Ended;
use super::{Dependencies, OwnImages, Runtime, Spec, Started};
use crate::Size;
use crate::error::{Context, Error, Result, blocking};
use crate::events::{Blame, Event};
use crate::model::snapshot::{Capturer, Snapshot};
use crate::records::InstanceRecord;

const NO_CRIU: &str = "this node has no working CRIU; run `ortet setup` on it, and restart it";

pub(super) struct ProcessRuntime {
    containers: Containers,
    /// The digest of the agent.
    guest_id: String,
    network: Network,
}

impl ProcessRuntime {
    pub(super) async fn open(dependencies: &Dependencies<'_>) -> Result<Self> {
        let &Dependencies { config, data_dir, network, agent, .. } = dependencies;
        let (guest_config, data_dir) = (config.guest.clone(), data_dir.to_owned());
        let open = blocking(move || {
            let criu = ortet_boot::criu::find(&guest_config, &data_dir);
            let options = Options {
                dir: data_dir.join("containers"),
                agent,
                criu,
                cpu_model: ortet_vmm::cpu_model(),
            };
            let containers = Containers::open(options).doing("set up the process runtime")?;
            Ok((containers, Digest::of(agent).to_string()))
        });
        let (containers, guest_id) = open.await?;
        match &containers.origin().criu {
            Some(version) => tracing::info!("running containers, with CRIU {version}"),
            None => tracing::warn!("containers can be captured only as disks: {NO_CRIU}"),
        }
        Ok(Self { containers, guest_id, network: network.clone() })
    }

    fn has_criu(&self) -> bool {
        self.containers.origin().criu.is_some()
    }

    fn started(&self, container: Container, suspended: bool) -> Started {
        let instance =
            ProcessInstance { container, suspended, has_criu: self.has_criu(), dumped_at: None };
        Started { instance: Box::new(instance), suspended }
    }
}

/// A container's state is the nanoseconds by which a restore advances its clocks, or empty for none.
fn time_ahead(state: &[u8]) -> Duration {
    Duration::from_nanos(state.try_into().map_or(0, u64::from_le_bytes))
}

#[async_trait]
impl Runtime for ProcessRuntime {
    fn guest_id(&self) -> &str {
        &self.guest_id
    }

    fn capturer(&self) -> Capturer {
        Capturer::Process(self.containers.origin().clone())
    }

    fn classes(&self) -> Vec<String> {
        Vec::from_iter(self.has_criu().then(|| self.capturer().class()))
    }

    fn restorer(&self, made_by: &Capturer) -> Result<Capturer, String> {
        let Capturer::Process(made_on) = made_by else {
            return Err("it is not a container's".into());
        };
        if !self.has_criu() {
            return Err(NO_CRIU.into());
        }
        self.containers.check_can_restore(made_on).map_err(|error| error.to_string())?;
        Ok(self.capturer())
    }

    fn advance_clocks(
        &self,
        _: (&Capturer, Size),
        state: Vec<u8>,
        time: Duration,
    ) -> Option<Vec<u8>> {
        Some(u64::try_from((time_ahead(&state) + time).as_nanos()).ok()?.to_le_bytes().into())
    }

    fn own_images(&self, from: &Snapshot) -> OwnImages<Stack> {
        let stored = from.memory.as_ref().filter(|memory| memory.unstored.is_none());
        OwnImages { ram: stored.map(|memory| memory.ram.clone()), modules: None }
    }

    async fn network(&self, holder: &str, egress: &Policy) -> ortet_net::Result<SandboxNet> {
        self.network.create_wired(holder, egress).await
    }

    async fn start(&self, spec: Spec<'_>) -> Result<Started> {
        let Spec { holder, from, disks, own, volumes, net, disk_limit, .. } = spec;
        let Snapshot { layout, memory, .. } = from;
        if disk_limit.is_some() {
            let why = "the process runtime cannot limit a disk's rate; use the vm runtime for that";
            return Err(Error::Invalid(why.into()));
        }
        let mounts = ["/"].into_iter().chain(layout.mounts.iter().map(|mount| &*mount.path));
        let disks = disks.into_iter().zip(mounts).zip(layout.read_only_flags());
        let disk = |((path, mount), read_only): ((_, &str), _)| Disk {
            path,
            mount: mount.to_owned(),
            read_only,
        };
        let spec = ortet_process::Spec {
            id: holder.to_owned(),
            vcpus: layout.size.vcpus,
            memory_mib: layout.size.memory_mib,
            disks: disks.map(disk).collect(),
            volumes,
            net,
        };
        let unstored = memory.as_ref().and_then(|memory| memory.unstored.clone());
        let unstored =
            unstored.and_then(|pages| (pages as Arc<dyn Any + Send + Sync>).downcast().ok());
        let state = memory.as_ref().map(|memory| memory.devices.unpack()).transpose()?;
        let ahead = time_ahead(&state.unwrap_or_default());
        let container = match unstored.map(Source::Dump).or(own.ram.map(Source::Image)) {
            Some(dump) => {
                self.containers.restore(spec, dump, ahead).await.map_err(failed("restore"))
            }
            None => self.containers.boot(spec).await.map_err(failed("start")),
        };
        Ok(self.started(container?, memory.is_some()))
    }

    async fn adopt(
        &self,
        record: &InstanceRecord,
        holding: &Holding,
        egress: &Policy,
    ) -> Result<(Started, Arc<SandboxNet>)> {
        const WHAT: &str = "adopt the container";
        let container = record.container().ok_or("its record is a VM's").doing(WHAT)?;
        let net = self.network(&holding.holder, egress).await;
        let net = Arc::new(net.doing("make the sandbox's network")?);
        let started = match self.containers.adopt(container, net.clone()).await {
            // It may have run out of memory, and nobody has seen that.
            Err(ortet_process::Error::Ended(exit)) => {
                Ended::started(record, Event { blame: Blame::Unknown, ..of_exit(&exit) })
            }
            // The last server may have died in the middle of a capture.
            adopted => self.started(adopted.doing(WHAT)?, true),
        };
        Ok((started, net))
    }

    fn reap(&self, keep: &[InstanceRecord]) -> Result<()> {
        let keep: Vec<_> = keep.iter().filter_map(InstanceRecord::container).cloned().collect();
        self.containers.reap(&keep);
        Ok(())
    }
}
