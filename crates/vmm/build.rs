//! Compiles the library that is preloaded into QEMU, for the crate to embed.

use std::env;
use std::path::PathBuf;
use std::process::Command;

fn main() {
    let variable = |name| env::var_os(name).unwrap_or_else(|| panic!("cargo sets {name}"));
    println!("cargo::rerun-if-changed=shim/shim.rs");
    let status = Command::new(variable("RUSTC"))
        .args(["shim/shim.rs", "--edition=2024", "--crate-type=cdylib"])
        // QEMU is linked against glibc, whatever this crate is built for.
        .args(["--target=x86_64-unknown-linux-gnu", "-Dwarnings"])
        .args(["-Copt-level=s", "-Cpanic=abort", "-Clto", "-Cstrip=symbols", "-o"])
        .arg(PathBuf::from(variable("OUT_DIR")).join("shim.so"))
        .status()
        .expect("cannot run rustc");
    assert!(status.success(), "cannot compile the QEMU shim");
}
