//! The `process` runtime: namespaces on the host's kernel, with CRIU for memory.
//!
//! The host freezes a container and flushes its disks by itself, so a capture asks nothing of the
//! agent, and the disks in every capture can be booted. Memory is one whole dump, in one layer.

use std::collections::HashMap;
use std::ffi::OsString;
use std::io;
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use futures_util::future::BoxFuture;
use ortet_blockd::Holding;
use ortet_net::{Network, Policy, SandboxNet};
use ortet_process::{Container, Containers, Disk, Dump, Exit, Options};
use ortet_store::{Digest, Stack};

use super::ended::Ended;
use super::{
    Copied, HeadStart, Instance, OwnImages, Pages, Probe, Runtime, Spec, Started, Supplies, Visit,
};
use crate::error::{Doing, Error, Result, blocking};
use crate::events::{Blame, Event, EventKind};
use crate::records::InstanceRecord;
use crate::snapshot::{Maker, Snapshot};

const NO_CRIU: &str = "this node has no working CRIU; run `ortet setup` on it, and restart it";

pub(super) struct ProcessRuntime {
    containers: Containers,
    /// The digest of the agent.
    guest_id: String,
    network: Network,
}

impl ProcessRuntime {
    pub(super) async fn open(supplies: &Supplies<'_>) -> Result<Self> {
        let &Supplies { config, data_dir, network, agent, .. } = supplies;
        let (guest_config, data_dir) = (config.guest.clone(), data_dir.to_owned());
        let open = blocking(move || {
            let criu = ortet_boot::criu::find(&guest_config, &data_dir);
            let options = Options { dir: data_dir.join("containers"), agent, criu };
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
        let instance = ProcessInstance { container, suspended, has_criu: self.has_criu() };
        Started { instance: Box::new(instance), suspended }
    }
}

#[async_trait]
impl Runtime for ProcessRuntime {
    fn guest_id(&self) -> &str {
        &self.guest_id
    }

    fn maker(&self) -> Maker {
        Maker::Process(self.containers.origin().clone())
    }

    fn classes(&self) -> Vec<String> {
        vec![self.maker().class()]
    }

    fn restorer(&self, made_by: &Maker) -> Result<Maker, String> {
        let Maker::Process(made_on) = made_by else { return Err("it is not a container's".into()) };
        if !self.has_criu() {
            return Err(NO_CRIU.into());
        }
        self.containers.check_can_restore(made_on).map_err(|error| error.to_string())?;
        Ok(self.maker())
    }

    fn own_images(&self, from: &Snapshot) -> OwnImages<Stack> {
        OwnImages { ram: from.memory.as_ref().map(|memory| memory.ram.clone()), modules: None }
    }

    async fn network(&self, holder: &str, egress: &Policy) -> ortet_net::Result<SandboxNet> {
        self.network.create_wired(holder, egress).await
    }

    async fn start(&self, spec: Spec<'_>) -> Result<Started> {
        let Spec { holder, from: Snapshot { layout, .. }, disks, own, net, disk_limit } = spec;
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
            net,
        };
        let container = match &own.ram {
            Some(dump) => self.containers.restore(spec, dump).await.map_err(failed("restore")),
            None => self.containers.boot(spec).await.map_err(failed("start")),
        };
        Ok(self.started(container?, own.ram.is_some()))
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
            Err(ortet_process::Error::Ended(exit)) => Ended::started(record, of_exit(&exit)),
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

struct ProcessInstance {
    container: Container,
    suspended: bool,
    has_criu: bool,
}

impl ProcessInstance {
    async fn dump(&mut self) -> Result<Dump> {
        let refuse = |blame, why: &dyn std::fmt::Display| Error::NotCapturable {
            blame,
            message: format!(
                "cannot capture the sandbox's memory: {why}. With memory set to false, its disks \
                 are captured alone"
            ),
        };
        if !self.has_criu {
            return Err(refuse(Blame::Platform, &NO_CRIU));
        }
        // A suspension does not wait for a moment at which no system call notices.
        if self.suspended {
            self.resume().await?;
        }
        let dump = async {
            self.container.freeze().await?;
            self.container.dump().await
        };
        dump.await.map_err(|error| match error {
            ortet_process::Error::Refused(why) => refuse(Blame::Guest, &why),
            error => refuse(Blame::Platform, &error),
        })
    }
}

#[async_trait]
impl Instance for ProcessInstance {
    async fn copy(
        &mut self,
        head_start: Option<HeadStart>,
        cut: BoxFuture<'_, Result<()>>,
    ) -> Result<Option<Copied>> {
        let dump = match head_start {
            Some(_) => Some(self.dump().await?),
            None => None,
        };
        self.container.hold_disks().await.map_err(failed("flush the disks of"))?;
        cut.await?;
        Ok(dump.map(|dump| Copied { state: Vec::new(), pages: Box::new(dump) }))
    }

    async fn suspend(&mut self) -> Result<()> {
        self.suspended = true;
        self.container.freeze_anyway().await.map_err(failed("freeze"))
    }

    async fn resume(&mut self) -> Result<()> {
        self.suspended = false;
        self.container.thaw().await.map_err(failed("thaw"))
    }

    async fn kill(&mut self) {
        self.container.kill().await;
    }

    async fn kill_and_flush(&mut self) {
        self.container.kill_and_flush().await;
    }

    fn exited(&self) -> BoxFuture<'static, Event> {
        let exited = self.container.exited();
        Box::pin(async move { of_exit(&exited.await) })
    }

    fn record(&self) -> InstanceRecord {
        InstanceRecord::Container(self.container.record())
    }

    fn probe(&self) -> Box<dyn Probe> {
        Box::new(self.container.record())
    }

    fn detach(self: Box<Self>) {
        self.container.detach();
    }
}

/// For `map_err`. `verb` completes the sentence "cannot ... the container".
fn failed(verb: &str) -> impl FnOnce(ortet_process::Error) -> Error {
    move |error| Error::Machine {
        kind: EventKind::VmmError,
        blame: Blame::Platform,
        message: format!("cannot {verb} the container: {error}"),
    }
}

fn of_exit(exit: &Exit) -> Event {
    let (kind, blame) = match exit.out_of_memory {
        true => (EventKind::OomKill, Blame::Guest),
        false => (EventKind::VmmExit, Blame::Unknown),
    };
    Event::now(kind, blame, &exit.detail)
}

impl Pages for Dump {
    fn whole_size(&self) -> Option<u64> {
        Some(self.size())
    }

    fn for_each(&self, visit: Visit<'_>) -> io::Result<()> {
        self.for_each(visit)
    }

    fn bytes_read(&self) -> u64 {
        self.size()
    }
}

impl Probe for ortet_process::Record {
    fn kill(&self) {
        self.kill();
    }

    fn private_bytes(&self) -> u64 {
        self.memory_bytes()
    }

    fn is_stopped_from_outside(&self, held: bool) -> bool {
        !held && self.is_frozen()
    }

    fn time_starved(&self) -> HashMap<OsString, Duration> {
        HashMap::new()
    }
}
