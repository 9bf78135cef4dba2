//! The calls that the lifecycle makes, and the plumbing of every control call.

use std::time::{Duration, SystemTime};

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use futures_util::stream::{FuturesUnordered, StreamExt};
use http::header::{CONNECTION, UPGRADE};
use http::{Request, Response};
use http_body_util::{BodyExt, Limited};
use hyper::body::Incoming;
use ortet_agent_proto::control::{self, Failure, Init, Initialized, Port, route};
use ortet_agent_proto::{CONTROL_PORT, VERSION};
use serde::Serialize;
use serde::de::DeserializeOwned;
use tokio::time::{MissedTickBehavior, interval, timeout};

use crate::{Agent, Body, Error, Freeze, Identity, Metrics, Result, Tunnel, full, socket};

/// The largest JSON reply.
const MOST_REPLY_BYTES: usize = 64 << 10;

/// How far behind the host's a guest's clock may be when its processes are thawed.
const CLOCK_TOLERANCE: Duration = Duration::from_millis(250);

/// How often the time is sent before a host that is too busy settles for a late clock.
const CLOCK_ATTEMPTS: u32 = 20;

/// A booting guest drops packets, and TCP would wait a second or more to try again. So a new
/// attempt starts this often, while earlier ones get [`KNOCK_PATIENCE`] to be answered.
const KNOCK_INTERVAL: Duration = Duration::from_millis(100);
const KNOCK_PATIENCE: Duration = Duration::from_secs(2);

impl Agent {
    /// Waits until a booting guest's agent answers, which may be never.
    pub async fn wait_ready(&self) -> Result<()> {
        let mut knocks = FuturesUnordered::new();
        let mut ticks = interval(KNOCK_INTERVAL);
        ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
        let connection = loop {
            tokio::select! {
                _ = ticks.tick() => knocks.push(timeout(KNOCK_PATIENCE, self.pool.connect(CONTROL_PORT))),
                Some(knock) = knocks.next() => if let Ok(Ok(connection)) = knock {
                    break connection;
                },
            }
        };
        drop(knocks);
        self.pool.keep(connection);
        check_version(self.call(route::VERSION, &()).await?)
    }

    /// Call this after each boot, restore and adoption; it is idempotent. It ends all other
    /// connections to the agent, reseeds the kernel, applies `identity`, sets the clock and thaws.
    ///
    /// That takes one round trip, unless the guest finds that the time was stale on arrival.
    pub async fn init(&self, identity: &Identity) -> Result<()> {
        self.disconnect();
        let mut init = Init {
            identity: identity.clone(),
            entropy: [0; 32],
            now: Duration::ZERO,
            tolerance: CLOCK_TOLERANCE,
        };
        getrandom::fill(&mut init.entropy).map_err(Error::Entropy)?;
        let mut connection = self.pool.connect(CONTROL_PORT).await?;
        for attempt in 1..=CLOCK_ATTEMPTS {
            if attempt == CLOCK_ATTEMPTS {
                init.tolerance = Duration::MAX;
            }
            init.now = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
            let reply: Initialized =
                read_reply(connection.send(json_request(route::INIT, &init)?).await?).await?;
            check_version(reply.version)?;
            if reply.thawed {
                connection.ready().await?;
                self.pool.keep(connection);
                return Ok(());
            }
        }
        Err(Error::Reply("it does not thaw".into()))
    }

    /// Stops the guest's processes for a capture; the agent itself goes on. Follow it with
    /// [`Agent::thaw`] or [`Agent::init`] even if it fails, as with [`Error::NotFrozen`].
    pub async fn freeze(&self, what: Freeze) -> Result<()> {
        self.call(route::FREEZE, &what).await
    }

    /// Undoes any freeze.
    pub async fn thaw(&self) -> Result<()> {
        self.call(route::THAW, &()).await
    }

    /// Has commands run although the guest's processes are frozen, until the next [`Agent::init`],
    /// which kills whatever is left of them.
    pub async fn rehearse(&self) -> Result<()> {
        self.call(route::REHEARSE, &()).await
    }

    /// Has the guest drop most of its file cache, whose pages then come back to the host.
    pub async fn reclaim(&self) -> Result<()> {
        self.call(route::RECLAIM, &()).await
    }

    /// Connects to a TCP port in the users' network. With `loopback`, that may be a listener bound
    /// only to `127.0.0.1` or `::1`.
    pub async fn tunnel(&self, port: u16, loopback: bool) -> Result<Tunnel> {
        let request = stream_request(route::TUNNEL, &Port { number: port, loopback })?
            .header(CONNECTION, "upgrade")
            .header(UPGRADE, "tcp")
            .body(Body::default())?;
        // Not from the pool, whose connection is what keeps a freeze to one round trip.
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

fn check_version(version: u32) -> Result<()> {
    if version == VERSION { Ok(()) } else { Err(Error::Version(version)) }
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
    let body = Limited::new(response.into_body(), MOST_REPLY_BYTES).collect().await;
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
        Ok(_) if status == control::STATUS_NOT_FROZEN => Error::NotFrozen,
        Ok(failure) if status == control::STATUS_NOT_FOUND => Error::NotFound(failure.message),
        Ok(failure) if status == control::STATUS_UNKNOWN_USER => {
            Error::UnknownUser(failure.message)
        }
        Ok(failure) => Error::Refused(failure.message),
        Err(error) => error,
    }
}
