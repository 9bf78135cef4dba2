//! `ortet rm`: deletes sandboxes, by id or by label, state and age.

use std::collections::BTreeMap;
use std::io::{self, Write};

use anyhow::{Context, Result};
use jiff::Timestamp;
use ortet_api::client::{Client, metadata_filter};
use ortet_api::{ListedSandbox, Relative, RelativeKind, SandboxQuery, SandboxState};

use crate::output::{for_each, note};
use crate::{tree, values};

const FILTERS: [&str; 3] = ["metadata", "state", "older_than"];

#[derive(Debug, clap::Args)]
pub struct Delete {
    /// The sandboxes
    #[arg(required_unless_present_any = FILTERS, conflicts_with_all = FILTERS, value_name = "ID")]
    ids: Vec<String>,
    /// Select sandboxes by label. Repeat it to require several
    #[arg(long, value_name = "KEY=VALUE", value_parser = values::pair)]
    metadata: Vec<(String, String)>,
    /// Select sandboxes in this state
    #[arg(long, value_parser = ["running", "paused"])]
    state: Option<String>,
    /// Select sandboxes that have been running or paused for longer than this, such as 12h or 7d
    #[arg(long, value_parser = values::seconds, value_name = "TIME")]
    older_than: Option<u32>,
    /// Also delete their forks and snapshots, and all that came from those
    #[arg(long)]
    descendants: bool,
    /// Print what would be deleted, and delete nothing
    #[arg(long)]
    dry_run: bool,
}

impl Delete {
    pub(crate) async fn run(self, client: &Client) -> Result<()> {
        let labels: BTreeMap<_, _> = self.metadata.iter().cloned().collect();
        let (mut ids, mut snapshots) = (self.select(client, &labels).await?, Vec::new());
        if self.descendants {
            let families = client.lineage(None).await?;
            // A snapshot outlives its sandbox, whose state and age are then unknown.
            if !labels.is_empty() && self.state.is_none() && self.older_than.is_none() {
                let labelled = |it: &&Relative| {
                    it.kind == RelativeKind::Snapshot
                        && labels.iter().all(|(key, value)| it.metadata.get(key) == Some(value))
                };
                ids.extend(families.iter().filter(labelled).map(|snapshot| snapshot.id.clone()));
            }
            (ids, snapshots) = tree::with_descendants(families, ids);
        }
        if self.dry_run {
            let mut names = ids.iter().chain(&snapshots);
            return Ok(names.try_for_each(|name| writeln!(io::stdout(), "{name}"))?);
        }
        let failed = |name: &str| format!("cannot delete {name}");
        let killed =
            for_each(&ids, async |id| client.kill(id).await.with_context(|| failed(id))).await;
        let delete =
            async |name: &str| client.delete_template(name).await.with_context(|| failed(name));
        for_each(&snapshots, delete).await.and(killed)
    }

    async fn select(
        &self,
        client: &Client,
        labels: &BTreeMap<String, String>,
    ) -> Result<Vec<String>> {
        if !self.ids.is_empty() {
            return Ok(self.ids.clone());
        }
        let query = SandboxQuery {
            metadata: (!labels.is_empty()).then(|| metadata_filter(labels)),
            state: self.state.clone(),
            ..SandboxQuery::default()
        };
        let mut found = client.sandboxes(&query).await?;
        found.retain(|it| self.older_than.is_none_or(|least| seconds_in_state(it) >= least.into()));
        note(&format!("Sandboxes selected: {}", found.len()));
        Ok(found.into_iter().map(|sandbox| sandbox.sandbox_id).collect())
    }
}

fn seconds_in_state(sandbox: &ListedSandbox) -> i64 {
    let since = match sandbox.state {
        SandboxState::Running => sandbox.started_at,
        SandboxState::Paused | SandboxState::Ended => sandbox.end_at,
    };
    Timestamp::now().duration_since(since).as_secs()
}
