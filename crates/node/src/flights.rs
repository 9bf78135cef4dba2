//! Lets callers that want the same slow thing share one run of it.

use std::collections::HashMap;
use std::hash::Hash;

use futures_util::FutureExt;
use futures_util::future::{BoxFuture, Shared, WeakShared};
use parking_lot::Mutex;

/// One run. It is cancelled when all who joined it have dropped it.
pub(crate) type Flight<T> = Shared<BoxFuture<'static, T>>;

/// Runs under way, by key. `X` is something that all who join a run share beside its result.
pub(crate) struct Flights<K, T, X = ()>(Mutex<HashMap<K, Entry<T, X>>>);

type Entry<T, X> = (WeakShared<BoxFuture<'static, T>>, X);

impl<K, T, X> Default for Flights<K, T, X> {
    fn default() -> Self {
        Self(Mutex::default())
    }
}

impl<K: Eq + Hash, T: Clone, X: Clone + Default> Flights<K, T, X> {
    /// Joins the run under way for `key`, or begins one with `start`.
    pub(crate) fn join<F>(&self, key: K, start: impl FnOnce(X) -> F) -> (Flight<T>, X)
    where
        F: Future<Output = T> + Send + 'static,
    {
        let mut runs = self.0.lock();
        runs.retain(|_, (run, _)| run.upgrade().is_some_and(|run| run.peek().is_none()));
        if let Some((run, shared)) = runs.get(&key)
            && let Some(run) = run.upgrade()
        {
            return (run, shared.clone());
        }
        let shared = X::default();
        let run = start(shared.clone()).boxed().shared();
        runs.extend(run.downgrade().map(|weak| (key, (weak, shared.clone()))));
        (run, shared)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn only_a_run_under_way_is_shared() {
        let flights = Flights::<String, u32>::default();
        let join = |key: &str, value| flights.join(key.into(), |()| async move { value }).0;
        let (first, same, other) = (join("a", 1), join("a", 2), join("b", 3));
        assert_eq!(first.await, 1);
        assert_eq!(join("a", 4).await, 4);
        assert_eq!((same.await, other.await), (1, 3));

        drop(join("c", 5));
        assert_eq!(join("c", 6).await, 6);
    }
}
