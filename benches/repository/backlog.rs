//! Requests that wait for an object store which has gone silent.

use std::time::Duration;

use ortet_api::{NewSandbox, SandboxOptions, SnapshotRequest};
use tokio::task::JoinSet;

use crate::harness::{Fault, Guest, Image, Layer, Node, ObjectStore, Stop, in_time, noise, until};

/// As many as the restores that a node with two CPUs runs at once.
pub const UNCACHED_STARTS: usize = 4;
/// Long enough for a start to reach its first read from the store.
const TIME_TO_STALL: Duration = Duration::from_secs(2);

pub struct Backlog {
    /// Each gives whether it succeeded.
    snapshots: JoinSet<bool>,
    starts: JoinSet<bool>,
}

impl Backlog {
    /// Silences the store. Returns once `snapshots` snapshots of `source` have been captured and wait
    /// to be published, and four starts wait for templates of which `node` has no block.
    pub async fn build_up(
        store: &ObjectStore,
        node: &Node,
        source: &Guest,
        snapshots: usize,
    ) -> Self {
        let names: Vec<_> =
            (0..UNCACHED_STARTS).map(|number| format!("uncached{number}")).collect();
        let mut builder = Node::empty(&store.config()).await;
        for name in &names {
            let image = Image::busybox().layer(Layer::default().file("data", 0o644, noise(1)));
            builder.pull(&image, name).await;
            node.client().template(name).await.unwrap();
        }
        builder.stop(Stop::PauseSandboxes).await;

        store.traffic.set_fault(Some(Fault::Silence));
        let mut backlog = Self { snapshots: JoinSet::new(), starts: JoinSet::new() };
        for _ in 0..snapshots {
            let (client, id) = (node.client(), source.id().to_owned());
            let request = SnapshotRequest { name: None, memory: Some(false) };
            backlog.snapshots.spawn(async move { client.snapshot(&id, &request).await.is_ok() });
        }
        until("all snapshots are captured", async || {
            let events = source.events().await;
            events.iter().filter(|event| event.starts_with("snapshotted")).count() == snapshots
        })
        .await;
        for template_id in names {
            let (client, options) = (node.client(), SandboxOptions::default());
            let request = NewSandbox { template_id, options };
            backlog.starts.spawn(async move { client.create(&request).await.is_ok() });
        }
        tokio::time::sleep(TIME_TO_STALL).await;
        backlog
    }

    /// How many snapshots and how many starts have had no answer yet.
    pub fn waiting(&mut self) -> [usize; 2] {
        [&mut self.snapshots, &mut self.starts].map(|requests| {
            while requests.try_join_next().is_some() {}
            requests.len()
        })
    }

    /// Brings the store back, and gives how many of the waiting snapshots and starts then succeed.
    pub async fn work_off(self, store: &ObjectStore) -> [usize; 2] {
        store.traffic.set_fault(None);
        let all = async { tokio::join!(self.snapshots.join_all(), self.starts.join_all()) };
        let outcomes: [_; 2] = in_time("the waiting requests", all).await.into();
        outcomes.map(|outcomes| outcomes.into_iter().filter(|&succeeded| succeeded).count())
    }
}
