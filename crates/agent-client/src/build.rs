//! The calls that make a template's disk.
//!
//! Layers, copies and exports see the root disk itself: not `/dev`, `/proc`, `/sys`, the guest's
//! own `/etc/hosts` or anything else that is mounted on it. Links are resolved inside the image.

use http::Request;
use http_body_util::BodyExt;
use ortet_agent_proto::CONTROL_PORT;
use ortet_agent_proto::control::{Account, Workdir, route};

use crate::control::{json_request, read_failure, read_reply, stream_request};
use crate::{Agent, Body, BoxError, CopyIn, DatasetTar, Grow, Result, StepMount, socket};

impl Agent {
    /// Grows the root filesystem online, within its device, and gives its size in bytes.
    pub async fn grow_disk(&self, grow: Grow) -> Result<u64> {
        self.call(route::GROW, &grow).await
    }

    /// Applies an uncompressed OCI layer to the root filesystem, growing that as needed. It succeeds
    /// only once `tar` has been read to its end, so an error there (a wrong digest) fails the call.
    pub async fn apply_layer(&self, tar: Body) -> Result<()> {
        self.upload(Request::post(route::LAYER).body(tar)?).await
    }

    /// Merges an uncompressed tar into a folder of the root filesystem, growing that as needed.
    pub async fn copy_in(&self, tar: Body, copy: &CopyIn) -> Result<()> {
        self.upload(stream_request(route::COPY, copy)?.body(tar)?).await
    }

    /// Adds an uncompressed tar to the dataset that this builder makes, growing its disk as needed.
    pub async fn add_to_dataset(&self, tar: Body, kind: DatasetTar) -> Result<()> {
        self.upload(stream_request(route::DATASET_TAR, &kind)?.body(tar)?).await
    }

    /// Leaves only the dataset's files on the root disk. Seal it next, and never boot it again.
    pub async fn finish_dataset(&self) -> Result<()> {
        self.call(route::DATASET_FINISH, &()).await
    }

    /// Streams the tree at the absolute `path` as a tar, with hard links and extended attributes, or
    /// fails with [`Error::NotFound`](crate::Error::NotFound). A link at `path` itself is followed.
    /// Entries are named as `path` is, without its leading `/`; the root folder is `.`.
    ///
    /// The guest decides how long the tar is: bound it if you store it.
    pub async fn export(&self, path: &str) -> Result<Body> {
        let (response, _) =
            self.pool.send(CONTROL_PORT, json_request(route::EXPORT, &path)?).await?;
        if !response.status().is_success() {
            return Err(read_failure(response).await);
        }
        Ok(response.into_body().map_err(BoxError::from).boxed_unsync())
    }

    /// Makes the account `name`, with a group, a home and a shell, unless it exists or is a number.
    /// With `sudo`, the account may use `sudo` without a password, if that is ever installed.
    pub async fn ensure_user(&self, name: &str, sudo: bool) -> Result<()> {
        self.call(route::USER, &Account { name: name.into(), sudo }).await
    }

    /// Makes the folder at the absolute `path`. The folders that were missing belong to `user`.
    pub async fn make_workdir(&self, path: &str, user: &str) -> Result<()> {
        self.call(route::WORKDIR, &Workdir { path: path.into(), user: user.into() }).await
    }

    /// Takes away the mounts of the last call, and makes these.
    pub async fn set_step_mounts(&self, mounts: &[StepMount]) -> Result<()> {
        self.call(route::STEP_MOUNTS, &mounts).await
    }

    /// Overwrites and removes the file or folder at the absolute `path`, if there is one.
    pub async fn erase(&self, path: &str) -> Result<()> {
        self.call(route::ERASE, &path).await
    }

    pub(crate) async fn upload(&self, request: Request<Body>) -> Result<()> {
        let (response, connection) = self.pool.send(CONTROL_PORT, request).await?;
        let reply = read_reply(response).await;
        match reply {
            Ok(()) => self.pool.keep(connection),
            // The agent may refuse the archive early, and the rest then need not be sent.
            Err(_) => connection.with_stream(socket::break_off),
        }
        reply
    }
}
