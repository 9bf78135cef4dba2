//! How long user processes stand still for a snapshot.

use std::hint::black_box;

use anyhow::Result;
use ortet_api::Sandbox;
use ortet_vmm::baseline::{self, Kind};
use tempfile::TempDir;

use crate::Bench;
use crate::node::TEMPLATE;
use crate::report::Bound::AtMost;

/// With the program that writes them, this dirties up to 8 MiB.
pub(crate) const SMALL_WRITE: &str =
    "dd if=/dev/zero of=/dev/shm/small bs=1M count=4 conv=notrunc status=none";
const FROZEN: &str = "frozen";

/// Writes `mib` MiB of something other than zeros.
pub(crate) fn fill(path: &str, mib: u32, flags: &str) -> String {
    format!("yes $(seq 999) | dd of={path} bs=1M count={mib} iflag=fullblock status=none {flags}")
}

pub(crate) fn fill_ram(mib: u32) -> String {
    let mount = format!("mkdir -p /ram && mount -t tmpfs -o size={}m none /ram", mib + 1);
    format!("{mount} && {}", fill("/ram/file", mib, ""))
}

impl Bench {
    pub(crate) async fn snapshots(&mut self) -> Result<()> {
        let (rounds, large_rounds, mib, last) = self.scaled((15, 3, 1024, 100), (1, 1, 2, 3));
        // Firecracker flushes what it saves, which is not to cost the baseline a disk's time.
        let saved = TempDir::with_prefix_in("ortet-bench-", "/dev/shm")?;
        let state = saved.path().join("state");
        let mut stock = self.baselines.boot(Kind::Stock, &saved.path().join("ram")).await?;
        let sandbox = self.sandbox(None).await?;
        for _ in 0..rounds {
            stock.run(&["/bin/sh", "-c", SMALL_WRITE]).await?;
            let stopped = stock.vm.save(&state).await?;
            stock.vm.resume().await?;
            self.report.add("stock save", "ms", stopped.elapsed().as_secs_f64() * 1000.0);
            std::fs::remove_file(&state)?;
            self.sample(FROZEN, &sandbox, SMALL_WRITE).await?;
        }
        drop((stock, saved));
        self.report.stages("small snapshots", self.node.stages().await?);
        self.report.compare(FROZEN, "stock save", AtMost(0.15));

        for _ in rounds + 2..last {
            self.node.sh(&sandbox, SMALL_WRITE).await?;
            self.node.snapshot(&sandbox).await?;
        }
        self.beside_small(&format!("at snapshot {last}"), &sandbox, SMALL_WRITE, rounds).await?;

        let (case, sandbox) =
            (format!("after {mib} MiB of disk writes"), self.sandbox(None).await?);
        let script = fill("/file", mib, "oflag=direct conv=notrunc");
        self.beside_small(&case, &sandbox, &script, rounds.div_ceil(2)).await?;

        let (case, sandbox) =
            (format!("with {} MiB written earlier", mib / 2), self.sandbox(None).await?);
        self.node.sh(&sandbox, &fill_ram(mib / 2)).await?;
        self.node.snapshot(&sandbox).await?;
        self.beside_small(&case, &sandbox, SMALL_WRITE, rounds).await?;

        // Another size costs a boot.
        let large = self.scaled(Some(8192), None);
        if let Some(mib) = large {
            let (case, sandbox) = (format!("with {mib} MiB of RAM"), self.sandbox(large).await?);
            self.beside_small(&case, &sandbox, SMALL_WRITE, rounds).await?;
        }

        let (name, copy) =
            (format!("frozen, after {mib} MiB of RAM writes"), format!("copy of {mib} MiB"));
        let source = vec![1_u8; (mib as usize) << 20];
        for _ in 0..large_rounds {
            let sandbox = self.sandbox(large.map(|_| 2048)).await?;
            self.sample(&name, &sandbox, &fill_ram(mib)).await?;
            self.node.clear().await?;
            self.report.time(&copy, async { Ok(black_box(baseline::copy(&source))) }).await?;
        }
        self.report.compare(&name, &copy, AtMost(2.0));
        Ok(())
    }

    /// A sandbox that has had its first snapshot, which holds all that its start wrote.
    async fn sandbox(&mut self, memory_mb: Option<u32>) -> Result<Sandbox> {
        let sandbox = self.node.create(TEMPLATE, memory_mb).await?;
        self.node.sh(&sandbox, SMALL_WRITE).await?;
        let (_, cost) = self.node.snapshot(&sandbox).await?;
        self.report.add("frozen, at snapshot 1", "ms", cost.frozen_micros as f64 / 1000.0);
        Ok(sandbox)
    }

    async fn sample(&mut self, name: &str, sandbox: &Sandbox, script: &str) -> Result<()> {
        self.node.sh(sandbox, script).await?;
        let ((_, cost), whole) = crate::timed(self.node.snapshot(sandbox)).await?;
        self.report.add(name, "ms", cost.frozen_micros as f64 / 1000.0);
        self.report.add(&name.replace(FROZEN, "snapshot request"), "ms", whole);
        if name == FROZEN {
            self.report.add("RAM read for it", "MiB", cost.read_bytes as f64 / f64::from(1 << 20));
        }
        Ok(())
    }

    /// Compares a case with the small one, which a new sandbox repeats in turn with it: a shared
    /// host's speed drifts by more than the bound within a minute.
    async fn beside_small(
        &mut self,
        case: &str,
        sandbox: &Sandbox,
        script: &str,
        rounds: u32,
    ) -> Result<()> {
        let (name, small) = (format!("{FROZEN}, {case}"), format!("{FROZEN}, small ({case})"));
        let other = self.sandbox(None).await?;
        for _ in 0..rounds {
            self.sample(&small, &other, SMALL_WRITE).await?;
            self.sample(&name, sandbox, script).await?;
        }
        self.report.compare(&name, &small, AtMost(1.5));
        self.node.clear().await
    }
}
