//! Whether a frozen container only waits, and for how long. All of this blocks.
//!
//! The freezer knows the timeouts of system calls. CRIU restores every other kind of timer with the
//! time that it had left, however long the container was away, so one that has any is never idle.

use std::fs;
use std::path::Path;
use std::time::Duration;

use crate::container::State;
use crate::error::Result;
use crate::{Record, criu, obstacles};

impl State {
    /// The time from its freeze until a process will run again by itself. `None` if one was at
    /// work, or if that is not known.
    fn idle_time(&self) -> Option<Duration> {
        let calls = self.capture.calls.as_ref()?;
        let is_settled = || !obstacles::should_freeze_again(&self.record, calls);
        calls.idle_time().filter(|_| !has_timers(&self.record) && is_settled())
    }

    /// The same with all that only a dump shows.
    pub(crate) fn idle_time_in_dump(&self) -> Option<Duration> {
        let images = self.capture.criu.as_ref()?.images()?;
        self.idle_time().filter(|_| !may_have_alarm(&images))
    }

    /// The same for a container that runs, and goes on running.
    pub(crate) fn look_for_idleness(&mut self) -> Result<Option<Duration>> {
        if self.record.cgroup.runnable_threads(0) > 0 {
            return Ok(None);
        }
        let time = self.freeze().ok().and_then(|()| self.idle_time());
        self.thaw().map(|()| time)
    }
}

/// Whether a process has a POSIX timer, or a timerfd that is set.
fn has_timers(record: &Record) -> bool {
    let has_one = |pid: u32| {
        let is_set_timerfd = |entry: fs::DirEntry| {
            let info = Path::new(&format!("/proc/{pid}/fdinfo")).join(entry.file_name());
            let is_unset = |it: String| it.contains("it_value: (0, 0)\nit_interval: (0, 0)");
            fs::read_link(entry.path()).is_ok_and(|link| link == *"anon_inode:[timerfd]")
                && !fs::read_to_string(info).is_ok_and(is_unset)
        };
        let mut descriptors = fs::read_dir(format!("/proc/{pid}/fd")).ok()?.flatten();
        let posix_timers = fs::read(format!("/proc/{pid}/timers")).ok()?;
        Some(!posix_timers.is_empty() || descriptors.any(is_set_timerfd))
    };
    record.cgroup.members().into_iter().any(|pid| has_one(pid).unwrap_or(true))
}

/// Whether a process in the folder of a dump may have an alarm set, which `/proc` does not show.
fn may_have_alarm(images: &Path) -> bool {
    let Ok(entries) = fs::read_dir(images) else { return true };
    let mut tasks = entries.flatten().filter(|it| criu::is_task(&it.file_name().to_string_lossy()));
    tasks.any(|task| fs::read(task.path()).and_then(|it| criu::has_alarm(&it)).unwrap_or(true))
}
