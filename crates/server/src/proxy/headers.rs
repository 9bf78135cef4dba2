//! Which headers cross into a guest and back.

use http::header::{
    AUTHORIZATION, CONNECTION, EXPECT, PROXY_AUTHENTICATE, PROXY_AUTHORIZATION, UPGRADE,
};
use http::uri::Authority;
use http::{HeaderMap, HeaderValue};
use ortet_api::header::{ACCESS_TOKEN, API_KEY, TRAFFIC_TOKEN};
use ortet_node::SandboxInfo;

use super::target::{ID_HEADERS, PORT_HEADERS};
use crate::extract::bearer;
use crate::keys::{KEY_PREFIX, Keys};
use crate::secret;

/// The port of the code interpreter's server.
const INTERPRETER_PORT: u16 = 49999;

/// Tells that server to run no code for this request. A guest never learns its own token, and other
/// servers on the port stay as open as those on any other.
pub(super) const TOKEN_MISSING: &str = "ortet-access-token-missing";

/// Whether a request must carry [`TOKEN_MISSING`].
pub(super) fn lacks_interpreters_token(
    headers: &HeaderMap,
    sandbox: &SandboxInfo,
    port: u16,
) -> bool {
    let is_given = |token| headers.get(ACCESS_TOKEN).is_some_and(|it| secret::same(it, token));
    port == INTERPRETER_PORT && sandbox.access_token.as_deref().is_some_and(|it| !is_given(it))
}

/// Removes what opens this node or this sandbox. A fork inherits its parent's memory, so even a
/// sandbox's own tokens stay out of it. An app in the guest still gets keys of its own.
pub(super) fn remove_credentials(headers: &mut HeaderMap, sandbox: &SandboxInfo, keys: &Keys) {
    remove_keys(headers, |key| {
        key.starts_with(KEY_PREFIX.as_bytes()) || keys.identify(key).is_some()
    });
    if let Some(token) = &sandbox.access_token
        && headers.get_all(ACCESS_TOKEN).iter().any(|value| secret::same(value, token))
    {
        headers.remove(ACCESS_TOKEN);
    }
    for name in [TRAFFIC_TOKEN].into_iter().chain(ID_HEADERS).chain(PORT_HEADERS) {
        headers.remove(name);
    }
}

pub(crate) fn remove_keys(headers: &mut HeaderMap, is_key: impl Fn(&[u8]) -> bool) {
    if headers.get_all(API_KEY).iter().any(|value| is_key(value.as_bytes())) {
        headers.remove(API_KEY);
    }
    if headers.get_all(AUTHORIZATION).iter().filter_map(bearer).any(is_key) {
        headers.remove(AUTHORIZATION);
    }
}

fn connection_options(headers: &HeaderMap) -> impl Iterator<Item = &str> {
    let values = headers.get_all(CONNECTION).iter().filter_map(|value| value.to_str().ok());
    values.flat_map(|value| value.split(',')).map(str::trim)
}

/// Removes what describes one connection and not the message.
pub(crate) fn remove_hop_by_hop(headers: &mut HeaderMap) {
    let named: Vec<String> = connection_options(headers).map(str::to_owned).collect();
    for name in named.iter().map(String::as_str).chain(["keep-alive", "proxy-connection"]) {
        headers.remove(name);
    }
    for name in [CONNECTION, UPGRADE, EXPECT, PROXY_AUTHENTICATE, PROXY_AUTHORIZATION] {
        headers.remove(name);
    }
}

/// The protocol that a request asks to switch to.
pub(super) fn upgrade(headers: &HeaderMap) -> Option<HeaderValue> {
    let asked = connection_options(headers).any(|option| option.eq_ignore_ascii_case("upgrade"));
    // After h2c, later requests would reach the guest unread, with any key that they carry.
    headers.get(UPGRADE).filter(|protocol| asked && *protocol != "h2c").cloned()
}

/// The `Host` that a `maskRequestHost` stands for, unless that is no host.
pub(crate) fn masked_host(mask: &str, port: u16) -> Option<HeaderValue> {
    let host: Authority = mask.replace("${PORT}", &port.to_string()).parse().ok()?;
    host.as_str().parse().ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn headers_that_connection_names_go_with_it() {
        let mut headers: HeaderMap = [
            ("connection", "keep-alive, Upgrade, X-Hop"),
            ("upgrade", "websocket"),
            ("x-hop", "1"),
            ("x-kept", "1"),
        ]
        .into_iter()
        .map(|(name, value)| (name.parse().unwrap(), value.parse().unwrap()))
        .collect();
        assert_eq!(upgrade(&headers).unwrap(), "websocket");
        remove_hop_by_hop(&mut headers);
        assert_eq!(headers.keys().collect::<Vec<_>>(), ["x-kept"]);
    }

    #[test]
    fn a_mask_can_only_ever_be_a_host() {
        assert_eq!(masked_host("localhost:${PORT}", 81).unwrap(), "localhost:81");
        for mask in ["", "a\r\nx-injected: 1", "a/b", "${OTHER}"] {
            assert_eq!(masked_host(mask, 81), None, "{mask}");
        }
    }
}
