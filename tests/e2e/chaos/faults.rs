//! The faults, and the record of them by which a user tells an excusable failure from a bug.

use std::cell::{Cell, RefCell};
use std::fs::{self, File};
use std::os::unix::fs::FileExt;
use std::path::PathBuf;
use std::time::{Duration, SystemTime};

use fastrand::Rng;
use ortet_api::SandboxEvent;
use rustix::process::{Signal, kill_process};

use crate::harness::{self, Ballast, Node, ObjectStore, Stop, until};

/// How long after the end of a fault an event may still be about it.
const AFTERMATH_MS: i64 = 20_000;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Fault {
    KillServer,
    RestartServer,
    KillStorageWorker,
    KillStorageDaemon,
    KillVmm,
    /// The rest last for a few seconds, and are then mended.
    FillDisk,
    LoseLayer,
    DamageLayer,
    StoreOutage,
}

impl Fault {
    pub const ALL: [Self; 9] = [
        Self::KillServer,
        Self::KillStorageWorker,
        Self::FillDisk,
        Self::KillVmm,
        Self::StoreOutage,
        Self::RestartServer,
        Self::LoseLayer,
        Self::KillStorageDaemon,
        Self::DamageLayer,
    ];

    /// Whether it can be the cause of this event. The guests here do nothing wrong.
    fn explains(self, event: &SandboxEvent) -> bool {
        let ends_storage = self == Self::KillStorageDaemon
            || self == Self::KillStorageWorker && !Node::storage_rides_through();
        let ends_vms = ends_storage || matches!(self, Self::KillVmm | Self::DamageLayer);
        match (&*event.kind, &*event.blame) {
            ("connections_cut", "platform") => {
                matches!(self, Self::KillServer | Self::RestartServer)
            }
            ("disk_wait", "unknown") => self == Self::FillDisk,
            ("vmm_exit" | "vmm_error" | "paused", "platform") => ends_vms,
            ("storage_error", "platform") => {
                ends_storage || matches!(self, Self::FillDisk | Self::LoseLayer | Self::DamageLayer)
            }
            _ => false,
        }
    }
}

/// What the faults strike.
pub struct Host {
    pub node: Node,
    pub ballast: Option<Ballast>,
    pub store: Option<ObjectStore>,
}

#[derive(Default)]
pub struct Weather {
    /// Odd during a fault that can fail a request.
    storms: Cell<u64>,
    /// Odd during a fault that can end any running sandbox.
    floods: Cell<u64>,
    /// The cgroups of the VMMs that were killed, whose names hold their sandboxes' ids.
    shot: RefCell<String>,
    /// Each fault, with when it began and ended.
    history: RefCell<Vec<(Fault, i64, i64)>>,
    over: Cell<bool>,
}

/// A moment in the weather's history.
#[derive(Clone, Copy)]
pub struct Moment {
    storms: u64,
    floods: u64,
}

fn now_ms() -> i64 {
    SystemTime::UNIX_EPOCH.elapsed().unwrap().as_millis().try_into().unwrap()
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

    /// Whether a fault of the right kind was under way at the time of a failure, or had just been.
    pub fn explains(&self, event: &SandboxEvent) -> bool {
        let (time, history) = (event.time.as_millisecond(), self.history.borrow());
        let mut near = history.iter().filter(|it| it.1 <= time && time - AFTERMATH_MS <= it.2);
        near.any(|(fault, ..)| fault.explains(event))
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

    pub async fn strike(&self, host: &mut Host, fault: Fault, rng: &mut Rng) {
        println!("{} {fault:?}", now_ms());
        self.history.borrow_mut().push((fault, now_ms(), i64::MAX));
        let (storms, floods) = match fault {
            // Neither a request nor a sandbox may notice these.
            Fault::KillStorageWorker if Node::storage_rides_through() => (0, 0),
            Fault::StoreOutage => (0, 0),
            Fault::KillStorageWorker | Fault::KillStorageDaemon | Fault::DamageLayer => (1, 1),
            _ => (1, 0),
        };
        let mark = || {
            self.storms.update(|count| count + storms);
            self.floods.update(|count| count + floods);
        };
        mark();
        self.inflict(host, fault, rng).await;
        // The users' connections to a dead server are closed when this task next waits.
        tokio::time::sleep(Duration::from_millis(200)).await;
        mark();
        self.history.borrow_mut().last_mut().unwrap().2 = now_ms();
    }

    async fn inflict(&self, Host { node, ballast, store }: &mut Host, fault: Fault, rng: &mut Rng) {
        let duration = Duration::from_millis(rng.u64(500..3000));
        let a_while = || tokio::time::sleep(duration);
        match fault {
            Fault::KillServer => {
                node.stop(Stop::Crash).await;
                node.serve().await;
            }
            Fault::RestartServer => node.restart().await,
            Fault::KillStorageWorker => node.kill_storage_worker().await,
            Fault::KillStorageDaemon => node.kill_storage_daemon().await,
            Fault::KillVmm => {
                if let Some(vmm) = rng.choice(node.machines()) {
                    let cgroups = fs::read_to_string(vmm.proc("cgroup")).unwrap_or_default();
                    self.shot.borrow_mut().push_str(&cgroups);
                    let _ = kill_process(vmm.pid, Signal::KILL);
                }
            }
            Fault::FillDisk => {
                let ballast = ballast.as_ref().unwrap();
                ballast.leave_free(rng.choice([0, 2 << 20, 24 << 20, 60 << 20]).unwrap());
                a_while().await;
                ballast.empty();
            }
            Fault::StoreOutage => {
                let traffic = &store.as_ref().unwrap().traffic;
                let kinds = [harness::Fault::Cut, harness::Fault::Silence, harness::Fault::Errors];
                traffic.set_fault(rng.choice(kinds));
                a_while().await;
                traffic.set_fault(None);
            }
            Fault::LoseLayer => {
                let (layer, away) = (some_layer(node, rng), node.data_dir().join("away"));
                if fs::rename(&layer, &away).is_ok() {
                    if rng.bool() {
                        self.history
                            .borrow_mut()
                            .insert(0, (Fault::RestartServer, now_ms(), now_ms()));
                        node.restart().await;
                    }
                    a_while().await;
                    fs::rename(away, layer).unwrap();
                }
            }
            Fault::DamageLayer => {
                let Ok(file) = File::options().read(true).write(true).open(some_layer(node, rng))
                else {
                    return;
                };
                // Past the header, which is written again when a layer is finished.
                let length = file.metadata().unwrap().len().max(4097);
                let start = rng.u64(4096..length);
                let mut sound = vec![0; rng.choice([1, 4096, 1 << 20]).unwrap()];
                let read = file.read_at(&mut sound, start).unwrap();
                sound.truncate(read);
                file.write_all_at(&Vec::from_iter(sound.iter().map(|byte| !byte)), start).unwrap();
                a_while().await;
                file.write_all_at(&sound, start).unwrap();
            }
        }
    }
}

/// The files of a node's layers, without their pointers and traces.
pub fn layer_files(node: &Node) -> Vec<PathBuf> {
    let files = fs::read_dir(node.data_dir().join("layers")).unwrap().flatten();
    files
        .filter(|file| !file.file_name().to_string_lossy().contains('.'))
        .map(|it| it.path())
        .collect()
}

fn some_layer(node: &Node, rng: &mut Rng) -> PathBuf {
    rng.choice(layer_files(node)).unwrap_or_default()
}
