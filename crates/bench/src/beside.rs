//! This binary beside another, such as the last release. Each runs a node of its own, and the two
//! take turns, so that a change in the host's load falls on both.

use anyhow::Result;
use ortet_api::Sandbox;
use tokio::time::sleep;

use crate::Options;
use crate::captures::SMALL_WRITE;
use crate::node::{Node, Site, TEMPLATE};
use crate::report::Bound::AtMost;
use crate::report::Report;
use crate::setup::{Config, Ortet};
use crate::starts::{POOL_SIZE, SETTLE, until_pool_is_full};

/// Each measure, and the most that it may take of the other binary's time. The bound for a command
/// is what QEMU 10 is to gain over a binary that runs QEMU 7.2.
const TARGETS: [(&str, f64); 9] = [
    ("command", 0.35),
    ("create, in demand", 1.15),
    ("create, no pool", 1.15),
    ("resume", 1.15),
    ("fork", 1.15),
    ("frozen", 1.15),
    ("frozen, at snapshot 1", 1.15),
    ("fork, with a process", 1.15),
    ("frozen, with a process", 1.15),
];
const SIDES: [&str; 2] = ["this", "other"];

pub(crate) async fn measure(
    [this, other]: [Ortet; 2],
    options: &Options,
    config: &Config,
) -> Result<Report> {
    let rounds = if options.quick { 1 } else { 16 };
    eprintln!("Making the templates");
    let sites =
        [Site::prepare(this, options, config).await?, Site::prepare(other, options, config).await?];
    // Each stays in the data directory that it made, whose layout only its own binary knows.
    let serve = |pool_size| -> Result<[Node; 2]> {
        Ok([sites[0].serve_prepared(pool_size)?, sites[1].serve_prepared(pool_size)?])
    };
    // Neither side always goes first.
    let turns = || (0..rounds).flat_map(|round| [round % 2, 1 - round % 2]);

    eprintln!("Measuring with no pool");
    let nodes = serve(0)?;
    let mut report =
        Report::new(&nodes[0].client.nodes().await?[0], &sites[0], config, options.quick)?;
    report.beside(&nodes[1].client.nodes().await?[0]);
    for node in &nodes {
        node.kill(&node.started(TEMPLATE).await?).await?;
    }
    for side in turns() {
        Turn { node: &nodes[side], side: SIDES[side], report: &mut report }.unpooled().await?;
    }
    for (node, side) in nodes.into_iter().zip(SIDES) {
        report.stages(side, node.stages().await?);
    }

    eprintln!("Measuring with the pool");
    let nodes = serve(POOL_SIZE)?;
    for side in turns() {
        Turn { node: &nodes[side], side: SIDES[side], report: &mut report }.pooled().await?;
    }
    for (name, most) in TARGETS {
        let [ours, theirs] = SIDES.map(|side| format!("{name} ({side})"));
        report.compare(&ours, &theirs, AtMost(most));
    }
    Ok(report)
}

/// One side's turn.
struct Turn<'a> {
    node: &'a Node,
    side: &'a str,
    report: &'a mut Report,
}

impl Turn<'_> {
    async fn unpooled(&mut self) -> Result<()> {
        let node = self.node;
        let sandbox = self.time("create, no pool", node.started(TEMPLATE)).await?;
        node.first_command(&sandbox).await?;
        for _ in 0..3 {
            self.time("command", node.first_command(&sandbox)).await?;
        }
        self.frozen("frozen, at snapshot 1", &sandbox).await?;
        for _ in 0..3 {
            self.frozen("frozen", &sandbox).await?;
        }
        for child in self.time("fork", node.forked(&sandbox, 1)).await? {
            node.kill(&child).await?;
        }
        self.time("pause", node.pause(&sandbox)).await?;
        self.time("resume", node.resume(&sandbox)).await?;
        // A guest that has a user process takes more to hold still.
        node.sh(&sandbox, "sleep 3600 >/dev/null 2>&1 &").await?;
        for _ in 0..3 {
            self.frozen("frozen, with a process", &sandbox).await?;
        }
        self.time("fork, with a process", node.forked(&sandbox, 1)).await?;
        node.clear().await
    }

    async fn pooled(&mut self) -> Result<()> {
        let node = self.node;
        // Three creates put the template in demand, however long ago the last turn was.
        for _ in 0..3 {
            node.kill(&node.create(TEMPLATE, None).await?).await?;
        }
        until_pool_is_full(node).await?;
        let sandbox = self.time("create, in demand", node.started(TEMPLATE)).await?;
        node.kill(&sandbox).await?;
        // Refilling it is not to slow the other side's turn.
        until_pool_is_full(node).await
    }

    async fn time<T>(&mut self, name: &str, work: impl Future<Output = Result<T>>) -> Result<T> {
        sleep(SETTLE).await;
        self.report.time(&format!("{name} ({})", self.side), work).await
    }

    async fn frozen(&mut self, name: &str, sandbox: &Sandbox) -> Result<()> {
        self.node.sh(sandbox, SMALL_WRITE).await?;
        let (_, cost) = self.node.snapshot(sandbox).await?;
        self.report.add(
            &format!("{name} ({})", self.side),
            "ms",
            cost.frozen_micros as f64 / 1000.0,
        );
        Ok(())
    }
}
