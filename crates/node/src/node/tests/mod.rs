//! The lifecycle through all of a node's components, on the fake runtime.

mod aside;
mod lifecycle;
mod refusals;

use std::time::Duration;

use crate::model::snapshot::Snapshot;
use crate::runtime::fake::{Guest, Guests};
use crate::testing::{HOUR, Site, TEAM, blank_image, new_sandboxes, until};
use crate::{Blame, EventKind, Fork, Node, Result, RuntimeName, Shutdown, Wake};

/// One life of a node.
struct Server<'a> {
    node: &'a Node,
    guests: &'a Guests,
}

impl Site {
    /// Starts a server, and stops it after `test` with its sandboxes left as they are.
    fn serve<T>(&self, test: impl AsyncFnOnce(&Server<'_>) -> T) -> T {
        self.serve_until(Shutdown::LeaveSandboxes, test)
    }

    fn serve_until<T>(&self, end: Shutdown, test: impl AsyncFnOnce(&Server<'_>) -> T) -> T {
        self.with_node(end, async |node| test(&Server { node, guests: &self.guests }).await)
    }
}

impl Server<'_> {
    async fn launch(&self, from: Snapshot) -> Result<String> {
        Ok(self.node.sandboxes.launch(new_sandboxes(from)).await?.id.clone())
    }

    /// A sandbox that has 1 in its memory and 2 on its disk.
    async fn create(&self) -> String {
        let id = self.launch(blank_image()).await.unwrap();
        self.guest(&id).write((1, 2));
        id
    }

    fn guest(&self, id: &str) -> Guest {
        self.guests.of(id).expect("it has no guest")
    }

    async fn resume(&self, id: &str, disk_only: bool) -> Result<Guest> {
        let how = Wake { timeout: HOUR, must_be_paused: true, disk_only, ..Wake::default() };
        self.node.sandboxes.wake(TEAM, id, how).await.map(|_| self.guest(id))
    }

    async fn fork(&self, id: &str, disk_only: bool) -> Result<Guest> {
        let request = Fork { count: 1, disk_only, ..Fork::default() };
        let child = self.node.launcher.fork(TEAM, id, request, |_| {}).await?.remove(0)?;
        Ok(self.guest(&child.info.id))
    }

    /// Has a sandbox reach its deadline.
    async fn expire(&self, id: &str) {
        self.node.sandboxes.set_timeout(TEAM, id, Duration::ZERO).await.unwrap();
        self.until_at_rest(id).await;
    }

    async fn until_at_rest(&self, id: &str) {
        let sandboxes = &self.node.sandboxes;
        until("it is at rest", || sandboxes.get(TEAM, id).unwrap().is_at_rest()).await;
        // This captures nothing, and waits until the sandbox's task has done what it was doing.
        sandboxes.capture_if((TEAM, id), Default::default(), |_| Ok(false)).await.unwrap();
    }

    /// The events that no client asked for.
    async fn mishaps(&self, id: &str) -> Vec<(EventKind, Blame)> {
        let events = self.node.sandboxes.events(TEAM, id).await.unwrap().into_iter();
        events.filter(|it| it.blame != Blame::Client).map(|it| (it.kind, it.blame)).collect()
    }

    fn counted_as_running(&self) -> u64 {
        self.node.monitor.status().unwrap().running.sandboxes
    }
}
