//! The code interpreter's first cell after a create, beside its later cells.

use anyhow::{Result, ensure};
use ortet_api::{Sandbox, header};

use crate::Options;
use crate::node::{Node, Site};
use crate::report::Bound::AtMost;
use crate::report::Report;
use crate::setup::{Config, Ortet};
use crate::starts::SETTLE;

const TEMPLATE: &str = "code-interpreter-v1";
const LATER_CELLS: usize = 5;

pub(crate) async fn measure(ortet: Ortet, options: &Options, config: &Config) -> Result<Report> {
    eprintln!("Making the templates");
    let site = Site::prepare(ortet, options, config).await?;
    let node = site.serve_prepared(0)?;
    let (cpu, memory) = site.guest_size;
    let size = [format!("--cpu={cpu}"), format!("--memory={memory}")];
    site.run_client(&node, &["template", "install", TEMPLATE, &size[0], &size[1]])?;
    let mut report = Report::new(&node.client.nodes().await?[0], &site, config, options.quick)?;
    let sandbox = node.create(TEMPLATE, None).await?;
    run_cell(&node, &sandbox).await?;
    node.kill(&sandbox).await?;
    for _ in 0..if options.quick { 2 } else { 20 } {
        tokio::time::sleep(SETTLE).await;
        let sandbox = report.time("create", node.create(TEMPLATE, None)).await?;
        report.time("first cell", run_cell(&node, &sandbox)).await?;
        for _ in 0..LATER_CELLS {
            report.time("later cell", run_cell(&node, &sandbox)).await?;
        }
        node.kill(&sandbox).await?;
    }
    let [create, first, later] = ["create", "first cell", "later cell"].map(|it| report.p50(it));
    report.add("first cell / later cell", "x", first / later);
    report.hold(
        "first cell / (2 x later cell + create)",
        first / (2.0 * later + create),
        AtMost(1.0),
    );
    Ok(report)
}

/// As the SDKs do it.
async fn run_cell(node: &Node, sandbox: &Sandbox) -> Result<()> {
    let request = node.client.request("POST".parse()?, &["execute"])?;
    let request = request
        .header(header::SANDBOX_ID, &sandbox.sandbox_id)
        .header(header::SANDBOX_PORT, 49999)
        .header(header::ACCESS_TOKEN, sandbox.envd_access_token.as_deref().unwrap_or_default());
    let answer = request.body(r#"{"code": "x = 6 * 7; x"}"#).send().await?.text().await?;
    ensure!(answer.contains(r#""text": "42""#), "the cell gave {answer}");
    Ok(())
}
