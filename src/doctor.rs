//! `ortet doctor`: what this host offers a node, and what it lacks.

use std::io::{IsTerminal, Write};
use std::path::Path;
use std::process::ExitCode;

use anyhow::Result;
use ortet_blockd::Frontend;
use ortet_node::RuntimeName;
use ortet_process::Finding;
use ortet_vmm::{Check, Status};
use rustix::process::geteuid;

use crate::NodeArgs;
use crate::config::Config;
use crate::serve::PROGRAMS;

const TRADE: &str = "the `process` runtime runs sandboxes at the host's own speed, but on the host's \
                     kernel, so a bug in that kernel can let one escape";

pub async fn run(node: &NodeArgs) -> Result<ExitCode> {
    let config = node.config()?;
    let [vm, process] =
        [RuntimeName::Vm, RuntimeName::Process].map(|it| config.node.runtime.allows_anywhere(it));
    let mut checks = ortet_vmm::host_checks();
    if vm {
        checks.extend(ortet_vmm::checks(&config.node.vmm, &node.folders(&config)));
    }
    if process {
        // Both runtimes need cgroups, and containers need more of them.
        checks.retain(|check| check.name != "cgroups" || check.status != Status::Ok);
        checks.extend(containers(node, &config).await);
    } else if ortet_vmm::emulates(&config.node.vmm) {
        let detail = format!(
            "without KVM, {TRADE}; to allow it, add \"process\" to runtime.allowed in the config, \
             or use `make run RUNTIME=process`."
        );
        checks.push(Check { name: "process", status: Status::Warn, detail });
    }
    checks.extend([disks(&config), network()]);
    // Without these, templates still run, and `base` is pulled.
    for (program, package) in ortet_image::PROGRAMS {
        checks.push(Check::program(program, package, Status::Warn));
    }

    let mut out = std::io::stdout().lock();
    if out.is_terminal() {
        let width = checks.iter().map(|check| check.name.len()).max().unwrap_or(0);
        for Check { name, status, detail } in &checks {
            let status = match status {
                Status::Ok => "ok",
                Status::Warn => "warn",
                Status::Fail => "FAIL",
            };
            writeln!(out, "{status:4}  {name:width$}  {detail}")?;
        }
    } else {
        writeln!(out, "{}", serde_json::to_string_pretty(&checks)?)?;
    }
    let failed = checks.iter().any(|check| check.status == Status::Fail);
    Ok(if failed { ExitCode::FAILURE } else { ExitCode::SUCCESS })
}

/// What the `process` runtime needs, and a trial of it if all of that is there.
async fn containers(node: &NodeArgs, config: &Config) -> Vec<Check> {
    let check = |Finding { name, outcome, required }| match outcome {
        Ok(detail) => Check { name, status: Status::Ok, detail },
        Err(detail) if required => Check { name, status: Status::Fail, detail },
        Err(detail) => Check { name, status: Status::Warn, detail },
    };
    let mut checks = Vec::from_iter(ortet_process::checks().into_iter().map(check));
    checks.push(Check::program("resize2fs", "e2fsprogs", Status::Fail));
    checks.push(Check::program("tar", "tar", Status::Warn));
    if geteuid().is_root() && checks.iter().all(|check| check.status != Status::Fail) {
        let criu = ortet_boot::criu::find(&config.node.guest, &node.data_dir);
        // Where the node will work, if that is there yet.
        let scratch = if node.data_dir.is_dir() { &node.data_dir } else { Path::new("/var/tmp") };
        let proof = ortet_process::prove(scratch, PROGRAMS.agent, criu).await;
        checks.extend(proof.into_iter().map(check));
    }
    checks.push(Check { name: "process", status: Status::Ok, detail: format!("{TRADE}.") });
    checks
}

fn disks(config: &Config) -> Check {
    let wanted = config.node.storage.frontend;
    let (frontend, why) = ortet_blockd::probe_frontend(wanted);
    let (status, faster) = match frontend == Frontend::Fuse && wanted != Frontend::Fuse {
        true => (Status::Warn, ". Faster: ublk, on a kernel with the ublk_drv module loaded"),
        false => (Status::Ok, ""),
    };
    Check { name: "disks", status, detail: format!("{frontend}, because {why}{faster}") }
}

fn network() -> Check {
    let (status, detail) = match ortet_net::probe() {
        Ok(()) => (Status::Ok, "namespaces, taps and egress rules can be made".into()),
        Err(error) => (Status::Fail, error.to_string()),
    };
    Check { name: "network", status, detail }
}
