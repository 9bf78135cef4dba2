//! A file's attributes, as the protocol has them.

use std::fs::{File, Metadata};
use std::io;
use std::os::unix::fs::MetadataExt;

use nfs3_types::nfs3::{
    Nfs3Option, fattr3, ftype3, nfstime3, post_op_attr, sattr3, set_atime, set_mtime, specdata3,
    wcc_attr, wcc_data,
};
use nfs3_types::xdr_codec::{Pack, Unpack};
use rustix::fs::{AtFlags, FileType, Timespec, Timestamps, UTIME_NOW, UTIME_OMIT};

use super::handles::Object;
use crate::Volume;
use crate::volume::{set_mode, set_owner};

pub(super) fn given<T: Pack + Unpack>(option: Nfs3Option<T>) -> Option<T> {
    match option {
        Nfs3Option::Some(value) => Some(value),
        Nfs3Option::None => None,
    }
}

/// The protocol's times run from 1970 to 2106.
fn time(seconds: i64, nanoseconds: i64) -> nfstime3 {
    let [seconds, nseconds] = [seconds, nanoseconds].map(|it| it.max(0).try_into().unwrap_or(!0));
    nfstime3 { seconds, nseconds }
}

pub(super) fn describe(volume: &Volume, found: &Metadata) -> fattr3 {
    let type_ = match FileType::from_raw_mode(found.mode()) {
        FileType::Directory => ftype3::NF3DIR,
        FileType::Symlink => ftype3::NF3LNK,
        FileType::Fifo => ftype3::NF3FIFO,
        FileType::Socket => ftype3::NF3SOCK,
        FileType::CharacterDevice => ftype3::NF3CHR,
        FileType::BlockDevice => ftype3::NF3BLK,
        FileType::RegularFile | FileType::Unknown => ftype3::NF3REG,
    };
    fattr3 {
        type_,
        mode: found.mode() & 0o7777,
        nlink: found.nlink().try_into().unwrap_or(u32::MAX),
        uid: found.uid(),
        gid: found.gid(),
        size: found.len(),
        used: found.blocks() * 512,
        rdev: specdata3::default(),
        // It must differ between volumes, and be the same on every node.
        fsid: uuid::Uuid::try_parse(volume.id()).unwrap_or_default().as_u64_pair().1,
        fileid: found.ino(),
        atime: time(found.atime(), found.atime_nsec()),
        mtime: time(found.mtime(), found.mtime_nsec()),
        ctime: time(found.ctime(), found.ctime_nsec()),
    }
}

impl Object<'_> {
    pub fn attributes(&self) -> post_op_attr {
        let found = self.file.metadata();
        found.map_or(Nfs3Option::None, |found| Nfs3Option::Some(describe(self.volume, &found)))
    }

    /// Says what a call has made of it. Without `before`, the guest forgets what it has cached.
    pub fn change(&self, before: Option<&Metadata>) -> wcc_data {
        let before = before.map_or(Nfs3Option::None, |before| {
            let fattr3 { size, mtime, ctime, .. } = describe(self.volume, before);
            Nfs3Option::Some(wcc_attr { size, mtime, ctime })
        });
        wcc_data { before, after: self.attributes() }
    }
}

/// Gives a file all of `wanted` but the size.
pub(super) fn apply(file: &File, wanted: &sattr3) -> io::Result<()> {
    set_owner(file, given(wanted.uid), given(wanted.gid))?;
    given(wanted.mode).map_or(Ok(()), |mode| set_mode(file, mode))?;
    let special = |tv_nsec| Timespec { tv_sec: 0, tv_nsec };
    let exact = |it: nfstime3| Timespec { tv_sec: it.seconds.into(), tv_nsec: it.nseconds.into() };
    let last_access = match wanted.atime {
        set_atime::DONT_CHANGE => special(UTIME_OMIT),
        set_atime::SET_TO_SERVER_TIME => special(UTIME_NOW),
        set_atime::SET_TO_CLIENT_TIME(time) => exact(time),
    };
    let last_modification = match wanted.mtime {
        set_mtime::DONT_CHANGE => special(UTIME_OMIT),
        set_mtime::SET_TO_SERVER_TIME => special(UTIME_NOW),
        set_mtime::SET_TO_CLIENT_TIME(time) => exact(time),
    };
    let times = Timestamps { last_access, last_modification };
    Ok(rustix::fs::utimensat(file, "", &times, AtFlags::EMPTY_PATH)?)
}
