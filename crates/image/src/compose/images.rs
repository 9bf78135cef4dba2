//! Pulls or builds the images of a project's services, through the node's own cache.

use std::collections::BTreeMap;
use std::io::Read;
use std::path::Path;
use std::sync::Arc;

use futures_util::FutureExt;

use super::model::{Build, Model, Service, in_project};
use crate::archive::{IndexSize, Tarball};
use crate::dockerfile::LocalImages;
use crate::draft::DraftDisk;
use crate::error::{Error, Result, blocking};
use crate::oci::absolute;
use crate::{BuildError, Built, Dockerfile, Project, dockerfile};

/// For a Dockerfile, a `.dockerignore` or a secret.
const MAX_FILE_BYTES: u64 = 1 << 20;

/// Gives the distinct images, and the position among them of each service's.
pub(super) async fn make_all(
    draft: &mut DraftDisk<'_>,
    model: &Model,
    project: &Project,
    context: &Arc<Tarball>,
) -> Result<(Vec<Built>, BTreeMap<String, usize>), BuildError> {
    let (mut made, mut images, mut numbers) = (Vec::<&Service>::new(), Vec::new(), BTreeMap::new());
    let mut local = LocalImages::new();
    for (name, service) in model.dependencies_first() {
        // A service may run the image that another one builds.
        let builds_it = |it: &&Service| {
            service.build.is_none() && it.build.is_some() && it.image == service.image
        };
        let service = model.services.values().find(builds_it).unwrap_or(service);
        let is_same = |it: &&Service| (&it.build, &it.image) == (&service.build, &service.image);
        let number = made.iter().position(is_same).unwrap_or(made.len());
        if number == made.len() {
            draft.info(&format!("Making the image of the service {name}"));
            let outcome = match &service.build {
                Some(how) => build(draft, how, model, project, context, &local).await,
                None => {
                    let image = service.image.as_deref().unwrap_or_default();
                    draft
                        .job
                        .step(draft.enter_base(), dockerfile::start(draft, image, &local).boxed())
                        .await
                }
            };
            outcome.map_err(|error| error.about(format_args!("the service {name}")))?;
            let built_as = service.image.as_deref().filter(|_| service.build.is_some());
            let built_as = built_as.and_then(|image| crate::full_image_name(image).ok());
            local.extend(built_as.map(|image| (image, draft.built.clone())));
            made.push(service);
            images.push(draft.built.clone());
        }
        numbers.insert(name.clone(), number);
    }
    Ok((images, numbers))
}

async fn build(
    draft: &mut DraftDisk<'_>,
    how: &Build,
    model: &Model,
    project: &Project,
    context: &Arc<Tarball>,
    local: &LocalImages,
) -> Result<(), BuildError> {
    let file = dockerfile_of(how, model, project, context)?;
    let (whole, folder) = (context.clone(), in_project(&how.context)?.to_owned());
    let own = blocking(move || {
        let folder = whole.resolve(&folder).unwrap_or(folder);
        whole.select(&folder, |_| true, &mut IndexSize::default())
    });
    let force = draft.force;
    draft.force |= how.no_cache;
    dockerfile::build(draft, &file, Arc::new(own.await?), local).await?;
    draft.force = force;
    draft.built.config.labels.extend(how.labels.clone());
    Ok(())
}

fn dockerfile_of(
    how: &Build,
    model: &Model,
    project: &Project,
    context: &Tarball,
) -> Result<Dockerfile> {
    let bytes = |path: &str| read(context, in_project(path)?);
    let text = |path: &str| {
        let text = bytes(path)?.map(String::from_utf8).transpose();
        text.map_err(|_| Error::Invalid(format!("{path} is not UTF-8")))
    };
    let missing = |path: &str| Error::Invalid(format!("there is no file {path:.300}"));
    let path = absolute(&how.context, how.dockerfile.as_deref().unwrap_or("Dockerfile"));
    let mut file = Dockerfile {
        text: match &how.dockerfile_inline {
            Some(inline) => inline.clone(),
            None => text(&path)?.ok_or_else(|| missing(&path))?,
        },
        ignore: text(&format!("{path}.dockerignore"))?
            .or(text(&absolute(&how.context, ".dockerignore"))?),
        args: how
            .args
            .iter()
            .filter_map(|(name, value)| Some((name.clone(), value.clone()?)))
            .collect(),
        target: how.target.clone(),
        ..Dockerfile::default()
    };
    for secret in &how.secrets {
        let Some(content) = model.secrets.get(&secret.source) else { continue };
        let value = match (&content.file, &content.environment) {
            (Some(path), _) => Some(bytes(path)?.ok_or_else(|| missing(path))?),
            (None, name) => {
                name.as_ref().and_then(|it| project.env.get(it)).cloned().map(String::into_bytes)
            }
        };
        let id =
            secret.target.as_ref().unwrap_or(&secret.source).trim_start_matches("/run/secrets/");
        file.secrets.0.extend(value.map(|value| (id.into(), value)));
    }
    Ok(file)
}

fn read(context: &Tarball, path: &Path) -> Result<Option<Vec<u8>>> {
    let blob = context.resolve(path).and_then(|path| context.get(&path)?.blob().cloned());
    let Some(mut blob) = blob else { return Ok(None) };
    if blob.len() > MAX_FILE_BYTES {
        return Err(Error::Invalid(format!("{} is larger than 1 MiB", path.display())));
    }
    let mut content = Vec::new();
    blob.read_to_end(&mut content)?;
    Ok(Some(content))
}
