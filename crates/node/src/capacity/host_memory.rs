//! How much memory the node has: the host's, or less in a container with a limit.

use std::fs::read_to_string;
use std::path::Path;

use crate::error::{Context, Result};
use crate::model::snapshot::MIB;

const CGROUPS: &str = "/sys/fs/cgroup";

/// The host's memory, in MiB.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct HostMemory {
    /// All of it.
    pub total_mib: u64,
    /// What is free, or is page cache that the kernel can drop.
    pub available_mib: u64,
}

impl HostMemory {
    pub(crate) fn read() -> Result<Self> {
        let text = read_to_string("/proc/meminfo").doing("read /proc/meminfo")?;
        let mib = |name: &str| {
            let kib = number_after(name, &text).ok_or(name);
            kib.map(|kib| kib / 1024).doing("find in /proc/meminfo")
        };
        let host = Self { total_mib: mib("MemTotal:")?, available_mib: mib("MemAvailable:")? };
        let own = read_to_string("/proc/self/cgroup").unwrap_or_default();
        let own = own.lines().find_map(|line| line.strip_prefix("0::/")).unwrap_or_default();
        Ok(host.within(Path::new(CGROUPS), Path::new(own)))
    }

    /// What is left under the limits of the cgroup `own` and of those above it.
    fn within(self, root: &Path, own: &Path) -> Self {
        let limits = own.ancestors().filter_map(|group| Self::of_cgroup(&root.join(group)));
        limits.fold(self, |least, limit| Self {
            total_mib: least.total_mib.min(limit.total_mib),
            available_mib: least.available_mib.min(limit.available_mib),
        })
    }

    /// `None` if it has no limit.
    fn of_cgroup(group: &Path) -> Option<Self> {
        let read = |file, name| number_after(name, &read_to_string(group.join(file)).ok()?);
        let (limit, used) = (read("memory.max", "")?, read("memory.current", "")?);
        let cache = read("memory.stat", "active_file ")? + read("memory.stat", "inactive_file ")?;
        let available = limit.saturating_sub(used.saturating_sub(cache));
        Some(Self { total_mib: limit / MIB, available_mib: available / MIB })
    }
}

fn number_after(name: &str, text: &str) -> Option<u64> {
    text.lines().find_map(|line| line.strip_prefix(name))?.split_whitespace().next()?.parse().ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_tightest_limit_above_the_node_holds_and_its_file_cache_counts_as_free() {
        let root = tempfile::tempdir().unwrap();
        let own = Path::new("pod/node");
        std::fs::create_dir_all(root.path().join(own)).unwrap();
        let host = HostMemory { total_mib: 8192, available_mib: 4096 };
        assert_eq!(host.within(root.path(), own), host);

        let stat = format!("anon 1\ninactive_file {}\nactive_file {}\n", 100 * MIB, 50 * MIB);
        for (file, text) in [
            ("pod/node/memory.max", "max\n".into()),
            ("pod/memory.max", format!("{}\n", 1024 * MIB)),
            ("pod/memory.current", format!("{}\n", 900 * MIB)),
            ("pod/memory.stat", stat),
        ] {
            std::fs::write(root.path().join(file), text).unwrap();
        }
        let limited = HostMemory { total_mib: 1024, available_mib: 274 };
        assert_eq!(host.within(root.path(), own), limited);
    }
}
