//! Values by key that are made once and shared while they are in use.

use std::borrow::Borrow;
use std::collections::HashMap;
use std::hash::Hash;
use std::sync::{Arc, Weak};

use parking_lot::Mutex;

type Slot<V> = Arc<Mutex<Weak<V>>>;

/// Values that live as long as someone uses them. The first thread to ask for a key makes its
/// value, and other threads that ask for that key block until it is there.
pub struct WeakCache<K, V>(Mutex<Slots<K, V>>);

struct Slots<K, V> {
    by_key: HashMap<K, Slot<V>>,
    /// The size at which dead slots are next removed. It doubles, so a call takes constant time on
    /// average.
    sweep_at: usize,
}

impl<K, V> Default for WeakCache<K, V> {
    fn default() -> Self {
        Self(Mutex::new(Slots { by_key: HashMap::new(), sweep_at: 0 }))
    }
}

impl<K: Eq + Hash, V> WeakCache<K, V> {
    /// The value, if it is there without waiting.
    pub fn peek<Q: Eq + Hash + ?Sized>(&self, key: &Q) -> Option<Arc<V>>
    where
        K: Borrow<Q>,
    {
        self.0.lock().by_key.get(key)?.try_lock()?.upgrade()
    }

    /// The value of `key`, which `make` makes if nobody is using one. An error is not remembered.
    pub fn get_or_make<E>(&self, key: K, make: impl FnOnce() -> Result<V, E>) -> Result<Arc<V>, E> {
        let slot = self.slot(key);
        let mut slot = slot.lock();
        if let Some(value) = slot.upgrade() {
            return Ok(value);
        }
        let value = Arc::new(make()?);
        *slot = Arc::downgrade(&value);
        Ok(value)
    }

    fn slot(&self, key: K) -> Slot<V> {
        let mut slots = self.0.lock();
        if slots.by_key.len() >= slots.sweep_at {
            let in_use =
                |slot: &Slot<V>| Arc::strong_count(slot) > 1 || slot.lock().strong_count() > 0;
            slots.by_key.retain(|_, slot| in_use(slot));
            slots.sweep_at = 2 * slots.by_key.len() + 16;
        }
        slots.by_key.entry(key).or_default().clone()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_value_is_shared_while_it_is_used_and_then_forgotten() {
        let cache = WeakCache::default();
        assert_eq!(cache.get_or_make(0, || Err("failed")), Err("failed"));
        let kept = cache.get_or_make(0, || Ok::<_, ()>("first")).unwrap();
        for key in 1..1000 {
            cache.get_or_make(key, || Ok::<_, ()>("dropped at once")).unwrap();
        }
        assert!(cache.0.lock().by_key.len() < 32);
        assert_eq!(cache.get_or_make(0, || Err(())), Ok(kept));
        assert_eq!(cache.peek(&0), None);
    }
}
