//! The leases under which records end by themselves.
//!
//! A lease's id is a hash of its name, so any scheduler can renew it without being told of it.

use std::collections::HashMap;
use std::time::{Duration, Instant};

use jiff::Timestamp;
use tonic::Status;

use super::Service;
use super::store::etcd_failed;
use crate::short_hash;

const HOUR: u32 = 3600;

/// When each lease that this scheduler has renewed is due again.
pub(super) type Renewals = HashMap<i64, Instant>;

impl Service {
    fn lease_id(&self, name: &str) -> i64 {
        (short_hash(format!("{}{name}", self.store.prefix)) >> 1 | 1).cast_signed()
    }

    async fn hold(&self, id: i64, ttl: u32, force: bool) -> Result<i64, Status> {
        let now = Instant::now();
        if force || self.renewals.lock().get(&id).is_none_or(|due| *due <= now) {
            self.store.revision()?;
            self.store.etcd.hold_lease(id, ttl).await.map_err(|status| etcd_failed(&status))?;
            let rest = Duration::from_secs(ttl.into()).min(Duration::from_secs(600)) / 10;
            self.renewals.lock().insert(id, now + rest);
        }
        Ok(id)
    }

    /// Lasts for as long as a node may be silent.
    pub(super) async fn renew_liveness_lease(&self, node: &str) -> Result<i64, Status> {
        let ttl = self.config.node_timeout_seconds;
        self.hold(self.lease_id(&format!("alive {ttl} {node}")), ttl, true).await
    }

    /// The lease of a node's bindings. It outlasts the node by a day, in which its paused sandboxes
    /// find other nodes and its lost ones can be asked about.
    pub(super) fn bindings_lease(&self, node: &str) -> i64 {
        // Stored bindings are under leases of this name, so it cannot change.
        self.lease_id(&format!("estate {node}"))
    }

    pub(super) async fn renew_bindings_lease(
        &self,
        node: &str,
        force: bool,
    ) -> Result<i64, Status> {
        self.hold(self.bindings_lease(node), 24 * HOUR, force).await
    }

    /// Lasts at least `hours`. All that is written in one hour shares it.
    pub(super) async fn lease_for(&self, hours: u32) -> Result<i64, Status> {
        let name = format!("hours {hours} {}", Timestamp::now().as_second() / i64::from(HOUR));
        self.hold(self.lease_id(&name), (hours + 1) * HOUR, false).await
    }
}
