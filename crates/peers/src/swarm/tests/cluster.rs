//! Nodes with real endpoints and a repository, in a network namespace that has only loopback.

use std::net::Ipv4Addr;
use std::ops::Range;
use std::path::PathBuf;
use std::process::Command;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::Duration;

use bytes::Bytes;
use nix::sched::{CloneFlags, unshare};
use ortet_store::{
    Config, Images, Kind, Layers, Peers, Provider, Repository, SharedBlob, Stack, StackRecord,
};
use parking_lot::Mutex;
use tempfile::TempDir;
use tokio::runtime::{Builder, Handle, Runtime};

use crate::{Holder, Options, PeerDirectory, Swarm};

pub const SECRET: &str = "the cluster's secret";
/// Long enough for any load of the test's host.
const LONG_TIMEOUT: Duration = Duration::from_secs(120);

#[derive(Default)]
pub struct Directory {
    pub holders: Mutex<Vec<Holder>>,
    pub questions: AtomicUsize,
}

#[async_trait::async_trait]
impl PeerDirectory for Directory {
    async fn holders(&self, _: &[u64]) -> Vec<Holder> {
        self.questions.fetch_add(1, Relaxed);
        self.holders.lock().clone()
    }
}

pub struct Cluster {
    pub runtime: Runtime,
    pub directory: Arc<Directory>,
    /// The template's.
    pub content: Vec<u8>,
    pub dir: TempDir,
    config: Config,
}

pub struct Node {
    pub swarm: Swarm,
    /// Reads as the storage daemon does.
    pub images: Images,
    pub repository: Repository,
    pub layers: Layers,
    pub cache: PathBuf,
    /// The template.
    pub stack: Stack,
}

struct Blocking(Handle, Swarm);

impl Peers for Blocking {
    fn read(&self, blob: SharedBlob, chunks: Range<u64>) -> Vec<Option<Bytes>> {
        self.0.block_on(self.1.read(blob, chunks))
    }
}

pub fn runtime() -> Runtime {
    Builder::new_multi_thread().worker_threads(1).enable_all().build().unwrap()
}

impl Cluster {
    /// A cluster, and the node that has built and published its template of two layers.
    pub fn new() -> (Self, Node) {
        unshare(CloneFlags::CLONE_NEWNET).expect("these tests need root");
        assert!(Command::new("ip").args(["link", "set", "lo", "up"]).status().unwrap().success());
        let (dir, mut config) = (TempDir::new().unwrap(), Config::default());
        config.backend.posix_fs.snapshot_store = Some(dir.path().join("repository"));
        // Some blocks compress and some do not, so blocks and chunks do not line up.
        let mut content = vec![7; 4 << 20];
        let mut random = fastrand::Rng::with_seed(1);
        content.chunks_mut(70_000).for_each(|part| random.fill(&mut part[20_000..]));
        let cluster = Self { runtime: runtime(), directory: Arc::default(), content, dir, config };

        let mut builder = cluster.join("builder");
        let size = cluster.content.len() as u64;
        builder.stack.size = size;
        for (offset, part) in [(0, &cluster.content[..8192]), (8192, &cluster.content[8192..])] {
            let mut layer = builder.layers.create(size).unwrap();
            layer.write(offset, part).unwrap();
            builder.stack.layers.push(layer.finish().unwrap());
        }
        let (record, stacks) = (builder.stack.record(), [builder.stack.clone()]);
        builder.repository.put(Kind::Template, "t", None, &record, &stacks, None).unwrap();
        (cluster, builder)
    }

    pub fn join(&self, name: &str) -> Node {
        self.join_with(name, &self.runtime, |_| {})
    }

    pub fn join_with(&self, name: &str, runtime: &Runtime, change: fn(&mut Options)) -> Node {
        let home = self.dir.path().join(name);
        let (layers, cache) = (Layers::open(&home.join("layers")).unwrap(), home.join("cache"));
        let repository = Repository::open(&self.config, &layers, name).unwrap().unwrap();
        let record = repository.get::<StackRecord>(Kind::Template, "t").unwrap();
        let stack = record.map(|record| layers.load(&record.body).unwrap()).unwrap_or_default();

        let (listen, ip) = ((Ipv4Addr::UNSPECIFIED, 0).into(), Ipv4Addr::LOCALHOST.into());
        let mut options = Options { secret: SECRET, listen, ip, timeout: LONG_TIMEOUT };
        change(&mut options);
        let provider = Provider::new(layers.clone(), &cache);
        let joining = Swarm::join(options, provider, self.directory.clone());
        let swarm = runtime.block_on(joining).unwrap();
        let images = Images::with_cache(layers.dir(), &cache);
        images.configure(&self.config).unwrap();
        images.set_peers(Arc::new(Blocking(runtime.handle().clone(), swarm.clone())));
        Node { swarm, images, repository, layers, cache, stack }
    }

    pub fn name(&self, holders: impl IntoIterator<Item = Holder>) {
        *self.directory.holders.lock() = holders.into_iter().collect();
    }

    /// Reads a part of the template on a node, and checks it.
    pub fn read(&self, node: &Node, range: Range<usize>) {
        let mut bytes = vec![0; range.len()];
        let image = node.images.open(&node.stack.record().layers).unwrap();
        image.read(range.start as u64, &mut bytes).unwrap();
        assert!(bytes == self.content[range]);
    }

    pub fn read_all(&self, node: &Node) {
        self.read(node, 0..self.content.len());
    }
}

impl Node {
    pub fn report(&self) -> Holder {
        self.swarm.report(&self.images.cached())
    }

    /// The bytes that it has had from peers, and from the repository.
    pub fn sources(&self) -> (u64, u64) {
        let reads = self.images.reads();
        (reads.peer_bytes, reads.fetched_bytes)
    }
}
