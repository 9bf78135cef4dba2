//! Opens a data directory: its records, its layers, and the machines that run on them.

use std::fs::{File, TryLockError};
use std::path::Path;
use std::sync::Arc;

use futures_util::future::BoxFuture;
use ortet_net::Network;
use ortet_store::{Layers, Repository};

use super::Programs;
use crate::capacity::Capacity;
use crate::error::{Context, Error, Result};
use crate::history::{HistoryLogs, LogServices};
use crate::lifetime::Lifetime;
use crate::machine::{MachineServices, Machines, Roster};
use crate::meters::Meters;
use crate::records::{Change, Kind, Records};
use crate::repository::RepositoryClient;
use crate::runtime::{Dependencies, Runtimes};
use crate::secrets::{Keyring, ProxyAuthority, Secrets};
use crate::{Config, random};

/// The components that all others stand on.
pub(crate) struct Foundation {
    pub id: String,
    pub records: Records,
    pub repository: Option<RepositoryClient>,
    pub layers: Layers,
    pub secrets: Arc<Secrets>,
    pub authority: Arc<ProxyAuthority>,
    pub capacity: Arc<Capacity>,
    pub machines: Arc<Machines>,
    pub history: Arc<HistoryLogs>,
    pub meters: Meters,
    pub lifetime: Lifetime,
    pub frontend: ortet_blockd::Frontend,
    pub lock: File,
}

impl Foundation {
    pub(crate) async fn open(
        config: &Config,
        data_dir: &Path,
        programs: &Programs,
        open_runtimes: impl FnOnce(Dependencies<'_>) -> BoxFuture<'_, Result<Runtimes>>,
    ) -> Result<Self> {
        let lock = lock_data_dir(data_dir)?;
        let records = Records::open(&data_dir.join("node.db"))?;
        let layers = Layers::open(&data_dir.join("layers")).doing("open the layers")?;
        let id = node_id(&records).await?;
        let store = config.store().with_environment();
        let repository = Repository::open(&store, &layers, &id).doing("use the repository")?;
        let lifetime = Lifetime::default();
        let repository = match repository {
            Some(it) => Some(RepositoryClient::connect(it, &records, &lifetime).await?),
            None => None,
        };
        let keyring = Arc::new(Keyring::open(&config.secrets, data_dir)?);
        let secrets = Secrets::new(&records, repository.as_ref(), &keyring, &lifetime);
        let authority = ProxyAuthority::new(&records, repository.as_ref(), &keyring);
        let network = Network::start(&config.network).await.doing("set up networking")?;
        let dependencies = Dependencies {
            config,
            data_dir,
            records: &records,
            layers: &layers,
            network: &network,
            agent: programs.agent,
            has_repository: repository.is_some(),
        };
        let runtimes = open_runtimes(dependencies).await?;
        let (frontend, frontend_why) = ortet_blockd::probe_frontend(config.storage.frontend);
        tracing::info!("serving disks over {frontend} ({frontend_why})");

        let (roster, meters) = (Arc::new(Roster::default()), Meters::new());
        let capacity = Capacity::open(config, data_dir, roster.clone(), &meters, &lifetime)?;
        let options = ortet_blockd::Options {
            dir: data_dir.join("blockd"),
            layers: layers.dir().into(),
            frontend,
            cache: data_dir.join("cache"),
            reserve_bytes: capacity.disk.reserve_bytes,
            store,
        };
        let daemon = (programs.storage_daemon)(&options);
        let blockd = ortet_blockd::Client::connect_or_spawn(&options, daemon).await;
        let blockd = blockd.doing("start the storage daemon")?;
        let services = MachineServices {
            authority: authority.clone(),
            volumes: crate::volumes::open_store(&config.volumes, data_dir, &capacity)?,
            layers: layers.clone(),
            capacity: capacity.clone(),
            config: config.sandbox.clone(),
            meters: meters.clone(),
            lifetime: lifetime.clone(),
        };
        let machines = Machines::new(runtimes, blockd, network, roster, services);
        let services = LogServices {
            node_id: id.clone(),
            config: config.history.clone(),
            records: records.clone(),
            repository: repository.clone(),
            secrets: secrets.clone(),
            capacity: capacity.clone(),
        };
        let history = HistoryLogs::open(data_dir, services);
        Ok(Self {
            id,
            records,
            repository,
            layers,
            secrets,
            authority,
            capacity,
            machines,
            history,
            meters,
            lifetime,
            frontend,
            lock,
        })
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

async fn node_id(records: &Records) -> Result<String> {
    const KEY: &str = "node_id";
    if let Some(id) = records.get(Kind::Setting, KEY)? {
        return Ok(id);
    }
    let id = random::id();
    records.write(vec![Change::put(Kind::Setting, KEY, &id)]).await?;
    Ok(id)
}
