//! Reads one call, has it carried out, and words the reply. All of this blocks.

use std::io;
use std::sync::Arc;

use nfs3_types::mount::{self, fhandle3, mountres3, mountres3_ok, mountstat3};
use nfs3_types::nfs3::{self, NFS_PROGRAM as Procedure, nfsstat3};
use nfs3_types::rpc::{
    accept_stat_data, accepted_reply, auth_flavor, fragment_header, msg_body, msg_type,
    opaque_auth, reply_body, rpc_msg,
};
use nfs3_types::xdr_codec::{Pack, Unpack};
use rustix::io::Errno;

use super::caller::Caller;
use super::handles::Object;
use super::{Grant, files, folders, handles};
use crate::error::Result;
use crate::{Store, Volume};

/// The procedure of the mount protocol that gives a volume's first handle.
const MOUNT: u32 = 1;

/// The volumes of one connection.
pub(super) struct Exports {
    volumes: Vec<Volume>,
    is_writable: bool,
}

/// What is left of a message.
pub(super) struct Input<'a>(pub &'a [u8]);

impl<'a> Input<'a> {
    /// `T` must have a fixed size. For any other, the crate allocates as much as the guest says.
    pub fn fixed<T: Unpack>(&mut self) -> io::Result<T> {
        Ok(T::unpack(&mut self.0).or(Err(Errno::INVAL))?.0)
    }

    pub fn bytes(&mut self) -> io::Result<&'a [u8]> {
        let length = self.fixed::<u32>()? as usize;
        let padded = self.0.split_off(..length.next_multiple_of(4)).ok_or(Errno::INVAL)?;
        Ok(&padded[..length])
    }
}

/// One call that is being carried out.
pub(super) struct Call<'a> {
    exports: &'a Exports,
    pub caller: Caller,
    pub input: Input<'a>,
}

impl<'a> Call<'a> {
    /// Takes a file handle from the arguments.
    pub fn object(&mut self) -> io::Result<Object<'a>> {
        handles::open(&self.exports.volumes, self.input.bytes()?)
    }

    /// The same, for a file that is about to be changed.
    pub fn object_to_change(&mut self) -> io::Result<Object<'a>> {
        let object = self.object()?;
        match self.exports.is_writable && object.volume.is_live()? {
            true => Ok(object),
            false => Err(Errno::ROFS.into()),
        }
    }

    /// Takes the name of one entry of a folder, which cannot lead anywhere else.
    pub fn name(&mut self) -> io::Result<&'a [u8]> {
        match self.input.bytes()? {
            b"" | b"." | b".." => Err(Errno::ACCESS.into()),
            name if name.contains(&b'/') => Err(Errno::ACCESS.into()),
            name => Ok(name),
        }
    }
}

fn pack(value: &impl Pack, into: &mut Vec<u8>) {
    value.pack(into).expect("every reply fits in memory and in the protocol");
}

/// The result of a procedure that has succeeded.
pub(super) fn success(value: &impl Pack) -> io::Result<Vec<u8>> {
    let mut result = Vec::with_capacity(4 + value.packed_size());
    pack(&nfsstat3::NFS3_OK, &mut result);
    pack(value, &mut result);
    Ok(result)
}

impl Exports {
    pub fn open(store: &Arc<Store>, grant: &Grant) -> Result<Self> {
        let volumes = grant.volumes.iter().map(|id| store.open(id)).collect::<Result<_>>()?;
        Ok(Self { volumes, is_writable: grant.is_writable })
    }

    /// The whole record to send back. What is no call at all gets none.
    pub fn answer(&self, message: &[u8]) -> Option<Vec<u8>> {
        let mut input = Input(message);
        let xid = input.fixed().ok()?;
        input.fixed().ok().filter(|kind: &msg_type| *kind == msg_type::CALL)?;
        let [_, program, version, procedure] = [(); 4].map(|()| input.fixed::<u32>().ok());
        let caller = Caller::read(&mut input).ok()?;
        // The verifier means nothing for these kinds of credential.
        input.fixed::<u32>().and_then(|_| input.bytes()).ok()?;
        let call = Call { exports: self, caller, input };
        let result = match (program?, version?, procedure?) {
            (nfs3::PROGRAM | mount::PROGRAM, 3, 0) => Ok(Vec::new()),
            (mount::PROGRAM, 3, MOUNT) => Ok(self.mount(call)),
            (nfs3::PROGRAM, 3, number) => match Procedure::try_from(number) {
                Ok(procedure) => Ok(carry_out(procedure, call)),
                Err(_) => Err(accept_stat_data::PROC_UNAVAIL),
            },
            _ => Err(accept_stat_data::PROG_UNAVAIL),
        };
        let (reply_data, result) = match result {
            Ok(result) => (accept_stat_data::SUCCESS, result),
            Err(refusal) => (refusal, Vec::new()),
        };
        let accepted = accepted_reply { verf: opaque_auth::default(), reply_data };
        let head = rpc_msg { xid, body: msg_body::REPLY(reply_body::MSG_ACCEPTED(accepted)) };
        let length = u32::try_from(head.packed_size() + result.len()).ok()?;
        let mut record = fragment_header::new(length, true).into_xdr_buf().to_vec();
        pack(&head, &mut record);
        record.extend_from_slice(&result);
        Some(record)
    }

    /// A volume is exported as `/ID`.
    fn mount(&self, mut call: Call) -> Vec<u8> {
        let id = call.input.bytes().ok().and_then(|path| path.strip_prefix(b"/"));
        let volume = self.volumes.iter().find(|volume| Some(volume.id().as_bytes()) == id);
        let outcome = match volume.map(|volume| handles::of(volume, &volume.root)) {
            Some(Ok(handle)) => mountres3::Ok(mountres3_ok {
                fhandle: fhandle3(handle.data),
                auth_flavors: vec![auth_flavor::AUTH_UNIX as u32],
            }),
            Some(Err(_)) => mountres3::Err(mountstat3::MNT3ERR_IO),
            None => mountres3::Err(mountstat3::MNT3ERR_ACCES),
        };
        let mut result = Vec::new();
        pack(&outcome, &mut result);
        result
    }
}

fn carry_out(procedure: Procedure, mut call: Call) -> Vec<u8> {
    use Procedure::*;
    let call = &mut call;
    // The number is how many optional attributes a failure of the procedure has. All are left out.
    let (outcome, absent) = match procedure {
        NFSPROC3_NULL => return Vec::new(),
        NFSPROC3_GETATTR => (files::get_attributes(call), 0),
        NFSPROC3_SETATTR => (files::set_attributes(call), 2),
        NFSPROC3_LOOKUP => (folders::find(call), 1),
        NFSPROC3_ACCESS => (files::access(call), 1),
        NFSPROC3_READLINK => (files::read_link(call), 1),
        NFSPROC3_READ => (files::read(call), 1),
        NFSPROC3_WRITE => (files::write(call), 2),
        NFSPROC3_CREATE => (folders::make_file(call), 2),
        NFSPROC3_MKDIR => (folders::make_folder(call), 2),
        NFSPROC3_SYMLINK => (folders::make_symlink(call), 2),
        NFSPROC3_MKNOD => (folders::make_special(call), 2),
        NFSPROC3_REMOVE => (folders::remove(call, false), 2),
        NFSPROC3_RMDIR => (folders::remove(call, true), 2),
        NFSPROC3_RENAME => (folders::rename(call), 4),
        NFSPROC3_LINK => (folders::link(call), 3),
        NFSPROC3_READDIR => (folders::list(call), 1),
        NFSPROC3_READDIRPLUS => (folders::list_with_attributes(call), 1),
        NFSPROC3_FSSTAT => (files::usage(call), 1),
        NFSPROC3_FSINFO => (files::abilities(call), 1),
        NFSPROC3_PATHCONF => (files::limits(call), 1),
        NFSPROC3_COMMIT => (files::commit(call), 2),
    };
    outcome.unwrap_or_else(|error| {
        let mut result = Vec::new();
        pack(&status(&error), &mut result);
        (0..absent).for_each(|_| pack(&false, &mut result));
        result
    })
}

fn status(error: &io::Error) -> nfsstat3 {
    use nfsstat3::*;
    match Errno::from_io_error(error).unwrap_or(Errno::IO) {
        Errno::PERM => NFS3ERR_PERM,
        Errno::NOENT => NFS3ERR_NOENT,
        Errno::NXIO => NFS3ERR_NXIO,
        Errno::ACCESS | Errno::TXTBSY => NFS3ERR_ACCES,
        Errno::EXIST => NFS3ERR_EXIST,
        Errno::XDEV => NFS3ERR_XDEV,
        Errno::NOTDIR => NFS3ERR_NOTDIR,
        Errno::ISDIR => NFS3ERR_ISDIR,
        Errno::INVAL => NFS3ERR_INVAL,
        Errno::FBIG => NFS3ERR_FBIG,
        Errno::NOSPC => NFS3ERR_NOSPC,
        Errno::ROFS => NFS3ERR_ROFS,
        Errno::MLINK => NFS3ERR_MLINK,
        Errno::NAMETOOLONG => NFS3ERR_NAMETOOLONG,
        Errno::NOTEMPTY => NFS3ERR_NOTEMPTY,
        Errno::DQUOT => NFS3ERR_DQUOT,
        Errno::STALE => NFS3ERR_STALE,
        Errno::OPNOTSUPP => NFS3ERR_NOTSUPP,
        Errno::RANGE => NFS3ERR_TOOSMALL,
        Errno::CANCELED => NFS3ERR_NOT_SYNC,
        // The host is short of something. The guest's kernel tries again, and no program notices.
        Errno::AGAIN | Errno::MFILE | Errno::NFILE | Errno::NOMEM => NFS3ERR_JUKEBOX,
        _ => {
            tracing::warn!(%error, "a guest's call to a volume failed");
            NFS3ERR_IO
        }
    }
}
