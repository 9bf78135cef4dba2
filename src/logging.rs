//! Logs to standard error, filtered by `ORTET_LOG`.

use anyhow::{Context, Result};
use tracing_subscriber::filter::Targets;
use tracing_subscriber::prelude::*;

const DEFAULT_FILTER: &str = "warn,ortet=info";

pub fn start() -> Result<()> {
    let filter = std::env::var("ORTET_LOG").unwrap_or_else(|_| DEFAULT_FILTER.into());
    let targets: Targets = filter
        .parse()
        .with_context(|| format!("ORTET_LOG is {filter:?}; use a form like {DEFAULT_FILTER:?}"))?;
    // Reporting a failed write would itself write to standard error, and panic if that is closed.
    let lines = tracing_subscriber::fmt::layer().with_target(false).log_internal_errors(false);
    tracing_subscriber::registry().with(lines.with_writer(std::io::stderr)).with(targets).init();
    Ok(())
}
