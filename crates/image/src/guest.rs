//! What a build needs to know of its guest's files, asked as root through envd.

use bytes::Bytes;
use futures_util::FutureExt;
use http::header::CONTENT_TYPE;
use http::{Request, StatusCode};
use http_body_util::{BodyExt, Limited};
use ortet_agent_client::{Agent, Body, Error, Result, full};
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::json;

/// The largest listing or `/etc/passwd`.
const MAX_REPLY_BYTES: usize = 32 << 20;

#[derive(Default, Deserialize)]
#[serde(default)]
struct Entry {
    name: String,
    #[serde(rename = "type")]
    kind: String,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Reply {
    entry: Entry,
    entries: Vec<Entry>,
}

/// Whether `path` is a folder, or a link to one.
pub(crate) async fn is_folder(agent: &Agent, path: &str) -> Result<bool> {
    let reply: Reply = ask(agent, "Stat", path).await?;
    Ok(reply.entry.kind == "FILE_TYPE_DIRECTORY")
}

/// The names in the folder at `path`, if it is one.
pub(crate) async fn list(agent: &Agent, path: &str) -> Result<Vec<String>> {
    let reply: Reply = ask(agent, "ListDir", path).await?;
    Ok(reply.entries.into_iter().map(|entry| entry.name).collect())
}

/// The home of a name, `uid` or `uid:gid`. As in Docker, it is `/` for one without an account.
pub(crate) async fn home(agent: &Agent, user: &str) -> Result<String> {
    let passwd = send(agent, Request::get("/files?path=/etc/passwd").body(full(""))?).await?;
    let passwd = String::from_utf8_lossy(passwd.as_deref().unwrap_or_default());
    let user = user.split(':').next();
    let home = passwd.lines().find_map(|line| {
        let fields: Vec<_> = line.split(':').collect();
        let matches = fields.first().copied() == user || fields.get(2).copied() == user;
        fields.get(5).copied().filter(|home| matches && home.starts_with('/'))
    });
    Ok(home.unwrap_or("/").into())
}

/// Writes a file at `path`, which needs no escaping in a query.
pub(crate) async fn write(agent: &Agent, path: &'static str, content: String) -> Result<()> {
    let request = Request::post(format!("/files?path={path}"));
    let request = request.header(CONTENT_TYPE, "application/octet-stream").body(full(content))?;
    let reply = send(agent, request).await?;
    reply.map(drop).ok_or_else(|| Error::Refused(format!("cannot write {path}")))
}

async fn ask<T: Default + DeserializeOwned>(agent: &Agent, method: &str, path: &str) -> Result<T> {
    let request = Request::post(format!("/filesystem.Filesystem/{method}"))
        .header(CONTENT_TYPE, "application/json")
        .body(full(json!({"path": path}).to_string()))?;
    let Some(reply) = send(agent, request).await? else { return Ok(T::default()) };
    serde_json::from_slice(&reply).map_err(|error| Error::Reply(error.to_string()))
}

/// The reply's body, or `None` if the path is missing or of the wrong kind.
async fn send(agent: &Agent, request: Request<Body>) -> Result<Option<Bytes>> {
    let (head, body) = agent.envd(request).await?.into_parts();
    // Unboxed, the compiler cannot prove that this future is `Send`.
    let body = Limited::new(body, MAX_REPLY_BYTES).collect().boxed().await;
    let body = body.map_err(|error| Error::Reply(error.to_string()))?.to_bytes();
    match head.status {
        StatusCode::OK => Ok(Some(body)),
        StatusCode::NOT_FOUND | StatusCode::BAD_REQUEST => Ok(None),
        _ => Err(Error::Refused(format!("{:.500}", String::from_utf8_lossy(&body)))),
    }
}
