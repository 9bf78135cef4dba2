//! A runtime whose guests are a few values in the test's own memory, on real disks.
//!
//! It stands in for `process`. Its guests outlive a node, as real ones outlive a server.

mod agent;

use std::any::Any;
use std::collections::HashMap;
use std::ffi::OsString;
use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use futures_util::future::BoxFuture;
use jiff::Timestamp;
use ortet_agent_client::{Agent, Dial, Idle};
use ortet_blockd::Holding;
use ortet_net::{Network, Policy, SandboxNet};
use ortet_store::Stack;
use parking_lot::Mutex;
use tokio::sync::watch;

use super::ended::Ended;
use super::{
    Copied, HeadStart, IdleCopy, Instance, OwnImages, Pages, Probe, Runtime, Runtimes, Spec,
    Started,
};
use crate::error::{Error, Result};
use crate::events::{Blame, Event, EventKind};
use crate::model::snapshot::{Capturer, Snapshot};
use crate::records::InstanceRecord;
use crate::{RuntimeName, Size};

const PAGE: usize = 4096;

/// Memory that is captured without complaint, and that no restore takes.
pub(crate) const UNRESTORABLE: u8 = 13;

/// Every guest that has been started, by its holder.
#[derive(Clone, Default)]
pub(crate) struct Guests(Arc<Mutex<HashMap<String, Guest>>>);

#[derive(Clone)]
pub(crate) struct Guest(watch::Sender<GuestState>);

#[derive(Default)]
struct GuestState {
    /// All that it has in memory. It boots with zero.
    memory: u8,
    disk: PathBuf,
    stopped: bool,
    /// Why its memory cannot be captured.
    refusal: Option<&'static str>,
    end: Option<Event>,
    /// It starts at work.
    idle: Option<Idle>,
    /// By how much its restore has advanced its clocks.
    ahead: Duration,
    private_bytes: u64,
}

impl Guests {
    pub(crate) fn runtimes(&self, network: &Network) -> Runtimes {
        let fake = FakeRuntime { guests: self.clone(), network: network.clone() };
        Runtimes(vec![(RuntimeName::Process, Arc::new(fake))])
    }

    /// The guest of a sandbox, unless that has ended.
    pub(crate) fn of(&self, sandbox: &str) -> Option<Guest> {
        let all = self.0.lock();
        let mut own = all.iter().filter(|(holder, _)| holder.starts_with(sandbox));
        own.find(|(_, guest)| guest.0.borrow().end.is_none()).map(|(_, guest)| guest.clone())
    }
}

impl Guest {
    /// Puts one byte in its memory, and another on its disk.
    pub(crate) fn write(&self, (memory, disk): (u8, u8)) {
        self.0.send_modify(|state| state.memory = memory);
        let file = File::options().write(true).open(&self.0.borrow().disk).unwrap();
        file.write_all_at(&[disk; PAGE], 0).and_then(|()| file.sync_all()).unwrap();
    }

    /// What is in its memory, and what is on its disk.
    pub(crate) fn read(&self) -> (u8, u8) {
        let state = self.0.borrow();
        (state.memory, first_byte(&state.disk))
    }

    pub(crate) fn runs(&self) -> bool {
        let state = self.0.borrow();
        !state.stopped && state.end.is_none()
    }

    pub(crate) fn idle(&self, next_timer: Option<Duration>) {
        self.0.send_modify(|state| state.idle = Some(Idle { next_timer, ..Idle::default() }));
    }

    pub(crate) fn grow_to(&self, bytes: u64) {
        self.0.send_modify(|state| state.private_bytes = bytes);
    }

    pub(crate) fn ahead(&self) -> Duration {
        self.0.borrow().ahead
    }

    pub(crate) fn refuse_captures(&self, why: Option<&'static str>) {
        self.0.send_modify(|state| state.refusal = why);
    }

    pub(crate) fn end(&self, kind: EventKind, blame: Blame) {
        self.0
            .send_modify(|state| _ = state.end.get_or_insert(Event::now(kind, blame, "it ended")));
    }

    fn set_stopped(&self, stopped: bool) {
        self.0.send_modify(|state| state.stopped = stopped);
    }

    fn started(self, suspended: bool) -> Started {
        Started { instance: Box::new(FakeInstance { guest: self, detached: false }), suspended }
    }
}

fn first_byte(path: &PathBuf) -> u8 {
    let mut byte = [0];
    File::open(path).and_then(|file| file.read_exact_at(&mut byte, 0)).unwrap();
    byte[0]
}

struct FakeRuntime {
    guests: Guests,
    network: Network,
}

#[async_trait]
impl Runtime for FakeRuntime {
    fn guest_id(&self) -> &'static str {
        "fake"
    }

    fn capturer(&self) -> Capturer {
        let (criu, cpu_model) = (Some("0.0".into()), "fake".into());
        Capturer::Process(ortet_process::Origin { criu, cpu_model, cgroup_version: 2 })
    }

    fn classes(&self) -> Vec<String> {
        vec![self.capturer().class()]
    }

    fn restorer(&self, made_by: &Capturer) -> Result<Capturer, String> {
        Ok(made_by.clone())
    }

    fn advance_clocks(&self, _: (&Capturer, Size), _: Vec<u8>, time: Duration) -> Option<Vec<u8>> {
        serde_json::to_vec(&time).ok()
    }

    fn own_images(&self, from: &Snapshot) -> OwnImages<Stack> {
        let stored = from.memory.as_ref().filter(|memory| memory.unstored.is_none());
        OwnImages { ram: stored.map(|memory| memory.ram.clone()), modules: None }
    }

    async fn network(&self, holder: &str, egress: &Policy) -> ortet_net::Result<SandboxNet> {
        self.network.create(holder, egress).await
    }

    fn dial(&self, _: &Arc<SandboxNet>) -> Arc<dyn Dial> {
        Arc::new(agent::FakeAgent)
    }

    async fn start(&self, spec: Spec<'_>) -> Result<Started> {
        let unstored = spec.from.memory.as_ref().and_then(|memory| memory.unstored.as_deref());
        let unstored = unstored.and_then(|pages| (pages as &dyn Any).downcast_ref::<OnePage>());
        let memory = unstored.map(|page| page.0).or(spec.own.ram.as_ref().map(first_byte));
        let (memory, stopped) = (memory.unwrap_or(0), memory.is_some());
        if memory == UNRESTORABLE {
            let (kind, message) = (EventKind::VmmError, "its memory is unlucky".into());
            return Err(Error::Machine { kind, blame: Blame::Unknown, message });
        }
        let state = spec.from.memory.as_ref().map(|it| it.devices.unpack().unwrap());
        let ahead = state.and_then(|it| serde_json::from_slice(&it).ok()).unwrap_or_default();
        let state = GuestState {
            memory,
            disk: spec.disks[0].clone(),
            stopped,
            ahead,
            ..Default::default()
        };
        let guest = Guest(watch::Sender::new(state));
        self.guests.0.lock().insert(spec.holder.into(), guest.clone());
        Ok(guest.started(stopped))
    }

    async fn adopt(
        &self,
        record: &InstanceRecord,
        holding: &Holding,
        egress: &Policy,
    ) -> Result<(Started, Arc<SandboxNet>)> {
        let net = Arc::new(self.network(&holding.holder, egress).await.unwrap());
        let guest = self.guests.0.lock()[&holding.holder].clone();
        let end = guest.0.borrow().end.clone();
        Ok((end.map_or_else(|| guest.started(true), |end| Ended::started(record, end)), net))
    }

    fn reap(&self, _: &[InstanceRecord]) -> Result<()> {
        Ok(())
    }
}

struct FakeInstance {
    guest: Guest,
    detached: bool,
}

impl Drop for FakeInstance {
    fn drop(&mut self) {
        if !self.detached {
            Probe::kill(&self.guest);
        }
    }
}

#[async_trait]
impl Instance for FakeInstance {
    async fn copy(
        &mut self,
        head_start: Option<HeadStart>,
        cut: BoxFuture<'_, Result<()>>,
    ) -> Result<Option<Copied>> {
        self.guest.set_stopped(true);
        let (memory, refusal) = (self.guest.0.borrow().memory, self.guest.0.borrow().refusal);
        if let (Some(_), Some(why)) = (&head_start, refusal) {
            return Err(Error::NotCapturable { blame: Blame::Guest, message: why.into() });
        }
        cut.await?;
        Ok(head_start.map(|_| Copied { state: Vec::new(), pages: Arc::new(OnePage(memory)) }))
    }

    async fn idleness(&mut self, _: &Agent) -> Option<Idle> {
        self.guest.0.borrow().idle
    }

    async fn idle_copy(&mut self) -> Option<IdleCopy> {
        Some(IdleCopy { stopped_at: Timestamp::now(), next_timer: None, reservation: None })
    }

    fn restores_all_it_captures(&self) -> bool {
        false
    }

    async fn suspend(&mut self) -> Result<()> {
        self.guest.set_stopped(true);
        Ok(())
    }

    async fn resume(&mut self) -> Result<()> {
        self.guest.set_stopped(false);
        Ok(())
    }

    async fn kill(&mut self) {
        Probe::kill(&self.guest);
    }

    fn exited(&self) -> BoxFuture<'static, Event> {
        let guest = self.guest.clone();
        Box::pin(async move {
            let mut state = guest.0.subscribe();
            state.wait_for(|state| state.end.is_some()).await.unwrap().end.clone().unwrap()
        })
    }

    /// It is found again by its holder, so any record will do.
    fn record(&self) -> InstanceRecord {
        InstanceRecord::Vm(ortet_vmm::VmRecord::default())
    }

    fn probe(&self) -> Box<dyn Probe> {
        Box::new(self.guest.clone())
    }

    fn detach(mut self: Box<Self>) {
        self.detached = true;
    }
}

impl Probe for Guest {
    fn kill(&self) {
        self.end(EventKind::VmmExit, Blame::Platform);
    }

    fn private_bytes(&self) -> u64 {
        self.0.borrow().private_bytes
    }

    fn is_stopped_from_outside(&self, _: bool) -> bool {
        false
    }

    fn time_starved(&self) -> HashMap<OsString, Duration> {
        HashMap::new()
    }
}

struct OnePage(u8);

impl Pages for OnePage {
    fn whole_size(&self) -> Option<u64> {
        Some(PAGE as u64)
    }

    fn read_at(&self, _: u64, into: &mut [u8]) -> io::Result<()> {
        into.fill(self.0);
        Ok(())
    }

    fn bytes_read(&self) -> u64 {
        PAGE as u64
    }
}
