//! The routes of datasets.

use super::{Client, Result, call};
use crate::{CreatedBuild, Dataset, NewDataset};

impl Client {
    /// Makes a version of a dataset, as a build that waits for [`Client::start_build`].
    pub async fn new_dataset(&self, request: &NewDataset) -> Result<CreatedBuild> {
        call(self.post(&["datasets"], request)?).await
    }

    /// Lists every version of the team's datasets.
    pub async fn datasets(&self) -> Result<Vec<Dataset>> {
        call(self.get(&["datasets"])?).await
    }

    /// Deletes a dataset, or as `name:tag` or `name:version` one version of it.
    pub async fn delete_dataset(&self, reference: &str) -> Result<()> {
        self.delete(&["datasets", reference]).await
    }
}
