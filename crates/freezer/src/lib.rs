//! Freezes a cgroup.

mod error;
mod group;

use std::path::Path;
use std::time::Duration;

pub use self::error::Error;
use self::error::Result;
use self::group::Group;

/// The system calls that threads were in when their cgroup was frozen.
#[derive(Clone, Debug, Default, serde::Serialize, serde::Deserialize)]
pub struct Calls {}

impl Calls {
    /// Call this on the frozen cgroup once CRIU has detached, after a dump and after a restore.
    pub fn put_back(&self, cgroup: &Path) -> Result<()> {
        Group(cgroup).wait_until_frozen(Duration::from_secs(2)).map(drop)
    }
}

/// Freezes the cgroup. After an error it runs on.
pub fn freeze(cgroup: &Path) -> Result<Calls> {
    let group = Group(cgroup);
    group.set_frozen(true)?;
    if group.wait_until_frozen(Duration::from_secs(10))? {
        return Ok(Calls {});
    }
    group.set_frozen(false)?;
    Err(Error::Refused(format!("one of {} threads does not stop", group.threads()?.len())))
}

/// Freezes the cgroup, whatever is in it.
pub fn freeze_anyway(cgroup: &Path) -> Result<Calls> {
    Group(cgroup).set_frozen(true)?;
    Group(cgroup).wait_until_frozen(Duration::from_secs(2)).map(|_| Calls {})
}

/// Lets the cgroup run on.
pub fn thaw(cgroup: &Path) -> Result<()> {
    Group(cgroup).set_frozen(false)
}

/// Whether the cgroup has been frozen, and not thawed since.
pub fn is_frozen(cgroup: &Path) -> Result<bool> {
    Group(cgroup).is_frozen()
}
