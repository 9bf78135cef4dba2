//! Programs that wait to be recorded.

use std::collections::VecDeque;
use std::time::Instant;

use ortet_agent_proto::control::{Missed, Program, Programs};

/// The most memory that a backlog takes.
const MAX_BYTES: usize = 512 << 10;

/// Keeps the earliest programs, and counts those that it has no room for.
#[derive(Default)]
pub struct Backlog {
    waiting: VecDeque<(Instant, Program)>,
    bytes: usize,
    /// With the time of the last.
    missed: Option<(Instant, u64)>,
}

fn cost(program: &Program) -> usize {
    let texts = program.argv.iter().chain(&program.cwd);
    size_of::<Program>() + texts.map(|text| size_of::<String>() + text.len()).sum::<usize>()
}

fn age_micros(time: Instant) -> u64 {
    time.elapsed().as_micros().try_into().unwrap_or(u64::MAX)
}

impl Backlog {
    /// Whether there is room for a program that has just started. If not, it is counted as missed.
    pub fn admit(&mut self) -> bool {
        if self.bytes >= MAX_BYTES {
            self.missed = Some((Instant::now(), self.missed.map_or(0, |(_, count)| count) + 1));
        }
        self.bytes < MAX_BYTES
    }

    /// Adds a program that was admitted.
    pub fn push(&mut self, program: Program) {
        self.bytes += cost(&program);
        self.waiting.push_back((Instant::now(), program));
    }

    /// Whether there is nothing to take.
    pub fn is_empty(&self) -> bool {
        self.waiting.is_empty() && self.missed.is_none()
    }

    /// Takes the earliest programs, until they add up to `bytes`.
    pub fn take(&mut self, bytes: usize) -> Programs {
        let (mut started, before) = (Vec::new(), self.bytes);
        while before - self.bytes < bytes
            && let Some((time, program)) = self.waiting.pop_front()
        {
            self.bytes -= cost(&program);
            started.push(Program { age_micros: age_micros(time), ..program });
        }
        let missed =
            self.missed.take().map(|(time, count)| Missed { count, age_micros: age_micros(time) });
        Programs { started, missed, has_more: !self.waiting.is_empty() }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_program_of_a_flood_is_kept_or_counted() {
        let mut backlog = Backlog::default();
        for pid in 0..10_000 {
            if backlog.admit() {
                let (argv, pid) = (vec!["x".repeat(100)], Some(pid));
                backlog.push(Program { argv, pid, ..Program::default() });
            }
        }
        let (first, rest) = (backlog.take(1), backlog.take(usize::MAX));
        assert_eq!((first.started[0].pid, first.has_more, rest.has_more), (Some(0), true, false));
        assert_eq!(1 + rest.started.len() as u64 + first.missed.unwrap().count, 10_000);
        assert!(backlog.is_empty() && backlog.admit());
    }
}
