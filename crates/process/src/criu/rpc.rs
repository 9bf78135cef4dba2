//! The messages of CRIU's RPC that ortet uses, with the field numbers of its `rpc.proto`.
//!
//! The `rust-criu` crate does not fit: it starts CRIU itself, its notifications carry no state, and
//! it cannot leave the locking of the network to us.

use prost::Message;

pub(super) const DUMP: i32 = 1;
pub(super) const RESTORE: i32 = 2;
pub(super) const NOTIFY: i32 = 6;
pub(super) const FEATURE_CHECK: i32 = 9;
pub(super) const VERSION: i32 = 10;

pub(super) const IGNORE_CGROUPS: i32 = 0;
pub(super) const SKIP_NETWORK_LOCK: i32 = 3;

#[derive(Clone, Message)]
pub(super) struct Request {
    #[prost(int32, required, tag = "1")]
    pub(super) kind: i32,
    #[prost(message, optional, tag = "2")]
    pub(super) options: Option<Options>,
    #[prost(bool, optional, tag = "3")]
    pub(super) notify_success: Option<bool>,
    #[prost(bool, optional, tag = "4")]
    pub(super) keep_open: Option<bool>,
    #[prost(message, optional, tag = "5")]
    pub(super) features: Option<Features>,
}

#[derive(Clone, Message)]
pub(super) struct Features {}

#[derive(Clone, Message)]
pub(super) struct Options {
    #[prost(int32, required, tag = "1")]
    pub(super) images_dir_fd: i32,
    #[prost(uint32, optional, tag = "2")]
    pub(super) pid: Option<u32>,
    #[prost(bool, optional, tag = "3")]
    pub(super) leave_running: Option<bool>,
    #[prost(bool, optional, tag = "5")]
    pub(super) tcp_established: Option<bool>,
    #[prost(bool, optional, tag = "8")]
    pub(super) file_locks: Option<bool>,
    #[prost(int32, optional, tag = "9")]
    pub(super) log_level: Option<i32>,
    #[prost(string, optional, tag = "10")]
    pub(super) log_file: Option<String>,
    #[prost(bool, optional, tag = "12")]
    pub(super) notify_scripts: Option<bool>,
    #[prost(string, optional, tag = "13")]
    pub(super) root: Option<String>,
    #[prost(bool, optional, tag = "18")]
    pub(super) link_remap: Option<bool>,
    #[prost(int32, optional, tag = "34")]
    pub(super) manage_cgroups_mode: Option<i32>,
    #[prost(uint32, optional, tag = "35")]
    pub(super) ghost_limit: Option<u32>,
    #[prost(string, repeated, tag = "37")]
    pub(super) external: Vec<String>,
    #[prost(uint32, optional, tag = "38")]
    pub(super) empty_ns: Option<u32>,
    #[prost(string, optional, tag = "44")]
    pub(super) freeze_cgroup: Option<String>,
    #[prost(int32, optional, tag = "64")]
    pub(super) network_lock: Option<i32>,
}

#[derive(Clone, Message)]
pub(super) struct Response {
    #[prost(int32, required, tag = "1")]
    pub(super) kind: i32,
    #[prost(bool, required, tag = "2")]
    pub(super) success: bool,
    #[prost(message, optional, tag = "5")]
    pub(super) notify: Option<Notify>,
    #[prost(string, optional, tag = "9")]
    pub(super) message: Option<String>,
    #[prost(message, optional, tag = "10")]
    pub(super) version: Option<Version>,
}

#[derive(Clone, Message)]
pub(super) struct Notify {
    #[prost(string, tag = "1")]
    pub(super) stage: String,
    #[prost(uint32, tag = "2")]
    pub(super) pid: u32,
}

#[derive(Clone, Message)]
pub(super) struct Version {
    #[prost(uint32, tag = "1")]
    pub(super) major: u32,
    #[prost(uint32, tag = "2")]
    pub(super) minor: u32,
}

/// The one entry of the image that describes a user namespace.
#[derive(Clone, Message)]
pub(super) struct UserNamespace {
    #[prost(message, repeated, tag = "1")]
    pub(super) uid_map: Vec<Extent>,
    #[prost(message, repeated, tag = "2")]
    pub(super) gid_map: Vec<Extent>,
}

#[derive(Clone, Message)]
pub(super) struct Extent {
    #[prost(uint32, required, tag = "1")]
    pub(super) inside: u32,
    #[prost(uint32, required, tag = "2")]
    pub(super) outside: u32,
    #[prost(uint32, required, tag = "3")]
    pub(super) count: u32,
}

/// The one entry of the image that describes a time namespace.
#[derive(Clone, Message)]
pub(super) struct TimeNamespace {
    #[prost(message, required, tag = "1")]
    pub(super) monotonic: Time,
    #[prost(message, required, tag = "2")]
    pub(super) boot: Time,
}

#[derive(Clone, Message)]
pub(super) struct Time {
    #[prost(uint64, required, tag = "1")]
    pub(super) seconds: u64,
    #[prost(uint64, required, tag = "2")]
    pub(super) nanos: u64,
}

/// The one entry of the image that describes a thread.
#[derive(Clone, Message)]
pub(super) struct Task {
    /// Only a process's first thread has it.
    #[prost(message, optional, tag = "3")]
    pub(super) process: Option<Process>,
}

#[derive(Clone, Message)]
pub(super) struct Process {
    #[prost(message, optional, tag = "7")]
    pub(super) timers: Option<Timers>,
}

#[derive(Clone, Message)]
pub(super) struct Timers {
    #[prost(message, required, tag = "1")]
    pub(super) real: IntervalTimer,
}

#[derive(Clone, PartialEq, Message)]
pub(super) struct IntervalTimer {
    #[prost(uint64, required, tag = "1")]
    pub(super) interval_seconds: u64,
    #[prost(uint64, required, tag = "2")]
    pub(super) interval_micros: u64,
    #[prost(uint64, required, tag = "3")]
    pub(super) seconds: u64,
    #[prost(uint64, required, tag = "4")]
    pub(super) micros: u64,
}
