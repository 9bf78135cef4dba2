//! What the tests of the components hand them. Records, layers, the storage daemon and networks
//! are real, and the runtime is the [fake one](crate::runtime::fake).

use std::fs;
use std::path::Path;
use std::process::Command;
use std::sync::Arc;
use std::time::{Duration, Instant};

use ortet_image::ImageConfig;
use ortet_store::{Layers, Repository, Stack};
use rustix::mount::{UnmountFlags, unmount};
use rustix::process::{Pid, Signal, kill_process_group};
use tempfile::TempDir;

use crate::model::Provenance;
use crate::model::snapshot::{Layout, MIB, Snapshot};
use crate::node::Foundation;
use crate::pool::{IsOffered, Pool};
use crate::records::Records;
use crate::repository::RepositoryClient;
use crate::runtime::fake::Guests;
use crate::sandbox::NewSandboxes;
use crate::{Config, Node, Programs, RuntimeName, Settings, Shutdown, Size};

pub(crate) const TEAM: &str = "team";
pub(crate) const HOUR: Duration = Duration::from_secs(3600);
pub(crate) const SIZE: Size = Size { vcpus: 1, memory_mib: 128 };

const OPTIONS_VARIABLE: &str = "ORTET_TEST_BLOCKD_OPTIONS";
const PROGRAMS: Programs = Programs { agent: &[], storage_daemon, disk_reader: || unreachable!() };

/// A config under which neither the host's load nor its free space refuses anything.
pub(crate) fn config() -> Config {
    let mut config = Config::default();
    config.templates.build_base = false;
    config.storage.frontend = ortet_blockd::Frontend::Fuse;
    (config.sandbox.pool_size, config.network.pool) = (0, 0);
    (config.sandbox.host_reserve_mb, config.storage.reserve_mb) = (Some(0), Some(0));
    config.sandbox.max_load_per_cpu = 10_000.0;
    config.runtime.allowed.push(RuntimeName::Process);
    config
}

pub(crate) fn blank_image() -> Snapshot {
    let layout = Layout {
        size: SIZE,
        config: ImageConfig::default(),
        mounts: Vec::new(),
        runtime: RuntimeName::Process,
        trusted: true,
        volumes: Vec::new(),
    };
    Snapshot { layout, disks: vec![Stack { layers: Vec::new(), size: MIB }], memory: None }
}

/// A request for sandboxes of [`TEAM`] that run for an hour.
pub(crate) fn new_sandboxes(from: Snapshot) -> NewSandboxes {
    let provenance = Provenance {
        team: TEAM.into(),
        template_id: "template".into(),
        alias: None,
        parent: None,
        ancestors: Vec::new(),
        start: None,
        history: None,
    };
    let (from, settings) = (Arc::new(from), Settings::default());
    NewSandboxes { provenance, from, settings, timeout: HOUR, idempotency_key: None }
}

pub(crate) async fn until(what: &str, mut holds: impl FnMut() -> bool) {
    let limit = Instant::now() + Duration::from_secs(120);
    while !holds() {
        assert!(Instant::now() < limit, "waited two minutes until {what}");
        tokio::time::sleep(Duration::from_millis(1)).await;
    }
}

/// Records and layers, for components that run no machines.
pub(crate) struct Parts {
    pub records: Records,
    pub layers: Layers,
    pub dir: TempDir,
}

impl Parts {
    pub(crate) fn new() -> Self {
        let dir = TempDir::new().unwrap();
        let records = Records::open(&dir.path().join("node.db")).unwrap();
        Self { records, layers: Layers::open(&dir.path().join("layers")).unwrap(), dir }
    }

    /// A disk of one layer, which starts with `content`.
    pub(crate) fn stack(&self, content: &[u8]) -> Stack {
        let (mut layer, mut block) = (self.layers.create(MIB).unwrap(), content.to_vec());
        block.resize(content.len().next_multiple_of(4096), 0);
        layer.write(0, &block).unwrap();
        Stack { layers: vec![layer.finish().unwrap()], size: MIB }
    }

    /// A repository in a folder, as the node of this id uses it.
    pub(crate) fn repository(&self, node: &str) -> RepositoryClient {
        self.repository_in(&self.dir.path().join("repository"), node)
    }

    /// The same in a folder that other nodes may share.
    pub(crate) fn repository_in(&self, folder: &Path, node: &str) -> RepositoryClient {
        let mut config = ortet_store::Config::default();
        fs::create_dir_all(folder).unwrap();
        config.backend.posix_fs.snapshot_store = Some(folder.into());
        RepositoryClient::new(Repository::open(&config, &self.layers, node).unwrap().unwrap())
    }
}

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
    command.args(["--exact", "testing::daemon", "--ignored", "--nocapture"]);
    command.env(OPTIONS_VARIABLE, serde_json::to_string(options).unwrap());
    command
}

/// A data directory with its storage daemon and its guests, which outlive each server.
pub(crate) struct Site {
    pub config: Config,
    pub guests: Guests,
    pub dir: TempDir,
}

impl Site {
    pub(crate) fn new() -> Self {
        assert!(rustix::process::geteuid().is_root(), "these tests mount FUSE, which needs root");
        Self { config: config(), guests: Guests::default(), dir: TempDir::new().unwrap() }
    }

    /// A child that another test has forked shares the last server's lock until it runs its program.
    fn await_lock(&self) {
        let lock = std::fs::File::create(self.dir.path().join("lock")).unwrap();
        // Closing would not release it, for the same reason.
        lock.lock().and_then(|()| lock.unlock()).unwrap();
    }

    /// Runs `test` with only the records and the machines.
    pub(crate) fn with_machines<T>(&self, test: impl AsyncFnOnce(&Foundation) -> T) -> T {
        self.await_lock();
        tokio::runtime::Runtime::new().unwrap().block_on(async {
            let guests = self.guests.clone();
            let foundation =
                Foundation::open(&self.config, self.dir.path(), &PROGRAMS, |dependencies| {
                    Box::pin(async move { Ok(guests.runtimes(dependencies.network)) })
                });
            let foundation = foundation.await.unwrap();
            let outcome = test(&foundation).await;
            foundation.lifetime.stop(Shutdown::LeaveSandboxes).await;
            outcome
        })
    }

    pub(crate) fn pool(&self, foundation: &Foundation, is_offered: IsOffered) -> Arc<Pool> {
        let Foundation { machines, capacity, lifetime, .. } = foundation;
        Pool::new(&self.config.sandbox, machines, capacity, lifetime, is_offered)
    }

    /// Starts a whole node, and stops it after `test`.
    pub(crate) fn with_node<T>(&self, end: Shutdown, test: impl AsyncFnOnce(&Node) -> T) -> T {
        self.await_lock();
        // Its end also ends the node's tasks, which hold the data directory's lock.
        tokio::runtime::Runtime::new().unwrap().block_on(async {
            let (config, guests) = (self.config.clone(), self.guests.clone());
            let node = Node::start_on(config, self.dir.path(), PROGRAMS, |dependencies| {
                Box::pin(async move { Ok(guests.runtimes(dependencies.network)) })
            });
            let node = node.await.unwrap();
            let outcome = test(&node).await;
            node.shutdown(end).await;
            outcome
        })
    }
}

impl Drop for Site {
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
