//! Where commands and file operations go: to the guest itself, under its systemd, or into the
//! container of a Compose service.
//!
//! The agent stays outside, where nothing in a place can see or end it. One of its threads enters
//! a place for the length of one operation.

mod docker;
mod systemd;

use std::cell::{Cell, OnceCell, RefCell};
use std::collections::HashMap;
use std::sync::Arc;

use ortet_agent_proto::control::{HOST_SERVICE, System};
use tokio::sync::Mutex;

use crate::error::{Code, Context, Result, blocking, on_file};
use crate::place::Place;
use crate::system::{Isolation, mounts};

/// The name of the place that systemd runs in.
const SYSTEMD: &str = "@systemd";

#[derive(Clone, Copy, PartialEq)]
pub enum Purpose {
    Command,
    /// A place's files can be read after its processes have ended.
    Files,
}

pub struct Places {
    isolation: Isolation,
    default: OnceCell<String>,
    known: RefCell<HashMap<String, Arc<Place>>>,
    /// Keeps two requests from booting systemd twice.
    opening: Mutex<()>,
    /// The guest itself then takes its place, so that removing systemd is no way to avoid grading.
    systemd_is_broken: Cell<bool>,
}

impl Places {
    pub fn new(isolation: Isolation) -> Self {
        Self {
            isolation,
            default: OnceCell::new(),
            known: RefCell::default(),
            opening: Mutex::new(()),
            systemd_is_broken: Cell::new(false),
        }
    }

    /// Gives whether this was the first call, which is the only one that counts.
    pub fn set_default(&self, system: &System) -> bool {
        let name = match system {
            System::Plain => HOST_SERVICE,
            System::Systemd => SYSTEMD,
            System::Service(name) => name,
        };
        self.default.set(name.into()).is_ok()
    }

    /// The name of the place that a request means.
    pub fn name<'a>(&'a self, asked: Option<&'a str>) -> &'a str {
        asked.or(self.default.get().map(String::as_str)).unwrap_or(HOST_SERVICE)
    }

    /// Repeats the mount at `path` under a systemd that runs already, and so has mounts of its own.
    pub async fn show_to_systemd(&self, path: String) -> Result<()> {
        let Some(place) = self.known.borrow().get(SYSTEMD).cloned() else { return Ok(()) };
        blocking(move || {
            let mount = mounts::copy_of(&path)?;
            let _inside = place.enter_files()?;
            let folder = std::fs::create_dir_all(&path).and_then(|()| std::fs::canonicalize(&path));
            mounts::attach(&mount, &folder.doing(on_file("create", &path))?.to_string_lossy())
        })
        .await
    }

    /// `None` stands for the guest itself.
    pub async fn find(&self, name: &str, purpose: Purpose) -> Result<Option<Arc<Place>>> {
        if name == HOST_SERVICE || name == SYSTEMD && self.systemd_is_broken.get() {
            return Ok(None);
        }
        let known = || self.known.borrow().get(name).cloned();
        if let Some(place) = known().filter(|place| place.is_running()) {
            return Ok(Some(place));
        }
        let Isolation::Machine(cgroups) = self.isolation.clone() else {
            let why = format!("there is no service {name:?}: the process runtime has no Docker");
            return Err(Code::FailedPrecondition.error(why));
        };
        let _turn = self.opening.lock().await;
        let is_systemd = name == SYSTEMD && self.name(None) == SYSTEMD;
        let ended = known().filter(|_| purpose == Purpose::Files);
        if let Some(place) = known().filter(|it| it.is_running() || is_systemd && ended.is_some()) {
            return Ok(Some(place));
        }
        let service = name.to_owned();
        let opened = blocking(move || match is_systemd {
            true => systemd::boot(&cgroups),
            false => docker::open(&service),
        });
        let place = match opened.await {
            Ok(place) => Arc::new(place),
            Err(error) if is_systemd => {
                error.report();
                self.systemd_is_broken.set(true);
                return Ok(None);
            }
            Err(error) => ended.ok_or(error)?,
        };
        self.known.borrow_mut().insert(name.into(), place.clone());
        Ok(Some(place))
    }
}
