//! Decides when a guest has idled for long enough to give memory back.

use std::time::Duration;

use ortet_agent_client::Metrics;
use tokio::time::Instant;

use crate::runtime::Depth;

/// A guest that uses less of its CPUs is idle.
const IDLE_PERCENT: f64 = 5.0;

/// A guest that uses less of one CPU, and sends nothing through its agent, is unused.
const UNUSED_PERCENT: f64 = 2.0;

/// The second round gets the files that were not yet written back. More would only cost CPU.
const THOROUGH_ROUNDS: u32 = 2;

pub(super) struct ReclaimTimer {
    /// Zero means never.
    after: Duration,
    idle_since: Instant,
    unused_since: Instant,
    /// Since it was last used.
    thorough_rounds: u32,
}

impl ReclaimTimer {
    pub(super) fn new(after: Duration, now: Instant) -> Self {
        Self { after, idle_since: now, unused_since: now, thorough_rounds: 0 }
    }

    /// Takes a sample, and whether the agent has sent anything since the one before. Gives what is due.
    pub(super) fn note(&mut self, guest: &Metrics, has_sent: bool, now: Instant) -> Option<Depth> {
        if guest.cpu_used_pct >= IDLE_PERCENT {
            self.idle_since = now;
        }
        if has_sent || guest.cpu_used_pct * f64::from(guest.cpu_count) >= UNUSED_PERCENT {
            (self.unused_since, self.thorough_rounds) = (now, 0);
        }
        let is_due = |since| !self.after.is_zero() && now - since >= self.after;
        if is_due(self.unused_since) && self.thorough_rounds < THOROUGH_ROUNDS {
            self.thorough_rounds += 1;
            (self.idle_since, self.unused_since) = (now, now);
            Some(Depth::Thorough)
        } else if is_due(self.idle_since) {
            self.idle_since = now;
            Some(Depth::Cache)
        } else {
            None
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// What falls due in 95 s, and when. `guest` gives each sample's CPU use and whether it has sent.
    fn due(after: u64, guest: impl Fn(u64) -> (f64, bool)) -> Vec<(u64, Depth)> {
        let start = Instant::now();
        let mut timer = ReclaimTimer::new(Duration::from_secs(after), start);
        let sample = |second| {
            let (cpu_used_pct, has_sent) = guest(second);
            let metrics = Metrics { cpu_count: 2, cpu_used_pct, ..Metrics::default() };
            Some((second, timer.note(&metrics, has_sent, start + Duration::from_secs(second))?))
        };
        (5..=95).step_by(5).filter_map(sample).collect()
    }

    #[test]
    fn only_a_guest_that_nobody_uses_gives_back_what_its_next_command_needs() {
        use Depth::{Cache, Thorough};
        assert_eq!(due(30, |_| (0.1, false)), [(30, Thorough), (60, Thorough), (90, Cache)]);
        let in_use = [(30, Cache), (60, Cache), (90, Cache)];
        assert_eq!(due(30, |second| (0.1, second % 20 == 0)), in_use);
        assert_eq!(due(30, |_| (1.5, false)), in_use);
        let used_again = [(30, Thorough), (60, Thorough), (90, Cache), (95, Thorough)];
        assert_eq!(due(30, |second| (0.1, second == 65)), used_again);
        assert_eq!(due(30, |_| (50.0, false)), []);
        assert_eq!(due(0, |_| (0.0, false)), []);
    }
}
