//! `ortet secret`. A value is never an argument, which the host's other users could read.

use std::fs::File;
use std::io::{self, IsTerminal, Read};
use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use console::Term;
use ortet_api::client::Client;
use ortet_api::{self as api, NewSecret, SecretUpdate};

use crate::output::{Format, Row, for_each, relative};
use crate::values;

/// Far more than a node takes. It only keeps a wrong file from being read whole.
const MAX_INPUT_BYTES: u64 = 64 << 10;

#[derive(Debug, clap::Subcommand)]
pub enum Secret {
    /// Store a secret; its value comes from standard input, a file or a variable
    Create {
        /// Its name, which is unique in the team
        name: String,
        /// Give it a random placeholder, which a guest must send in order to use it
        #[arg(long)]
        randomized_placeholder: bool,
        #[command(flatten)]
        content: Content,
        #[command(flatten)]
        format: Format,
    },
    /// Give a secret a new value, which running sandboxes then use
    #[command(visible_alias = "rotate")]
    Update {
        /// Its name or id
        secret: String,
        #[command(flatten)]
        content: Content,
        #[command(flatten)]
        format: Format,
    },
    /// List secrets, without their values
    Ls {
        #[command(flatten)]
        format: Format,
    },
    /// Delete secrets
    Rm {
        /// Their names or ids
        #[arg(required = true, value_name = "SECRET")]
        secrets: Vec<String>,
    },
}

// Without one of these flags, the value comes from standard input.
#[derive(Debug, clap::Args)]
pub struct Source {
    /// Read the value from this file
    #[arg(long, value_name = "FILE")]
    from_file: Option<PathBuf>,
    /// Take the value from this environment variable
    #[arg(long, value_name = "VARIABLE", conflicts_with = "from_file")]
    from_env: Option<String>,
}

#[derive(Debug, clap::Args)]
pub struct Content {
    #[command(flatten)]
    source: Source,
    /// A label; repeat it for several. In an update, these replace all labels
    #[arg(long, value_name = "KEY=VALUE", value_parser = values::pair)]
    metadata: Vec<(String, String)>,
}

impl Secret {
    pub(crate) async fn run(self, client: &Client) -> Result<()> {
        match self {
            Self::Create { name, randomized_placeholder, content, format } => {
                let SecretUpdate { value, metadata } = content.read()?;
                let randomized_placeholder = Some(randomized_placeholder);
                let request = NewSecret { name, value, metadata, randomized_placeholder };
                format.one(&client.create_secret(&request).await?)
            }
            Self::Update { secret, content, format } => {
                format.one(&client.update_secret(&secret, &content.read()?).await?)
            }
            Self::Ls { format } => format.many(&client.secrets().await?),
            Self::Rm { secrets } => {
                for_each(&secrets, async |secret| Ok(client.delete_secret(secret).await?)).await
            }
        }
    }
}

impl Content {
    fn read(self) -> Result<SecretUpdate> {
        let metadata = (!self.metadata.is_empty()).then(|| self.metadata.into_iter().collect());
        Ok(SecretUpdate { value: self.source.read()?, metadata })
    }
}

impl Source {
    pub(crate) fn is_named(&self) -> bool {
        self.from_file.is_some() || self.from_env.is_some()
    }

    pub(crate) fn read(self) -> Result<String> {
        Ok(match (self.from_file, self.from_env) {
            (Some(path), _) => (File::open(&path).map_err(Into::into).and_then(read_value))
                .with_context(|| format!("cannot read a value from {}", path.display()))?,
            // The standard error would show a value that is not UTF-8.
            (_, Some(name)) => (std::env::var(&name).ok())
                .with_context(|| format!("the variable {name} is not set, or is not UTF-8"))?,
            _ if io::stdin().is_terminal() => {
                let terminal = Term::stderr();
                terminal.write_str("Value (it is not shown): ")?;
                terminal.read_secure_line()?
            }
            _ => read_value(io::stdin()).context("cannot read a value from standard input")?,
        })
    }
}

/// The line break at the end, and the mark that an editor may put at the start, are no part of it.
fn read_value(source: impl Read) -> Result<String> {
    let mut bytes = Vec::new();
    source.take(MAX_INPUT_BYTES + 1).read_to_end(&mut bytes)?;
    ensure!(bytes.len() as u64 <= MAX_INPUT_BYTES, "it is over {} KiB", MAX_INPUT_BYTES >> 10);
    let text = str::from_utf8(&bytes).context("it is not UTF-8 text")?;
    Ok(text.trim_start_matches('\u{feff}').trim_end_matches(['\r', '\n']).into())
}

impl Row for api::SecretInfo {
    const COLUMNS: &[&str] = &["ID", "NAME", "VERSION", "UPDATED", "PLACEHOLDER"];

    fn cells(&self) -> Vec<String> {
        vec![
            self.secret_id.clone(),
            self.name.clone(),
            self.current_version.to_string(),
            relative(self.updated_at),
            self.placeholder.clone().unwrap_or_default(),
        ]
    }
}
