//! Free space on a disk under construction.
//!
//! A VM's agent grows its filesystem whenever it needs to. A container's filesystem grows only
//! when the container starts, which takes a few milliseconds. So a container is started again on a
//! larger disk, and an archive that did not fit is unpacked again.

use ortet_agent_client::{Agent, Error as AgentError, Grow};

use super::{DraftDisk, PendingStep};
use crate::config::gib;
use crate::error::{Error, Result};

/// The free space that every step has when it starts.
pub(crate) const SPARE: u64 = 64 << 20;

/// ext4 grows by block groups, which are this large.
const GROUP_BYTES: u64 = 128 << 20;

/// The most that ext4 keeps for itself of the space that it reports as unused.
const RESERVED_BYTES: u64 = 16 << 20;

impl DraftDisk<'_> {
    /// The agent of a builder that can write `bytes`, if the node's limit allows that. All that
    /// has been written so far must be sealed.
    pub(crate) async fn agent_with_room(&mut self, bytes: u64) -> Result<Agent> {
        let agent = self.agent().await?;
        if !self.job.workshop.has_containers() {
            return Ok(agent);
        }
        let wanted = self.size_for(&agent, Grow::Free(bytes)).await?;
        self.built.disk.size = wanted.min(self.most_bytes());
        self.agent().await
    }

    /// Grows the disk during a step, which may then have another agent.
    pub(crate) async fn grow(&mut self, work: &mut PendingStep, grow: Grow) -> Result<()> {
        if !self.job.workshop.has_containers() {
            return Ok(work.agent.grow_disk(grow).await.map(drop)?);
        }
        let mut wanted = self.size_for(&work.agent, grow).await?;
        if wanted > self.built.disk.size {
            self.seal(&work.agent).await?;
        }
        // New groups spend some space on metadata, so free space may take another round.
        while wanted > self.built.disk.size {
            if wanted > self.most_bytes() {
                let most = self.job.node.config.max_disk_gb;
                return Err(Error::DiskTooLarge { asked: wanted >> 20, most });
            }
            self.built.disk.size = wanted;
            work.agent = self.agent().await?;
            wanted = self.size_for(&work.agent, grow).await?;
        }
        Ok(())
    }

    /// Doubles the disk if `error` says that a container has filled it, and tells whether it did.
    /// The next builder then lacks all that was not sealed.
    pub(crate) fn make_room_after(&mut self, error: &Error) -> bool {
        let (size, most) = (self.built.disk.size, self.most_bytes());
        let is_full = matches!(error, Error::Agent(AgentError::DiskFull(_)));
        let can_help = is_full && self.job.workshop.has_containers() && size < most;
        if can_help {
            self.built.disk.size = size.saturating_mul(2).min(most);
            self.info(&format!("Trying again on a disk of {} MiB", self.built.disk.size >> 20));
        }
        can_help
    }

    fn most_bytes(&self) -> u64 {
        gib(self.job.node.config.max_disk_gb).max(self.built.disk.size)
    }

    /// The size that `grow` calls for, which is never less than the present one.
    async fn size_for(&self, agent: &Agent, grow: Grow) -> Result<u64> {
        let size = self.built.disk.size;
        Ok(match grow {
            Grow::To(bytes) => bytes.max(size),
            Grow::Free(bytes) => {
                let usage = agent.metrics().await?;
                let unused = usage.disk_total.saturating_sub(usage.disk_used);
                grown_by(size, bytes.saturating_sub(unused.saturating_sub(RESERVED_BYTES)))
            }
        })
    }
}

fn grown_by(size: u64, lacking: u64) -> u64 {
    if lacking == 0 {
        return size;
    }
    size.saturating_add(lacking).checked_next_multiple_of(GROUP_BYTES).unwrap_or(u64::MAX)
}
