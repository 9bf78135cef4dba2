//! `ortet df`, `gc` and `fsck`.

use anyhow::{Result, ensure};
use indicatif::HumanBytes;
use ortet_api::client::Client;
use ortet_api::{FsckReport, GcReport, GcRequest, StorageLine};

use crate::output::{Format, Row, note, printable, waiting};

#[derive(Debug, clap::Args)]
pub struct Df {
    #[command(flatten)]
    format: Format,
}

impl Df {
    pub(crate) async fn run(self, client: &Client) -> Result<()> {
        self.format.many(&waiting("Counting", client.storage()).await?)
    }
}

#[derive(Debug, clap::Args)]
pub struct Gc {
    /// Only count what would be deleted
    #[arg(long)]
    dry_run: bool,
    #[command(flatten)]
    format: Format,
}

impl Gc {
    pub(crate) async fn run(self, client: &Client) -> Result<()> {
        let request = GcRequest { dry_run: self.dry_run };
        self.format.one(&waiting("Collecting", client.collect_garbage(&request)).await?)?;
        if self.dry_run {
            note("This was a dry run: nothing was deleted.");
        }
        Ok(())
    }
}

#[derive(Debug, clap::Args)]
pub struct Fsck {
    #[command(flatten)]
    format: Format,
}

impl Fsck {
    pub(crate) async fn run(self, client: &Client) -> Result<()> {
        let report = waiting("Reading every layer", client.check_storage()).await?;
        self.format.one(&report)?;
        let problems: Vec<_> = report.problems.iter().map(|problem| printable(problem)).collect();
        ensure!(
            problems.is_empty(),
            "storage is damaged; restore these from a backup, or delete what needs them:\n{}",
            problems.join("\n")
        );
        Ok(())
    }
}

impl Row for StorageLine {
    const COLUMNS: &[&str] = &["USE", "PLACE", "FILES", "SIZE"];

    fn cells(&self) -> Vec<String> {
        vec![
            self.what.clone(),
            self.place.clone(),
            self.files.to_string(),
            HumanBytes(self.bytes).to_string(),
        ]
    }
}

impl Row for GcReport {
    const COLUMNS: &[&str] = &["LAYERS", "SIZE", "RECORDS", "KEPT FOR NODES"];

    fn cells(&self) -> Vec<String> {
        let size = HumanBytes(self.bytes).to_string();
        vec![
            self.layers.to_string(),
            size,
            self.records.to_string(),
            self.layers_in_use.to_string(),
        ]
    }
}

impl Row for FsckReport {
    const COLUMNS: &[&str] = &["PROBLEMS", "LAYERS", "RECORDS"];

    fn cells(&self) -> Vec<String> {
        vec![self.problems.len().to_string(), self.layers.to_string(), self.records.to_string()]
    }
}
