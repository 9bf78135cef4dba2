//! Each team's cache of converted layers and build steps.

use std::collections::HashMap;
use std::time::Duration;

use jiff::Timestamp;
use ortet_image::{Built, ImageConfig};
use ortet_store::{Layers, StackRecord};
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use crate::db::{Change, Db, Kind};
use crate::error::Result;
use crate::snapshot::sync_stacks;

pub(super) struct DiskCache {
    db: Db,
    layers: Layers,
    /// By `<team>/<key>`, with the time of the last use.
    entries: Mutex<HashMap<String, (Built, Timestamp)>>,
}

#[derive(Serialize, Deserialize)]
struct Record {
    id: String,
    disk: StackRecord,
    config: ImageConfig,
    used_at: Timestamp,
}

impl DiskCache {
    pub(super) fn open(db: Db, layers: Layers) -> Result<Self> {
        // An entry that has lost a layer is a miss.
        let entries = db.all(Kind::CachedDisk)?.into_iter().filter_map(|record: Record| {
            let built = Built { disk: layers.load(&record.disk).ok()?, config: record.config };
            Some((record.id, (built, record.used_at)))
        });
        Ok(Self { entries: Mutex::new(entries.collect()), db, layers })
    }

    pub(super) async fn get(&self, team: &str, key: &str) -> Result<Option<Built>> {
        let id = format!("{team}/{key}");
        let Some((built, _)) = self.entries.lock().get(&id).cloned() else { return Ok(None) };
        self.store(id, &built).await?;
        Ok(Some(built))
    }

    pub(super) async fn put(&self, team: &str, key: &str, built: &Built) -> Result<()> {
        sync_stacks(&self.layers, vec![built.disk.clone()]).await?;
        self.store(format!("{team}/{key}"), built).await
    }

    async fn store(&self, id: String, built: &Built) -> Result<()> {
        let (disk, config) = (built.disk.record(), built.config.clone());
        let record = Record { id, disk, config, used_at: Timestamp::now() };
        self.db.write(vec![Change::put(Kind::CachedDisk, &record.id, &record)]).await?;
        self.entries.lock().insert(record.id, (built.clone(), record.used_at));
        Ok(())
    }

    pub(super) async fn forget_unused(&self, age: Duration) -> Result<()> {
        let cutoff = Timestamp::now().checked_sub(age).unwrap_or(Timestamp::MIN);
        let old: Vec<_> = self.entries.lock().extract_if(|_, (_, used)| *used < cutoff).collect();
        let changes = old.iter().map(|(id, _)| Change::Delete(Kind::CachedDisk, id.clone()));
        self.db.write(changes.collect()).await
    }
}
