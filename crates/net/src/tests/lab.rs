//! A node in a namespace of its own, whose only link leads to a namespace of test hosts.

use std::io::Write;
use std::os::fd::AsRawFd;
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use tokio::runtime::Runtime;

use super::guest::Guest;
use super::hosts::{self, Hosts};
use crate::kernel::namespace::Namespace;
use crate::{Config, Network, Policy, SandboxNet};

/// Reached only when a test is about to fail.
pub const TIMEOUT: Duration = Duration::from_secs(60);
/// The node's addresses, which look public so that no range closes them.
pub const NODE: [&str; 2] = ["198.51.100.1", "198.51.100.2"];

pub struct Lab {
    pub node: Namespace,
    pub hosts: Hosts,
}

/// What a running server holds. Dropping it closes every socket, as the server's death would.
pub struct Server {
    pub network: Network,
    pub runtime: Runtime,
}

impl Lab {
    pub fn new() -> Self {
        let (node, world) = (namespace(), namespace());
        let descriptor = world.descriptor().unwrap();
        let peer = format!("/proc/{}/fd/{}", std::process::id(), descriptor.as_raw_fd());
        ip(&node, &format!("link add up0 type veth peer name down0 netns {peer}"));
        for (namespace, device, addresses) in
            [(&node, "up0", &NODE[..]), (&world, "down0", &hosts::addresses())]
        {
            let addresses: String =
                addresses.iter().map(|at| format!("address add {at}/32 dev {device}\n")).collect();
            ip(
                namespace,
                &format!(
                    "link set lo up\n{addresses}link set {device} up\nroute add default dev {device}"
                ),
            );
        }
        Self { hosts: Hosts::start(&world), node }
    }

    pub fn server(&self) -> Server {
        self.server_with(Config::default())
    }

    /// Starts a server. Its threads inherit the node's namespace from this one.
    pub fn server_with(&self, config: Config) -> Server {
        let config =
            Config { resolvers: vec![hosts::RESOLVER.into()], pool: config.pool.min(1), ..config };
        let start = || {
            let runtime = tokio::runtime::Builder::new_multi_thread()
                .worker_threads(2)
                .enable_all()
                .build()
                .unwrap();
            Server { network: runtime.block_on(Network::start(&config)).unwrap(), runtime }
        };
        self.node.enter(start).unwrap()
    }
}

impl Server {
    /// A new sandbox's network, with a guest plugged in.
    pub fn sandbox(&self, policy: &Policy) -> (SandboxNet, Guest) {
        let (network, policy) = (self.network.clone(), policy.clone());
        let net = self.run(async move { network.create("test", &policy).await.unwrap() });
        let guest = Guest::plug_into(&net);
        (net, guest)
    }

    /// Runs a future on the server's own threads, so that none is started outside its namespace.
    pub fn run<T: Send + 'static>(&self, future: impl Future<Output = T> + Send + 'static) -> T {
        self.runtime.block_on(self.runtime.spawn(future)).unwrap()
    }
}

pub fn namespace() -> Namespace {
    Namespace::new().expect("these tests make network namespaces, which needs root")
}

/// Runs lines of `ip` commands in a namespace, and gives what they print.
pub fn ip(namespace: &Namespace, lines: &str) -> String {
    let mut command = Command::new("ip");
    command.args(["-batch", "-"]).stdin(Stdio::piped()).stdout(Stdio::piped());
    let mut child =
        namespace.enter(|| command.spawn()).unwrap().expect("these tests need iproute2");
    writeln!(child.stdin.take().unwrap(), "{lines}").unwrap();
    let output = child.wait_with_output().unwrap();
    assert!(output.status.success(), "ip failed in: {lines}");
    String::from_utf8(output.stdout).unwrap()
}

pub fn eventually(what: &str, mut holds: impl FnMut() -> bool) {
    let deadline = Instant::now() + TIMEOUT;
    while !holds() {
        assert!(Instant::now() < deadline, "it never came about that {what}");
        std::thread::sleep(Duration::from_millis(10));
    }
}
