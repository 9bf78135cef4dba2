//! The client against guests that misbehave. The end-to-end tests cover it against real ones.

use std::convert::Infallible;
use std::net::SocketAddr;
use std::sync::atomic::{AtomicUsize, Ordering};

use futures_util::stream::{self, StreamExt};
use http::{Request, Response};
use http_body_util::StreamBody;
use hyper::body::Frame;
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper_util::rt::TokioIo;
use ortet_agent_proto::hold::Order;
use serde_json::{Value, json};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpListener;

use super::*;

struct Loopback {
    address: SocketAddr,
    dialled: AtomicUsize,
}

#[async_trait]
impl Dial for Loopback {
    async fn dial(&self, _: u16) -> io::Result<TcpStream> {
        self.dialled.fetch_add(1, Ordering::Relaxed);
        TcpStream::connect(self.address).await
    }
}

/// A guest of protocol version 1 that answers every request with what `answer` makes of its JSON body.
async fn guest(answer: fn(Value) -> Body) -> (Agent, Arc<Loopback>) {
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let dial = Arc::new(Loopback { address: listener.local_addr().unwrap(), dialled: 0.into() });
    let service = service_fn(move |request: Request<hyper::body::Incoming>| async move {
        let body = request.into_body().collect().await.unwrap().to_bytes();
        Ok::<_, Infallible>(Response::new(answer(
            serde_json::from_slice(&body).unwrap_or_default(),
        )))
    });
    tokio::spawn(async move {
        while let Ok((stream, _)) = listener.accept().await {
            tokio::spawn(http1::Builder::new().serve_connection(TokioIo::new(stream), service));
        }
    });
    (Agent::new(dial.clone(), 1), dial)
}

/// A body that starts with `bytes` and never ends.
fn endless(bytes: Vec<u8>) -> Body {
    Body::new(StreamBody::new(
        stream::iter([Ok(Frame::data(bytes.into()))]).chain(stream::pending()),
    ))
}

#[tokio::test]
async fn a_guest_that_finds_every_time_stale_is_thawed_in_the_end() {
    let (agent, dial) = guest(|init| {
        full(json!({"version": 1, "thawed": init["tolerance"]["secs"] != 0}).to_string())
    })
    .await;
    agent.init(&Identity::default()).await.unwrap();
    assert_eq!(dial.dialled.load(Ordering::Relaxed), 1);
}

#[tokio::test]
async fn the_hold_port_is_sent_the_time_until_it_takes_it_and_a_failure_has_its_cause() {
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let dial = Arc::new(Loopback { address: listener.local_addr().unwrap(), dialled: 0.into() });
    tokio::spawn(async move {
        let ((mut host, _), mut order) = (listener.accept().await.unwrap(), [0; 4096]);
        loop {
            let length = host.read(&mut order).await.unwrap();
            let answer = match Order::decode(&order[..length]).unwrap().unwrap() {
                Order::Wake(wake) if wake.tolerance.as_secs() == 0 => b"n",
                Order::Wake(_) => b"y",
                _ => return host.write_all(b"!no switch").await.unwrap(),
            };
            host.write_all(answer).await.unwrap();
        }
    });
    let agent = Agent::new(dial.clone(), 2);
    agent.init(&Identity::default()).await.unwrap();
    assert_eq!(agent.freeze(Freeze::Processes).await.unwrap_err().to_string(), "no switch");
    assert_eq!(dial.dialled.load(Ordering::Relaxed), 1);
}

#[tokio::test]
async fn another_protocol_version_is_refused() {
    let (agent, _) = guest(|_| full("99")).await;
    assert!(matches!(agent.wait_ready().await, Err(Error::Version { found: 99, .. })));
}

#[tokio::test]
async fn calls_in_turn_share_a_connection() {
    let (agent, dial) = guest(|_| full("null")).await;
    agent.freeze(Freeze::Processes).await.unwrap();
    agent.thaw(Freeze::Processes).await.unwrap();
    assert_eq!(dial.dialled.load(Ordering::Relaxed), 1);
}

#[tokio::test]
async fn oversized_replies_are_refused_without_waiting_for_their_end() {
    let (agent, _) = guest(|_| endless(vec![0x7f; 100_000])).await;
    assert!(agent.metrics().await.unwrap_err().to_string().contains("length limit"));
    let command = Command { argv: vec!["true".into()], ..Command::default() };
    assert!(matches!(agent.run(command, |_, _| {}).await, Err(Error::Reply(_))));
}

#[tokio::test]
async fn disconnecting_fails_a_stream_that_the_guest_will_never_end() {
    let (agent, _) = guest(|_| endless(b"start".into())).await;
    let response = agent.envd(Request::new(Body::default())).await.unwrap();
    agent.disconnect();
    assert!(response.into_body().collect().await.is_err());
}
