//! Requests about datasets, each of which the catalog holds as a template.

use super::Templates;
use crate::catalog::{OwnName, dataset_reference, shortened};
use crate::error::{Error, Result};
use crate::model::snapshot::Mount;
use crate::model::{
    BuildState, DEFAULT_TAG, DatasetDrive, DatasetInfo, DatasetMount, DatasetVersion, MAX_DATASETS,
};

/// The reference to the template that holds one of the team's datasets.
fn template_reference(team: &str, dataset: &str) -> Result<String> {
    let OwnName { name, tag } = dataset_reference(dataset)?;
    Ok(tag.map_or_else(|| format!("{team}/{name}"), |tag| format!("{team}/{name}:{tag}")))
}

fn no_dataset(reference: &str) -> Error {
    let reference = shortened(reference);
    Error::NotFound(format!("dataset {reference:?} was not found; `ortet dataset ls` lists them"))
}

/// For `map_err`, where the catalog would speak of a template.
fn as_dataset(reference: &str) -> impl FnOnce(Error) -> Error {
    move |error| if let Error::NotFound(_) = error { no_dataset(reference) } else { error }
}

impl Templates {
    /// The finished versions of the team's datasets, by name, and each one's newest first.
    pub async fn datasets(&self, team: &str) -> Result<Vec<DatasetInfo>> {
        self.prepare_list().await?;
        let mut all = Vec::new();
        for template in self.catalog.listed(|owner| owner == team) {
            let Some(name) = template.head.dataset_name() else { continue };
            let ready = template.builds.iter().filter(|it| it.info.state == BuildState::Ready);
            all.extend(ready.map(|build| DatasetInfo {
                name: name.into(),
                version: build.info.id,
                tags: build.info.tags.clone(),
                created_at: build.info.created_at,
                stored_bytes: build.layers().map(|layer| layer.bytes).sum(),
            }));
        }
        all.sort_by(|a, b| a.name.cmp(&b.name).then(b.created_at.cmp(&a.created_at)));
        Ok(all)
    }

    /// Deletes a dataset, or with a tag or a version only that version. Sandboxes and snapshots
    /// keep the layers that they use.
    pub async fn delete_dataset(&self, team: &str, reference: &str) -> Result<()> {
        self.delete(team, &template_reference(team, reference)?)
            .await
            .map_err(as_dataset(reference))
    }

    /// The disks of the team's datasets that a create asks for.
    pub(crate) async fn dataset_drives(
        &self,
        team: &str,
        wanted: &[DatasetMount],
    ) -> Result<Vec<DatasetDrive>> {
        if wanted.len() > MAX_DATASETS {
            let count = wanted.len();
            return Err(Error::Invalid(format!("{count} datasets; the limit is {MAX_DATASETS}")));
        }
        let mut drives = Vec::new();
        for mount in wanted {
            drives.push(self.dataset_drive(team, mount).await?);
        }
        Ok(drives)
    }

    pub(crate) async fn dataset_drive(
        &self,
        team: &str,
        wanted: &DatasetMount,
    ) -> Result<DatasetDrive> {
        let DatasetMount { reference, path, writable } = wanted;
        let found = self.found(team, &template_reference(team, reference)?).await;
        let (template, tag) = found.map_err(as_dataset(reference))?;
        let build = template.find(tag.as_deref().unwrap_or(DEFAULT_TAG));
        // A version that is still being made has no disk.
        let ready = build.and_then(|build| Some((build.info.id, build.image.as_ref()?)));
        let (version, image) = ready.ok_or_else(|| no_dataset(reference))?;
        // The sandbox's layout does not say so for each disk, and the host's kernel may mount it.
        if !image.layout.trusted {
            return Err(Error::Platform(format!("dataset {reference:?} has an untrusted disk")));
        }
        let (head, name) = (&template.head, template.head.dataset_name().unwrap_or_default());
        let dataset = DatasetVersion { template_id: head.id.clone(), name: name.into(), version };
        let mount = Mount { path: path.clone(), read_only: !writable, dataset: Some(dataset) };
        Ok((mount, image.disks[0].clone()))
    }
}
