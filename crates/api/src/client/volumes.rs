//! The routes that make, list and delete volumes.

use super::{Client, Result, call};
use crate::{NewVolume, Volume, VolumeAndToken};

impl Client {
    /// Makes an empty volume.
    pub async fn create_volume(&self, request: &NewVolume) -> Result<VolumeAndToken> {
        call(self.post(&["volumes"], request)?).await
    }

    /// Lists the team's volumes.
    pub async fn volumes(&self) -> Result<Vec<Volume>> {
        call(self.get(&["volumes"])?).await
    }

    /// Deletes a volume, with its files.
    pub async fn delete_volume(&self, id: &str) -> Result<()> {
        self.delete(&["volumes", id]).await
    }
}
