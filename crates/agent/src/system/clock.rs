//! The time that user processes have had to run, by which commands' timeouts are counted.

use std::time::Duration;

use tokio::sync::watch;
use tokio::time::{Instant, sleep};

#[derive(Clone, Copy)]
enum ClockState {
    /// It has run this long, and stands still.
    Stopped(Duration),
    /// It had run this long at that instant.
    Running(Duration, Instant),
}

impl ClockState {
    fn now(self) -> Duration {
        match self {
            Self::Stopped(run) => run,
            Self::Running(run, since) => run + since.elapsed(),
        }
    }
}

/// A clock that stands still while user processes are held or the VM is paused.
#[derive(Clone)]
pub struct RunningClock(watch::Sender<ClockState>);

impl RunningClock {
    pub fn new() -> Self {
        Self(watch::Sender::new(ClockState::Running(Duration::ZERO, Instant::now())))
    }

    pub fn now(&self) -> Duration {
        self.0.borrow().now()
    }

    pub fn stop(&self) {
        self.0.send_modify(|reading| *reading = ClockState::Stopped(reading.now()));
    }

    pub fn start(&self) {
        self.0.send_modify(|reading| *reading = ClockState::Running(reading.now(), Instant::now()));
    }

    pub async fn sleep_until(&self, time: Duration) {
        let mut readings = self.0.subscribe();
        loop {
            let reading = *readings.borrow_and_update();
            let left = time.saturating_sub(reading.now());
            tokio::select! {
                biased;
                Ok(()) = readings.changed() => {}
                () = sleep(left), if matches!(reading, ClockState::Running(..)) => return,
                else => return,
            }
        }
    }
}
