//! Checks requests against the node's limits and the team's quotas.

use std::collections::HashMap;
use std::sync::Arc;

use ortet_store::{LayerId, Stack};

use crate::error::{Error, Result};
use crate::quota::Lease;
use crate::snapshot::MIB;
use crate::{ADMIN_TEAM, Node, SandboxInfo, Size, SizeRequest};

/// The guest kernel and the agent do not fit in less.
pub const MIN_MEMORY_MIB: u32 = 128;

pub(crate) fn layer_sizes(stacks: &[Stack]) -> HashMap<LayerId, u64> {
    let layers = stacks.iter().flat_map(|stack| &stack.layers);
    layers.map(|layer| (layer.id(), layer.stored_bytes())).collect()
}

impl Node {
    pub(crate) fn default_size(&self) -> Size {
        let config = &self.0.host.config;
        Size { vcpus: config.cpu_count, memory_mib: config.memory_mb }
    }

    /// `asked`, filled in from `otherwise`.
    pub(crate) fn size(&self, asked: SizeRequest, otherwise: Size) -> Result<Size> {
        let config = &self.0.host.config;
        for (what, asked, least, most) in [
            ("cpuCount", asked.vcpus, 1, config.max_cpu_count),
            ("memoryMB", asked.memory_mib, MIN_MEMORY_MIB, config.max_memory_mb),
        ] {
            if let Some(asked) = asked.filter(|asked| !(least..=most).contains(asked)) {
                return Err(Error::Invalid(format!(
                    "{what} is {asked}; this node allows {least} to {most}"
                )));
            }
        }
        Ok(Size {
            vcpus: asked.vcpus.unwrap_or(otherwise.vcpus),
            memory_mib: asked.memory_mib.unwrap_or(otherwise.memory_mib),
        })
    }

    /// Counts a sandbox that is about to run against its team's quota.
    pub(crate) fn lease(&self, info: &SandboxInfo) -> Result<Arc<Lease>> {
        self.check_running()?;
        let lease = self.0.ledger.lease(&info.team, info.size, self.0.quotas.of(&info.team))?;
        // After the lease, so that a drain either refuses this start or waits for it.
        if self.is_draining() { Err(Error::Draining) } else { Ok(Arc::new(lease)) }
    }

    /// Refuses work that stores more when the disk is short, or the team is at its storage quota.
    /// Each layer counts once, and those of the operator's public templates do not count. A pause
    /// is never refused, since the sandbox would be lost at its deadline.
    pub(crate) fn check_storage(&self, team: &str) -> Result<()> {
        self.storage_left(team).map(drop)
    }

    /// [`Self::check_storage`], which also gives the bytes that the team's quota has left.
    pub(crate) fn storage_left(&self, team: &str) -> Result<u64> {
        if let Some(why) = self.0.host.disk.shortage()? {
            self.0.host.meters.refusals.inc();
            return Err(Error::NoRoom(format!(
                "the node has reached its maximum number of concurrent MiB stored: {why}"
            )));
        }
        let Some(limit) = self.0.quotas.of(team).storage_mb else { return Ok(u64::MAX) };
        let mut stacks = self.0.templates.charged_stacks(team);
        let sandboxes: Vec<_> = self.0.sandboxes.read().values().cloned().collect();
        let own = sandboxes.iter().filter(|sandbox| sandbox.info().team == team);
        let unsealed: u64 = own.clone().map(|sandbox| sandbox.unsealed_bytes()).sum();
        stacks.extend(own.flat_map(|sandbox| sandbox.stacks()));

        let mut free = self.0.templates.stacks(|owner, public| public && owner == ADMIN_TEAM);
        free.extend(self.0.host.runtimes.own_stacks());
        let free = layer_sizes(&free);
        let counted = layer_sizes(&stacks).into_iter().filter(|(id, _)| !free.contains_key(id));
        let used = (counted.map(|(_, bytes)| bytes).sum::<u64>() + unsealed) / MIB;
        if used >= limit {
            return Err(Error::Exhausted(format!(
                "team {team:?} has reached its maximum number of concurrent MiB stored ({used} of \
                 {limit}); delete a sandbox, snapshot or template first"
            )));
        }
        Ok((limit - used).saturating_mul(MIB))
    }
}
