//! `ortet key`.

use anyhow::{Context, Result};
use ortet_api::client::Client;
use ortet_api::{self as api, NewKey};
use serde::Serialize;

use crate::output::{Format, Row, for_each, note, relative};

#[derive(Debug, clap::Subcommand)]
pub enum Key {
    /// Make a key for a team; it is shown only this once
    Create {
        /// The team, which sees only its own sandboxes and templates
        #[arg(long)]
        team: String,
        /// A note on what the key is for
        #[arg(long)]
        name: Option<String>,
        #[command(flatten)]
        format: Format,
    },
    /// List keys
    Ls {
        #[command(flatten)]
        format: Format,
    },
    /// Revoke keys
    Revoke {
        /// Their ids, as `ortet key ls` shows them
        #[arg(required = true, value_name = "ID")]
        ids: Vec<String>,
    },
}

impl Key {
    pub(crate) async fn run(self, client: &Client) -> Result<()> {
        match self {
            Self::Create { team, name, format } => {
                format.one(&CreatedKey(client.create_key(&NewKey { team, name }).await?))?;
                note("Keep the key now: the node stores only its hash.");
                Ok(())
            }
            Self::Ls { format } => format.many(&client.keys().await?),
            Self::Revoke { ids } => {
                for_each(&ids, async |id| {
                    client.revoke_key(id).await.with_context(|| format!("cannot revoke {id}"))
                })
                .await
            }
        }
    }
}

/// A key that was just made, and so can be shown.
#[derive(Serialize)]
struct CreatedKey(api::Key);

impl Row for CreatedKey {
    const COLUMNS: &[&str] = &["KEY", "ID", "TEAM"];

    fn cells(&self) -> Vec<String> {
        vec![self.0.key.clone().unwrap_or_default(), self.0.key_id.clone(), self.0.team.clone()]
    }
}

impl Row for api::Key {
    const COLUMNS: &[&str] = &["ID", "TEAM", "NAME", "CREATED"];

    fn cells(&self) -> Vec<String> {
        let name = self.name.clone().unwrap_or_default();
        vec![self.key_id.clone(), self.team.clone(), name, relative(self.created_at)]
    }
}
