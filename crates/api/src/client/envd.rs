//! The agent in one sandbox, reached through the node's proxy: its connection, and files.

use base64::prelude::{BASE64_STANDARD, Engine};
use bytes::Bytes;
use reqwest::header::{AUTHORIZATION, CONTENT_TYPE, HeaderValue};
use reqwest::{Body, Method, RequestBuilder, Response};
use serde_json::{Value, json};

use super::{Client, Error, MAX_REPLY, Result, call, read, secret_header, send};
use crate::{Sandbox, header};

const ENVD_PORT: u16 = 49983;

/// Commands and files in one sandbox. The API key is never sent with these requests.
#[derive(Clone)]
pub struct Envd {
    client: Client,
    id: String,
    token: Option<String>,
    user: Option<String>,
    service: Option<String>,
}

impl Client {
    /// The agent in a sandbox that was just created, forked or connected to.
    pub fn envd(&self, sandbox: &Sandbox) -> Envd {
        Envd::new(self, &sandbox.sandbox_id, sandbox.envd_access_token.as_deref())
    }
}

impl Envd {
    /// The agent in the sandbox `id`, whose `envdAccessToken` is `token`.
    pub fn new(client: &Client, id: &str, token: Option<&str>) -> Self {
        Self {
            client: client.clone(),
            id: id.to_owned(),
            token: token.map(str::to_owned),
            user: None,
            service: None,
        }
    }

    /// Acts as `user` (a name or a uid), or as the template's default user.
    #[must_use]
    pub fn as_user(self, user: Option<&str>) -> Self {
        Self { user: user.map(str::to_owned), ..self }
    }

    /// Acts in a service of the sandbox's Compose project, or else where the template says.
    #[must_use]
    pub fn in_service(self, service: Option<&str>) -> Self {
        Self { service: service.map(str::to_owned), ..self }
    }

    /// The sandbox's id.
    pub fn sandbox_id(&self) -> &str {
        &self.id
    }

    /// A request to the agent, at the path made of `segments`.
    pub fn request(&self, method: Method, segments: &[&str]) -> Result<RequestBuilder> {
        let mut request = self
            .client
            .anonymous(method, segments)?
            .header(header::SANDBOX_ID, &self.id)
            .header(header::SANDBOX_PORT, ENVD_PORT);
        if let Some(token) = &self.token {
            request = request.header(header::ACCESS_TOKEN, secret_header(token)?);
        }
        if let Some(service) = &self.service {
            let name = HeaderValue::try_from(service).map_err(|_| Error::Name(service.clone()))?;
            request = request.header(header::SERVICE, name);
        }
        if let Some(user) = &self.user {
            let name = BASE64_STANDARD.encode(format!("{user}:"));
            request = request.header(AUTHORIZATION, format!("Basic {name}"));
        }
        Ok(request)
    }

    /// Calls a unary method, such as `("filesystem.Filesystem", "Stat")`.
    pub async fn rpc(&self, service: &str, method: &str, request: &Value) -> Result<Value> {
        call(self.request(Method::POST, &[service, method])?.json(request)).await
    }

    /// Whether `path` is a folder, or a link to one.
    pub async fn is_folder(&self, path: &str) -> Result<bool> {
        match self.rpc("filesystem.Filesystem", "Stat", &json!({"path": path})).await {
            Ok(reply) => Ok(reply["entry"]["type"] == "FILE_TYPE_DIRECTORY"),
            Err(error) if error.is_rpc("not_found") => Ok(false),
            Err(error) => Err(error),
        }
    }

    /// Reads a file of up to 256 MiB into memory.
    pub async fn read_file(&self, path: &str) -> Result<Bytes> {
        read(send(self.at(Method::GET, "files", path)?).await?, MAX_REPLY).await
    }

    /// Writes a file, making its parents.
    pub async fn write_file(&self, path: &str, body: impl Into<Body>) -> Result<()> {
        let request = self.at(Method::POST, "files", path)?;
        send(request.header(CONTENT_TYPE, "application/octet-stream").body(body)).await.map(drop)
    }

    /// Streams the file or folder at `path` as a tar whose one top entry is named `root`.
    /// The guest writes the tar, so trust nothing in it.
    pub async fn read_tree(&self, path: &str) -> Result<Response> {
        send(self.at(Method::GET, "tree", path)?).await
    }

    /// Unpacks a tar whose one top entry is named `root`, so that this entry becomes `path`.
    pub async fn write_tree(&self, path: &str, tar: Body) -> Result<()> {
        let request = self.at(Method::PUT, "tree", path)?;
        send(request.header(CONTENT_TYPE, "application/x-tar").body(tar)).await.map(drop)
    }

    fn at(&self, method: Method, route: &str, path: &str) -> Result<RequestBuilder> {
        let query = [("path", Some(path)), ("username", self.user.as_deref())];
        Ok(self.request(method, &[route])?.query(&query))
    }
}
