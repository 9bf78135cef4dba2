//! Runs work one round at a time, without a lock that its callers would queue on.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::hash::Hash;
use std::sync::Arc;

use parking_lot::Mutex;
use tokio::sync::watch;

use crate::error::{Error, Result, to_completion};

type Outcome = watch::Sender<Option<Result<()>>>;

/// For each key, at most one round is under way. All who ask meanwhile share the next one, so each
/// caller gets a round that began after it asked.
pub(super) struct Rounds<K>(Arc<Mutex<HashMap<K, Option<Outcome>>>>);

impl<K> Default for Rounds<K> {
    fn default() -> Self {
        Self(Arc::default())
    }
}

impl<K: Clone + Eq + Hash + Send + 'static> Rounds<K> {
    pub(super) fn is_busy(&self, key: &K) -> bool {
        self.0.lock().contains_key(key)
    }

    /// Asks for a round of `work`, which must be the same for all callers with this key. The round
    /// runs to its end whether or not anyone waits for its outcome.
    pub(super) fn ask<F, W>(
        &self,
        key: K,
        work: W,
    ) -> impl Future<Output = Result<()>> + use<K, F, W>
    where
        W: Fn() -> F + Send + 'static,
        F: Future<Output = Result<()>> + Send + 'static,
    {
        let mut all = self.0.lock();
        let is_idle = !all.contains_key(&key);
        let mut outcome = all.entry(key.clone()).or_default().get_or_insert_default().subscribe();
        if is_idle {
            let rounds = Self(self.0.clone());
            tokio::spawn(async move {
                while let Some(outcome) = rounds.take_next(&key) {
                    outcome.send_replace(Some(to_completion(work()).await));
                }
            });
        }
        async move {
            let ended = outcome.wait_for(Option::is_some).await;
            ended.ok().and_then(|it| it.clone()).unwrap_or(Err(Error::ShuttingDown))
        }
    }

    fn take_next(&self, key: &K) -> Option<Outcome> {
        let mut all = self.0.lock();
        let Entry::Occupied(mut entry) = all.entry(key.clone()) else { return None };
        entry.get_mut().take().or_else(|| entry.remove())
    }
}

/// The ids of things that have changed and have not been dealt with yet.
#[derive(Default)]
pub(super) struct Marks(Mutex<(u64, HashMap<String, u64>)>);

/// Tells one marking of an id from a later one.
#[derive(Clone, Copy)]
pub(super) struct Mark(u64);

impl Marks {
    pub(super) fn set(&self, id: &str) {
        let (count, marks) = &mut *self.0.lock();
        *count += 1;
        marks.insert(id.to_owned(), *count);
    }

    pub(super) fn get(&self, id: &str) -> Option<Mark> {
        self.0.lock().1.get(id).copied().map(Mark)
    }

    /// Leaves the id marked if it has been marked again since `seen` was read.
    pub(super) fn clear(&self, id: &str, seen: Option<Mark>) {
        let marks = &mut self.0.lock().1;
        if marks.get(id).copied() == seen.map(|mark| mark.0) {
            marks.remove(id);
        }
    }

    pub(super) fn ids(&self) -> Vec<String> {
        self.0.lock().1.keys().cloned().collect()
    }
}

#[cfg(test)]
mod tests {
    use tokio::sync::{Semaphore, mpsc};

    use super::*;

    #[tokio::test]
    async fn all_who_ask_during_a_round_share_the_next_one() {
        let (rounds, gate) = (Rounds::default(), Arc::new(Semaphore::new(0)));
        let (begins, mut begun) = mpsc::unbounded_channel();
        let ask = || {
            let (begins, gate) = (begins.clone(), gate.clone());
            rounds.ask((), move || {
                begins.send(()).unwrap();
                let gate = gate.clone();
                async move { gate.acquire().await.map(|it| it.forget()).or(Err(Error::Draining)) }
            })
        };
        let first = ask();
        begun.recv().await;
        let (second, third) = (ask(), ask());
        gate.add_permits(1);
        first.await.unwrap();
        gate.close();
        assert!(matches!(
            (second.await, third.await),
            (Err(Error::Draining), Err(Error::Draining))
        ));
        assert_eq!(begun.len(), 1);
    }

    #[test]
    fn a_mark_that_is_set_again_outlives_the_work_on_the_first() {
        let marks = Marks::default();
        marks.set("a");
        let first = marks.get("a");
        marks.set("a");
        marks.clear("a", first);
        assert_eq!(marks.ids(), ["a"]);
        marks.clear("a", marks.get("a"));
        assert!(marks.ids().is_empty());
    }
}
