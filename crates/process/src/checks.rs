//! What `ortet doctor` finds out about running containers on this host.

use std::fs;
use std::path::Path;

use crate::{cgroup, loop_device};

/// All containers together have as many inotify instances as one user of the host.
const AMPLE_INOTIFY_INSTANCES: u64 = 8192;

/// One thing that was looked at.
pub struct Finding {
    /// What it was.
    pub name: &'static str,
    /// What was found, or else what is wrong and what to do about it.
    pub outcome: Result<String, String>,
    /// Whether no container starts without it.
    pub required: bool,
}

/// Checks the host, and changes nothing on it.
pub fn checks() -> Vec<Finding> {
    let cgroups = cgroup::version().map(|it| format!("v{it}")).map_err(|error| error.to_string());
    let loops = match Path::new(loop_device::CONTROL).exists() {
        true => Ok(format!("{} exists", loop_device::CONTROL)),
        false => Err(format!("{} is missing; run `modprobe loop`", loop_device::CONTROL)),
    };
    let findings = [
        ("namespaces", namespaces(), true),
        ("cgroups", cgroups, true),
        ("loop devices", loops, true),
        ("inotify", inotify(), false),
    ];
    findings.map(|(name, outcome, required)| Finding { name, outcome, required }).into()
}

fn setting(name: &str) -> u64 {
    let text = fs::read_to_string(format!("/proc/sys/{}", name.replace('.', "/")));
    text.ok().and_then(|text| text.trim().parse().ok()).unwrap_or(0)
}

fn namespaces() -> Result<String, String> {
    let kinds = ["user", "pid", "mnt", "net", "ipc", "uts", "time", "cgroup"];
    for kind in kinds {
        if !Path::new("/proc/self/ns").join(kind).exists() {
            return Err(format!("this kernel has no {kind} namespaces"));
        }
        let limit = format!("user.max_{kind}_namespaces");
        if setting(&limit) == 0 {
            return Err(format!("{limit} is 0; raise it with sysctl"));
        }
    }
    Ok(kinds.join(", "))
}

fn inotify() -> Result<String, String> {
    const NAME: &str = "fs.inotify.max_user_instances";
    match setting(NAME) {
        most @ AMPLE_INOTIFY_INSTANCES.. => Ok(format!("{NAME} is {most}")),
        most => Err(format!(
            "all sandboxes together can have {most} file watchers; run \
             `sysctl {NAME}={AMPLE_INOTIFY_INSTANCES}`"
        )),
    }
}
