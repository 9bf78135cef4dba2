//! Hands each component the others that it uses.

use std::path::Path;
use std::sync::Arc;

use ortet_egress::{Proxy, ProxyServices};

use super::foundation::Foundation;
use super::{Node, Programs};
use crate::builds::{BuildServices, Builds, DiskCache};
use crate::capacity::StorageQuota;
use crate::catalog::Catalog;
use crate::cluster::Membership;
use crate::diffs::{Diffs, Flusher};
use crate::disk_reader::DiskReaders;
use crate::downloads::{RecordedBytes, Recordings};
use crate::egress::EgressEvents;
use crate::error::{Error, Result};
use crate::histories::Histories;
use crate::journal::Journal;
use crate::launcher::Launcher;
use crate::lineage::Lineage;
use crate::monitor::Monitor;
use crate::peers::Peers;
use crate::policy_check::PolicyCheck;
use crate::pool::Pool;
use crate::receipts::Receipts;
use crate::replication::{PauseServices, Pauses, Replication, TemplateMirror};
use crate::sandbox::{Drain, SandboxTable, Sandboxes, Services, Summaries};
use crate::services::NamedServices;
use crate::snapshots::Snapshots;
use crate::storage::Storage;
use crate::templates::Templates;
use crate::transfers::{SnapshotTransfers, TransferTurns};
use crate::uploads::Uploads;
use crate::volumes::Volumes;
use crate::webhooks::{Targets, Webhooks};
use crate::{Config, ownership};

impl Node {
    /// Makes each component from those below it. Also gives the feed of pauses that come and go.
    pub(super) fn wire(
        foundation: Foundation,
        config: &Config,
        data_dir: &Path,
        programs: &Programs,
    ) -> Result<(Self, ownership::Handovers)> {
        let Foundation {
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
        } = foundation;
        let (cluster, table) = (Membership::default(), Arc::new(SandboxTable::default()));
        let journal = Journal { records: records.clone(), meters: meters.clone() };
        let catalog = Catalog::open(&records, &layers, repository.is_some())?;
        let recorded = Arc::<RecordedBytes>::default();
        let store = machines.volumes().clone();
        let storage_quota = StorageQuota::new(
            &capacity,
            vec![catalog.clone(), table.clone(), machines.clone(), recorded.clone(), store.clone()],
        );
        let volumes = Volumes::new(&config.volumes, store, &storage_quota, &cluster);
        let recordings = Recordings::open(data_dir, repository.as_ref(), recorded, &storage_quota)?;
        let downloads =
            crate::downloads::open(&config.downloads, data_dir, &capacity, &recordings)?;
        let (served, egress_events) =
            (downloads.clone(), EgressEvents::new(&table, &journal, &lifetime));
        let proxy = ProxyServices {
            secrets: secrets.clone(),
            authorities: authority,
            downloads: Box::new(move |client, request, upstream| {
                served.serve(client, request, upstream)
            }),
            reports: Arc::new(egress_events.clone()),
            meters: meters.proxy.clone(),
        };
        let proxy = Proxy::new(proxy, config.network.upstream_ca_file.as_deref());
        let proxy = proxy.map_err(|error| Error::Invalid(error.to_string()))?;
        let posters = proxy.posters();
        machines.network.hand_over_to(Arc::new(proxy));
        let offered = catalog.clone();
        let pool = Pool::new(
            &config.sandbox,
            &machines,
            &capacity,
            &lifetime,
            Box::new(move |id, snapshot| offered.still_offers(id, snapshot)),
        );

        let (handover_sender, handovers) = ownership::handovers();
        let replication = match &repository {
            None => None,
            Some(repository) => Some(Replication {
                repository: repository.clone(),
                templates: TemplateMirror::new(repository, &catalog, &records, &layers, &cluster)?,
                pauses: Pauses::open(PauseServices {
                    node_id: id.clone(),
                    repository: repository.clone(),
                    sandboxes: table.clone(),
                    handovers: handover_sender,
                    journal: journal.clone(),
                    layers: layers.clone(),
                    runtimes: config.runtime.clone(),
                    cluster: cluster.clone(),
                    lifetime: lifetime.clone(),
                    default_retention: config.sandbox.auto_pause_retention_seconds,
                })?,
            }),
        };

        let summaries = Summaries {
            table: table.clone(),
            records: records.clone(),
            machines: machines.clone(),
            capacity: capacity.clone(),
            cluster: cluster.clone(),
        };
        let services = Services {
            node_id: id.clone(),
            table: table.clone(),
            journal: journal.clone(),
            history: history.clone(),
            capacity: capacity.clone(),
            machines: machines.clone(),
            layers: layers.clone(),
            config: config.sandbox.clone(),
            meters: meters.clone(),
            summaries: summaries.clone(),
            cluster: cluster.clone(),
            ownership: replication.as_ref().map(|it| Arc::new(it.pauses.clone()) as _),
            lifetime: lifetime.clone(),
        };
        let sandboxes = Sandboxes::new(services, &pool);

        let templates =
            Templates::new(&catalog, &layers, replication.as_ref().map(|it| it.templates.clone()));
        let cache =
            DiskCache::open(records.clone(), layers.clone(), repository.clone(), &config.templates);
        let build_cache = Arc::new(cache?);
        let services = BuildServices {
            catalog: catalog.clone(),
            templates: templates.clone(),
            cache: build_cache.clone(),
            recordings: recordings.clone(),
            egress_events,
            records: records.clone(),
            capacity: capacity.clone(),
            storage_quota: storage_quota.clone(),
            machines: machines.clone(),
            layers: layers.clone(),
            cluster: cluster.clone(),
            lifetime: lifetime.clone(),
        };
        let builds = Builds::open(config, data_dir, services)?;
        let uploads = Uploads::open(config, data_dir, &storage_quota)?;
        let disk_readers = DiskReaders::new(programs.disk_reader, &layers, &capacity, data_dir);
        let peers =
            Peers::new(config.peers.clone(), &machines.blockd, &layers, &lifetime, data_dir);

        let named_services = NamedServices::new(&config.network)?;
        machines.network.offer(named_services.clone());
        let (network, services) = (machines.network.clone(), named_services.clone());
        let webhooks =
            Webhooks::new(&records, &secrets, Targets { network, services, posters }, &lifetime);
        let policies = Arc::new(PolicyCheck {
            services: named_services.clone(),
            recordings: recordings.clone(),
            network: machines.network.clone(),
        });

        let node = Self {
            launcher: Arc::new(Launcher {
                policies: policies.clone(),
                volumes: volumes.clone(),
                node_id: id.clone(),
                sandboxes: sandboxes.clone(),
                templates: templates.clone(),
                builds: builds.clone(),
                disk_readers: disk_readers.clone(),
                pool: pool.clone(),
                machines: machines.clone(),
                layers: layers.clone(),
                meters: meters.clone(),
                lifetime: lifetime.clone(),
                capacity: capacity.clone(),
                storage_quota: storage_quota.clone(),
                journal,
                history: history.clone(),
                cluster: cluster.clone(),
                repository: repository.clone(),
            }),
            snapshots: Arc::new(Snapshots {
                sandboxes: sandboxes.clone(),
                templates: templates.clone(),
                builds: builds.clone(),
                storage_quota: storage_quota.clone(),
                meters: meters.clone(),
            }),
            histories: Arc::new(Histories {
                logs: history.clone(),
                sandboxes: sandboxes.clone(),
                table: table.clone(),
                templates: templates.clone(),
                catalog: catalog.clone(),
            }),
            diffs: Arc::new(Diffs {
                sandboxes: sandboxes.clone(),
                templates: templates.clone(),
                readers: disk_readers.clone(),
                share_of_readers: disk_readers.half_of_the_turns(),
                flusher: Flusher::new(&machines, &meters, &lifetime),
                indexes: Default::default(),
                turns: TransferTurns::new(),
                layers: layers.clone(),
                meters: meters.clone(),
                repository: repository.clone(),
            }),
            lineage: Arc::new(Lineage {
                history: history.clone(),
                sandboxes: table.clone(),
                templates: templates.clone(),
                catalog: catalog.clone(),
                machines: machines.clone(),
            }),
            transfers: Arc::new(SnapshotTransfers {
                turns: TransferTurns::new(),
                lifetime: lifetime.clone(),
                templates: templates.clone(),
                builds: builds.clone(),
                uploads: uploads.clone(),
                disk_readers,
                machines: machines.clone(),
                layers: layers.clone(),
                meters: meters.clone(),
                capacity: capacity.clone(),
                storage_quota,
                cluster: cluster.clone(),
                data_dir: data_dir.into(),
            }),
            receipts: Arc::new(Receipts(records.clone())),
            storage: Arc::new(Storage {
                catalog,
                sandboxes: table.clone(),
                build_cache,
                pool: pool.clone(),
                machines: machines.clone(),
                layers: layers.clone(),
                capacity: capacity.clone(),
                replication: replication.clone(),
                data_dir: data_dir.into(),
                downloads: downloads.clone(),
                recordings: recordings.clone(),
                failed_copies: Default::default(),
            }),
            drain: Arc::new(Drain {
                table: table.clone(),
                capacity: capacity.clone(),
                pool: pool.clone(),
                cluster: cluster.clone(),
            }),
            monitor: Arc::new(Monitor {
                node_id: id.clone(),
                frontend,
                history,
                services: named_services.clone(),
                sandboxes: table.clone(),
                capacity: capacity.clone(),
                machines: machines.clone(),
                meters: meters.clone(),
                pool: pool.clone(),
                peers: peers.clone(),
                downloads,
                secrets: secrets.clone(),
                webhooks: webhooks.clone(),
                repository,
            }),
            id,
            policies,
            services: named_services,
            sandboxes,
            table,
            templates,
            builds,
            uploads,
            volumes,
            recordings,
            secrets,
            webhooks,
            cluster,
            summaries,
            peers,
            records,
            pool,
            machines,
            layers,
            capacity,
            meters,
            lifetime,
            replication,
            _lock: Arc::new(lock),
        };
        Ok((node, handovers))
    }
}
