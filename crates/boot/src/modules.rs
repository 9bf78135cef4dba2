//! The module tree: its dependency files, the few modules that reach the disks, and its image.

use std::collections::{HashMap, HashSet};
use std::fs;
use std::path::Path;

use crate::compress::decompress;
use crate::error::{Context, on_file};
use crate::program::run;
use crate::{Error, Result};

/// The drivers that a guest needs before it can read the module disk, and whether it must have each.
const EARLY: [(&str, bool); 8] = [
    ("virtio_mmio", true),
    // For the nested test host, which is a PC.
    ("virtio_pci", false),
    ("virtio_blk", true),
    ("virtio_net", true),
    ("virtio_balloon", false),
    ("virtio_rng", false),
    // ext4 asks for its checksum by name, so it is no dependency.
    ("crc32c_generic", false),
    ("ext4", true),
];

/// Copies the regular files of a module tree. Its links lead to sources that the guest lacks.
pub(crate) fn copy_tree(from: &Path, to: &Path) -> Result<()> {
    fs::create_dir_all(to).doing(on_file("create", to))?;
    for entry in fs::read_dir(from).doing(on_file("list", from))? {
        let entry = entry.doing(on_file("list", from))?;
        let (source, target) = (entry.path(), to.join(entry.file_name()));
        let kind = entry.file_type().doing(on_file("inspect", &source))?;
        if kind.is_dir() {
            copy_tree(&source, &target)?;
        } else if kind.is_file() {
            fs::copy(&source, target).doing(on_file("copy", &source))?;
        }
    }
    Ok(())
}

/// Writes the dependency files of the tree at `base/lib/modules/<release>`.
pub(crate) fn index(base: &Path, release: &str) -> Result<()> {
    run("depmod", |command| command.arg("-b").arg(base).arg("--").arg(release)).map(drop)
}

/// Unpacks the early modules into `into`, named so that each sorts after those that it needs.
pub(crate) fn unpack_early(tree: &Path, into: &Path) -> Result<()> {
    let read = |name| fs::read_to_string(tree.join(name)).doing(on_file("read", &tree.join(name)));
    let (dependencies, built_in) = (read("modules.dep")?, read("modules.builtin")?);
    let files = load_order(&dependencies, &built_in).map_err(|driver| {
        Error::unsuitable(tree, format!("it has no {driver} driver, built in or as a module"))
    })?;
    fs::create_dir(into).doing(on_file("create", into))?;
    for (position, file) in files.iter().enumerate() {
        let source = tree.join(file);
        let module = fs::read(&source)
            .and_then(|data| decompress(&data))
            .doing(on_file("unpack", &source))?;
        let target = into.join(format!("{position:02}-{}.ko", name(file)));
        fs::write(&target, module).doing(on_file("write", &target))?;
    }
    Ok(())
}

/// The files of the early modules and of all that they need, or the driver that is missing.
fn load_order<'a>(dependencies: &'a str, built_in: &str) -> Result<Vec<&'a str>, &'static str> {
    let built_in: HashSet<_> = built_in.lines().map(name).collect();
    let modules: HashMap<_, _> = dependencies
        .lines()
        .filter_map(|line| line.split_once(':'))
        .map(|(file, needs)| (name(file), (file, needs)))
        .collect();
    let mut order = Vec::new();
    for (driver, required) in EARLY {
        let Some(&(file, needs)) = modules.get(driver) else {
            if required && !built_in.contains(driver) {
                return Err(driver);
            }
            continue;
        };
        // depmod lists all that a module needs, to be loaded from last to first.
        for file in needs.split_whitespace().rev().chain([file]) {
            if !order.contains(&file) {
                order.push(file);
            }
        }
    }
    Ok(order)
}

/// `kernel/drivers/virtio-rng.ko.xz` is the module `virtio_rng`.
fn name(file: &str) -> String {
    let base = file.rsplit_once('/').map_or(file, |(_, base)| base);
    base.split_once(".ko").map_or(base, |(stem, _)| stem).replace('-', "_")
}

/// Makes an ext4 image that holds `tree`.
pub(crate) fn make_image(tree: &Path, image: &Path) -> Result<()> {
    let (files, bytes) = measure(tree)?;
    let size = (bytes + bytes / 8 + (8 << 20)).next_multiple_of(1 << 20);
    fs::File::create(image).and_then(|file| file.set_len(size)).doing(on_file("create", image))?;
    run("mkfs.ext4", |command| {
        command.args(["-q", "-F", "-b", "4096", "-m", "0", "-O", "^has_journal,^resize_inode"]);
        command.arg("-N").arg((files + 64).to_string()).arg("-d").arg(tree).arg(image)
    })
    .map(drop)
}

/// The number of files and folders under `dir`, and the space that they take in 4 KiB blocks.
fn measure(dir: &Path) -> Result<(u64, u64)> {
    let (mut files, mut bytes) = (1, 4096);
    for entry in fs::read_dir(dir).doing(on_file("list", dir))? {
        let entry = entry.doing(on_file("list", dir))?;
        let metadata = entry.metadata().doing(on_file("inspect", &entry.path()))?;
        let (more_files, more_bytes) = match metadata.is_dir() {
            true => measure(&entry.path())?,
            false => (1, metadata.len().next_multiple_of(4096)),
        };
        files += more_files;
        bytes += more_bytes;
    }
    Ok((files, bytes))
}

#[cfg(test)]
mod tests {
    use super::*;

    const DEPENDENCIES: &str = "k/virtio_net.ko.xz: k/net_failover.ko.xz k/failover.ko.xz\n\
                                k/virtio-rng.ko:\nk/virtio_blk.ko.zst: k/failover.ko.xz\n";

    #[test]
    fn a_module_is_loaded_once_and_after_what_it_needs() {
        let order = load_order(DEPENDENCIES, "k/virtio_mmio.ko\nk/fs/ext4.ko\n").unwrap();
        let names: Vec<_> = order.into_iter().map(name).collect();
        assert_eq!(names, ["failover", "virtio_blk", "net_failover", "virtio_net", "virtio_rng"]);
    }

    #[test]
    fn a_missing_driver_is_named() {
        assert_eq!(load_order(DEPENDENCIES, "k/fs/ext4.ko\n"), Err("virtio_mmio"));
    }
}
