//! The parts of the kernel's ublk interface that are used here.

/// `_IOR('u', number, size)`.
const fn reading(number: u32, size: u32) -> u32 {
    (2 << 30) | (size << 16) | ((b'u' as u32) << 8) | number
}

/// `_IOWR('u', number, size)`.
const fn writing(number: u32, size: u32) -> u32 {
    (1 << 30) | reading(number, size)
}

pub const GET_DEV_INFO: u32 = reading(0x02, 32);
pub const ADD_DEV: u32 = writing(0x04, 32);
pub const DEL_DEV: u32 = writing(0x05, 32);
pub const START_DEV: u32 = writing(0x06, 32);
pub const STOP_DEV: u32 = writing(0x07, 32);
pub const SET_PARAMS: u32 = writing(0x08, 32);
pub const START_USER_RECOVERY: u32 = writing(0x10, 32);
pub const END_USER_RECOVERY: u32 = writing(0x11, 32);
pub const GET_FEATURES: u32 = reading(0x13, 32);
pub const DEL_DEV_ASYNC: u32 = reading(0x14, 32);
pub const FETCH_REQ: u32 = writing(0x20, 16);
pub const COMMIT_AND_FETCH_REQ: u32 = writing(0x21, 16);

/// The device outlives its server, and the requests that it had taken go to the next.
pub const F_USER_RECOVERY_AND_REISSUE: u64 = (1 << 3) | (1 << 4);
pub const F_CMD_IOCTL_ENCODE: u64 = 1 << 6;
/// Data moves by `pread` and `pwrite` on the character device, so no request owns a buffer.
pub const F_USER_COPY: u64 = 1 << 7;

pub const PARAM_TYPE_BASIC: u32 = 1;
pub const PARAM_TYPE_DISCARD: u32 = 2;

pub const OP_READ: u32 = 0;
pub const OP_WRITE: u32 = 1;
pub const OP_FLUSH: u32 = 2;
pub const OP_DISCARD: u32 = 3;
pub const OP_WRITE_ZEROES: u32 = 5;

/// Where the data of a request of the first queue is, on the character device.
pub fn data_offset(tag: u16) -> u64 {
    0x8000_0000 + (u64::from(tag) << 25)
}

/// `ublksrv_ctrl_cmd`, for a whole device.
pub fn control_command(device: u32, address: u64, len: u16, data: u64) -> [u8; 80] {
    let mut command = [0; 80];
    command[..4].copy_from_slice(&device.to_ne_bytes());
    command[4..6].copy_from_slice(&u16::MAX.to_ne_bytes());
    command[6..8].copy_from_slice(&len.to_ne_bytes());
    command[8..16].copy_from_slice(&address.to_ne_bytes());
    command[16..24].copy_from_slice(&data.to_ne_bytes());
    command
}

/// `ublksrv_io_cmd`, for the first queue.
pub fn io_command(tag: u16, result: i32) -> [u8; 16] {
    let mut command = [0; 16];
    command[2..4].copy_from_slice(&tag.to_ne_bytes());
    command[4..8].copy_from_slice(&result.to_ne_bytes());
    command
}

/// `ublksrv_ctrl_dev_info`.
#[repr(C)]
#[derive(Default)]
pub struct DeviceInfo {
    pub queues: u16,
    pub queue_depth: u16,
    pub state_and_padding: u32,
    pub max_io_bytes: u32,
    pub id: u32,
    pub pid_and_padding: u64,
    pub flags: u64,
    /// The kernel keeps this for the server, and does not look at it.
    pub server_flags: u64,
    pub owner_and_reserved: [u64; 3],
}

/// `ublk_params`, as far as its basic and discard parts.
#[repr(C)]
#[derive(Default)]
pub struct Params {
    pub len: u32,
    pub types: u32,
    pub attributes: u32,
    /// Logical block, physical block, optimal I/O and least I/O, as powers of two.
    pub shifts: [u8; 4],
    pub max_sectors: u32,
    pub chunk_sectors: u32,
    pub sectors: u64,
    pub virt_boundary_mask: u64,
    pub discard_alignment: u32,
    pub discard_granularity: u32,
    pub max_discard_sectors: u32,
    pub max_write_zeroes_sectors: u32,
    pub max_discard_segments: u16,
    pub reserved: [u16; 3],
}

/// `ublksrv_io_desc`.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct Request {
    pub op_and_flags: u32,
    pub sectors: u32,
    pub start_sector: u64,
    pub address: u64,
}

pub const PARAMS_LEN: u32 = 64;
const _: () = assert!(size_of::<Params>() == PARAMS_LEN as usize);
const _: () = assert!(size_of::<DeviceInfo>() == 64 && size_of::<Request>() == 24);
