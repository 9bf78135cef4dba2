//! The calls around a capture and a restore.

use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, SystemTime};

use ortet_agent_proto::HOLD_PORT;
use ortet_agent_proto::control::route;
use ortet_agent_proto::hold::{Answer, MAX_ORDER_BYTES, Order, Wake};
use tokio::io::{AsyncReadExt, AsyncWriteExt};

use crate::control::{MAX_REPLY_BYTES, to_json};
use crate::socket::Socket;
use crate::{Agent, Error, Identity, Mount, Result, version_1};

/// How far behind the host's a guest's clock may be when its processes run again.
const CLOCK_TOLERANCE: Duration = Duration::from_millis(250);

/// How many times the host tries to set the guest's clock. After that, a busy host accepts a late
/// clock.
const CLOCK_ATTEMPTS: usize = 20;

/// What to keep still for a capture.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Freeze {
    /// Every user process.
    Processes,
    /// The writable disks, which are synced and left consistent.
    Disks,
}

impl Agent {
    /// Call this after each boot, restore and adoption; it is idempotent. It ends all other
    /// connections to the agent, reseeds the kernel, applies `identity`, sets the clock and thaws.
    ///
    /// That takes one round trip, unless the guest finds that the time was stale on arrival.
    pub async fn init(&self, identity: &Identity) -> Result<()> {
        let kept = self.pool.take_lone_hold();
        if kept.is_none() {
            self.disconnect();
        }
        let mut entropy = [0; 32];
        getrandom::fill(&mut entropy).map_err(Error::Entropy)?;
        if self.version == 1 {
            return version_1::init(self, identity, entropy).await;
        }
        let identity = to_json(identity)?;
        let mut socket = match kept {
            Some(socket) => socket,
            None => self.pool.open(HOLD_PORT).await?,
        };
        for (now, tolerance) in clock_attempts() {
            let wake = Order::Wake(Wake { entropy, now, tolerance, identity: &identity });
            if exchange(&mut socket, wake).await? {
                *self.pool.hold.lock() = Some(socket);
                return Ok(());
            }
        }
        Err(never_thawed())
    }

    /// Keeps the guest still for a capture. Follow it with [`Agent::thaw`] or [`Agent::init`], even
    /// if it fails. While its processes are frozen, the agent answers nothing else.
    pub async fn freeze(&self, what: Freeze) -> Result<()> {
        match what {
            _ if self.version == 1 => version_1::freeze(self, what).await,
            Freeze::Processes => self.order(Order::Hold).await.map(drop),
            Freeze::Disks => self.call(route::FREEZE_DISKS, &()).await,
        }
    }

    /// Undoes [`Agent::freeze`].
    pub async fn thaw(&self, what: Freeze) -> Result<()> {
        match what {
            _ if self.version == 1 => version_1::thaw(self).await,
            Freeze::Processes => self.order(Order::Release).await.map(drop),
            Freeze::Disks => self.call(route::THAW_DISKS, &()).await,
        }
    }

    /// Has commands run although the guest's processes are frozen, until the next [`Agent::init`].
    /// Gives false if this guest cannot do that, and must then be sent no command.
    pub async fn rehearse(&self) -> Result<bool> {
        self.disconnect();
        self.pool.is_rehearsing.store(true, Relaxed);
        match self.version {
            1 => version_1::rehearse(self).await.map(|()| true),
            _ => self.order(Order::Rehearse).await,
        }
    }

    /// Mounts drives during a rehearsal, if the guest can. Otherwise [`Agent::init`] will.
    pub async fn mount_ahead(&self, drives: &[Mount]) -> Result<()> {
        self.call(route::DRIVE_MOUNT_AHEAD, &drives).await
    }

    /// Kills the frozen processes of a restored guest that is only to flush its disks. An agent of
    /// version 1 cannot, and freezes them again with the disks.
    pub async fn kill_processes(&self) -> Result<()> {
        match self.version {
            1 => Ok(()),
            _ => self.order(Order::Kill).await.map(drop),
        }
    }

    /// If an exchange is cancelled, its connection is dropped, so its answer is never taken for the
    /// next order's.
    async fn order(&self, order: Order<'_>) -> Result<bool> {
        let kept = self.pool.hold.lock().take();
        let mut socket = match kept {
            Some(socket) => socket,
            None => self.pool.open(HOLD_PORT).await?,
        };
        let done = exchange(&mut socket, order).await?;
        *self.pool.hold.lock() = Some(socket);
        Ok(done)
    }
}

/// Gives whether the order was carried out, or declined.
async fn exchange(socket: &mut Socket, order: Order<'_>) -> Result<bool> {
    let bytes = order.encode();
    if bytes.len() > MAX_ORDER_BYTES {
        return Err(Error::Request(format!("it is longer than {MAX_ORDER_BYTES} bytes")));
    }
    socket.write_all(&bytes).await?;
    match socket.read_u8().await? {
        answer if answer == Answer::Done as u8 => Ok(true),
        answer if answer == Answer::Declined as u8 => Ok(false),
        answer if answer == Answer::Failed as u8 => {
            let mut cause = Vec::new();
            socket.take(MAX_REPLY_BYTES as u64).read_to_end(&mut cause).await?;
            Err(Error::Refused(String::from_utf8_lossy(&cause).into_owned()))
        }
        answer => Err(Error::Reply(format!("{answer} is no answer to an order"))),
    }
}

/// The time to send in each attempt to set the clock, read when it is asked for, and how old it may
/// be on arrival.
pub(crate) fn clock_attempts() -> impl Iterator<Item = (Duration, Duration)> {
    let tolerances = [CLOCK_TOLERANCE; CLOCK_ATTEMPTS - 1].into_iter().chain([Duration::MAX]);
    tolerances.map(|tolerance| (SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default(), tolerance))
}

pub(crate) fn never_thawed() -> Error {
    Error::Reply("it does not thaw".into())
}
