use std::collections::HashMap;
use std::io;
use std::ops::Range;
use std::path::PathBuf;
use std::process::Command;
use std::sync::{Arc, Weak};
use std::time::Duration;

use bytes::Bytes;
use ortet_store::{SharedBlob, StackRecord};
use serde::de::DeserializeOwned;
use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader, Lines};
use tokio::net::UnixStream;

use crate::launch::Launcher;
use crate::protocol::{Failure, OLDEST_VERSION, OpenedRam, RECEIPT, Request, VERSION, encode};
use crate::{
    Error, Holding, Options, RamLayout, Result, Sharing, Stats, Trouble, Urgency, ram_cache,
};

/// A connection to the storage daemon. Calls for different holders do not wait for each other.
///
/// The caller keeps a handle on every layer of an open image, so that none is deleted.
#[derive(Clone, Debug)]
pub struct Client(Arc<Launcher>);

/// A stream of the daemon's reports about guests' I/O.
#[derive(Debug)]
pub struct Watch(Replies);

type Replies = Lines<BufReader<UnixStream>>;

/// How often a request is sent again because the daemon died on it.
const MAX_RETRIES: u32 = 3;

/// By this time a restored guest has touched what its start and its first command need.
const TRIM_DELAY: Duration = Duration::from_secs(5);

impl Client {
    /// Connects to the daemon of `options.dir`, and starts it with `command` if there is none.
    ///
    /// `command` must lead to [`run`](crate::run) with the same options. The daemon is detached,
    /// and ends when it has no image and no client. If it dies, the next call starts another.
    pub async fn connect_or_spawn(options: &Options, command: Command) -> Result<Self> {
        let client = Self(Arc::new(Launcher::new(options, command, OLDEST_VERSION..=VERSION)?));
        client.ensure_running().await?;
        Ok(client)
    }

    /// Opens a RAM image as a read-only file. Equal stacks are the same file, and so share their
    /// page cache, which also lasts through a few minutes without any holder.
    pub async fn open_ram(&self, holder: &str, stack: &StackRecord) -> Result<PathBuf> {
        Ok(self.open_shared_ram(holder, stack, None).await?.0)
    }

    /// The same, and with `sharing` also the files through which it shares pages with other stacks.
    /// They stay open for as long as the image does.
    pub async fn open_shared_ram(
        &self,
        holder: &str,
        stack: &StackRecord,
        sharing: Option<Sharing>,
    ) -> Result<(PathBuf, RamLayout)> {
        let request = Request::OpenRam { holder: holder.into(), stack: stack.clone(), sharing };
        let OpenedRam { path, has_likely_reads, layout } = self.call(request).await?;
        let layout = layout.unwrap_or_default();
        if has_likely_reads {
            // This runs while the VMM starts. The guest also works without it, only more slowly.
            tokio::spawn(self.clone().warm_ram(holder.into(), path.clone(), layout.clone()));
        }
        if !layout.files.is_empty() {
            tokio::spawn(Self::trim_ram_later(Arc::downgrade(&self.0), holder.into()));
        }
        Ok((path, layout))
    }

    /// Fills the page cache of a RAM image that has just been opened for the first time with what
    /// its guest is likely to touch.
    async fn warm_ram(self, holder: String, path: PathBuf, layout: RamLayout) -> Result<()> {
        let ranges: Vec<(u64, u64)> = self.call(Request::LikelyReads { holder }).await?;
        // This is not one of tokio's threads, because tokio would wait for it at shutdown, even
        // while the repository is unreachable.
        let warm = move || ram_cache::warm(path, layout, &ranges);
        let _ = std::thread::Builder::new().name("warm".into()).spawn(warm);
        Ok(())
    }

    /// The wait does not keep the daemon alive.
    async fn trim_ram_later(launcher: Weak<Launcher>, holder: String) -> Result<()> {
        tokio::time::sleep(TRIM_DELAY).await;
        let Some(launcher) = launcher.upgrade() else { return Ok(()) };
        Self(launcher).trim_ram(holder).await
    }

    /// Frees the page cache that the holder's own layers take, except for what its guest has mapped.
    pub(crate) async fn trim_ram(&self, holder: String) -> Result<()> {
        let paths: Vec<PathBuf> = self.call(Request::TrimRam { holder }).await?;
        let _ = ortet_util::blocking(move || ram_cache::drop_unmapped(&paths)).await;
        Ok(())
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
        self.call(Request::OpenDisk { holder, slot, stack, read_only, on_demand: false }).await
    }

    /// The same for a disk of which each guest reads another part, so that what an earlier guest
    /// read is not fetched ahead.
    pub async fn open_disk_on_demand(
        &self,
        holder: &str,
        slot: u32,
        stack: &StackRecord,
        read_only: bool,
    ) -> Result<PathBuf> {
        let (holder, stack) = (holder.into(), stack.clone());
        self.call(Request::OpenDisk { holder, slot, stack, read_only, on_demand: true }).await
    }

    /// Marks the moment of a snapshot: later writes to the holder's disks go to fresh uppers.
    pub async fn cut(&self, holder: &str) -> Result<()> {
        self.call(Request::Cut { holder: holder.into() }).await
    }

    /// Turns all that was cut into layer files, and gives each disk's stack as of the last cut.
    /// A disk that was not written gets no new layer. After a failure, it can be called again.
    ///
    /// When this returns the stacks, their layers become the caller's to delete, so take a handle on
    /// all of them before the next `await`. If it fails or is cancelled, the new layers stay the
    /// daemon's, which deletes them when the holder is released.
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

    /// All that is open, by holder's name. This changes nothing: only [`Self::seal`] hands layers over.
    pub async fn holders(&self) -> Result<Vec<Holding>> {
        self.call(Request::Holders).await
    }

    /// Whether the holder's guest may be waiting for a read over a network, or for room to write.
    pub async fn is_waiting(&self, holder: &str) -> Result<bool> {
        self.call(Request::IsWaiting { holder: holder.into() }).await
    }

    /// Lets the holder's writes pass for the next second. A daemon of version 2 refuses this, and
    /// has no write that waits.
    pub async fn hurry(&self, holder: &str, urgency: Urgency) -> Result<()> {
        self.call(Request::Hurry { holder: holder.into(), urgency }).await
    }

    /// The bytes that each holder has written and not yet sealed. A daemon of version 2 refuses this.
    pub async fn unsealed(&self) -> Result<HashMap<String, u64>> {
        self.call(Request::Unsealed).await
    }

    /// The daemon's counters.
    pub async fn stats(&self) -> Result<Stats> {
        self.call(Request::Stats).await
    }

    /// See [`Images::cached`](ortet_store::Images::cached).
    pub async fn cached(&self) -> Result<Vec<(u64, u64)>> {
        self.call(Request::Cached).await
    }

    /// While the future runs, the daemon asks `read` for chunks before it asks the repository.
    /// `read` does what [`Peers::read`](ortet_store::Peers::read) does.
    pub fn relay_peers<R, F>(&self, read: R) -> Result<impl Future<Output = ()> + use<R, F>>
    where
        R: Fn(SharedBlob, Range<u64>) -> F + Clone + Send + 'static,
        F: Future<Output = Vec<Option<Bytes>>> + Send + 'static,
    {
        crate::relay::listen(self.0.home(), read)
    }

    /// Follows the daemon, and starts one if there is none.
    pub async fn watch(&self) -> Result<Watch> {
        self.ensure_running().await?;
        Ok(Watch(self.send(&Request::Watch).await.map_err(self.unreachable())?))
    }

    async fn ensure_running(&self) -> Result<()> {
        let launcher = self.0.clone();
        let started = ortet_util::blocking(move || launcher.ensure_running()).await;
        started.map_err(|error| Error::NotStarted(error.to_string()))?
    }

    async fn call<T: DeserializeOwned>(&self, request: Request) -> Result<T> {
        let mut retries = 0..MAX_RETRIES;
        loop {
            let exchange = async {
                let mut replies = self.send(&request).await?;
                let line = replies.next_line().await?;
                let ended = || io::Error::other("it ended without an answer; see blockd.log there");
                let reply: Result<T, Failure> = serde_json::from_str(&line.ok_or_else(ended)?)?;
                if reply.is_ok() && matches!(request, Request::Seal { .. }) {
                    send_receipt(replies.get_mut().get_mut()).await?;
                }
                io::Result::Ok(reply)
            };
            match exchange.await {
                Ok(reply) => return Ok(reply?),
                Err(_) if retries.next().is_some() => self.ensure_running().await?,
                Err(error) => return Err(self.unreachable()(error)),
            }
        }
    }

    async fn send(&self, request: &Request) -> io::Result<Replies> {
        let mut stream = UnixStream::connect(self.0.home().socket()).await?;
        stream.write_all(&encode(request)?).await?;
        Ok(BufReader::new(stream).lines())
    }

    fn unreachable(&self) -> impl FnOnce(io::Error) -> Error {
        Error::file("reach the storage daemon in", self.0.home().path())
    }
}

/// Nothing may be awaited after this, or a caller could give up on layers that it already owns.
async fn send_receipt(stream: &mut UnixStream) -> io::Result<()> {
    match stream.write_all(&RECEIPT).await {
        // A daemon that no longer waits for the receipt has handed the layers over without it.
        Err(error) if error.kind() == io::ErrorKind::BrokenPipe => Ok(()),
        sent => sent,
    }
}

impl Watch {
    /// The next failure of a guest's I/O, or `None` once the daemon's worker has died. Images that
    /// [`Client::holders`] still lists after that have survived the worker's death.
    pub async fn next(&mut self) -> Option<Trouble> {
        serde_json::from_str(&self.0.next_line().await.ok()??).ok()
    }
}
