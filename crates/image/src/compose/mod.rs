//! Compose projects. Compose's own program reads and runs them, in a VM, so a compose file can
//! name no file of the node's.
//!
//! ```text
//! template `docker` ─► + the project's folder ─► `compose config` ─► each service's image
//!                                                                          │
//!                            + the files that give Docker those images ◄───┘
//! ```
//!
//! Docker never unpacks an image. Each is one of ortet's own disks, attached as a drive, so it
//! shares its layers with other templates and is loaded on demand.

mod images;
mod model;
mod start;
#[cfg(test)]
mod tests;

use std::collections::BTreeMap;
use std::sync::Arc;

use futures_util::FutureExt;
use ortet_agent_client::{Command, Stream};

use self::model::Model;
pub use self::start::COMPOSE_UP;
use crate::archive::Tarball;
use crate::config::DOCKER_TEMPLATE;
use crate::copy::{Filter, Part, Target};
use crate::draft::DraftDisk;
use crate::error::{Error, Result};
use crate::oci::absolute;
use crate::{BuildError, Built, ImageConfig, Init, Project, Source};

/// Where the guest has the project's folder.
const FOLDER: &str = "/project";

/// A VM has room for only so many disks. Further images are copied to its root disk.
const MAX_DRIVES: usize = 8;

/// The most that `compose config` may print on each stream.
const MAX_OUTPUT_BYTES: usize = 8 << 20;

pub(crate) async fn build(
    draft: &mut DraftDisk<'_>,
    project: &Project,
    context: Arc<Tarball>,
) -> Result<(), BuildError> {
    let job = draft.job;
    let model = job.step(draft.enter_base(), read(draft, project, &context).boxed()).await?;
    model.check()?;
    let main_service = model.main_service(project.service.as_deref())?;
    let machine = draft.built.clone();
    let (images, numbers) = images::make_all(draft, &model, project, &context).await?;
    draft.built = machine;
    job.step(draft.enter_finalize(), assemble(draft, project, &model, images, &numbers).boxed())
        .await?;
    match &main_service {
        Some(name) => draft.info(&format!("Commands and files will go to the service {name}")),
        None => draft.warn("No service is called main, so commands and files will go to the VM itself; --service chooses one"),
    }
    draft.built.config =
        ImageConfig { init: Init::Compose, main_service, ..ImageConfig::default() };
    Ok(())
}

/// The start of every Compose command for the project. A sandbox's own variables must not reach
/// it, or it would take the project for changed, and replace its containers.
fn command(project: &Project) -> Vec<String> {
    let files = project.files.iter().map(|file| format!("--file={FOLDER}{}", absolute("/", file)));
    let own = ["HOME=/root".into(), "PATH=/usr/sbin:/usr/bin".into(), format!("PWD={FOLDER}")];
    let variables = project.env.iter().map(|(name, value)| format!("{name}={value}")).chain(own);
    let words = |words: [&str; 3]| words.map(String::from).into_iter();
    let compose = words(["docker", "compose", "--ansi=never"]).chain(files);
    words(["/usr/bin/env", "--ignore-environment", "--"]).chain(variables).chain(compose).collect()
}

async fn read(
    draft: &mut DraftDisk<'_>,
    project: &Project,
    context: &Arc<Tarball>,
) -> Result<Model> {
    if draft.job.workshop.has_containers() {
        let why = "a Compose project needs Docker, which the process runtime cannot run; use the vm runtime";
        return Err(Error::Invalid(why.into()));
    }
    draft.start_from(&Source::Template(format!("admin/{DOCKER_TEMPLATE}"))).await?;
    if draft.built.config.init != Init::Docker {
        let why = format!(
            "the operator's template {DOCKER_TEMPLATE} is not ortet's own; `ortet template install {DOCKER_TEMPLATE}` replaces it"
        );
        return Err(Error::Invalid(why));
    }
    draft
        .copy(Part::in_context(context, "/")?, &Target::plain(format!("{FOLDER}/"), Some("0:0")))
        .await?;
    draft.info("Reading the project");
    let mut argv = command(project);
    argv.extend(["config", "--format=json"].map(Into::into));
    let config = Command { argv, cwd: Some(FOLDER.into()), ..Command::default() };
    let mut output = [Vec::new(), Vec::new()];
    let keep = |stream, bytes: &[u8]| {
        let kept = &mut output[usize::from(stream == Stream::Stderr)];
        kept.extend(bytes.iter().take(MAX_OUTPUT_BYTES - kept.len()));
    };
    let exit = draft.agent().await?.run(config, keep).await?;
    let messages = String::from_utf8_lossy(&output[1]);
    if !exit.success() {
        let hint = match messages.is_empty() {
            true => exit.to_string(),
            false => format!("{:.2000}", messages.trim()),
        };
        return Err(Error::Invalid(format!(
            "Compose cannot read the project, whose folder is {FOLDER} here: {hint}"
        )));
    }
    messages.lines().for_each(|line| draft.warn(line));
    Model::parse(&output[0])
}

/// `numbers` has the position in `images` of each service's image.
async fn assemble(
    draft: &mut DraftDisk<'_>,
    project: &Project,
    model: &Model,
    images: Vec<Built>,
    numbers: &BTreeMap<String, usize>,
) -> Result<()> {
    let mut project = project.clone();
    for secret in model.build_secrets() {
        project.env.retain(|name, _| Some(name) != secret.environment.as_ref());
        if let Some(file) = secret.file.as_ref().filter(|file| model::in_project(file).is_ok()) {
            draft.erase(file).await?;
        }
    }
    let files = start::files(draft.job, &project, &images, numbers)?;
    draft.copy(files, &Target::plain(format!("{}/", start::FOLDER), Some("0:0"))).await?;
    let mut other = DraftDisk::new(draft.job, &draft.job.slots[1]);
    for (number, image) in images.into_iter().enumerate() {
        let path = start::image_folder(number);
        if number < MAX_DRIVES {
            draft.built.trusted &= image.trusted;
            draft.built.drives.push((path, image.disk));
        } else {
            other.built = image;
            draft
                .copy_from(&other, &["/".into()], Filter::default(), &Target::plain(path, None))
                .await?;
        }
    }
    Ok(())
}
