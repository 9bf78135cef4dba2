//! Freezes the writable disks, so that a capture without RAM finds them whole.
//!
//! Processes run on meanwhile. The kernel lets a write that is under way finish, and has the next
//! one wait, which interrupts nothing.

use std::cell::RefCell;
use std::fs::File;
use std::os::fd::AsRawFd;
use std::sync::Arc;

use tokio::sync::{Mutex, oneshot};

use crate::error::{Code, Context, Result, check, on_file};

const FIFREEZE: libc::Ioctl = 0xC004_5877;
const FITHAW: libc::Ioctl = 0xC004_5878;

#[derive(Default)]
pub struct Filesystems {
    writable: RefCell<Vec<Arc<File>>>,
    /// Those that the agent has frozen. Locked for as long as a freeze is under way, even if its
    /// caller has gone.
    frozen: Arc<Mutex<Vec<Arc<File>>>>,
}

impl Filesystems {
    /// Includes the filesystem at `path` in every freeze.
    pub fn add(&self, path: &str) -> Result<()> {
        self.writable.borrow_mut().push(Arc::new(File::open(path).doing(on_file("open", path))?));
        Ok(())
    }

    pub async fn freeze(&self) -> Result<()> {
        let mut frozen = self.frozen.clone().lock_owned().await;
        let (writable, (done, outcome)) = (self.writable.borrow().clone(), oneshot::channel());
        let freeze = move |filesystem: Arc<File>| match control(&filesystem, FIFREEZE) {
            // A user has frozen this filesystem already. That synced it, and the user will thaw it.
            Err(error) if error.raw_os_error() == Some(libc::EBUSY) => Ok(()),
            result => result.map(|()| frozen.push(filesystem)),
        };
        // This does not use the thread pool, because all of its threads may be waiting for a disk
        // that a user has frozen.
        std::thread::Builder::new()
            .spawn(move || {
                // A filesystem in an image file has to reach that file first. Twice, for an image
                // inside an image.
                (0..2).for_each(|_| rustix::fs::sync());
                done.send(writable.into_iter().try_for_each(freeze))
            })
            .doing("start a thread")?;
        let outcome = outcome.await.map_err(|error| Code::Internal.error(error.to_string()))?;
        outcome.doing("freeze a disk")
    }

    /// Runs on the event loop, because every thread of the pool may be waiting for these disks.
    pub async fn thaw(&self) -> Result<()> {
        let mut frozen = self.frozen.lock().await;
        while let Some(filesystem) = frozen.pop() {
            match control(&filesystem, FITHAW) {
                // Root has thawed it already.
                Err(error) if error.raw_os_error() == Some(libc::EINVAL) => {}
                result => result.doing("thaw a disk")?,
            }
        }
        Ok(())
    }
}

fn control(filesystem: &File, request: libc::Ioctl) -> std::io::Result<()> {
    // SAFETY: both requests ignore their argument.
    check(unsafe { libc::ioctl(filesystem.as_raw_fd(), request, 0) })
}
