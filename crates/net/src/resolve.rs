//! Asking DNS servers.

use std::io;
use std::net::{Ipv4Addr, SocketAddr, SocketAddrV4};
use std::time::Duration;

use simple_dns::rdata::{OPT, RData};
use simple_dns::{CLASS, Name, Packet, PacketFlag, Question, RCODE, TYPE, header_buffer};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::time::timeout;

use crate::Stream;
use crate::uplink::Uplink;

/// The largest UDP answer that we ask for, which no path fragments.
pub(crate) const MAX_UDP_ANSWER: u16 = 1232;
/// The wait for each resolver. A guest's C library gives up on a query after five seconds.
const RESOLVER_TIMEOUT: Duration = Duration::from_secs(2);
const LAST_RESOLVER_TIMEOUT: Duration = Duration::from_secs(5);

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Transport {
    Udp,
    Tcp,
}

/// Why the node does not connect to a host for a team.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Unreachable {
    /// Teams reach no host at all.
    #[error("the node has network.egress = false")]
    NoEgress,
    /// The resolvers do not know it, or do not answer.
    #[error("{0} has no IPv4 address")]
    NoAddress(String),
    /// All of its addresses are in the closed ranges.
    #[error("{0} is in a closed range, which only the operator's network.open can open")]
    Closed(String),
}

/// A host's addresses of this moment that guests may reach. There is at least one.
pub(crate) async fn open_addresses(
    uplink: &Uplink,
    host: &str,
    port: u16,
) -> Result<Vec<SocketAddr>, Unreachable> {
    let found = match host.parse() {
        Ok(address) => vec![address],
        Err(_) => addresses_of(uplink, host).await,
    };
    if found.is_empty() {
        return Err(Unreachable::NoAddress(host.into()));
    }
    let found = found.into_iter().map(|address| SocketAddrV4::new(address, port));
    let open: Vec<_> = found.filter(|to| uplink.admits(*to)).map(Into::into).collect();
    if open.is_empty() { Err(Unreachable::Closed(host.into())) } else { Ok(open) }
}

/// The IPv4 addresses that the node's resolvers give for a name.
pub(crate) async fn addresses_of(uplink: &Uplink, name: &str) -> Vec<Ipv4Addr> {
    let Some(query) = address_query(name) else { return vec![] };
    let reply = ask(uplink, &uplink.resolvers, &query, Transport::Udp).await.unwrap_or_default();
    Packet::parse(&reply).map_or(vec![], |reply| addresses_in(&reply).collect())
}

pub(crate) fn addresses_in(reply: &Packet<'_>) -> impl Iterator<Item = Ipv4Addr> {
    reply.answers.iter().filter_map(|record| match &record.rdata {
        RData::A(record) => Some(record.address.into()),
        _ => None,
    })
}

pub(crate) fn address_query(name: &str) -> Option<Vec<u8>> {
    query_for(
        Question::new(Name::new_unchecked(name), TYPE::A.into(), CLASS::IN.into(), false),
        true,
    )
}

pub(crate) fn query_for(question: Question<'_>, extended: bool) -> Option<Vec<u8>> {
    let mut query = Packet::new_query(random_id());
    query.set_flags(PacketFlag::RECURSION_DESIRED);
    query.questions.push(Question { unicast_response: false, ..question });
    *query.opt_mut() =
        extended.then(|| OPT { opt_codes: vec![], udp_packet_size: MAX_UDP_ANSWER, version: 0 });
    query.build_bytes_vec().ok()
}

/// Asks each resolver in turn, until one gives an answer or says there is none.
pub(crate) async fn ask(
    uplink: &Uplink,
    resolvers: &[SocketAddr],
    query: &[u8],
    transport: Transport,
) -> Option<Vec<u8>> {
    for (index, resolver) in resolvers.iter().enumerate() {
        let is_last = index + 1 == resolvers.len();
        let time_limit = if is_last { LAST_RESOLVER_TIMEOUT } else { RESOLVER_TIMEOUT };
        if let Ok(Ok(reply)) =
            timeout(time_limit, ask_one(uplink, *resolver, query, transport)).await
            && matches!(header_buffer::rcode(&reply), Ok(RCODE::NoError | RCODE::NameError))
        {
            return Some(reply);
        }
    }
    None
}

async fn ask_one(
    uplink: &Uplink,
    resolver: SocketAddr,
    query: &[u8],
    transport: Transport,
) -> io::Result<Vec<u8>> {
    if transport == Transport::Tcp {
        let mut stream = uplink.outbound(&[resolver]).await?;
        write_message(&mut stream, query).await?;
        return read_message(&mut stream, u16::MAX.into()).await;
    }
    let socket = uplink.udp(resolver)?;
    socket.send(query).await?;
    loop {
        let mut reply = Vec::with_capacity(4096);
        socket.recv_buf(&mut reply).await?;
        if reply.starts_with(&query[..2]) {
            return Ok(reply);
        }
    }
}

pub(crate) async fn read_message(stream: &mut impl Stream, limit: usize) -> io::Result<Vec<u8>> {
    let length = usize::from(stream.read_u16().await?);
    if length > limit {
        return Err(io::ErrorKind::InvalidData.into());
    }
    let mut message = vec![0; length];
    stream.read_exact(&mut message).await?;
    Ok(message)
}

pub(crate) async fn write_message(stream: &mut impl Stream, message: &[u8]) -> io::Result<()> {
    let length = u16::try_from(message.len()).map_err(io::Error::other)?;
    stream.write_all(&[&length.to_be_bytes(), message].concat()).await
}

/// An id for a query or a ping that nobody else can guess.
pub(crate) fn random_id() -> u16 {
    let mut bytes = [0; 2];
    getrandom::fill(&mut bytes).expect("the kernel gives random bytes once it has booted");
    u16::from_ne_bytes(bytes)
}
