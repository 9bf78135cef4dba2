//! Stops and restarts user processes and disks, and keeps the time that processes have had to run.

use std::cell::RefCell;
use std::fs::File;
use std::os::fd::AsRawFd;
use std::os::unix::fs::FileExt;
use std::sync::Arc;
use std::time::Duration;

use ortet_agent_proto::control::Freeze;
use rustix::fs::OFlags;
use tokio::sync::{Mutex, watch};
use tokio::time::{Instant, sleep, timeout};

use super::cgroup::Cgroups;
use crate::error::{Code, Context, Result, check};
use crate::web::blocking;

const FIFREEZE: libc::Ioctl = 0xC004_5877;
const FITHAW: libc::Ioctl = 0xC004_5878;

/// How long processes get to stop. One that is in the middle of a disk operation finishes it first.
const PATIENCE: Duration = Duration::from_secs(10);

#[derive(Clone, Copy)]
enum Reading {
    /// It has run this long, and stands still.
    Stopped(Duration),
    /// It had run this long at that instant.
    Running(Duration, Instant),
}

impl Reading {
    fn now(self) -> Duration {
        match self {
            Self::Stopped(run) => run,
            Self::Running(run, since) => run + since.elapsed(),
        }
    }
}

/// A clock that stands still while user processes are frozen or the VM is paused.
#[derive(Clone)]
pub struct RunningClock(watch::Receiver<Reading>);

impl RunningClock {
    pub fn now(&self) -> Duration {
        self.0.borrow().now()
    }

    pub async fn sleep_until(mut self, time: Duration) {
        loop {
            let reading = *self.0.borrow_and_update();
            let left = time.saturating_sub(reading.now());
            tokio::select! {
                biased;
                Ok(()) = self.0.changed() => {}
                () = sleep(left), if matches!(reading, Reading::Running(..)) => return,
                else => return,
            }
        }
    }
}

pub struct Freezer {
    cgroups: Arc<Cgroups>,
    switch: File,
    clock: watch::Sender<Reading>,
    writable: RefCell<Vec<Arc<File>>>,
    /// Locked for as long as a freeze of the disks is under way, even if its caller has gone.
    frozen: Arc<Mutex<Vec<Arc<File>>>>,
}

impl Freezer {
    pub fn new(cgroups: Arc<Cgroups>) -> Result<Self> {
        let freezer = Self {
            switch: cgroups
                .sandbox
                .open("cgroup.freeze", OFlags::WRONLY)
                .cannot("open", "cgroup.freeze")?,
            cgroups,
            clock: watch::Sender::new(Reading::Running(Duration::ZERO, Instant::now())),
            writable: RefCell::default(),
            frozen: Arc::default(),
        };
        freezer.add_filesystem("/")?;
        Ok(freezer)
    }

    pub fn clock(&self) -> RunningClock {
        RunningClock(self.clock.subscribe())
    }

    /// Includes the filesystem at `path` in [`Freeze::Disks`].
    pub fn add_filesystem(&self, path: &str) -> Result<()> {
        self.writable.borrow_mut().push(Arc::new(File::open(path).cannot("open", path)?));
        Ok(())
    }

    pub async fn freeze(&self, what: Freeze) -> Result<()> {
        self.switch.write_at(b"1", 0).context("cannot freeze the processes")?;
        self.clock.send_modify(|reading| *reading = Reading::Stopped(reading.now()));
        timeout(PATIENCE, self.cgroups.sandbox.wait_for("frozen 1"))
            .await
            .map_err(|_| Code::DeadlineExceeded.error("the processes did not freeze in time"))??;
        if what == Freeze::Processes {
            return Ok(());
        }
        let mut frozen = self.frozen.clone().lock_owned().await;
        let writable = self.writable.borrow().clone();
        blocking(move || {
            for filesystem in writable.into_iter().skip(frozen.len()) {
                // SAFETY: this request ignores its argument.
                check(unsafe { libc::ioctl(filesystem.as_raw_fd(), FIFREEZE, 0) })
                    .context("cannot freeze a disk")?;
                frozen.push(filesystem);
            }
            Ok(())
        })
        .await
    }

    /// Runs on the event loop, because every thread of the pool may be waiting for these disks.
    pub async fn thaw_disks(&self) -> Result<()> {
        let mut frozen = self.frozen.lock().await;
        while let Some(filesystem) = frozen.pop() {
            // SAFETY: this request ignores its argument.
            check(unsafe { libc::ioctl(filesystem.as_raw_fd(), FITHAW, 0) })
                .context("cannot thaw a disk")?;
        }
        Ok(())
    }

    pub async fn thaw(&self) -> Result<()> {
        let disks = self.thaw_disks().await;
        self.clock
            .send_modify(|reading| *reading = Reading::Running(reading.now(), Instant::now()));
        self.switch.write_at(b"0", 0).context("cannot thaw the processes").and(disks)
    }
}
