//! Decides what a new template starts when it boots.

use ortet_image::{ImageConfig, Init, Level, Log};

use crate::InitPlan;
use crate::error::{Error, Result};
use crate::machine::STEP;

/// Docker would run these as PID 1, which is the only way in which they work.
const SYSTEMD: [&str; 5] =
    ["/sbin/init", "/usr/sbin/init", "/lib/systemd/systemd", "/usr/lib/systemd/systemd", "systemd"];

pub(super) fn choose(config: &mut ImageConfig, plan: InitPlan, log: &dyn Log) -> Result<()> {
    let Some(asked) = plan.kind else {
        if config.init == Init::None && !config.entrypoint.is_empty() {
            let warning = format!(
                "The image's ENTRYPOINT {:?} will not run. `--init entrypoint` runs it, and `--init none` silences this",
                config.entrypoint
            );
            log.line(Level::Warn, STEP, &warning);
        }
        return Ok(());
    };
    config.init = asked;
    if asked != Init::Entrypoint {
        return Ok(());
    }
    match plan.keep_alive_cmd {
        Some(_) if config.entrypoint.is_empty() => config.init = Init::None,
        Some(cmd) => config.cmd = cmd,
        None => {}
    }
    match config.entrypoint.iter().chain(&config.cmd).next() {
        _ if config.init == Init::None => {}
        Some(program) if SYSTEMD.contains(&program.as_str()) => config.init = Init::Systemd,
        Some(_) => config.init_env = plan.env,
        None => return Err(Error::Invalid("the image has no ENTRYPOINT and no CMD to run".into())),
    }
    Ok(())
}
