//! The disks of the ready-made templates, `base`, `docker` and `code-interpreter-v1`.

mod bootstrap;
mod bundled;
pub(crate) mod interpreter;
mod sources;

use std::collections::BTreeMap;

pub use self::bundled::bundle_base;
use self::sources::Sources;
use crate::archive::Blob;
use crate::command::Run;
use crate::config::E2B_USER;
use crate::draft::DraftDisk;
use crate::error::blocking;
use crate::error::{Error, Result};
use crate::host::{output, program};
use crate::oci::{DEFAULT_PATH, Image};
use crate::{BaseConfig, ImageConfig, Init};

/// What `base` has beyond the essential packages and Python.
const TOOLS: &str = "ca-certificates curl git iproute2 kmod mount netbase procps sudo tmux";

const PYTHON: &str = "python3 python3-pip python-is-python3";

const DOCKER: &str = "docker.io docker-buildx docker-cli docker-compose";
/// Debian 13. The Compose and the Node.js of Debian 12 are too old.
const DEBIAN_RELEASE: &str = "trixie";
const DEBIAN_FALLBACK_IMAGE: &str = "docker.io/library/debian:trixie-slim";

/// As on E2B, `user` installs packages with a plain `pip install`.
const ALLOW_USER_INSTALLS: &str = "rm -f /usr/lib/python3*/EXTERNALLY-MANAGED && mkdir -p /code \
    && chmod -R a+rwX /code /usr/local";

fn base_packages() -> String {
    format!("{PYTHON} {TOOLS}")
}

/// Whether `base` would be bootstrapped on this host, which takes minutes.
pub async fn bootstraps_base(config: &BaseConfig) -> bool {
    config.tar.is_none()
        && config.image.is_none()
        && bundled::find().is_none()
        && Sources::of_host(None).await.is_ok()
        && output(program("mmdebstrap").arg("--version")).await.is_ok()
}

/// The disk of ortet's own `base`, from the bundle or else bootstrapped.
async fn own_disk(draft: &DraftDisk<'_>) -> Result<ortet_store::Stack> {
    match bundled::find() {
        Some(packed) => bundled::disk(draft, packed).await,
        None => bootstrap::disk(draft, None, &base_packages()).await,
    }
}

pub(crate) async fn make(draft: &mut DraftDisk<'_>) -> Result<()> {
    let config = &draft.job.node.config.base;
    draft.is_from_operator = true;
    match (&config.tar, &config.image) {
        (Some(_), Some(_)) => {
            return Err(Error::Invalid("set image.base.tar or image.base.image, not both".into()));
        }
        (Some(tar), None) => {
            let (blob, budget) = (Blob::open(tar)?, draft.job.budget());
            let name = tar.display().to_string();
            draft.convert(blocking(move || Image::of_tree(name, blob, &budget)).await?).await?;
        }
        (None, Some(image)) => drop(draft.pull(image, None).await?),
        (None, None) => match own_disk(draft).await {
            Ok(disk) => {
                (draft.built.disk, draft.built.trusted) = (disk, true);
                draft.built.config.env.insert("PATH".into(), DEFAULT_PATH.into());
                draft.built.config.user = Some(E2B_USER.into());
                return Ok(());
            }
            Err(Error::Bootstrap(why)) if why.is_unsuitable_host() => {
                draft.warn(&format!("Cannot bootstrap base here: {why}"));
                complete(draft, &config.fallback_image, TOOLS).await?;
            }
            Err(error) => return Err(error),
        },
    }
    draft.ensure_user(E2B_USER).await?;
    draft.built.config.user = Some(E2B_USER.into());
    Ok(())
}

pub(crate) async fn make_docker(draft: &mut DraftDisk<'_>) -> Result<()> {
    debian(draft, &format!("{DOCKER} {TOOLS}")).await?;
    draft.built.config = ImageConfig { init: Init::Docker, ..ImageConfig::default() };
    Ok(())
}

/// Starts from Debian with these packages.
async fn debian(draft: &mut DraftDisk<'_>, packages: &str) -> Result<()> {
    draft.is_from_operator = true;
    match bootstrap::disk(draft, Some(DEBIAN_RELEASE), packages).await {
        Ok(disk) => (draft.built.disk, draft.built.trusted) = (disk, true),
        Err(Error::Bootstrap(why)) if why.is_unsuitable_host() => {
            draft.warn(&format!("Cannot bootstrap Debian here: {why}"));
            complete(draft, DEBIAN_FALLBACK_IMAGE, packages).await?;
            draft.ensure_user(E2B_USER).await?;
        }
        Err(error) => return Err(error),
    }
    Ok(())
}

/// Pulls an image that has apt, and installs `packages`.
async fn complete(draft: &mut DraftDisk<'_>, image: &str, packages: &str) -> Result<()> {
    draft.pull(image, None).await?;
    let script = format!(
        "apt-get update -q && apt-get install -qy --no-install-recommends {packages} \
         && rm -rf /var/lib/apt/lists/* && {ALLOW_USER_INSTALLS}"
    );
    draft
        .run(Run {
            argv: vec!["/bin/sh".into(), "-c".into(), script.clone()],
            user: Some("root".into()),
            env: BTreeMap::from([("DEBIAN_FRONTEND".into(), "noninteractive".into())]),
            text: script,
            ..Run::default()
        })
        .await
}
