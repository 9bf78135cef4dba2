//! Far more running sandboxes than fit in memory, and what it costs to reach one that is set aside.

use std::cell::Cell;
use std::os::unix::fs::MetadataExt;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use futures_util::{StreamExt, TryStreamExt, stream};
use ortet_api::client::Exec;
use ortet_api::{Sandbox, SandboxQuery, SandboxState};
use tokio::time::sleep;

use crate::density::meminfo;
use crate::node::{Node, Site, TEMPLATE};
use crate::report::Bound::{AtLeast, AtMost};
use crate::report::Report;
use crate::{Options, Runtime};

/// How many sandboxes are at work at any time.
const AT_ONCE: usize = 4;

const POLL: Duration = Duration::from_millis(100);

/// How many sandboxes run, and in how much memory.
#[derive(Clone, Copy, Debug, clap::Args)]
pub struct Throng {
    /// How many sandboxes the group `aside` runs
    #[arg(long, default_value_t = 2000, value_name = "COUNT")]
    aside_count: u32,
    /// The host memory that they must stay in
    #[arg(long, default_value_t = 8192, value_name = "MIB")]
    aside_mib: u32,
}

/// All that the host could not give to another program without slowing these: what is not
/// available, and the part of the page cache that is mapped, as guests' RAM is.
fn used_mib() -> Result<f64> {
    Ok(meminfo("Mapped:")? - meminfo("MemAvailable:")?)
}

pub async fn throng(site: &Site, report: &mut Report, options: &Options) -> Result<()> {
    let quick = Throng { aside_count: 2, aside_mib: 1024 };
    let Throng { aside_count: count, aside_mib: mib } =
        if options.quick { quick } else { options.throng };
    // The budget counts private memory alone. The rest is for the node, the kernel and mapped
    // images, which together are most of what an idle container takes.
    let budget = if options.runtime == Runtime::Vm { mib / 2 } else { (mib / 16).max(64) };
    let (before, peak) = (used_mib()?, Cell::new(0.0f64));
    let settings = [("set_aside", "when_short".into()), ("memory_budget_mb", budget.into())];
    let node = site.start_with_settings("aside", &settings).await?;
    let sample = async {
        loop {
            peak.set(peak.get().max(used_mib()? - before));
            sleep(POLL).await;
        }
    };
    let right = tokio::select! {
        right = work(&node, report, count) => right,
        failed = sample => failed,
    };
    report.stages("aside", node.stages().await?);
    node.clear().await?;
    let name = format!("share of {count} running sandboxes that answer with the right contents");
    report.hold(&name, f64::from(right?) / f64::from(count), AtLeast(1.0));
    report.hold("most MiB of host memory that they used", peak.get(), AtMost(mib.into()));
    Ok(())
}

/// Gives how many sandboxes still had their own number, in memory and on the disk.
async fn work(node: &Node, report: &mut Report, count: u32) -> Result<u32> {
    let sh = async |sandbox: &Sandbox, script: &str| {
        node.run(sandbox, Some("0"), &Exec::new("/bin/sh", &["-c", script])).await
    };
    let fill = async |number| {
        let sandbox = node.create(TEMPLATE, None).await?;
        sh(&sandbox, &format!("echo m{number} >/dev/shm/own; echo d{number} >/own")).await?;
        anyhow::Ok((number, sandbox))
    };
    let all = stream::iter(0..count).map(fill).buffer_unordered(AT_ONCE).try_collect();
    let all: Vec<_> = report.time(&format!("start of {count} sandboxes"), all).await?;
    let listed = node.client.sandboxes(&SandboxQuery::default()).await?;
    let running = listed.iter().filter(|it| it.state == SandboxState::Running).count();
    ensure!(running == all.len(), "only {running} of {count} sandboxes are shown as running");
    let aside = node.client.nodes().await?[0].set_aside_sandboxes;
    report.add("of those, set aside", "", aside as f64);
    let layers = std::fs::read_dir(node.data_dir.join("layers"))?.flatten();
    let own = layers.flat_map(|it| it.metadata()).filter(|it| it.nlink() == 1);
    let stored_mib = own.map(|it| it.blocks()).sum::<u64>() as f64 / 2048.0;
    report.add("disk space of each that is set aside", "MiB", stored_mib / aside.max(1) as f64);

    let check = async |(number, sandbox): &(u32, Sandbox)| {
        let own = sh(sandbox, "read a </dev/shm/own; read b </own; echo $a $b").await?;
        // The first tenth take others' places. The rest would only be captured once more.
        if *number >= count / 10 {
            node.kill(sandbox).await?;
        }
        anyhow::Ok(u32::from(own == format!("m{number} d{number}\n")))
    };
    let right = stream::iter(&all).map(check).buffer_unordered(AT_ONCE).try_collect();
    let right: Vec<_> = report.time(&format!("a command in each of {count}"), right).await?;
    Ok(right.iter().sum())
}

/// One sandbox is set aside and paused in turns.
pub async fn wakes(site: &Site, report: &mut Report, quick: bool) -> Result<()> {
    const WAKE: &str = "wake, to first result";
    const RESUME: &str = "resume beside it, to first result";
    let settings = [("set_aside", "always".into()), ("set_aside_after_seconds", 1.into())];
    let node = site.start_with_settings("wakes", &settings).await?;
    let sandbox = node.started(TEMPLATE).await?;
    for _ in 0..if quick { 1 } else { 15 } {
        let began = Instant::now();
        while node.client.sandbox(&sandbox.sandbox_id).await?.set_aside.is_none() {
            ensure!(began.elapsed().as_secs() < 300, "this node does not set sandboxes aside");
            sleep(POLL).await;
        }
        // Its machine is still ending.
        sleep(POLL).await;
        report.time(WAKE, node.first_command(&sandbox)).await?;
        node.pause(&sandbox).await?;
        sleep(POLL).await;
        report.time(RESUME, node.resume(&sandbox)).await?;
    }
    report.compare(WAKE, RESUME, AtMost(1.2));
    report.stages("wakes", node.stages().await?);
    node.clear().await
}
