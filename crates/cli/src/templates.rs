//! `ortet template` and `ortet snapshot`. A snapshot is a template that a sandbox made.

use anyhow::{Context, Result};
use ortet_api::client::Client;
use ortet_api::{self as api, SnapshotInfo, SnapshotQuery, SnapshotRequest};

use crate::output::{Format, Progress, Row, for_each, mebibytes, printable, relative, waiting};
use crate::share::{Share, Unshare};
use crate::{image, transfer};

#[derive(Debug, clap::Subcommand)]
pub enum Template {
    /// List templates
    Ls {
        #[command(flatten)]
        format: Format,
    },
    /// Build a ready-made template for all teams; needs the admin key
    Install {
        /// Its name
        #[arg(value_parser = ["docker", "code-interpreter-v1"])]
        name: String,
        #[command(flatten)]
        size: image::Size,
        #[command(flatten)]
        format: Format,
    },
    /// Show the log of a template's latest build, and why it failed if it did
    Logs {
        /// The template, with a tag or a build's id after a colon if you like
        name: String,
    },
    /// Let other teams start from it
    Share(Share),
    /// Stop other teams from starting from it; their sandboxes run on
    Unshare(Unshare),
    /// Delete templates; sandboxes made from them run on
    #[command(visible_alias = "delete")]
    Rm(Remove),
}

impl Template {
    pub(crate) async fn run(self, client: &Client) -> Result<()> {
        match self {
            Self::Ls { format } => format.many(&client.templates().await?),
            Self::Install { name, size, format } => {
                image::install(client, &name, size, format).await
            }
            Self::Logs { name } => logs(client, &name).await,
            Self::Share(share) => share.run(client).await,
            Self::Unshare(unshare) => unshare.run(client).await,
            Self::Rm(remove) => remove.run(client).await,
        }
    }
}

/// Follows a build that is under way to its end.
async fn logs(client: &Client, reference: &str) -> Result<()> {
    // An image's name holds colons and slashes of its own.
    let split =
        reference.split_once(':').filter(|(name, tag)| !name.contains('.') && !tag.contains('/'));
    let (name, tag) = split.map_or((reference, None), |(name, tag)| (name, Some(tag)));
    let is_meant = |build: &api::TemplateBuild| {
        tag.is_none_or(|tag| {
            build.tags.iter().any(|it| it == tag) || build.build_id.to_string() == tag
        })
    };
    let build = client.builds(name).await?.into_iter().find(is_meant);
    let build_id = build.with_context(|| format!("{reference} has no such build"))?.build_id;
    let build = api::CreatedBuild { template_id: name.into(), build_id, ..Default::default() };
    image::follow(client, &build, &Progress::silent(), |line| println!("{}", printable(line))).await
}

#[derive(Debug, clap::Subcommand)]
pub enum Snapshot {
    /// Save a sandbox's disk and RAM; it runs on
    Create {
        /// The sandbox
        id: String,
        /// A name to start sandboxes by; using it again moves it to the new snapshot
        #[arg(long)]
        name: Option<String>,
        /// Save only the disk, so that sandboxes made from it boot afresh
        #[arg(long)]
        disk_only: bool,
        #[command(flatten)]
        format: Format,
    },
    /// List snapshots
    Ls {
        /// Only those of this sandbox
        #[arg(long, value_name = "ID")]
        sandbox: Option<String>,
        /// Only those with this label
        #[arg(long, value_name = "KEY=VALUE", value_parser = crate::values::pair)]
        metadata: Vec<(String, String)>,
        #[command(flatten)]
        format: Format,
    },
    /// Write a snapshot's files as an image, to a registry or to an archive
    Push(transfer::Push),
    /// Write a snapshot to one file, which another node can import
    Export(transfer::Export),
    /// Make a snapshot of an exported file
    Import(transfer::Import),
    /// Let other teams start from it
    Share(Share),
    /// Stop other teams from starting from it; their sandboxes run on
    Unshare(Unshare),
    /// Delete snapshots; sandboxes made from them run on
    #[command(visible_alias = "delete")]
    Rm(Remove),
}

impl Snapshot {
    pub(crate) async fn run(self, client: &Client) -> Result<()> {
        match self {
            Self::Create { id, name, disk_only, format } => {
                let request = SnapshotRequest { name, memory: Some(!disk_only) };
                format.one(&waiting("Taking a snapshot", client.snapshot(&id, &request)).await?)
            }
            Self::Ls { sandbox, metadata, format } => {
                let labels = api::client::metadata_filter(&metadata.into_iter().collect());
                let metadata = (!labels.is_empty()).then_some(labels);
                let query =
                    SnapshotQuery { sandbox_id: sandbox, metadata, ..SnapshotQuery::default() };
                format.many(&client.snapshots(&query).await?)
            }
            Self::Push(push) => push.run(client).await,
            Self::Export(export) => export.run(client).await,
            Self::Import(import) => import.run(client).await,
            Self::Share(share) => share.run(client).await,
            Self::Unshare(unshare) => unshare.run(client).await,
            Self::Rm(remove) => remove.run(client).await,
        }
    }
}

#[derive(Debug, clap::Args)]
pub struct Remove {
    /// Their names or ids
    #[arg(required = true, value_name = "NAME")]
    names: Vec<String>,
}

impl Remove {
    async fn run(self, client: &Client) -> Result<()> {
        for_each(&self.names, async |name| {
            client.delete_template(name).await.with_context(|| format!("cannot delete {name}"))
        })
        .await
    }
}

impl Row for api::Template {
    const COLUMNS: &[&str] = &["ID", "NAME", "STATUS", "CPUS", "MEMORY", "DISK", "UPDATED"];

    fn cells(&self) -> Vec<String> {
        vec![
            self.template_id.clone(),
            self.aliases.join(", "),
            format!("{:?}", self.build_status).to_lowercase(),
            self.cpu_count.to_string(),
            mebibytes(self.memory_mb),
            mebibytes(self.disk_size_mb),
            relative(self.updated_at),
        ]
    }
}

impl Row for SnapshotInfo {
    const COLUMNS: &[&str] = &["ID", "NAME", "METADATA"];

    fn cells(&self) -> Vec<String> {
        vec![self.snapshot_id.clone(), self.names.join(", "), crate::label::cell(&self.metadata)]
    }
}
