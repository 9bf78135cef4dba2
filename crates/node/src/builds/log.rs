//! The log of a build under way. What a guest prints ends up here, so it is bounded.

use jiff::Timestamp;
use ortet_image::{Level, Log};
use parking_lot::Mutex;

use crate::{LogEntry, Progress};

const MAX_LINES: usize = 50_000;
const MAX_BYTES: usize = 8 << 20;
const MAX_LINE_BYTES: usize = 16 << 10;

#[derive(Default)]
pub(super) struct BuildLog(Mutex<State>);

#[derive(Default)]
struct State {
    lines: Vec<LogEntry>,
    bytes: usize,
    full: bool,
    progress: Option<Progress>,
}

impl BuildLog {
    pub(super) fn lines(&self, offset: usize, limit: usize) -> Vec<LogEntry> {
        self.0.lock().lines.iter().skip(offset).take(limit).cloned().collect()
    }

    pub(super) fn current_progress(&self) -> Option<Progress> {
        self.0.lock().progress.clone()
    }
}

impl Log for BuildLog {
    fn line(&self, level: Level, step: Option<&str>, message: &str) {
        let mut log = self.0.lock();
        // The one error that ends a build always fits.
        let (level, message) = match log.lines.len() < MAX_LINES && log.bytes < MAX_BYTES {
            fits if fits || level == Level::Error => {
                (level, &message[..message.floor_char_boundary(MAX_LINE_BYTES)])
            }
            _ if std::mem::replace(&mut log.full, true) => return,
            _ => (Level::Warn, "the log is full; the build goes on without it"),
        };
        log.bytes += message.len();
        let (step, message) = (step.map(Into::into), message.to_owned());
        log.lines.push(LogEntry { time: Timestamp::now(), level, step, message });
    }

    fn progress(&self, what: &str, done: u64, total: Option<u64>) {
        let ended = total.is_some_and(|total| done >= total);
        self.0.lock().progress = (!ended).then(|| Progress { what: what.into(), done, total });
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_flood_is_cut_off_once_with_a_warning_and_the_error_still_fits() {
        let log = BuildLog::default();
        let line = "é".repeat(MAX_LINE_BYTES);
        (0..1000).for_each(|_| log.line(Level::Info, None, &line));
        log.line(Level::Error, None, "the cause");
        let lines = log.lines(MAX_BYTES / MAX_LINE_BYTES, usize::MAX);
        let levels: Vec<_> = lines.iter().map(|line| line.level).collect();
        assert_eq!(levels, [Level::Warn, Level::Error]);
    }
}
