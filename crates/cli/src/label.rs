//! `ortet label`.

use std::collections::BTreeMap;

use anyhow::Result;
use ortet_api::LabelUpdate;
use ortet_api::client::Client;
use serde::Serialize;

use crate::output::{Format, Row};
use crate::values;

#[derive(Debug, clap::Args)]
pub struct Label {
    /// A sandbox, which may have ended, or a snapshot
    id: String,
    /// The labels to set
    #[arg(value_name = "KEY=VALUE", value_parser = values::pair, required_unless_present = "remove")]
    set: Vec<(String, String)>,
    /// Remove a label. Repeat it for several
    #[arg(long, value_name = "KEY")]
    remove: Vec<String>,
    #[command(flatten)]
    format: Format,
}

#[derive(Serialize)]
struct Labelled {
    id: String,
    metadata: BTreeMap<String, String>,
}

impl Label {
    pub(crate) async fn run(self, client: &Client) -> Result<()> {
        let removed = self.remove.into_iter().map(|key| (key, None));
        let set = self.set.into_iter().map(|(key, value)| (key, Some(value)));
        let update = LabelUpdate { metadata: removed.chain(set).collect() };
        let metadata = client.label(&self.id, &update).await?.metadata;
        self.format.one(&Labelled { id: self.id, metadata })
    }
}

/// Labels, as one cell of a table.
pub fn cell(labels: &BTreeMap<String, String>) -> String {
    Vec::from_iter(labels.iter().map(|(key, value)| format!("{key}={value}"))).join(" ")
}

impl Row for Labelled {
    const COLUMNS: &[&str] = &["ID", "METADATA"];

    fn cells(&self) -> Vec<String> {
        vec![self.id.clone(), cell(&self.metadata)]
    }
}
