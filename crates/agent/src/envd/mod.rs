//! E2B's envd protocol: two Connect services and a few plain routes.
//!
//! As in E2B, file operations run as root. The user of a request only decides where relative paths
//! start and who owns what is created.

mod caller;
mod connect;
mod content;
mod download;
mod entry;
mod filesystem;
mod inotify;
mod multipart;
mod process;
mod tree;
mod upload;
mod watch;
mod write_lock;

use std::rc::Rc;
use std::sync::Arc;

use http::header::{self, HeaderValue};
use http::{Method, StatusCode};

use self::caller::{Caller, Located, View};
use self::watch::Watchers;
use self::write_lock::WriteLocks;
use crate::error::{Code, Result};
use crate::guest::Guest;
use crate::web::{self, Request, Response};

/// The state of the envd service.
pub struct Envd {
    guest: Rc<Guest>,
    watchers: Watchers,
    write_locks: Arc<WriteLocks>,
}

impl Envd {
    pub fn new(guest: Rc<Guest>) -> Self {
        Self { guest, watchers: Watchers::default(), write_locks: Arc::default() }
    }
}

pub async fn handle(envd: &Envd, request: Request) -> Response {
    let from_browser = request.headers().contains_key(header::ORIGIN);
    let mut response = route(envd, request).await.unwrap_or_else(web::failure);
    if from_browser {
        let allowed = [
            header::ACCESS_CONTROL_ALLOW_ORIGIN,
            header::ACCESS_CONTROL_ALLOW_METHODS,
            header::ACCESS_CONTROL_EXPOSE_HEADERS,
        ];
        response.headers_mut().extend(allowed.map(|name| (name, HeaderValue::from_static("*"))));
    }
    response
}

async fn route(envd: &Envd, request: Request) -> Result<Response> {
    let Envd { guest, watchers, write_locks } = envd;
    let uri = request.uri().clone();
    let caller = Caller::of(guest, &request);
    match (request.method().clone(), uri.path()) {
        (Method::GET | Method::HEAD, "/health") => Ok(web::empty(StatusCode::NO_CONTENT)),
        (Method::GET, "/envs") => Ok(web::json(&caller.located().await?.identity.env)),
        (Method::GET | Method::HEAD, "/files") => {
            download::download(caller.located().await?, request).await
        }
        (Method::POST, "/files") => {
            upload::upload(write_locks.clone(), caller.located().await?, request).await
        }
        (Method::GET, "/tree") => tree::download(caller.located().await?, request).await,
        (Method::PUT, "/tree") => tree::upload(caller.located().await?, request).await,
        (Method::OPTIONS, _) => {
            let mut response = web::empty(StatusCode::NO_CONTENT);
            if let Some(asked) = request.headers().get(header::ACCESS_CONTROL_REQUEST_HEADERS) {
                response.headers_mut().insert(header::ACCESS_CONTROL_ALLOW_HEADERS, asked.clone());
            }
            Ok(response)
        }
        (Method::POST, path) => {
            let result = if let Some(method) = path.strip_prefix("/process.Process/") {
                process::call(guest, caller, method, request).await
            } else if let Some(method) = path.strip_prefix("/filesystem.Filesystem/") {
                filesystem::call(watchers, caller, method, request).await
            } else {
                return Err(web::no_route(&request));
            };
            Ok(result.unwrap_or_else(connect::failure))
        }
        _ => Err(web::no_route(&request)),
    }
}

fn query(request: &Request, name: &str) -> Option<String> {
    let mut pairs = form_urlencoded::parse(request.uri().query()?.as_bytes());
    pairs.find(|(key, _)| key == name).map(|(_, value)| value.into_owned())
}

fn no_method(method: &str) -> crate::error::Error {
    Code::Unimplemented.error(format!("there is no method {method}"))
}
