//! The host's CPUs, and how many threads want them.

use std::num::NonZero;
use std::sync::LazyLock;

pub(crate) fn host_cpus() -> usize {
    // Finding it out reads several files.
    static CPUS: LazyLock<usize> =
        LazyLock::new(|| std::thread::available_parallelism().map_or(1, NonZero::get));
    *CPUS
}

/// Threads that want a CPU at this moment, on the whole host.
pub(crate) fn runnable_threads() -> Option<u32> {
    let text = std::fs::read_to_string("/proc/loadavg").ok()?;
    text.split(' ').nth(3)?.split_once('/')?.0.parse().ok()
}
