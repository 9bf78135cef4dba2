//! Commands to the ublk driver.

use std::fs::File;
use std::io::{self, ErrorKind};
use std::os::fd::AsRawFd;
use std::sync::mpsc;
use std::time::Duration;

use io_uring::{IoUring, opcode, squeue, types};
use rustix::io::Errno;

use super::abi::{self, DeviceInfo, Params};

pub const PATH: &str = "/dev/ublk-control";

const TOO_MANY: &str = "this kernel allows only as many devices as \
                        /sys/module/ublk_drv/parameters/ublks_max says; raise that";
/// Such a kernel compares our pid with the one that we have on the host, which we cannot learn.
const PID_NAMESPACE: &str = "some kernels from 6.15 to 6.18 refuse a server that is in a pid \
                             namespace, as in a pod; if this one is, update the kernel";

/// Adds the known cause of one error number to it.
fn explain(errno: Errno, cause: &'static str) -> impl Fn(io::Error) -> io::Error {
    move |error| match Errno::from_io_error(&error) == Some(errno) {
        true => io::Error::new(error.kind(), format!("{error}: {cause}")),
        false => error,
    }
}

pub struct Control {
    file: File,
    ring: IoUring<squeue::Entry128>,
}

impl Control {
    pub fn open() -> io::Result<Self> {
        let file = File::options().read(true).write(true).open(PATH)?;
        Ok(Self { file, ring: IoUring::builder().build(2)? })
    }

    pub fn features(&mut self) -> io::Result<u64> {
        self.call(abi::GET_FEATURES, u32::MAX, 0, 0)
    }

    /// Makes a device that is not started yet, and gives its number.
    pub fn add(&mut self, info: DeviceInfo) -> io::Result<u32> {
        let added = self.call(abi::ADD_DEV, u32::MAX, DeviceInfo { id: u32::MAX, ..info }, 0);
        Ok(added.map_err(explain(Errno::ACCESS, TOO_MANY))?.id)
    }

    pub fn info(&mut self, device: u32) -> io::Result<DeviceInfo> {
        self.call(abi::GET_DEV_INFO, device, DeviceInfo::default(), 0)
    }

    pub fn set_params(&mut self, device: u32, params: Params) -> io::Result<()> {
        self.call(abi::SET_PARAMS, device, params, 0).map(drop)
    }

    pub fn start(&mut self, device: u32) -> io::Result<()> {
        let started = self.call(abi::START_DEV, device, (), std::process::id().into());
        started.map_err(explain(Errno::INVAL, PID_NAMESPACE))
    }

    /// Readies a device for a new server. It is busy until the kernel has let go of the old one.
    pub fn start_recovery(&mut self, device: u32) -> io::Result<()> {
        self.call(abi::START_USER_RECOVERY, device, (), 0)
    }

    pub fn end_recovery(&mut self, device: u32) -> io::Result<()> {
        self.call(abi::END_USER_RECOVERY, device, (), std::process::id().into())
    }

    /// Removes the block device, once its requests are answered.
    pub fn stop(&mut self, device: u32) -> io::Result<()> {
        self.call(abi::STOP_DEV, device, (), 0)
    }

    /// Deletes a device. The kernel gives its number out again only when nobody has it open.
    pub fn delete(mut self, device: u32) -> io::Result<()> {
        if self.call(abi::DEL_DEV_ASYNC, device, (), 0).is_ok() {
            return Ok(());
        }
        // Older kernels only have the command that waits for the last user.
        let (done, deleted) = mpsc::channel();
        let delete = move || done.send(self.call(abi::DEL_DEV, device, (), 0));
        std::thread::Builder::new().name("ublk-delete".into()).spawn(delete)?;
        // It removes the device before it waits, and the daemon must not exit before that.
        deleted.recv_timeout(Duration::from_secs(1)).unwrap_or(Ok(()))
    }

    /// Runs a command that reads or fills `argument`, which is made of plain integers.
    fn call<T>(&mut self, op: u32, device: u32, argument: T, data: u64) -> io::Result<T> {
        let len = u16::try_from(size_of::<T>()).map_err(io::Error::other)?;
        let mut argument = Box::new(argument);
        let address = if len == 0 { 0 } else { (&raw mut *argument).expose_provenance() as u64 };
        let command = opcode::UringCmd80::new(types::Fd(self.file.as_raw_fd()), op)
            .cmd(abi::control_command(device, address, len, data));
        // SAFETY: the argument is freed only after the command has completed.
        unsafe { self.ring.submission().push(&command.build()) }.map_err(io::Error::other)?;
        loop {
            match self.ring.submit_and_wait(1) {
                Err(error) if error.kind() != ErrorKind::Interrupted => {
                    std::mem::forget(argument);
                    return Err(error);
                }
                _ => {}
            }
            match self.ring.completion().next().map(|done| done.result()) {
                Some(0..) => return Ok(*argument),
                Some(errno) => return Err(io::Error::from_raw_os_error(-errno)),
                None => {}
            }
        }
    }
}
