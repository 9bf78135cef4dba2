//! The test hosts: echo servers and a resolver, which note all that reaches them.

use std::io;
use std::net::{Ipv4Addr, SocketAddr};
use std::sync::Arc;

use parking_lot::Mutex;
use simple_dns::rdata::{CNAME, RData};
use simple_dns::{CLASS, Name, Packet, RCODE, ResourceRecord};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream, UdpSocket};
use tokio::runtime::Runtime;

use crate::kernel::namespace::Namespace;

/// Serves both `one.test` and `neighbour.test`, as a CDN would.
pub const ONE: &str = "203.0.113.1";
/// Serves `two.test`, and every name below it.
pub const TWO: &str = "203.0.113.2";
/// One host in each kind of range that is closed by default. The first is `inside.test`.
pub const INTERNAL: [&str; 5] =
    ["10.9.0.5", "172.16.9.5", "192.168.9.5", "100.64.9.5", "169.254.77.5"];
/// In a closed range, as a host's resolver usually is.
pub const RESOLVER: &str = "10.9.0.53";
/// Where TCP and UDP are echoed.
pub const PORTS: [u16; 3] = [80, 443, 7];

pub fn addresses() -> Vec<&'static str> {
    [&[ONE, TWO, RESOLVER], &INTERNAL[..]].concat()
}

type Log<T> = Arc<Mutex<Vec<T>>>;

pub struct Hosts {
    /// The address of each connection or datagram that arrived.
    pub visits: Log<SocketAddr>,
    /// Each query that the resolver got.
    pub queries: Log<Vec<u8>>,
    runtime: Runtime,
}

impl Hosts {
    pub fn start(world: &Namespace) -> Self {
        let runtime = tokio::runtime::Builder::new_multi_thread()
            .worker_threads(1)
            .enable_all()
            .build()
            .unwrap();
        let hosts = Self { visits: Log::default(), queries: Log::default(), runtime };
        for address in addresses() {
            PORTS.iter().for_each(|port| hosts.echo(world, address, *port));
        }
        let (listener, socket) = hosts.bind(world, RESOLVER, 53);
        let queries = hosts.queries.clone();
        hosts.runtime.spawn(each_datagram(socket, move |query| resolve(query, &queries)));
        let queries = hosts.queries.clone();
        hosts.runtime.spawn(each_connection(listener, move |mut stream| {
            let queries = queries.clone();
            async move {
                let mut query = vec![0; stream.read_u16().await?.into()];
                stream.read_exact(&mut query).await?;
                stream.write_all(&framed(&resolve(&query, &queries))).await
            }
        }));
        hosts
    }

    /// Echoes TCP and UDP at this address of a namespace.
    pub fn echo(&self, namespace: &Namespace, address: &str, port: u16) {
        let (listener, socket) = self.bind(namespace, address, port);
        let at = socket.local_addr().unwrap();
        let visits = self.visits.clone();
        self.runtime.spawn(each_datagram(socket, move |body| {
            visits.lock().push(at);
            body.to_vec()
        }));
        let visits = self.visits.clone();
        self.runtime.spawn(each_connection(listener, move |mut stream| {
            visits.lock().push(at);
            async move {
                let (mut from, mut to) = stream.split();
                tokio::io::copy(&mut from, &mut to).await.map(drop)
            }
        }));
    }

    fn bind(&self, namespace: &Namespace, address: &str, port: u16) -> (TcpListener, UdpSocket) {
        let bind = async {
            (TcpListener::bind((address, port)).await, UdpSocket::bind((address, port)).await)
        };
        let (listener, socket) = namespace.enter(|| self.runtime.block_on(bind)).unwrap();
        (listener.unwrap(), socket.unwrap())
    }

    /// The names that the resolver was asked for.
    pub fn names_asked(&self) -> Vec<String> {
        self.queries
            .lock()
            .iter()
            .map(|query| Packet::parse(query).unwrap().questions[0].qname.to_string())
            .collect()
    }
}

async fn each_datagram(socket: UdpSocket, reply: impl Fn(&[u8]) -> Vec<u8>) {
    let mut buffer = vec![0; 1 << 16];
    while let Ok((length, from)) = socket.recv_from(&mut buffer).await {
        socket.send_to(&reply(&buffer[..length]), from).await.unwrap();
    }
}

async fn each_connection<F>(listener: TcpListener, serve: impl Fn(TcpStream) -> F)
where
    F: Future<Output = io::Result<()>> + Send + 'static,
{
    while let Ok((stream, _)) = listener.accept().await {
        tokio::spawn(serve(stream));
    }
}

/// A DNS message as TCP carries it.
pub fn framed(message: &[u8]) -> Vec<u8> {
    [&u16::try_from(message.len()).unwrap().to_be_bytes(), message].concat()
}

fn resolve(query: &[u8], log: &Log<Vec<u8>>) -> Vec<u8> {
    log.lock().push(query.to_vec());
    let mut reply = Packet::parse(query).unwrap().into_reply();
    let name = reply.questions[0].qname.clone();
    let address = |text: &str| RData::A(text.parse::<Ipv4Addr>().unwrap().into());
    let records = match name.to_string().to_lowercase().as_str() {
        "one.test" | "neighbour.test" => vec![address(ONE)],
        "alias.test" => vec![RData::CNAME(CNAME(Name::new_unchecked("two.test"))), address(TWO)],
        "inside.test" => vec![address(INTERNAL[0])],
        other if other.ends_with("two.test") => vec![address(TWO)],
        _ => vec![],
    };
    if records.is_empty() {
        *reply.rcode_mut() = RCODE::NameError;
    }
    reply.answers = records
        .into_iter()
        .map(|data| ResourceRecord::new(name.clone(), CLASS::IN, 60, data))
        .collect();
    reply.build_bytes_vec().unwrap()
}
