use std::io;
use std::path::PathBuf;
use std::process::Command;
use std::sync::Arc;

use ortet_store::StackRecord;
use serde::de::DeserializeOwned;
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::net::UnixStream;

use crate::launch::Launcher;
use crate::protocol::{Request, encode};
use crate::{Error, Holding, Options, Result};

/// A connection to the storage daemon. Calls for different holders do not wait for each other.
///
/// The caller keeps a handle on every layer of an open image, so that none is deleted.
#[derive(Clone, Debug)]
pub struct Client(Arc<Launcher>);

impl Client {
    /// Connects to the daemon of `options.dir`, and starts it with `command` if there is none.
    ///
    /// `command` must lead to [`run`](crate::run) with the same options. The daemon is detached,
    /// and ends when it has no image and no client. If it dies, the next call starts another.
    pub async fn connect_or_spawn(options: &Options, command: Command) -> Result<Self> {
        let client = Self(Arc::new(Launcher::new(options, command)?));
        client.ensure_running().await?;
        Ok(client)
    }

    /// Opens a RAM image as a read-only file. Equal stacks are the same file, and so share their
    /// page cache, which also lasts through a few minutes without any holder.
    pub async fn open_ram(&self, holder: &str, stack: &StackRecord) -> Result<PathBuf> {
        self.call(Request::OpenRam { holder: holder.into(), stack: stack.clone() }).await
    }

    /// Opens a disk, as a file or a block device. Its mode lets anyone use it who is given the
    /// path through a bind mount, but only root can enter its folder.
    pub async fn open_disk(
        &self,
        holder: &str,
        slot: u32,
        stack: &StackRecord,
        read_only: bool,
    ) -> Result<PathBuf> {
        let (holder, stack) = (holder.into(), stack.clone());
        self.call(Request::OpenDisk { holder, slot, stack, read_only }).await
    }

    /// Marks the moment of a snapshot: later writes to the holder's disks go to fresh uppers.
    pub async fn cut(&self, holder: &str) -> Result<()> {
        self.call(Request::Cut { holder: holder.into() }).await
    }

    /// Turns all that was cut into layer files, and gives each disk's stack as of the last cut.
    /// A disk that was not written gets no new layer. After a failure, it can be called again.
    pub async fn seal(&self, holder: &str) -> Result<Vec<(u32, StackRecord)>> {
        self.call(Request::Seal { holder: holder.into() }).await
    }

    /// Swaps the sealed layers of a live disk for `stack`, which must read the same.
    pub async fn restack(&self, holder: &str, slot: u32, stack: &StackRecord) -> Result<()> {
        self.call(Request::Restack { holder: holder.into(), slot, stack: stack.clone() }).await
    }

    /// Closes the holder's images and deletes its uppers. An unknown holder is no error.
    pub async fn release(&self, holder: &str) -> Result<()> {
        self.call(Request::Release { holder: holder.into() }).await
    }

    /// All that is open, by holder's name.
    pub async fn holders(&self) -> Result<Vec<Holding>> {
        self.call(Request::Holders).await
    }

    /// Returns when the daemon dies, and all its images with it. Starts one if there is none.
    pub async fn ended(&self) -> Result<()> {
        self.ensure_running().await?;
        let watch = async {
            let presence = self.0.presence()?;
            presence.set_nonblocking(true)?;
            // The daemon sends nothing more on it, so any outcome means that it is gone.
            let _ = UnixStream::from_std(presence)?.read_u8().await;
            io::Result::Ok(())
        };
        watch.await.map_err(Error::file("watch the storage daemon in", self.0.home().path()))
    }

    async fn ensure_running(&self) -> Result<()> {
        let launcher = self.0.clone();
        let started = tokio::task::spawn_blocking(move || launcher.ensure_running()).await;
        started.map_err(|error| Error::NotStarted(error.to_string()))?
    }

    async fn call<T: DeserializeOwned>(&self, request: Request) -> Result<T> {
        let home = self.0.home();
        let mut connected = UnixStream::connect(home.socket()).await;
        if connected.is_err() {
            self.ensure_running().await?;
            connected = UnixStream::connect(home.socket()).await;
        }
        let exchange = async {
            let mut stream = BufReader::new(connected?);
            stream.write_all(&encode(&request)?).await?;
            let mut line = String::new();
            if stream.read_line(&mut line).await? == 0 {
                return Err(io::Error::other("it ended without an answer; see blockd.log there"));
            }
            Ok(serde_json::from_str::<Result<T, String>>(&line)?)
        };
        let reply = exchange.await.map_err(Error::file("reach the storage daemon in", home.path()));
        reply?.map_err(Error::Daemon)
    }
}
