//! A repository in a directory, whose use is counted through inotify.

use std::collections::HashMap;
use std::fs;
use std::mem::MaybeUninit;
use std::os::fd::OwnedFd;
use std::path::PathBuf;

use rustix::fs::inotify::{self, CreateFlags, ReadFlags, WatchFlags};
use serde_json::Value;
use tempfile::TempDir;
use uuid::Uuid;

use crate::harness::sha256;

pub struct DirectoryStore(TempDir);

/// Counts from the moment when it was made.
pub struct UseCounter {
    events: OwnedFd,
    folders: HashMap<i32, PathBuf>,
}

#[derive(Clone, Copy, Debug, Default)]
pub struct Use {
    /// Objects that were read, written or deleted, and folders that were listed.
    pub requests: u64,
    /// The whole sizes of those objects and folders.
    pub bytes: u64,
}

impl DirectoryStore {
    pub fn new() -> Self {
        Self(TempDir::new().unwrap())
    }

    /// The settings of a node whose repository is here.
    pub fn config(&self) -> String {
        format!("backend.posix_fs.snapshot_store = {:?}\n", self.0.path())
    }

    /// Stores `count` copies of a snapshot that has no name, and an empty layer for each, as a node
    /// that writes no feed would. Gives the id of the last.
    pub fn forge_snapshots(&self, snapshot_id: &str, count: usize) -> String {
        let (records, layers) =
            (self.0.path().join("records/templates"), self.0.path().join("layers"));
        let id = snapshot_id.strip_suffix(":default").unwrap();
        let record = fs::read_to_string(records.join(id)).unwrap();
        let parsed: Value = serde_json::from_str(&record).unwrap();
        let build = parsed["body"]["builds"][0]["info"]["id"].as_str().unwrap();
        let forged_id = |number| format!("forged{number:014}");
        for forged in (0..count).map(forged_id) {
            let copy = record.replace(id, &forged).replace(build, &Uuid::new_v4().to_string());
            fs::write(records.join(&forged), copy).unwrap();
            fs::write(layers.join(sha256(&forged)), "").unwrap();
        }
        rustix::fs::syncfs(fs::File::open(records).unwrap()).unwrap();
        format!("{}:default", forged_id(count - 1))
    }

    /// Watches the folders that exist now, but for the one where files are prepared.
    pub fn count_use(&self) -> UseCounter {
        let events = inotify::init(CreateFlags::NONBLOCK | CreateFlags::CLOEXEC).unwrap();
        let kinds =
            WatchFlags::OPEN | WatchFlags::ACCESS | WatchFlags::MOVED_TO | WatchFlags::DELETE;
        let (mut folders, mut unseen) = (HashMap::new(), vec![self.0.path().to_owned()]);
        while let Some(folder) = unseen.pop() {
            // These two are too large to walk, and hold only files.
            if !(folder.ends_with("layers") || folder.ends_with("templates")) {
                let paths = fs::read_dir(&folder).unwrap().map(|entry| entry.unwrap().path());
                unseen.extend(paths.filter(|path| path.is_dir() && !path.ends_with("drafts")));
            }
            folders.insert(inotify::add_watch(&events, &folder, kinds).unwrap(), folder);
        }
        let counter = UseCounter { events, folders };
        counter.take();
        counter
    }
}

impl UseCounter {
    /// The use since the last call.
    pub fn take(&self) -> Use {
        let mut buffer = [MaybeUninit::uninit(); 4096];
        let (mut reader, mut total) =
            (inotify::Reader::new(&self.events, &mut buffer), Use::default());
        while let Ok(event) = reader.next() {
            let kind = event.events();
            assert!(
                !kind.contains(ReadFlags::QUEUE_OVERFLOW),
                "there were too many requests to count"
            );
            let name = event.file_name().map(|name| name.to_str().unwrap());
            // A folder is also opened to be synced, and a file is also accessed after it is opened.
            let is_request = match kind.contains(ReadFlags::ISDIR) {
                true => kind.contains(ReadFlags::ACCESS) && name.is_none(),
                false => !kind.contains(ReadFlags::ACCESS) && name != Some("lock"),
            };
            if is_request {
                let path = self.folders[&event.wd()].join(name.unwrap_or_default());
                total.requests += 1;
                total.bytes += path.metadata().map_or(0, |found| found.len());
            }
        }
        total
    }
}
