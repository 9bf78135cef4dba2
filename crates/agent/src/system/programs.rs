//! Notes the programs that start in a VM, until the host fetches them for the sandbox's history.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use ortet_agent_proto::control::{PROGRAMS_BATCH_BYTES, Programs};
use ortet_execs::{Backlog, Listener, Process};

use crate::error::{Context, Result};

/// Clones are handles to the same one.
#[derive(Clone, Default)]
pub struct ProgramLog(Arc<Mutex<Backlog>>);

impl ProgramLog {
    /// Notes programs from now on.
    pub fn start(&self) -> Result<()> {
        let log = self.clone();
        let note = move |pid| {
            // The lock is free during the reading, which may wait for a user's process.
            if !log.backlog().admit() {
                return;
            }
            if let Some(program) = Process::open(pid).and_then(|it| it.program(it.uid()?)) {
                log.backlog().push(program);
            }
        };
        Listener::start(note).and_then(|it| it.subscribe(true)).doing("listen for new programs")
    }

    pub fn is_empty(&self) -> bool {
        self.backlog().is_empty()
    }

    pub fn take(&self) -> Programs {
        self.backlog().take(PROGRAMS_BATCH_BYTES)
    }

    fn backlog(&self) -> MutexGuard<'_, Backlog> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
