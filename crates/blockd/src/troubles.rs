//! Tells the server of guests' I/O that failed, which is never the guest's own fault.

use std::collections::VecDeque;
use std::io::Write;
use std::os::unix::net::UnixStream;
use std::time::Duration;

use parking_lot::Mutex;

use crate::Trouble;
use crate::protocol::encode;

/// How many are kept while no server listens.
const MAX_UNTOLD: usize = 4096;
/// A guest's I/O waits no longer for a server that does not read.
const PATIENCE: Duration = Duration::from_millis(100);

#[derive(Default)]
pub(crate) struct Troubles(Mutex<State>);

#[derive(Default)]
struct State {
    server: Option<UnixStream>,
    untold: VecDeque<Trouble>,
}

impl Troubles {
    /// Sends them to `server` from now on, starting with those that nobody has heard.
    pub fn tell(&self, server: UnixStream) {
        let mut state = self.0.lock();
        state.server = server.set_write_timeout(Some(PATIENCE)).ok().map(|()| server);
        state.send();
    }

    pub fn report(&self, trouble: Trouble) {
        let mut state = self.0.lock();
        if state.untold.len() < MAX_UNTOLD {
            state.untold.push_back(trouble);
        }
        state.send();
    }
}

impl State {
    fn send(&mut self) {
        while let (Some(server), Some(trouble)) = (&mut self.server, self.untold.front()) {
            if encode(trouble).and_then(|line| server.write_all(&line)).is_ok() {
                self.untold.pop_front();
            } else {
                // One that is only slow then connects again.
                let _ = server.shutdown(std::net::Shutdown::Both);
                self.server = None;
            }
        }
    }
}
