//! A namespace for the node, whose only link leads to a namespace of web servers and a resolver.
//! Neither has a route out, so nothing that a guest sends can leave the machine.

use std::fs::{self, File};
use std::io::Write;
use std::net::{Ipv4Addr, UdpSocket};
use std::os::fd::{AsFd, AsRawFd};
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::sync::{Arc, Mutex};

use nix::sched::{CloneFlags, setns, unshare};
use simple_dns::rdata::RData;
use simple_dns::{CLASS, Packet, RCODE, ResourceRecord};
use tempfile::TempDir;
use tokio::task::JoinSet;

use crate::harness::{Node, until};

/// A web server. Over UDP it answers DNS, which is the UDP that BusyBox can send.
#[derive(Clone, Copy)]
pub struct Host {
    pub name: &'static str,
    pub address: &'static str,
}

pub const ONE: Host = Host { name: "one.test", address: "203.0.113.1" };
pub const TWO: Host = Host { name: "www.two.test", address: "203.0.113.2" };
pub const PRIVATE: Host = Host { name: "private.test", address: "10.9.0.5" };
pub const LINK_LOCAL: Host = Host { name: "link-local.test", address: "169.254.77.5" };
/// On the node itself, at an address that no range closes.
pub const NODE: Host = Host { name: "node.test", address: "198.51.100.1" };
const HOSTS: [Host; 5] = [ONE, TWO, PRIVATE, LINK_LOCAL, NODE];
const RESOLVER: &str = "10.9.0.53";

/// While this lives, the test's thread and all that it starts are in the node's namespace.
pub struct Lab {
    dir: TempDir,
    home: File,
    servers: Vec<Child>,
    resolvers: JoinSet<()>,
    /// The server's address and the name, for each DNS query.
    queries: Arc<Mutex<Vec<(&'static str, String)>>>,
}

impl Lab {
    pub async fn enter() -> Self {
        // Nothing can be fetched from inside.
        if crate::harness::in_containers() {
            crate::harness::fetch_criu();
        }
        let mut lab = Self {
            dir: TempDir::with_prefix("ortet-lab-").unwrap(),
            home: current_namespace(),
            servers: vec![],
            resolvers: JoinSet::new(),
            queries: Arc::default(),
        };
        fs::create_dir(lab.site()).unwrap();
        fs::write(lab.site().join("index.html"), "hello").unwrap();
        let request = "req -x509 -newkey rsa:2048 -nodes -subj /CN=test -keyout key -out cert";
        let made = Command::new("openssl").args(request.split(' ')).current_dir(&lab.dir).output();
        assert!(made.expect("these tests need openssl").status.success());

        let node = new_namespace();
        new_namespace();
        ip(&format!(
            "link add down0 type veth peer name up0 netns /proc/{}/fd/{}",
            std::process::id(),
            node.as_raw_fd()
        ));
        lab.populate("down0", &HOSTS[..4]).await;
        ip(&format!("address add {RESOLVER}/32 dev down0"));
        lab.answer_dns(RESOLVER);
        enter(&node);
        lab.populate("up0", &[NODE]).await;
        lab
    }

    /// A node with egress on. `network` is more of its `[network]` table.
    pub async fn node(&self, network: &str) -> Node {
        Node::with_config(&format!(
            "[network]\negress = true\nresolvers = ['{RESOLVER}']\n{network}"
        ))
        .await
    }

    /// The folder that every web server serves.
    pub fn site(&self) -> PathBuf {
        self.dir.path().join("site")
    }

    /// What a host's plain web server has logged: two lines a request, with its path.
    pub fn requests(&self, host: Host) -> String {
        fs::read_to_string(self.dir.path().join(host.name)).unwrap()
    }

    /// The names that the node's resolver has been asked for.
    pub fn names_asked(&self) -> Vec<String> {
        let queries = self.queries.lock().unwrap();
        queries.iter().filter(|(at, _)| *at == RESOLVER).map(|(_, name)| name.clone()).collect()
    }

    /// How many datagrams a host has had.
    pub fn datagrams(&self, host: Host) -> usize {
        self.queries.lock().unwrap().iter().filter(|(at, _)| *at == host.address).count()
    }

    /// Puts hosts in this thread's namespace.
    async fn populate(&mut self, device: &str, hosts: &[Host]) {
        ip(&format!("link set lo up\nlink set {device} up\nroute add default dev {device}"));
        for Host { name, address } in hosts {
            ip(&format!("address add {address}/32 dev {device}"));
            self.answer_dns(address);
            let log = File::create(self.dir.path().join(name)).unwrap();
            self.start(&format!("busybox httpd -f -vv -h site -p {address}:80"), log.into());
            // BusyBox's client offers no signature algorithm, which means SHA-1.
            let tls = format!(
                "openssl s_server -quiet -www -key key -cert cert -accept {address}:443 \
                 -sigalgs RSA+SHA1 -cipher ALL:@SECLEVEL=0"
            );
            self.start(&tls, Stdio::null());
        }
        let listening =
            || fs::read_to_string("/proc/thread-self/net/tcp").unwrap().lines().skip(1).count();
        until("the web servers listen", async || listening() == 2 * hosts.len()).await;
    }

    fn start(&mut self, line: &str, log: Stdio) {
        let mut words = line.split(' ');
        let mut command = Command::new(words.next().unwrap());
        command
            .args(words)
            .current_dir(&self.dir)
            .stdin(Stdio::null())
            .stdout(Stdio::null())
            .stderr(log);
        self.servers.push(command.spawn().unwrap());
    }

    fn answer_dns(&mut self, address: &'static str) {
        let socket = UdpSocket::bind((address, 53)).unwrap();
        socket.set_nonblocking(true).unwrap();
        let (socket, queries) =
            (tokio::net::UdpSocket::from_std(socket).unwrap(), self.queries.clone());
        self.resolvers.spawn(async move {
            let mut query = [0; 1024];
            while let Ok((length, from)) = socket.recv_from(&mut query).await {
                let mut reply = Packet::parse(&query[..length]).unwrap().into_reply();
                let name = reply.questions[0].qname.clone();
                queries.lock().unwrap().push((address, name.to_string()));
                match HOSTS.iter().find(|host| host.name == name.to_string()) {
                    Some(host) => {
                        let data = RData::A(host.address.parse::<Ipv4Addr>().unwrap().into());
                        reply.answers.push(ResourceRecord::new(name, CLASS::IN, 60, data));
                    }
                    None => *reply.rcode_mut() = RCODE::NameError,
                }
                socket.send_to(&reply.build_bytes_vec().unwrap(), from).await.unwrap();
            }
        });
    }
}

impl Drop for Lab {
    fn drop(&mut self) {
        for server in &mut self.servers {
            let _ = server.kill();
            let _ = server.wait();
        }
        enter(&self.home);
    }
}

fn current_namespace() -> File {
    File::open("/proc/thread-self/ns/net").unwrap()
}

fn new_namespace() -> File {
    unshare(CloneFlags::CLONE_NEWNET)
        .expect("these tests make network namespaces, which needs root");
    current_namespace()
}

fn enter(namespace: &File) {
    setns(namespace.as_fd(), CloneFlags::CLONE_NEWNET).unwrap();
}

fn ip(lines: &str) {
    let ip = Command::new("ip").args(["-batch", "-"]).stdin(Stdio::piped()).spawn();
    let mut ip = ip.expect("these tests need iproute2");
    writeln!(ip.stdin.take().unwrap(), "{lines}").unwrap();
    assert!(ip.wait().unwrap().success(), "ip failed in: {lines}");
}

/// A tar of one of the host's programs and its libraries, at their own paths.
pub fn with_libraries(program: &str) -> Vec<u8> {
    let listed = Command::new("ldd").arg(program).output().unwrap();
    assert!(listed.status.success(), "these tests need {program}");
    let libraries = str::from_utf8(&listed.stdout)
        .unwrap()
        .split_whitespace()
        .filter(|word| word.starts_with('/'));
    let mut tar = tar::Builder::new(vec![]);
    for path in libraries.chain([program]).map(Path::new) {
        tar.append_path_with_name(path, path.strip_prefix("/").unwrap()).unwrap();
    }
    tar.into_inner().unwrap()
}
