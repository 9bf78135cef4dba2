//! File handles.
//!
//! ```text
//!  the kernel's type of handle (1 byte) │ the kernel's handle │ signature (8 bytes)
//! ```
//!
//! The kernel's handle survives a rename and a reboot, but could name any file on the filesystem.
//! So it is signed with the volume's key, and only for a file that was found in that volume. No
//! rename or link takes a file out of its volume.

use std::fs::File;
use std::io;
use std::os::fd::{AsRawFd, FromRawFd};

use nfs3_types::nfs3::{NFS3_FHSIZE, nfs_fh3};
use ring::hmac;
use rustix::io::Errno;

use crate::Volume;
use crate::error::{Error, Result};

const SIGNATURE_BYTES: usize = 8;
const MAX_KERNEL_BYTES: usize = NFS3_FHSIZE - 1 - SIGNATURE_BYTES;

/// The kernel's `struct file_handle`, with room for its bytes.
#[repr(C)]
struct KernelHandle {
    length: u32,
    kind: i32,
    bytes: [u8; MAX_KERNEL_BYTES],
}

/// A file or a folder in one of a guest's volumes.
pub(super) struct Object<'a> {
    pub volume: &'a Volume,
    /// Opened with `O_PATH`.
    pub file: File,
}

/// Refuses a volume on a filesystem whose files cannot be named to a VM. This blocks.
pub fn check_servable(volume: &Volume) -> Result<()> {
    let tried =
        of(volume, &volume.root).and_then(|it| open(std::slice::from_ref(volume), &it.data));
    tried.map(drop).map_err(|cause| {
        Error::Invalid(format!(
            "a VM cannot mount volumes from this node's volumes.dir, whose filesystem must have \
             file handles of at most {MAX_KERNEL_BYTES} bytes: {cause}"
        ))
    })
}

fn signature(volume: &Volume, signed: &[u8]) -> u64 {
    let tag = hmac::sign(&volume.key, &[b"handle ", signed].concat());
    u64::from_be_bytes(*tag.as_ref().first_chunk().expect("SHA-256 has 32 bytes"))
}

/// `file` must be in `volume`.
pub(super) fn of(volume: &Volume, file: &File) -> io::Result<nfs_fh3> {
    let length = u32::try_from(MAX_KERNEL_BYTES).expect("it is under 64");
    let (mut handle, mut mount) = (KernelHandle { length, kind: 0, bytes: [0; _] }, 0_i32);
    let (fd, empty, flags) = (file.as_raw_fd(), c"".as_ptr(), libc::AT_EMPTY_PATH);
    // SAFETY: the kernel writes `mount`, and at most `length` bytes after the handle's header.
    let status = unsafe {
        libc::syscall(
            libc::SYS_name_to_handle_at,
            fd,
            empty,
            &raw mut handle,
            &raw mut mount,
            flags,
        )
    };
    if status < 0 {
        return Err(io::Error::last_os_error());
    }
    let mut data = vec![u8::try_from(handle.kind).or(Err(Errno::OVERFLOW))?];
    data.extend_from_slice(&handle.bytes[..handle.length as usize]);
    data.extend(signature(volume, &data).to_be_bytes());
    Ok(nfs_fh3 { data: data.into() })
}

/// A handle that none of `volumes` has signed is stale, like that of a file which is gone.
pub(super) fn open<'a>(volumes: &'a [Volume], data: &[u8]) -> io::Result<Object<'a>> {
    let parts = data.split_last_chunk().filter(|_| data.len() <= NFS3_FHSIZE);
    let (signed, claimed) = parts.ok_or(Errno::STALE)?;
    let is_signer = |volume: &&Volume| signature(volume, signed) == u64::from_be_bytes(*claimed);
    let volume = volumes.iter().find(is_signer).ok_or(Errno::STALE)?;
    let (&kind, bytes) = signed.split_first().ok_or(Errno::STALE)?;
    let length = u32::try_from(bytes.len()).expect("it is under 64");
    let mut handle = KernelHandle { length, kind: kind.into(), bytes: [0; _] };
    handle.bytes[..bytes.len()].copy_from_slice(bytes);
    let (root, flags) = (volume.root.as_raw_fd(), libc::O_PATH | libc::O_CLOEXEC);
    // SAFETY: the kernel reads the handle's header and the `length` bytes after it.
    let fd = unsafe { libc::syscall(libc::SYS_open_by_handle_at, root, &raw const handle, flags) };
    match i32::try_from(fd) {
        // SAFETY: the kernel has just made this descriptor, and nothing else owns it.
        Ok(fd @ 0..) => Ok(Object { volume, file: unsafe { File::from_raw_fd(fd) } }),
        _ => Err(io::Error::last_os_error()),
    }
}
