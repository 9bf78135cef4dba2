//! Samples a running guest's use of CPU, memory and disk.

use std::time::Duration;

use jiff::Timestamp;

use super::actor::{Actor, State};
use super::handle::Handle;
use crate::error::Result;
use crate::machine::Link;
use crate::{Node, Sample};

/// An hour's worth at the default interval.
const SAMPLES_KEPT: usize = 720;

/// A guest that takes longer misses that sample.
const SAMPLE_TIMEOUT: Duration = Duration::from_secs(10);

async fn sample(sandbox: &Handle, link: &Link) {
    let Ok(Ok(metrics)) = tokio::time::timeout(SAMPLE_TIMEOUT, link.agent.metrics()).await else {
        return;
    };
    let mut samples = sandbox.samples.lock();
    if samples.len() == SAMPLES_KEPT {
        samples.pop_front();
    }
    samples.push_back(Sample { time: Timestamp::now(), metrics });
}

impl Actor {
    /// Samples the guest, if one runs, until it stops.
    pub(super) fn watch_guest(&self) {
        let State::Running(machine, _) = &self.state else { return };
        let Some(sandbox) = self.node.handle(&self.info.id) else { return };
        let link = machine.link().clone();
        let interval = Duration::from_secs(self.node.0.host.config.metrics_interval_seconds);
        tokio::spawn(link.closed.clone().run_until_cancelled_owned(async move {
            loop {
                tokio::time::sleep(interval).await;
                sample(&sandbox, &link).await;
            }
        }));
    }
}

impl Node {
    /// The sandbox's recent samples, oldest first. They are kept in memory only.
    pub async fn metrics(&self, team: &str, id: &str) -> Result<Vec<Sample>> {
        let sandbox = self.owned(team, id)?;
        let empty = sandbox.samples.lock().is_empty();
        if empty && let Some(link) = sandbox.link().await {
            sample(&sandbox, &link).await;
        }
        Ok(sandbox.samples.lock().iter().cloned().collect())
    }
}
