//! Notices when user processes run out of memory, pids or disk.

use std::cell::Cell;
use std::fs::File;
use std::os::unix::fs::FileExt;
use std::sync::Arc;

use ortet_agent_proto::control::Incidents;
use tokio::signal::unix::{SignalKind, signal};

use super::disk::Disk;
use crate::error::{Context, Result};

/// ext4 refuses writes a little before its last block is used.
const FULL_BELOW_BYTES: u64 = 4 << 20;

pub struct IncidentWatcher {
    oom_kills: EventCounter,
    forks_refused: EventCounter,
    disk: Arc<Disk>,
    was_full: Cell<bool>,
    untold: Cell<Incidents>,
}

/// One counter in a cgroup's file of events.
struct EventCounter {
    file: File,
    key: &'static str,
    seen: Cell<u64>,
}

impl EventCounter {
    fn new(file: File, key: &'static str) -> Self {
        Self { file, key, seen: Cell::new(0) }
    }

    /// How much it has grown since the last call.
    fn growth(&self) -> u64 {
        let mut buffer = [0; 256];
        let length = self.file.read_at(&mut buffer, 0).unwrap_or(0);
        let text = String::from_utf8_lossy(&buffer[..length]);
        let count = text.lines().find_map(|line| line.strip_prefix(self.key)?.parse::<u64>().ok());
        count.map_or(0, |count| count.saturating_sub(self.seen.replace(count)))
    }
}

impl IncidentWatcher {
    /// Takes the files in which the users' cgroup counts its events.
    pub fn new(memory_events: File, pids_events: File, disk: Arc<Disk>) -> Self {
        Self {
            oom_kills: EventCounter::new(memory_events, "oom_kill "),
            forks_refused: EventCounter::new(pids_events, "max "),
            disk,
            was_full: Cell::new(false),
            untold: Cell::default(),
        }
    }

    /// What has happened since the last call.
    pub fn take(&self) -> Incidents {
        self.look();
        self.untold.take()
    }

    /// Drops what [`Self::look`] has seen.
    pub fn forget(&self) {
        self.untold.take();
    }

    pub fn look(&self) {
        self.look_at_disk();
        self.untold.update(|untold| Incidents {
            oom_kills: untold.oom_kills + self.oom_kills.growth(),
            forks_refused: untold.forks_refused + self.forks_refused.growth(),
            ..untold
        });
    }

    /// Checks the disk whenever a process exits. The kernel keeps no count of full disks, and the
    /// next command may free the space again.
    pub async fn follow_exits(&self) -> Result<()> {
        let mut exits = signal(SignalKind::child()).doing("watch for exits")?;
        while exits.recv().await.is_some() {
            self.look_at_disk();
        }
        Ok(())
    }

    fn look_at_disk(&self) {
        let free = self.disk.usage().map(|usage| usage.f_bavail * usage.f_bsize);
        let full = free.is_ok_and(|free| free < FULL_BELOW_BYTES);
        if !self.was_full.replace(full) && full {
            self.untold.update(|untold| Incidents { disk_filled: true, ..untold });
        }
    }
}
