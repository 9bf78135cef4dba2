//! Tells the server of guests' I/O that failed, which is never the guest's own fault.

use std::collections::VecDeque;
use std::io::Write;
use std::os::unix::net::UnixStream;
use std::time::Duration;

use parking_lot::Mutex;

use crate::Trouble;
use crate::protocol::encode;

/// How many reports are queued while no server listens.
const MAX_UNSENT: usize = 4096;
/// How long a guest's I/O may wait for a server that does not read its reports.
const TIMEOUT: Duration = Duration::from_millis(100);

#[derive(Default)]
pub(crate) struct TroubleFeed(Mutex<State>);

#[derive(Default)]
struct State {
    server: Option<UnixStream>,
    unsent: VecDeque<Trouble>,
}

impl TroubleFeed {
    /// Sends reports to `server` from now on, starting with those that are still queued.
    pub fn tell(&self, server: UnixStream) {
        let mut state = self.0.lock();
        state.server = server.set_write_timeout(Some(TIMEOUT)).ok().map(|()| server);
        state.send();
    }

    pub fn report(&self, trouble: Trouble) {
        let mut state = self.0.lock();
        if state.unsent.len() < MAX_UNSENT {
            state.unsent.push_back(trouble);
        }
        state.send();
    }
}

impl State {
    fn send(&mut self) {
        while let (Some(server), Some(trouble)) = (&mut self.server, self.unsent.front()) {
            if encode(trouble).and_then(|line| server.write_all(&line)).is_ok() {
                self.unsent.pop_front();
            } else {
                // If the server was only slow, it connects again.
                let _ = server.shutdown(std::net::Shutdown::Both);
                self.server = None;
            }
        }
    }
}
