//! Counts what each team stores, and refuses more once that has reached its quota.

use std::sync::Arc;

use super::Capacity;
use crate::error::{Error, Result};
use crate::model::LayerSizes;
use crate::model::snapshot::MIB;

/// What a component keeps, as one team's quota sees it.
#[derive(Default)]
pub(crate) struct Charge {
    /// The team's layers.
    pub own: LayerSizes,
    /// What its guests have written since their last captures, its recordings and its volumes.
    pub unsealed_bytes: u64,
    /// Layers that cost no team anything.
    pub free: LayerSizes,
}

/// A component that keeps layers alive.
pub(crate) trait KeepsLayers: Send + Sync {
    fn charge(&self, team: &str) -> Charge;
}

pub(crate) struct StorageQuota {
    capacity: Arc<Capacity>,
    keepers: Vec<Arc<dyn KeepsLayers>>,
}

impl StorageQuota {
    pub(crate) fn new(capacity: &Arc<Capacity>, keepers: Vec<Arc<dyn KeepsLayers>>) -> Arc<Self> {
        Arc::new(Self { capacity: capacity.clone(), keepers })
    }

    /// Refuses work that stores more when the disk is short, or the team is at its storage quota.
    /// Each layer counts once, and those of the operator's public templates do not count. A pause
    /// is never refused, since the sandbox would be lost at its deadline.
    pub(crate) fn check(&self, team: &str) -> Result<()> {
        self.bytes_left(team).map(drop)
    }

    /// Whether the team has a storage quota.
    pub(crate) fn limits(&self, team: &str) -> bool {
        self.capacity.quotas.of(team).storage_mb.is_some()
    }

    /// Refuses `bytes` that would pass the team's quota, or that the node's disk should take and cannot.
    pub(crate) fn check_room(&self, team: &str, bytes: u64, is_on_node: bool) -> Result<()> {
        let left = self.bytes_left(team)?;
        if bytes > left {
            return Err(Error::Exhausted(format!(
                "this takes {bytes} bytes, and the storage quota of team {team:?} has {left} left"
            )));
        }
        if is_on_node { self.capacity.disk.check_room(bytes) } else { Ok(()) }
    }

    /// [`Self::check`], which also gives the bytes that the team's quota has left.
    pub(crate) fn bytes_left(&self, team: &str) -> Result<u64> {
        if let Some(why) = self.capacity.disk.shortage()? {
            self.capacity.meters.refusals.inc();
            return Err(Error::NoRoom(format!(
                "the node has reached its maximum number of concurrent MiB stored: {why}"
            )));
        }
        let Some(limit) = self.capacity.quotas.of(team).storage_mb else { return Ok(u64::MAX) };
        let (mut own, mut free, mut unsealed) = (LayerSizes::new(), LayerSizes::new(), 0);
        for charge in self.keepers.iter().map(|keeper| keeper.charge(team)) {
            own.extend(charge.own);
            free.extend(charge.free);
            unsealed += charge.unsealed_bytes;
        }
        let counted = own.into_iter().filter(|(id, _)| !free.contains_key(id));
        let used = (counted.map(|(_, bytes)| bytes).sum::<u64>() + unsealed) / MIB;
        if used >= limit {
            return Err(Error::Exhausted(format!(
                "team {team:?} has reached its maximum number of concurrent MiB stored ({used} of \
                 {limit}); delete a sandbox, snapshot, template, recording or volume first"
            )));
        }
        Ok((limit - used).saturating_mul(MIB))
    }
}
