//! The guest's DNS server. It asks the node's resolvers for the names that the policy permits, and
//! remembers the answers, which are what ties a domain rule to addresses.

use std::collections::VecDeque;
use std::io;
use std::net::{Ipv4Addr, SocketAddr};
use std::sync::atomic::Ordering;
use std::sync::{Arc, Weak};
use std::time::Duration;

use futures_util::future::join_all;
use parking_lot::Mutex;
use simple_dns::rdata::{OPT, RData};
use simple_dns::{
    CLASS, Name, OPCODE, Packet, PacketFlag, QTYPE, Question, RCODE, TYPE, header_buffer,
};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio::sync::Semaphore;
use tokio::time::{Instant, timeout};

use super::packet::Key;
use super::permit::Slot;
use super::{Relay, stream};
use crate::policy::is_label;
use crate::rules::Rules;
use crate::uplink::Uplink;

/// The most look-ups that one guest may have with the node's resolvers at once.
const MAX_IN_FLIGHT: usize = 64;
const MAX_QUERY: usize = 1024;
/// The largest UDP answer that we ask for, which no path fragments.
const MAX_UDP_ANSWER: u16 = 1232;
/// The wait for each resolver. A guest's C library gives up on a query after five seconds.
const RESOLVER_TIMEOUT: Duration = Duration::from_secs(2);
const LAST_RESOLVER_TIMEOUT: Duration = Duration::from_secs(5);
const STREAM_TIMEOUT: Duration = Duration::from_secs(30);
/// How many pairs of address and name are remembered, and for how long: longer than most TTLs,
/// because programs keep addresses past theirs.
const MAX_ANSWERS: usize = 1024;
const ANSWER_LIFETIME: Duration = Duration::from_secs(3600);
const MAX_NAMES_PER_ADDRESS: usize = 16;

#[derive(Clone, Copy, PartialEq)]
enum Transport {
    Udp,
    Tcp,
}

struct Answer {
    address: Ipv4Addr,
    name: String,
    given: Instant,
}

pub(super) struct Resolver {
    /// Newest first.
    answers: Mutex<VecDeque<Answer>>,
    in_flight: Semaphore,
    /// The rules whose names `resolve_allowed_names` last looked up.
    resolved_for: tokio::sync::Mutex<Weak<Rules>>,
}

impl Default for Resolver {
    fn default() -> Self {
        Self {
            answers: Mutex::default(),
            in_flight: Semaphore::new(MAX_IN_FLIGHT),
            resolved_for: Weak::new().into(),
        }
    }
}

impl Resolver {
    /// The names that have lately resolved to this address.
    pub fn names_of(&self, address: Ipv4Addr) -> Vec<String> {
        let answers = self.answers.lock();
        let fresh = answers
            .iter()
            .filter(|answer| answer.address == address && answer.given.elapsed() < ANSWER_LIFETIME);
        fresh.take(MAX_NAMES_PER_ADDRESS).map(|answer| answer.name.clone()).collect()
    }

    fn remember(&self, name: &str, reply: &Packet<'_>) {
        let mut answers = self.answers.lock();
        for record in reply.answers.iter().take(MAX_ANSWERS / 8) {
            let RData::A(record) = &record.rdata else { continue };
            let address = record.address.into();
            answers.retain(|answer| answer.address != address || answer.name != name);
            answers.truncate(MAX_ANSWERS - 1);
            answers.push_front(Answer { address, name: name.into(), given: Instant::now() });
        }
    }
}

/// Answers a query that came by UDP. Past the guest's limits it is dropped, and the guest asks again.
pub(super) fn serve_datagram(relay: &Arc<Relay>, key: Key, query: Vec<u8>) {
    let Some(slot) = Slot::take(relay).filter(|_| query.len() <= MAX_QUERY) else { return };
    let task = relay.clone();
    relay.spawn(async move {
        if let Some(reply) = answer(&task, &query, Transport::Udp).await {
            key.reply(&reply).iter().for_each(|packet| task.send(packet));
        }
        drop(slot);
    });
}

/// Answers the queries on a TCP connection, one at a time.
pub(super) async fn serve_stream(relay: &Relay, mut guest: TcpStream) {
    let mut rate_limiter = super::RateLimiter::default();
    let mut exchange = async || {
        let query = read_message(&mut guest, MAX_QUERY).await.ok()?;
        write_message(&mut guest, &answer(relay, &query, Transport::Tcp).await?).await.ok()
    };
    while let Ok(Some(())) = timeout(STREAM_TIMEOUT, exchange()).await {
        rate_limiter.step().await;
    }
    // Messages carry their length, so an orderly close cannot pass a cut one off as whole.
    drop(stream::reset_on_close(&guest, false));
}

/// Looks up the policy's exact names as if the guest had, once for each policy.
pub(super) async fn resolve_allowed_names(relay: &Relay) {
    let rules = relay.rules();
    let mut resolved_for = relay.resolver.resolved_for.lock().await;
    if resolved_for.ptr_eq(&Arc::downgrade(&rules)) {
        return;
    }
    let lookups = rules.exact_names().take(MAX_IN_FLIGHT).map(|name| async move {
        let question =
            Question::new(Name::new_unchecked(name), TYPE::A.into(), CLASS::IN.into(), false);
        let _slot = Slot::take(relay)?;
        answer(relay, &query_for(question, true)?, Transport::Udp).await
    });
    join_all(lookups.collect::<Vec<_>>()).await;
    *resolved_for = Arc::downgrade(&rules);
}

/// The reply to a guest's query, or `None` if it is not one.
async fn answer(relay: &Relay, query: &[u8], transport: Transport) -> Option<Vec<u8>> {
    if header_buffer::has_flags(query, PacketFlag::RESPONSE).ok()? {
        return None;
    }
    let id = header_buffer::id(query).ok()?;
    let Some((question, extended)) = parse_query(query) else {
        return empty_reply(id, None, RCODE::NotImplemented);
    };
    // "No such name" is the only refusal on which every C library stops asking at once.
    let refuse = || {
        relay.denied_lookups.fetch_add(1, Ordering::Relaxed);
        empty_reply(id, Some(&question), RCODE::NameError)
    };
    let (Some(uplink), Some(name)) = (&relay.uplink, plain_name(&question.qname)) else {
        return refuse();
    };
    let _turn = relay.resolver.in_flight.acquire().await;
    if !relay.rules().permits_lookup(&name) {
        return refuse();
    }
    if question.qtype == QTYPE::TYPE(TYPE::AAAA) {
        // Guests have no IPv6, and would only wait for such addresses to fail.
        return empty_reply(id, Some(&question), RCODE::NoError);
    }
    // Only the question is passed on. The rest of a query could carry anything.
    let Some(mut reply) = ask(uplink, &query_for(question.clone(), extended)?, transport).await
    else {
        return empty_reply(id, Some(&question), RCODE::ServerFailure);
    };
    if let Ok(parsed) = Packet::parse(&reply) {
        let rules = relay.rules();
        let mut aliases = parsed.answers.iter().filter_map(|record| match &record.rdata {
            RData::CNAME(canonical) => plain_name(canonical),
            _ => None,
        });
        if aliases.any(|canonical| !rules.permits_alias(&name, &canonical)) {
            return refuse();
        }
        relay.resolver.remember(&name, &parsed);
    }
    reply[..2].copy_from_slice(&id.to_be_bytes());
    Some(reply)
}

/// The one question of an ordinary query, and whether its sender takes large UDP answers.
pub(crate) fn parse_query(query: &[u8]) -> Option<(Question<'_>, bool)> {
    let packet =
        Packet::parse(query).ok().filter(|packet| packet.opcode() == OPCODE::StandardQuery)?;
    let extended = packet.opt().is_some_and(|options| options.udp_packet_size >= MAX_UDP_ANSWER);
    let [question] = <[_; 1]>::try_from(packet.questions).ok()?;
    let transfer = matches!(question.qtype, QTYPE::AXFR | QTYPE::IXFR);
    (!transfer && question.qclass == CLASS::IN.into()).then_some((question, extended))
}

/// A name as rules see it. One with a dot inside a label would match a rule for another zone.
pub(crate) fn plain_name(name: &Name<'_>) -> Option<String> {
    let labels =
        name.as_bytes().map(|label| str::from_utf8(label).ok().filter(|_| is_label(label)));
    Some(labels.collect::<Option<Vec<_>>>()?.join(".").to_ascii_lowercase())
}

fn query_for(question: Question<'_>, extended: bool) -> Option<Vec<u8>> {
    let mut query = Packet::new_query(random_id());
    query.set_flags(PacketFlag::RECURSION_DESIRED);
    query.questions.push(Question { unicast_response: false, ..question });
    *query.opt_mut() =
        extended.then(|| OPT { opt_codes: vec![], udp_packet_size: MAX_UDP_ANSWER, version: 0 });
    query.build_bytes_vec().ok()
}

fn empty_reply(id: u16, question: Option<&Question<'_>>, code: RCODE) -> Option<Vec<u8>> {
    let mut reply = Packet::new_reply(id);
    reply.set_flags(PacketFlag::RECURSION_DESIRED | PacketFlag::RECURSION_AVAILABLE);
    reply.questions.extend(question.cloned());
    *reply.rcode_mut() = code;
    reply.build_bytes_vec().ok()
}

/// Asks each of the node's resolvers in turn, until one gives an answer or says there is none.
async fn ask(uplink: &Uplink, query: &[u8], transport: Transport) -> Option<Vec<u8>> {
    for (index, resolver) in uplink.resolvers.iter().enumerate() {
        let time_limit = if index + 1 == uplink.resolvers.len() {
            LAST_RESOLVER_TIMEOUT
        } else {
            RESOLVER_TIMEOUT
        };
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
        let mut stream = uplink.tcp(resolver).await?;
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

async fn read_message(stream: &mut TcpStream, limit: usize) -> io::Result<Vec<u8>> {
    let length = usize::from(stream.read_u16().await?);
    if length > limit {
        return Err(io::ErrorKind::InvalidData.into());
    }
    let mut message = vec![0; length];
    stream.read_exact(&mut message).await?;
    Ok(message)
}

async fn write_message(stream: &mut TcpStream, message: &[u8]) -> io::Result<()> {
    let length = u16::try_from(message.len()).map_err(io::Error::other)?;
    stream.write_all(&[&length.to_be_bytes(), message].concat()).await
}

/// An id for a query or a ping that nobody else can guess.
pub(super) fn random_id() -> u16 {
    let mut bytes = [0; 2];
    getrandom::fill(&mut bytes).expect("the kernel gives random bytes once it has booted");
    u16::from_ne_bytes(bytes)
}
