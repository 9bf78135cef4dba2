//! Lets a snapshot leave the node: pushed to a registry, or as a file.
//!
//! A disk's layers also hold what was deleted or overwritten. So a disk leaves as its files: either as
//! a tar, or copied to a new filesystem. Only with its RAM does it leave block for block, because
//! the guest's kernel knows where each file is.
//!
//! An exported snapshot is a tar of [`SUMS`], [`DESCRIPTION`] and [`layer_name`]s, in that order.

use std::io::Seek;
use std::sync::Arc;

use futures_util::StreamExt;
use ortet_image::{Credentials, Pushed};
use ortet_store::{Digest, Stack};

use super::SnapshotTransfers;
use crate::builds::{Ready, TeamWorkshop};
use crate::download::Spooled;
use crate::error::{Context, Error, Result, blocking};
use crate::machine::Launch;
use crate::meters::Operation;
use crate::model::SourceSettings;
use crate::model::snapshot::Snapshot;
use crate::records::{ExportRecord, Record, Versioned};
use crate::{Download, RuntimeName};

/// The SHA-256 of each other file, as `sha256sum` writes it.
pub(super) const SUMS: &str = "SHA256SUMS";
pub(super) const DESCRIPTION: &str = "snapshot.json";

/// The one overlaybd layer of the stack with this index among [`Snapshot::stacks`].
pub(super) fn layer_name(index: usize) -> String {
    format!("layers/{index}")
}

/// What a snapshot is exported as.
#[derive(Clone, Debug)]
pub enum Export {
    /// A file that a node can import. If it has RAM, `memory` must say whether that goes too.
    Snapshot {
        /// Whether its RAM goes, with all that its sandbox knew.
        memory: Option<bool>,
    },
    /// An archive of a plain OCI image with this name.
    Image(String),
}

impl SnapshotTransfers {
    /// Writes the files of a template or snapshot to a registry, as the overlaybd image `image`.
    /// A registry may trust the node's address, so only the operator can push to any registry.
    pub async fn push(
        &self,
        team: &str,
        reference: &str,
        image: &str,
        login: Option<Credentials>,
        is_admin: bool,
    ) -> Result<Pushed> {
        ortet_image::check_new_image_name(image)?;
        let _turn = if is_admin {
            self.templates.found(team, reference).await?;
            None
        } else if self.builds.builder.may_push(team, image) {
            self.templates.changeable(team, reference).await?;
            Some(self.turns.transfer(team).await?)
        } else {
            return Err(Error::Forbidden(format!(
                "only the admin key can push to {image}, unless the node's \
                 image.teams.{team}.push lists that place"
            )));
        };
        let ready = self.builds.ready_build(team, reference).await?;
        check_is_one_image(&ready)?;
        let mut built = self.disks_of(&ready).await?.into_root();
        built.disk = self.repack(team, &ready, &built.disk, false).await?;
        Ok(self.builds.builder.push(team, &built, image, login.as_ref()).await?)
    }

    /// One of the team's own templates or snapshots, as a tar.
    pub async fn export(&self, team: &str, reference: &str, what: Export) -> Result<Download> {
        self.templates.changeable(team, reference).await?;
        let turn = self.turns.transfer(team).await?;
        let ready = self.builds.ready_build(team, reference).await?;
        let Download { bytes, body } = match what {
            Export::Image(name) => self.export_image(&ready, &name).await?,
            Export::Snapshot { memory } => {
                self.export_snapshot(team, reference, &ready, memory).await?
            }
        };
        // The turn lasts as long as the files that wait for the client.
        let body = body.inspect(move |_| _ = &turn).boxed();
        Ok(Download { bytes, body })
    }

    async fn export_snapshot(
        &self,
        team: &str,
        reference: &str,
        ready: &Ready,
        memory: Option<bool>,
    ) -> Result<Download> {
        let mut source = ready.build().source.clone().map(SourceSettings::for_a_file);
        let mut snapshot = match (memory, ready.image().memory.is_some()) {
            // CRIU restores as the host's root, so no node takes such memory from a file.
            (None | Some(true), true) if ready.image().layout.runtime == RuntimeName::Process => {
                return Err(Error::Invalid(format!(
                    "{reference:?} has the memory of a sandbox on the process runtime, which cannot \
                     be exported. Set memory to false (--disk-only) to export its files"
                )));
            }
            (None, true) => {
                return Err(Error::Invalid(format!(
                    "{reference:?} has its sandbox's memory, which holds the processes, and also \
                     its envVars and perhaps deleted files. Set memory to true (--with-memory) to \
                     export all that, or to false (--disk-only) for the files alone"
                )));
            }
            (Some(true), false) => {
                return Err(Error::Invalid(format!("memory is true, and {reference:?} has none")));
            }
            (Some(true), true) => ready.image().clone(),
            _ => {
                let egress = source.unwrap_or_default().egress;
                source = Some(SourceSettings { egress, ..SourceSettings::default() });
                let mut snapshot = self.disks_of(ready).await?;
                snapshot.layout.volumes.clear();
                let drives = snapshot.layout.mounts.iter().map(|mount| mount.dataset.is_some());
                let are_datasets = Vec::from_iter([false].into_iter().chain(drives));
                for (disk, is_dataset) in snapshot.disks.iter_mut().zip(are_datasets) {
                    *disk = self.repack(team, ready, disk, is_dataset).await?;
                }
                snapshot
            }
        };
        // No importer believes a file about trust, so it is a VM's wherever it goes.
        (snapshot.layout.runtime, snapshot.layout.trusted) = (RuntimeName::Vm, false);
        let mut files = Vec::new();
        for (index, stack) in snapshot.stacks().enumerate() {
            files.push((layer_name(index), self.flatten(stack).await?));
        }
        let mut record = ExportRecord {
            snapshot: snapshot.record(),
            startup: Record::of(&ready.build().startup),
            source: Record::of(&source),
        };
        record.snapshot.stacks_mut().for_each(|stack| stack.layers.clear());
        let description = serde_json::to_string(&Versioned(record)).doing("describe a snapshot")?;
        let mut sums = format!("{}  {DESCRIPTION}\n", Digest::of(&description));
        sums.extend(files.iter().map(|(name, file)| format!("{}  {name}\n", file.digest)));
        Download::tar(vec![(SUMS.into(), sums), (DESCRIPTION.into(), description)], files)
    }

    async fn export_image(&self, ready: &Ready, name: &str) -> Result<Download> {
        ortet_image::check_new_image_name(name)?;
        check_is_one_image(ready)?;
        let Snapshot { disks, layout, .. } = self.disks_of(ready).await?;
        let mut stopwatch = self.meters.stopwatch(Operation::Export);
        let layer = self.disk_readers.files_of(&disks[0]).await?;
        stopwatch.lap("read");
        let texts =
            ortet_image::archive_documents(name, &layout.config, (layer.digest, layer.bytes))?;
        Download::tar(texts, vec![(ortet_image::blob_path(layer.digest), layer)])
    }

    /// A build without its RAM, but with the files that were only there.
    async fn disks_of(&self, ready: &Ready) -> Result<Snapshot> {
        let image = ready.image().clone().files_only();
        image.check_present(&self.layers)?;
        image.memory.iter().try_for_each(|memory| self.machines.check_can_restore(memory))?;
        let launch =
            Launch { operation: Operation::Export, ..Launch::builder(&ready.template.head.id) };
        let _turn = self.builds.turns.acquire().await;
        let (mut disks, is_whole) = self.machines.flush_disks(image, launch).await?;
        if !is_whole {
            let why = "the snapshot's guest did not flush its disk, so files would be missing";
            return Err(Error::Conflict(why.into()));
        }
        if ready.build().has_env_vars_in_its_image() {
            disks.layout.config.env.retain(|name, _| name == "PATH");
        }
        Ok(disks)
    }

    /// A new disk with the same files as this one of the build's, and nothing else.
    async fn repack(
        &self,
        team: &str,
        ready: &Ready,
        disk: &Stack,
        is_dataset: bool,
    ) -> Result<Stack> {
        let runtime = self.capacity.runtimes.choose(team, ready.build().info.default_runtime())?;
        let mut stopwatch = self.meters.stopwatch(Operation::Export);
        let files = self.disk_readers.files_of(disk).await?;
        stopwatch.lap("read");
        self.capacity.disk.check_room(files.bytes)?;
        let workshop = Arc::new(TeamWorkshop::new(
            &self.builds,
            team,
            "",
            self.capacity.default_size(),
            runtime,
        ));
        let builder = &self.builds.builder;
        let made = builder.disk_of_files(team, files.file, disk.size, is_dataset, workshop.clone());
        let made =
            self.lifetime.stopping.run_until_cancelled(made).await.ok_or(Error::ShuttingDown)?;
        stopwatch.lap("repack");
        made.map_err(|error| workshop.explain(error))
    }

    /// A stack as one compressed layer.
    async fn flatten(&self, stack: &Stack) -> Result<Spooled> {
        const WHAT: &str = "pack a snapshot's layers";
        // The merged layer, its compressed form, and that in its wrapper.
        self.capacity.disk.check_room(3 * stack.stored_bytes())?;
        let mut stopwatch = self.meters.stopwatch(Operation::Export);
        let (layers, stack) = (self.layers.clone(), stack.clone());
        blocking(move || {
            let merged = layers.merge(&stack.record().layers).doing(WHAT)?;
            let (mut file, digest, bytes) = layers.export(&merged).doing(WHAT)?;
            file.rewind().doing(WHAT)?;
            stopwatch.lap("pack");
            Ok(Spooled { file, digest, bytes })
        })
        .await
    }
}

fn check_is_one_image(ready: &Ready) -> Result<()> {
    if ready.image().layout.config.init == ortet_image::Init::Compose {
        return Err(Error::Invalid(
            "a Compose project is not one image; use `ortet snapshot export`".into(),
        ));
    }
    Ok(())
}
