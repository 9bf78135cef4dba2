//! Logs to standard error, filtered by `ORTET_LOG` and in the form that `ORTET_LOG_FORMAT` names.

use anyhow::{Context, Result, bail};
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
    let lines = lines.with_writer(std::io::stderr);
    let lines = match std::env::var("ORTET_LOG_FORMAT").as_deref() {
        Ok("text") | Err(_) => lines.boxed(),
        Ok("json") => lines.json().flatten_event(true).boxed(),
        Ok(other) => bail!("ORTET_LOG_FORMAT is {other:?}; use text or json"),
    };
    tracing_subscriber::registry().with(lines).with(targets).init();
    Ok(())
}
