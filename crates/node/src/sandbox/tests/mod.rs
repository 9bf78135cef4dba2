//! The lifecycle on a [fake runtime](crate::runtime::fake). Records, layers, the storage daemon and
//! networks are real, so this needs root.

mod lifecycle;
mod refusals;

use std::fs;
use std::process::Command;
use std::sync::Arc;
use std::time::{Duration, Instant};

use ortet_image::ImageConfig;
use ortet_store::Stack;
use rustix::mount::{UnmountFlags, unmount};
use rustix::process::{Pid, Signal, kill_process_group};
use tempfile::TempDir;

use super::Descent;
use super::launch::Order;
use crate::runtime::fake::{Guest, Guests};
use crate::snapshot::{Layout, MIB, Snapshot};
use crate::{
    Blame, Config, EventKind, Fork, Node, Programs, Result, RuntimeName, Settings, Shutdown, Size,
    Wake,
};

const OPTIONS_VARIABLE: &str = "ORTET_TEST_BLOCKD_OPTIONS";
const TEAM: &str = "team";
const HOUR: Duration = Duration::from_secs(3600);

/// Not a test: the other tests run this binary again, for this function to be the daemon.
#[test]
#[ignore = "this is the storage daemon that the other tests start"]
fn daemon() {
    if let Ok(options) = std::env::var(OPTIONS_VARIABLE) {
        ortet_blockd::run(serde_json::from_str(&options).unwrap(), None).unwrap();
    }
}

fn storage_daemon(options: &ortet_blockd::Options) -> Command {
    let mut command = Command::new(std::env::current_exe().unwrap());
    command.args(["--exact", "sandbox::tests::daemon", "--ignored", "--nocapture"]);
    command.env(OPTIONS_VARIABLE, serde_json::to_string(options).unwrap());
    command
}

/// A data directory and its guests, which outlive each server.
struct Rig {
    dir: TempDir,
    guests: Guests,
}

/// One life of a node.
struct Server<'a> {
    node: Node,
    guests: &'a Guests,
}

impl Rig {
    fn new() -> Self {
        assert!(rustix::process::geteuid().is_root(), "these tests mount FUSE, which needs root");
        Self { dir: TempDir::new().unwrap(), guests: Guests::default() }
    }

    /// Starts a server, and stops it after `test` with its sandboxes left as they are.
    fn serve<T>(&self, test: impl AsyncFnOnce(&Server<'_>) -> T) -> T {
        self.serve_until(Shutdown::LeaveSandboxes, test)
    }

    fn serve_until<T>(&self, end: Shutdown, test: impl AsyncFnOnce(&Server<'_>) -> T) -> T {
        let mut config = Config::default();
        config.templates.build_base = false;
        config.storage.frontend = ortet_blockd::Frontend::Fuse;
        (config.sandbox.pool_size, config.network.pool) = (0, 0);
        (config.sandbox.host_reserve_mb, config.storage.reserve_mb) = (Some(0), Some(0));
        config.runtime.allowed.push(RuntimeName::Process);
        let programs = Programs { agent: &[], storage_daemon, disk_reader: || unreachable!() };
        // Its end also ends the server's tasks, which hold the data directory's lock.
        tokio::runtime::Runtime::new().unwrap().block_on(async {
            let guests = self.guests.clone();
            let node = Node::start_on(config, self.dir.path(), programs, |supplies| {
                Box::pin(async move { Ok(guests.runtimes(supplies.network)) })
            });
            let server = Server { node: node.await.unwrap(), guests: &self.guests };
            let outcome = test(&server).await;
            server.node.shutdown(end).await;
            outcome
        })
    }
}

impl Drop for Rig {
    fn drop(&mut self) {
        let blockd = self.dir.path().join("blockd");
        let pids = fs::read_to_string(blockd.join("pids")).unwrap_or_default();
        let lock = fs::File::open(blockd.join("daemon.lock"));
        let is_running = lock.is_ok_and(|lock| lock.try_lock_shared().is_err());
        // The keeper leads the group, whose id is therefore its pid.
        let keeper = pids.split(' ').next().and_then(|pid| Pid::from_raw(pid.parse().ok()?));
        if let Some(keeper) = keeper.filter(|_| is_running) {
            let _ = kill_process_group(keeper, Signal::KILL);
        }
        let _ = unmount(blockd.join("mnt"), UnmountFlags::DETACH);
    }
}

fn blank_image() -> Snapshot {
    let layout = Layout {
        size: Size { vcpus: 1, memory_mib: 128 },
        config: ImageConfig::default(),
        mounts: Vec::new(),
        runtime: RuntimeName::Process,
        trusted: true,
    };
    Snapshot { layout, disks: vec![Stack { layers: Vec::new(), size: MIB }], memory: None }
}

impl Server<'_> {
    async fn launch(&self, from: Snapshot) -> Result<String> {
        let descent = Descent {
            team: TEAM.into(),
            template_id: "template".into(),
            alias: None,
            parent: None,
            ancestors: Vec::new(),
            start: None,
        };
        let (from, settings) = (Arc::new(from), Settings::default());
        let order = Order { descent, from, settings, timeout: HOUR, repeat: None };
        Ok(self.node.launch(order).await?.id.clone())
    }

    /// A sandbox that has 1 in its memory and 2 on its disk.
    async fn create(&self) -> String {
        let id = self.launch(blank_image()).await.unwrap();
        self.guest(&id).write((1, 2));
        id
    }

    fn guest(&self, id: &str) -> Guest {
        self.guests.of(id).expect("it has no guest")
    }

    async fn resume(&self, id: &str, disk_only: bool) -> Result<Guest> {
        let how = Wake { timeout: HOUR, must_be_paused: true, disk_only, ..Wake::default() };
        self.node.wake(TEAM, id, how).await.map(|_| self.guest(id))
    }

    async fn fork(&self, id: &str, disk_only: bool) -> Result<Guest> {
        let request = Fork { count: 1, disk_only, ..Fork::default() };
        let child = self.node.fork(TEAM, id, request, |_| {}).await?.remove(0)?;
        Ok(self.guest(&child.info.id))
    }

    /// Has a sandbox reach its deadline.
    async fn expire(&self, id: &str) {
        self.node.set_timeout(TEAM, id, Duration::ZERO).await.unwrap();
        self.until_at_rest(id).await;
    }

    async fn until_at_rest(&self, id: &str) {
        let limit = Instant::now() + Duration::from_secs(120);
        while !self.node.sandbox(TEAM, id).unwrap().is_at_rest() {
            assert!(Instant::now() < limit, "it still runs after two minutes");
            tokio::time::sleep(Duration::from_millis(1)).await;
        }
        self.settle(id).await;
    }

    /// Waits until the sandbox's task has done what it was doing.
    async fn settle(&self, id: &str) {
        self.node.ask(TEAM, id, |_| Box::pin(async { Ok(()) })).await.unwrap();
    }

    /// The events that no client asked for.
    async fn mishaps(&self, id: &str) -> Vec<(EventKind, Blame)> {
        let events = self.node.events(TEAM, id).await.unwrap().into_iter();
        events.filter(|it| it.blame != Blame::Client).map(|it| (it.kind, it.blame)).collect()
    }

    fn counted_as_running(&self) -> u64 {
        self.node.status().unwrap().running.sandboxes
    }
}
