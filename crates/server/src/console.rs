//! Serves the console's files, which are built from `console/src`. They hold no data, so they need
//! no key. [`crate::proxy`] keeps guests' content from running on the same origin.

use axum::response::{IntoResponse, Redirect, Response};
use http::header::{
    ALLOW, CACHE_CONTROL, CONTENT_SECURITY_POLICY, CONTENT_TYPE, REFERRER_POLICY,
    X_CONTENT_TYPE_OPTIONS,
};
use http::{Method, Request, StatusCode};

use crate::error::ApiError;
use crate::secret;

macro_rules! built {
    ($name:literal) => {
        include_str!(concat!("../../../console/dist/", $name))
    };
}

const PAGE: &str = built!("index.html");
const SCRIPT: &str = "text/javascript; charset=utf-8";
const ASSETS: [(&str, &str, &str); 5] = [
    ("console.js", SCRIPT, built!("console.js")),
    ("xterm.js", SCRIPT, built!("xterm.js")),
    ("console.css", "text/css; charset=utf-8", built!("console.css")),
    ("icon.svg", "image/svg+xml", built!("icon.svg")),
    ("licenses.txt", "text/plain; charset=utf-8", built!("licenses.txt")),
];

/// Scripts go by a nonce and not by `'self'`, since a signed URL serves a guest's files from this
/// origin. Inline styles are the terminal's, and can load nothing.
const POLICY: &str = "default-src 'none'; script-src 'nonce-NONCE'; style-src 'self' 'unsafe-inline'; \
    img-src 'self'; connect-src 'self'; worker-src 'none'; base-uri 'none'; form-action 'none'; \
    frame-ancestors 'none'; require-trusted-types-for 'script'; trusted-types 'none'";

/// The response to a request for the console, or `None` if the request is for the API.
pub(crate) fn respond<B>(request: &Request<B>) -> Option<Response> {
    let path = request.uri().path();
    let is_read = matches!(*request.method(), Method::GET | Method::HEAD);
    if is_read && path == "/console" {
        return Some(Redirect::temporary("/console/").into_response());
    }
    let path = path.strip_prefix("/console/")?;
    if !is_read {
        let refusal = ApiError::new(StatusCode::METHOD_NOT_ALLOWED, "The console takes only GET");
        return Some(([(ALLOW, "GET,HEAD")], refusal).into_response());
    }
    let nonce = hex::encode(secret::random::<16>());
    let file = match path.strip_prefix("assets/") {
        // The page reads the rest of the path, so each of its views has a URL.
        None => ([(CONTENT_TYPE, "text/html; charset=utf-8")], PAGE.replace("NONCE", &nonce))
            .into_response(),
        Some(name) => match ASSETS.iter().find(|asset| asset.0 == name) {
            Some(&(_, kind, text)) => ([(CONTENT_TYPE, kind)], text).into_response(),
            None => {
                ApiError::new(StatusCode::NOT_FOUND, "The console has no such file").into_response()
            }
        },
    };
    let policy = [(CONTENT_SECURITY_POLICY, POLICY.replace("NONCE", &nonce))];
    // With nothing in a browser's cache, no guest's reply to the same URL can update an entry.
    let caution = [
        (CACHE_CONTROL, "no-store"),
        (REFERRER_POLICY, "no-referrer"),
        (X_CONTENT_TYPE_OPTIONS, "nosniff"),
    ];
    // A sandbox's host name is on the same site, and its pages may open the console in a window.
    let isolation = [
        ("cross-origin-opener-policy", "same-origin"),
        ("cross-origin-resource-policy", "same-origin"),
        ("origin-agent-cluster", "?1"),
    ];
    Some((policy, caution, isolation, file).into_response())
}
