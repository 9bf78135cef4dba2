//! `ortet volume`.

use anyhow::{Context, Result};
use ortet_api as api;
use ortet_api::client::Client;

use crate::output::{Format, Row, for_each};

#[derive(Debug, clap::Subcommand)]
pub enum Volume {
    /// Make an empty volume, which `ortet start --volume NAME:PATH` mounts
    Create {
        /// Letters, digits, `_` and `-`
        name: String,
        #[command(flatten)]
        format: Format,
    },
    /// List volumes
    Ls {
        #[command(flatten)]
        format: Format,
    },
    /// Delete volumes with all their files, even if sandboxes have them mounted
    Rm {
        /// Their names or ids
        #[arg(required = true, value_name = "VOLUME")]
        volumes: Vec<String>,
    },
}

impl Volume {
    pub(crate) async fn run(self, client: &Client) -> Result<()> {
        match self {
            Self::Create { name, format } => {
                format.one(&client.create_volume(&api::NewVolume { name }).await?.volume)
            }
            Self::Ls { format } => format.many(&client.volumes().await?),
            Self::Rm { volumes } => {
                let all = client.volumes().await?;
                for_each(&volumes, async |given| {
                    let by_id = all.iter().find(|it| it.volume_id == given);
                    let found = by_id.or_else(|| all.iter().find(|it| it.name == given));
                    let found = found.with_context(|| format!("there is no volume {given}"))?;
                    let deleted = client.delete_volume(&found.volume_id).await;
                    deleted.with_context(|| format!("cannot delete {given}"))
                })
                .await
            }
        }
    }
}

/// `NAME:PATH`.
pub fn mount(text: &str) -> Result<api::VolumeMount, String> {
    let (name, path) =
        text.split_once(':').ok_or("give NAME:PATH, such as results:/mnt/results")?;
    // Docker's spelling would otherwise become part of the path, and leave the volume writable.
    if path.ends_with(":ro") || path.ends_with(":rw") {
        return Err(
            "a volume is always mounted for reading and writing; give only NAME:PATH".into()
        );
    }
    Ok(api::VolumeMount { name: name.into(), path: path.into() })
}

impl Row for api::Volume {
    const COLUMNS: &[&str] = &["ID", "NAME"];

    fn cells(&self) -> Vec<String> {
        vec![self.volume_id.clone(), self.name.clone()]
    }
}
