//! envd's two kinds of watch: a stream, and a queue that the client polls.

use std::cell::{Cell, RefCell};
use std::collections::HashMap;
use std::os::fd::OwnedFd;
use std::rc::Rc;
use std::sync::{Arc, Mutex, PoisonError};

use serde::Deserialize;
use serde_json::json;
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;
use tokio::task::{AbortHandle, spawn_local};

use super::Caller;
use super::connect::{self, Call, Empty, unary};
use super::filesystem::check_folder;
use super::inotify::Watch;
use crate::error::{Code, Context, Error, Result, blocking, invalid, on_file};
use crate::place::Place;
use crate::web::{self, Request, Response};

/// NFS, SMB in three versions, and FUSE: changes made at their other end raise no event.
const NETWORK_FILESYSTEMS: [i64; 5] = [0x6969, 0x517b, 0xff53_4d42, 0xfe53_4d42, 0x6573_5546];

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct WatchRequest {
    path: String,
    recursive: bool,
    include_entry: bool,
    allow_network_mounts: bool,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct WatcherId {
    watcher_id: String,
}

struct Watcher {
    watch: Arc<Mutex<Watch>>,
    fd: AsyncFd<OwnedFd>,
    place: Option<Arc<Place>>,
    /// What went wrong while no client was asking.
    failure: Cell<Option<Error>>,
}

impl Watcher {
    async fn open(caller: Caller, request: WatchRequest) -> Result<Self> {
        let caller = caller.located().await?;
        let place = caller.place.clone();
        let watch = blocking(move || {
            let view = caller.view()?;
            let path = view.resolve(&request.path)?;
            check_folder(&path)?;
            if !request.allow_network_mounts
                && NETWORK_FILESYSTEMS
                    .contains(&rustix::fs::statfs(&path).doing(on_file("read", &path))?.f_type)
            {
                return Err(invalid(format!(
                    "'{}' is on a network filesystem: set allowNetworkMounts to watch it",
                    path.display()
                )));
            }
            Watch::new(path, request.recursive, request.include_entry.then_some(view.users))
        })
        .await?;
        let fd = watch
            .fd
            .try_clone()
            .and_then(|fd| crate::system::register(fd, Interest::READABLE))
            .doing("watch")?;
        Ok(Self { watch: Arc::new(Mutex::new(watch)), fd, place, failure: Cell::new(None) })
    }

    async fn changed(&self) -> Result<()> {
        self.fd.readable().await.doing("watch")?.clear_ready();
        Ok(())
    }

    async fn with<T: Send + 'static>(&self, work: fn(&mut Watch) -> Result<T>) -> Result<T> {
        let (watch, place) = (self.watch.clone(), self.place.clone());
        blocking(move || {
            let _inside = place.as_deref().map(Place::enter_files).transpose()?;
            work(&mut watch.lock().unwrap_or_else(PoisonError::into_inner))
        })
        .await
    }

    /// Collects events as they come, so that new folders are watched in time.
    async fn keep_collecting(self: Rc<Self>) {
        while self.changed().await.is_ok() {
            if let Err(error) = self.with(Watch::collect).await {
                self.failure.set(Some(error));
            }
        }
    }
}

/// The watches that clients poll.
#[derive(Default)]
pub struct Watchers {
    open: RefCell<HashMap<String, (Rc<Watcher>, AbortHandle)>>,
    last_id: Cell<u64>,
}

pub(super) async fn call(
    watchers: &Watchers,
    caller: Caller,
    method: &str,
    request: Request,
) -> Result<Response> {
    let unknown = |id: &str| Code::NotFound.error(format!("watcher with id {id} not found"));
    match method {
        "WatchDir" => connect::stream(request, async move |call| stream(caller, call).await).await,
        "CreateWatcher" => {
            let watcher = Rc::new(Watcher::open(caller, unary(request).await?).await?);
            watchers.last_id.update(|id| id + 1);
            let id = format!("w{}", watchers.last_id.get());
            let task = spawn_local(watcher.clone().keep_collecting()).abort_handle();
            watchers.open.borrow_mut().insert(id.clone(), (watcher, task));
            Ok(web::json(&json!({"watcherId": id})))
        }
        "GetWatcherEvents" => {
            let WatcherId { watcher_id: id } = unary(request).await?;
            let (watcher, _) =
                watchers.open.borrow().get(&id).cloned().ok_or_else(|| unknown(&id))?;
            watcher.failure.take().map_or(Ok(()), Err)?;
            Ok(web::json(&HashMap::from([("events", watcher.with(Watch::take).await?)])))
        }
        "RemoveWatcher" => {
            let WatcherId { watcher_id: id } = unary(request).await?;
            let (_, task) = watchers.open.borrow_mut().remove(&id).ok_or_else(|| unknown(&id))?;
            task.abort();
            Ok(web::json(&Empty {}))
        }
        _ => Err(super::no_method(method)),
    }
}

async fn stream(caller: Caller, call: &mut Call) -> Result<()> {
    let watcher = Watcher::open(caller, call.only_message().await?).await?;
    call.send(&json!({"start": {}})).await?;
    loop {
        call.wait_for(watcher.changed(), &json!({"keepalive": {}})).await??;
        for event in watcher.with(Watch::take).await? {
            call.send(&json!({"filesystem": event})).await?;
        }
    }
}
