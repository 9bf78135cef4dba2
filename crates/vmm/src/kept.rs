//! What a data directory holds of the VMMs that its node has used: their programs, and a note of
//! which was the default.

use std::fs;
use std::io::{self, Write};
use std::path::{Path, PathBuf};

use crate::choose::Variant;
use crate::host::Program;
use crate::jail::Bundle;
use crate::{Fingerprint, Result, firecracker, qemu};

/// The program of each bundle, newest first, or why it does not run.
pub(crate) fn programs(data_dir: &Path) -> Vec<Result<Variant>> {
    let inspect = |dir: PathBuf| {
        let is_firecracker = dir.join(firecracker::PROGRAM).exists();
        let program = match is_firecracker {
            true => Program::inspect_in(&dir, firecracker::PROGRAM, [0; 3])?,
            false => Program::inspect_in(&dir, qemu::PROGRAM, [0; 3])?,
        };
        Ok(Variant::newest(is_firecracker, program, None))
    };
    let whole = Bundle::all(data_dir).into_iter().filter(|dir| Bundle::is_whole(dir));
    let mut found: Vec<Result<Variant>> = whole.map(inspect).collect();
    found.sort_by_key(|it| std::cmp::Reverse(it.as_ref().ok().map(|it| it.program.version)));
    found
}

/// Removes the bundles other than `keep`. A VMM that still runs from one has it mapped.
pub(crate) fn remove_others(data_dir: &Path, keep: &[&Path]) -> io::Result<()> {
    let mut others = Bundle::all(data_dir).into_iter().filter(|dir| !keep.contains(&&**dir));
    others.try_for_each(fs::remove_dir_all)
}

/// The default VMM of the node's last start, unless it was `default` or there was none.
pub(crate) fn former_default(data_dir: &Path, default: &Fingerprint) -> Option<String> {
    if let Ok(noted) = fs::read_to_string(note(data_dir)) {
        return Some(noted).filter(|noted| *noted != default.to_string());
    }
    // A node that left no note kept only the bundle of its default.
    let former = programs(data_dir).into_iter().flatten().next()?.fingerprint();
    let name = |vmm: &Fingerprint| format!("{} {}", vmm.vmm, vmm.version);
    Some(name(&former)).filter(|former| *former != name(default))
}

pub(crate) fn note_default(data_dir: &Path, default: &Fingerprint) -> io::Result<()> {
    let (path, text) = (note(data_dir), default.to_string());
    if fs::read_to_string(&path).is_ok_and(|noted| noted == text) {
        return Ok(());
    }
    let mut file = tempfile::NamedTempFile::new_in(data_dir)?;
    file.write_all(text.as_bytes())?;
    file.as_file().sync_all()?;
    Ok(file.persist(path).map(drop)?)
}

fn note(data_dir: &Path) -> PathBuf {
    data_dir.join("default-vmm")
}
