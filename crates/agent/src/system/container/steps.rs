//! Finds all that a build step has started, without a cgroup for it.
//!
//! Linux has long ignored the limit on file locks, but children still inherit it and cannot raise
//! it. So a step's number is kept there.

use std::fs;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use rustix::process::{Pid, Resource, Rlimit, Signal, kill_process};

use crate::error::{Context, Result, blocking, on_file};

/// Far above any real number of locks.
const FIRST_MARK: u64 = 1 << 40;

/// How long to wait before looking again for processes that were killed. No event reports their
/// exit.
const PAUSE: Duration = Duration::from_millis(2);

#[derive(Default)]
pub struct Steps(AtomicU64);

impl Steps {
    pub fn begin(&self) -> u64 {
        self.0.fetch_add(1, Ordering::Relaxed)
    }

    /// Kills all that is left of a step, and waits until it is gone.
    pub async fn end(&self, step: u64) -> Result<()> {
        while blocking(move || kill_members(step)).await? > 0 {
            tokio::time::sleep(PAUSE).await;
        }
        Ok(())
    }
}

/// Makes the calling process part of `step`.
pub fn join(step: u64) -> bool {
    let mark = Some(FIRST_MARK + step);
    rustix::process::setrlimit(Resource::Locks, Rlimit { current: mark, maximum: mark }).is_ok()
}

fn kill_members(step: u64) -> Result<usize> {
    let mark = (FIRST_MARK + step).to_string();
    let is_member = |pid: &Pid| {
        let limits = fs::read_to_string(format!("/proc/{}/limits", pid.as_raw_pid()));
        let limits = limits.unwrap_or_default();
        limits.lines().any(|line| line.starts_with("Max file locks") && line.contains(&mark))
    };
    let names = fs::read_dir("/proc").doing(on_file("list", "/proc"))?.flatten();
    let pids = names.filter_map(|entry| Pid::from_raw(entry.file_name().to_str()?.parse().ok()?));
    Ok(pids.filter(is_member).filter(|pid| kill_process(*pid, Signal::KILL).is_ok()).count())
}
