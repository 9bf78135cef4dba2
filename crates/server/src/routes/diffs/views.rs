//! Changes and files as the API shows them.

use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use jiff::Timestamp;
use ortet_api as api;
use ortet_node::{Aspect, Change, Diff, FileInfo, FileKind, Listing, Side, SideKind, Special};
use percent_encoding::{NON_ALPHANUMERIC, percent_encode};

pub(super) fn diff(Diff { from, to, changes }: Diff, limit: usize) -> api::Diff {
    let added = changes.iter().filter(|change| change.before.is_none()).count();
    let removed = changes.iter().filter(|change| change.after.is_none()).count();
    let total = changes.len();
    let changes = changes.into_iter().take(limit).map(change).collect();
    let changed = total - added - removed;
    api::Diff { from: state(from), to: state(to), total, added, changed, removed, changes }
}

pub(super) fn listing((side, path, listing): (Side, PathBuf, Listing)) -> api::DiskListing {
    let entries = listing.entries.into_iter().map(|(name, info)| entry(&path.join(name), info));
    api::DiskListing {
        of: state(side),
        entry: entry(&path, listing.info),
        total: listing.total,
        entries: entries.collect(),
    }
}

fn state(Side { kind, id, description, is_whole }: Side) -> api::DiskState {
    let kind = match kind {
        SideKind::Sandbox => "sandbox",
        SideKind::Snapshot => "snapshot",
        SideKind::Template => "template",
        SideKind::Fork => "fork",
        SideKind::Create => "create",
        SideKind::Nearest => "nearest",
    };
    api::DiskState { kind: kind.into(), id, description, flushed: is_whole }
}

fn change(Change { path, before, after, differs, .. }: Change) -> api::FileChange {
    let change = match (&before, &after) {
        (None, _) => "added",
        (_, None) => "removed",
        _ => "changed",
    };
    let name = |aspect| match aspect {
        Aspect::Type => "type",
        Aspect::Content => "content",
        Aspect::Target => "target",
        Aspect::Mode => "mode",
        Aspect::Owner => "owner",
        Aspect::Xattrs => "xattrs",
    };
    let (path, raw_path) = text(path.as_os_str().as_bytes());
    api::FileChange {
        path,
        raw_path,
        change: change.into(),
        differs: differs.into_iter().map(name).map(Into::into).collect(),
        before: before.map(info),
        after: after.map(info),
    }
}

fn entry(path: &Path, found: FileInfo) -> api::DiskEntry {
    let name = path.file_name().unwrap_or_default().to_string_lossy().into_owned();
    let (path, raw_path) = text(path.as_os_str().as_bytes());
    api::DiskEntry { path, raw_path, name, info: info(found) }
}

fn info(FileInfo { kind, size, attributes }: FileInfo) -> api::FileInfo {
    let (kind, target) = match kind {
        FileKind::Folder => ("folder", None),
        FileKind::File => ("file", None),
        FileKind::Symlink(target) => ("symlink", Some(text(&target))),
        FileKind::Special(Special::Character(..)) => ("character", None),
        FileKind::Special(Special::Block(..)) => ("block", None),
        FileKind::Special(Special::Fifo) => ("fifo", None),
        FileKind::Special(Special::Socket) => ("socket", None),
    };
    let ((target, raw_target), (seconds, nanoseconds)) = (target.unzip(), attributes.modified);
    api::FileInfo {
        kind: kind.into(),
        size,
        mode: attributes.mode,
        uid: attributes.uid,
        gid: attributes.gid,
        modified: nanoseconds.try_into().ok().and_then(|it| Timestamp::new(seconds, it).ok()),
        target,
        raw_target: raw_target.flatten(),
    }
}

/// Bytes as text, and percent-encoded too if that text is not exact.
fn text(bytes: &[u8]) -> (String, Option<String>) {
    let raw =
        str::from_utf8(bytes).err().map(|_| percent_encode(bytes, NON_ALPHANUMERIC).to_string());
    (String::from_utf8_lossy(bytes).into_owned(), raw)
}
