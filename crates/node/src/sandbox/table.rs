//! The node's sandboxes by id, and the feed of their changes. Reading never waits for a sandbox's task.

use std::collections::HashMap;
use std::sync::Arc;

use ortet_store::Stack;
use parking_lot::RwLock;
use tokio::sync::Notify;

use super::handle::Handle;
use crate::capacity::{Charge, KeepsLayers};
use crate::feed::Feed;
use crate::model::{SandboxInfo, layer_sizes};
use crate::ownership::{SandboxView, Shown};

/// All sandboxes of a node, running or paused.
#[derive(Default)]
pub struct SandboxTable {
    by_id: RwLock<HashMap<String, Arc<Handle>>>,
    inserted: Notify,
    /// The id of each sandbox that has changed.
    pub(crate) changes: Feed<String>,
}

impl SandboxTable {
    pub(super) fn insert(&self, sandbox: Arc<Handle>) {
        self.by_id.write().insert(sandbox.info().id.clone(), sandbox);
        self.inserted.notify_waiters();
    }

    /// Waits until the table has this sandbox.
    pub(crate) async fn once_in(&self, id: &str) -> Arc<SandboxInfo> {
        loop {
            let inserted = self.inserted.notified();
            if let Some(info) = self.peek(id) {
                return info;
            }
            inserted.await;
        }
    }

    pub(super) fn remove(&self, id: &str) {
        self.by_id.write().remove(id);
    }

    pub(crate) fn handle(&self, id: &str) -> Option<Arc<Handle>> {
        self.by_id.read().get(id).cloned()
    }

    pub(crate) fn handles(&self) -> Vec<Arc<Handle>> {
        self.by_id.read().values().cloned().collect()
    }

    pub(super) fn running(&self) -> Vec<Arc<Handle>> {
        let all = self.by_id.read();
        all.values().filter(|sandbox| sandbox.info().paused.is_none()).cloned().collect()
    }

    /// How many running sandboxes have been set aside.
    pub(crate) fn count_aside(&self) -> usize {
        self.by_id.read().values().filter(|sandbox| sandbox.is_aside()).count()
    }

    /// The sandboxes of all teams, in no order.
    pub fn all(&self) -> Vec<Arc<SandboxInfo>> {
        self.by_id.read().values().map(|sandbox| sandbox.info()).collect()
    }

    /// All of the team's sandboxes, in no order.
    pub fn of_team(&self, team: &str) -> Vec<Arc<SandboxInfo>> {
        let all = self.by_id.read();
        all.values().map(|sandbox| sandbox.info()).filter(|info| info.team == team).collect()
    }

    /// The stacks of all paused sandboxes, or of all running ones.
    pub(crate) fn stacks(&self, paused: bool) -> Vec<Stack> {
        let all = self.by_id.read();
        let chosen = all.values().filter(|sandbox| sandbox.info().paused.is_some() == paused);
        chosen.flat_map(|sandbox| sandbox.stacks()).collect()
    }

    /// Any team's sandbox, for a caller that will check its tokens.
    pub fn peek(&self, id: &str) -> Option<Arc<SandboxInfo>> {
        self.handle(id).map(|sandbox| sandbox.info())
    }

    /// Some sandbox, of any team, that `matches`.
    pub fn find(&self, mut matches: impl FnMut(&SandboxInfo) -> bool) -> Option<Arc<SandboxInfo>> {
        self.all().into_iter().find(|info| matches(info))
    }
}

impl KeepsLayers for SandboxTable {
    fn charge(&self, team: &str) -> Charge {
        let mut own = self.handles();
        own.retain(|sandbox| sandbox.info().team == team);
        Charge {
            own: own.iter().flat_map(|sandbox| layer_sizes(&sandbox.charged_stacks())).collect(),
            unsealed_bytes: own.iter().map(|sandbox| sandbox.unsealed_bytes()).sum(),
            ..Charge::default()
        }
    }
}

impl SandboxView for SandboxTable {
    fn ids(&self) -> Vec<String> {
        self.by_id.read().keys().cloned().collect()
    }

    fn shown(&self, id: &str) -> Shown {
        self.handle(id).map_or(Shown::Absent, |sandbox| sandbox.shown())
    }
}
