//! Finds the server name in the first bytes of a connection: TLS's SNI, or HTTP's `Host`.

use rustls::server::Acceptor;

use crate::policy::normal_name;
use crate::rules::Greeting;

const TLS_HANDSHAKE: u8 = 0x16;
const MAX_HEADERS: usize = 256;

#[derive(Debug, PartialEq, Eq)]
pub(crate) enum Reading {
    Done(Greeting),
    /// More bytes may tell more. This is what the greeting counts as if none come.
    Partial(Greeting),
}

pub(crate) fn read(bytes: &[u8]) -> Reading {
    match bytes {
        [TLS_HANDSHAKE] | [TLS_HANDSHAKE, 3, ..] => read_tls(bytes),
        _ => read_http(bytes),
    }
}

fn read_tls(mut bytes: &[u8]) -> Reading {
    let mut acceptor = Acceptor::default();
    while !bytes.is_empty() {
        match acceptor.read_tls(&mut bytes).ok().and_then(|_| acceptor.accept().ok()) {
            Some(Some(hello)) => {
                return Reading::Done(Greeting::Web(
                    hello.client_hello().server_name().and_then(normal_name),
                ));
            }
            Some(None) => {}
            None => return Reading::Done(Greeting::Web(None)),
        }
    }
    Reading::Partial(Greeting::Web(None))
}

fn read_http(bytes: &[u8]) -> Reading {
    let mut headers = [httparse::EMPTY_HEADER; MAX_HEADERS];
    let mut request = httparse::Request::new(&mut headers);
    let status = request.parse(bytes);
    // Once a request line has been seen, nothing that follows makes this another protocol.
    let nameless = if request.version.is_some() { Greeting::Web(None) } else { Greeting::Other };
    match status {
        Ok(httparse::Status::Complete(_)) => Reading::Done(Greeting::Web(host(&request))),
        Ok(httparse::Status::Partial) => Reading::Partial(nameless),
        Err(_) => Reading::Done(nameless),
    }
}

/// The request's host, unless it names two: servers differ on which one they would obey.
fn host(request: &httparse::Request<'_, '_>) -> Option<String> {
    let mut hosts =
        request.headers.iter().filter(|header| header.name.eq_ignore_ascii_case("host"));
    let (Some(header), None) = (hosts.next(), hosts.next()) else { return None };
    let host = without_port(str::from_utf8(header.value).ok()?)?;
    let target = request.path?;
    if target.starts_with('/') || target == "*" {
        return Some(host);
    }
    let authority = target.split_once("://").map_or(target, |(_, rest)| rest).split('/').next()?;
    (without_port(authority)? == host).then_some(host)
}

fn without_port(authority: &str) -> Option<String> {
    let (name, port) = authority.split_once(':').unwrap_or((authority, ""));
    normal_name(name).filter(|_| port.bytes().all(|byte| byte.is_ascii_digit()))
}
