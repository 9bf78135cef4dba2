//! `ortet pull`, `ortet build`, `ortet dataset` and `ortet start --cold`: the ways in for an image.

mod build;
pub(crate) mod credentials;
mod dataset;
mod ignore;
mod job;
mod list;
mod source;

use std::path::{Path, PathBuf};

use anyhow::Result;
use ortet_api::client::Client;
use ortet_api::{
    ArchiveSource, CreatedBuild, Init, NewBuild, NewColdSandbox, RegistryImage, Runtime, Sandbox,
    SandboxOptions, StartBuild,
};

pub use self::build::Build;
pub use self::dataset::Dataset;
use self::job::{Archive, Job};
pub(crate) use self::job::{follow, interruptible};
use self::source::Source;
use crate::files::pack::Packer;
use crate::output::{Format, Progress, Row, note, waiting};
use crate::values;

/// The flags that size a sandbox.
#[derive(Debug, Default, clap::Args)]
pub struct Size {
    /// The number of vCPUs
    #[arg(long, value_name = "COUNT")]
    pub cpu: Option<u32>,
    /// RAM in MiB
    #[arg(long, value_name = "MIB")]
    pub memory: Option<u32>,
}

/// The flags of every command that makes a template.
#[derive(Debug, Default, clap::Args)]
struct Settings {
    #[command(flatten)]
    size: Size,
    /// The most vCPUs that the template's sandboxes may ask for
    #[arg(long, value_name = "COUNT")]
    max_cpu: Option<u32>,
    /// The most RAM that the template's sandboxes may ask for, in MiB
    #[arg(long, value_name = "MIB")]
    max_memory: Option<u32>,
    /// The least free space on the template's disk, in MiB
    #[arg(long, value_name = "MIB")]
    min_free_disk_mb: Option<u64>,
    /// Build on this runtime, and make it the default of the template's sandboxes
    #[arg(long, value_parser = values::runtime())]
    runtime: Option<Runtime>,
    /// What runs in every sandbox: nothing, the image's ENTRYPOINT and CMD, or its systemd
    #[arg(long, value_parser = values::init())]
    init: Option<Init>,
    /// The --downloads of the template's sandboxes, unless they are started with another
    #[arg(long, value_name = "MODE")]
    default_downloads: Option<String>,
}

impl Settings {
    fn recipe(&self) -> StartBuild {
        let default_downloads = self.default_downloads.clone();
        StartBuild { init: self.init, default_downloads, ..StartBuild::default() }
    }

    fn template(&self, name: &str) -> NewBuild {
        NewBuild {
            name: Some(name.to_owned()),
            cpu_count: self.size.cpu,
            memory_mb: self.size.memory,
            max_cpu_count: self.max_cpu,
            max_memory_mb: self.max_memory,
            min_free_disk_mb: self.min_free_disk_mb,
            runtime: self.runtime,
            ..NewBuild::default()
        }
    }
}

#[derive(Debug, clap::Args)]
pub struct Pull {
    #[arg(
        help = "NAME[:TAG][@DIGEST] in a registry, oci:DIR[:TAG], oci-archive:FILE or docker-archive:FILE"
    )]
    #[arg(required_unless_present = "list")]
    image: Option<String>,
    /// Pull every image in this file. A line has an image, and then perhaps its template's name
    #[arg(long, value_name = "FILE", conflicts_with_all = ["image", "name"])]
    list: Option<PathBuf>,
    /// How many of the list's images are pulled at once
    #[arg(long, value_name = "COUNT", default_value_t = 4, requires = "list", value_parser = clap::value_parser!(u8).range(1..=64))]
    jobs: u8,
    /// The template's name, with a tag after a colon if you like; by default the image's
    #[arg(long)]
    name: Option<String>,
    #[command(flatten)]
    settings: Settings,
    #[command(flatten)]
    format: Format,
}

impl Pull {
    pub(crate) async fn run(self, client: &Client) -> Result<()> {
        if let Some(file) = &self.list {
            return list::pull(client, file, self.jobs, &self.settings, self.format).await;
        }
        let source = Source::parse(&self.image.unwrap_or_default())?;
        let name = self.name.unwrap_or_else(|| source.template_name());
        let build = pull(
            client,
            source,
            self.settings.template(&name),
            self.settings.recipe(),
            Progress::new("Pulling"),
        )
        .await?;
        announce(&name, &build, self.format)
    }
}

async fn pull(
    client: &Client,
    source: Source,
    template: NewBuild,
    mut recipe: StartBuild,
    progress: Progress,
) -> Result<CreatedBuild> {
    let archive = take_image(source, &mut recipe, &progress).await?;
    Job { template, recipe, archive }.run(client, &progress).await
}

/// Names an image in `recipe`, and gives what must be uploaded for it.
async fn take_image(
    source: Source,
    recipe: &mut StartBuild,
    progress: &Progress,
) -> Result<Option<Archive>> {
    Ok(match source {
        Source::Registry(image) => {
            recipe.pull = Some(progress.bar().suspend(|| credentials::for_image(image))?);
            None
        }
        Source::Local { path, tag } => {
            let archive = if path.is_dir() {
                Archive::write(progress, move |file| {
                    Packer::new(file).following_links().tree(&path, Path::new(""))
                })
                .await?
            } else {
                Archive::open(progress, &path).await?
            };
            recipe.archive = Some(ArchiveSource { files_hash: archive.hash.clone(), tag });
            Some(archive)
        }
    })
}

/// Starts a sandbox from an image, leaving no template behind.
pub async fn start_cold(
    client: &Client,
    image: &str,
    disk_size_mb: Option<u64>,
    options: SandboxOptions,
) -> Result<Sandbox> {
    let runtime = options.runtime;
    let start = async |RegistryImage { image, username, password }| {
        let request = NewColdSandbox {
            image,
            username,
            password,
            disk_size_mb,
            attached_drives: None,
            options,
        };
        waiting("Starting", client.create_cold(&request)).await
    };
    let local = match Source::parse(image)? {
        Source::Registry(image) => return Ok(start(credentials::for_image(image)?).await?),
        local => local,
    };
    // The node never opens a client's path, so a local image gets there as a template.
    let name = format!("cold-{}", uuid::Uuid::new_v4().simple());
    let started = interruptible(async {
        let settings =
            Settings { min_free_disk_mb: disk_size_mb.map(|_| 0), runtime, ..Settings::default() };
        pull(client, local, settings.template(&name), settings.recipe(), Progress::new("Pulling"))
            .await?;
        Ok(start(RegistryImage { image: name.clone(), ..RegistryImage::default() }).await?)
    })
    .await;
    match client.delete_template(&name).await {
        Err(error) if started.is_ok() => {
            note(&format!("The template {name} is left over: {error}"))
        }
        _ => {}
    }
    started
}

/// Builds a template that the node knows how to make.
pub async fn install(client: &Client, name: &str, size: Size, format: Format) -> Result<()> {
    let (size, runtime) = match name {
        "docker" => (size, Some(Runtime::Vm)),
        // As on E2B, and as when a create starts the build.
        _ => (Size { cpu: size.cpu.or(Some(2)), memory: size.memory.or(Some(2048)) }, None),
    };
    let template = Settings { size, runtime, ..Settings::default() }.template(name);
    let recipe = StartBuild { ready_made: Some(name.into()), ..StartBuild::default() };
    let build =
        Job { template, recipe, archive: None }.run(client, &Progress::new("Building")).await?;
    announce(name, &build, format)
}

fn announce(name: &str, build: &CreatedBuild, format: Format) -> Result<()> {
    note(&format!("Ready: `ortet start {name}`"));
    format.one(build)
}

impl Row for CreatedBuild {
    const COLUMNS: &[&str] = &["ID", "NAME", "TAGS"];

    fn cells(&self) -> Vec<String> {
        vec![self.template_id.clone(), self.aliases.join(", "), self.tags.join(", ")]
    }
}
