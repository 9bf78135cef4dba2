//! An async lock for each key.

use std::collections::HashMap;
use std::hash::Hash;
use std::sync::Arc;

use parking_lot::Mutex;
use tokio::sync::{Mutex as AsyncMutex, OwnedMutexGuard};

type Table<K> = Mutex<HashMap<K, Entry>>;

#[derive(Default)]
struct Entry {
    lock: Arc<AsyncMutex<()>>,
    /// How many callers hold or await the lock.
    users: usize,
}

/// Lets one task at a time work on each key, in the order in which they asked.
///
/// A key takes memory only while a task holds or awaits its lock. Clones share their locks.
#[derive(Clone)]
pub struct KeyedLock<K>(Arc<Table<K>>);

/// Holds one key's lock until it is dropped. It can be moved to another task.
#[must_use = "the lock is released when the guard is dropped"]
pub struct KeyGuard<K: Eq + Hash> {
    // Fields drop in this order, so the lock is free before its entry can be removed.
    _held: OwnedMutexGuard<()>,
    _user: User<K>,
}

/// Counts as a user of one entry, also for a caller that gives up while it waits.
struct User<K: Eq + Hash> {
    table: Arc<Table<K>>,
    key: K,
}

impl<K> Default for KeyedLock<K> {
    fn default() -> Self {
        Self(Arc::default())
    }
}

impl<K: Clone + Eq + Hash> KeyedLock<K> {
    /// Waits for the lock of `key`.
    pub async fn lock(&self, key: K) -> KeyGuard<K> {
        let (user, lock) = self.join(key);
        KeyGuard { _held: lock.lock_owned().await, _user: user }
    }

    /// Takes the lock of `key` if it is free.
    pub fn try_lock(&self, key: K) -> Option<KeyGuard<K>> {
        let (user, lock) = self.join(key);
        Some(KeyGuard { _held: lock.try_lock_owned().ok()?, _user: user })
    }

    fn join(&self, key: K) -> (User<K>, Arc<AsyncMutex<()>>) {
        let mut table = self.0.lock();
        let entry = table.entry(key.clone()).or_default();
        entry.users += 1;
        (User { table: self.0.clone(), key }, entry.lock.clone())
    }
}

impl<K: Eq + Hash> Drop for User<K> {
    fn drop(&mut self) {
        let mut table = self.table.lock();
        if let Some(entry) = table.get_mut(&self.key) {
            entry.users -= 1;
            if entry.users == 0 {
                table.remove(&self.key);
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use futures_util::FutureExt;

    use super::*;

    #[test]
    fn a_key_has_one_holder_and_other_keys_stay_free() {
        let locks = KeyedLock::default();
        let first = locks.try_lock("a").unwrap();
        assert!(locks.try_lock("b").is_some());
        let mut waiter = Box::pin(locks.lock("a"));
        assert!((&mut waiter).now_or_never().is_none());
        drop(first);
        assert!(locks.try_lock("a").is_none(), "the waiter is next");
        assert!(waiter.now_or_never().is_some());
        assert!(locks.0.lock().is_empty());
    }

    #[test]
    fn a_waiter_that_gives_up_leaves_no_entry() {
        let locks = KeyedLock::default();
        let held = locks.try_lock(1).unwrap();
        let mut waiter = Box::pin(locks.lock(1));
        assert!((&mut waiter).now_or_never().is_none());
        drop(held);
        drop(waiter);
        assert!(locks.0.lock().is_empty());
    }
}
