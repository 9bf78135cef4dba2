//! `ortet setup`: downloads what the allowed runtimes need.

use anyhow::{Result, ensure};
use ortet_boot::criu;
use ortet_node::RuntimeName;
use rustix::process::geteuid;

use crate::NodeArgs;
use crate::config::Config;

pub async fn run(node: &NodeArgs) -> Result<()> {
    let config = node.config()?;
    // One runtime's failure is no reason to leave the other without its program.
    let mut vmm = Ok(());
    if config.node.runtime.allows_anywhere(RuntimeName::Vm) {
        let done = ortet_vmm::setup(&config.node.vmm, &node.folders(&config)).await;
        vmm = done.map(|done| println!("{done}"));
    }
    if config.node.runtime.allows_anywhere(RuntimeName::Process) {
        let fetched = fetch_criu(node, &config);
        if let (Err(error), Err(_)) = (&vmm, &fetched) {
            eprintln!("error: {error}");
        }
        fetched?;
    }
    Ok(vmm?)
}

fn fetch_criu(node: &NodeArgs, config: &Config) -> Result<()> {
    ensure!(
        geteuid().is_root(),
        "CRIU is tried out before it is kept; run this as root, with sudo"
    );
    node.make_data_dir()?;
    let argv = criu::fetch(&config.node.guest, &node.data_dir)?;
    let version = criu::version(&argv).unwrap_or_default();
    println!("CRIU {version} is at {}.", argv[argv.len() - 1].display());
    Ok(())
}
