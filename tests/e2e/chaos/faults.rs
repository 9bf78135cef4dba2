//! The faults, and the record of them by which a user tells an excusable failure from a bug.

use std::cell::{Cell, RefCell};
use std::fs;
use std::time::Duration;

use fastrand::Rng;
use rustix::process::{Signal, kill_process};

use crate::harness::{Node, Stop, until};

#[derive(Clone, Copy, Debug)]
pub enum Fault {
    KillServer,
    RestartServer,
    KillStorageWorker,
    KillStorageDaemon,
    KillVmm,
}

impl Fault {
    pub const ALL: [Self; 5] = [
        Self::KillServer,
        Self::KillStorageWorker,
        Self::KillVmm,
        Self::RestartServer,
        Self::KillStorageDaemon,
    ];
}

#[derive(Default)]
pub struct Weather {
    /// Odd during a fault that can fail a request.
    storms: Cell<u64>,
    /// Odd during a fault that ends every running sandbox.
    floods: Cell<u64>,
    /// The cgroups of the VMMs that were killed, whose names hold their sandboxes' ids.
    shot: RefCell<String>,
    over: Cell<bool>,
}

/// A moment in the weather's history.
#[derive(Clone, Copy)]
pub struct Moment {
    storms: u64,
    floods: u64,
}

impl Weather {
    pub fn now(&self) -> Moment {
        Moment { storms: self.storms.get(), floods: self.floods.get() }
    }

    pub fn stormed_since(&self, then: Moment) -> bool {
        then.storms % 2 == 1 || then.storms != self.storms.get()
    }

    /// Whether a fault may have ended a sandbox that has run since `then`.
    pub fn may_have_ended(&self, id: &str, then: Moment) -> bool {
        then.floods % 2 == 1 || then.floods != self.floods.get() || self.shot.borrow().contains(id)
    }

    pub async fn calm(&self) {
        until("a fault is over", async || self.storms.get().is_multiple_of(2)).await;
    }

    pub fn end(&self) {
        self.over.set(true);
    }

    pub fn is_over(&self) -> bool {
        self.over.get()
    }

    pub async fn strike(&self, node: &mut Node, fault: Fault, rng: &mut Rng) {
        println!("{:.3?} {fault:?}", std::time::SystemTime::UNIX_EPOCH.elapsed().unwrap());
        let floods = match fault {
            // Neither a request nor a sandbox may notice this one.
            Fault::KillStorageWorker if Node::storage_rides_through() => {
                return node.kill_storage_worker().await;
            }
            Fault::KillStorageWorker | Fault::KillStorageDaemon => 1,
            _ => 0,
        };
        let mark = || {
            self.storms.update(|count| count + 1);
            self.floods.update(|count| count + floods);
        };
        mark();
        match fault {
            Fault::KillServer => {
                node.stop(Stop::Crash).await;
                node.serve().await;
            }
            Fault::RestartServer => node.restart().await,
            Fault::KillStorageWorker => node.kill_storage_worker().await,
            Fault::KillStorageDaemon => node.kill_storage_daemon().await,
            Fault::KillVmm => {
                if let Some(vmm) = rng.choice(node.vmms()) {
                    let cgroups = fs::read_to_string(vmm.proc("cgroup")).unwrap_or_default();
                    self.shot.borrow_mut().push_str(&cgroups);
                    let _ = kill_process(vmm.pid, Signal::KILL);
                }
            }
        }
        // The users' connections to a dead server are closed when this task next waits.
        tokio::time::sleep(Duration::from_millis(200)).await;
        mark();
    }
}
