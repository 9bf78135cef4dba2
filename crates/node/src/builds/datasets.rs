//! Builds that make a version of a dataset.

use std::sync::Arc;

use ortet_image::{DatasetSource, Recipe, Source};

use super::Builds;
use crate::catalog::dataset_reference;
use crate::error::{Error, Result};
use crate::model::{BuildInfo, BuildPlan, DEFAULT_TAG, Head, NewBuild, TemplateInfo};

impl Builds {
    /// Adds a version to the dataset `name[:tag]`, as a build that waits for [`Self::start_build`].
    pub async fn new_dataset(
        self: &Arc<Self>,
        team: &str,
        new: NewBuild,
    ) -> Result<(TemplateInfo, BuildInfo)> {
        let own = dataset_reference(&new.name)?;
        // The bare name means the newest version, whatever other tag that has.
        self.add_build(team, own, NewBuild { tags: vec![DEFAULT_TAG.into()], ..new }).await
    }
}

/// What `plan` means for a build of this template or dataset.
pub(super) fn plan_for(head: &Head, plan: BuildPlan) -> Result<BuildPlan> {
    let is_only_a_recipe = plan == BuildPlan::from(plan.recipe.clone());
    match (head.dataset_name(), &plan.recipe) {
        (None, Recipe::Dataset(_)) => Err(Error::Invalid(
            "files are the source of a dataset, and this build is a template's".into(),
        )),
        (None, _) => Ok(plan),
        (Some(_), Recipe::Dataset(_)) if is_only_a_recipe => Ok(plan),
        (Some(_), Recipe::Pull(image @ (Source::Image { .. } | Source::Archive { .. })))
            if is_only_a_recipe =>
        {
            Ok(Recipe::Dataset(DatasetSource::Image(image.clone())).into())
        }
        (Some(_), _) => Err(Error::Invalid(
            "a dataset is made from one of files, pull and archive, and takes no other field"
                .into(),
        )),
    }
}
