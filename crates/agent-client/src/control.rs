//! The control calls that a running sandbox needs, and the plumbing of every control call.

use std::time::Duration;

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use futures_util::stream::{FuturesUnordered, StreamExt};
use http::header::{CONNECTION, UPGRADE};
use http::{Request, Response};
use http_body_util::{BodyExt, Limited};
use hyper::body::Incoming;
use ortet_agent_proto::CONTROL_PORT;
use ortet_agent_proto::control::{self, Failure, PROGRAMS_BATCH_BYTES, Port, Programs, route};
use serde::Serialize;
use serde::de::DeserializeOwned;
use tokio::time::{MissedTickBehavior, interval, timeout};

use crate::{Agent, Body, Error, Metrics, Result, TrustedAuthority, Tunnel, full, socket};

/// The largest reply.
pub(crate) const MAX_REPLY_BYTES: usize = 64 << 10;

/// A booting guest drops packets, and TCP would wait a second or more to try again. So a new
/// attempt starts this often, while earlier ones get [`CONNECT_TIMEOUT`] to be answered.
const CONNECT_INTERVAL: Duration = Duration::from_millis(100);
const CONNECT_TIMEOUT: Duration = Duration::from_secs(2);

impl Agent {
    /// Waits until a booting guest's agent answers, which may be never.
    pub async fn wait_ready(&self) -> Result<()> {
        let mut knocks = FuturesUnordered::new();
        let mut ticks = interval(CONNECT_INTERVAL);
        ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
        let connection = loop {
            tokio::select! {
                _ = ticks.tick() => knocks.push(timeout(CONNECT_TIMEOUT, self.pool.connect(CONTROL_PORT))),
                Some(knock) = knocks.next() => if let Ok(Ok(connection)) = knock {
                    break connection;
                },
            }
        };
        drop(knocks);
        self.pool.keep(connection);
        match self.call(route::VERSION, &()).await? {
            version if version == self.version => Ok(()),
            version => Err(Error::Version { found: version, expected: self.version }),
        }
    }

    /// Has the guest drop most of its file cache, whose pages then come back to the host.
    pub async fn reclaim(&self, how: control::Reclaim) -> Result<()> {
        self.call(route::RECLAIM, &how).await
    }

    /// Has the guest's programs trust `authority`, and gives the reason if some of them will not.
    /// An agent that is too old for this fails with [`Error::NotFound`].
    pub async fn trust(&self, authority: &TrustedAuthority) -> Result<Option<String>> {
        self.call(route::TRUST, authority).await
    }

    /// Takes a temporary authority off the disk, until the next command.
    pub async fn withdraw_trust(&self) -> Result<()> {
        self.call(route::WITHDRAW_TRUST, &()).await
    }

    /// Mounts those of a VM's volumes that it does not have yet, and gives the reason if it cannot.
    /// An agent that is too old for this fails with [`Error::NotFound`].
    pub async fn mount_volumes(&self, all: &[crate::VolumeMount]) -> Result<Option<String>> {
        self.call(route::VOLUMES, &all).await
    }

    /// Connects to a TCP port in the users' network. With `loopback`, that may be a listener bound
    /// only to `127.0.0.1` or `::1`.
    pub async fn tunnel(&self, port: u16, loopback: bool) -> Result<Tunnel> {
        let request = stream_request(route::TUNNEL, &Port { number: port, loopback })?
            .header(CONNECTION, "upgrade")
            .header(UPGRADE, "tcp")
            .body(Body::default())?;
        let mut connection = self.pool.connect(CONTROL_PORT).await?;
        let response = connection.send(request).await?;
        match response.status().as_u16() {
            101 => {
                // What was last written to a tunnel must still arrive after it is dropped.
                connection.with_stream(|stream| socket::reset_on_close(stream, false));
                Ok(Tunnel::new(hyper::upgrade::on(response).await?))
            }
            control::STATUS_PORT_CLOSED => Err(Error::PortClosed(port)),
            _ => Err(read_failure(response).await),
        }
    }

    /// Reads the guest's use of CPU, memory and disk.
    pub async fn metrics(&self) -> Result<Metrics> {
        self.call(route::METRICS, &()).await
    }

    /// Gives `None` if the guest is at work. An agent that is too old for this fails with
    /// [`Error::NotFound`].
    pub async fn idleness(&self) -> Result<Option<crate::Idle>> {
        self.call(route::IDLENESS, &()).await
    }

    /// Takes the programs that have started since the last call, if [`Metrics::has_programs`].
    pub async fn programs(&self) -> Result<Programs> {
        let (response, mut connection) =
            self.pool.send(CONTROL_PORT, json_request(route::PROGRAMS, &())?).await?;
        // JSON can take six bytes for one, and the last program may go beyond the batch's size.
        let body = Limited::new(response.into_body(), 8 * PROGRAMS_BATCH_BYTES).collect().await;
        let programs = from_json(&body.map_err(|error| Error::transport(&*error))?.to_bytes())?;
        if connection.ready().await.is_ok() {
            self.pool.keep(connection);
        }
        Ok(programs)
    }

    pub(crate) async fn call<T: DeserializeOwned>(
        &self,
        route: &str,
        arguments: &impl Serialize,
    ) -> Result<T> {
        let (response, mut connection) =
            self.pool.send(CONTROL_PORT, json_request(route, arguments)?).await?;
        let reply = read_reply(response).await?;
        if connection.ready().await.is_ok() {
            self.pool.keep(connection);
        }
        Ok(reply)
    }
}

pub(crate) fn to_json(value: &impl Serialize) -> Result<Vec<u8>> {
    serde_json::to_vec(value).map_err(|error| Error::Request(error.to_string()))
}

pub(crate) fn from_json<T: DeserializeOwned>(bytes: &[u8]) -> Result<T> {
    serde_json::from_slice(bytes).map_err(|error| Error::Reply(error.to_string()))
}

pub(crate) fn json_request(route: &str, arguments: &impl Serialize) -> Result<Request<Body>> {
    Ok(Request::post(route).body(full(to_json(arguments)?))?)
}

/// The head of a call whose body is not its arguments.
pub(crate) fn stream_request(
    route: &str,
    arguments: &impl Serialize,
) -> Result<http::request::Builder> {
    Ok(Request::post(route).header(control::ARGUMENTS, STANDARD.encode(to_json(arguments)?)))
}

async fn read_json<T: DeserializeOwned>(response: Response<Incoming>) -> Result<T> {
    let body = Limited::new(response.into_body(), MAX_REPLY_BYTES).collect().await;
    from_json(&body.map_err(|error| Error::transport(&*error))?.to_bytes())
}

pub(crate) async fn read_reply<T: DeserializeOwned>(response: Response<Incoming>) -> Result<T> {
    if response.status().is_success() {
        read_json(response).await
    } else {
        Err(read_failure(response).await)
    }
}

pub(crate) async fn read_failure(response: Response<Incoming>) -> Error {
    let status = response.status().as_u16();
    match read_json::<Failure>(response).await {
        Ok(failure) if status == control::STATUS_NOT_FOUND => Error::NotFound(failure.message),
        Ok(failure) if status == control::STATUS_UNKNOWN_USER => {
            Error::UnknownUser(failure.message)
        }
        Ok(failure) if status == http::StatusCode::INSUFFICIENT_STORAGE => {
            Error::DiskFull(failure.message)
        }
        Ok(failure) => Error::Refused(failure.message),
        Err(error) => error,
    }
}
