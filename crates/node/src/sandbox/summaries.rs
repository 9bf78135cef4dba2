//! What the cluster is told about this node's sandboxes.

use std::sync::Arc;

use super::SandboxTable;
use crate::Quota;
use crate::capacity::Capacity;
use crate::cluster::{Admitted, Membership, SandboxSummary};
use crate::error::Result;
use crate::machine::Machines;
use crate::model::SandboxInfo;
use crate::model::snapshot::boot_class;
use crate::ownership::SandboxView;
use crate::records::{Kind, Records, SandboxRecord};

/// Describes sandboxes to the cluster, and has it count them against their teams' quotas.
#[derive(Clone)]
pub struct Summaries {
    pub(crate) table: Arc<SandboxTable>,
    pub(crate) records: Records,
    pub(crate) machines: Arc<Machines>,
    pub(crate) capacity: Arc<Capacity>,
    pub(crate) cluster: Membership,
}

impl Summaries {
    /// The ids of all of the node's sandboxes.
    pub fn ids(&self) -> Vec<String> {
        self.table.ids()
    }

    /// What the cluster should have on a sandbox, if that is here.
    pub fn get(&self, id: &str) -> Option<SandboxSummary> {
        self.table.peek(id).map(|info| self.summary_of(&info))
    }

    fn summary_of(&self, info: &SandboxInfo) -> SandboxSummary {
        SandboxSummary {
            id: info.id.clone(),
            team: info.team.clone(),
            running: info.paused.is_none(),
            size: info.size,
            class: self.class_of(info),
            runtime: info.runtime,
            moves: info.moves,
        }
    }

    /// The class of node that can run a sandbox. One that is still starting has no record yet.
    fn class_of(&self, info: &SandboxInfo) -> Option<String> {
        if info.paused.is_some_and(|paused| paused.disk_only) {
            return boot_class(info.runtime);
        }
        let known = self.table.handle(&info.id);
        let record = known.and_then(|_| self.records.get(Kind::Sandbox, &info.id).ok()?);
        let capturer = match record.as_ref().and_then(SandboxRecord::origin) {
            Some(origin) => origin.capturer,
            None => self.machines.runtimes.get(info.runtime).ok()?.capturer(),
        };
        Some(capturer.class())
    }

    /// Counts a sandbox that is about to run against its team's quota in the whole cluster.
    pub(super) async fn admit(&self, info: &SandboxInfo) -> Result<Option<Admitted>> {
        let Some(cluster) = self.cluster.get() else { return Ok(None) };
        let quota = self.capacity.quotas.of(&info.team);
        cluster.admit(self.summary_of(info), quota).await.map(Some)
    }

    /// The same for one that is moving, and so keeps the share that it has.
    pub(super) async fn keep_counted(&self, info: &SandboxInfo) -> Result<Option<Admitted>> {
        let Some(cluster) = self.cluster.get() else { return Ok(None) };
        cluster.admit(self.summary_of(info), Quota::default()).await.map(Some)
    }

    pub(super) fn report_change(&self, id: &str) {
        self.cluster.get().inspect(|cluster| cluster.changed(id));
    }

    /// A client that has made room in its quota may use it at once, on any node.
    pub(super) async fn report_room(&self, team: &str) {
        if let Some(cluster) = self.cluster.get()
            && self.capacity.quotas.of(team).limits_running()
        {
            cluster.flush().await;
        }
    }
}
