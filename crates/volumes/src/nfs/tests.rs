//! Calls that a guest's kernel never makes. Real guests are in `tests/sdk/test_volumes.py`.

use std::fs;
use std::os::unix::fs::{MetadataExt, symlink};

use nfs3_types::mount::{self, dirpath, mountres3};
use nfs3_types::nfs3::nfsstat3::*;
use nfs3_types::nfs3::{self, NFS_PROGRAM::*, *};
use nfs3_types::rpc::{auth_unix, call_body, msg_body, opaque_auth, rpc_msg};
use nfs3_types::xdr_codec::{Pack, Unpack};
use tokio::io::AsyncWriteExt;

use super::call::Exports;
use super::*;
use crate::Volume;
use crate::tests::Rig;

fn message(uid: u32, (prog, proc): (u32, u32), arguments: &impl Pack) -> Vec<u8> {
    let cred = opaque_auth::auth_unix(&auth_unix { uid, gid: uid, ..auth_unix::default() });
    let call = call_body { rpcvers: 2, prog, vers: 3, proc, cred, verf: opaque_auth::default() };
    let mut bytes = Vec::new();
    rpc_msg { xid: 1, body: msg_body::CALL(call) }.pack(&mut bytes).unwrap();
    arguments.pack(&mut bytes).unwrap();
    bytes
}

fn grant(volumes: &[&Volume], is_writable: bool) -> Grant {
    Grant { volumes: volumes.iter().map(|volume| volume.id().into()).collect(), is_writable }
}

struct Guest(Exports, u32);

impl Guest {
    fn of(rig: &Rig, volumes: &[&Volume]) -> Self {
        Self(Exports::open(&rig.store, &grant(volumes, true)).unwrap(), 0)
    }

    fn ask<T: Unpack>(&self, procedure: (u32, u32), arguments: &impl Pack) -> T {
        let record = self.0.answer(&message(self.1, procedure, arguments)).unwrap();
        let mut rest = &record[4..];
        rpc_msg::unpack(&mut rest).unwrap();
        T::unpack(&mut rest).unwrap().0
    }

    fn status(&self, procedure: NFS_PROGRAM, arguments: &impl Pack) -> nfsstat3 {
        self.ask((nfs3::PROGRAM, procedure as u32), arguments)
    }

    fn mount(&self, volume: &Volume) -> Option<nfs_fh3> {
        let path = dirpath(format!("/{}", volume.id()).into_bytes().into());
        match self.ask((mount::PROGRAM, 1), &path) {
            mountres3::Ok(mounted) => Some(nfs_fh3 { data: mounted.fhandle.0.to_vec().into() }),
            mountres3::Err(_) => None,
        }
    }

    fn find(&self, folder: &nfs_fh3, name: &str) -> nfs_fh3 {
        let procedure = (nfs3::PROGRAM, NFSPROC3_LOOKUP as u32);
        self.ask::<LOOKUP3res>(procedure, &entry(folder, name)).unwrap().object
    }
}

fn entry<'a>(folder: &nfs_fh3, name: &'a str) -> diropargs3<'a> {
    diropargs3 { dir: folder.clone(), name: name.as_bytes().into() }
}

fn new_folder<'a>(folder: &nfs_fh3, name: &'a str) -> MKDIR3args<'a> {
    let attributes = sattr3 { mode: Nfs3Option::Some(0o775), ..sattr3::default() };
    MKDIR3args { where_: entry(folder, name), attributes }
}

#[test]
fn a_guest_reaches_only_the_volumes_that_it_was_given() {
    let rig = Rig::new();
    let (own, other) = (rig.volume("own"), rig.volume("other"));
    let (guest, both) = (Guest::of(&rig, &[&own]), Guest::of(&rig, &[&own, &other]));
    let (top, other_top) = (guest.mount(&own).unwrap(), both.mount(&other).unwrap());
    assert_eq!(guest.mount(&other), None);
    assert_eq!(guest.status(NFSPROC3_GETATTR, &other_top), NFS3ERR_STALE);
    for index in 0..top.data.len() {
        let mut changed = top.data.to_vec();
        changed[index] ^= 1;
        let changed = nfs_fh3 { data: changed.into() };
        assert_eq!(guest.status(NFSPROC3_GETATTR, &changed), NFS3ERR_STALE);
    }
    for name in ["..", "../about", "/"] {
        assert_eq!(guest.status(NFSPROC3_LOOKUP, &entry(&top, name)), NFS3ERR_ACCES);
    }
    let listing = READDIRPLUS3args {
        dir: top.clone(),
        cookie: 0,
        cookieverf: cookieverf3::default(),
        dircount: 4096,
        maxcount: 4096,
    };
    let listed: READDIRPLUS3res = guest.ask((nfs3::PROGRAM, NFSPROC3_READDIRPLUS as u32), &listing);
    let listed = listed.unwrap().reply.entries.0;
    assert!(listed.len() == 2 && listed.iter().all(|entry| entry.name_handle.is_none()));

    fs::write(own.folder().join("file"), "").unwrap();
    let moved = RENAME3args { from: entry(&top, "file"), to: entry(&other_top, "file") };
    assert_eq!(both.status(NFSPROC3_RENAME, &moved), NFS3ERR_XDEV);
    let linked = LINK3args { file: guest.find(&top, "file"), link: entry(&other_top, "file") };
    assert_eq!(both.status(NFSPROC3_LINK, &linked), NFS3ERR_XDEV);
}

#[test]
fn the_host_follows_no_link_and_makes_no_device() {
    let rig = Rig::new();
    let (volume, outside) = (rig.volume("a"), rig.outside());
    symlink(&outside, volume.folder().join("file")).unwrap();
    symlink(outside.parent().unwrap(), volume.folder().join("folder")).unwrap();
    let (guest, before) = (Guest::of(&rig, &[&volume]), outside.metadata().unwrap());
    let top = guest.mount(&volume).unwrap();
    let (file, folder) = (guest.find(&top, "file"), guest.find(&top, "folder"));
    let read = READ3args { file: file.clone(), offset: 0, count: 9 };
    assert_eq!(guest.status(NFSPROC3_READ, &read), NFS3ERR_NXIO);
    assert_eq!(guest.status(NFSPROC3_LOOKUP, &entry(&folder, "outside")), NFS3ERR_NOTDIR);
    let emptied = sattr3 { size: Nfs3Option::Some(0), ..sattr3::default() };
    let create = CREATE3args { where_: entry(&top, "file"), how: createhow3::UNCHECKED(emptied) };
    assert_eq!(guest.status(NFSPROC3_CREATE, &create), NFS3ERR_EXIST);
    let new_attributes = sattr3 {
        mode: Nfs3Option::Some(0o4777),
        uid: Nfs3Option::Some(7),
        mtime: set_mtime::SET_TO_CLIENT_TIME(nfstime3::default()),
        ..sattr3::default()
    };
    let change = SETATTR3args { object: file, new_attributes, guard: Nfs3Option::None };
    assert_eq!(guest.status(NFSPROC3_SETATTR, &change), NFS3_OK);
    let facts = |it: fs::Metadata| (it.len(), it.mode(), it.uid(), it.mtime());
    assert_eq!(facts(outside.metadata().unwrap()), facts(before));

    let spec = specdata3 { specdata1: 1, specdata2: 3 };
    let what = mknoddata3::NF3CHR(devicedata3 { dev_attributes: sattr3::default(), spec });
    let device = MKNOD3args { where_: entry(&top, "null"), what };
    assert_eq!(guest.status(NFSPROC3_MKNOD, &device), NFS3ERR_PERM);
}

#[test]
fn a_handle_outlasts_its_server_and_a_rename_but_not_its_file() {
    let rig = Rig::new();
    let volume = rig.volume("a");
    let path = |name| volume.folder().join(name);
    fs::write(path("old"), "").unwrap();
    let first = Guest::of(&rig, &[&volume]);
    let file = first.find(&first.mount(&volume).unwrap(), "old");
    fs::rename(path("old"), path("new")).unwrap();
    let second = Guest(Exports::open(&rig.second_store(), &grant(&[&volume], true)).unwrap(), 0);
    assert_eq!(second.status(NFSPROC3_GETATTR, &file), NFS3_OK);
    fs::remove_file(path("new")).unwrap();
    fs::write(path("new"), "").unwrap();
    assert_eq!(second.status(NFSPROC3_GETATTR, &file), NFS3ERR_STALE);
}

#[test]
fn permissions_bind_users_and_a_throwaway_guest_changes_nothing() {
    let rig = Rig::new();
    let volume = rig.volume("a");
    let mut guest = Guest::of(&rig, &[&volume]);
    let top = guest.mount(&volume).unwrap();
    guest.1 = 1000;
    assert_eq!(guest.status(NFSPROC3_MKDIR, &new_folder(&top, "own")), NFS3_OK);
    let made = volume.folder().join("own").metadata().unwrap();
    assert_eq!((made.uid(), made.gid(), made.mode() & 0o7777), (1000, 1000, 0o775));
    guest.1 = 1001;
    let inner = new_folder(&guest.find(&top, "own"), "inner");
    assert_eq!(guest.status(NFSPROC3_MKDIR, &inner), NFS3ERR_ACCES);
    let reader = Guest(Exports::open(&rig.store, &grant(&[&volume], false)).unwrap(), 0);
    assert_eq!(reader.status(NFSPROC3_MKDIR, &inner), NFS3ERR_ROFS);
}

#[test]
fn no_damaged_call_panics_or_changes_what_is_outside() {
    let rig = Rig::new();
    let (volume, outside) = (rig.volume("a"), rig.outside());
    fs::write(volume.folder().join("file"), "content").unwrap();
    let (guest, mut random) = (Guest::of(&rig, &[&volume]), fastrand::Rng::with_seed(1));
    let top = guest.mount(&volume).unwrap();
    let (handles, mut answered) = ([guest.find(&top, "file"), top], 0);
    for _ in 0..5000 {
        let procedure = (nfs3::PROGRAM, random.u32(..23));
        let mut call = message(0, procedure, &handles[random.usize(..2)]);
        for _ in 0..random.usize(..16) {
            call.extend([0, 0, 1, 2, 4, u32::MAX, random.u32(..)][random.usize(..7)].to_be_bytes());
        }
        let damaged = random.usize(..call.len() * 4);
        call.get_mut(damaged).into_iter().for_each(|byte| *byte = random.u8(..));
        answered += usize::from(guest.0.answer(&call).is_some());
    }
    assert!(answered > 4000, "{answered}");
    assert_eq!(fs::read(outside).unwrap(), b"private");
}

#[tokio::test]
async fn a_held_call_is_never_carried_out_once_its_machine_has_stopped() {
    let rig = Rig::new();
    let volume = rig.volume("a");
    let top = Guest::of(&rig, &[&volume]).mount(&volume).unwrap();
    for (name, is_released) in [("stopped", false), ("released", true)] {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let mut stream = TcpStream::connect(listener.local_addr().unwrap()).await.unwrap();
        let mut server = Server::start(listener, rig.store.clone(), grant(&[&volume], true));
        server.hold().await;
        let call = message(0, (nfs3::PROGRAM, NFSPROC3_MKDIR as u32), &new_folder(&top, name));
        let header = fragment_header::new(call.len().try_into().unwrap(), true).into_xdr_buf();
        stream.write_all(&[&header[..], &call].concat()).await.unwrap();
        // A wait for what must not happen. If it is too short, the test only proves less.
        tokio::time::sleep(Duration::from_millis(50)).await;
        let _running = is_released.then(move || {
            server.release();
            server
        });
        assert_eq!(read_call(&mut stream).await.is_ok(), is_released);
        assert_eq!(volume.folder().join(name).exists(), is_released);
    }
}

#[tokio::test]
async fn a_call_over_the_limit_is_refused_before_it_is_read() {
    let header = fragment_header::new(2 << 20, true).into_xdr_buf();
    assert_eq!(read_call(&mut &header[..]).await.unwrap_err().kind(), io::ErrorKind::InvalidData);
}
