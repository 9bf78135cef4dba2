//! `ortet dataset`.

use std::cell::OnceCell;
use std::fs;
use std::io::Write;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use indicatif::HumanBytes;
use ortet_api as api;
use ortet_api::client::Client;
use ortet_api::{FilesSource, NewDataset, Runtime, StartBuild};

use super::job::{Archive, run_build};
use super::source::Source;
use super::take_image;
use crate::files::pack::{Choice, Packer};
use crate::output::{Format, Progress, Row, for_each, note, relative};
use crate::values;

#[derive(Debug, clap::Subcommand)]
pub enum Dataset {
    /// Make a dataset, or a new version of one, from a folder, a tar archive or an image
    Create(Create),
    /// List every version of the datasets
    Ls {
        #[command(flatten)]
        format: Format,
    },
    /// Delete datasets, or single versions. Sandboxes and snapshots keep their mounts
    Rm {
        /// NAME for all its versions, or NAME:TAG or NAME:VERSION for one
        #[arg(required = true, value_name = "NAME")]
        names: Vec<String>,
    },
}

#[derive(Debug, clap::Args)]
pub struct Create {
    /// The dataset's name, with a tag after a colon if you like
    name: String,
    #[arg(
        help = "A folder, a tar archive, docker://IMAGE, oci:DIR, oci-archive:FILE or docker-archive:FILE"
    )]
    source: String,
    /// Who owns the files of a folder or a tar archive [default: 1000, which is `user` in base]
    #[arg(long, value_name = "UID[:GID]")]
    owner: Option<String>,
    /// Store what the links in a folder point to, in place of the links
    #[arg(long)]
    follow_links: bool,
    /// How much a sandbox can add to a writable mount, in MiB
    #[arg(long, value_name = "MIB")]
    min_free_disk_mb: Option<u64>,
    /// Unpack the files on this runtime. Sandboxes of either runtime can mount the result
    #[arg(long, value_parser = values::runtime())]
    runtime: Option<Runtime>,
    #[command(flatten)]
    format: Format,
}

impl Dataset {
    pub(crate) async fn run(self, client: &Client) -> Result<()> {
        match self {
            Self::Create(create) => create.run(client).await,
            Self::Ls { format } => format.many(&client.datasets().await?),
            Self::Rm { names } => {
                for_each(&names, async |name| {
                    let deleted = client.delete_dataset(name).await;
                    deleted.with_context(|| format!("cannot delete {name}"))
                })
                .await
            }
        }
    }
}

impl Create {
    async fn run(self, client: &Client) -> Result<()> {
        let (progress, mut recipe) = (Progress::new("Making the dataset"), StartBuild::default());
        let (path, follow_links) = (PathBuf::from(&self.source), self.follow_links);
        ensure!(path.is_dir() || !follow_links, "--follow-links is only for a folder");
        let archive = if path.exists() {
            let archive = match path.is_dir() {
                true => Archive::write(&progress, move |to| pack(&path, follow_links, to)).await?,
                false => Archive::open(&progress, &path).await?,
            };
            recipe.files =
                Some(FilesSource { files_hash: archive.hash.clone(), owner: self.owner });
            Some(archive)
        } else {
            let image = image(&self.source)?;
            ensure!(
                self.owner.is_none(),
                "an image's files keep their owners, so leave out --owner"
            );
            take_image(image, &mut recipe, &progress).await?
        };
        let Self { name, min_free_disk_mb, runtime, format, .. } = self;
        let build = client.new_dataset(&NewDataset { name, min_free_disk_mb, runtime }).await?;
        run_build(client, &build, &recipe, archive, &progress).await?;
        drop(progress);
        let made = client.datasets().await?.into_iter().find(|it| it.version == build.build_id);
        let made = made.context("the dataset was deleted as soon as it was made")?;
        note(&format!("Ready: `ortet start --dataset {}:/data`", made.name));
        format.one(&made)
    }
}

/// An image needs a scheme, or a mistyped folder would be pulled from Docker Hub.
fn image(text: &str) -> Result<Source> {
    match text.split_once(':') {
        Some(("docker" | "oci" | "oci-archive" | "docker-archive", _)) => Source::parse(text),
        _ => bail!("{text} does not exist; for an image in a registry, give docker://{text}"),
    }
}

/// Refuses a link that works here and would lead elsewhere in a sandbox.
fn pack(folder: &Path, follow_links: bool, to: &mut dyn Write) -> Result<()> {
    if follow_links {
        return Packer::new(to).following_links().tree(folder, Path::new(""));
    }
    let (top, outward) = (folder.canonicalize()?, OnceCell::new());
    let choose = |name: &Path| {
        let path = top.join(name);
        if let (Ok(text), Ok(target)) = (fs::read_link(&path), path.canonicalize())
            && (text.is_absolute() || !target.starts_with(&top))
        {
            outward.get_or_init(|| folder.join(name));
        }
        if outward.get().is_some() { Choice::Skip } else { Choice::Take }
    };
    Packer::new(to).choosing(&choose).tree(folder, Path::new(""))?;
    outward.get().map_or(Ok(()), |link| {
        bail!(
            "the link {} is absolute or leads out of the folder, so a sandbox could not follow it; \
             --follow-links stores what links point to",
            link.display()
        )
    })
}

impl Row for api::Dataset {
    const COLUMNS: &[&str] = &["DATASET", "TAGS", "SIZE", "CREATED"];

    fn cells(&self) -> Vec<String> {
        let (exact, size) = (format!("{}:{}", self.name, self.version), HumanBytes(self.bytes));
        vec![exact, self.tags.join(", "), size.to_string(), relative(self.created_at)]
    }
}
