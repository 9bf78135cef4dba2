//! An S3 server behind a proxy that counts, delays and spoils its traffic.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::tcp::{OwnedReadHalf, OwnedWriteHalf};
use tokio::net::{TcpListener, TcpStream};

use super::seaweed::Seaweed;
use super::{POLL_INTERVAL, until};

pub struct ObjectStore {
    port: u16,
    pub traffic: Arc<Traffic>,
    _server: Seaweed,
}

#[derive(Default)]
pub struct Traffic {
    /// Bytes that the store has sent.
    pub sent: AtomicU64,
    /// Added to each request.
    pub delay_ms: AtomicU64,
    /// How many requests the store has had.
    pub requests: AtomicU64,
    /// How often a fault has struck.
    pub spoiled: AtomicU64,
    fault: Mutex<Option<Fault>>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
#[allow(dead_code, reason = "the slow ones are for benches/repository")]
pub enum Fault {
    /// Every connection is closed as soon as it is used.
    Cut,
    /// Nothing passes, and nothing is closed until the fault is over.
    Silence,
    /// [`Fault::Silence`], once the start of a request that begins so has reached the store.
    SilenceAfter(&'static str),
    /// Every request is answered with a 500.
    Errors,
    /// Long replies end early.
    ShortReads,
    /// The next long reply has a wrong bit.
    FlippedBit,
}

const SERVER_ERROR: &[u8] =
    b"HTTP/1.1 500 Internal Server Error\r\ncontent-length: 0\r\nconnection: close\r\n\r\n";
/// No record or listing of a test is this long.
const LONG: usize = 32 << 10;

impl ObjectStore {
    /// `None`, after saying so, on a host without SeaweedFS.
    pub async fn start() -> Option<Self> {
        let server = Seaweed::start()?;
        let upstream = ("127.0.0.1", server.port);
        until("the S3 server listens", async || TcpStream::connect(upstream).await.is_ok()).await;
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let (port, traffic) = (listener.local_addr().unwrap().port(), Arc::<Traffic>::default());
        let shared = traffic.clone();
        tokio::spawn(async move {
            while let Ok((mut client, _)) = listener.accept().await {
                let Ok(store) = TcpStream::connect(upstream).await else { continue };
                [&client, &store].into_iter().for_each(|side| side.set_nodelay(true).unwrap());
                let traffic = shared.clone();
                tokio::spawn(async move {
                    if traffic.fault() == Some(Fault::Errors) {
                        traffic.spoiled.fetch_add(1, Relaxed);
                        let _ = client.read(&mut vec![0; LONG]).await;
                        return drop(client.write_all(SERVER_ERROR).await);
                    }
                    let ((from_client, to_client), (from_store, to_store)) =
                        (client.into_split(), store.into_split());
                    tokio::select! {
                        _ = traffic.pass(from_client, to_store, false) => {}
                        _ = traffic.pass(from_store, to_client, true) => {}
                    }
                });
            }
        });
        Some(Self { port, traffic, _server: server })
    }

    /// The settings of a node whose repository is here.
    pub fn config(&self) -> String {
        format!(
            "snapshot.repository_backend = 'oss'
             backend.oss = {{ endpoint = 'http://127.0.0.1:{}', bucket = 'snapshots', access_key_id = 'key', access_key_secret = 'secret' }}\n",
            self.port
        )
    }
}

impl Traffic {
    pub fn fault(&self) -> Option<Fault> {
        *self.fault.lock().unwrap()
    }

    pub fn set_fault(&self, fault: Option<Fault>) {
        *self.fault.lock().unwrap() = fault;
    }

    async fn pass(
        &self,
        mut from: OwnedReadHalf,
        mut to: OwnedWriteHalf,
        is_reply: bool,
    ) -> std::io::Result<()> {
        let mut buffer = vec![0; 256 << 10];
        loop {
            let len = from.read(&mut buffer).await?;
            if len == 0 {
                return Ok(());
            }
            let (bytes, long) = (&mut buffer[..len], is_reply && len >= LONG);
            match self.fault() {
                Some(Fault::SilenceAfter(start)) if bytes.starts_with(start.as_bytes()) => {
                    self.set_fault(Some(Fault::Silence));
                }
                Some(Fault::FlippedBit) if long => {
                    self.spoiled.fetch_add(1, Relaxed);
                    self.set_fault(None);
                    bytes[len / 2] ^= 1;
                }
                Some(Fault::ShortReads) if long => {
                    self.spoiled.fetch_add(1, Relaxed);
                    return to.write_all(&bytes[..len / 2]).await;
                }
                Some(Fault::Cut | Fault::Errors | Fault::Silence) => {
                    self.spoiled.fetch_add(1, Relaxed);
                    while self.fault() == Some(Fault::Silence) {
                        tokio::time::sleep(POLL_INTERVAL).await;
                    }
                    return Ok(());
                }
                _ => {}
            }
            let methods = ["GET /", "HEAD /", "PUT /", "POST /", "DELETE /"];
            if is_reply {
                self.sent.fetch_add(len as u64, Relaxed);
            } else if methods.iter().any(|method| bytes.starts_with(method.as_bytes())) {
                self.requests.fetch_add(1, Relaxed);
                tokio::time::sleep(Duration::from_millis(self.delay_ms.load(Relaxed))).await;
            }
            to.write_all(bytes).await?;
        }
    }
}
