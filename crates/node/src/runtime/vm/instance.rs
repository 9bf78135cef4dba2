//! One running VM. The agent keeps the guest's processes still for a capture, and the VMM gives the
//! pages that have been written since the last one.

use std::collections::HashMap;
use std::ffi::OsString;
use std::io;
use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use futures_util::future::{BoxFuture, OptionFuture};
use jiff::Timestamp;
use ortet_agent_client::{Agent, Freeze, Idle, Metrics, Reclaim};
use ortet_vmm::{Vm, VmRecord};

use super::blame::{of_exit, of_vmm};
use crate::error::Result;
use crate::events::Event;
use crate::records::InstanceRecord;
use crate::runtime::idle::{self, IdleCopy};
use crate::runtime::{
    AgentCall, Copied, Depth, HeadStart, Instance, LARGE_CACHE_BYTES, Pages, Probe, Scope, Started,
};

const CAPTURE: &str = "capture the VM's memory";

/// A VM, and when its CPUs were last stopped.
pub(super) struct VmInstance(Box<dyn Vm>, Option<Timestamp>);

impl VmInstance {
    pub(super) fn started(vm: Box<dyn Vm>) -> Started {
        Started { instance: Box::new(Self(vm, None)), suspended: false }
    }
}

/// Without its RAM, a guest has to flush its disks.
fn to_freeze(scope: Scope) -> Freeze {
    match scope {
        Scope::Disks => Freeze::Disks,
        Scope::DisksAndMemory => Freeze::Processes,
    }
}

fn of_this_vm(ahead: HeadStart) -> ortet_vmm::HeadStart {
    *ahead.copy.and_then(|copy| copy.downcast().ok()).unwrap_or_default()
}

#[async_trait]
impl Instance for VmInstance {
    fn booted(&self, agent: &Agent) -> AgentCall {
        let agent = agent.clone();
        Box::pin(async move { agent.wait_ready().await })
    }

    async fn announce_root_size(&mut self, bytes: u64) -> Result<()> {
        self.0.announce_root_size(bytes).await.map_err(of_vmm("give the VM its root disk"))
    }

    async fn copy_ahead(&mut self, so_far: HeadStart) -> Result<HeadStart> {
        let mut copy = self.0.copy_ahead(of_this_vm(so_far)).await.map_err(of_vmm(CAPTURE))?;
        let bulk = copy.take_bulk().map(|pages| Box::new(pages) as Box<dyn Pages>);
        Ok(HeadStart { stopped: copy.stopped, bulk, copy: Some(Box::new(copy)) })
    }

    fn freeze(&self, agent: &Agent, scope: Scope) -> AgentCall {
        let agent = agent.clone();
        Box::pin(async move { agent.freeze(to_freeze(scope)).await })
    }

    fn thaw(&self, agent: &Agent, scope: Scope) -> AgentCall {
        let agent = agent.clone();
        Box::pin(async move { agent.thaw(to_freeze(scope)).await })
    }

    async fn copy(
        &mut self,
        head_start: Option<HeadStart>,
        cut: BoxFuture<'_, Result<()>>,
    ) -> Result<Option<Copied>> {
        self.suspend().await?;
        let memory = head_start.map(|ahead| self.0.capture(of_this_vm(ahead)));
        let (cut, memory) = tokio::join!(cut, OptionFuture::from(memory));
        cut?;
        let memory = memory.transpose().map_err(of_vmm(CAPTURE))?;
        Ok(memory.map(|it| Copied { state: it.state, pages: Arc::new(it.pages) }))
    }

    fn commit(&mut self) {
        self.0.commit();
    }

    async fn suspend(&mut self) -> Result<()> {
        self.0.pause().await.map_err(of_vmm("stop the VM's CPUs"))?;
        self.1 = Some(Timestamp::now());
        Ok(())
    }

    async fn idleness(&mut self, agent: &Agent) -> Option<Idle> {
        idle::ask(agent).await
    }

    async fn idle_copy(&mut self) -> Option<IdleCopy> {
        Some(IdleCopy { stopped_at: self.1?, next_timer: None, reservation: None })
    }

    async fn resume(&mut self) -> Result<()> {
        self.0.resume().await.map_err(of_vmm("resume the VM"))
    }

    async fn kill(&mut self) {
        self.0.kill().await;
    }

    fn exited(&self) -> BoxFuture<'static, Event> {
        let exited = self.0.exited();
        Box::pin(async move { of_exit(&exited.await) })
    }

    fn record(&self) -> InstanceRecord {
        InstanceRecord::Vm(self.0.record())
    }

    fn probe(&self) -> Box<dyn Probe> {
        Box::new(self.0.record())
    }

    fn detach(self: Box<Self>) {
        self.0.detach();
    }
}

impl Pages for ortet_vmm::Pages {
    fn whole_size(&self) -> Option<u64> {
        None
    }

    fn ranges(&self) -> io::Result<Vec<Range<u64>>> {
        self.ranges()
    }

    fn read_at(&self, offset: u64, into: &mut [u8]) -> io::Result<()> {
        self.read_at(offset, into)
    }

    fn bytes_read(&self) -> u64 {
        self.bytes_read()
    }
}

impl Probe for VmRecord {
    fn kill(&self) {
        self.kill();
    }

    fn private_bytes(&self) -> u64 {
        self.vitals().map_or(0, |vitals| vitals.private_bytes)
    }

    /// Dropping a cache that came with the snapshot would give the host nothing, since siblings
    /// share it, and reading the files again would cost a copy.
    fn reclaim(&self, agent: &Agent, guest: &Metrics, depth: Depth) -> AgentCall {
        let thorough = depth == Depth::Thorough;
        let large_bytes = if thorough { LARGE_CACHE_BYTES / 4 } else { LARGE_CACHE_BYTES };
        let has_cache_of_its_own = guest.mem_cache > large_bytes
            && self.private_bytes().saturating_sub(guest.mem_used) > guest.mem_cache / 2;
        let how = Reclaim { thorough, single_pages: thorough && self.takes_single_pages() };
        let (agent, vm) = (agent.clone(), self.clone());
        Box::pin(async move {
            if has_cache_of_its_own {
                agent.reclaim(how).await?;
            }
            // Last, since the guest's part needs translations too.
            if thorough {
                vm.drop_translations();
            }
            Ok(())
        })
    }

    /// The node stops a guest's CPUs, and never the VMM.
    fn is_stopped_from_outside(&self, _: bool) -> bool {
        self.vitals().is_some_and(|vitals| vitals.stopped)
    }

    fn time_starved(&self) -> HashMap<OsString, Duration> {
        ortet_vmm::time_starved(self.pid())
    }
}
