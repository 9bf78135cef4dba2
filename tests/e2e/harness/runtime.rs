//! Which runtime a run of the tests uses, and how a test says that it needs the other.
//!
//! One run uses one runtime. `make test` makes a run with each, and `runtimes.txt` says which tests
//! are in which.

use std::fs;
use std::io::Write;
use std::path::{Path, PathBuf};
use std::process::Command;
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
    let thread = std::thread::current();
    // Unless tests run one at a time, each has a thread of its name.
    if let Some(test) = thread.name().filter(|name| name.contains("::")) {
        assert!(
            listed().any(|(_, name)| test.starts_with(name)),
            "add {test} to tests/e2e/runtimes.txt, or `make test` never runs it in a VM"
        );
    }
    skip_if(in_containers(), reason)
}

/// The runtime and the name on each line of `runtimes.txt`.
fn listed() -> impl Iterator<Item = (&'static str, &'static str)> {
    let lines = include_str!("../runtimes.txt").lines();
    let entries = lines.filter(|line| !line.is_empty() && !line.starts_with('#'));
    entries.map(|line| line.split_once(' ').expect("a line has a runtime and a name"))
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

#[test]
fn every_line_of_the_list_of_runtimes_names_a_test() {
    let list = Command::new(std::env::current_exe().unwrap()).arg("--list").output().unwrap();
    let list = String::from_utf8(list.stdout).unwrap();
    let tests = || list.lines().filter_map(|line| line.strip_suffix(": test"));
    for (runtime, name) in listed() {
        let found = match runtime {
            "both" => tests().any(|test| test.starts_with(name)),
            // The name of a module would also skip a crate's own tests in a module of that name.
            "vm" => tests().any(|test| test == name),
            other => panic!("{other:?} is neither `both` nor `vm`"),
        };
        assert!(found, "runtimes.txt lists {name}, which is not a test");
    }
}
