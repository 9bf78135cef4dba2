//! A team's load, start times and platform failures over the last minutes.

use std::collections::BTreeMap;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

/// The most failures that an overview lists.
pub const MAX_LISTED_FAILURES: usize = 100;

/// The query of `GET /overview`.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[cfg_attr(feature = "openapi", derive(utoipa::IntoParams), into_params(parameter_in = Query))]
pub struct OverviewQuery {
    /// How far back to look: 1 to 60, and 15 by default.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub minutes: Option<u32>,
}

/// The reply to `GET /overview`. It goes back no further than the start of a node's server.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
#[serde(rename_all = "camelCase")]
pub struct Overview {
    /// The team of the key. Only `host` tells of anything beyond it.
    pub team: String,
    /// Whether the key is the admin key.
    pub admin: bool,
    /// The team's sandboxes now.
    pub load: TeamLoad,
    /// The length of a period.
    pub period_seconds: u32,
    /// Oldest first. The last one is still going on.
    pub periods: Vec<OverviewPeriod>,
    /// The newest 100 failures that were blamed on the platform, newest first.
    pub failures: Vec<PlatformFailure>,
    /// How many of a cluster's nodes did not answer, and are left out.
    pub missing_nodes: u64,
}

/// A team's sandboxes at one moment.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
#[serde(rename_all = "camelCase")]
pub struct TeamLoad {
    /// How many run.
    pub running: u64,
    /// How many are paused.
    pub paused: u64,
    /// The vCPUs of those that run.
    pub cpu_count: u64,
    /// The RAM of those that run, in MiB.
    #[serde(rename = "memoryMB")]
    pub memory_mb: u64,
}

/// What happened in a few seconds.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
#[serde(rename_all = "camelCase")]
pub struct OverviewPeriod {
    /// When it began.
    pub time: Timestamp,
    /// The last sample in it.
    pub load: TeamLoad,
    /// How long its creates, resumes and forked children took to start, quickest first.
    pub starts: Vec<StartTime>,
    /// Starts that were refused for a quota, or for lack of room.
    pub refusals: u64,
    /// Failures that were blamed on the platform.
    pub failures: u64,
    /// The load of the hosts, for the admin key only.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub host: Option<HostLoad>,
}

/// Starts that took about equally long.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
pub struct StartTime {
    /// Microseconds, rounded to two significant digits.
    pub micros: u64,
    /// How many starts.
    pub count: u64,
}

/// What a host, or all of a cluster's hosts, have and use.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
#[serde(rename_all = "camelCase")]
pub struct HostLoad {
    /// CPUs.
    pub cpu_count: u64,
    /// How many of them were busy, on average.
    pub busy_cpus: f64,
    /// RAM in MiB.
    #[serde(rename = "memoryMB")]
    pub memory_mb: u64,
    /// RAM in MiB that is neither free nor can be reclaimed.
    #[serde(rename = "usedMemoryMB")]
    pub used_memory_mb: u64,
}

/// A failure that nothing in a guest could have caused.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
#[serde(rename_all = "camelCase")]
pub struct PlatformFailure {
    /// When it happened.
    pub time: Timestamp,
    /// Its sandbox. A create that failed has none.
    #[serde(rename = "sandboxID", skip_serializing_if = "Option::is_none")]
    pub sandbox_id: Option<String>,
    /// Its node.
    #[serde(rename = "nodeID")]
    pub node_id: String,
    /// The kind of its event, such as `vmm_exit`.
    pub kind: String,
    /// The particulars, for a person to read.
    pub detail: String,
}

impl TeamLoad {
    fn add(&mut self, other: Self) {
        self.running += other.running;
        self.paused += other.paused;
        self.cpu_count += other.cpu_count;
        self.memory_mb += other.memory_mb;
    }
}

impl OverviewPeriod {
    fn add(&mut self, other: Self) {
        self.load.add(other.load);
        self.starts = summed(self.starts.iter().chain(&other.starts));
        self.refusals += other.refusals;
        self.failures += other.failures;
        if let (Some(host), Some(other)) = (&mut self.host, other.host) {
            host.cpu_count += other.cpu_count;
            host.busy_cpus += other.busy_cpus;
            host.memory_mb += other.memory_mb;
            host.used_memory_mb += other.used_memory_mb;
        }
    }
}

impl Overview {
    /// The sum of two nodes' overviews.
    #[must_use]
    pub fn merge(mut self, other: Self) -> Self {
        self.load.add(other.load);
        // A period that only one node has begun would show as a drop in the load.
        let last = |it: &Self| it.periods.last().map(|period| period.time);
        let end = last(&self).min(last(&other));
        self.periods.extend(other.periods);
        self.periods.retain(|period| end.is_none_or(|end| period.time <= end));
        self.periods.sort_by_key(|period| period.time);
        self.periods.dedup_by(|later, kept| {
            let same = later.time == kept.time;
            if same {
                kept.add(std::mem::take(later));
            }
            same
        });
        self.failures.extend(other.failures);
        self.failures.sort_by_key(|failure| std::cmp::Reverse(failure.time));
        self.failures.truncate(MAX_LISTED_FAILURES);
        self
    }
}

fn summed<'a>(starts: impl Iterator<Item = &'a StartTime>) -> Vec<StartTime> {
    let mut counts = BTreeMap::new();
    starts.for_each(|start| *counts.entry(start.micros).or_default() += start.count);
    counts.into_iter().map(|(micros, count)| StartTime { micros, count }).collect()
}

/// The microseconds within which `percent` of the starts in `periods` were done, if there were any.
pub fn start_percentile(periods: &[OverviewPeriod], percent: u64) -> Option<u64> {
    let starts = summed(periods.iter().flat_map(|period| &period.starts));
    let mut left = (starts.iter().map(|start| start.count).sum::<u64>() * percent).div_ceil(100);
    let reached = starts.iter().find(|start| {
        left = left.saturating_sub(start.count);
        left == 0
    });
    reached.map(|start| start.micros)
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Its second, how many run, and how many starts took each time.
    type Sample<'a> = (i64, u64, &'a [(u64, u64)]);

    fn node(periods: &[Sample]) -> Overview {
        let period = |&(second, running, starts): &Sample| OverviewPeriod {
            time: Timestamp::from_second(second).unwrap(),
            load: TeamLoad { running, ..TeamLoad::default() },
            starts: starts.iter().map(|&(micros, count)| StartTime { micros, count }).collect(),
            ..OverviewPeriod::default()
        };
        Overview { periods: periods.iter().map(period).collect(), ..Overview::default() }
    }

    #[test]
    fn two_nodes_add_up_in_the_periods_that_both_have_begun() {
        let older = node(&[(0, 1, &[]), (10, 2, &[(5, 1), (9, 1)]), (20, 2, &[])]);
        let newer = node(&[(10, 4, &[(5, 97), (70, 1)])]);
        let merged = older.merge(newer);
        assert_eq!(merged, node(&[(0, 1, &[]), (10, 6, &[(5, 98), (9, 1), (70, 1)])]));
        let percentiles = [50, 98, 99, 100].map(|it| start_percentile(&merged.periods, it));
        assert_eq!(percentiles, [Some(5), Some(5), Some(9), Some(70)]);
        assert_eq!(start_percentile(&merged.periods[..1], 50), None);
    }
}
