//! A machine's volumes. A container has their folders mounted in it. Any other guest mounts them
//! over NFS, from a server that is its alone and lasts as long as the machine.

use std::sync::Arc;

use ortet_agent_client::Error as AgentError;
use ortet_agent_proto::NFS_PORT;
use ortet_volumes::nfs::{self, Grant};
use ortet_volumes::{Store, Volume};

use super::{Launch, Machine, Machines, Purpose};
use crate::VolumeMount;
use crate::error::{Error, Result};
use crate::model::snapshot::Snapshot;
use crate::runtime::SharedFolder;

/// How much an error repeats of what the guest says.
const PROBLEM_CHARS: usize = 500;

impl Machines {
    pub(crate) fn volumes(&self) -> &Arc<Store> {
        &self.services.volumes
    }

    /// Finds a volume, even one that has been deleted since the sandbox was given it.
    async fn open_volume(&self, mount: &VolumeMount) -> Result<Volume> {
        let VolumeMount { id, name, .. } = mount.clone();
        match self.volumes().run(move |store| store.open(&id)).await {
            Err(ortet_volumes::Error::NotFound(_)) => Err(Error::Conflict(format!(
                "the sandbox mounts the volume {name:?}, which this node does not have; set \
                 volumes.dir to the same shared folder on every node"
            ))),
            opened => Ok(opened?),
        }
    }

    /// The volumes that a restore of `from` finds mounted. Refuses a launch that lacks one.
    pub(super) async fn folders_in_memory(
        &self,
        from: &Snapshot,
        launch: &Launch,
    ) -> Result<Vec<SharedFolder>> {
        // A VM that only has its disks flushed can do without them.
        if launch.purpose != Purpose::Disks {
            from.check_volumes(&launch.volumes)?;
        }
        let mut folders = Vec::new();
        for mount in from.volumes_in_memory().iter().filter(|it| launch.volumes.contains(it)) {
            let folder = self.open_volume(mount).await?.folder();
            folders.push(SharedFolder { folder, path: mount.path.clone() });
        }
        Ok(folders)
    }
}

impl Machine {
    /// Call this before the guest runs. A throwaway copy of a sandbox can change nothing, or it
    /// would do what the sandbox itself will do again.
    pub(super) fn serve_volumes(&mut self, all: &[VolumeMount], purpose: Purpose) -> Result<()> {
        if self.instance.mounts_folders() || all.is_empty() && self.layout.volumes.is_empty() {
            return Ok(());
        }
        let listener = self.link.net.listen_for_agent(NFS_PORT);
        let listener = listener.map_err(Error::of_network("serve the sandbox's volumes"))?;
        let volumes = all.iter().map(|mount| mount.id.clone()).collect();
        let grant = Grant { volumes, is_writable: purpose == Purpose::Sandbox };
        self.nfs = Some(nfs::Server::start(listener, self.machines.volumes().clone(), grant));
        Ok(())
    }

    /// A failure must not cost the sandbox. It gets a new server when it is next resumed.
    pub(super) fn serve_adopted_volumes(&mut self) {
        if let Err(error) = self.serve_volumes(&self.layout.volumes.clone(), Purpose::Sandbox) {
            tracing::warn!(vm = self.images.holder, %error);
        }
    }

    /// Mounts those of the launch's volumes that the guest does not have yet.
    pub(super) async fn mount_volumes(&mut self, launch: &Launch) -> Result<()> {
        let mut new = launch.volumes.clone();
        new.retain(|mount| !self.layout.volumes.contains(mount));
        for mount in &new {
            let volume = self.machines.open_volume(mount).await?;
            if self.instance.mounts_folders() {
                let folder = SharedFolder { folder: volume.folder(), path: mount.path.clone() };
                self.instance.mount_folder(folder).await?;
            } else {
                self.machines.volumes().run(move |_| nfs::check_servable(&volume)).await?;
            }
        }
        if self.nfs.is_some() && !launch.volumes.is_empty() {
            self.mount_over_nfs(&launch.volumes).await?;
        }
        self.layout.volumes.extend(new);
        Ok(())
    }

    async fn mount_over_nfs(&self, all: &[VolumeMount]) -> Result<()> {
        let for_agent = |VolumeMount { id, path, .. }| ortet_agent_client::VolumeMount { id, path };
        let all: Vec<_> = all.iter().cloned().map(for_agent).collect();
        let call = async {
            match self.agent().mount_volumes(&all).await {
                Err(AgentError::NotFound(_)) => Ok(None),
                answer => answer.map(Some),
            }
        };
        match self.ask("mount its volumes", call).await? {
            Some(None) => Ok(()),
            Some(Some(why)) => {
                Err(Error::Invalid(format!("the sandbox cannot have a volume: {why:.PROBLEM_CHARS$}")))
            }
            None => Err(Error::Conflict(
                "the snapshot's memory holds the guest agent of an earlier ortet, which cannot mount \
                 volumes. Start from a snapshot with memory set to false, which boots the current agent"
                    .into(),
            )),
        }
    }

    /// See [`nfs::Server::hold`].
    pub(super) async fn hold_volumes(&mut self) {
        if let Some(server) = &mut self.nfs {
            server.hold().await;
        }
    }

    pub(super) fn release_volumes(&mut self) {
        self.nfs.iter_mut().for_each(nfs::Server::release);
    }
}
