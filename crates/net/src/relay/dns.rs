//! The guest's DNS server. It asks the node's resolvers for the names that the policy permits, and
//! remembers the answers, which are what ties a domain rule to addresses.

use std::collections::VecDeque;
use std::net::{Ipv4Addr, SocketAddrV4};
use std::sync::{Arc, Weak};
use std::time::Duration;

use futures_util::future::join_all;
use parking_lot::Mutex;
use simple_dns::rdata::RData;
use simple_dns::{
    CLASS, Name, OPCODE, Packet, PacketFlag, QTYPE, Question, RCODE, ResourceRecord, TYPE,
    header_buffer,
};
use tokio::net::TcpStream;
use tokio::sync::Semaphore;
use tokio::time::{Instant, timeout};

use super::packet::Key;
use super::permit::{FORBIDDEN, Slot};
use super::{Relay, service};
use crate::kernel::filter::RESOLVER;
use crate::outbound::reset_on_close;
use crate::policy::is_label;
use crate::resolve::{
    MAX_UDP_ANSWER, Transport, address_query, addresses_in, ask, query_for, read_message,
    write_message,
};
use crate::rules::Rules;
use crate::stand_in::{SERVICE_SUFFIX, address_of};
use crate::{Attempt, Outcome, Protocol};

/// How long a guest may keep a stand-in address. It is short, since a replay can be switched off.
const STAND_IN_SECONDS: u32 = 5;
/// The most look-ups that one guest may have with the node's resolvers at once.
const MAX_IN_FLIGHT: usize = 64;
const MAX_QUERY: usize = 1024;
const STREAM_TIMEOUT: Duration = Duration::from_secs(30);
/// How many pairs of address and name are remembered, and for how long: longer than most TTLs,
/// because programs keep addresses past theirs.
const MAX_ANSWERS: usize = 1024;
const ANSWER_LIFETIME: Duration = Duration::from_secs(3600);
const MAX_NAMES_PER_ADDRESS: usize = 16;

#[derive(Clone)]
pub(crate) struct Answer {
    address: Ipv4Addr,
    name: String,
    given: Instant,
    /// False if it came from one of the policy's own DNS servers.
    is_from_node: bool,
}

pub(super) struct Resolver {
    /// Newest first.
    pub answers: Mutex<VecDeque<Answer>>,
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

    /// Whether the node's own resolvers have lately given this address for the name.
    pub fn node_resolved(&self, name: &str, address: Ipv4Addr) -> bool {
        self.answers.lock().iter().any(|answer| {
            (answer.address, answer.name.as_str()) == (address, name)
                && answer.is_from_node
                && answer.given.elapsed() < ANSWER_LIFETIME
        })
    }

    fn remember(&self, name: &str, addresses: impl Iterator<Item = Ipv4Addr>, is_from_node: bool) {
        let mut answers = self.answers.lock();
        for address in addresses.take(MAX_ANSWERS / 8) {
            answers.retain(|answer| answer.address != address || answer.name != name);
            answers.truncate(MAX_ANSWERS - 1);
            answers.push_front(Answer {
                address,
                name: name.into(),
                given: Instant::now(),
                is_from_node,
            });
        }
    }
}

/// Whether the relay answers the queries that are sent there. It does so for the policy's own
/// servers too, so that they are asked only for permitted names, and their answers count.
pub(super) fn is_server(relay: &Relay, to: SocketAddrV4) -> bool {
    to == RESOLVER || relay.rules().is_dns_server(to)
}

/// Answers a query that came by UDP. Past the guest's limits it is dropped, and the guest asks again.
pub(super) fn serve_datagram(relay: &Arc<Relay>, key: Key, query: Vec<u8>) {
    let Some(slot) = Slot::take(relay).filter(|_| query.len() <= MAX_QUERY) else { return };
    let task = relay.clone();
    relay.spawn(async move {
        if let Some(reply) = answer(&task, key.to(), &query, Transport::Udp).await {
            key.reply(&reply).iter().for_each(|packet| task.send(packet));
        }
        drop(slot);
    });
}

/// Answers the queries on a TCP connection, one at a time.
pub(super) async fn serve_stream(relay: &Relay, server: SocketAddrV4, mut guest: TcpStream) {
    let mut rate_limiter = super::RateLimiter::default();
    let mut exchange = async || {
        let query = read_message(&mut guest, MAX_QUERY).await.ok()?;
        write_message(&mut guest, &answer(relay, server, &query, Transport::Tcp).await?).await.ok()
    };
    while let Ok(Some(())) = timeout(STREAM_TIMEOUT, exchange()).await {
        rate_limiter.step().await;
    }
    // Messages carry their length, so an orderly close cannot pass a cut one off as whole.
    drop(reset_on_close(&guest, false));
}

/// Looks up the policy's exact names as if the guest had, once for each policy.
pub(super) async fn resolve_allowed_names(relay: &Relay) {
    let rules = relay.rules();
    let mut resolved_for = relay.resolver.resolved_for.lock().await;
    if resolved_for.ptr_eq(&Arc::downgrade(&rules)) {
        return;
    }
    let lookups = rules.exact_names().take(MAX_IN_FLIGHT).map(|name| resolve(relay, name));
    join_all(lookups.collect::<Vec<_>>()).await;
    *resolved_for = Arc::downgrade(&rules);
}

/// Looks a name up as if the guest had, if the guest may.
pub(super) async fn resolve(relay: &Relay, name: &str) {
    let name = crate::policy::normal_name(name).filter(|name| relay.rules().permits_lookup(name));
    if let (Some(query), Some(_slot)) = (name.as_deref().and_then(address_query), Slot::take(relay))
    {
        answer(relay, RESOLVER, &query, Transport::Udp).await;
    }
}

/// The reply to a guest's query, or `None` if it is not one.
async fn answer(
    relay: &Relay,
    server: SocketAddrV4,
    query: &[u8],
    transport: Transport,
) -> Option<Vec<u8>> {
    if header_buffer::has_flags(query, PacketFlag::RESPONSE).ok()? {
        return None;
    }
    let id = header_buffer::id(query).ok()?;
    let Some((question, extended)) = parse_query(query) else {
        return own_reply(id, None, RCODE::NotImplemented, None);
    };
    let name = plain_name(&question.qname);
    // "No such name" is the only refusal on which every C library stops asking at once.
    let refuse = |why| {
        let (name, outcome) = (name.clone(), Outcome::Refused(why));
        relay.refuse(Attempt { protocol: Protocol::Dns, to: server, name, outcome });
        own_reply(id, Some(&question), RCODE::NameError, None)
    };
    let Some(name) = &name else { return refuse("it is not a plain name") };
    let stand_in = || {
        let address = (question.qtype == QTYPE::TYPE(TYPE::A)).then(|| address_of(name));
        relay.resolver.remember(name, address.into_iter(), false);
        own_reply(id, Some(&question), RCODE::NoError, address)
    };
    let _turn = relay.resolver.in_flight.acquire().await;
    if let Some(service) = name.strip_suffix(SERVICE_SUFFIX) {
        let is_granted = service::granted(relay).await.iter().any(|granted| granted == service);
        return if is_granted { stand_in() } else { refuse("no such service is granted") };
    }
    let rules = relay.rules();
    if !rules.permits_lookup(name) {
        return refuse(FORBIDDEN);
    }
    if rules.policy.downloads.is_replay() {
        return stand_in();
    }
    let Some(uplink) = &relay.exits.uplink else { return refuse("egress is off") };
    let own_server = [server.into()];
    let servers = match server {
        RESOLVER => &uplink.resolvers[..],
        _ if !rules.is_dns_server(server) => return refuse(FORBIDDEN),
        _ if !uplink.admits(server) => return refuse("it is closed to all guests"),
        _ => &own_server,
    };
    if question.qtype == QTYPE::TYPE(TYPE::AAAA) {
        // Guests have no IPv6, and would only wait for such addresses to fail.
        return own_reply(id, Some(&question), RCODE::NoError, None);
    }
    // Only the question is passed on. The rest of a query could carry anything.
    let query = query_for(question.clone(), extended)?;
    let Some(mut reply) = ask(uplink, servers, &query, transport).await else {
        return own_reply(id, Some(&question), RCODE::ServerFailure, None);
    };
    if let Ok(parsed) = Packet::parse(&reply) {
        let rules = relay.rules();
        let mut aliases = parsed.answers.iter().filter_map(|record| match &record.rdata {
            RData::CNAME(canonical) => plain_name(canonical),
            _ => None,
        });
        if aliases.any(|canonical| !rules.permits_alias(name, &canonical)) {
            return refuse(FORBIDDEN);
        }
        relay.resolver.remember(name, addresses_in(&parsed), server == RESOLVER);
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

fn own_reply(
    id: u16,
    question: Option<&Question<'_>>,
    code: RCODE,
    address: Option<Ipv4Addr>,
) -> Option<Vec<u8>> {
    let mut reply = Packet::new_reply(id);
    reply.set_flags(PacketFlag::RECURSION_DESIRED | PacketFlag::RECURSION_AVAILABLE);
    reply.questions.extend(question.cloned());
    reply.answers.extend(question.zip(address).map(|(question, address)| {
        let data = RData::A(address.into());
        ResourceRecord::new(question.qname.clone(), CLASS::IN, STAND_IN_SECONDS, data)
    }));
    *reply.rcode_mut() = code;
    reply.build_bytes_vec().ok()
}
