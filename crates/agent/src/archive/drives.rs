//! Archives that go onto attached drives. The other routes see only the root disk, without its
//! mounts.

use super::{Merge, Rules, unpack};
use crate::error::{Result, blocking};
use crate::web::{BodyReader, Request};

/// Applies a layer, whose whiteouts remove files.
pub async fn apply_layer(request: Request) -> Result<()> {
    receive(request, Rules::Layer).await
}

/// Copies an archive's entries to their absolute paths, with their own owners and modes.
pub async fn copy_in(request: Request) -> Result<()> {
    let merge =
        Merge { destination: "/".into(), top: None, owner: None, mode: None, keep_folders: false };
    receive(request, Rules::Merge(merge)).await
}

async fn receive(request: Request, rules: Rules) -> Result<()> {
    let mut tar = BodyReader::new(request.into_body());
    // A drive has its full size from the start, so there is no room to make.
    blocking(move || unpack(&mut tar, &rules, &mut |_| Ok(()))).await
}
