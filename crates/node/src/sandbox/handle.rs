//! How everyone else reaches a sandbox: its request queue, and a view that never waits on it.

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::time::{Duration, Instant};

use futures_util::future::BoxFuture;
use ortet_net::{ConnectionLog, Denials};
use ortet_store::{Layers, Stack};
use parking_lot::Mutex;
use tokio::sync::{mpsc, oneshot, watch};

use super::actor::{Actor, Request};
use crate::error::{Error, Result};
use crate::machine::Link;
use crate::model::snapshot::Snapshot;
use crate::ownership::{PausedSandbox, Shown};
use crate::{Sample, SandboxInfo};

pub(crate) struct Handle {
    requests: mpsc::Sender<Request>,
    view: watch::Receiver<View>,
    pub(super) samples: Mutex<VecDeque<Sample>>,
    pub(super) sampling: tokio::sync::Mutex<()>,
    pub(super) attempts: Mutex<Attempts>,
    /// How many requests are on their way into the guest, and not yet counted as connections.
    wanted: AtomicUsize,
}

/// The attempts to set a sandbox aside.
#[derive(Clone, Copy)]
pub(super) struct Attempts {
    pub is_under_way: bool,
    pub last_at: Instant,
    /// The time from the last to the next, unless the sandbox is used meanwhile.
    pub retry_after: Duration,
    pub none_before: Instant,
}

/// Keeps a sandbox from being set aside, until it is dropped.
pub(super) struct Wanted<'a>(&'a AtomicUsize);

impl Drop for Wanted<'_> {
    fn drop(&mut self) {
        self.0.fetch_sub(1, SeqCst);
    }
}

pub(super) struct View {
    pub info: Arc<SandboxInfo>,
    pub access: Access,
    /// The layers that it keeps alive.
    pub stacks: Vec<Stack>,
    /// The one among those that holds its RAM, if the node has stored that for reasons of its own.
    pub uncharged: Option<Stack>,
    /// Its stored state, while it is paused.
    pub pause: Option<Arc<Snapshot>>,
    /// The log of its machine, or of the last one that it had.
    pub connections: Option<Arc<ConnectionLog>>,
}

pub(super) enum Access {
    Open(Arc<Link>),
    /// Its machine is there, and nothing in it runs.
    Frozen(Arc<Link>),
    /// It has no machine until it is needed. Its last one's network had refused this much.
    Aside(Denials),
    /// It is pausing or resuming.
    Changing,
    Closed,
}

impl View {
    fn link(&self) -> Option<Arc<Link>> {
        match &self.access {
            Access::Open(link) => Some(link.clone()),
            _ => None,
        }
    }
}

impl Handle {
    pub(super) fn new(requests: mpsc::Sender<Request>, view: watch::Receiver<View>) -> Self {
        let ((samples, sampling, wanted), now) = (Default::default(), Instant::now());
        let attempts = Attempts {
            is_under_way: false,
            last_at: now,
            retry_after: Duration::ZERO,
            none_before: now,
        };
        Self { requests, view, samples, sampling, attempts: attempts.into(), wanted }
    }

    pub(super) fn want(&self) -> Wanted<'_> {
        self.wanted.fetch_add(1, SeqCst);
        Wanted(&self.wanted)
    }

    pub(super) fn is_wanted(&self) -> bool {
        self.wanted.load(SeqCst) > 0
    }

    pub(crate) fn is_aside(&self) -> bool {
        matches!(self.view.borrow().access, Access::Aside(_))
    }

    /// What its network has refused, if it runs.
    pub(super) async fn denials(&self) -> Option<Denials> {
        let mut view = self.view.clone();
        let view = view.wait_for(|view| !matches!(view.access, Access::Changing)).await.ok()?;
        match &view.access {
            Access::Aside(denials) => Some(*denials),
            _ => view.link().map(|link| link.net.denials()),
        }
    }

    pub(crate) fn info(&self) -> Arc<SandboxInfo> {
        self.view.borrow().info.clone()
    }

    pub(super) fn connections(&self) -> Arc<ConnectionLog> {
        self.view.borrow().connections.clone().unwrap_or_default()
    }

    pub(super) fn shown(&self) -> Shown {
        let View { info, pause, .. } = &*self.view.borrow();
        let paused = |snapshot| Shown::Paused(PausedSandbox { info: info.clone(), snapshot });
        pause.clone().map_or(Shown::Running, paused)
    }

    pub(crate) fn stacks(&self) -> Vec<Stack> {
        let view = self.view.borrow();
        view.stacks.iter().chain(view.info.start_stacks()).cloned().collect()
    }

    /// Those that count against its team's quota.
    pub(super) fn charged_stacks(&self) -> Vec<Stack> {
        let (mut stacks, uncharged) = (self.stacks(), self.view.borrow().uncharged.clone());
        if let Some(uncharged) = uncharged.map(|stack| stack.record()) {
            stacks.retain(|stack| stack.record() != uncharged);
        }
        stacks
    }

    /// What its guest has written since its last capture.
    pub(crate) fn unsealed_bytes(&self) -> u64 {
        self.link_now().map_or(0, |link| link.entry.unsealed_bytes.load(Relaxed))
    }

    /// Names a layer that it needs, and that is missing.
    pub(super) fn missing_layer(&self, layers: &Layers) -> Option<String> {
        let view = self.view.borrow();
        view.stacks.iter().find_map(|stack| Some(layers.check_present(stack).err()?.to_string()))
    }

    /// The way into the guest if it runs, once a pause or resume under way has ended.
    pub(super) async fn link(&self) -> Option<Arc<Link>> {
        let mut view = self.view.clone();
        view.wait_for(|view| !matches!(view.access, Access::Changing)).await.ok()?.link()
    }

    /// The way into the guest if it runs or is frozen, and is not pausing.
    pub(super) fn link_now(&self) -> Option<Arc<Link>> {
        match &self.view.borrow().access {
            Access::Open(link) | Access::Frozen(link) => Some(link.clone()),
            _ => None,
        }
    }

    /// Has the sandbox's task pause it with `how`. Gives whether it was still running.
    pub(super) async fn pause_if_running(
        &self,
        how: impl for<'a> FnOnce(&'a mut Actor) -> BoxFuture<'a, Result<()>> + Send + 'static,
    ) -> Result<bool> {
        let paused = self.ask(move |actor| {
            Box::pin(async move {
                if actor.info.paused.is_some() {
                    return Ok(false);
                }
                how(actor).await.map(|()| true)
            })
        });
        paused.await.unwrap_or(Ok(false))
    }

    /// Has the sandbox's task do `work` in its turn. `None` if the task ended first.
    pub(super) async fn ask<T: Send + 'static>(
        &self,
        work: impl for<'a> FnOnce(&'a mut Actor) -> BoxFuture<'a, Result<T>> + Send + 'static,
    ) -> Option<Result<T, Error>> {
        let (reply, answer) = oneshot::channel();
        let asked_at = Instant::now();
        let request: Request = Box::new(move |actor| {
            actor.asked_at = asked_at;
            Box::pin(async move {
                // The caller may have gone away; the work is done all the same.
                let _ = reply.send(work(actor).await);
            })
        });
        self.requests.send(request).await.ok()?;
        answer.await.ok()
    }
}
