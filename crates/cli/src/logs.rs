//! `ortet logs`.

use std::io::{self, IsTerminal, Write};
use std::time::Duration;

use anyhow::Result;
use ortet_api::client::Client;
use ortet_api::{LogsQuery, SandboxLogEntry};

use crate::output::{printable, printable_json};

const PAGE: u32 = 1000;
/// The API has no way to wait for an entry.
const FOLLOW_INTERVAL: Duration = Duration::from_secs(1);

#[derive(Debug, clap::Args)]
pub struct Logs {
    /// The sandbox
    id: String,
    /// Go on printing new entries until the sandbox is deleted
    #[arg(short, long)]
    follow: bool,
    /// Print JSON, one entry on each line, even on a terminal
    #[arg(long)]
    json: bool,
}

impl Logs {
    pub(crate) async fn run(self, client: &Client) -> Result<()> {
        let json = self.json || !io::stdout().is_terminal();
        // A page starts at a millisecond, so it repeats the entries of the last one printed.
        let (mut start, mut repeated) = (None, 0);
        loop {
            let query = LogsQuery { start, limit: Some(PAGE) };
            let entries = match client.logs(&self.id, &query).await {
                Err(error) if start.is_some() && error.status() == Some(404) => return Ok(()),
                page => page?.log_entries,
            };
            let fresh = entries.get(repeated..).unwrap_or_default();
            for entry in fresh {
                let line =
                    if json { printable_json(&serde_json::to_string(entry)?) } else { text(entry) };
                writeln!(io::stdout(), "{line}")?;
            }
            if let Some(last) = fresh.last() {
                let millisecond = last.timestamp.as_millisecond();
                start = Some(millisecond);
                repeated =
                    entries.iter().filter(|e| e.timestamp.as_millisecond() == millisecond).count();
            } else if self.follow && exists(client, &self.id).await? {
                tokio::time::sleep(FOLLOW_INTERVAL).await;
            } else {
                return Ok(());
            }
        }
    }
}

async fn exists(client: &Client, id: &str) -> Result<bool> {
    match client.sandbox(id).await {
        Err(error) if error.status() == Some(404) => Ok(false),
        found => Ok(found.map(|_| true)?),
    }
}

fn text(entry: &SandboxLogEntry) -> String {
    let level = format!("{:?}", entry.level).to_uppercase();
    let fields: String =
        entry.fields.iter().map(|(key, value)| format!(" {key}={value}")).collect();
    printable(&format!("{:.3} {level:5} {}{fields}", entry.timestamp, entry.message))
}
