//! The procedures about one file, or about the whole volume.
//!
//! Reads and writes are not checked against the caller. The guest's kernel has asked with `ACCESS`
//! when the file was opened, and an open file stays usable whatever becomes of its mode.

use std::io;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::sync::LazyLock;

use nfs3_types::nfs3::*;
use rustix::fs::OFlags;
use rustix::io::Errno;

use super::MAX_DATA_BYTES;
use super::attributes::{self, describe, given};
use super::call::{Call, success};
use crate::volume::open_content;

/// When this changes, a guest sends again all that it has written and not synced. That is needed
/// only if the host's page cache was lost, and not after a restart of the server.
static VERIFIER: LazyLock<writeverf3> = LazyLock::new(|| {
    let boot = std::fs::read_to_string("/proc/sys/kernel/random/boot_id").unwrap_or_default();
    let boot = uuid::Uuid::try_parse(boot.trim()).unwrap_or_else(|_| uuid::Uuid::new_v4());
    writeverf3(boot.as_u64_pair().1.to_be_bytes())
});

pub(super) fn get_attributes(call: &mut Call) -> io::Result<Vec<u8>> {
    let object = call.object()?;
    success(&GETATTR3resok { obj_attributes: describe(object.volume, &object.file.metadata()?) })
}

pub(super) fn set_attributes(call: &mut Call) -> io::Result<Vec<u8>> {
    let object = call.object_to_change()?;
    let (mut wanted, guard): (sattr3, sattrguard3) = (call.input.fixed()?, call.input.fixed()?);
    let before = object.file.metadata()?;
    if given(guard).is_some_and(|ctime| ctime != describe(object.volume, &before).ctime) {
        return Err(Errno::CANCELED.into());
    }
    if let Some(size) = given(wanted.size) {
        let size = i64::try_from(size).or(Err(Errno::FBIG))?.cast_unsigned();
        open_content(&object.file, OFlags::WRONLY)?.set_len(size)?;
        // That has set the time, which a caller who is not the owner could not do by itself.
        if matches!(wanted.mtime, set_mtime::SET_TO_SERVER_TIME) {
            wanted.mtime = set_mtime::DONT_CHANGE;
        }
    }
    call.caller.act(|| attributes::apply(&object.file, &wanted))?;
    success(&SETATTR3resok { obj_wcc: object.change(Some(&before)) })
}

pub(super) fn access(call: &mut Call) -> io::Result<Vec<u8>> {
    const MEANINGS: [(u32, u32); 3] = [
        (0o4, ACCESS3_READ),
        (0o2, ACCESS3_MODIFY | ACCESS3_EXTEND | ACCESS3_DELETE),
        (0o1, ACCESS3_LOOKUP | ACCESS3_EXECUTE),
    ];
    let (object, asked) = (call.object()?, call.input.fixed::<u32>()?);
    let found = object.file.metadata()?;
    let rights = call.caller.rights(&found);
    let allowed: u32 = MEANINGS.iter().filter(|(bit, _)| rights & bit != 0).map(|it| it.1).sum();
    let obj_attributes = Nfs3Option::Some(describe(object.volume, &found));
    success(&ACCESS3resok { obj_attributes, access: asked & allowed })
}

/// The guest follows the link, among its own files.
pub(super) fn read_link(call: &mut Call) -> io::Result<Vec<u8>> {
    let object = call.object()?;
    let text = rustix::fs::readlinkat(&object.file, "", Vec::new())?.into_bytes();
    success(&READLINK3resok { symlink_attributes: object.attributes(), data: text.into() })
}

pub(super) fn read(call: &mut Call) -> io::Result<Vec<u8>> {
    let object = call.object()?;
    let (offset, most): (u64, u32) = (call.input.fixed()?, call.input.fixed()?);
    let file = open_content(&object.file, OFlags::RDONLY)?;
    // Taken first, so that the guest never takes old data for as new as a later write.
    let found = file.metadata()?;
    let mut data = vec![0; most.min(MAX_DATA_BYTES) as usize];
    let count = file.read_at(&mut data, offset)?;
    data.truncate(count);
    object.volume.store.meters.read_bytes.inc_by(count as u64);
    success(&READ3resok {
        file_attributes: Nfs3Option::Some(describe(object.volume, &found)),
        count: count.try_into().expect("it is at most what was asked for"),
        eof: count == 0 || offset + count as u64 >= found.len(),
        data: data.into(),
    })
}

pub(super) fn write(call: &mut Call) -> io::Result<Vec<u8>> {
    let object = call.object_to_change()?;
    let (offset, count): (u64, u32) = (call.input.fixed()?, call.input.fixed()?);
    let (committed, data): (stable_how, _) = (call.input.fixed()?, call.input.bytes()?);
    let data = data.get(..count as usize).ok_or(Errno::INVAL)?;
    let file = open_content(&object.file, OFlags::WRONLY)?;
    let before = file.metadata()?;
    object.volume.check_room(count.into())?;
    file.write_all_at(data, offset)?;
    if committed != stable_how::UNSTABLE {
        file.sync_all()?;
    }
    object.volume.has_grown(file.metadata()?.blocks().saturating_sub(before.blocks()) * 512);
    object.volume.store.meters.written_bytes.inc_by(count.into());
    success(&WRITE3resok {
        file_wcc: object.change(Some(&before)),
        count,
        committed,
        verf: *VERIFIER,
    })
}

pub(super) fn commit(call: &mut Call) -> io::Result<Vec<u8>> {
    let object = call.object()?;
    open_content(&object.file, OFlags::RDONLY)?.sync_all()?;
    success(&COMMIT3resok { file_wcc: object.change(None), verf: *VERIFIER })
}

pub(super) fn usage(call: &mut Call) -> io::Result<Vec<u8>> {
    let object = call.object()?;
    let (store, whole) = (&object.volume.store, rustix::fs::fstatvfs(&object.volume.root)?);
    let free = store.free_bytes()?.min(store.quota_left(object.volume.team()));
    success(&FSSTAT3resok {
        obj_attributes: object.attributes(),
        tbytes: whole.f_blocks.saturating_mul(whole.f_frsize),
        fbytes: whole.f_bfree.saturating_mul(whole.f_frsize),
        abytes: free,
        tfiles: whole.f_files,
        ffiles: whole.f_ffree,
        afiles: whole.f_favail,
        invarsec: 0,
    })
}

pub(super) fn abilities(call: &mut Call) -> io::Result<Vec<u8>> {
    const PAGE_BYTES: u32 = 4096;
    success(&FSINFO3resok {
        obj_attributes: call.object()?.attributes(),
        rtmax: MAX_DATA_BYTES,
        rtpref: MAX_DATA_BYTES,
        rtmult: PAGE_BYTES,
        wtmax: MAX_DATA_BYTES,
        wtpref: MAX_DATA_BYTES,
        wtmult: PAGE_BYTES,
        dtpref: 16 * PAGE_BYTES,
        maxfilesize: i64::MAX.cast_unsigned(),
        time_delta: nfstime3 { seconds: 0, nseconds: 1 },
        properties: FSF3_LINK | FSF3_SYMLINK | FSF3_HOMOGENEOUS | FSF3_CANSETTIME,
    })
}

pub(super) fn limits(call: &mut Call) -> io::Result<Vec<u8>> {
    success(&PATHCONF3resok {
        obj_attributes: call.object()?.attributes(),
        linkmax: 32_000,
        name_max: 255,
        no_trunc: true,
        chown_restricted: true,
        case_insensitive: false,
        case_preserving: true,
    })
}
