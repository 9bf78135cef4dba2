//! The confined process: takes its job, and mounts the disk that the caller reads for it.

use std::error::Error;
use std::fs::File;
use std::io;
use std::mem::ManuallyDrop;
use std::os::fd::FromRawFd;
use std::process::ExitCode;
use std::sync::Arc;

use fs_ext4::Filesystem;
use fs_ext4::block_io::BlockDevice;
use serde::de::DeserializeOwned;

use crate::wire::{self, BYTES, CHUNK_BYTES, Job, Message, Task};
use crate::{answer, confine, walk};

pub(crate) type Result<T> = std::result::Result<T, Box<dyn Error>>;

/// Blocks of metadata that are kept in memory.
const CACHED_BLOCKS: usize = 1024;

/// The socket to the caller, which is standard input.
fn socket() -> ManuallyDrop<File> {
    // SAFETY: descriptor 0 is open for the whole life of the process, and this never closes it.
    ManuallyDrop::new(unsafe { File::from_raw_fd(0) })
}

pub(crate) fn send_message(message: &Message) -> io::Result<()> {
    wire::send_json(&*socket(), message)
}

pub(crate) fn send_bytes(bytes: &[u8]) -> io::Result<()> {
    wire::send(&*socket(), BYTES, bytes)
}

pub(crate) fn receive<T: DeserializeOwned>() -> Result<T> {
    Ok(serde_json::from_slice(&wire::receive(&*socket(), usize::MAX)?.1)?)
}

/// The whole of the process that [`Reader::start`](crate::Reader::start) and
/// [`Tree::open`](crate::Tree::open) run. Call it first thing in `main`, before any thread is started.
pub fn serve() -> ExitCode {
    let work = || -> Result<()> {
        confine::confine().map_err(|error| format!("cannot give up its privileges: {error}"))?;
        let job: Job = receive()?;
        send_message(&Message::Ready)?;
        let disk = Arc::new(RemoteDisk(job.disk_bytes));
        let fs = Filesystem::mount_with_cache(disk.clone(), CACHED_BLOCKS)?;
        match job.task {
            Task::Walk(job) => walk::walk(fs, &job),
            Task::Answer => answer::answer(fs, disk),
        }
    };
    let last = work().map_or_else(|error| Message::Failed(error.to_string()), |()| Message::Done);
    send_message(&last).map_or(ExitCode::FAILURE, |()| ExitCode::SUCCESS)
}

/// A disk of this size, which the caller reads for us.
struct RemoteDisk(u64);

impl BlockDevice for RemoteDisk {
    fn read_at(&self, mut offset: u64, buffer: &mut [u8]) -> fs_ext4::Result<()> {
        for chunk in buffer.chunks_mut(CHUNK_BYTES) {
            send_message(&Message::Read { offset, length: chunk.len() })?;
            chunk.copy_from_slice(&wire::receive(&*socket(), CHUNK_BYTES)?.1);
            offset += chunk.len() as u64;
        }
        Ok(())
    }

    fn size_bytes(&self) -> u64 {
        self.0
    }
}
