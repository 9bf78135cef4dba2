//! Keeps a guest's response from acting for the API's origin, where the console keeps its key.
//!
//! A sandbox's host name is an origin of its own. The other two ways into a sandbox are not, and root
//! in a guest chooses every header and byte of the response.
//!
//! | Way | A browser can | So the response |
//! |---|---|---|
//! | Headers | Only `fetch` it, but at any path, such as the console's | Is never cached |
//! | Signed URL | Also open it as a page | Also runs no script, and has no origin |

use http::header::{CACHE_CONTROL, CONTENT_SECURITY_POLICY, SET_COOKIE, X_CONTENT_TYPE_OPTIONS};
use http::{HeaderMap, HeaderValue};

/// A browser applies these to the whole origin, and not only to their response.
const ORIGIN_WIDE: [&str; 6] = [
    "alt-svc",
    "clear-site-data",
    "nel",
    "report-to",
    "reporting-endpoints",
    "strict-transport-security",
];

/// An honest agent sends every file as a download, so no page of its has to work.
const SANDBOXED: HeaderValue =
    HeaderValue::from_static("sandbox allow-downloads; default-src 'none'");

/// For every response of a guest's that has the API's origin.
pub(super) fn confine(headers: &mut HeaderMap) {
    headers.insert(CACHE_CONTROL, HeaderValue::from_static("no-store"));
    for name in ORIGIN_WIDE {
        headers.remove(name);
    }
}

/// For those of the guest agent, which is what a signed URL leads to.
pub(super) fn confine_file(headers: &mut HeaderMap) {
    headers.insert(CONTENT_SECURITY_POLICY, SANDBOXED);
    headers.insert(X_CONTENT_TYPE_OPTIONS, HeaderValue::from_static("nosniff"));
    headers.remove(SET_COOKIE);
    headers.remove("service-worker-allowed");
}

#[cfg(test)]
mod tests {
    use axum::response::IntoResponse;
    use http::Request;

    use super::*;
    use crate::proxy::{Ending, Target};

    const HOSTILE: [(&str, &str); 5] = [
        ("cache-control", "max-age=9999"),
        ("clear-site-data", "\"storage\""),
        ("content-security-policy", "default-src *"),
        ("service-worker-allowed", "/"),
        ("set-cookie", "a=b"),
    ];

    /// Which of a guest's hostile headers reach the client unchanged.
    fn passed(url: &str, headers: &[(&str, &str)]) -> Vec<&'static str> {
        let request = headers.iter().fold(Request::get(url), |it, (k, v)| it.header(*k, *v));
        let request = request.body(()).unwrap();
        let ending = Ending::of(&Target::of(&request).unwrap().unwrap(), &request);
        let response = ending.respond(Ok((HOSTILE, ()).into_response()));
        let sent: &HeaderMap = response.headers();
        let kept = |(name, value): &(&str, &str)| sent.get_all(*name).iter().any(|it| it == value);
        HOSTILE.into_iter().filter(kept).map(|(name, _)| name).collect()
    }

    #[test]
    fn a_guest_speaks_for_no_origin_but_its_own() {
        assert!(passed("/files?signature=s", &[]).is_empty());
        assert!(passed("/proxy/files?signature=s", &[]).is_empty());
        // A client of an app in the guest needs its cookies, and the console has none.
        let by_headers = [("e2b-sandbox-id", "ia"), ("e2b-sandbox-port", "80")];
        let harmless = ["content-security-policy", "service-worker-allowed", "set-cookie"];
        assert_eq!(passed("/console/", &by_headers), harmless);
        assert_eq!(passed("/console/", &[("host", "80-ia.localhost")]).len(), HOSTILE.len());
    }
}
