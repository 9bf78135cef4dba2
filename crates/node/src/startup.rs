//! Starting a node on a data directory, and stopping it.

use std::fs::{File, TryLockError};
use std::path::Path;
use std::process::Command;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use futures_util::future::BoxFuture;
use jiff::Timestamp;
use ortet_net::Network;
use ortet_store::{Layers, Repository};
use parking_lot::{Mutex, RwLock};
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

use crate::admission::Admission;
use crate::db::{Change, Db, Kind};
use crate::disk_reader::DiskReaders;
use crate::disk_space::DiskSpace;
use crate::error::{Doing, Error, Result};
use crate::machine::Host;
use crate::meters::Meters;
use crate::peers::Peers;
use crate::quota::Ledger;
use crate::runtime::{Runtimes, Supplies};
use crate::sandbox::Pool;
use crate::sharing::Sharing;
use crate::templates::Templates;
use crate::{Config, Inner, Node, random};

const TIDY_INTERVAL: Duration = Duration::from_secs(600);
const EVENTS_OUTLIVE_SANDBOX: Duration = Duration::from_secs(24 * 3600);
const RECEIPTS_KEPT_FOR: Duration = Duration::from_secs(24 * 3600);

/// The programs that the binary carries for the node.
pub struct Programs {
    /// The guest agent, a static executable.
    pub agent: &'static [u8],
    /// The command that runs the storage daemon with these options.
    pub storage_daemon: fn(&ortet_blockd::Options) -> Command,
    /// The command that runs [`ortet_diskreader::serve`].
    pub disk_reader: fn() -> Command,
}

/// What becomes of running sandboxes when the node stops.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Shutdown {
    /// They run on, and the next server adopts them.
    LeaveSandboxes,
    /// They are paused, so that no process of the node's is left.
    PauseSandboxes,
}

impl Node {
    /// Opens `data_dir`, which may be empty, adopts the sandboxes that run from it, and begins to build
    /// `base` if that is missing.
    pub async fn start(config: Config, data_dir: &Path, programs: Programs) -> Result<Self> {
        Self::start_on(config, data_dir, programs, |supplies| Box::pin(Runtimes::open(supplies)))
            .await
    }

    pub(crate) async fn start_on(
        config: Config,
        data_dir: &Path,
        programs: Programs,
        open_runtimes: impl FnOnce(Supplies<'_>) -> BoxFuture<'_, Result<Runtimes>>,
    ) -> Result<Self> {
        config.validate()?;
        let lock = lock_data_dir(data_dir)?;
        let data_dir = data_dir.canonicalize().doing("find the data directory")?;
        let db = Db::open(&data_dir.join("node.db"))?;
        let layers_dir = data_dir.join("layers");
        let layers = Layers::open(&layers_dir).doing("open the layers")?;
        let id = node_id(&db).await?;
        let store = config.store().with_environment();
        let repository = Repository::open(&store, &layers, &id).doing("use the repository")?;
        let network = Network::start(&config.network).await.doing("set up networking")?;
        let supplies = Supplies {
            config: &config,
            data_dir: &data_dir,
            db: &db,
            layers: &layers,
            network: &network,
            agent: programs.agent,
            has_repository: repository.is_some(),
        };
        let runtimes = open_runtimes(supplies).await?;
        let (frontend, frontend_why) = ortet_blockd::probe_frontend(config.storage.frontend);
        tracing::info!("serving disks over {frontend} ({frontend_why})");
        let sharing = repository
            .map(|found| Sharing::new(found, store.snapshot.clone(), &db))
            .transpose()?
            .map(Arc::new);
        let templates = Templates::open(&config, &data_dir, &db, &layers, sharing.clone())?;

        let disk = DiskSpace::open(&data_dir, config.storage.reserve_mb)?;
        let options = ortet_blockd::Options {
            dir: data_dir.join("blockd"),
            layers: layers_dir,
            frontend,
            cache: data_dir.join("cache"),
            reserve_bytes: disk.reserve_bytes,
            store,
        };
        let daemon = (programs.storage_daemon)(&options);
        let blockd = ortet_blockd::Client::connect_or_spawn(&options, daemon).await;
        let host = Host {
            runtimes,
            blockd: blockd.doing("start the storage daemon")?,
            roster: Mutex::default(),
            meters: Meters::new(),
            layers,
            network,
            admission: Admission::new(),
            disk,
            config: config.sandbox,
            tasks: TaskTracker::new(),
        };
        let node = Self(Arc::new(Inner {
            id,
            host: Arc::new(host),
            data_dir,
            db,
            sharing,
            cluster: OnceLock::new(),
            sandboxes: RwLock::default(),
            peers: Peers::new(config.peers),
            pool: Pool::default(),
            disk_readers: DiskReaders::new(programs.disk_reader),
            failed_copies: Mutex::default(),
            templates,
            quotas: config.quotas,
            runtime_rules: config.runtime,
            ledger: Ledger::default(),
            frontend,
            shutdown: OnceLock::new(),
            stopping: CancellationToken::new(),
            _lock: lock,
        }));

        let set_going = node.recover_sandboxes().await?;
        // Sandboxes are running now, so nothing below may stop the node.
        if let Err(error) = node.0.host.layers.sweep() {
            tracing::warn!(%error, "cannot remove unused layers");
        }
        set_going();
        node.tidy(true).await;
        node.start_sharing().await;
        if let Err(error) = node.provide_base().await {
            tracing::warn!(%error, "cannot begin to build the base template");
        }
        let stopping = &node.0.stopping;
        // This goes on during a shutdown, which waits for starts that a dead daemon would hang.
        tokio::spawn(node.clone().watch_storage());
        tokio::spawn(stopping.clone().run_until_cancelled_owned(node.clone().guard_memory()));
        tokio::spawn(stopping.clone().run_until_cancelled_owned(node.clone().guard_disk()));
        tokio::spawn(
            stopping.clone().run_until_cancelled_owned(node.clone().copy_registry_layers()),
        );
        node.0.host.tasks.spawn(node.clone().keep_pool());
        let tidier = node.clone();
        tokio::spawn(node.0.stopping.clone().run_until_cancelled_owned(async move {
            loop {
                tokio::time::sleep(TIDY_INTERVAL).await;
                tidier.tidy(false).await;
            }
        }));
        Ok(node)
    }

    /// Cancels builds, lets operations under way end, and deals with running sandboxes. The
    /// process should exit afterwards.
    pub async fn shutdown(&self, how: Shutdown) {
        let host = &self.0.host;
        // First, since a machine that is left running drops its layers, and still needs them.
        host.layers.close();
        self.0.shutdown.get_or_init(|| how);
        self.0.stopping.cancel();
        host.tasks.close();
        host.tasks.wait().await;
        self.stop_sharing().await;
        if let Err(error) = self.0.db.sync().await {
            tracing::warn!(%error);
        }
    }

    async fn tidy(&self, restarted: bool) {
        let events = self.0.db.prune_events(Timestamp::now() - EVENTS_OUTLIVE_SANDBOX).await;
        let receipts = self.0.db.prune_receipts(Timestamp::now() - RECEIPTS_KEPT_FOR).await;
        let templates = self.tidy_templates(restarted).await;
        for error in [events, receipts, templates].into_iter().filter_map(Result::err) {
            tracing::warn!(%error, "cannot tidy up");
        }
    }
}

fn lock_data_dir(dir: &Path) -> Result<File> {
    let what = format!("use the data directory {}", dir.display());
    let lock = File::create(dir.join("lock")).doing(&what)?;
    match lock.try_lock() {
        Err(TryLockError::WouldBlock) => Err(Error::Conflict(format!(
            "another node is using {}; stop it, or give this one its own --data-dir",
            dir.display()
        ))),
        other => other.map(|()| lock).doing(&what),
    }
}

async fn node_id(db: &Db) -> Result<String> {
    const KEY: &str = "node_id";
    if let Some(id) = db.get(Kind::Setting, KEY)? {
        return Ok(id);
    }
    let id = random::id();
    db.write(vec![Change::put(Kind::Setting, KEY, &id)]).await?;
    Ok(id)
}
