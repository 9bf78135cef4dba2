//! One running container, and whose doing it is when that fails or ends.

use std::collections::HashMap;
use std::ffi::OsString;
use std::io;
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use futures_util::future::BoxFuture;
use jiff::Timestamp;
use ortet_agent_client::{Agent, Idle, Metrics};
use ortet_process::{Container, Dump, Exit};

use super::NO_CRIU;
use crate::error::{Error, Result};
use crate::events::{Blame, Event, EventKind};
use crate::records::InstanceRecord;
use crate::runtime::idle::{self, IdleCopy};
use crate::runtime::{
    AgentCall, Copied, HeadStart, Instance, LARGE_CACHE_BYTES, Pages, Probe, SharedFolder,
};

/// How long the sandbox runs on after each refused dump. What was in the way often ends soon.
const WAITS_MS: [u64; 4] = [50, 200, 500, 1000];

pub(super) struct ProcessInstance {
    pub container: Container,
    pub suspended: bool,
    pub has_criu: bool,
    /// When its last dump was complete.
    pub dumped_at: Option<Timestamp>,
}

impl ProcessInstance {
    async fn dump(&mut self) -> Result<Dump> {
        if !self.has_criu {
            return Err(Error::not_capturable(Blame::Platform, &NO_CRIU));
        }
        // To wait for a better moment would let it run past its deadline.
        if self.suspended {
            let why = "it is frozen because that failed at its deadline; resume it first";
            return Err(Error::not_capturable(Blame::Guest, &why));
        }
        let dump = async {
            let mut waits = WAITS_MS.into_iter().map(Duration::from_millis);
            loop {
                self.container.freeze().await?;
                match (self.container.dump().await, waits.next()) {
                    (Err(ortet_process::Error::Refused(_)), Some(wait)) => {
                        self.container.thaw().await?;
                        tokio::time::sleep(wait).await;
                    }
                    (dump, _) => return dump,
                }
            }
        };
        dump.await.map_err(|error| match error {
            ortet_process::Error::Refused(why) => Error::not_capturable(Blame::Guest, &why),
            ortet_process::Error::Unclear(why) => Error::not_capturable(Blame::Unknown, &why),
            error @ ortet_process::Error::Ended(_) => failed("capture")(error),
            error => Error::not_capturable(Blame::Platform, &error),
        })
    }
}

#[async_trait]
impl Instance for ProcessInstance {
    fn mounts_folders(&self) -> bool {
        true
    }

    async fn mount_folder(&mut self, folder: SharedFolder) -> Result<()> {
        self.container.mount(folder).await.map_err(|error| match error {
            ortet_process::Error::Unclear(why) => {
                Error::Invalid(format!("the sandbox cannot have a volume: {why}"))
            }
            error => failed("mount a volume in")(error),
        })
    }

    async fn copy(
        &mut self,
        head_start: Option<HeadStart>,
        cut: BoxFuture<'_, Result<()>>,
    ) -> Result<Option<Copied>> {
        let dump = match head_start {
            Some(_) => Some(self.dump().await?),
            None => None,
        };
        self.dumped_at = dump.is_some().then(Timestamp::now);
        self.container.hold_disks().await.map_err(failed("flush the disks of"))?;
        cut.await?;
        Ok(dump.map(|dump| Copied { state: Vec::new(), pages: Arc::new(dump) }))
    }

    async fn idleness(&mut self, agent: &Agent) -> Option<Idle> {
        let idle = idle::ask(agent).await.filter(|_| self.has_criu && !self.suspended)?;
        if idle.is_vacant {
            return Some(idle);
        }
        Some(Idle { next_timer: Some(self.container.idle_time().await.ok()??), ..idle })
    }

    async fn idle_copy(&mut self) -> Option<IdleCopy> {
        let next_timer = Some(self.container.idle_time_in_dump().await.ok()??);
        let devices = Box::new(self.container.record().reserve_devices());
        Some(IdleCopy { stopped_at: self.dumped_at?, next_timer, reservation: Some(devices) })
    }

    fn restores_all_it_captures(&self) -> bool {
        false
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
pub(super) fn failed(verb: &str) -> impl FnOnce(ortet_process::Error) -> Error {
    move |error| {
        let message = format!("cannot {verb} the container: {error}");
        match error {
            ortet_process::Error::Ended(exit) => Error::of_end(&of_exit(&exit), &message),
            // A guest can leave a disk that does not boot, or a dump that CRIU does not take back.
            ortet_process::Error::Refused(_) | ortet_process::Error::Unclear(_) => {
                Error::Machine { kind: EventKind::VmmError, blame: Blame::Unknown, message }
            }
            _ => Error::Machine { kind: EventKind::VmmError, blame: Blame::Platform, message },
        }
    }
}

/// Nothing in a container can end its first process, but a lack of memory.
pub(super) fn of_exit(exit: &Exit) -> Event {
    let (kind, blame) = match exit.out_of_memory {
        true => (EventKind::OomKill, Blame::Guest),
        false => (EventKind::VmmExit, Blame::Platform),
    };
    Event::now(kind, blame, &exit.detail)
}

impl Pages for Dump {
    fn whole_size(&self) -> Option<u64> {
        Some(self.size())
    }

    fn read_at(&self, offset: u64, into: &mut [u8]) -> io::Result<()> {
        self.read_at(offset, into)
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

    fn surplus_threads(&self) -> usize {
        self.surplus_threads()
    }

    fn container(&self) -> Option<(u32, u32)> {
        Some((self.pid(), self.first_id()))
    }

    fn reclaim(&self, _: &Agent, _: &Metrics, _: crate::runtime::Depth) -> AgentCall {
        if self.file_cache_bytes() > LARGE_CACHE_BYTES {
            let record = self.clone();
            tokio::task::spawn_blocking(move || record.drop_file_cache());
        }
        Box::pin(std::future::ready(Ok(())))
    }

    fn is_stopped_from_outside(&self, held: bool) -> bool {
        !held && self.is_frozen()
    }

    fn time_starved(&self) -> HashMap<OsString, Duration> {
        ortet_vmm::time_starved(self.pid())
    }
}
