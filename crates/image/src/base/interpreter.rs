//! The template `code-interpreter-v1`: Debian's packages, and the server in `interpreter/`.
//!
//! Nothing comes from another registry, so the build needs only the host's apt mirror. The server
//! is the image's entrypoint, so it also runs after a boot and in templates built from this one.

use std::collections::BTreeMap;

use super::{TOOLS, debian};
use crate::command::Run;
use crate::config::E2B_USER;
use crate::copy::{Part, Target};
use crate::draft::DraftDisk;
use crate::error::Result;
use crate::oci::DEFAULT_PATH;
use crate::{Healthcheck, ImageConfig, Init};

/// What the server and the kernels run on.
const KERNELS: &str = "esbuild node-acorn nodejs python3-aiohttp python3-ipykernel python3-orjson \
    python3-pil r-cran-irkernel";

/// What cells expect to find.
const LIBRARIES: &str = "fonts-wqy-microhei jq npm python3-bs4 python3-docx python3-matplotlib \
    python3-openpyxl python3-pandas python3-pip python3-requests python3-scipy python3-seaborn \
    python3-sklearn python3-sympy python3-xlrd unzip wget";

/// Both the system's Python and the cells' look here.
const FOLDER: &str = "/usr/lib/python3/dist-packages/ortet_interpreter/";

const START: &str = "exec sudo --non-interactive /usr/sbin/code-interpreter";
const IS_READY: &str = "curl --silent --show-error --fail --noproxy '*' 127.0.0.1:49999/health";

macro_rules! files {
    ($($name:literal),*) => {
        [$(($name, include_str!(concat!("../../interpreter/ortet_interpreter/", $name)))),*]
    };
}

pub(crate) async fn make(draft: &mut DraftDisk<'_>) -> Result<()> {
    debian(draft, &format!("{KERNELS} {LIBRARIES} {TOOLS}")).await?;
    let env = [("PATH", DEFAULT_PATH), ("LANG", "C.UTF-8"), ("ORTET_PUBLISH_ENV", "1")];
    let env = BTreeMap::from(env.map(|(name, value)| (name.into(), value.into())));
    draft.built.config = ImageConfig { env, ..ImageConfig::default() };

    draft.info("Installing the code interpreter's server");
    let files = files![
        "__init__.py",
        "cell.py",
        "charts.py",
        "child_kernels.py",
        "contexts.py",
        "formats.py",
        "install.sh",
        "javascript.js",
        "kernel.py",
        "kernel_base.py",
        "languages.py",
        "python_kernel.py",
        "server.py",
        "start.sh"
    ];
    let files = files.iter().map(|(name, text)| Part::written(draft.job, name, text.as_bytes()));
    let files = files.collect::<Result<_>>()?;
    draft.copy(files, &Target::plain(FOLDER, Some("0:0"))).await?;
    let text = format!("{FOLDER}install.sh");
    draft.run(Run { argv: vec!["/bin/sh".into(), text.clone()], text, ..Run::default() }).await?;

    let config = &mut draft.built.config;
    config.user = Some(E2B_USER.into());
    config.init = Init::Entrypoint;
    config.entrypoint = config.in_shell(START);
    let test = vec!["CMD-SHELL".into(), IS_READY.into()];
    config.healthcheck = Some(Healthcheck { test, ..Healthcheck::default() });
    Ok(())
}
