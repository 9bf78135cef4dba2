//! From a request to the result of a first command. Whatever is compared takes turns, so that a
//! change in the host's load falls on both sides.

use std::fs::{self, File};
use std::path::Path;
use std::time::Duration;

use anyhow::Result;
use futures_util::future::try_join_all;
use futures_util::{StreamExt, TryStreamExt, stream};
use ortet_vmm::baseline::Kind;
use rustix::fs::{Advice, fadvise};

use crate::Bench;
use crate::node::{Node, TEMPLATE};
use crate::report::Bound::AtMost;

const BASELINES: [(Kind, &str); 2] = [(Kind::Stock, "stock restore"), (Kind::Bare, "bare restore")];
const PAUSES_AT_ONCE: usize = 8;
pub(crate) const POOL_SIZE: u32 = 2;
/// Lets the last VM's teardown end.
pub(crate) const SETTLE: Duration = Duration::from_millis(100);

pub(crate) async fn until_pool_is_full(node: &Node) -> Result<()> {
    let full = format!("ortet_pooled_sandboxes {POOL_SIZE}\n");
    let wait = async {
        while !node.client.prometheus().await?.contains(&full) {
            tokio::time::sleep(SETTLE).await;
        }
        Ok(())
    };
    tokio::time::timeout(Duration::from_secs(600), wait).await?
}

fn drop_from_page_cache(folder: &Path) -> Result<()> {
    for entry in fs::read_dir(folder)? {
        // A layer may be deleted meanwhile.
        let _ = File::open(entry?.path()).map(|file| fadvise(file, 0, None, Advice::DontNeed));
    }
    Ok(())
}

impl Bench {
    pub(crate) async fn starts(&mut self) -> Result<()> {
        let rounds = self.scaled(20, 1);
        let Self { site, node, baselines, report, .. } = self;
        let pooled = site.start("pooled", POOL_SIZE).await?;
        let direct = baselines.restore(Kind::Bare).await?.started().await?;
        let warm = pooled.started(TEMPLATE).await?;
        for _ in 0..rounds {
            // Twice, which keeps the template in demand however slow the host is.
            for _ in 0..2 {
                pooled.kill(&pooled.create(TEMPLATE, None).await?).await?;
            }
            until_pool_is_full(&pooled).await?;
            let sandbox = report.time("create, in demand", pooled.started(TEMPLATE)).await?;
            pooled.kill(&sandbox).await?;
            until_pool_is_full(&pooled).await?;
            for (kind, name) in BASELINES {
                let unstarted = baselines.restore(kind).await?;
                tokio::time::sleep(SETTLE).await;
                report.time(name, unstarted.started()).await?;
            }
            tokio::time::sleep(SETTLE).await;
            let sandbox = report.time("create, no pool", node.started(TEMPLATE)).await?;
            report.time("pause", node.pause(&sandbox)).await?;
            tokio::time::sleep(SETTLE).await;
            report.time("resume", node.resume(&sandbox)).await?;
            node.kill(&sandbox).await?;
            tokio::time::sleep(SETTLE).await;
            for _ in 0..3 {
                report.time("command", pooled.first_command(&warm)).await?;
                report.time("command, straight to the agent", direct.first_command()).await?;
            }
        }
        report.stages("starts, pooled", pooled.stages().await?);
        report.stages("starts", node.stages().await?);
        pooled.clear().await?;
        drop((pooled, direct));

        let sandbox = node.started(TEMPLATE).await?;
        for _ in 0..rounds.min(5) {
            node.pause(&sandbox).await?;
            drop_from_page_cache(&node.data_dir.join("layers"))?;
            report.time("resume, from a cold page cache", node.resume(&sandbox)).await?;
            for (kind, name) in BASELINES {
                let unstarted = baselines.restore(kind).await?;
                drop_from_page_cache(&baselines.dir)?;
                report
                    .time(&format!("{name}, from a cold page cache"), unstarted.started())
                    .await?;
            }
        }
        report.stages("starts, cold", node.stages().await?);
        report.compare_either("create, in demand", [("command", 1.3), ("bare restore", 0.15)]);
        report.compare("create, in demand", "stock restore", AtMost(0.5));
        report.compare("create, no pool", "bare restore", AtMost(1.25));
        report.compare("resume", "bare restore", AtMost(1.25));
        report.compare("command", "command, straight to the agent", AtMost(1.1));
        node.clear().await
    }

    pub(crate) async fn bursts(&mut self) -> Result<()> {
        let (rounds, forks, creates) = self.scaled((5, 16, 50), (1, 1, 2));
        let Self { node, baselines, report, .. } = self;
        for (count, name) in
            [(forks, format!("fork {forks}")), (creates, format!("create {creates}"))]
        {
            let theirs = format!("{count} bare restores");
            for _ in 0..rounds {
                if count == forks {
                    let parent = node.started(TEMPLATE).await?;
                    report.time(&name, node.forked(&parent, count)).await?;
                } else {
                    report
                        .time(&name, try_join_all((0..count).map(|_| node.started(TEMPLATE))))
                        .await?;
                }
                node.clear().await?;
                let unstarted =
                    try_join_all((0..count).map(|_| baselines.restore(Kind::Bare))).await?;
                tokio::time::sleep(5 * SETTLE).await;
                report
                    .time(&theirs, try_join_all(unstarted.into_iter().map(|vm| vm.started())))
                    .await?;
                tokio::time::sleep(5 * SETTLE).await;
            }
            report.compare(&name, &theirs, AtMost(1.25));
        }
        Ok(())
    }

    pub(crate) async fn crowd(&mut self) -> Result<()> {
        let (rounds, count) = self.scaled((20, 10_000), (1, 4));
        let Self { site, node, report, .. } = self;
        let crowded = site.start_with_both_runtimes("crowded").await?;
        let pauses = stream::iter(0..count).map(|_| crowded.add_paused_container());
        pauses.buffer_unordered(PAUSES_AT_ONCE).try_collect::<()>().await?;
        crowded.kill(&crowded.started(TEMPLATE).await?).await?;

        let (many, none) = (format!("{count} paused"), "none paused".to_owned());
        for _ in 0..rounds {
            for (node, how) in [(&crowded, &many), (&*node, &none)] {
                tokio::time::sleep(SETTLE).await;
                let sandbox =
                    report.time(&format!("create, {how}"), node.started(TEMPLATE)).await?;
                for _ in 0..20 {
                    let get = async { Ok(node.client.sandbox(&sandbox.sandbox_id).await?) };
                    report.time(&format!("get, {how}"), get).await?;
                }
                node.kill(&sandbox).await?;
            }
        }
        for what in ["create", "get"] {
            report.compare(&format!("{what}, {many}"), &format!("{what}, {none}"), AtMost(1.2));
        }
        Ok(())
    }
}
