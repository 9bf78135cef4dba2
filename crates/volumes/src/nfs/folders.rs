//! The procedures about a folder's entries. Each acts on one name in one open folder, so the host
//! never follows a guest's link.

use std::fs::File;
use std::io::{self, ErrorKind, Seek, SeekFrom};
use std::os::unix::fs::MetadataExt;

use nfs3_types::nfs3::*;
use nfs3_types::xdr_codec::{BoundedList, List, Pack};
use rustix::fs::{AtFlags, FileType, Mode, OFlags, RawDir, RawDirEntry};
use rustix::io::Errno;

use super::MAX_DATA_BYTES;
use super::attributes::{self, given};
use super::call::{Call, success};
use super::handles::{self, Object};
use crate::volume::{look_up, open_content, open_folder};

/// More than a listing has beside its entries.
const LISTING_OVERHEAD_BYTES: u32 = 128;

const SET_GROUP_ID: u32 = 0o2000;

impl<'a> Object<'a> {
    fn child(&self, name: &[u8]) -> io::Result<Object<'a>> {
        Ok(Object { volume: self.volume, file: look_up(&self.file, name)? })
    }

    fn handle(&self) -> io::Result<nfs_fh3> {
        handles::of(self.volume, &self.file)
    }

    /// A file that left its volume could still be reached by its old handles.
    fn check_same_volume(&self, other: &Self) -> io::Result<()> {
        if self.volume.id() == other.volume.id() { Ok(()) } else { Err(Errno::XDEV.into()) }
    }
}

pub(super) fn find(call: &mut Call) -> io::Result<Vec<u8>> {
    let folder = call.object()?;
    let found = folder.child(call.name()?)?;
    let (obj_attributes, dir_attributes) = (found.attributes(), folder.attributes());
    success(&LOOKUP3resok { object: found.handle()?, obj_attributes, dir_attributes })
}

/// Has the caller make an entry with `make`, and gives it the attributes that it asked for.
fn make_entry(
    call: &Call,
    (folder, name): (&Object, &[u8]),
    mut wanted: sattr3,
    make: impl FnOnce(&File, Mode) -> rustix::io::Result<()>,
) -> io::Result<Vec<u8>> {
    folder.volume.make_room_for_entry()?;
    let mode = given(wanted.mode).unwrap_or(0o600) & 0o7777;
    let made = call.caller.act(|| {
        make(&folder.file, Mode::from_raw_mode(mode))?;
        let made = folder.child(name)?;
        // The server's umask has taken bits away. A folder keeps the bit that it has inherited.
        let has = made.file.metadata()?.mode() & 0o7777;
        let mode = mode | has & SET_GROUP_ID;
        wanted.mode = if mode == has { Nfs3Option::None } else { Nfs3Option::Some(mode) };
        attributes::apply(&made.file, &wanted).map(|()| made)
    })?;
    describe_new(folder, &made)
}

/// All four procedures that make something have this reply.
fn describe_new(folder: &Object, made: &Object) -> io::Result<Vec<u8>> {
    let (obj, obj_attributes) = (Nfs3Option::Some(made.handle()?), made.attributes());
    success(&CREATE3resok { obj, obj_attributes, dir_wcc: folder.change(None) })
}

pub(super) fn make_file(call: &mut Call) -> io::Result<Vec<u8>> {
    let (folder, name) = (call.object_to_change()?, call.name()?);
    let (wanted, may_exist) = match call.input.fixed()? {
        createhow3::UNCHECKED(wanted) => (wanted, true),
        createhow3::GUARDED(wanted) => (wanted, false),
        // The verifier is meant to recognize a repeat. But the children of a fork all make the same
        // one, and each would be told that the file is its own.
        createhow3::EXCLUSIVE(_) => (sattr3::default(), false),
    };
    let size = given(wanted.size);
    let flags = OFlags::CREATE | OFlags::EXCL | OFlags::WRONLY | OFlags::CLOEXEC;
    let make = |folder: &File, mode| rustix::fs::openat(folder, name, flags, mode).map(drop);
    match make_entry(call, (&folder, name), wanted, make) {
        Err(error) if error.kind() == ErrorKind::AlreadyExists && may_exist => {
            let found = folder.child(name)?;
            if !found.file.metadata()?.is_file() {
                return Err(error);
            }
            if size == Some(0) {
                call.caller.act(|| open_content(&found.file, OFlags::WRONLY)?.set_len(0))?;
            }
            describe_new(&folder, &found)
        }
        made => made,
    }
}

pub(super) fn make_folder(call: &mut Call) -> io::Result<Vec<u8>> {
    let (folder, name, wanted) = (call.object_to_change()?, call.name()?, call.input.fixed()?);
    make_entry(call, (&folder, name), wanted, |it, mode| rustix::fs::mkdirat(it, name, mode))
}

pub(super) fn make_symlink(call: &mut Call) -> io::Result<Vec<u8>> {
    let (folder, name, wanted) = (call.object_to_change()?, call.name()?, call.input.fixed()?);
    let text = call.input.bytes()?;
    make_entry(call, (&folder, name), wanted, |it, _| rustix::fs::symlinkat(text, it, name))
}

/// Pipes and sockets, but no devices.
pub(super) fn make_special(call: &mut Call) -> io::Result<Vec<u8>> {
    let (folder, name) = (call.object_to_change()?, call.name()?);
    let (kind, wanted) = match call.input.fixed()? {
        mknoddata3::NF3FIFO(wanted) => (FileType::Fifo, wanted),
        mknoddata3::NF3SOCK(wanted) => (FileType::Socket, wanted),
        _ => return Err(Errno::PERM.into()),
    };
    let make = |folder: &File, mode| rustix::fs::mknodat(folder, name, kind, mode, 0);
    make_entry(call, (&folder, name), wanted, make)
}

pub(super) fn remove(call: &mut Call, is_folder: bool) -> io::Result<Vec<u8>> {
    let (folder, name) = (call.object_to_change()?, call.name()?);
    let flags = if is_folder { AtFlags::REMOVEDIR } else { AtFlags::empty() };
    call.caller.act(|| Ok(rustix::fs::unlinkat(&folder.file, name, flags)?))?;
    success(&REMOVE3resok { dir_wcc: folder.change(None) })
}

pub(super) fn rename(call: &mut Call) -> io::Result<Vec<u8>> {
    let (from, old_name) = (call.object_to_change()?, call.name()?);
    let (to, name) = (call.object()?, call.name()?);
    from.check_same_volume(&to)?;
    let listed = open_folder(&to.file)?;
    call.caller.act(|| Ok(rustix::fs::renameat(&from.file, old_name, &to.file, name)?))?;
    // Programs commit their work with a rename, and a guest's `fsync` of a folder is never sent.
    listed.sync_all()?;
    success(&RENAME3resok { fromdir_wcc: from.change(None), todir_wcc: to.change(None) })
}

pub(super) fn link(call: &mut Call) -> io::Result<Vec<u8>> {
    let (file, folder, name) = (call.object()?, call.object_to_change()?, call.name()?);
    file.check_same_volume(&folder)?;
    // Only root may link a descriptor, so the kernel cannot check the caller here.
    if call.caller.rights(&folder.file.metadata()?) & 0o3 != 0o3 {
        return Err(Errno::ACCESS.into());
    }
    folder.volume.make_room_for_entry()?;
    rustix::fs::linkat(&file.file, "", &folder.file, name, AtFlags::EMPTY_PATH)?;
    success(&LINK3resok { file_attributes: file.attributes(), linkdir_wcc: folder.change(None) })
}

/// The entries after `cookie` that fit in `most` bytes, and whether they are the last. The cookies
/// are the filesystem's own, which stay valid while other entries come and go.
fn entries<T: Pack>(
    folder: &Object,
    (cookie, most): (u64, u32),
    convert: impl Fn(&RawDirEntry) -> T,
) -> io::Result<(List<T>, bool)> {
    let mut listed = open_folder(&folder.file)?;
    listed.seek(SeekFrom::Start(cookie))?;
    let mut buffer = Vec::<u8>::with_capacity(32 << 10);
    let mut all = RawDir::new(&listed, buffer.spare_capacity_mut());
    let room = most.min(MAX_DATA_BYTES).saturating_sub(LISTING_OVERHEAD_BYTES);
    let mut page = BoundedList::new(room as usize);
    while let Some(entry) = all.next() {
        if page.try_push(convert(&entry?)).is_err() {
            let page = page.into_inner();
            return if page.is_empty() { Err(Errno::RANGE.into()) } else { Ok((page, false)) };
        }
    }
    Ok((page.into_inner(), true))
}

pub(super) fn list(call: &mut Call) -> io::Result<Vec<u8>> {
    let (folder, cookie, cookieverf) = (call.object()?, call.input.fixed()?, call.input.fixed()?);
    let dir_attributes = folder.attributes();
    let (entries, eof) = entries(&folder, (cookie, call.input.fixed()?), |entry| entry3 {
        fileid: entry.ino(),
        name: entry.file_name().to_bytes().to_vec().into(),
        cookie: entry.next_entry_cookie(),
    })?;
    success(&READDIR3resok { dir_attributes, cookieverf, reply: dirlist3 { entries, eof } })
}

pub(super) fn list_with_attributes(call: &mut Call) -> io::Result<Vec<u8>> {
    let (folder, cookie, cookieverf) = (call.object()?, call.input.fixed()?, call.input.fixed()?);
    let (_bytes_of_names, most): (u32, u32) = (call.input.fixed()?, call.input.fixed()?);
    let dir_attributes = folder.attributes();
    let (entries, eof) = entries(&folder, (cookie, most), |entry| {
        let name = entry.file_name().to_bytes();
        // The `..` of the top folder is outside the volume, and must get no handle.
        let found = Some(name).filter(|name| !matches!(*name, b"." | b".."));
        let found = found.and_then(|name| folder.child(name).ok());
        let handle = found.as_ref().and_then(|found| found.handle().ok());
        entryplus3 {
            fileid: entry.ino(),
            name: name.to_vec().into(),
            cookie: entry.next_entry_cookie(),
            name_attributes: found.map_or(Nfs3Option::None, |found| found.attributes()),
            name_handle: handle.map_or(Nfs3Option::None, Nfs3Option::Some),
        }
    })?;
    success(&READDIRPLUS3resok { dir_attributes, cookieverf, reply: dirlistplus3 { entries, eof } })
}
