//! A VM that ended while no server ran.
//!
//! It is adopted like one that runs, and reports its exit at once. So its sandbox gets the same
//! events, and keeps the same disk, as if a server had watched.

use std::io;
use std::os::fd::OwnedFd;

use futures_util::future::BoxFuture;
use ortet_vmm::{Capture, Error, Exit, HeadStart, Result, Vm, VmRecord};

pub(super) struct Ended {
    pub record: VmRecord,
    pub exit: Exit,
}

impl Ended {
    fn refuse<T>(&self) -> Result<T> {
        Err(Error::Exited(self.exit.clone()))
    }
}

#[async_trait::async_trait]
impl Vm for Ended {
    async fn pause(&mut self) -> Result<()> {
        self.refuse()
    }

    async fn copy_ahead(&mut self) -> Result<HeadStart> {
        self.refuse()
    }

    async fn capture(&mut self, _: HeadStart) -> Result<Capture> {
        self.refuse()
    }

    fn commit(&mut self) {}

    async fn resume(&mut self) -> Result<()> {
        self.refuse()
    }

    async fn kill(&mut self) {}

    fn exited(&self) -> BoxFuture<'static, Exit> {
        Box::pin(std::future::ready(self.exit.clone()))
    }

    fn record(&self) -> VmRecord {
        self.record.clone()
    }

    fn netns(&self) -> io::Result<OwnedFd> {
        Err(io::Error::other(self.exit.to_string()))
    }

    fn detach(self: Box<Self>) {}
}
