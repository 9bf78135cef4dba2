//! The disk of the `base` template.

mod bootstrap;

use std::collections::BTreeMap;

pub(crate) use bootstrap::BootstrapError;

use crate::archive::Blob;
use crate::builder::blocking;
use crate::command::Run;
use crate::error::{Error, Result};
use crate::oci::{DEFAULT_PATH, Image};
use crate::site::Site;

/// The template's name.
pub(crate) const TEMPLATE: &str = "base";

/// The account that E2B's clients expect.
pub(crate) const USER: &str = "user";

/// What `base` has beyond the essential packages and Python.
const TOOLS: &str = "ca-certificates curl git iproute2 mount netbase procps sudo tmux";

/// As on E2B, `user` installs packages with a plain `pip install`.
const OPEN_UP: &str = "rm -f /usr/lib/python3*/EXTERNALLY-MANAGED && mkdir -p /code \
    && chmod -R a+rwX /code /usr/local";

pub(crate) async fn make(site: &mut Site<'_>) -> Result<()> {
    let config = &site.job.node.config.base;
    site.is_operators = true;
    match (&config.tar, &config.image) {
        (Some(_), Some(_)) => {
            return Err(Error::Invalid("set image.base.tar or image.base.image, not both".into()));
        }
        (Some(tar), None) => {
            let (blob, allowance) = (Blob::open(tar)?, site.job.allowance());
            let name = tar.display().to_string();
            site.convert(blocking(move || Image::of_tree(name, blob, &allowance)).await?).await?;
        }
        (None, Some(image)) => drop(site.pull(image, None).await?),
        (None, None) => match bootstrap::disk(site).await {
            Ok(disk) => {
                (site.built.disk, site.built.trusted) = (disk, true);
                site.built.config.env.insert("PATH".into(), DEFAULT_PATH.into());
                site.built.config.user = Some(USER.into());
                return Ok(());
            }
            Err(Error::Bootstrap(why)) if why.is_unsuitable_host() => {
                site.warn(&format!("Cannot bootstrap base here: {why}"));
                complete(site, &config.fallback_image).await?;
            }
            Err(error) => return Err(error),
        },
    }
    site.ensure_user(USER).await?;
    site.built.config.user = Some(USER.into());
    Ok(())
}

/// Pulls an image that has Python and apt, and installs the rest.
async fn complete(site: &mut Site<'_>, image: &str) -> Result<()> {
    site.pull(image, None).await?;
    let script = format!(
        "apt-get update -q && apt-get install -qy --no-install-recommends {TOOLS} \
         && rm -rf /var/lib/apt/lists/* && {OPEN_UP}"
    );
    site.run(Run {
        argv: vec!["/bin/sh".into(), "-c".into(), script.clone()],
        user: Some("root".into()),
        env: BTreeMap::from([("DEBIAN_FRONTEND".into(), "noninteractive".into())]),
        script: None,
        text: script,
    })
    .await
}
