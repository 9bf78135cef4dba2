//! Compiles the guest agent, so that the binary carries it and needs no other file at run time.
//!
//! The agent is PID 1 in guests whose images may have no libc, so it is linked statically, which
//! takes other flags than the rest of the workspace and so a Cargo run of its own.

use std::env;
use std::path::PathBuf;
use std::process::Command;

const TARGET: &str = "x86_64-unknown-linux-gnu";

fn main() {
    let crates = ["crates/agent", "crates/agent-proto", "crates/execs", "crates/util"];
    for input in crates.into_iter().chain(["Cargo.lock", "Cargo.toml"]) {
        println!("cargo::rerun-if-changed={input}");
    }
    let out_dir = PathBuf::from(env::var_os("OUT_DIR").expect("Cargo sets OUT_DIR"));
    // `<target>/<profile>/build/<package>/out`. Debug, release and clippy runs share one agent.
    let profile_dir = out_dir.ancestors().nth(3).filter(|dir| dir.join("build").is_dir());
    let target_dir = profile_dir.and_then(|dir| dir.parent()).unwrap_or(&out_dir).join("guest");

    let status = Command::new(env::var_os("CARGO").expect("Cargo sets CARGO"))
        .args(["build", "--package", "ortet-agent", "--profile", "agent", "--target", TARGET])
        .arg("--target-dir")
        .arg(&target_dir)
        .env("CARGO_ENCODED_RUSTFLAGS", "-Ctarget-feature=+crt-static")
        .env("CARGO_BUILD_BUILD_DIR", &target_dir)
        .env_remove("RUSTC_WORKSPACE_WRAPPER")
        .status()
        .expect("cannot run Cargo");
    assert!(status.success(), "the guest agent did not build");
    let agent = target_dir.join(TARGET).join("agent/ortet-agent");
    std::fs::copy(agent, out_dir.join("agent")).expect("cannot copy the guest agent");
}
