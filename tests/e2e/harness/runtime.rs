//! Which runtime a run of the tests uses, and how a test says that it needs the other.

use std::fs;
use std::io::Write;
use std::path::{Path, PathBuf};
use std::sync::Once;

use super::{cache, setting, sha256};

/// `vm` or `process`.
fn runtime() -> String {
    setting("ORTET_TEST_RUNTIME", "vm")
}

pub fn in_containers() -> bool {
    runtime() == "process"
}

/// What a node needs in its config to use no other runtime.
pub fn settings() -> &'static str {
    if in_containers() { "runtime = { default = 'process', allowed = ['process'] }" } else { "" }
}

/// Fetches one CRIU for all nodes. A node never fetches it by itself.
pub fn fetch_criu() {
    static FETCH: Once = Once::new();
    let fetch = || {
        let config =
            ortet_boot::Config { cache_dir: Some(cache().join("kernel")), ..Default::default() };
        if ortet_boot::criu::find(&config, &cache()).is_none() {
            ortet_boot::criu::fetch(&config, &cache()).unwrap();
        }
    };
    FETCH.call_once(|| std::thread::spawn(fetch).join().unwrap());
}

/// How the names of the cgroups of one node's containers begin.
pub fn cgroup_prefix(data_dir: &Path) -> String {
    let data_dir = fs::canonicalize(data_dir).unwrap_or_else(|_| data_dir.to_owned());
    format!("ortet-p{}-", &sha256(format!("{}/containers", data_dir.display()))[..12])
}

/// Those cgroups, on a host with either version.
pub fn cgroups(data_dir: &Path) -> Vec<PathBuf> {
    let prefix = cgroup_prefix(data_dir);
    let parents = ["/sys/fs/cgroup/ortet", "/sys/fs/cgroup/unified"].into_iter();
    let all = parents.flat_map(fs::read_dir).flatten().flatten();
    all.filter(|it| it.file_name().to_string_lossy().starts_with(&prefix))
        .map(|it| it.path())
        .collect()
}

/// A command after which files are read from the disk again. A container's cache is the host's, so
/// there it only writes them out.
pub fn drop_caches() -> &'static str {
    if in_containers() { "sync" } else { "sync; echo 3 >/proc/sys/vm/drop_caches" }
}

/// Whether to leave out the rest of a test, or a part of it, that needs a VM for the reason given.
#[must_use]
pub fn needs_vm(reason: &str) -> bool {
    skip_if(in_containers(), reason)
}

/// The same for a test of what only containers have.
#[must_use]
pub fn needs_container() -> bool {
    skip_if(!in_containers(), "it is about containers")
}

#[must_use]
pub fn skip_if(skip: bool, reason: &str) -> bool {
    if skip {
        let test = std::thread::current().name().unwrap_or_default().to_owned();
        let note = format!("SKIPPED under {}: {test}, because {reason}\n", runtime());
        // Straight to stderr, which the test harness does not swallow.
        std::io::stderr().write_all(note.as_bytes()).unwrap();
    }
    skip
}
