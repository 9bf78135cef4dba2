//! Threads for reads that may wait a long time, so that they hold up nobody else.

use std::cell::RefCell;
use std::collections::VecDeque;
use std::sync::Arc;
use std::thread;
use std::time::Duration;

use parking_lot::{Condvar, Mutex, MutexGuard};

const MAX_THREADS: usize = 512;
const IDLE_LIFETIME: Duration = Duration::from_secs(10);

type Job = Box<dyn FnOnce() + Send>;

/// A pool that grows while all of its threads are busy, and shrinks to nothing when idle.
#[derive(Clone, Default)]
pub(crate) struct Workers(Arc<Pool>);

#[derive(Default)]
struct Pool {
    state: Mutex<State>,
    work: Condvar,
}

#[derive(Default)]
struct State {
    jobs: VecDeque<Job>,
    threads: usize,
}

impl Workers {
    pub fn run(&self, job: impl FnOnce() + Send + 'static) {
        let mut state = self.0.state.lock();
        state.jobs.push_back(Box::new(job));
        if self.0.work.notify_one() || state.threads == MAX_THREADS {
            return;
        }
        let pool = self.0.clone();
        if thread::Builder::new().name("read".into()).spawn(move || pool.work()).is_ok() {
            state.threads += 1;
        } else if let Some(job) = state.jobs.pop_back() {
            drop(state);
            job();
        }
    }
}

impl Pool {
    fn work(&self) {
        let mut state = self.state.lock();
        loop {
            if let Some(job) = state.jobs.pop_front() {
                MutexGuard::unlocked(&mut state, job);
            } else if self.work.wait_for(&mut state, IDLE_LIFETIME).timed_out()
                && state.jobs.is_empty()
            {
                state.threads -= 1;
                return;
            }
        }
    }
}

/// Lends `len` bytes of this thread's scratch space, with whatever they held before.
pub(crate) fn with_buffer<T>(len: usize, work: impl FnOnce(&mut [u8]) -> T) -> T {
    thread_local! {
        static BUFFER: RefCell<Vec<u8>> = RefCell::default();
    }
    BUFFER.with_borrow_mut(|buffer| {
        buffer.resize(buffer.len().max(len), 0);
        work(&mut buffer[..len])
    })
}
