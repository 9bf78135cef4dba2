//! What idle sandboxes cost the host in memory.

use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use futures_util::future::try_join_all;
use futures_util::{StreamExt, TryStreamExt, stream};
use ortet_vmm::baseline::Kind;
use tokio::time::sleep;

use crate::Bench;
use crate::captures::{fill, fill_ram};
use crate::node::TEMPLATE;
use crate::report::Bound::{AtLeast, AtMost};

/// How many VMs are set to work at once, where only the outcome matters.
const AT_ONCE: usize = 4;

/// A line of `/proc/meminfo`, in MiB.
pub(crate) fn meminfo(name: &str) -> Result<f64> {
    let text = std::fs::read_to_string("/proc/meminfo")?;
    let value = text.lines().find_map(|line| line.strip_prefix(name)?.split_whitespace().next());
    Ok(value.with_context(|| format!("the kernel has no {name}"))?.parse::<f64>()? / 1024.0)
}

impl Bench {
    /// Free memory counts every process, the kernel's own, and the page cache.
    pub(crate) async fn memory(&mut self) -> Result<()> {
        let (count, rest) = self.scaled((100, Duration::from_secs(10)), (2, Duration::ZERO));
        let (chains, generations) = self.scaled((16, 10), (1, 2));
        let Self { node, baselines, report, .. } = self;
        let free = async || {
            sleep(rest).await;
            meminfo("MemFree:")
        };
        let each = |before: f64, after: f64| (before - after) / f64::from(count);

        // One of each first, so that both sides begin with their files cached.
        baselines.restore(Kind::Bare).await?.started().await?;
        let before = free().await?;
        let bare = stream::iter(0..count)
            .map(async |_| baselines.restore(Kind::Bare).await?.started().await);
        let bare: Vec<_> = bare.buffer_unordered(AT_ONCE).try_collect().await?;
        report.add("memory of a bare clone", "MiB", each(before, free().await?));
        drop(bare);

        // Each chain has layers of its own. They live on, so that no later figure gains by their end.
        let parent = node.started(TEMPLATE).await?;
        let before = free().await?;
        let descend = async |_| {
            let mut last = node.started(TEMPLATE).await?;
            for _ in 0..generations {
                let child = node.forked(&last, 1).await?.remove(0);
                node.kill(&std::mem::replace(&mut last, child)).await?;
            }
            anyhow::Ok(())
        };
        stream::iter(0..chains).map(descend).buffer_unordered(AT_ONCE).try_collect::<()>().await?;
        let (with_chains, deep) = (free().await?, "memory of a tenth-generation fork");
        report.add(deep, "MiB", (before - with_chains) / f64::from(chains));

        let before = with_chains;
        let clones = node.forked(&parent, count).await?;
        report.add("memory of a clone", "MiB", each(before, free().await?));

        try_join_all(clones.iter().map(|clone| node.pause(clone))).await?;
        let resumed = stream::iter(&clones).map(|clone| node.resume(clone));
        resumed.buffer_unordered(AT_ONCE).try_collect::<()>().await?;
        report.add("memory of a resumed sandbox", "MiB", each(before, free().await?));

        let extra = report.p50("memory of a clone") - report.p50("memory of a bare clone");
        report.hold("MiB of a clone - MiB of a bare clone", extra, AtMost(5.0));
        for relative in ["memory of a resumed sandbox", deep] {
            report.compare(relative, "memory of a clone", AtMost(1.2));
        }
        node.clear().await
    }

    /// Available memory counts the host's clean page cache as its own, since it can drop that.
    pub(crate) async fn reclaim(&mut self) -> Result<()> {
        let (count, files_mib, used_mib, seconds) = self.scaled((20, 200, 256, 90), (1, 2, 2, 1));
        let Self { node, report, .. } = self;
        let parent = node.started(TEMPLATE).await?;
        node.sh(&parent, &fill("/file", files_mib, "oflag=direct")).await?;
        let guests = node.forked(&parent, count).await?;
        let all = async |script: &str| {
            let runs = stream::iter(&guests).map(|guest| node.sh(guest, script));
            runs.buffer_unordered(AT_ONCE).try_collect::<()>().await
        };

        let before = meminfo("MemAvailable:")?;
        all(&format!("cat /file >/dev/null && {}", fill_ram(used_mib))).await?;
        let (lowest, idle_since) = (meminfo("MemAvailable:")?, Instant::now());
        all("umount /ram").await?;
        sleep(Duration::from_secs(seconds).saturating_sub(idle_since.elapsed())).await;
        let back = meminfo("MemAvailable:")? - lowest;
        report.add(&format!("growth of {count} sandboxes at work"), "MiB", before - lowest);
        report.add(&format!("given back in {seconds} s"), "MiB", back);
        report.hold("share of that growth given back", back / (before - lowest), AtLeast(0.8));
        node.clear().await
    }
}
