//! Drives a real scheduler and etcd with simulated nodes. `docs/cluster.md` has the method.

#[path = "../src/tests/harness.rs"]
mod harness;

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::{Duration, Instant};

use ortet_cluster::protocol::{self, Bind, Binding, BindingState, Change, Holdings, Place};
use ortet_cluster::{Client, Scheduler, SchedulerConfig, Secret, Strategy};
use parking_lot::Mutex;
use tokio::task::JoinSet;

const NODES: u16 = 1000;
const SANDBOXES: usize = 100_000;
const TEMPLATES: u32 = 2000;
/// How many templates fit in a node's cache.
const CACHED: usize = 32;
const SANDBOX_MIB: u32 = 128;
const CALLERS: usize = 256;

#[derive(Default)]
struct Node {
    sandboxes: u32,
    /// Sandboxes since the last heartbeat, each of which wants a CPU.
    starting: u32,
    /// Last used last.
    cached: VecDeque<u64>,
}

#[derive(Default)]
struct Fleet {
    nodes: Vec<Mutex<Node>>,
    next: AtomicUsize,
    hits: AtomicUsize,
    beats: AtomicUsize,
}

async fn send_heartbeats(fleet: Arc<Fleet>, client: Client, index: u16) {
    tokio::time::sleep(Duration::from_millis(2 * u64::from(index))).await;
    let mut known = 0;
    loop {
        let mut heartbeat = harness::heartbeat(index);
        {
            let node = &mut *fleet.nodes[usize::from(index)].lock();
            heartbeat.load.available_mib =
                heartbeat.load.memory_mib.saturating_sub(node.sandboxes * SANDBOX_MIB);
            heartbeat.load.runnable = std::mem::take(&mut node.starting);
            let mut holdings =
                Holdings { templates: node.cached.clone().into(), ..Holdings::default() };
            holdings.templates.sort_unstable();
            heartbeat.holdings = Some(holdings).filter(|holdings| holdings.digest() != known);
        }
        let reply = client.call(heartbeat).await.unwrap();
        known = reply.holdings;
        fleet.beats.fetch_add(1, Relaxed);
        tokio::time::sleep(Duration::from_millis(reply.interval_ms)).await;
    }
}

/// Does what a gateway and then a node do for a create, and gives how long each took.
async fn keep_placing(fleet: Arc<Fleet>, client: Client) -> Vec<Duration> {
    let mut times = Vec::new();
    while let number @ ..SANDBOXES = fleet.next.fetch_add(1, Relaxed) {
        // The template of rank n is asked for in proportion to 1/n.
        let rank = f64::from(TEMPLATES).powf(fastrand::Rng::with_seed(number as u64).f64());
        let (template, began) = (rank.floor().to_bits(), Instant::now());
        let place = Place { template: Some(template), ..Place::default() };
        let endpoint = client.call(place).await.unwrap().expect("every node takes work");
        {
            let node = &mut *fleet.nodes[endpoint.node[1..].parse::<usize>().unwrap()].lock();
            fleet.hits.fetch_add(node.cached.contains(&template).into(), Relaxed);
            node.cached.retain(|cached| *cached != template);
            node.cached.push_back(template);
            node.cached.drain(..node.cached.len().saturating_sub(CACHED));
            (node.sandboxes, node.starting) = (node.sandboxes + 1, node.starting + 1);
        }
        let binding = Binding {
            node: endpoint.node.clone(),
            team: "team".into(),
            state: BindingState::Running,
            vcpus: 2,
            memory_mib: 1024,
            class: Some("class".into()),
            runtime: None,
            moves: 0,
        };
        let changes =
            vec![Change { id: format!("i{number:020}"), binding: Some(binding), quota: None }];
        assert_eq!(client.call(Bind { node: endpoint.node, changes }).await.unwrap(), []);
        times.push(began.elapsed());
    }
    times
}

async fn measure(strategy: Strategy) {
    let mut etcd = harness::Etcd::new().expect("the benchmark needs etcd");
    etcd.start();
    let scheduler = harness::scheduler(SchedulerConfig { strategy, ..etcd.config() }).await;
    let nodes = (0..NODES).map(|_| Mutex::default()).collect();
    let (fleet, mut beats) = (Arc::new(Fleet { nodes, ..Fleet::default() }), JoinSet::new());
    let of_nodes = Client::new(std::slice::from_ref(&scheduler.url), &harness::secret()).unwrap();
    for index in 0..NODES {
        beats.spawn(send_heartbeats(fleet.clone(), of_nodes.clone(), index));
    }
    harness::until("all nodes send heartbeats", async || {
        fleet.beats.load(Relaxed) >= 2 * usize::from(NODES)
    })
    .await;

    let began = Instant::now();
    let callers = (0..CALLERS).map(|_| keep_placing(fleet.clone(), scheduler.client.clone()));
    let mut times = callers.collect::<JoinSet<_>>().join_all().await.concat();
    let seconds = began.elapsed().as_secs_f64();
    assert!(beats.try_join_next().is_none(), "a heartbeat failed");
    beats.shutdown().await;

    // A scheduler that starts now finds them all in etcd.
    let (fresh, mut bound) = (harness::scheduler(etcd.config()).await, 0);
    for index in 0..NODES {
        let audit = protocol::Audit { node: format!("n{index}"), digest: 0 };
        bound += fresh.client.call(audit).await.unwrap().map_or(0, |all| all.len());
    }
    assert_eq!(bound, SANDBOXES);

    times.sort_unstable();
    let counts = || fleet.nodes.iter().map(|node| node.lock().sandboxes);
    println!(
        "| {strategy:?} | {:.0} | {} | {} | {} to {} | {:.0}% |",
        SANDBOXES as f64 / seconds,
        times[SANDBOXES / 2].as_millis(),
        times[SANDBOXES * 99 / 100].as_millis(),
        counts().min().unwrap(),
        counts().max().unwrap(),
        100.0 * fleet.hits.load(Relaxed) as f64 / SANDBOXES as f64,
    );
}

#[tokio::main]
async fn main() {
    println!(
        "| Strategy | Placements a second | p50 ms | p99 ms | Sandboxes on a node | Cache hits |"
    );
    println!("|---|---|---|---|---|---|");
    for strategy in [Strategy::Balanced, Strategy::RoundRobin, Strategy::Random] {
        measure(strategy).await;
    }
}
