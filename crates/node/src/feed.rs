//! Tells other components which things have changed, without calling them.
//!
//! A change never waits for a follower. One that is slow gets each key once, however often that
//! thing has changed meanwhile, and then looks up its present state.

use std::collections::HashSet;
use std::hash::Hash;
use std::sync::{Arc, Weak};

use parking_lot::Mutex;
use tokio::sync::Notify;

pub(crate) struct Feed<K>(Mutex<Vec<Weak<Follower<K>>>>);

pub(crate) struct Follower<K> {
    unseen: Mutex<HashSet<K>>,
    changed: Notify,
}

impl<K> Default for Feed<K> {
    fn default() -> Self {
        Self(Mutex::default())
    }
}

impl<K: Clone + Eq + Hash> Feed<K> {
    /// Gives all changes from now on.
    pub(crate) fn follow(&self) -> Arc<Follower<K>> {
        let follower = Arc::new(Follower { unseen: Mutex::default(), changed: Notify::new() });
        self.0.lock().push(Arc::downgrade(&follower));
        follower
    }

    pub(crate) fn send(&self, key: &K) {
        self.0.lock().retain(|follower| {
            let Some(follower) = follower.upgrade() else { return false };
            follower.unseen.lock().insert(key.clone());
            follower.changed.notify_one();
            true
        });
    }
}

impl<K> Follower<K> {
    /// Waits for a change, and gives all that have come since the last call.
    pub(crate) async fn next(&self) -> HashSet<K> {
        loop {
            let unseen = std::mem::take(&mut *self.unseen.lock());
            if !unseen.is_empty() {
                return unseen;
            }
            self.changed.notified().await;
        }
    }
}

#[cfg(test)]
mod tests {
    use futures_util::FutureExt;

    use super::*;

    #[test]
    fn each_follower_gets_each_changed_key_once() {
        let feed = Feed::default();
        let (early, gone) = (feed.follow(), feed.follow());
        feed.send(&1);
        let late = feed.follow();
        drop(gone);
        [2, 2].iter().for_each(|key| feed.send(key));
        assert_eq!(early.next().now_or_never(), Some([1, 2].into()));
        assert_eq!(late.next().now_or_never(), Some([2].into()));
        assert_eq!(early.next().now_or_never(), None);
    }
}
