//! The freezer of one cgroup v2 directory.

use std::fs::{self, File};
use std::io;
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags, Timespec, poll};

use crate::error::{Error, Result};

#[derive(Clone, Copy)]
pub struct Group<'a>(pub &'a Path);

impl Group<'_> {
    /// Whether the group has been told to freeze. Its threads may still be on their way.
    pub fn is_frozen(self) -> Result<bool> {
        Ok(self.read("cgroup.freeze")?.starts_with('1'))
    }

    pub fn set_frozen(self, frozen: bool) -> Result<()> {
        let path = self.0.join("cgroup.freeze");
        let file = File::options().write(true).open(&path);
        file.and_then(|file| file.write_all_at(if frozen { b"1" } else { b"0" }, 0))
            .map_err(Error::io(format_args!("write {}", path.display())))
    }

    /// Returns false if some thread has still not stopped after `timeout`.
    pub fn wait_until_frozen(self, timeout: Duration) -> Result<bool> {
        let path = self.0.join("cgroup.events");
        wait_until_frozen(&path, Instant::now() + timeout)
            .map_err(Error::io(format_args!("watch {}", path.display())))
    }

    /// The ids that the threads have on the host.
    pub fn threads(self) -> Result<Vec<i32>> {
        Ok(self.read("cgroup.threads")?.lines().filter_map(|line| line.parse().ok()).collect())
    }

    fn read(self, name: &str) -> Result<String> {
        let path = self.0.join(name);
        fs::read_to_string(&path).map_err(Error::io(format_args!("read {}", path.display())))
    }
}

fn wait_until_frozen(events: &Path, deadline: Instant) -> io::Result<bool> {
    let events = File::open(events)?;
    // The kernel holds an event back until 10 ms after the last one, so look earlier too.
    let mut timeout = Timespec { tv_sec: 0, tv_nsec: 50_000 };
    loop {
        let mut text = [0; 256];
        let length = events.read_at(&mut text, 0)?;
        if text[..length].split(|&byte| byte == b'\n').any(|line| line == b"frozen 1") {
            return Ok(true);
        }
        if Instant::now() >= deadline {
            return Ok(false);
        }
        match poll(&mut [PollFd::new(&events, PollFlags::PRI)], Some(&timeout)) {
            Ok(_) | Err(rustix::io::Errno::INTR) => {}
            Err(error) => return Err(error.into()),
        }
        timeout.tv_nsec = (timeout.tv_nsec * 3 / 2).min(100_000_000);
    }
}
