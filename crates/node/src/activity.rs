//! Each team's load, start times and platform failures over the last hour. It is kept in memory only.

use std::collections::{BTreeMap, HashMap, VecDeque};
use std::sync::Arc;
use std::time::Duration;

use jiff::Timestamp;
use parking_lot::Mutex;

use crate::error::Error;
use crate::events::{Blame, Event, EventKind};

/// Periods begin at multiples of this, so that those of several nodes add up.
pub const PERIOD_SECONDS: u32 = 10;
/// How far back activity is kept.
pub const ACTIVITY_MINUTES: u32 = 60;
const FAILURES_PER_TEAM: usize = 100;
/// A crash has two events, the second of which is a pause. It counts as one failure.
const PAUSE_FOLLOWS_WITHIN: Duration = Duration::from_secs(60);

/// A team's sandboxes at one moment.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct TeamLoad {
    /// How many run.
    pub running: u64,
    /// How many are paused.
    pub paused: u64,
    /// The vCPUs of those that run.
    pub vcpus: u64,
    /// The RAM of those that run, in MiB.
    pub memory_mib: u64,
}

/// What the host has and uses.
#[derive(Clone, Copy, Debug, Default)]
pub struct HostLoad {
    /// CPUs.
    pub cpus: u64,
    /// How many of them were busy, on average.
    pub busy_cpus: f64,
    /// RAM in MiB.
    pub memory_mib: u64,
    /// What of it cannot be reclaimed.
    pub used_memory_mib: u64,
}

/// What a team did in one period.
#[derive(Clone, Debug, Default)]
pub struct TeamPeriod {
    /// The last sample.
    pub load: TeamLoad,
    /// How many starts took each number of microseconds.
    pub starts: BTreeMap<u64, u64>,
    /// Starts that were refused for a quota, or for lack of room.
    pub refusals: u64,
    /// Failures that were blamed on the platform.
    pub failures: u64,
}

/// A team's recent activity.
#[derive(Clone, Debug)]
pub struct TeamActivity {
    /// Each period with its start, oldest first.
    pub periods: Vec<(Timestamp, TeamPeriod, HostLoad)>,
    /// The platform's failures, newest first, each with its sandbox if it had one.
    pub failures: Vec<(Option<String>, Event)>,
}

#[derive(Default)]
struct Period {
    host: HostLoad,
    teams: HashMap<String, TeamPeriod>,
}

#[derive(Default)]
struct Log {
    /// By the Unix second at which each begins.
    periods: BTreeMap<i64, Period>,
    failures: HashMap<String, VecDeque<(Option<String>, Event)>>,
}

/// Clones are handles to the same one.
#[derive(Clone, Default)]
pub(crate) struct Activity(Arc<Mutex<Log>>);

impl Log {
    /// Until it is sampled, a new period has the load of the one before.
    fn period(&mut self, now: Timestamp) -> &mut Period {
        let start = now.as_second() - now.as_second().rem_euclid(PERIOD_SECONDS.into());
        let mut new = Period::default();
        if !self.periods.contains_key(&start) {
            if let Some((_, last)) = self.periods.last_key_value() {
                new.host = last.host;
                for (team, it) in last.teams.iter().filter(|it| it.1.load != TeamLoad::default()) {
                    new.teams.entry(team.clone()).or_default().load = it.load;
                }
            }
            // The clock may also have been set back.
            let kept = start - i64::from(ACTIVITY_MINUTES) * 60..start;
            self.periods.retain(|second, _| kept.contains(second));
        }
        self.periods.entry(start).or_insert(new)
    }

    fn team(&mut self, team: &str) -> &mut TeamPeriod {
        self.period(Timestamp::now()).teams.entry(team.to_owned()).or_default()
    }
}

impl Activity {
    pub(crate) fn count_start(&self, team: &str, took: Duration) {
        let micros = two_digits(took.as_micros().try_into().unwrap_or(u64::MAX));
        *self.0.lock().team(team).starts.entry(micros).or_default() += 1;
    }

    /// Counts `error` if it is a refusal that waiting can end.
    pub(crate) fn count_refusal(&self, team: &str, error: &Error) {
        if matches!(error, Error::Exhausted(_) | Error::NoRoom(_)) {
            self.0.lock().team(team).refusals += 1;
        }
    }

    /// Keeps `event` if it is blamed on the platform.
    pub(crate) fn count_event(&self, team: &str, sandbox: Option<&str>, event: &Event) {
        if event.blame != Blame::Platform {
            return;
        }
        let mut log = self.0.lock();
        let failures = log.failures.entry(team.to_owned()).or_default();
        let caused_it = |(id, earlier): &(Option<String>, Event)| {
            id.as_deref() == sandbox && earlier.time + PAUSE_FOLLOWS_WITHIN >= event.time
        };
        if event.kind != EventKind::Paused || !failures.iter().any(caused_it) {
            failures.push_front((sandbox.map(str::to_owned), event.clone()));
            failures.truncate(FAILURES_PER_TEAM);
            log.team(team).failures += 1;
        }
    }

    pub(crate) fn set_host_load(&self, host: HostLoad) {
        self.0.lock().period(Timestamp::now()).host = host;
    }

    /// A team that is not in `loads` has no sandbox.
    pub(crate) fn set_team_loads(&self, loads: HashMap<&str, TeamLoad>) {
        let mut log = self.0.lock();
        let teams = &mut log.period(Timestamp::now()).teams;
        teams.values_mut().for_each(|team| team.load = TeamLoad::default());
        for (team, load) in loads {
            teams.entry(team.to_owned()).or_default().load = load;
        }
    }

    pub(crate) fn of_team(&self, team: &str, since: Timestamp) -> TeamActivity {
        let log = self.0.lock();
        let periods = log.periods.range(since.as_second()..).filter_map(|(second, period)| {
            let own = period.teams.get(team).cloned().unwrap_or_default();
            Some((Timestamp::from_second(*second).ok()?, own, period.host))
        });
        let failures = log.failures.get(team).into_iter().flatten();
        TeamActivity {
            periods: periods.collect(),
            failures: failures.filter(|(_, event)| event.time >= since).cloned().collect(),
        }
    }
}

/// Rounding bounds the number of different times in a period.
fn two_digits(number: u64) -> u64 {
    let unit = 10_u64.pow(number.checked_ilog10().unwrap_or(0).saturating_sub(1));
    number.saturating_add(unit / 2) / unit * unit
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn times_are_rounded_to_two_digits() {
        let rounded = [0, 7, 99, 104, 105, 6_449, 999_999].map(two_digits);
        assert_eq!(rounded, [0, 7, 99, 100, 110, 6_400, 1_000_000]);
    }

    #[test]
    fn a_period_inherits_the_load_but_no_counts_and_is_dropped_after_an_hour() {
        let (mut log, at) = (Log::default(), |second| Timestamp::from_second(second).unwrap());
        let load = TeamLoad { paused: 3, ..TeamLoad::default() };
        let first = TeamPeriod { load, failures: 1, ..TeamPeriod::default() };
        log.period(at(9)).teams.insert("red".into(), first);
        let second = &log.period(at(10)).teams["red"];
        assert_eq!((second.load, second.failures), (load, 0));
        log.period(at(3_615));
        assert_eq!(log.periods.keys().copied().collect::<Vec<_>>(), [10, 3_610]);
    }
}
