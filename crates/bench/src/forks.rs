//! Each kind of fork, from the request to the result of every child's first command.

use anyhow::Result;
use futures_util::future::try_join_all;
use ortet_api::{ForkRequest, FreshFork};
use ortet_vmm::baseline::Kind;
use tokio::time::sleep;

use crate::Bench;
use crate::node::{Node, TEMPLATE};
use crate::report::Bound::AtMost;
use crate::starts::{POOL_SIZE, SETTLE, until_pool_is_full};

/// What a parent has done when it is forked: a few small files, which are not synced.
const WORK: &str = "mkdir /work; cd /work; for n in $(seq 20); do seq 1000 >$n; done";

async fn parent_on(node: &Node) -> Result<ortet_api::Sandbox> {
    let parent = node.started(TEMPLATE).await?;
    node.sh(&parent, WORK).await.map(|()| parent)
}

impl Bench {
    pub(crate) async fn forks(&mut self) -> Result<()> {
        self.single_forks().await?;
        self.large_fork().await
    }

    async fn single_forks(&mut self) -> Result<()> {
        let rounds = self.scaled(7, 1);
        let Self { site, node, report, .. } = self;
        let pooled = site.start("forks", POOL_SIZE).await?;
        let disk_only = ForkRequest { memory: Some(false), ..ForkRequest::default() };
        let fresh = FreshFork { paths: vec!["/work".into()], start: None };
        let fresh = ForkRequest { fresh: Some(fresh), ..ForkRequest::default() };

        let parent = parent_on(node).await?;
        report
            .time("disk-only fork, the node's first", node.forked_as(&parent, disk_only.clone()))
            .await?;
        node.clear().await?;
        for _ in 0..rounds {
            // The template stays in demand however slow the host is.
            for _ in 0..2 {
                pooled.kill(&pooled.create(TEMPLATE, None).await?).await?;
            }
            for (name, node, request) in [
                ("fresh fork, in demand", &pooled, &fresh),
                ("fresh fork, no pool", &*node, &fresh),
                ("live fork", &*node, &ForkRequest::default()),
                ("disk-only fork", &*node, &disk_only),
            ] {
                let parent = parent_on(node).await?;
                until_pool_is_full(&pooled).await?;
                sleep(SETTLE).await;
                report.time(name, node.forked_as(&parent, request.clone())).await?;
                node.clear().await?;
            }
        }
        report.stages("forks, pooled", pooled.stages().await?);
        report.stages("forks, single", node.stages().await?);
        report.compare("disk-only fork", "live fork", AtMost(2.0));
        Ok(())
    }

    async fn large_fork(&mut self) -> Result<()> {
        let (rounds, count) = self.scaled((3, 100), (1, 2));
        let Self { node, baselines, report, .. } = self;
        let (ours, theirs) = (format!("fork of {count}"), format!("bare restores of {count}"));
        for _ in 0..rounds {
            let parent = node.started(TEMPLATE).await?;
            report.time(&ours, node.forked(&parent, count)).await?;
            node.clear().await?;
            let unstarted = try_join_all((0..count).map(|_| baselines.restore(Kind::Bare))).await?;
            sleep(5 * SETTLE).await;
            report
                .time(&theirs, try_join_all(unstarted.into_iter().map(|vm| vm.started())))
                .await?;
            sleep(5 * SETTLE).await;
        }
        report.compare(&ours, &theirs, AtMost(1.1));
        Ok(())
    }
}
