//! Samples the load of the host and of each team, for the overview.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use jiff::Timestamp;

use crate::activity::{HostLoad, PERIOD_SECONDS, TeamActivity, TeamLoad};
use crate::capacity::{HostMemory, host_cpus};
use crate::monitor::Monitor;

impl Monitor {
    /// What the team has done since `since`. The last period has its load at this moment.
    pub fn activity(&self, team: &str, since: Timestamp) -> TeamActivity {
        self.sample_teams();
        self.meters.activity.of_team(team, since)
    }

    pub(crate) async fn keep_sampling(self: Arc<Self>) {
        let mut before = cpu_ticks().unwrap_or_default();
        // The first sample comes soon, so that a new node has figures to show.
        let mut wait = Duration::from_millis(250);
        loop {
            tokio::time::sleep(wait).await;
            wait = Duration::from_secs(PERIOD_SECONDS.into()) / 2;
            self.sample_teams();
            let (Some(now), Ok(memory)) = (cpu_ticks(), HostMemory::read()) else { continue };
            let (busy, all) = (now.0.saturating_sub(before.0), now.1.saturating_sub(before.1));
            before = now;
            self.meters.activity.set_host_load(HostLoad {
                cpus: host_cpus() as u64,
                busy_cpus: host_cpus() as f64 * busy.min(all) as f64 / all.max(1) as f64,
                memory_mib: memory.total_mib,
                used_memory_mib: memory.total_mib.saturating_sub(memory.available_mib),
            });
        }
    }

    fn sample_teams(&self) {
        let sandboxes = self.sandboxes.all();
        let mut loads = HashMap::<&str, TeamLoad>::new();
        for sandbox in &sandboxes {
            let load = loads.entry(sandbox.team.as_str()).or_default();
            if sandbox.is_at_rest() {
                load.paused += 1;
            } else {
                load.running += 1;
                load.vcpus += u64::from(sandbox.size.vcpus);
                load.memory_mib += u64::from(sandbox.size.memory_mib);
            }
        }
        self.meters.activity.set_team_loads(loads);
    }
}

/// The time that the host's CPUs have been busy since it booted, and all of their time.
fn cpu_ticks() -> Option<(u64, u64)> {
    let text = std::fs::read_to_string("/proc/stat").ok()?;
    // The columns after the eighth repeat time that is counted in the first two.
    let columns = text.split_whitespace().skip(1).take(8).map(|column| column.parse().ok());
    let ticks: Vec<u64> = columns.collect::<Option<_>>()?;
    let (idle, waiting_for_io) = (ticks.get(3)?, ticks.get(4)?);
    let all: u64 = ticks.iter().sum();
    Some((all - idle - waiting_for_io, all))
}
