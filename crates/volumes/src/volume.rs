//! One open volume, and the tokens that give access to it.

use std::fs::{self, File};
use std::io;
use std::os::fd::AsRawFd;
use std::path::PathBuf;
use std::sync::Arc;

use jiff::{SignedDuration, Timestamp};
use ring::hmac;
use rustix::fs::{AtFlags, Gid, Mode, OFlags, Uid};
use rustix::io::Errno;

use crate::error::{Context, Error, Result};
use crate::store::{About, Store};

/// E2B's SDKs never renew a token, so it has to last for a long job.
const TOKEN_LIFETIME: SignedDuration = SignedDuration::from_hours(24);

/// An open volume.
pub struct Volume {
    pub(crate) store: Arc<Store>,
    id: String,
    about: About,
    pub(crate) key: hmac::Key,
    /// Its top folder.
    pub(crate) root: File,
}

impl Volume {
    pub(crate) fn new(store: Arc<Store>, id: String, about: About, root: File) -> Self {
        Self { store, id, key: hmac::Key::new(hmac::HMAC_SHA256, &about.key), about, root }
    }

    /// Its id.
    pub fn id(&self) -> &str {
        &self.id
    }

    /// Its name.
    pub fn name(&self) -> &str {
        &self.about.name
    }

    /// Its owner.
    pub fn team(&self) -> &str {
        &self.about.team
    }

    /// Its top folder on the host.
    pub fn folder(&self) -> PathBuf {
        self.store.tree(&self.id).join("files")
    }

    /// A new token for its files, which every node that shares the store accepts.
    pub fn token(&self) -> String {
        self.token_until((Timestamp::now() + TOKEN_LIFETIME).as_second())
    }

    pub(crate) fn token_until(&self, expiry: i64) -> String {
        let signature = hmac::sign(&self.key, format!("token {expiry}").as_bytes());
        format!("{expiry}.{}", hex::encode(signature))
    }

    /// Whether `token` is one of its own, and has not expired.
    pub fn accepts(&self, token: &str) -> bool {
        let Some((expiry, signature)) = token.split_once('.') else { return false };
        let signature = hex::decode(signature).unwrap_or_default();
        hmac::verify(&self.key, format!("token {expiry}").as_bytes(), &signature).is_ok()
            && expiry.parse().is_ok_and(|expiry: i64| expiry >= Timestamp::now().as_second())
    }

    /// Refuses a volume that has been deleted. This blocks.
    pub fn check_live(&self) -> Result<()> {
        let is_live = self.is_live().doing("find the volume")?;
        is_live.then_some(()).ok_or_else(|| Error::no_volume(&self.id))
    }

    pub(crate) fn is_live(&self) -> io::Result<bool> {
        fs::exists(self.store.tree(&self.id).join("live"))
    }
}

/// Opens whatever has this one name in `folder`. It does not follow a link, or wake a pipe or a device.
pub(crate) fn look_up(folder: &File, name: impl rustix::path::Arg) -> io::Result<File> {
    let flags = OFlags::PATH | OFlags::NOFOLLOW | OFlags::CLOEXEC;
    Ok(rustix::fs::openat(folder, name, flags, Mode::empty())?.into())
}

/// A path that leads to exactly this file, for the calls that take no `O_PATH` descriptor.
fn path_of(file: &File) -> String {
    format!("/proc/self/fd/{}", file.as_raw_fd())
}

/// Opens the content of a regular file.
pub(crate) fn open_content(file: &File, access: OFlags) -> io::Result<File> {
    let found = file.metadata()?;
    if !found.is_file() {
        return Err(if found.is_dir() { Errno::ISDIR } else { Errno::NXIO }.into());
    }
    // A container can hold a lease on the file, which would keep an ordinary open waiting.
    let flags = access | OFlags::NONBLOCK | OFlags::CLOEXEC;
    Ok(rustix::fs::open(path_of(file), flags, Mode::empty())?.into())
}

/// Opens a folder so that it can be listed or synced.
pub(crate) fn open_folder(folder: &File) -> io::Result<File> {
    let flags = OFlags::RDONLY | OFlags::DIRECTORY | OFlags::CLOEXEC;
    Ok(rustix::fs::openat(folder, ".", flags, Mode::empty())?.into())
}

pub(crate) fn set_owner(file: &File, uid: Option<u32>, gid: Option<u32>) -> io::Result<()> {
    if [uid, gid].contains(&Some(u32::MAX)) {
        return Err(Errno::INVAL.into());
    }
    if uid.or(gid).is_some() {
        let (uid, gid) = (uid.map(Uid::from_raw), gid.map(Gid::from_raw));
        rustix::fs::chownat(file, "", uid, gid, AtFlags::EMPTY_PATH)?;
    }
    Ok(())
}

/// A link has no mode, and is left alone.
pub(crate) fn set_mode(file: &File, mode: u32) -> io::Result<()> {
    if !file.metadata()?.is_symlink() {
        rustix::fs::chmod(path_of(file), Mode::from_raw_mode(mode & 0o7777))?;
    }
    Ok(())
}
