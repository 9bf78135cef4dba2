//! Which sandbox and port a request is for, if it is for one at all.

use http::header::HOST;
use http::{HeaderMap, Request, Uri};
use ortet_agent_proto::ENVD_PORT;
use ortet_api::header::{SANDBOX_ID, SANDBOX_PORT};

use crate::error::ApiError;

/// E2B's names, then the other spelling that clients use.
pub(super) const ID_HEADERS: [&str; 2] = [SANDBOX_ID, "x-agentenv-sandbox-id"];
pub(super) const PORT_HEADERS: [&str; 2] = [SANDBOX_PORT, "x-agentenv-target-port"];
const MAX_ID_BYTES: usize = 64;

#[derive(Debug, PartialEq)]
pub(crate) struct Target {
    /// Absent from the SDKs' file URLs, where only the signature tells.
    pub id: Option<String>,
    pub port: u16,
    /// The path and query to ask the sandbox for.
    pub uri: Uri,
}

impl Target {
    /// `None` for a request to the API. A sandbox's host name wins over headers and paths, so that a
    /// page served from one sandbox cannot pass another's content off as its own.
    pub fn of<B>(request: &Request<B>) -> Result<Option<Self>, ApiError> {
        let headers = request.headers();
        let url = request.uri().path_and_query().map_or("/", |url| url.as_str());
        if let Some((port, id)) = by_host_header(headers) {
            return Self::new(Some(id), port, url);
        }
        let inner = url
            .strip_prefix("/proxy")
            .filter(|rest| rest.is_empty() || rest.starts_with(['/', '?']));
        let url = inner.unwrap_or(url);
        if let Some(id) = first(headers, ID_HEADERS) {
            if !is_id(id) {
                return Err(ApiError::invalid("A sandbox id is 1 to 64 of a-z, 0-9, '-' and '_'"));
            }
            let port = first(headers, PORT_HEADERS).and_then(port).ok_or_else(|| {
                ApiError::invalid("Name a port from 1 to 65535 in the E2b-Sandbox-Port header")
            })?;
            return Self::new(Some(id.to_owned()), port, url);
        }
        if url.starts_with("/files?") {
            // A browser sends this for a script that would then answer for the whole origin.
            if headers.contains_key("service-worker") {
                return Err(ApiError::invalid("A sandbox's file cannot be a service worker here"));
            }
            return Self::new(None, ENVD_PORT, url);
        }
        match inner {
            None => Ok(None),
            Some(_) => Err(ApiError::invalid(
                "Name the sandbox and port in the E2b-Sandbox-Id and E2b-Sandbox-Port headers",
            )),
        }
    }

    fn new(id: Option<String>, port: u16, url: &str) -> Result<Option<Self>, ApiError> {
        let uri = if url.starts_with('/') { url.parse() } else { format!("/{url}").parse() };
        let uri = uri.map_err(|error| ApiError::invalid(format!("Invalid path: {error}")))?;
        Ok(Some(Self { id, port, uri }))
    }
}

pub(super) fn by_host_header(headers: &HeaderMap) -> Option<(u16, String)> {
    by_host(headers.get(HOST)?.to_str().ok()?)
}

/// Reads `PORT-ID.anything`. The domain is not compared: clients may know several for one server.
fn by_host(host: &str) -> Option<(u16, String)> {
    let (label, _) = host.split_once('.')?;
    let (digits, id) = label.split_once('-')?;
    let port = port(digits)?;
    // A second dash means some other name, such as 10-0-0-1.example.com.
    (is_id(id) && !id.contains('-')).then(|| (port, id.to_ascii_lowercase()))
}

fn first<'a>(headers: &'a HeaderMap, names: [&str; 2]) -> Option<&'a str> {
    let value = names.into_iter().find_map(|name| headers.get(name))?;
    Some(value.to_str().unwrap_or_default())
}

fn port(digits: &str) -> Option<u16> {
    digits.parse().ok().filter(|port| *port != 0)
}

fn is_id(id: &str) -> bool {
    (1..=MAX_ID_BYTES).contains(&id.len())
        && id.bytes().all(|byte| byte.is_ascii_alphanumeric() || matches!(byte, b'-' | b'_'))
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn target(url: &str, headers: &[(&str, &str)]) -> String {
        let request = Request::get(url);
        let request = headers.iter().fold(request, |request, (k, v)| request.header(*k, *v));
        match Target::of(&request.body(()).unwrap()) {
            Ok(Some(Target { id, port, uri })) => {
                format!("{} {port} {uri}", id.unwrap_or_default())
            }
            Ok(None) => "api".to_owned(),
            Err(error) => error.status.as_u16().to_string(),
        }
    }

    #[test]
    fn each_of_the_three_routes_names_a_sandbox() {
        let e2b = [("E2b-Sandbox-Id", "ia"), ("E2b-Sandbox-Port", "80")];
        let other = [("x-agentenv-sandbox-id", "ib"), ("x-agentenv-target-port", "81")];
        assert_eq!(target("/a%2Fb?c", &e2b), "ia 80 /a%2Fb?c");
        assert_eq!(target("/proxy/proxy/a", &e2b), "ia 80 /proxy/a");
        assert_eq!(target("/proxying", &e2b), "ia 80 /proxying");
        assert_eq!(target("/proxy?a", &other), "ib 81 /?a");
        assert_eq!(target("/proxy/a", &[("host", "82-IC.a.test:1"), e2b[0]]), "ic 82 /proxy/a");
        assert_eq!(target("/files?signature=s", &[]), " 49983 /files?signature=s");
    }

    #[test]
    fn other_requests_go_to_the_api_and_half_named_ones_are_refused() {
        for host in ["api.a.test", "127.0.0.1:8000", "10-0-0-1.a.test", "my-node.a.test", "8-ia"] {
            assert_eq!(target("/health", &[("host", host)]), "api");
        }
        assert_eq!(target("/proxy/a", &[]), "400");
        for port in ["0", "65536", "http", ""] {
            assert_eq!(target("/", &[("e2b-sandbox-id", "ia"), ("e2b-sandbox-port", port)]), "400");
        }
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn a_host_name_gives_back_its_port_and_id(port in 1_u16.., id in "[a-z0-9]{1,30}", rest in ".*") {
            prop_assert_eq!(by_host(&format!("{port}-{id}.{rest}")), Some((port, id)));
        }
    }
}
