//! `ortet bench --runtime process`: containers beside the host and beside `runc`.
//!
//! Each group gets a newly started node. Whatever is compared takes turns, so that a change in the
//! host's load falls on both sides, and neither side's first turn counts.

mod history;
mod host;
mod memory;
mod mounts;
mod runc;
mod speed;

use anyhow::{Context, Result, anyhow};
use tokio::signal::unix::{SignalKind, signal};

pub(crate) use self::host::{Host, Root};
use self::runc::Runc;
pub(crate) use self::runc::at_once;
pub(crate) use self::speed::WORK;
use crate::episodes::{self, Load};
use crate::node::{Node, Site};
use crate::report::Bound::AtLeast;
use crate::report::Report;
use crate::setup::{Config, Ortet};
use crate::starts::POOL_SIZE;
use crate::{Group, Options};

/// What every group works with.
pub(crate) struct Bench {
    quick: bool,
    options: Options,
    runc: Runc,
    // After runc, whose folders are in it.
    site: Site,
    pub(crate) report: Report,
}

impl Bench {
    pub(crate) async fn prepare(ortet: Ortet, options: &Options, config: &Config) -> Result<Self> {
        let runc_version = runc::version()?;
        eprintln!("Making the template");
        let site = Site::prepare(ortet, options, config).await?;
        let criu = ortet_boot::criu::fetch(&config.guest, &site.path("prepared"))?;
        let node = site.serve_prepared(0)?;
        let mut report = Report::new(&node.client.nodes().await?[0], &site, config, options.quick)?;
        report.containers(ortet_boot::criu::version(&criu).unwrap_or_default(), runc_version);
        let root = Root::unpack(&site, &node, config).await;
        node.clear().await?;
        let runc = Runc::new(root?, &site.path("runc"), &criu)?;
        Ok(Self { quick: options.quick, options: options.clone(), runc, site, report })
    }

    /// Stops at the first failure, and what has been measured until then is in the report.
    pub(crate) async fn measure(&mut self, groups: &[Group]) -> Result<()> {
        // Nothing else would delete runc's containers.
        let mut interrupt = signal(SignalKind::interrupt())?;
        let mut terminate = signal(SignalKind::terminate())?;
        for &group in groups {
            eprintln!("Measuring: {group:?}");
            let pool_size =
                if matches!(group, Group::Starts | Group::Episodes) { POOL_SIZE } else { 0 };
            let node = self.site.serve_prepared(pool_size)?;
            let measured = tokio::select! {
                measured = self.group(group, &node) => measured,
                _ = interrupt.recv() => Err(anyhow!("it was interrupted")),
                _ = terminate.recv() => Err(anyhow!("it was interrupted")),
            };
            // Or the node would pause them all as it stops.
            let cleared = node.clear().await;
            measured.and(cleared).with_context(|| format!("cannot measure {group:?}"))?;
            self.report.stages(&group.name(), node.stages().await?);
        }
        Ok(())
    }

    async fn group(&mut self, group: Group, node: &Node) -> Result<()> {
        match group {
            Group::Work => self.work(node).await,
            Group::Command => self.command(node).await,
            Group::History => self.history(node).await,
            Group::Starts => self.starts(node).await,
            Group::Bursts => self.bursts(node).await,
            Group::Forks => self.forks(node).await,
            Group::Diffs => crate::diffs::measure(node, &mut self.report, self.quick).await,
            Group::Memory => self.memory(node).await,
            Group::Episodes => {
                let load = Load::new(5, self.quick)?;
                episodes::measure(node, &self.runc.root, &mut self.report, load).await?;
                self.report.compare(episodes::OURS, episodes::THEIRS, AtLeast(0.8));
                Ok(())
            }
            Group::Wakes => crate::aside::wakes(&self.site, &mut self.report, self.quick).await,
            Group::Aside => crate::aside::throng(&self.site, &mut self.report, &self.options).await,
            _ => unreachable!("not among a container's groups"),
        }
    }

    fn scaled<T>(&self, full: T, quick: T) -> T {
        if self.quick { quick } else { full }
    }
}
