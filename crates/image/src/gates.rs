//! Locks by name, so that a piece of work is done once however many builds need it.

use std::collections::HashMap;
use std::sync::{Arc, Weak};

use tokio::sync::{Mutex, OwnedMutexGuard};

/// A held lock.
pub(crate) type Pass = OwnedMutexGuard<()>;

#[derive(Default)]
pub(crate) struct Gates(parking_lot::Mutex<HashMap<String, Weak<Mutex<()>>>>);

impl Gates {
    /// The lock called `name`, which lasts while anybody holds or awaits it.
    pub(crate) fn get(&self, name: String) -> Arc<Mutex<()>> {
        let mut gates = self.0.lock();
        gates.retain(|_, gate| gate.strong_count() > 0);
        let slot = gates.entry(name).or_default();
        let gate = slot.upgrade().unwrap_or_default();
        *slot = Arc::downgrade(&gate);
        gate
    }
}
