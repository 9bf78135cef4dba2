//! `ortet events`.

use anyhow::Result;
use ortet_api::SandboxEvent;
use ortet_api::client::Client;

use crate::output::{Format, Row};

#[derive(Debug, clap::Args)]
pub struct Events {
    /// The sandbox, which may have ended up to a day ago
    id: String,
    #[command(flatten)]
    format: Format,
}

impl Events {
    pub(crate) async fn run(self, client: &Client) -> Result<()> {
        self.format.many(&client.events(&self.id).await?)
    }
}

impl Row for SandboxEvent {
    const COLUMNS: &[&str] = &["TIME", "KIND", "BLAME", "DETAIL"];

    fn cells(&self) -> Vec<String> {
        let mut lines = self.detail.lines();
        let first = lines.next().unwrap_or_default();
        let more = if lines.next().is_some() { " (--json has the rest)" } else { "" };
        let time = format!("{:.3}", self.time);
        vec![time, self.kind.clone(), self.blame.clone(), format!("{first}{more}")]
    }
}
