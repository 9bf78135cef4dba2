//! Makes devices before they are needed, and deletes them after they are given back.
//!
//! A device's size is fixed when it starts, so there is a stock for each size that was asked for
//! lately. A device leaves the pool once, and never returns to a stock.

use std::io::{self, ErrorKind};
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::{Condvar, Mutex, MutexGuard};

use crate::workers::Workers;

const MAX_SIZES: usize = 4;
const MAX_STOCK: usize = 8;
/// A stock grows by this many each time that it is found empty.
const GROWTH: usize = 2;
const IDLE_LIFETIME: Duration = Duration::from_secs(600);
/// How long to wait for the work in the background, when it matters.
const PATIENCE: Duration = Duration::from_secs(20);

/// Dropping a `D` deletes it, which blocks.
pub(super) struct Pool<D> {
    make: Box<dyn Fn(u64) -> io::Result<D> + Send + Sync>,
    /// Not those that serve reads, since a deletion waits for the device's reads.
    workers: Workers,
    state: Mutex<State<D>>,
    idle: Condvar,
}

struct State<D> {
    /// The one that was last asked for comes last.
    stocks: Vec<Stock<D>>,
    /// How many devices are being made or deleted in the background.
    jobs: usize,
    hits: u64,
}

struct Stock<D> {
    size: u64,
    ready: Vec<D>,
    ordered: usize,
    wanted: usize,
    asked: Instant,
}

impl<D: Send + 'static> Pool<D> {
    /// `make` fails with [`ErrorKind::PermissionDenied`] if the kernel allows no more devices.
    pub fn new(make: impl Fn(u64) -> io::Result<D> + Send + Sync + 'static) -> Arc<Self> {
        let state = Mutex::new(State { stocks: Vec::new(), jobs: 0, hits: 0 });
        let (workers, idle) = Default::default();
        Arc::new(Self { make: Box::new(make), workers, state, idle })
    }

    /// A device of `size` bytes that nobody has used.
    pub fn take(self: &Arc<Self>, size: u64) -> io::Result<D> {
        let spare = self.state.lock().take(size);
        let was_empty = spare.is_none();
        let device = match spare.map_or_else(|| (self.make)(size), Ok) {
            // Devices that are spare, or not deleted yet, must not cost a disk its device.
            Err(error) if error.kind() == ErrorKind::PermissionDenied => {
                self.empty();
                return (self.make)(size);
            }
            device => device?,
        };
        self.restock(size, was_empty);
        Ok(device)
    }

    /// Deletes a device in the background.
    pub fn delete(self: &Arc<Self>, device: D) {
        self.in_background(move |_| drop(device));
    }

    /// Deletes the stocks that nobody has asked for in a while.
    pub fn tidy(self: &Arc<Self>) {
        self.delete_stocks(|stock| stock.asked.elapsed() > IDLE_LIFETIME);
    }

    /// Deletes all spare devices, and waits for every deletion.
    pub fn empty(self: &Arc<Self>) {
        self.delete_stocks(|_| true);
        drop(self.settled());
    }

    /// How many devices are ready, and how many were taken when they were.
    pub fn counts(&self) -> (u64, u64) {
        let state = self.state.lock();
        (state.stocks.iter().map(|stock| stock.ready.len() as u64).sum(), state.hits)
    }

    fn settled(&self) -> MutexGuard<'_, State<D>> {
        let mut state = self.state.lock();
        self.idle.wait_while_for(&mut state, |state| state.jobs > 0, PATIENCE);
        state
    }

    fn delete_stocks(self: &Arc<Self>, unwanted: impl Fn(&Stock<D>) -> bool) {
        let stocks: Vec<_> = self.state.lock().stocks.extract_if(.., |it| unwanted(it)).collect();
        stocks.into_iter().flat_map(|stock| stock.ready).for_each(|device| self.delete(device));
    }

    fn restock(self: &Arc<Self>, size: u64, grow: bool) {
        let mut state = self.state.lock();
        let known = state.stocks.iter().position(|stock| stock.size == size);
        let asked = Instant::now();
        let mut stock = match known {
            Some(index) => Stock { asked, ..state.stocks.remove(index) },
            None => Stock { size, ready: Vec::new(), ordered: 0, wanted: 0, asked },
        };
        if grow {
            stock.wanted = MAX_STOCK.min(stock.wanted + GROWTH);
        }
        let missing = stock.wanted.saturating_sub(stock.ready.len() + stock.ordered);
        stock.ordered += missing;
        state.stocks.push(stock);
        let oldest = (state.stocks.len() > MAX_SIZES).then(|| state.stocks.remove(0));
        drop(state);
        oldest.into_iter().flat_map(|stock| stock.ready).for_each(|device| self.delete(device));
        (0..missing).for_each(|_| self.in_background(move |pool| pool.make_spare(size)));
    }

    /// A failure is not tried again until the next device is taken.
    fn make_spare(&self, size: u64) {
        let made = (self.make)(size);
        let mut made = made.inspect_err(|error| tracing::debug!("no spare device: {error}")).ok();
        let mut state = self.state.lock();
        if let Some(stock) = state.stocks.iter_mut().find(|it| it.size == size && it.ordered > 0) {
            stock.ordered -= 1;
            stock.ready.extend(made.take());
        }
        // Its stock may be gone, and it is then deleted without the lock.
        drop(state);
    }

    fn in_background(self: &Arc<Self>, job: impl FnOnce(&Self) + Send + 'static) {
        self.state.lock().jobs += 1;
        let pool = self.clone();
        self.workers.run(move || {
            job(&pool);
            pool.state.lock().jobs -= 1;
            pool.idle.notify_all();
        });
    }
}

impl<D> State<D> {
    fn take(&mut self, size: u64) -> Option<D> {
        let device = self.stocks.iter_mut().find(|stock| stock.size == size)?.ready.pop()?;
        self.hits += 1;
        Some(device)
    }
}

#[cfg(test)]
mod tests {
    use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};

    use super::*;

    /// Counts itself among the devices that exist.
    struct Counted {
        size: u64,
        existing: Arc<AtomicUsize>,
    }

    impl Drop for Counted {
        fn drop(&mut self) {
            self.existing.fetch_sub(1, SeqCst);
        }
    }

    fn pool_on_a_kernel_that_allows(most: usize) -> (Arc<Pool<Counted>>, Arc<AtomicUsize>) {
        let existing = Arc::new(AtomicUsize::new(0));
        let count = existing.clone();
        let make = move |size| {
            let added = count.fetch_update(SeqCst, SeqCst, |now| (now < most).then_some(now + 1));
            added.map_err(|_| ErrorKind::PermissionDenied)?;
            Ok(Counted { size, existing: count.clone() })
        };
        (Pool::new(make), existing)
    }

    #[test]
    fn stocks_follow_demand_within_their_limits_and_all_go_at_the_end() {
        let (pool, existing) = pool_on_a_kernel_that_allows(usize::MAX);
        for size in [1, 1, 1, 2, 1, 2] {
            let device = pool.take(size).unwrap();
            assert_eq!(device.size, size);
            pool.delete(device);
            drop(pool.settled());
        }
        assert_eq!((pool.counts(), existing.load(SeqCst)), ((4, 4), 4));

        for size in 0..10 {
            (0..20).for_each(|_| pool.restock(size, true));
            drop(pool.settled());
        }
        assert_eq!(existing.load(SeqCst), MAX_SIZES * MAX_STOCK);
        pool.delete(pool.take(11).unwrap());
        pool.empty();
        assert_eq!(existing.load(SeqCst), 0);
    }

    #[test]
    fn disks_get_every_device_that_the_kernel_allows() {
        let (pool, _) = pool_on_a_kernel_that_allows(5);
        let mut taken = Vec::from_iter((0..5).map(|size| pool.take(size).unwrap()));
        assert!(pool.take(9).is_err());
        pool.delete(taken.remove(0));
        assert_eq!(pool.take(9).unwrap().size, 9);
    }
}
