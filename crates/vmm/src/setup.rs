//! `ortet setup`: fetches the best VMM for this host.

use std::os::unix::fs::DirBuilderExt;

use crate::choose::{Download, decide};
use crate::error::Context;
use crate::error::blocking;
use crate::firecracker::release;
use crate::host::version_text;
use crate::{Backend, Config, Folders, Result};

/// Fetches Firecracker if this host can run it, and QEMU 10 if guests would run on an older QEMU.
/// Returns sentences that say what was done.
pub async fn setup(config: &Config, folders: &Folders) -> Result<String> {
    let firecracker = release::setup(config, &folders.data).await?;
    if config.backend == Backend::Firecracker {
        return Ok(firecracker);
    }
    let (config, folders) = (config.clone(), folders.clone());
    let decision = blocking(move || {
        // A node makes its data directory so, and the cache may be inside it.
        let mut private = std::fs::DirBuilder::new();
        private
            .recursive(true)
            .mode(0o700)
            .create(&folders.data)
            .doing("make the data directory")?;
        decide(&config, &folders, Download::IfMissing)
    });
    let decision = decision.await?;
    if decision.variant.firecracker {
        return Ok(firecracker);
    }
    let program = &decision.variant.program;
    let qemu = decision.outdated_warning().unwrap_or_else(|| {
        format!("QEMU {} is at {}", version_text(program.version), program.path.display())
    });
    Ok(format!("{firecracker}\n{qemu}."))
}
