//! Finds the server name in the first bytes of a connection: TLS's SNI, or HTTP's `Host`.

use crate::policy::normal_name;
use crate::rules::Greeting;

const TLS_HANDSHAKE: u8 = 0x16;
const MAX_HEADERS: usize = 256;

#[derive(Debug, PartialEq, Eq)]
pub(crate) enum ParseResult {
    Done(Greeting),
    /// More bytes are needed to be sure. The value is the result if no more come.
    Partial(Greeting),
}

pub(crate) fn read(bytes: &[u8]) -> ParseResult {
    match bytes {
        [TLS_HANDSHAKE] | [TLS_HANDSHAKE, 3, ..] => read_tls(bytes),
        _ => read_http(bytes),
    }
}

/// A TLS library would refuse the hellos of old and small clients, such as BusyBox's, which the
/// real server may well accept.
fn read_tls(bytes: &[u8]) -> ParseResult {
    const CLIENT_HELLO: u8 = 1;
    let (mut records, mut handshake) = (Fields(bytes), vec![]);
    // A hello may be spread over any number of records.
    while let Some(header) = records.take(3)
        && let Some(record) = records.counted(2)
    {
        handshake.extend(record.0);
        let mut message = Fields(&handshake);
        if header[0] != TLS_HANDSHAKE || message.take(1) != Some(&[CLIENT_HELLO]) {
            return ParseResult::Done(Greeting::Web(None));
        }
        if let Some(hello) = message.counted(3) {
            return ParseResult::Done(Greeting::Web(server_name(hello)));
        }
    }
    ParseResult::Partial(Greeting::Web(None))
}

/// The hello's server name, unless it has two: servers differ on which one they would obey.
fn server_name(mut hello: Fields<'_>) -> Option<String> {
    const VERSION_AND_RANDOM: usize = 34;
    const SERVER_NAME: [u8; 2] = [0, 0];
    const HOST_NAME: [u8; 1] = [0];
    hello.take(VERSION_AND_RANDOM)?;
    let _session_ciphers_and_compression =
        (hello.counted(1)?, hello.counted(2)?, hello.counted(1)?);
    let (mut extensions, mut found) = (hello.counted(2)?, None);
    while !extensions.0.is_empty() {
        let (kind, data) = (extensions.take(2)?, extensions.counted(2)?);
        if kind == SERVER_NAME && found.replace(data).is_some() {
            return None;
        }
    }
    let mut names = found?.counted(2)?;
    let (kind, name) = (names.take(1)?, names.counted(2)?);
    normal_name(str::from_utf8(name.0).ok()?).filter(|_| kind == HOST_NAME && names.0.is_empty())
}

/// What is left to read of a TLS structure.
struct Fields<'a>(&'a [u8]);

impl<'a> Fields<'a> {
    fn take(&mut self, length: usize) -> Option<&'a [u8]> {
        self.0.split_off(..length)
    }

    /// A field that starts with its length, in `width` bytes.
    fn counted(&mut self, width: usize) -> Option<Self> {
        let length =
            self.take(width)?.iter().fold(0, |length, byte| length << 8 | usize::from(*byte));
        self.take(length).map(Self)
    }
}

fn read_http(bytes: &[u8]) -> ParseResult {
    let mut headers = [httparse::EMPTY_HEADER; MAX_HEADERS];
    let mut request = httparse::Request::new(&mut headers);
    let status = request.parse(bytes);
    // Once a request line has been seen, nothing that follows makes this another protocol.
    let nameless = if request.version.is_some() { Greeting::Web(None) } else { Greeting::Other };
    match status {
        Ok(httparse::Status::Complete(_)) => ParseResult::Done(Greeting::Web(host(&request))),
        Ok(httparse::Status::Partial) => ParseResult::Partial(nameless),
        Err(_) => ParseResult::Done(nameless),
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
