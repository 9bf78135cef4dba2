//! The daemon's life: start, take requests, end when there is nothing left to serve.

use std::io::{self, BufRead, BufReader, ErrorKind, Read, Write};
use std::os::unix::net::{UnixListener, UnixStream};
use std::sync::Arc;
use std::time::{Duration, Instant};
use std::{fs, thread};

use ortet_store::{Images, Registry};
use parking_lot::{Condvar, Mutex};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use serde::Serialize;

use crate::disk::Disks;
use crate::files::Files;
use crate::holders::Holders;
use crate::options::Home;
use crate::prefetch::Prefetcher;
use crate::protocol::{MAX_REQUEST_BYTES, Request, VERSION, encode};
use crate::ram::RamImages;
use crate::ublk::Driver;
use crate::workers::Workers;
use crate::{Error, Options, Result};

/// How often caches are tidied, and how long the daemon waits for its first client.
const TIDY_INTERVAL: Duration = Duration::from_secs(30);

struct Daemon {
    holders: Holders,
    images: Arc<Images>,
    life: Mutex<Life>,
    changed: Condvar,
}

#[derive(Default)]
struct Life {
    connections: usize,
    /// The first client has come, or is overdue.
    may_end: bool,
    ending: bool,
    mount_lost: bool,
}

/// Runs the storage daemon until it has no image and no client. The process must then exit.
///
/// Without a `registry`, layers that live in an image registry cannot be read.
pub fn run(options: Options, registry: Option<Arc<dyn Registry>>) -> Result<()> {
    let home = Home::open(&options.dir)?;
    // A daemon that is on its way out holds this until it has unmounted.
    let _only_daemon = home.lock("daemon.lock")?;
    protect_process();

    // The guests of an earlier daemon died with it, so what they wrote is of no use.
    let uppers = home.path().join("uppers");
    match fs::remove_dir_all(&uppers) {
        Err(error) if error.kind() != ErrorKind::NotFound => Err(error),
        _ => fs::create_dir(&uppers),
    }
    .map_err(Error::file("empty", &uppers))?;

    let images = Arc::new(Images::with_cache(&options.layers, &options.cache));

    if let Some(registry) = registry {
        images.set_registry(registry);
    }
    let (prefetcher, workers) = (Arc::new(Prefetcher::new(images.clone())), Workers::default());
    let ublk =
        Driver::new(home.path(), workers.clone()).map_err(Error::file("open", home.path()))?;
    let (files, mount, session) = Files::mount(home.path().join("mnt"), workers)?;
    let disks = Disks::new(images.clone(), prefetcher.clone(), files.clone(), ublk, uppers);
    let daemon = Arc::new(Daemon {
        holders: Holders::new(RamImages::new(images.clone(), prefetcher, files), disks),
        images,
        life: Mutex::default(),
        changed: Condvar::new(),
    });
    daemon
        .spawn("fuse", move |daemon| {
            if let Err(error) = session.run() {
                tracing::error!("the FUSE connection failed: {error}");
            }
            daemon.update(|life| life.mount_lost = true);
        })
        .map_err(Error::file("serve", home.path()))?;

    let _ = fs::remove_file(home.socket());
    UnixListener::bind(home.socket())
        .and_then(|listener| daemon.spawn("accept", move |daemon| daemon.accept(&listener)))
        .map_err(Error::file("listen in", home.path()))?;
    // The starter waits for a line here. It may be gone, which is no reason to stop.
    let _ = writeln!(io::stdout(), "listening");

    let lost = daemon.wait_until_done();
    let _ = fs::remove_file(home.socket());
    drop(mount);
    if lost {
        return Err(Error::file("serve", home.path())(io::Error::other("it was unmounted")));
    }
    Ok(())
}

/// Every guest on the node dies with this process. Both measures are optional.
fn protect_process() {
    let limit = getrlimit(Resource::Nofile);
    let _ = setrlimit(Resource::Nofile, Rlimit { current: limit.maximum, ..limit });
    let _ = fs::write("/proc/self/oom_score_adj", "-900");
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

    fn update(&self, change: impl FnOnce(&mut Life)) {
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
                // Out of descriptors or threads, and nothing signals when there are some again.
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
            Err(error) => return refuse(stream, format!("it cannot read the request: {error}")),
        };
        let holders = &self.holders;
        // An image whose path nobody learnt would never be released.
        let opened = |holder: &str, slot, path: Result<_>| {
            let succeeded = path.is_ok();
            reply(stream, path).inspect_err(|_| {
                if succeeded {
                    holders.close(holder, slot);
                }
            })
        };
        match request {
            Request::Hello { version, .. } if version != VERSION => refuse(
                stream,
                format!(
                    "it speaks version {VERSION} and this server version {version}; \
                     pause the sandboxes with the server that started them, then upgrade"
                ),
            ),
            Request::Hello { frontend, store, .. } => {
                holders.set_frontend(frontend);
                reply(stream, self.images.configure(&store).map_err(Error::Store))?;
                io::copy(&mut stream, &mut io::sink()).map(drop)
            }
            Request::OpenRam { holder, stack } => {
                opened(&holder, None, holders.open_ram(&holder, stack))
            }
            Request::OpenDisk { holder, slot, stack, read_only } => {
                opened(&holder, Some(slot), holders.open_disk(&holder, slot, stack, read_only))
            }
            Request::Cut { holder } => reply(stream, holders.cut(&holder)),
            Request::Seal { holder } => reply(stream, holders.seal(&holder)),
            Request::Restack { holder, slot, stack } => {
                reply(stream, holders.restack(&holder, slot, stack))
            }
            Request::Release { holder } => {
                holders.release(&holder);
                reply(stream, Ok(()))
            }
            Request::Holders => reply(stream, Ok(holders.list())),
        }
    }
}

fn reply<T: Serialize>(mut stream: &UnixStream, result: Result<T>) -> io::Result<()> {
    stream.write_all(&encode(&result.map_err(|error| error.to_string()))?)
}

fn refuse(stream: &UnixStream, why: String) -> io::Result<()> {
    reply::<()>(stream, Err(Error::BadRequest(why)))
}
