//! The thread that serves one device.
//!
//! The kernel describes each request in shared memory and completes a fetch command for its tag.
//! The answer goes back with the next fetch, which only this thread may send.

use std::fs::File;
use std::io::{self, ErrorKind};
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::fs::FileExt;
use std::ptr;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};

use io_uring::{IoUring, opcode, squeue, types};
use ortet_overlaybd::{SECTOR, to_usize};
use parking_lot::Mutex;
use rustix::event::{EventfdFlags, PollFlags, eventfd};
use rustix::io::Errno;
use rustix::mm::{MapFlags, ProtFlags, mmap, munmap};
use rustix::thread::{CapabilitySet, capabilities, set_capabilities};

use super::abi::{self, Request};
use crate::drive::Drive;
use crate::error::guest_errno;
use crate::workers::{Workers, with_buffer};

pub const DEPTH: u16 = 64;
/// Marks the completion of the eventfd read by which other threads wake this one. All other
/// completions carry a request's tag.
const WAKEUP: u64 = u64::MAX;

/// What the queue's thread shares with the workers and with the device's owner.
pub struct QueueState {
    device: File,
    /// `None` before the device has a disk, and afterwards. Every request then fails.
    drive: Mutex<Option<Arc<Drive>>>,
    /// The tags and results of requests that other threads have finished.
    finished: Mutex<Vec<(u16, i32)>>,
    wakeup: OwnedFd,
    stopping: AtomicBool,
}

pub struct Queue {
    ring: IoUring,
    requests: Requests,
    state: Arc<QueueState>,
    workers: Workers,
}

/// The kernel's table of requests, by tag.
struct Requests(*const Request);

impl QueueState {
    pub fn new(device: File, drive: Option<Arc<Drive>>) -> io::Result<Self> {
        let wakeup = eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?;
        let drive = Mutex::new(drive);
        Ok(Self { device, drive, finished: Mutex::default(), wakeup, stopping: false.into() })
    }

    pub fn set_drive(&self, drive: Option<Arc<Drive>>) {
        *self.drive.lock() = drive;
    }

    pub fn stop(&self) {
        self.stopping.store(true, SeqCst);
        self.wake();
    }

    fn wake(&self) {
        // This fails only when the eventfd's counter is full, and the thread is then being woken
        // anyway.
        let _ = rustix::io::write(&self.wakeup, &1_u64.to_ne_bytes());
    }

    fn finish(&self, tag: u16, result: i32) {
        self.finished.lock().push((tag, result));
        self.wake();
    }

    /// Carries out a request, and gives the bytes moved or a negative error number. `None` if it
    /// has to wait for room.
    fn serve(&self, drive: &Drive, tag: u16, request: Request) -> Option<i32> {
        // A flush has no position, which the kernel gives as all ones.
        let offset = request.start_sector.saturating_mul(SECTOR);
        let len = u64::from(request.sectors) * SECTOR;
        let outcome = match request.op_and_flags & 0xff {
            abi::OP_READ => with_buffer(to_usize(len), |buffer| {
                drive.read(offset, buffer)?;
                self.device.write_all_at(buffer, abi::data_offset(tag))?;
                Ok(len)
            }),
            abi::OP_WRITE => with_buffer(to_usize(len), |buffer| {
                match self.device.read_exact_at(buffer, abi::data_offset(tag)) {
                    Ok(()) => drive.write(offset, buffer),
                    Err(error) => Some(Err(error.into())),
                }
            })?
            .map(|()| len),
            // There is nothing to flush: a write has reached its volume when it completes.
            abi::OP_FLUSH => Ok(0),
            abi::OP_DISCARD | abi::OP_WRITE_ZEROES => drive.zero(offset, len)?.map(|()| 0),
            _ => return Some(-Errno::OPNOTSUPP.raw_os_error()),
        };
        Some(match outcome {
            Ok(moved) => i32::try_from(moved).unwrap_or(-Errno::IO.raw_os_error()),
            Err(error) => -guest_errno(&error),
        })
    }

    fn serve_once_there_is_room(self: &Arc<Self>, drive: &Arc<Drive>, tag: u16, request: Request) {
        let (server, finisher) = (self.clone(), self.clone());
        let finish = move |result| finisher.finish(tag, result);
        drive.wait_for_room(move |drive| server.serve(drive, tag, request), finish);
    }
}

impl Queue {
    /// Makes the calling thread the server of the device, which can then be started.
    pub fn attach(state: Arc<QueueState>, workers: Workers) -> io::Result<Self> {
        // Writeback waits for this thread, which therefore must not wait for writeback.
        let _ = rustix::process::configure_io_flusher_behavior(true);
        // The kernel does not parse the partition table of a device whose server is unprivileged,
        // and a guest's disk is nothing that it should parse.
        let mut own = capabilities(None)?;
        own.effective.remove(CapabilitySet::SYS_ADMIN);
        set_capabilities(None, own)?;

        let ring = IoUring::builder().setup_coop_taskrun().build(2 * u32::from(DEPTH))?;
        let mut queue = Self { ring, requests: Requests::map(&state.device)?, state, workers };
        (0..DEPTH).try_for_each(|tag| queue.fetch(abi::FETCH_REQ, tag, 0))?;
        queue.listen_for_wakeup()?;
        queue.ring.submit()?;
        // No request can come before the device is started, so any completion is a refusal.
        let refusal = queue.ring.completion().next();
        refusal.map_or(Ok(queue), |done| Err(io::Error::from_raw_os_error(-done.result())))
    }

    pub fn run(mut self) -> io::Result<()> {
        let mut batch = Vec::new();
        while !self.state.stopping.load(SeqCst) {
            match self.ring.submit_and_wait(1) {
                Err(error) if error.kind() != ErrorKind::Interrupted => return Err(error),
                _ => batch.extend(self.ring.completion()),
            }
            while let Some(done) = batch.pop() {
                match u16::try_from(done.user_data()) {
                    Ok(tag) if done.result() == 0 => self.take(tag, !batch.is_empty())?,
                    // The device is being stopped, and this tag is retired.
                    Ok(_) => {}
                    Err(_) => self.commit_finished()?,
                }
            }
        }
        Ok(())
    }

    /// A lone local request is served here, which saves two thread switches. Reads overlap otherwise.
    fn take(&mut self, tag: u16, more_waiting: bool) -> io::Result<()> {
        let request = self.requests.get(tag);
        // An error, and not zeros, so that the device's page cache holds nothing but its disk.
        let Some(drive) = self.state.drive.lock().clone() else {
            return self.fetch(abi::COMMIT_AND_FETCH_REQ, tag, -Errno::IO.raw_os_error());
        };
        if request.op_and_flags & 0xff != abi::OP_READ || !(more_waiting || drive.is_remote) {
            match self.state.serve(&drive, tag, request) {
                Some(result) => self.fetch(abi::COMMIT_AND_FETCH_REQ, tag, result)?,
                None => self.state.serve_once_there_is_room(&drive, tag, request),
            }
            return Ok(());
        }
        let state = self.state.clone();
        self.workers.run(move || match state.serve(&drive, tag, request) {
            Some(result) => state.finish(tag, result),
            None => state.serve_once_there_is_room(&drive, tag, request),
        });
        Ok(())
    }

    fn commit_finished(&mut self) -> io::Result<()> {
        // The eventfd is reset before the list is taken, so that a later result wakes this thread
        // again.
        let _ = rustix::io::read(&self.state.wakeup, &mut [0; 8]);
        let finished = std::mem::take(&mut *self.state.finished.lock());
        for (tag, result) in finished {
            self.fetch(abi::COMMIT_AND_FETCH_REQ, tag, result)?;
        }
        self.listen_for_wakeup()
    }

    fn fetch(&mut self, op: u32, tag: u16, result: i32) -> io::Result<()> {
        let command = opcode::UringCmd16::new(types::Fd(self.state.device.as_raw_fd()), op);
        self.push(command.cmd(abi::io_command(tag, result)).build().user_data(tag.into()))
    }

    fn listen_for_wakeup(&mut self) -> io::Result<()> {
        let wakeup = types::Fd(self.state.wakeup.as_raw_fd());
        self.push(
            opcode::PollAdd::new(wakeup, PollFlags::IN.bits().into()).build().user_data(WAKEUP),
        )
    }

    fn push(&mut self, entry: squeue::Entry) -> io::Result<()> {
        // SAFETY: no entry of this ring points to memory, and their descriptors outlive it.
        unsafe { self.ring.submission().push(&entry) }.map_err(io::Error::other)
    }
}

impl Requests {
    fn len() -> usize {
        (usize::from(DEPTH) * size_of::<Request>()).next_multiple_of(rustix::param::page_size())
    }

    fn map(device: &File) -> io::Result<Self> {
        let flags = MapFlags::SHARED | MapFlags::POPULATE;
        // SAFETY: a new mapping, at an address of the kernel's choice.
        let table =
            unsafe { mmap(ptr::null_mut(), Self::len(), ProtFlags::READ, flags, device, 0) }?;
        Ok(Self(table.cast_const().cast()))
    }

    fn get(&self, tag: u16) -> Request {
        assert!(tag < DEPTH);
        // SAFETY: the entry is inside the mapping, and the kernel leaves it alone from the
        // completion of its fetch until its commit.
        unsafe { self.0.add(tag.into()).read_volatile() }
    }
}

impl Drop for Requests {
    fn drop(&mut self) {
        // SAFETY: this is the mapping made in `map`, and nothing borrows from it.
        let _ = unsafe { munmap(self.0.cast_mut().cast(), Self::len()) };
    }
}
