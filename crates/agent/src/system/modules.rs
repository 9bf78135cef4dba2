//! Kernel modules: those that the boot needs, and the rest on demand.
//!
//! When the kernel wants a module it runs [`HELPER`], which is this program again, with the name or
//! alias as the last argument.

use std::fs::{self, File};
use std::path::Path;

use rustix::io::Errno;

use crate::error::{Code, Context, Result, on_file};

/// The agent's own binary, by a path that no image can lack.
pub const HELPER: &str = "/proc/1/exe";

/// Where the kernel's module tree is mounted.
pub const TREE: &str = "/dev/.ortet/modules";

const MODULE_INIT_COMPRESSED_FILE: i32 = 4;

/// Loads the initramfs's modules, and then frees the memory that their files take.
pub fn load_boot_set() -> Result<()> {
    let mut paths: Vec<_> = fs::read_dir("/modules")
        .into_iter()
        .flatten()
        .flatten()
        .map(|entry| entry.path())
        .collect();
    paths.sort();
    paths.iter().try_for_each(|path| {
        load(path).and_then(|()| fs::remove_file(path).doing(on_file("remove", path)))
    })
}

fn load(path: &Path) -> Result<()> {
    let file = File::open(path).doing(on_file("open", path))?;
    let flags = if path.extension().is_some_and(|extension| extension == "ko") {
        0
    } else {
        MODULE_INIT_COMPRESSED_FILE
    };
    match rustix::system::finit_module(&file, c"", flags) {
        Err(Errno::EXIST) => Ok(()),
        loaded => loaded.doing(on_file("load", path)),
    }
}

/// Loads every module that answers to `wanted`, each after those it depends on.
pub fn load_on_demand(wanted: &str) -> Result<()> {
    let read = |name| fs::read_to_string(Path::new(TREE).join(name)).doing(on_file("read", name));
    let (dependencies, aliases) = (read("modules.dep")?, read("modules.alias")?);
    let mut result = Err(Code::NotFound.error(format!("no module answers to '{wanted}'")));
    for files in plan(wanted, &dependencies, &aliases) {
        let mut missing = files.iter().filter(|file| {
            !Path::new("/sys/module").join(name_of(file)).join("initstate").exists()
        });
        // Some candidates are for other hardware, so one success is enough.
        result = missing.try_for_each(|file| load(&Path::new(TREE).join(file))).or(result);
    }
    result
}

/// For each module that answers to `wanted`, the files to load, in order.
fn plan<'a>(wanted: &str, dependencies: &'a str, aliases: &str) -> Vec<Vec<&'a str>> {
    let files = |module: &str| {
        let module = module.replace('-', "_");
        let mut lines = dependencies.lines().filter_map(|line| line.split_once(':'));
        let (file, needs) = lines.find(|(file, _)| name_of(file) == module)?;
        Some(needs.split_whitespace().rev().chain([file]).collect())
    };
    if let Some(files) = files(wanted) {
        return vec![files];
    }
    let aliases = aliases.lines().filter_map(|line| line.strip_prefix("alias ")?.split_once(' '));
    aliases
        .filter(|(pattern, _)| matches(pattern.as_bytes(), wanted.as_bytes()))
        .filter_map(|(_, module)| files(module))
        .collect()
}

fn name_of(file: &str) -> String {
    file.rsplit('/')
        .next()
        .and_then(|name| name.split('.').next())
        .unwrap_or_default()
        .replace('-', "_")
}

/// Matches an alias, in which `*` and `?` are wildcards and `-` equals `_`.
fn matches(pattern: &[u8], name: &[u8]) -> bool {
    match (pattern, name) {
        ([b'*', rest @ ..], _) => (0..=name.len()).any(|skip| matches(rest, &name[skip..])),
        ([b'-' | b'_', pattern @ ..], [b'-' | b'_', name @ ..]) => matches(pattern, name),
        ([expected, pattern @ ..], [found, name @ ..]) => {
            (expected == found || *expected == b'?') && matches(pattern, name)
        }
        _ => pattern.is_empty() && name.is_empty(),
    }
}

#[cfg(test)]
mod tests {
    use super::plan;

    const DEPENDENCIES: &str = "k/llc.ko.xz:\nk/stp.ko.xz: k/llc.ko.xz\nk/bridge.ko.xz: k/stp.ko.xz k/llc.ko.xz\nk/dm-mod.ko:\n";
    const ALIASES: &str =
        "# comment\nalias rtnl-link-bridge bridge\nalias block-major-25?-* dm_mod\n";

    #[test]
    fn dependencies_load_first() {
        assert_eq!(
            plan("rtnl-link-bridge", DEPENDENCIES, ALIASES),
            [["k/llc.ko.xz", "k/stp.ko.xz", "k/bridge.ko.xz"]]
        );
    }

    #[test]
    fn names_and_wildcard_aliases_are_found() {
        for wanted in ["dm_mod", "dm-mod", "block_major-253-0"] {
            assert_eq!(plan(wanted, DEPENDENCIES, ALIASES), [["k/dm-mod.ko"]], "{wanted}");
        }
        assert!(plan("block-major-2-0", DEPENDENCIES, ALIASES).is_empty());
    }
}
