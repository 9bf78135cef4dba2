//! The table at the end of a run, and what makes a run fail.

use std::collections::BTreeSet;

use super::outcome::Outcome;
use super::sandbox::Capture;
use super::suite::{Suite, Workload};

/// Past this many for one workload, faults are only counted.
const MAX_PRINTED: usize = 25;
const MAX_LEFT_OUT_PERCENT: usize = 2;
const MAX_REFUSED_PERCENT: usize = 2;

/// What a run must reach.
#[derive(Clone, Copy)]
pub struct Quota {
    /// Captures inside each workload.
    pub each: usize,
    /// Whether all workloads run. A share of the tests means nothing for a part.
    whole: bool,
}

impl Quota {
    /// In a full run, that is 50 captures for each workload and 1,000 in all.
    pub fn new(suite: &Suite) -> Self {
        let each = if suite.short { 16 } else { 1000_usize.div_ceil(suite.available).max(50) };
        Self { each, whole: suite.workloads.len() == suite.available }
    }
}

/// What is known of one workload.
#[derive(Default)]
pub struct Row {
    name: String,
    /// Tests that ran on the host. Those that skipped themselves do not count.
    ran: usize,
    skipped: usize,
    left_out: usize,
    /// Tests that are compared between the two sandboxes only.
    kernel: usize,
    pub captures: Vec<Capture>,
    pub refused: usize,
    faults: usize,
}

impl Row {
    pub fn new(workload: &Workload, host: &Outcome) -> Self {
        let mut row = Self { name: workload.name.clone(), ..Self::default() };
        let mut unused: BTreeSet<_> = workload.exceptions.timing.keys().collect();
        for (test, result) in host.tests() {
            if result == b"left out\n" {
                unused.remove(&test);
                row.left_out += 1;
            } else if workload.exceptions.depends_on_kernel(&test) {
                row.kernel += 1;
            } else if result.starts_with(b"skipped") {
                row.skipped += 1;
            } else {
                row.ran += 1;
            }
        }
        for test in unused {
            row.fault(&format!("exceptions.toml names {test}, and there is no such test"));
        }
        row
    }

    pub fn fault(&mut self, what: &str) {
        self.faults += 1;
        if self.faults <= MAX_PRINTED {
            println!("{}: FAULT: {what}", self.name);
        }
    }
}

pub fn print(rows: &[Row]) {
    let line = |name: &str, cells: [String; 9]| {
        println!("{name:18}{}", cells.map(|cell| format!("{cell:>10}")).concat());
    };
    let numbers = |row: &Row| {
        let moved = row.captures.iter().filter(|capture| capture.restores()).count();
        let paused = row.captures.iter().filter(|&&capture| capture == Capture::Pause).count();
        let Row { ran, skipped, left_out, kernel, refused, faults, .. } = *row;
        [
            ran,
            skipped,
            left_out,
            kernel,
            row.captures.len(),
            paused,
            moved - paused,
            refused,
            faults,
        ]
    };
    let titles = [
        "COMPARED", "SKIPPED", "LEFT OUT", "KERNEL", "CAPTURES", "PAUSES", "CHILDREN", "REFUSED",
        "FAULTS",
    ];
    line("\nWORKLOAD          ", titles.map(String::from));
    rows.iter().for_each(|row| line(&row.name, numbers(row).map(|it| it.to_string())));
    let sum =
        |column: usize| rows.iter().map(|row| numbers(row)[column]).sum::<usize>().to_string();
    line("all", std::array::from_fn(sum));
}

pub fn failures(rows: &[Row], quota: Quota) -> Vec<String> {
    let mut failures = Vec::new();
    for Row { name, faults, captures, .. } in rows {
        if *faults > 0 {
            failures.push(format!("{name} has {faults} faults"));
        } else if captures.len() < quota.each {
            failures.push(format!("{name} had {} of its {} captures", captures.len(), quota.each));
        }
    }
    let left_out: usize = rows.iter().map(|row| row.left_out).sum();
    let all = left_out + rows.iter().map(|row| row.ran).sum::<usize>();
    if quota.whole && left_out * 100 > all * MAX_LEFT_OUT_PERCENT {
        failures
            .push(format!("{left_out} of {all} tests are left out: over {MAX_LEFT_OUT_PERCENT}%"));
    }
    let refused: usize = rows.iter().map(|row| row.refused).sum();
    let tried = refused + rows.iter().map(|row| row.captures.len()).sum::<usize>();
    if refused * 100 > tried * MAX_REFUSED_PERCENT {
        failures.push(format!(
            "{refused} of {tried} captures were refused: over {MAX_REFUSED_PERCENT}%"
        ));
    }
    failures
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_run_fails_for_a_fault_for_too_few_captures_and_for_too_many_tests_left_out() {
        let passes = |left_out, captures, faults| {
            let captures = vec![Capture::Snapshot; captures];
            let row = Row { ran: 98, skipped: 900, left_out, captures, faults, ..Row::default() };
            failures(&[row], Quota { each: 50, whole: true }).is_empty()
        };
        assert!(passes(2, 50, 0));
        assert!(!passes(3, 50, 0));
        assert!(!passes(2, 49, 0));
        assert!(!passes(2, 50, 1));
    }

    #[test]
    fn a_run_fails_if_too_many_captures_are_refused() {
        let passes = |refused| {
            let row = Row { captures: vec![Capture::Snapshot; 98], refused, ..Row::default() };
            failures(&[row], Quota { each: 50, whole: true }).is_empty()
        };
        assert!(passes(2) && !passes(3));
    }
}
