//! `ortet doctor`: what this host offers a node, and what it lacks.

use std::io::{IsTerminal, Write};
use std::process::ExitCode;

use anyhow::Result;
use ortet_blockd::Frontend;
use ortet_node::RuntimeName;
use ortet_vmm::{Check, Status};

use crate::NodeArgs;
use crate::config::Config;

const TRADE: &str = "the `process` runtime runs sandboxes at the host's own speed, but on the host's \
                     kernel, so a bug in that kernel can let one escape";

pub fn run(node: &NodeArgs) -> Result<ExitCode> {
    let config = node.config()?;
    let [vm, process] =
        [RuntimeName::Vm, RuntimeName::Process].map(|it| config.runtime.allows_anywhere(it));
    let mut checks = ortet_vmm::host_checks();
    if vm {
        checks.extend(ortet_vmm::checks(&config.vmm, &node.folders(&config)));
    }
    if process {
        checks.push(Check { name: "process", status: Status::Ok, detail: format!("{TRADE}.") });
    } else if ortet_vmm::emulates(&config.vmm) {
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

fn disks(config: &Config) -> Check {
    let wanted = config.storage.frontend;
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
