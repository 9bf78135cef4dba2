//! `RUN --mount`.
//!
//! Caches and the copies behind bind mounts lie in [`STAGING`], on the disk that is being built, so
//! that they are cached with its steps. A copy is erased with its step, and the caches after the last.

use std::collections::BTreeMap;

use ortet_agent_client::{MountSource, StepMount};
use ortet_util::Digest;

use super::flags::assignment;
use super::scope::{BuildState, Expansion};
use crate::command::Run;
use crate::copy::{Filter, Part, Target};
use crate::draft::DraftDisk;
use crate::error::{Error, Result};
use crate::oci::absolute;

pub(super) const STAGING: &str = "/.ortet-mounts";

#[derive(Clone, Copy, Debug, PartialEq)]
enum Kind {
    Bind,
    Cache,
    Secret,
    Tmpfs,
}

/// The values of its options still have their variables.
#[derive(Debug, PartialEq)]
pub(super) struct Mount {
    kind: Kind,
    options: BTreeMap<&'static str, String>,
}

impl Mount {
    pub(super) fn parse(text: &str) -> Result<Self, String> {
        let mut given = Vec::from_iter(text.split(',').map(assignment));
        given.iter_mut().for_each(|(name, _)| name.make_ascii_lowercase());
        let kind =
            given.iter().rfind(|(name, _)| name == "type").and_then(|(_, kind)| kind.clone());
        // `sharing` and `size` change no result, since no other build sees these mounts.
        let (kind, known): (_, &[&str]) =
            match &*kind.as_deref().unwrap_or("bind").to_ascii_lowercase() {
                "bind" => (Kind::Bind, &["source", "from"]),
                "cache" => (Kind::Cache, &["id", "sharing", "mode", "uid", "gid"]),
                "secret" => {
                    (Kind::Secret, &["id", "source", "env", "required", "mode", "uid", "gid"])
                }
                "tmpfs" => (Kind::Tmpfs, &["size"]),
                other => return Err(format!("RUN --mount=type={other:.100} is not supported")),
            };
        let mut options = BTreeMap::new();
        for (name, value) in given {
            let name = match &*name {
                "dst" | "destination" => "target",
                "src" => "source",
                "readonly" => "ro",
                "readwrite" => "rw",
                other => other,
            };
            let name = ["type", "target", "ro", "rw"].iter().chain(known).find(|it| **it == name)
                .ok_or_else(|| format!("RUN --mount={text:.200} has the option {name:.100}, which is not supported there"))?;
            let value =
                value.or_else(|| matches!(*name, "ro" | "rw" | "required").then(|| "true".into()));
            options
                .insert(*name, value.ok_or_else(|| format!("the mount's {name} needs a value"))?);
        }
        let is_named =
            kind == Kind::Secret && (options.contains_key("id") || options.contains_key("source"));
        if !is_named && !options.contains_key("target") {
            return Err("the mount needs a target".into());
        }
        Ok(Self { kind, options })
    }

    /// The stage or image that it shows.
    pub(super) fn origin(&self) -> Option<&String> {
        self.options.get("from")
    }

    /// Adds it to `run`, a command of stage `stage`.
    pub(super) async fn prepare(
        &self,
        draft: &mut DraftDisk<'_>,
        state: &mut BuildState<'_, '_>,
        (stage, expansion): (usize, &Expansion),
        run: &mut Run,
    ) -> Result<()> {
        let option = |name| expansion.flag(self.options.get(name));
        let invalid = |name, what| Error::Invalid(format!("the mount's {name} must be {what}"));
        let number = |name, radix| {
            let parsed = option(name)?.map(|text| u32::from_str_radix(&text, radix)).transpose();
            parsed.map_err(|_| invalid(name, "a number"))
        };
        let switch = |name| {
            let parsed =
                option(name)?.map(|text| text.to_ascii_lowercase().parse::<bool>()).transpose();
            parsed.map_err(|_| invalid(name, "true or false"))
        };
        let workdir = draft.built.config.workdir.as_deref().unwrap_or("/");
        let given_target = option("target")?.map(|path| absolute(workdir, &path));
        let mut mount = StepMount {
            source: MountSource::Memory,
            target: given_target.clone().unwrap_or_default(),
            read_only: (switch("ro")?.or(switch("rw")?.map(|rw| !rw)))
                .unwrap_or(matches!(self.kind, Kind::Bind | Kind::Secret)),
            owner: (number("uid", 10)?.unwrap_or(0), number("gid", 10)?.unwrap_or(0)),
            mode: number("mode", 8)?.unwrap_or(if self.kind == Kind::Secret {
                0o400
            } else {
                0o755
            }),
        };
        match self.kind {
            Kind::Tmpfs => {}
            Kind::Cache => {
                let id = (
                    option("id")?.unwrap_or_else(|| mount.target.clone()),
                    mount.owner,
                    mount.mode,
                );
                let name = Digest::of(format!("{id:?}"));
                mount.source = MountSource::Path(format!("{STAGING}/cache-{name}"));
            }
            Kind::Bind => {
                let copy = format!("{STAGING}/bind-{}", run.temporary.len());
                let source = option("source")?.unwrap_or_else(|| "/".into());
                if let Some(from) = self.origin() {
                    let other = state.open(stage, from, &draft.step).await?;
                    draft
                        .copy_from(other, &[source], Filter::default(), &Target::plain(&copy, None))
                        .await?;
                } else {
                    let parts = Part::in_context(&state.context, &source)?;
                    draft.copy(parts, &Target::plain(&copy, Some("0:0"))).await?;
                }
                run.temporary.push(copy.clone());
                mount.source = MountSource::Path(copy);
            }
            Kind::Secret => {
                let from_target = || mount.target.rsplit('/').next().unwrap_or_default().into();
                let id = option("id")?.or(option("source")?).unwrap_or_else(from_target);
                let Some(secret) = state.given.secrets.0.get(&id) else {
                    let missing = || {
                        Error::Invalid(format!(
                            "the secret {id:?} is required; give it with --secret"
                        ))
                    };
                    return (switch("required")? != Some(true)).then_some(()).ok_or_else(missing);
                };
                if let Some(name) = option("env")? {
                    run.secret_env.insert(name, String::from_utf8_lossy(secret).into_owned());
                    if given_target.is_none() {
                        return Ok(());
                    }
                }
                let name = id.rsplit('/').next().unwrap_or_default();
                mount.target = given_target.unwrap_or_else(|| format!("/run/secrets/{name}"));
                mount.source = MountSource::Secret(secret.clone());
            }
        }
        if matches!(&*mount.target, "" | "/") {
            return Err(invalid("target", "a path other than /"));
        }
        state.has_staged |= matches!(mount.source, MountSource::Path(_));
        run.mounts.push(mount);
        Ok(())
    }
}
