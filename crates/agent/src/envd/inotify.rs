//! Changes under one folder, in the terms of envd's events. All of this may block.

use std::collections::HashMap;
use std::ffi::OsStr;
use std::fs;
use std::mem::MaybeUninit;
use std::os::fd::OwnedFd;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use rustix::fs::inotify::{self, CreateFlags, ReadFlags, WatchFlags};
use rustix::io::Errno;
use serde::Serialize;

use super::entry::Entry;
use crate::error::{Code, Context, Result, on_file};
use crate::users::Users;

/// The most events that wait for a client.
const MAX_EVENTS: usize = 50_000;

const WATCHED: WatchFlags = WatchFlags::CREATE
    .union(WatchFlags::MODIFY)
    .union(WatchFlags::ATTRIB)
    .union(WatchFlags::DELETE)
    .union(WatchFlags::DELETE_SELF)
    .union(WatchFlags::MOVE)
    .union(WatchFlags::MOVE_SELF)
    .union(WatchFlags::ONLYDIR);

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
pub enum Change {
    #[serde(rename = "EVENT_TYPE_CREATE")]
    Create,
    #[serde(rename = "EVENT_TYPE_WRITE")]
    Write,
    #[serde(rename = "EVENT_TYPE_REMOVE")]
    Remove,
    #[serde(rename = "EVENT_TYPE_RENAME")]
    Rename,
    #[serde(rename = "EVENT_TYPE_CHMOD")]
    Chmod,
}

#[derive(Debug, Serialize)]
pub struct Event {
    name: String,
    #[serde(rename = "type")]
    change: Change,
    #[serde(skip_serializing_if = "Option::is_none")]
    entry: Option<Box<Entry>>,
}

pub struct Watch {
    pub fd: Arc<OwnedFd>,
    top: PathBuf,
    recursive: bool,
    /// Present if events are to carry entries.
    users: Option<Users>,
    /// Each watched folder, relative to `top`.
    folders: HashMap<i32, PathBuf>,
    events: Vec<Event>,
    /// Whether events have been dropped since the client last asked.
    overflowed: bool,
}

impl Watch {
    pub fn new(top: PathBuf, recursive: bool, users: Option<Users>) -> Result<Self> {
        let fd = Arc::new(
            inotify::init(CreateFlags::CLOEXEC | CreateFlags::NONBLOCK)
                .doing(on_file("watch", &top))?,
        );
        let mut watch = Self {
            fd,
            top,
            recursive,
            users,
            folders: HashMap::new(),
            events: Vec::new(),
            overflowed: false,
        };
        watch.add(PathBuf::new(), false)?;
        Ok(watch)
    }

    /// Watches a folder, and in a recursive watch all below it. With `announce`, the folder is new,
    /// and what got into it before the watch did is reported as if it had been seen.
    fn add(&mut self, folder: PathBuf, announce: bool) -> Result<()> {
        let mut pending = vec![folder];
        while let Some(folder) = pending.pop() {
            let (path, is_top) = (self.top.join(&folder), folder.as_os_str().is_empty());
            match inotify::add_watch(
                &*self.fd,
                &path,
                if is_top { WATCHED } else { WATCHED | WatchFlags::DONT_FOLLOW },
            ) {
                Ok(id) => self.folders.insert(id, folder.clone()),
                Err(Errno::NOENT | Errno::NOTDIR) if !is_top => continue,
                Err(Errno::NOSPC) => {
                    return Err(Code::ResourceExhausted.error("too many folders are being watched"));
                }
                Err(error) => return Err(error).doing(on_file("watch", &path)),
            };
            for entry in self
                .recursive
                .then(|| fs::read_dir(&path))
                .into_iter()
                .flatten()
                .flatten()
                .flatten()
            {
                let name = folder.join(entry.file_name());
                if announce {
                    self.push(&name, Change::Create);
                    if entry.metadata().is_ok_and(|found| found.is_file() && found.len() > 0) {
                        self.push(&name, Change::Write);
                    }
                }
                if entry.file_type().is_ok_and(|kind| kind.is_dir()) {
                    pending.push(name);
                }
            }
        }
        Ok(())
    }

    fn push(&mut self, name: &Path, change: Change) {
        if self.events.len() >= MAX_EVENTS {
            self.overflowed = true;
            return;
        }
        let users =
            self.users.as_ref().filter(|_| !matches!(change, Change::Remove | Change::Rename));
        let entry =
            users.and_then(|users| Entry::read(&self.top.join(name), users).ok()).map(Box::new);
        self.events.push(Event { name: name.to_string_lossy().into_owned(), change, entry });
    }

    /// Collects all that the kernel has queued.
    pub fn collect(&mut self) -> Result<()> {
        let (fd, mut buffer) = (self.fd.clone(), [MaybeUninit::uninit(); 16 << 10]);
        let mut reader = inotify::Reader::new(&*fd, &mut buffer);
        // The bound keeps a busy writer from holding this thread for ever.
        for count in 0.. {
            if count >= MAX_EVENTS && reader.is_buffer_empty() {
                break;
            }
            match reader.next() {
                Ok(event) => self.interpret(
                    event.wd(),
                    event.events(),
                    event.file_name().map(|name| OsStr::from_bytes(name.to_bytes())),
                )?,
                Err(Errno::AGAIN) => break,
                Err(error) => return Err(error).doing(on_file("watch", &self.top)),
            }
        }
        Ok(())
    }

    fn interpret(&mut self, id: i32, flags: ReadFlags, name: Option<&OsStr>) -> Result<()> {
        self.overflowed |= flags.contains(ReadFlags::QUEUE_OVERFLOW);
        if flags.contains(ReadFlags::IGNORED) {
            self.folders.remove(&id);
        }
        let name = match (self.folders.get(&id), name) {
            (Some(folder), Some(name)) => folder.join(name),
            (Some(folder), None) if folder.as_os_str().is_empty() => ".".into(),
            // A change to any other folder itself is reported through its parent too.
            _ => return Ok(()),
        };
        let changes = [
            (ReadFlags::CREATE | ReadFlags::MOVED_TO, Change::Create),
            (ReadFlags::MODIFY, Change::Write),
            (ReadFlags::DELETE | ReadFlags::DELETE_SELF, Change::Remove),
            (ReadFlags::MOVED_FROM | ReadFlags::MOVE_SELF, Change::Rename),
            (ReadFlags::ATTRIB, Change::Chmod),
        ];
        for (_, change) in changes.into_iter().filter(|(mask, _)| flags.intersects(*mask)) {
            self.push(&name, change);
        }
        if self.recursive && flags.contains(ReadFlags::ISDIR) {
            if flags.contains(ReadFlags::MOVED_FROM) {
                for (id, _) in self.folders.extract_if(|_, folder| folder.starts_with(&name)) {
                    // It fails only if the folder, and so the watch, has gone.
                    let _ = inotify::remove_watch(&*self.fd, id);
                }
            } else if flags.intersects(ReadFlags::CREATE | ReadFlags::MOVED_TO) {
                self.add(name, flags.contains(ReadFlags::CREATE))?;
            }
        }
        Ok(())
    }

    /// Empties the queue. If events were dropped, that is an error once, and the next call has the rest.
    pub fn take(&mut self) -> Result<Vec<Event>> {
        self.collect()?;
        if std::mem::take(&mut self.overflowed) {
            return Err(Code::Internal
                .error("the watch has dropped events: they came faster than they were read"));
        }
        Ok(std::mem::take(&mut self.events))
    }
}

#[cfg(test)]
mod tests {
    use super::Change::*;
    use super::*;

    fn changes(watch: &mut Watch) -> Vec<(String, Change)> {
        watch.take().unwrap().into_iter().map(|event| (event.name, event.change)).collect()
    }

    #[test]
    fn what_enters_a_new_folder_before_its_watch_is_reported() {
        let top = tempfile::tempdir().unwrap();
        let mut watch = Watch::new(top.path().into(), true, None).unwrap();
        fs::create_dir_all(top.path().join("a/b")).unwrap();
        fs::write(top.path().join("a/b/c"), "x").unwrap();
        let expected = [("a", Create), ("a/b", Create), ("a/b/c", Create), ("a/b/c", Write)];
        assert_eq!(changes(&mut watch), expected.map(|(name, change)| (name.into(), change)));
    }

    #[test]
    fn a_moved_folder_is_watched_under_its_new_name() {
        let top = tempfile::tempdir().unwrap();
        fs::create_dir_all(top.path().join("old/inner")).unwrap();
        let mut watch = Watch::new(top.path().into(), true, None).unwrap();
        fs::rename(top.path().join("old"), top.path().join("new")).unwrap();
        assert_eq!(changes(&mut watch), [("old".into(), Rename), ("new".into(), Create)]);
        fs::write(top.path().join("new/inner/file"), "").unwrap();
        assert_eq!(changes(&mut watch), [("new/inner/file".into(), Create)]);
    }

    #[test]
    fn a_plain_watch_does_not_look_into_folders() {
        let top = tempfile::tempdir().unwrap();
        let mut watch = Watch::new(top.path().into(), false, None).unwrap();
        fs::create_dir_all(top.path().join("a/b")).unwrap();
        assert_eq!(changes(&mut watch), [("a".into(), Create)]);
    }
}
