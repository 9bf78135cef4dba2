//! `ortet nodes`.

use anyhow::Result;
use ortet_api::NodeInfo;
use ortet_api::client::Client;

use crate::output::{Format, Row};

#[derive(Debug, clap::Args)]
pub struct Nodes {
    #[command(flatten)]
    format: Format,
}

impl Nodes {
    pub(crate) async fn run(self, client: &Client) -> Result<()> {
        self.format.many(&client.nodes().await?)
    }
}

impl Row for NodeInfo {
    const COLUMNS: &[&str] =
        &["ID", "STATE", "VMM", "RUNNING", "SET ASIDE", "PAUSED", "AVAILABLE MIB"];

    fn cells(&self) -> Vec<String> {
        vec![
            self.node_id.clone(),
            if self.draining { "drained" } else { "ready" }.into(),
            format!("{} ({})", self.vmm, self.accelerator),
            self.used.sandboxes.to_string(),
            self.set_aside_sandboxes.to_string(),
            self.paused_sandboxes.to_string(),
            self.capacity.available_memory_mb.to_string(),
        ]
    }
}
