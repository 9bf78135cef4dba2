//! Each team's cache of converted layers and build steps. With a repository it is kept there
//! and not here, so that every node finds it and no node holds on to its layers.

use std::collections::{HashMap, HashSet};
use std::time::{Duration, SystemTime};

use jiff::Timestamp;
use ortet_image::{Built, Claim};
use ortet_store::Kind::{Cached as CACHED, Claim as CLAIM};
use ortet_store::{Collected, LayerId, Layers, Repository};
use parking_lot::Mutex;
use serde::de::IgnoredAny;
use tokio::sync::oneshot;

use crate::TemplatesConfig;
use crate::error::{Context, Result, to_completion};
use crate::model::snapshot::sync_stacks;
use crate::records::{CachedDiskRecord, Change, Kind, Record, Records, Versioned};
use crate::repository::RepositoryClient;

/// How stale the time of an entry's last use may be in the repository.
const RENEWAL: Duration = Duration::from_secs(3600);
/// How long other nodes wait for one that died while it converted a layer.
const CLAIM_TIME: Duration = Duration::from_secs(60);
const CLAIM_RENEWAL: Duration = Duration::from_secs(10);

pub(crate) struct DiskCache {
    repository: Option<RepositoryClient>,
    retention: Duration,
    records: Records,
    layers: Layers,
    /// By `<team>/<key>`, with the time of the last use.
    entries: Mutex<HashMap<String, (Built, Timestamp)>>,
}

impl DiskCache {
    pub(crate) fn open(
        records: Records,
        layers: Layers,
        repository: Option<RepositoryClient>,
        config: &TemplatesConfig,
    ) -> Result<Self> {
        // An entry that has lost a layer is a miss.
        let stored =
            if repository.is_some() { Vec::new() } else { records.all(Kind::CachedDisk)? };
        let entries = stored.into_iter().filter_map(|record: CachedDiskRecord| {
            let disk = layers.load(&record.disk).ok()?;
            let built = Built {
                disk,
                config: record.config.value(),
                trusted: record.trusted,
                drives: Vec::new(),
            };
            Some((record.id, (built, record.used_at)))
        });
        let retention = Duration::from_secs(config.cache_retention_days.saturating_mul(24 * 3600));
        Ok(Self { entries: Mutex::new(entries.collect()), repository, retention, records, layers })
    }

    pub(super) async fn get(&self, team: &str, key: &str) -> Result<Option<Built>> {
        let id = format!("{team}/{key}");
        if let Some(repository) = &self.repository {
            let name = id.clone();
            let found = repository
                .call(move |repository| {
                    repository.get::<Versioned<CachedDiskRecord>>(CACHED, &name)
                })
                .await?;
            let Some(ortet_store::Record { body: Versioned(body), layers: _layers, .. }) = found
            else {
                return Ok(None);
            };
            let disk = self.layers.load(&body.disk).doing("open a cached disk")?;
            let built = Built {
                disk,
                config: body.config.value(),
                trusted: body.trusted,
                drives: Vec::new(),
            };
            if body.used_at + RENEWAL < Timestamp::now() {
                self.store(id, &built).await?;
            }
            return Ok(Some(built));
        }
        let Some((built, _)) = self.entries.lock().get(&id).cloned() else { return Ok(None) };
        self.store(id, &built).await?;
        Ok(Some(built))
    }

    pub(super) async fn put(&self, team: &str, key: &str, built: &Built) -> Result<()> {
        sync_stacks(&self.layers, vec![built.disk.clone()]).await?;
        self.store(format!("{team}/{key}"), built).await
    }

    /// The right to make an entry, unless another node has it.
    pub(super) async fn claim(&self, team: &str, key: &str) -> Result<Option<Claim>> {
        let Some(repository) = self.repository.clone() else { return Ok(Some(Box::new(()))) };
        let id = format!("{team}/{key}");
        to_completion(async move {
            let name = id.clone();
            let claim = move |repository: &Repository| repository.claim(&name, CLAIM_TIME);
            let Some(mut version) = repository.call(claim.clone()).await? else { return Ok(None) };
            let (held, mut dropped) = oneshot::channel::<()>();
            // After a failure here the claim runs out, and at worst the work is done twice.
            tokio::spawn(async move {
                while tokio::time::timeout(CLAIM_RENEWAL, &mut dropped).await.is_err() {
                    version =
                        repository.call(claim.clone()).await.ok().flatten().unwrap_or(version);
                }
                repository.call(move |repository| repository.delete(CLAIM, &id, &version)).await
            });
            Ok(Some(Box::new(held) as Claim))
        })
        .await
    }

    async fn store(&self, id: String, built: &Built) -> Result<()> {
        let (disk, config) = (built.disk.record(), Record::of(&built.config));
        let record = CachedDiskRecord {
            id,
            disk,
            config,
            trusted: built.trusted,
            used_at: Timestamp::now(),
        };
        if let Some(repository) = &self.repository {
            let (stacks, expires_at) =
                ([built.disk.clone()], SystemTime::now().checked_add(self.retention));
            // If another node writes at this very moment, its result is as good.
            return repository
                .call_priority(move |repository| {
                    let old =
                        repository.get::<IgnoredAny>(CACHED, &record.id)?.map(|old| old.version);
                    repository
                        .put(
                            CACHED,
                            &record.id,
                            old.as_ref(),
                            &Versioned(&record),
                            &stacks,
                            expires_at,
                        )
                        .map(drop)
                })
                .await;
        }
        self.records.write(vec![Change::put(Kind::CachedDisk, &record.id, &record)]).await?;
        self.entries.lock().insert(record.id, (built.clone(), record.used_at));
        Ok(())
    }

    /// Forgets the entries that have a layer which is not in `used`, and counts those layers.
    pub(crate) async fn forget_all_but(
        &self,
        used: &HashSet<LayerId>,
        dry_run: bool,
    ) -> Result<Collected> {
        let (mut freed, mut changes) = (HashMap::new(), Vec::new());
        self.entries.lock().retain(|id, (built, _)| {
            let spare = built.disk.layers.iter().filter(|layer| !used.contains(&layer.id()));
            let spare: Vec<_> = spare.map(|layer| (layer.id(), layer.stored_bytes())).collect();
            changes
                .extend((!spare.is_empty()).then(|| Change::Delete(Kind::CachedDisk, id.clone())));
            freed.extend(spare.iter().copied());
            dry_run || spare.is_empty()
        });
        let (layers, records) = (freed.len() as u64, changes.len() as u64);
        if !dry_run {
            self.records.write(changes).await?;
        }
        Ok(Collected { layers, bytes: freed.values().sum(), records, layers_in_use: 0 })
    }

    pub(super) async fn forget_unused(&self, age: Duration) -> Result<()> {
        let cutoff = Timestamp::now().checked_sub(age).unwrap_or(Timestamp::MIN);
        let old: Vec<_> = self.entries.lock().extract_if(|_, (_, used)| *used < cutoff).collect();
        let changes = old.iter().map(|(id, _)| Change::Delete(Kind::CachedDisk, id.clone()));
        self.records.write(changes.collect()).await
    }
}
