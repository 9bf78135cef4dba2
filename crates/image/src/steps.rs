//! E2B's template builds.

use std::collections::BTreeMap;
use std::path::PathBuf;

use futures_util::FutureExt;
use serde_json::json;

use crate::command::{Run, set_variables};
use crate::config::E2B_USER;
use crate::convert::Start;
use crate::copy::{Part, Target, has_wildcard};
use crate::draft::{DraftDisk, title};
use crate::error::{Error, Result, StepLabel};
use crate::expand::{Syntax, expand};
use crate::mode::parse_mode;
use crate::oci::absolute;
use crate::{BuildError, Source, Step, guest};

/// The most steps of a build, and the most instructions of a Dockerfile.
pub(crate) const MAX_STEPS: usize = 2000;

/// A step whose arguments have the right shape.
enum Action<'a> {
    Run { command: &'a str, user: Option<&'a str> },
    Copy { source: &'a str, destination: &'a str, owner: Option<&'a str>, mode: Option<u32> },
    Env(&'a [[String; 2]]),
    Workdir(&'a str),
    User(&'a str),
}

impl<'a> Action<'a> {
    fn of(step: &'a Step) -> Result<Self> {
        let given =
            |index: usize| step.args.get(index).map(|arg| &**arg).filter(|arg| !arg.is_empty());
        let kind = step.kind.to_ascii_uppercase();
        let need = |index, what| {
            given(index).ok_or_else(|| Error::Invalid(format!("{kind} needs {what}")))
        };
        Ok(match kind.as_str() {
            "RUN" => Self::Run { command: need(0, "a command")?, user: given(1) },
            "COPY" | "ADD" => Self::Copy {
                source: need(0, "a source")?,
                destination: need(1, "a destination")?,
                owner: given(2),
                mode: given(3).map(parse_mode).transpose()?,
            },
            "ENV" | "ARG" => match step.args.as_chunks() {
                (pairs, []) => Self::Env(pairs),
                _ => return Err(Error::Invalid(format!("{kind} needs a value for each name"))),
            },
            "WORKDIR" => Self::Workdir(need(0, "a path")?),
            "USER" => Self::User(need(0, "a name")?),
            _ => {
                let known = "RUN, COPY, ADD, ENV, ARG, WORKDIR and USER";
                return Err(Error::Invalid(format!("there is no such step; there are {known}")));
            }
        })
    }
}

fn describe(step: &Step) -> String {
    format!("{} {}", step.kind, step.args.join(" "))
}

pub(crate) async fn build(
    draft: &mut DraftDisk<'_>,
    from: Source,
    steps: &[Step],
    force: bool,
) -> Result<(), BuildError> {
    if steps.len() > MAX_STEPS {
        return Err(Error::Invalid(format!("a build may have {MAX_STEPS} steps at most")).into());
    }
    let mut actions = Vec::new();
    for (index, step) in steps.iter().enumerate() {
        let place = StepLabel { id: (index + 1).to_string(), title: Some(title(&describe(step))) };
        actions.push(Action::of(step).map_err(|cause| place.blame(cause))?);
    }
    let job = draft.job;
    job.step(draft.enter_base(), start(draft, from, &actions).boxed()).await?;
    draft.force = force;
    for (index, (step, action)) in steps.iter().zip(actions).enumerate() {
        draft.force |= step.force;
        let place = draft.enter(index + 1, steps.len(), &describe(step));
        job.step(place, perform(draft, step, action).boxed()).await?;
    }
    Ok(())
}

async fn start(draft: &mut DraftDisk<'_>, mut from: Source, actions: &[Action<'_>]) -> Result<()> {
    if let Source::Image { reference, .. } = &mut from {
        *reference = expand_image_name(reference, actions)?;
    }
    let start = draft.start_from(&from).await?;
    // Without steps the image is only run, as Harbor does with a prebuilt one.
    if start == Start::Image && !actions.is_empty() && !draft.built.config.on_build.is_empty() {
        return Err(Error::Invalid(
            "the base image uses ONBUILD, which needs a build context; use `ortet build`".into(),
        ));
    }
    if start == Start::Image {
        draft.info(&format!("Adding the account {}", E2B_USER));
        draft.ensure_user(E2B_USER).await?;
        draft.built.config.user.get_or_insert_with(|| E2B_USER.into());
    }
    Ok(())
}

/// The SDKs send a Dockerfile's `FROM ${B}` as it is, and the `ARG`s before it as the first `ENV`s.
fn expand_image_name(name: &str, actions: &[Action<'_>]) -> Result<String> {
    if !name.contains('$') {
        return Ok(name.into());
    }
    let mut known = BTreeMap::new();
    for action in actions {
        let Action::Env(pairs) = action else { continue };
        for [name, value] in *pairs {
            if !known.contains_key(name) {
                let value = expand(value, Syntax::Plain, &|name| known.get(name).cloned())?;
                set_variables(&mut known, [Ok((name.clone(), value))])?;
            }
        }
    }
    Ok(expand(name, Syntax::Plain, &|name| known.get(name).cloned())?)
}

async fn perform(draft: &mut DraftDisk<'_>, step: &Step, action: Action<'_>) -> Result<()> {
    let env = draft.built.config.env.clone();
    let expanded = |text: &str| expand(text, Syntax::Plain, &|name| env.get(name).cloned());
    match action {
        Action::Run { command, user } => {
            draft
                .run(Run {
                    text: command.into(),
                    // If the image has no bash, the agent runs `/bin/sh` in its place.
                    argv: ["/bin/bash", "-l", "-c", command].map(Into::into).into(),
                    user: user.map(Into::into),
                    ..Run::default()
                })
                .await
        }
        Action::Copy { source, destination, owner, mode } => {
            let owner = owner.map(expanded).transpose()?.unwrap_or_else(|| draft.user().into());
            let (path, owner) = (expanded(destination)?, Some(owner));
            let target = Target { path, owner, archive_owner: None, mode, keep_folders: true };
            let part = uploaded(draft, step, source).await?;
            draft.copy(vec![part], &target).await
        }
        Action::Env(pairs) => set_env(draft, pairs).await,
        Action::Workdir(path) => draft.change_folder(&expanded(path)?).await,
        Action::User(user) => {
            let user = expanded(user)?;
            let name = user.split(':').next().unwrap_or_default();
            if name.is_empty() {
                return Err(Error::Invalid("the user's name is empty".into()));
            }
            if name != "root" && name.parse::<u32>().is_err() {
                draft.ensure_user(name).await?;
            }
            draft.built.config.user = Some(user);
            Ok(())
        }
    }
}

/// The client has matched any wildcards already, so what counts is the folder above the first.
async fn uploaded(draft: &DraftDisk<'_>, step: &Step, source: &str) -> Result<Part> {
    let Some(path) = &step.files else {
        let hash = step.files_hash.as_deref().unwrap_or("none was named");
        return Err(Error::Invalid(format!("its files were not uploaded (hash: {hash:.64})")));
    };
    let upload = draft.job.open_tar(path).await?;
    let source = absolute("/", source);
    let components = source.split('/').filter(|component| !component.is_empty());
    let whole: PathBuf = components.clone().collect();
    let plain: PathBuf =
        components.take_while(|name| !has_wildcard(name) && !name.contains('{')).collect();
    let part = Part::at(&upload, &whole, &whole).or_else(|| Part::at(&upload, &plain, &plain));
    part.ok_or_else(|| Error::Invalid(format!("the upload has no {}", whole.display())))
}

/// E2B expands values in a login shell, so they may use `HOME` and `USER`.
async fn set_env(draft: &mut DraftDisk<'_>, pairs: &[[String; 2]]) -> Result<()> {
    let mut known = draft.built.config.env.clone();
    known.entry("USER".into()).or_insert_with(|| draft.user().into());
    let uses_home = |[_, value]: &[String; 2]| value.contains("$HOME") || value.contains("${HOME");
    let mut work = None;
    if !known.contains_key("HOME") && pairs.iter().any(uses_home) {
        let Some(begun) = draft.begin(json!(["env", pairs])).await? else { return Ok(()) };
        known.insert("HOME".into(), guest::home(&begun.agent, draft.user()).await?);
        work = Some(begun);
    }
    let variables = pairs.iter().map(|[name, value]| {
        Ok((name.clone(), expand(value, Syntax::Plain, &|name| known.get(name).cloned())?))
    });
    set_variables(&mut draft.built.config.env, variables)?;
    match work {
        Some(work) => draft.finish(work).await,
        None => Ok(()),
    }
}
