//! Keeps the agent fit for a dump, although its children share its memory until they `exec`.
//!
//! When such a child changes its user, Linux marks the memory as not dumpable, which keeps that user
//! out of it. CRIU cannot dump a restored PID 1 with that mark, so the last child takes it along.

use std::sync::{Mutex, PoisonError};

use rustix::process::{DumpableBehavior, set_dumpable_behavior};

static CHILDREN: Mutex<usize> = Mutex::new(0);

/// Lives for as long as one child shares the agent's memory.
pub struct DumpableGuard(());

impl DumpableGuard {
    pub fn begin() -> Self {
        *CHILDREN.lock().unwrap_or_else(PoisonError::into_inner) += 1;
        Self(())
    }
}

impl Drop for DumpableGuard {
    fn drop(&mut self) {
        let mut children = CHILDREN.lock().unwrap_or_else(PoisonError::into_inner);
        *children -= 1;
        if *children == 0 {
            let _ = set_dumpable_behavior(DumpableBehavior::Dumpable);
        }
    }
}
