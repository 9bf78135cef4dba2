//! What a container uses, read from its own cgroups, and shown to its programs in `/proc/meminfo`.

use std::fs::{self, File};
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::path::Path;

use ortet_agent_proto::container::Size;
use rustix::time::{ClockId, clock_gettime};

use crate::error::{Context, Result, on_file};
use crate::system::metrics::CpuTime;
use crate::system::mounts::AGENT_DIR;

const CGROUPS: &str = "/sys/fs/cgroup";

/// Where one version of cgroups keeps each fact.
struct Names {
    used: &'static str,
    memory_stat: &'static str,
    memory_events: &'static str,
    pids_events: &'static str,
    cpu_stat: &'static str,
    /// Keys in `memory_stat`.
    cache: &'static str,
    anonymous: &'static str,
}

const V1: Names = Names {
    used: "memory/memory.usage_in_bytes",
    memory_stat: "memory/memory.stat",
    memory_events: "memory/memory.oom_control",
    pids_events: "pids/pids.events",
    cpu_stat: "unified/cpu.stat",
    cache: "cache",
    anonymous: "rss",
};

const V2: Names = Names {
    used: "memory.current",
    memory_stat: "memory.stat",
    memory_events: "memory.events",
    pids_events: "pids.events",
    cpu_stat: "cpu.stat",
    cache: "file",
    anonymous: "anon",
};

pub struct Usage {
    size: Size,
    names: &'static Names,
}

impl Usage {
    pub fn open(size: Size) -> Result<Self> {
        let names = if Path::new(CGROUPS).join(V2.used).exists() { &V2 } else { &V1 };
        let usage = Self { size, names };
        usage.show_memory().map(|()| usage)
    }

    /// The files that count kills for lack of memory, and refused forks.
    pub fn events(&self) -> Result<(File, File)> {
        let open = |name| File::open(Path::new(CGROUPS).join(name)).doing(on_file("open", name));
        Ok((open(self.names.memory_events)?, open(self.names.pids_events)?))
    }

    pub fn cpu_time(&self) -> Result<CpuTime> {
        let now = clock_gettime(ClockId::Monotonic);
        let micros = (now.tv_sec * 1_000_000 + now.tv_nsec / 1000).unsigned_abs();
        let (cpus, busy) = (self.size.cpus, field(&read(self.names.cpu_stat)?, "usage_usec"));
        Ok(CpuTime { cpus, busy, total: micros * u64::from(cpus) })
    }

    /// Brings `/proc/meminfo` up to date.
    pub fn show_memory(&self) -> Result<()> {
        let used = read(self.names.used)?.trim().parse().unwrap_or(0);
        let text =
            meminfo(self.size.memory_bytes, used, &read(self.names.memory_stat)?, self.names);
        // If a user has removed the file or filled its tmpfs, the update is skipped.
        let file = File::options()
            .write(true)
            .custom_flags(libc::O_NONBLOCK)
            .open(Path::new(AGENT_DIR).join("meminfo"));
        let _ = file.and_then(|file| file.write_all_at(text.as_bytes(), 0));
        Ok(())
    }
}

fn read(name: &str) -> Result<String> {
    fs::read_to_string(Path::new(CGROUPS).join(name)).doing(on_file("read", name))
}

fn field(stat: &str, key: &str) -> u64 {
    let value = |line: &str| line.strip_prefix(key)?.strip_prefix(' ')?.parse().ok();
    stat.lines().find_map(value).unwrap_or(0)
}

/// The text always has the same length, so that it can be replaced under a reader.
fn meminfo(total: u64, used: u64, stat: &str, names: &Names) -> String {
    let of = |key| field(stat, key);
    let (free, file) = (total.saturating_sub(used), of("active_file") + of("inactive_file"));
    let lines = [
        ("MemTotal:", total),
        ("MemFree:", free),
        ("MemAvailable:", total.min(free + file + of("slab_reclaimable"))),
        ("Buffers:", 0),
        ("Cached:", of(names.cache)),
        ("SwapCached:", 0),
        ("Active:", of("active_anon") + of("active_file")),
        ("Inactive:", of("inactive_anon") + of("inactive_file")),
        ("Active(anon):", of("active_anon")),
        ("Inactive(anon):", of("inactive_anon")),
        ("Active(file):", of("active_file")),
        ("Inactive(file):", of("inactive_file")),
        ("SwapTotal:", 0),
        ("SwapFree:", 0),
        ("AnonPages:", of(names.anonymous)),
        ("Shmem:", of("shmem")),
        ("Slab:", of("slab")),
        ("SReclaimable:", of("slab_reclaimable")),
        ("Hugepagesize:", 2 << 20),
    ];
    lines.map(|(name, bytes)| format!("{name:<16}{:>10} kB\n", bytes >> 10)).concat()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn file_cache_counts_as_available_and_shared_memory_does_not() {
        let stat = "file_mapped 7\nfile 314572800\nshmem 104857600\ninactive_file 209715200\n";
        let text = meminfo(1 << 30, 512 << 20, stat, &V2);
        let kib = |name| text.lines().find_map(|line| line.strip_prefix(name)).unwrap().trim();
        assert_eq!(kib("MemAvailable:"), format!("{} kB", (512 + 200) << 10));
        assert_eq!(kib("Cached:"), format!("{} kB", 300 << 10));
        assert_eq!(text.len(), meminfo(1 << 40, 0, "", &V1).len());
    }
}
