//! An S3 server behind a proxy that counts, delays and cuts its traffic.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::tcp::{OwnedReadHalf, OwnedWriteHalf};
use tokio::net::{TcpListener, TcpStream};

use super::seaweed::Seaweed;
use super::until;

pub struct ObjectStore {
    port: u16,
    pub traffic: Arc<Traffic>,
    _server: Seaweed,
}

#[derive(Default)]
pub struct Traffic {
    /// Bytes that the store has sent.
    pub sent: AtomicU64,
    /// Added to each `GET`.
    pub delay_ms: AtomicU64,
    /// While this is set, every connection is closed as soon as it is used.
    pub cut: AtomicBool,
    /// How often that has happened.
    pub refused: AtomicU64,
}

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
            while let Ok((client, _)) = listener.accept().await {
                let Ok(store) = TcpStream::connect(upstream).await else { continue };
                [&client, &store].into_iter().for_each(|side| side.set_nodelay(true).unwrap());
                let ((from_client, to_client), (from_store, to_store)) =
                    (client.into_split(), store.into_split());
                let traffic = shared.clone();
                tokio::spawn(async move {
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
            if self.cut.load(Relaxed) {
                self.refused.fetch_add(1, Relaxed);
                return Ok(());
            }
            if is_reply {
                self.sent.fetch_add(len as u64, Relaxed);
            } else if buffer.starts_with(b"GET ") {
                tokio::time::sleep(Duration::from_millis(self.delay_ms.load(Relaxed))).await;
            }
            to.write_all(&buffer[..len]).await?;
        }
    }
}
