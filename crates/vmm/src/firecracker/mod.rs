//! Firecracker, unpatched.
//!
//! A capture is a diff snapshot into the jail's tmpfs, where Firecracker's `fsync` costs nothing.
//! Taking one clears Firecracker's record of written pages, so the file is kept until the capture
//! is committed: Firecracker merges the next diff into it, and no page is lost.
//!
//! Free page reporting does not mark the pages that it drops. That is sound, since the guest
//! relies on nothing in them, and its next write to one is tracked as any other.

mod ahead;
pub(crate) mod api;
mod diff;
mod guest;
pub(crate) mod release;
mod remap;

use std::io;
use std::sync::Arc;

use async_trait::async_trait;
use http::Method;
use serde_json::{Value, json};
use tokio::net::UnixStream;
use tokio::sync::Mutex;

use self::ahead::Preparer;
pub(crate) use self::ahead::Reserved;
use self::diff::Diff;
pub(crate) use self::guest::boot_config;
use self::guest::rate_limiter;
use crate::error::Context;
use crate::error::blocking;
use crate::jail::{Command, Root, disk_name};
use crate::machine::{Backend, Driver, Start};
use crate::memory::Memory;
use crate::process::{CAPTURED_STATE, CONTROL_SOCKET, Handle, Process};
use crate::{Capture, Error, HeadStart, Pages, Result, VmSpec};

pub(crate) const PROGRAM: &str = "firecracker";
pub(crate) const MIN_VERSION: [u32; 3] = [1, 16, 1];

const CAPTURED_PAGES: &str = "run/pages";
/// To pause, to snapshot and to resume.
const REQUESTS_PER_CAPTURE: usize = 3;
/// RAM up to here is one mapping, and the rest is another.
const LOW_RAM_BYTES: u64 = 3 << 30;
/// Starts a capture's state, and ends with the version of what follows: one byte that says whether
/// a disk may have a rate limit, then Firecracker's own state.
pub(crate) const STATE_HEADER: &[u8] = b"ortet-firecracker\x01";

pub(crate) struct Firecracker;

/// Whether the captured machine may have had rate limits, and Firecracker's part of `state`.
fn split_state(state: &[u8]) -> Result<(bool, &[u8])> {
    match state.strip_prefix(STATE_HEADER) {
        Some([limited, rest @ ..]) => Ok((*limited != 0, rest)),
        _ => Err(Error::InvalidSpec("the device state is not Firecracker's".into())),
    }
}

#[async_trait]
impl Backend for Firecracker {
    fn command(&self, spec: &VmSpec, start: &Start, root: &Root) -> Result<Command> {
        let mut args = vec!["--api-sock".into(), format!("/{CONTROL_SOCKET}")];
        match start {
            Start::Boot(kernel_args) => {
                root.write("config", boot_config(spec, kernel_args).to_string().as_bytes())?;
                args.extend(["--config-file".into(), "/config".into()]);
            }
            Start::Restore(state) => drop(root.write("state", split_state(state)?.1)?),
        }
        Ok(Command { args, ..Command::default() })
    }

    async fn started(
        &self,
        vmm: &Process,
        spec: &VmSpec,
        start: &Start,
    ) -> Result<Box<dyn Driver>> {
        api::listening(vmm).await?;
        let limited = spec.disks.iter().any(|disk| disk.limit.is_some());
        let mut running = Running::new(vmm, spec.memory_bytes(), limited);
        match start {
            // This is answered once the configured machine runs.
            Start::Boot(_) => api::call(&running.vmm, Method::GET, "/", None).await?,
            Start::Restore(state) => running.load(spec, split_state(state)?.0).await?,
        }
        Ok(Box::new(running))
    }
}

/// Takes over a Firecracker that an earlier server started.
pub(crate) fn adopted(vmm: &Process, memory_bytes: u64) -> Box<dyn Driver> {
    Box::new(Running { tracking_incomplete: true, ..Running::new(vmm, memory_bytes, true) })
}

struct Running {
    vmm: Arc<Handle>,
    memory_bytes: u64,
    /// Whether a disk may have a rate limit.
    limited: bool,
    /// Whether an earlier server took diffs, so that the next one alone would not be enough.
    tracking_incomplete: bool,
    /// Locked by the thread that prepares a capture, which goes on if its caller gives up.
    preparer: Arc<Mutex<Preparer>>,
    /// Connections that were made ahead of a capture, each for one request.
    connections: Vec<UnixStream>,
}

impl Running {
    fn new(vmm: &Process, memory_bytes: u64, limited: bool) -> Self {
        let vmm = vmm.handle().clone();
        let preparer = Arc::new(Mutex::new(Preparer::new(vmm.clone(), memory_bytes)));
        let connections = Vec::new();
        Self { vmm, memory_bytes, limited, tracking_incomplete: false, preparer, connections }
    }

    async fn load(&mut self, spec: &VmSpec, was_limited: bool) -> Result<()> {
        let set_limits = was_limited || self.limited;
        let load = json!({
            "snapshot_path": "/state",
            "mem_backend": {"backend_type": "File", "backend_path": "/ram"},
            "track_dirty_pages": true,
            "resume_vm": !set_limits,
        });
        let remapped = remap::during_load(self.vmm.pid(), "/".into(), &spec.ram_map).await;
        api::call(&self.vmm, Method::PUT, "/snapshot/load", Some(load)).await?;
        remapped.await.doing("map the guest's RAM")?;
        if !set_limits {
            return Ok(());
        }
        for (slot, disk) in spec.disks.iter().enumerate() {
            let id = disk_name(slot);
            let update = json!({"drive_id": id, "rate_limiter": rate_limiter(disk)});
            api::call(&self.vmm, Method::PATCH, &format!("/drives/{id}"), Some(update)).await?;
        }
        self.resume().await
    }

    async fn call(&mut self, method: Method, path: &str, body: Value) -> Result<()> {
        match self.connections.pop() {
            Some(made) => api::call_over(async { Ok(made) }, method, path, Some(body)).await,
            None => api::call(&self.vmm, method, path, Some(body)).await,
        }
    }

    async fn set_state(&mut self, state: &str) -> Result<()> {
        self.call(Method::PATCH, "/vm", json!({"state": state})).await
    }
}

/// The mapping of the RAM image. A machine that booted has none.
fn find_memory(vmm: &Arc<Handle>, bytes: u64) -> io::Result<Option<Memory>> {
    let split = bytes.min(LOW_RAM_BYTES);
    Memory::find(vmm, [0..split, split..bytes].into_iter().filter(|part| !part.is_empty()))
}

#[async_trait]
impl Driver for Running {
    async fn pause(&mut self) -> Result<()> {
        self.set_state("Paused").await
    }

    /// What it prepares stays in the jail. A step that fails only leaves more to the pause.
    async fn copy_ahead(&mut self, mut so_far: HeadStart) -> Result<HeadStart> {
        let mut preparer = self.preparer.clone().lock_owned().await;
        let was_incomplete = self.tracking_incomplete;
        ((self.tracking_incomplete, so_far.reserved), _) = blocking(move || {
            let log = |error: &io::Error| tracing::debug!(%error, "cannot prepare a capture");
            let prepared = match was_incomplete {
                true => (!preparer.copy_all_written().inspect_err(log).unwrap_or(false), None),
                false => (false, preparer.reserve_pages().inspect_err(log).unwrap_or(None)),
            };
            let _ = preparer.sync_devices().inspect_err(log);
            // If nobody waits for these, the pages are freed before the next capture gets the lock.
            Ok((prepared, preparer))
        })
        .await?;
        while self.connections.len() < REQUESTS_PER_CAPTURE {
            self.connections.push(self.vmm.connect().await.doing("connect to Firecracker")?);
        }
        Ok(so_far)
    }

    async fn capture(&mut self, head_start: HeadStart) -> Result<Capture> {
        head_start.reserved.into_iter().for_each(Reserved::keep);
        // A copy that is still under way would put old pages over those of the diff.
        drop(self.preparer.lock().await);
        // What differs from the RAM image is then read from the process, or failing that, all is.
        let memory = match self.tracking_incomplete {
            true => {
                find_memory(&self.vmm, self.memory_bytes).doing("read Firecracker's mappings")?
            }
            false => None,
        };
        let create = json!({
            "snapshot_type": if self.tracking_incomplete && memory.is_none() { "Full" } else { "Diff" },
            "snapshot_path": format!("/{CAPTURED_STATE}"),
            "mem_file_path": format!("/{CAPTURED_PAGES}"),
        });
        self.call(Method::PUT, "/snapshot/create", create).await?;
        let state = [STATE_HEADER, &[self.limited.into()], &self.vmm.captured_state()?].concat();
        let pages = match memory {
            Some(memory) => {
                let copy = move || memory.copy(&memory.anonymous()?).map(Pages::new);
                blocking(move || copy().doing("copy the written pages")).await?
            }
            None => {
                let file = self.vmm.open_output(CAPTURED_PAGES);
                let diff = file.and_then(|file| Diff::new(file, self.memory_bytes));
                Pages::new(diff.doing("open the captured pages")?)
            }
        };
        Ok(Capture { state, pages })
    }

    fn commit(&mut self) {
        self.tracking_incomplete = false;
        // If the file cannot be removed, the next capture is merely larger.
        let file = self.vmm.locate(CAPTURED_PAGES);
        let _ = self.vmm.remove_output(CAPTURED_PAGES);
        // Closing the file's last descriptor frees its pages, which takes a while.
        if let Ok(runtime) = tokio::runtime::Handle::try_current() {
            runtime.spawn_blocking(move || drop(file));
        }
    }

    async fn resume(&mut self) -> Result<()> {
        self.set_state("Resumed").await
    }

    /// Firecracker measures the disk when it opens it again.
    async fn announce_root_size(&mut self, _: u64) -> Result<()> {
        let id = disk_name(0);
        let update = json!({"drive_id": id, "path_on_host": format!("/{id}")});
        api::call(&self.vmm, Method::PATCH, &format!("/drives/{id}"), Some(update)).await
    }
}
