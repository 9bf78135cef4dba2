//! Compiles the two tiny programs that the crate embeds: the library that is preloaded into QEMU,
//! and the parent of each VMM.

use std::env;
use std::path::PathBuf;
use std::process::Command;

fn main() {
    println!("cargo::rerun-if-changed=shim");
    compile("shim/shim.rs", "shim.so", &["--crate-type=cdylib"]);
    let alone = "-Clink-args=-nostartfiles -nostdlib -static";
    compile("parent/parent.rs", "vmm-parent", &["-Crelocation-model=static", alone]);
}

fn compile(source: &str, output: &str, options: &[&str]) {
    let variable = |name| env::var_os(name).unwrap_or_else(|| panic!("cargo sets {name}"));
    println!("cargo::rerun-if-changed={source}");
    let status = Command::new(variable("RUSTC"))
        .args([source, "--edition=2024"])
        .args(options)
        // QEMU is linked against glibc, whatever this crate is built for.
        .args(["--target=x86_64-unknown-linux-gnu", "-Dwarnings"])
        .args(["-Copt-level=s", "-Cpanic=abort", "-Clto", "-Cstrip=symbols", "-o"])
        .arg(PathBuf::from(variable("OUT_DIR")).join(output))
        .status()
        .expect("cannot run rustc");
    assert!(status.success(), "cannot compile {source}");
}
