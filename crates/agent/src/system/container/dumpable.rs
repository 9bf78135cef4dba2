//! Keeps the agent dumpable by CRIU, although its children share its memory until they `exec`.
//!
//! When such a child changes its user, Linux marks the shared memory as not dumpable, so that the
//! user cannot read it. CRIU cannot dump a restored PID 1 that has this mark. So the mark is
//! cleared when the last child stops sharing the memory.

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
