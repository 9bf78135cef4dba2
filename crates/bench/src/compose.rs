//! A create from a Compose project, beside a create from `base`.

use std::path::Path;

use anyhow::Result;

use crate::Options;
use crate::node::{Site, TEMPLATE};
use crate::report::Bound::AtMost;
use crate::report::Report;
use crate::setup::{Config, Ortet};
use crate::starts::SETTLE;

const PROJECT: &str = "project";

pub(crate) async fn measure(
    ortet: Ortet,
    file: &Path,
    options: &Options,
    config: &Config,
) -> Result<Report> {
    eprintln!("Making the templates");
    let site = Site::prepare(ortet, options, config).await?;
    let node = site.start("main", 0).await?;
    site.run_client(
        &node,
        &["build", "--name", PROJECT, &format!("--compose={}", file.display())],
    )?;
    let mut report = Report::new(&node.client.nodes().await?[0], &site, config, options.quick)?;
    node.kill(&node.started(PROJECT).await?).await?;
    for _ in 0..if options.quick { 1 } else { 20 } {
        for (template, name) in [(PROJECT, "create, project"), (TEMPLATE, "create, base")] {
            tokio::time::sleep(SETTLE).await;
            node.kill(&report.time(name, node.started(template)).await?).await?;
        }
    }
    report.compare("create, project", "create, base", AtMost(2.0));
    Ok(report)
}
