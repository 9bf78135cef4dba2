//! Creates with a dataset beside creates without, and what many readers of one dataset fetch.

use std::fs::{self, File};
use std::io::{self, Read};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use futures_util::future::try_join_all;
use ortet_api::client::Exec;
use ortet_api::{NewSandbox, Sandbox, SandboxOptions};

use crate::Options;
use crate::node::{Node, Site, TEMPLATE};
use crate::report::Bound::{AtLeast, AtMost};
use crate::report::Report;
use crate::setup::{Config, Ortet};
use crate::starts::{POOL_SIZE, SETTLE};

const MIB: u32 = 1 << 20;

/// What is timed, with its mount. The others are compared with the first.
const CREATES: [(&str, Option<&str>); 3] = [
    ("create", None),
    ("create with a dataset", Some("small:/data")),
    ("create with a writable dataset", Some("small:/data:rw")),
];

/// Also gives whether the measuring came to its end.
pub(crate) async fn measure(
    ortet: Ortet,
    options: &Options,
    config: &Config,
) -> Result<(Report, Result<()>)> {
    eprintln!("Making the template");
    let site = Site::prepare(ortet, options, config).await?;
    let node = site.serve_prepared(0)?;
    let mut report = Report::new(&node.client.nodes().await?[0], &site, config, options.quick)?;
    make_dataset(&site, &node, "small", 1)?;
    drop(node);
    let measuring = async {
        let rounds = if options.quick { 1 } else { 10 };
        for (pool_size, how) in [(0, "no pool"), (POOL_SIZE, "in demand")] {
            eprintln!("Measuring: creates, {how}");
            let node = site.serve_prepared(pool_size)?;
            time_creates(&node, (pool_size, how), rounds, &mut report).await?;
        }
        eprintln!("Measuring: fetches");
        count_fetches(&site, options, &mut report).await
    };
    let outcome = measuring.await;
    Ok((report, outcome))
}

/// Makes a dataset whose one file does not compress.
fn make_dataset(site: &Site, node: &Node, name: &str, mib: u32) -> Result<()> {
    let folder = site.path(name);
    fs::create_dir(&folder)?;
    let mut noise = File::open("/dev/urandom")?.take((mib * MIB).into());
    io::copy(&mut noise, &mut File::create(folder.join("noise"))?)?;
    site.run_client(node, &["dataset", "create", name, &folder.to_string_lossy()])
}

/// A sandbox that has given the result of its first command.
async fn started(node: &Node, mount: Option<&str>) -> Result<Sandbox> {
    let mount = mount.map(str::parse).transpose().map_err(anyhow::Error::msg)?;
    let datasets = mount.map(|mount| vec![mount]);
    let options = SandboxOptions { datasets, timeout: Some(3600), ..SandboxOptions::default() };
    let sandbox = node.client.create(&NewSandbox { template_id: TEMPLATE.into(), options }).await?;
    node.first_command(&sandbox).await.map(|()| sandbox)
}

async fn metric(node: &Node, name: &str) -> Result<f64> {
    let metrics = node.client.prometheus().await?;
    let value = metrics.lines().find_map(|line| line.strip_prefix(name)?.trim().parse().ok());
    value.with_context(|| format!("the node has no {name}"))
}

async fn time_creates(
    node: &Node,
    (pool_size, how): (u32, &str),
    rounds: u32,
    report: &mut Report,
) -> Result<()> {
    // Three creates put each in demand, and bring its files into the host's cache.
    for (_, mount) in CREATES.repeat(3) {
        node.kill(&started(node, mount).await?).await?;
    }
    let full = f64::from(CREATES.iter().map(|_| pool_size).sum::<u32>());
    for _ in 0..rounds {
        for (name, mount) in CREATES {
            let filled = async {
                while metric(node, "ortet_pooled_sandboxes").await? < full {
                    tokio::time::sleep(SETTLE).await;
                }
                anyhow::Ok(())
            };
            tokio::time::timeout(Duration::from_secs(120), filled)
                .await
                .context("the pool stays low")??;
            tokio::time::sleep(SETTLE).await;
            node.kill(&report.time(&format!("{name}, {how}"), started(node, mount)).await?).await?;
        }
    }
    let [plain, others @ ..] = CREATES.map(|(name, _)| format!("{name}, {how}"));
    others.iter().for_each(|name| report.compare(name, &plain, AtMost(1.3)));
    Ok(())
}

/// Sandboxes on a node that has none of a dataset all read the whole of it at once.
async fn count_fetches(site: &Site, options: &Options, report: &mut Report) -> Result<()> {
    const FETCHED: &str = "ortet_repository_read_bytes_total";
    let (readers, mib) = if options.quick { (2, 32) } else { (20, 200) };
    make_dataset(site, &site.start_on_repository("writer", false)?, "large", mib)?;
    let node = site.start_on_repository("reader", true)?;
    let sandboxes = try_join_all((0..readers).map(|_| started(&node, Some("large:/data")))).await?;
    let before = metric(&node, FETCHED).await?;
    // Without the guests' caches, which would take this much memory each.
    let read = Exec::shell("dd if=/data/noise of=/dev/null bs=1M iflag=direct 2>&1");
    for said in try_join_all(sandboxes.iter().map(|it| node.run(it, None, &read))).await? {
        ensure!(said.starts_with(&format!("{mib}+0 records in")), "a sandbox read less: {said}");
    }
    let fetched = (metric(&node, FETCHED).await? - before) / f64::from(MIB);
    let name = format!("fetched for {readers} readers of {mib} MiB");
    report.add(&name, "MiB", fetched);
    // Much less would mean that the node had the data already.
    for bound in [AtLeast(0.95), AtMost(1.05)] {
        report.hold(&format!("{name} / its size"), fetched / f64::from(mib), bound);
    }
    node.clear().await
}
