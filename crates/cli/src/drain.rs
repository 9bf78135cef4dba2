//! `ortet drain`.

use anyhow::{Result, ensure};
use ortet_api::DrainReport;
use ortet_api::client::Client;

use crate::output::{Format, Row, printable, waiting};

#[derive(Debug, clap::Args)]
pub struct Drain {
    /// Start sandboxes again; the paused ones stay paused until they are resumed
    #[arg(long)]
    undo: bool,
    #[command(flatten)]
    format: Format,
}

impl Drain {
    pub(crate) async fn run(self, client: &Client) -> Result<()> {
        if self.undo {
            return Ok(client.end_drain().await?);
        }
        let report = waiting("Pausing every sandbox", client.drain()).await?;
        self.format.one(&report)?;
        let failed = report.failed.iter().map(|(id, why)| printable(&format!("{id}: {why}")));
        let failed: Vec<_> = failed.collect();
        ensure!(failed.is_empty(), "these sandboxes still run:\n{}", failed.join("\n"));
        Ok(())
    }
}

impl Row for DrainReport {
    const COLUMNS: &[&str] = &["PAUSED", "FAILED"];

    fn cells(&self) -> Vec<String> {
        vec![self.paused.len().to_string(), self.failed.len().to_string()]
    }
}
