//! An instance that ended while no server ran.
//!
//! It is adopted like one that runs, and reports its exit at once. So its sandbox gets the same
//! events, and keeps the same disk, as if a server had watched.

use std::collections::HashMap;
use std::ffi::OsString;
use std::time::Duration;

use futures_util::future::BoxFuture;

use super::{Copied, HeadStart, Instance, Probe, Started};
use crate::error::{Error, Result};
use crate::events::Event;
use crate::records::InstanceRecord;

pub(super) struct Ended {
    record: InstanceRecord,
    end: Event,
}

impl Ended {
    pub(super) fn started(record: &InstanceRecord, end: Event) -> Started {
        Started { instance: Box::new(Self { record: record.clone(), end }), suspended: false }
    }

    fn refuse<T>(&self) -> Result<T> {
        Err(Error::of_end(&self.end, &self.end.detail))
    }
}

#[async_trait::async_trait]
impl Instance for Ended {
    async fn copy(
        &mut self,
        _: Option<HeadStart>,
        _: BoxFuture<'_, Result<()>>,
    ) -> Result<Option<Copied>> {
        self.refuse()
    }

    async fn suspend(&mut self) -> Result<()> {
        self.refuse()
    }

    async fn resume(&mut self) -> Result<()> {
        self.refuse()
    }

    async fn kill(&mut self) {}

    fn exited(&self) -> BoxFuture<'static, Event> {
        Box::pin(std::future::ready(self.end.clone()))
    }

    fn record(&self) -> InstanceRecord {
        self.record.clone()
    }

    fn probe(&self) -> Box<dyn Probe> {
        Box::new(NoProcess)
    }

    fn detach(self: Box<Self>) {}
}

struct NoProcess;

impl Probe for NoProcess {
    fn kill(&self) {}

    fn private_bytes(&self) -> u64 {
        0
    }

    fn is_stopped_from_outside(&self, _: bool) -> bool {
        false
    }

    fn time_starved(&self) -> HashMap<OsString, Duration> {
        HashMap::new()
    }
}
