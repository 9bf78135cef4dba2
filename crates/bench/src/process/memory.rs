//! What idle containers cost the host in memory.
//!
//! No cgroup's counter has all of it: the node, the storage daemon, loop devices and much of a
//! namespace are charged elsewhere. So this reads the host's free memory, which leaves out nothing.

use std::time::Duration;

use anyhow::Result;
use futures_util::{StreamExt, TryStreamExt, stream};
use tokio::time::sleep;

use super::Bench;
use super::runc::{at_once, delete};
use crate::density::meminfo;
use crate::node::{FIRST_COMMAND, Node, TEMPLATE};
use crate::report::Bound::AtMost;

const AT_ONCE: u32 = 4;
/// Parts of the whole, and their lines in `/proc/meminfo`.
const PARTS: [(&str, &[&str]); 3] = [
    ("processes", &["AnonPages:"]),
    ("page cache", &["Cached:", "Buffers:"]),
    ("kernel", &["Slab:", "PageTables:", "Percpu:", "VmallocUsed:"]),
];

/// The MiB in use, and those of each of the [`PARTS`]. Only a difference of two means anything.
struct Reading {
    all: f64,
    parts: Vec<f64>,
}

impl Reading {
    async fn after(rest: Duration) -> Result<Self> {
        sleep(rest).await;
        let parts = PARTS.iter().map(|(_, lines)| lines.iter().copied().map(meminfo).sum());
        // What the kernel has had to evict, to make room, was in use too.
        let all = reclaimed_mib()? - meminfo("MemFree:")?;
        Ok(Self { all, parts: parts.collect::<Result<_>>()? })
    }
}

fn reclaimed_mib() -> Result<f64> {
    let counters = std::fs::read_to_string("/proc/vmstat")?;
    let counters = counters.lines().filter_map(|line| line.split_once(' '));
    let stolen = counters.filter(|(name, _)| ["pgsteal_kswapd", "pgsteal_direct"].contains(name));
    let pages: f64 = stolen.map(|(_, pages)| pages.parse::<f64>()).sum::<Result<_, _>>()?;
    Ok(pages / 256.0)
}

impl Bench {
    pub(super) async fn memory(&mut self, node: &Node) -> Result<()> {
        let (count, rest) = self.scaled((1000, Duration::from_secs(10)), (AT_ONCE, Duration::ZERO));
        let Self { runc, report, .. } = self;
        let mut add = |side: &str, before: Reading, after: Reading| {
            let each = |before: f64, after: f64| (after - before) / f64::from(count);
            let name = format!("memory of each of {count}");
            report.add(&format!("{name} ({side})"), "MiB", each(before.all, after.all));
            for (index, (part, _)) in PARTS.iter().enumerate() {
                let mib = each(before.parts[index], after.parts[index]);
                report.add(&format!("{name}: {part} ({side})"), "MiB", mib);
            }
        };

        // One first, so that the files that all share are cached. It stays, so that they remain.
        node.started(TEMPLATE).await?;
        let before = Reading::after(rest).await?;
        let creates = stream::iter(0..count).map(async |_| node.started(TEMPLATE).await.map(drop));
        creates.buffer_unordered(AT_ONCE as usize).try_collect::<()>().await?;
        add("ortet", before, Reading::after(rest).await?);
        node.clear().await?;

        let started = |_| {
            let container = runc.container(&["sleep", "infinity"])?;
            container.start()?;
            container.exec(&FIRST_COMMAND).map(|_| container)
        };
        let mut containers = vec![started(0)?];
        // Longer, since the kernel is still freeing what the sandboxes had.
        let before = Reading::after(3 * rest).await?;
        for _ in 0..count / AT_ONCE {
            containers.extend(at_once(0..AT_ONCE, started)?);
            // Lets a signal be seen.
            tokio::task::yield_now().await;
        }
        add("runc", before, Reading::after(rest).await?);
        delete(containers)?;

        let ours = format!("memory of each of {count} (ortet)");
        report.hold(&format!("MiB of {ours}"), report.p50(&ours), AtMost(8.0));
        Ok(())
    }
}
