//! A file as envd describes it, and the metadata that clients can attach to one.

use std::collections::BTreeMap;
use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use rustix::fs::FileType;
use serde::Serialize;

use crate::archive;
use crate::error::{Code, Context, Result, on_file};
use crate::users::{Owner, Users};

/// The extended attributes that hold a file's metadata.
pub const METADATA_PREFIX: &str = "user.e2b.";

pub type Metadata = BTreeMap<String, String>;

#[derive(Debug, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Entry {
    name: String,
    #[serde(rename = "type")]
    kind: &'static str,
    path: String,
    size: String,
    mode: u32,
    permissions: String,
    owner: String,
    group: String,
    modified_time: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    symlink_target: Option<String>,
    #[serde(skip_serializing_if = "Metadata::is_empty")]
    metadata: Metadata,
}

impl Entry {
    /// Describes `path`. A link has the type, mode and metadata of what it finally points to.
    pub fn read(path: &Path, users: &Users) -> Result<Self> {
        let own = stat(path, fs::symlink_metadata(path))?;
        let resolved =
            own.is_symlink().then(|| fs::canonicalize(path).unwrap_or_else(|_| path.into()));
        let target = if own.is_symlink() { fs::metadata(path).ok() } else { Some(own.clone()) };
        let (owner, group) = users.names(Owner { uid: own.uid(), gid: own.gid() });
        Ok(Self {
            name: name_of(path),
            // Clients drop an entry that has no type, so pipes and dangling links count as files.
            kind: match &target {
                Some(target) if target.is_dir() => "FILE_TYPE_DIRECTORY",
                _ => "FILE_TYPE_FILE",
            },
            path: path.to_string_lossy().into_owned(),
            size: own.len().to_string(),
            mode: target.map_or(0, |target| target.mode() & 0o777),
            permissions: permissions(own.mode()),
            owner,
            group,
            modified_time: timestamp(own.mtime(), own.mtime_nsec()),
            metadata: metadata_of(resolved.as_deref().unwrap_or(path)),
            symlink_target: resolved.map(|target| target.to_string_lossy().into_owned()),
        })
    }
}

/// Explains a failure to look at `path`. A path that leads through a file does not exist either.
pub fn stat<T>(path: &Path, result: std::io::Result<T>) -> Result<T> {
    match result {
        Err(error) if matches!(error.raw_os_error(), Some(libc::ENOENT | libc::ENOTDIR)) => {
            Err(Code::NotFound.error(format!("path '{}' does not exist", path.display())))
        }
        result => result.doing(on_file("read", path)),
    }
}

pub fn name_of(path: &Path) -> String {
    path.file_name().unwrap_or(path.as_os_str()).to_string_lossy().into_owned()
}

pub fn metadata_of(path: &Path) -> Metadata {
    let text = |bytes: &[u8]| String::from_utf8_lossy(bytes).into_owned();
    let all = archive::xattrs_of(path).into_iter();
    all.filter_map(|(name, value)| {
        Some((text(name.strip_prefix(METADATA_PREFIX.as_bytes())?), text(&value)))
    })
    .collect()
}

/// A mode as Go prints it, which is what clients have been shown so far.
fn permissions(mode: u32) -> String {
    let mut text = String::from(match FileType::from_raw_mode(mode) {
        FileType::Directory => "d",
        FileType::Symlink => "L",
        FileType::BlockDevice => "D",
        FileType::CharacterDevice => "Dc",
        FileType::Fifo => "p",
        FileType::Socket => "S",
        _ => "",
    });
    text.extend(
        [(0o4000, 'u'), (0o2000, 'g'), (0o1000, 't')]
            .iter()
            .filter(|(bit, _)| mode & bit != 0)
            .map(|(_, letter)| letter),
    );
    if text.is_empty() {
        text.push('-');
    }
    text.extend(
        "rwxrwxrwx"
            .char_indices()
            .map(|(index, letter)| if mode & (0o400 >> index) == 0 { '-' } else { letter }),
    );
    text
}

/// RFC 3339, within the years 1 to 9999 that clients can parse.
fn timestamp(seconds: i64, nanoseconds: i64) -> String {
    let seconds = seconds.clamp(-62_135_596_800, 253_402_300_799);
    // SAFETY: tm is integers and a pointer, for which zero is valid.
    let mut time: libc::tm = unsafe { std::mem::zeroed() };
    // SAFETY: both pointers are valid for the call, which cannot fail within the range above.
    unsafe { libc::gmtime_r(&seconds, &mut time) };
    let libc::tm { tm_year, tm_mon, tm_mday, tm_hour, tm_min, tm_sec, .. } = time;
    format!(
        "{:04}-{:02}-{tm_mday:02}T{tm_hour:02}:{tm_min:02}:{tm_sec:02}.{nanoseconds:09}Z",
        tm_year + 1900,
        tm_mon + 1
    )
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn modes_read_as_in_go() {
        let modes = [0o100_644, 0o040_755, 0o120_777, 0o041_777, 0o104_750];
        assert_eq!(
            modes.map(permissions),
            ["-rw-r--r--", "drwxr-xr-x", "Lrwxrwxrwx", "dtrwxrwxrwx", "urwxr-x---"]
        );
    }

    #[test]
    fn times_stay_within_what_clients_parse() {
        assert_eq!(timestamp(1_582_979_696, 5), "2020-02-29T12:34:56.000000005Z");
        assert_eq!(timestamp(i64::MIN, 0), "0001-01-01T00:00:00.000000000Z");
        assert_eq!(timestamp(i64::MAX, 0), "9999-12-31T23:59:59.000000000Z");
    }
}
