//! Finds out which VMMs a node's records need, and gets those ready.

use std::path::Path;

use ortet_vmm::{Folders, Needs, Vmms};

use crate::Config;
use crate::db::{Db, Kind};
use crate::error::{Doing, Result, blocking};
use crate::records::{Record, SandboxRecord, StateRecord, TemplateRecord};
use crate::snapshot::Origin;

/// Opens the default VMM, and every other that a sandbox or a snapshot in `db` was made on.
pub(crate) async fn open_vmms(
    config: &Config,
    data_dir: &Path,
    db: &Db,
    has_repository: bool,
) -> Result<Vmms> {
    let sandboxes: Vec<SandboxRecord> = db.all(Kind::Sandbox)?;
    let templates: Vec<TemplateRecord> = db.all(Kind::Template)?;
    // A template's own RAM snapshots are left out, since they are made again on the default VMM.
    let builds = templates.iter().flat_map(|template| &template.builds);
    let images = builds.filter_map(|build| build.image.as_ref());
    // A fresh fork restores the state that its sandbox started from.
    let starts = sandboxes.iter().filter_map(|it| Some(&it.info.start.as_ref()?.snapshot));
    let snapshots = images.chain(starts).filter_map(|it| Some(it.memory.as_ref()?.origin.value()));
    let origins = sandboxes.iter().filter_map(origin_of).chain(snapshots);
    let made_on = origins.map(|origin| origin.vmm).collect();

    let needs = Needs { made_on, unknown_snapshots: has_repository };
    let (config, folders) = (config.vmm.clone(), Folders::new(data_dir, &config.guest));
    blocking(move || Vmms::open(&config, &folders, &needs).doing("find a VMM")).await
}

/// What a sandbox's RAM depends on, if it has any.
pub(crate) fn origin_of(sandbox: &SandboxRecord) -> Option<Origin> {
    match &sandbox.state {
        StateRecord::Running(machine) => Some(machine.origin.value()),
        StateRecord::Paused(snapshot) => Some(snapshot.memory.as_ref()?.origin.value()),
    }
}
