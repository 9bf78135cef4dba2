//! `ortet pull`, `ortet build` and `ortet start --cold`: the ways in for an image.

pub(crate) mod credentials;
mod ignore;
mod job;
mod source;

use std::fs;
use std::io;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use ortet_api::client::Client;
use ortet_api::{
    ArchiveSource, CreatedBuild, DockerfileSource, NewBuild, NewColdSandbox, RegistryImage,
    Runtime, Sandbox, SandboxOptions, StartBuild,
};

use self::ignore::Ignore;
pub(crate) use self::job::interruptible;
use self::job::{Archive, Job};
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
    /// The least free space on the template's disk, in MiB
    #[arg(long, value_name = "MIB")]
    min_free_disk_mb: Option<u64>,
    /// Build on this runtime, and make it the default of the template's sandboxes
    #[arg(long, value_parser = values::runtime())]
    runtime: Option<Runtime>,
}

impl Settings {
    fn template(&self, name: &str) -> NewBuild {
        NewBuild {
            name: Some(name.to_owned()),
            cpu_count: self.size.cpu,
            memory_mb: self.size.memory,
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
    image: String,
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
        let source = Source::parse(&self.image)?;
        let name = self.name.unwrap_or_else(|| source.template_name());
        let build = pull(client, source, &name, &self.settings).await?;
        announce(&name, &build, self.format)
    }
}

async fn pull(
    client: &Client,
    source: Source,
    name: &str,
    settings: &Settings,
) -> Result<CreatedBuild> {
    let progress = Progress::new("Pulling");
    let mut recipe = StartBuild::default();
    let archive = match source {
        Source::Registry(image) => {
            recipe.pull = Some(progress.bar().suspend(|| credentials::for_image(image))?);
            None
        }
        Source::Local { path, tag } => {
            let archive = if path.is_dir() {
                Archive::write(&progress, move |file| {
                    Packer::new(file).following_links().tree(&path, Path::new(""))
                })
                .await?
            } else {
                Archive::open(&progress, &path).await?
            };
            recipe.archive = Some(ArchiveSource { files_hash: archive.hash.clone(), tag });
            Some(archive)
        }
    };
    Job { template: settings.template(name), recipe, archive }.run(client, &progress).await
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
        pull(client, local, &name, &settings).await?;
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

#[derive(Debug, clap::Args)]
pub struct Build {
    /// The folder that COPY and ADD read from
    #[arg(default_value = ".")]
    context: PathBuf,
    /// The Dockerfile, or - for standard input; by default the context's
    #[arg(short, long, value_name = "FILE")]
    file: Option<PathBuf>,
    /// The template's name, with a tag after a colon if you like
    #[arg(long)]
    name: String,
    /// Set an ARG
    #[arg(long, value_name = "NAME[=VALUE]", value_parser = values::variable)]
    build_arg: Vec<(String, String)>,
    /// The stage to build; by default the last
    #[arg(long, value_name = "STAGE")]
    target: Option<String>,
    /// Run every step again, even if the node has it cached
    #[arg(long)]
    no_cache: bool,
    #[command(flatten)]
    settings: Settings,
    #[command(flatten)]
    format: Format,
}

impl Build {
    pub(crate) async fn run(self, client: &Client) -> Result<()> {
        let context = self.context;
        ensure!(context.is_dir(), "the build context {} is not a folder", context.display());
        let file = self.file.unwrap_or_else(|| context.join("Dockerfile"));
        let text = if file == Path::new("-") {
            io::read_to_string(io::stdin())
        } else {
            fs::read_to_string(&file)
        };
        let text = text.with_context(|| {
            format!("cannot read {}; name the Dockerfile with -f", file.display())
        })?;
        let ignore = Ignore::load(&context, &file)?;
        let progress = Progress::new("Building");
        let archive = Archive::write(&progress, move |file| {
            Packer::new(file).choosing(&|path| ignore.choose(path)).tree(&context, Path::new(""))
        })
        .await?;
        let dockerfile = DockerfileSource {
            text,
            files_hash: archive.hash.clone(),
            build_args: Some(self.build_arg.into_iter().collect()),
            target: self.target,
        };
        let recipe = StartBuild {
            dockerfile: Some(dockerfile),
            force: Some(self.no_cache),
            ..StartBuild::default()
        };
        let job =
            Job { template: self.settings.template(&self.name), recipe, archive: Some(archive) };
        let build = job.run(client, &progress).await?;
        drop(progress);
        announce(&self.name, &build, self.format)
    }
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
