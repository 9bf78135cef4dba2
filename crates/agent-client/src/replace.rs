//! The calls that replace paths in a running guest.

use std::ffi::OsString;
use std::os::unix::ffi::OsStringExt;
use std::path::PathBuf;

use http::Request;
use http_body_util::{BodyExt, Limited};
use ortet_agent_proto::ENVD_PORT;
use ortet_agent_proto::control::route;

use crate::{Agent, Body, CopyIn, Error, Result};

const MAX_MOUNT_TABLE_BYTES: usize = 4 << 20;

/// Where an archive's paths are.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Disks {
    /// On the root disk, beneath whatever is mounted on it.
    Root,
    /// On attached drives.
    Drives,
}

impl Agent {
    /// Applies a layer of whiteouts.
    pub async fn remove_from(&self, disks: Disks, layer: Body) -> Result<()> {
        match disks {
            Disks::Root => self.apply_layer(layer).await,
            Disks::Drives => self.upload_to_drives(route::DRIVE_LAYER, layer).await,
        }
    }

    /// Copies an archive's entries to their absolute paths, with their own owners and modes.
    pub async fn copy_to(&self, disks: Disks, tar: Body) -> Result<()> {
        match disks {
            Disks::Root => {
                self.copy_in(tar, &CopyIn { destination: "/".into(), ..CopyIn::default() }).await
            }
            Disks::Drives => self.upload_to_drives(route::DRIVE_COPY, tar).await,
        }
    }

    async fn upload_to_drives(&self, route: &str, tar: Body) -> Result<()> {
        match self.upload(Request::post(route).body(tar)?).await {
            // An agent of version 1 does not have the route.
            Err(Error::NotFound(_)) if self.version == 1 => Err(Error::Refused(
                "its agent is too old to write to attached drives; make the snapshot again".into(),
            )),
            uploaded => uploaded,
        }
    }

    /// Every path at which something is mounted.
    pub async fn mount_points(&self) -> Result<Vec<PathBuf>> {
        let request = Request::get("/files?path=/proc/1/mounts&username=0");
        let (response, _) = self.pool.send(ENVD_PORT, request.body(Body::default())?).await?;
        if !response.status().is_success() {
            return Err(Error::Reply(format!("{} for its mount table", response.status())));
        }
        let table = Limited::new(response.into_body(), MAX_MOUNT_TABLE_BYTES).collect().await;
        let table = table.map_err(|error| Error::transport(&*error))?.to_bytes();
        let lines = table.split(|byte| *byte == b'\n');
        Ok(lines.filter_map(|line| line.split(|byte| *byte == b' ').nth(1)).map(unescape).collect())
    }
}

/// The kernel writes white space and backslashes as a backslash and three octal digits.
fn unescape(field: &[u8]) -> PathBuf {
    let mut parts = field.split(|byte| *byte == b'\\');
    let mut path = parts.next().unwrap_or_default().to_vec();
    for (digits, rest) in parts.filter_map(|part| part.split_at_checked(3)) {
        path.extend(str::from_utf8(digits).ok().and_then(|it| u8::from_str_radix(it, 8).ok()));
        path.extend(rest);
    }
    OsString::from_vec(path).into()
}
