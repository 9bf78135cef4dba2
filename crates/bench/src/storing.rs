//! How long it takes to store much written RAM.

use std::fs::{self, File};
use std::io::{Read, Write};
use std::path::Path;

use anyhow::{Result, ensure};

use crate::Bench;
use crate::node::TEMPLATE;
use crate::report::Bound::AtMost;

const COPIES: u64 = 128;

/// Overwrites `mib` MiB of RAM with random bytes. An emulated guest makes those slowly, so it makes
/// a 128th of them and repeats that. Their number is odd, so no two pages are alike.
fn write_random(mib: u64) -> String {
    let seed = format!("head -c {} /dev/urandom >/ram/seed", (mib << 20) / COPIES + 1);
    format!("{seed} && cat $(yes /ram/seed | head -n {COPIES}) 1<>/ram/file")
}

fn write_and_sync(path: &Path, mib: u64, random: &[u8]) -> Result<()> {
    let mut file = File::create(path)?;
    for (_, chunk) in (0..mib).zip(random.chunks(1 << 20).cycle()) {
        file.write_all(chunk)?;
    }
    Ok(file.sync_all()?)
}

impl Bench {
    pub(crate) async fn storing(&mut self) -> Result<()> {
        let (rounds, mib, memory_mb) = self.scaled((5, 1024, Some(2048)), (1, 2, None));
        let ours = format!("snapshot request, after {mib} MiB of random RAM writes");
        let (plain, path) = (format!("write and sync of {mib} MiB"), self.site.path("plain-file"));
        let mut random = vec![0; 8 << 20];
        File::open("/dev/urandom")?.read_exact(&mut random)?;

        let sandbox = self.node.create(TEMPLATE, memory_mb).await?;
        let mount = format!("mkdir -p /ram && mount -t tmpfs -o size={}m none /ram", 2 * mib);
        self.node.sh(&sandbox, &mount).await?;
        self.node.snapshot(&sandbox).await?;
        self.node.stages().await?;
        for _ in 0..rounds {
            self.node.sh(&sandbox, &write_random(mib)).await?;
            let (_, cost) = self.report.time(&ours, self.node.snapshot(&sandbox)).await?;
            ensure!(cost.stored_bytes >= mib << 20, "only {} bytes were stored", cost.stored_bytes);
            self.report.add("frozen for it", "ms", cost.frozen_micros as f64 / 1000.0);
            self.report.time(&plain, async { write_and_sync(&path, mib, &random) }).await?;
            fs::remove_file(&path)?;
        }
        self.report.compare(&ours, &plain, AtMost(1.5));
        self.node.clear().await
    }
}
