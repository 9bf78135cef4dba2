//! The worker's life: start, take requests, end when there is nothing left to serve.

use std::io::{self, BufRead, BufReader, Read, Write};
use std::os::unix::net::{UnixListener, UnixStream};
use std::sync::Arc;
use std::time::{Duration, Instant};
use std::{fs, thread};

use fuser::Session;
use ortet_store::{Images, Registry};
use parking_lot::{Condvar, Mutex};
use serde::Serialize;

use crate::content::Table;
use crate::disk::Disks;
use crate::files::{Files, detach};
use crate::fuse::ImageFs;
use crate::holders::Holders;
use crate::notes::{Notes, Settings};
use crate::options::DaemonDir;
use crate::prefetch::Prefetcher;
use crate::protocol::{Failure, MAX_REQUEST_BYTES, RECEIPT, Request, VERSION, encode};
use crate::ram::RamImages;
use crate::relay::Relay;
use crate::room::SpaceGate;
use crate::troubles::TroubleFeed;
use crate::ublk::Driver;
use crate::workers::Workers;
use crate::{Error, Options, Result, Stats};

/// How often caches are tidied, and how long the daemon waits for its first client.
const TIDY_INTERVAL: Duration = Duration::from_secs(30);
const FIT_CACHE_INTERVAL: Duration = Duration::from_secs(1);
/// How long a client that does not read the reply to a seal can hold up the holder's other requests.
const RECEIPT_TIMEOUT: Duration = Duration::from_secs(5);

struct Daemon {
    holders: Holders,
    images: Arc<Images>,
    notes: Notes,
    troubles: Arc<TroubleFeed>,
    room: Arc<SpaceGate>,
    generation: u64,
    life: Mutex<Lifecycle>,
    changed: Condvar,
}

#[derive(Default)]
struct Lifecycle {
    connections: usize,
    /// The first client has come, or is overdue.
    may_end: bool,
    ending: bool,
    mount_lost: bool,
}

/// What a worker gets from the keeper.
pub(crate) struct WorkerResources {
    /// How many workers came before it.
    pub generation: u64,
    pub notes: Notes,
    pub table: Table,
    pub workers: Workers,
    pub session: Session<ImageFs>,
    pub invalidator: UnixStream,
    pub listener: UnixListener,
}

/// Takes up the images of the last worker, and serves until there is no image and no client.
pub(crate) fn serve(
    home: &DaemonDir,
    options: &Options,
    registry: Option<Arc<dyn Registry>>,
    resources: WorkerResources,
) -> Result<()> {
    let WorkerResources { generation, notes, table, workers, session, invalidator, listener } =
        resources;
    let failed = |error| Error::file("serve", home.path())(error);
    let images = Arc::new(Images::with_cache(&options.layers, &options.cache));
    if let Some(registry) = registry {
        images.set_registry(registry);
    }
    images.set_peers(Arc::new(Relay::new(home)));
    let prefetcher = Arc::new(Prefetcher::new(images.clone()));
    let ublk = Driver::new(home.path(), workers).map_err(failed)?;
    let files = Files::new(home.mount_point(), table, invalidator, session.notifier());
    let (files, troubles) = (Arc::new(files), Arc::<TroubleFeed>::default());
    let ram = RamImages::new(images.clone(), prefetcher.clone(), files.clone());
    let room = fs::File::open(home.path()).and_then(SpaceGate::start).map_err(failed)?;
    let disks = Disks::new(
        images.clone(),
        prefetcher,
        files,
        ublk,
        troubles.clone(),
        room.clone(),
        home.uppers(),
    );
    let daemon = Arc::new(Daemon {
        holders: Holders::new(ram, disks, notes.clone()),
        images,
        notes,
        troubles,
        room,
        generation,
        life: Mutex::default(),
        changed: Condvar::new(),
    });
    let (settings, open) = daemon.notes.read().map_err(failed)?;
    settings.map_or(Ok(()), |settings| daemon.configure(settings))?;
    daemon.holders.recover(open);

    let fuse = daemon.spawn("fuse", move |daemon| {
        if let Err(error) = session.run() {
            tracing::error!("the FUSE connection failed: {error}");
        }
        daemon.update(|life| life.mount_lost = true);
    });
    fuse.and_then(|()| daemon.spawn("accept", move |daemon| daemon.accept(&listener)))
        .and_then(|()| daemon.spawn("cache", |daemon| daemon.keep_cache_within_free_space()))
        .map_err(failed)?;

    let lost = daemon.wait_until_done();
    let _ = fs::remove_file(home.socket());
    daemon.holders.ublk().delete_unused();
    detach(&home.mount_point());
    if lost { Err(failed(io::Error::other("it was unmounted"))) } else { Ok(()) }
}

impl Daemon {
    fn spawn(
        self: &Arc<Self>,
        name: &str,
        work: impl FnOnce(Arc<Self>) + Send + 'static,
    ) -> io::Result<()> {
        let daemon = self.clone();
        thread::Builder::new().name(name.into()).spawn(move || work(daemon)).map(drop)
    }

    fn configure(&self, settings: Settings) -> Result<()> {
        self.holders.set_frontend(settings.frontend);
        self.room.set_reserve(settings.reserve_bytes);
        self.images.configure(&settings.store)?;
        self.notes.keep_settings(&settings)
    }

    fn keep_cache_within_free_space(&self) {
        while !self.life.lock().ending {
            self.images.fit_cache(self.room.spare_bytes());
            thread::sleep(FIT_CACHE_INTERVAL);
        }
    }

    fn update(&self, change: impl FnOnce(&mut Lifecycle)) {
        change(&mut self.life.lock());
        self.changed.notify_one();
    }

    /// Gives whether the mount was lost.
    fn wait_until_done(&self) -> bool {
        let mut next_tidy = Instant::now() + TIDY_INTERVAL;
        let mut life = self.life.lock();
        while !(life.mount_lost || life.may_end && life.connections == 0 && self.holders.is_empty())
        {
            if self.changed.wait_until(&mut life, next_tidy).timed_out() {
                parking_lot::MutexGuard::unlocked(&mut life, || self.holders.tidy());
                next_tidy = Instant::now() + TIDY_INTERVAL;
                life.may_end = true;
            }
        }
        life.ending = true;
        life.mount_lost
    }

    fn accept(self: Arc<Self>, listener: &UnixListener) {
        for stream in listener.incoming() {
            let mut life = self.life.lock();
            if life.ending {
                return;
            }
            let served = stream.and_then(|stream| {
                self.spawn("request", move |daemon| {
                    if let Err(error) = daemon.serve(&stream) {
                        tracing::debug!("a client left without its answer: {error}");
                    }
                    daemon.update(|life| life.connections -= 1);
                })
            });
            life.connections += usize::from(served.is_ok());
            life.may_end = true;
            drop(life);
            if let Err(error) = served {
                // The process is out of descriptors or threads, and no event says when that ends.
                tracing::error!("cannot take a request: {error}");
                thread::sleep(Duration::from_millis(100));
            }
        }
    }

    fn serve(&self, mut stream: &UnixStream) -> io::Result<()> {
        let mut line = String::new();
        BufReader::new(stream.take(MAX_REQUEST_BYTES)).read_line(&mut line)?;
        let request = match serde_json::from_str(&line) {
            Ok(request) => request,
            Err(error) => {
                let why = format!("it cannot read the request: {error}");
                return reply::<()>(stream, Err(Error::BadRequest(why)));
            }
        };
        let holders = &self.holders;
        match request {
            Request::Hello { version, .. } if version != VERSION => {
                let why = format!(
                    "it speaks version {VERSION} and this server version {version}; pause the \
                     sandboxes with the server that started them, then upgrade"
                );
                stream.write_all(&encode(&Err::<(), _>(Failure::Text(why)))?)
            }
            Request::Hello { frontend, store, reserve_bytes, .. } => {
                let reserve_bytes = reserve_bytes.unwrap_or(0);
                reply(stream, self.configure(Settings { frontend, store: *store, reserve_bytes }))?;
                io::copy(&mut stream, &mut io::sink()).map(drop)
            }
            Request::Watch => {
                self.troubles.tell(stream.try_clone()?);
                io::copy(&mut stream, &mut io::sink()).map(drop)
            }
            Request::OpenRam { holder, stack, sharing } => {
                reply_or_undo(stream, holders.open_ram(&holder, stack, sharing), || {
                    holders.close(&holder, None)
                })
            }
            Request::OpenDisk { holder, slot, stack, read_only, on_demand } => {
                let opened = holders.open_disk(&holder, slot, stack, read_only, on_demand);
                reply_or_undo(stream, opened, || holders.close(&holder, Some(slot)))
            }
            Request::Cut { holder } => reply(stream, holders.cut(&holder)),
            Request::Seal { holder } => holders
                .seal(&holder, |stacks| reply(stream, Ok(stacks)).is_ok() && may_have_read(stream))
                .or_else(|error| reply::<()>(stream, Err(error))),
            Request::Restack { holder, slot, stack } => {
                reply(stream, holders.restack(&holder, slot, stack))
            }
            Request::Release { holder } => {
                holders.release(&holder);
                reply(stream, Ok(()))
            }
            Request::Holders => reply(stream, Ok(holders.list())),
            Request::LikelyReads { holder } => reply(stream, Ok(holders.likely_reads(&holder))),
            Request::TrimRam { holder } => reply(stream, Ok(holders.trim_ram(&holder))),
            Request::IsWaiting { holder } => reply(stream, Ok(holders.is_waiting(&holder))),
            // This must not take the holder's lock: a cut holds that lock while it waits for the
            // writes that this request lets through.
            Request::Hurry { holder, urgency } => {
                self.room.hurry(holder, urgency);
                reply(stream, Ok(()))
            }
            Request::Unsealed => reply(stream, Ok(holders.unsealed_bytes())),
            Request::Cached => reply(stream, Ok(self.images.cached())),
            Request::Stats => {
                let (restarts, reads) = (self.generation, self.images.reads());
                let mut stats = Stats { restarts, reads, ..Stats::default() };
                holders.ublk().count(&mut stats);
                reply(stream, Ok(stats))
            }
        }
    }
}

fn reply<T: Serialize>(mut stream: &UnixStream, result: Result<T>) -> io::Result<()> {
    stream.write_all(&encode(&result.map_err(Failure::from))?)
}

/// Replies with an opened image's path, and closes the image if the reply cannot be sent. The
/// client would never release an image that it does not know of.
fn reply_or_undo<T: Serialize>(
    stream: &UnixStream,
    opened: Result<T>,
    close: impl FnOnce(),
) -> io::Result<()> {
    let succeeded = opened.is_ok();
    reply(stream, opened).inspect_err(|_| {
        if succeeded {
            close();
        }
    })
}

/// Waits for the client's receipt. Only a client that has left without one has surely not read the
/// reply. Doubt counts as a receipt, since a leaked layer is better than one deleted while in use.
fn may_have_read(mut stream: &UnixStream) -> bool {
    let mut receipt = [0; RECEIPT.len()];
    let read =
        stream.set_read_timeout(Some(RECEIPT_TIMEOUT)).and_then(|()| stream.read(&mut receipt));
    match read {
        Ok(len) => len > 0,
        Err(error) => error.kind() != io::ErrorKind::ConnectionReset,
    }
}
