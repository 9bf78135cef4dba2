//! Kills a node's storage daemon, in part or whole.

use std::fs;

use rustix::process::{Pid, Signal, kill_process, kill_process_group};

use super::{Node, Process, until};

impl Node {
    /// Whether this kernel lets guests outlive the daemon's worker.
    pub fn storage_rides_through() -> bool {
        let release = fs::read_to_string("/proc/sys/kernel/osrelease").unwrap();
        let version: Vec<u32> = release.split('.').take(2).flat_map(str::parse).collect();
        version >= vec![6, 9]
    }

    /// The keeper and the worker, once both run.
    pub async fn storage_daemon(&self) -> [Process; 2] {
        let mut found = None;
        until("the storage daemon runs", async || {
            let pids = fs::read_to_string(self.data_dir().join("blockd/pids")).unwrap_or_default();
            let own = |pid: &str| {
                let pid = Pid::from_raw(pid.parse().ok()?)?;
                self.processes().into_iter().find(|process| process.pid == pid)
            };
            found = pids.split_whitespace().filter_map(own).collect::<Vec<_>>().try_into().ok();
            found.is_some()
        })
        .await;
        found.unwrap()
    }

    /// Returns when it has been replaced.
    pub async fn kill_storage_worker(&self) {
        let [_, worker] = self.storage_daemon().await;
        kill_process(worker.pid, Signal::KILL).unwrap();
        self.until_replaced(&worker).await;
    }

    /// Returns when it has been replaced.
    pub async fn kill_storage_daemon(&self) {
        let [keeper, worker] = self.storage_daemon().await;
        kill_process_group(keeper.pid, Signal::KILL).unwrap();
        self.until_replaced(&worker).await;
    }

    async fn until_replaced(&self, worker: &Process) {
        until("a new worker runs", async || self.storage_daemon().await[1].pid != worker.pid).await;
    }
}
