//! Docker builds: which stages are needed, and in which order.

mod download;
mod flags;
mod healthcheck;
mod lines;
mod mounts;
mod parse;
mod scope;
mod stage;
#[cfg(test)]
mod tests;

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;
use std::sync::Arc;

use futures_util::FutureExt;
use ortet_util::patterns::Patterns;
use parse::{Copy, Dockerfile, Instruction};
use scope::BuildState;
use stage::Scope;

use crate::archive::{IndexSize, Tarball};
use crate::command::set_variables;
use crate::convert::Start;
use crate::draft::DraftDisk;
use crate::error::{Error, Result, SyntaxError, blocking};
use crate::expand::{Syntax, expand};
use crate::oci::Image;
use crate::steps::MAX_STEPS;
use crate::{BuildError, Source};

/// Each pattern is tried on every path of the context.
const MAX_IGNORE_BYTES: usize = 64 << 10;

/// Images that are found by name without asking a registry: those that a Compose project builds.
pub(crate) type LocalImages = BTreeMap<String, crate::Built>;

type Variables = BTreeMap<String, String>;

/// What a `FROM` or a `--from` names.
#[derive(Clone, Debug, PartialEq)]
enum Origin {
    Stage(usize),
    Image(String),
}

pub(crate) fn is_own_platform(name: &str) -> bool {
    matches!(name, "" | "amd64" | "linux/amd64" | "linux/x86_64")
}

/// A Dockerfile with its global `ARG`s settled.
struct Plan {
    file: Dockerfile,
    globals: Variables,
}

impl Plan {
    fn new(text: &str, given: &Variables) -> Result<Self> {
        let mut plan = Self { file: parse::parse(text)?, globals: Variables::new() };
        for side in ["BUILD", "TARGET"] {
            let facts = [("PLATFORM", "linux/amd64"), ("OS", "linux"), ("ARCH", "amd64")];
            plan.globals.extend(facts.map(|(name, value)| (format!("{side}{name}"), value.into())));
        }
        for (name, default) in &plan.file.globals {
            let default = || default.as_deref().map(|default| plan.expand(default)).transpose();
            let value = given.get(name).map_or_else(default, |value| Ok(Some(value.clone())))?;
            set_variables(&mut plan.globals, value.map(|value| Ok((name.clone(), value))))?;
        }
        Ok(plan)
    }

    fn expand(&self, word: &str) -> Result<String> {
        let lookup = |name: &str| self.globals.get(name).cloned();
        Ok(expand(word, Syntax::Word(self.file.escape), &lookup)?)
    }

    /// What stage `index` starts from. Only an earlier stage hides an image of the same name.
    fn base(&self, index: usize) -> Result<Origin> {
        let stage = &self.file.stages[index];
        let platform = stage.platform.as_deref().map(|word| self.expand(word)).transpose()?;
        if let Some(platform) = platform.filter(|platform| !is_own_platform(platform)) {
            return Err(crate::error::ManifestError::Platform(platform).into());
        }
        let name = self.expand(&stage.from)?;
        if name.is_empty() {
            let problem = format!("FROM {} names no image; set its ARG", stage.from);
            return Err(Error::Invalid(problem));
        }
        let earlier = self.file.find(&name).filter(|&found| found < index);
        Ok(earlier.map_or(Origin::Image(name), Origin::Stage))
    }

    /// What a `COPY --from` in stage `index` reads.
    fn source(&self, index: usize, word: &str) -> Result<Origin> {
        let name = self.expand(word)?;
        match name.parse().ok().or_else(|| self.file.find(&name)) {
            Some(found) if found < index => Ok(Origin::Stage(found)),
            Some(_) => Err(Error::Invalid(format!("--from={name} is not an earlier stage"))),
            None => Ok(Origin::Image(name)),
        }
    }

    /// The stages that `target` depends on, and then itself.
    fn needed(&self, target: Option<&str>) -> Result<BTreeSet<usize>> {
        let missing = |name| Error::Invalid(format!("the Dockerfile has no stage called {name}"));
        let last = match target {
            Some(name) => self.file.find(name).ok_or_else(|| missing(name))?,
            None => self.file.stages.len() - 1,
        };
        self.with_dependencies([last].into())
    }

    fn with_dependencies(&self, mut needed: BTreeSet<usize>) -> Result<BTreeSet<usize>> {
        for index in (0..self.file.stages.len()).rev() {
            if needed.contains(&index) {
                if let Origin::Stage(earlier) = self.base(index)? {
                    needed.insert(earlier);
                }
                needed.extend(self.copied_stages(index, &self.file.stages[index].instructions)?);
            }
        }
        Ok(needed)
    }

    /// The stages that these instructions of stage `index` copy from.
    fn copied_stages(
        &self,
        index: usize,
        instructions: &[(String, Instruction)],
    ) -> Result<BTreeSet<usize>> {
        let mut stages = BTreeSet::new();
        for (_, instruction) in instructions {
            let origins = match instruction {
                Instruction::Copy(Copy { from: Some(from), .. }) => vec![from],
                Instruction::Run(.., mounts) => {
                    mounts.iter().filter_map(mounts::Mount::origin).collect()
                }
                _ => continue,
            };
            for from in origins {
                if let Origin::Stage(earlier) = self.source(index, from)? {
                    stages.insert(earlier);
                }
            }
        }
        Ok(stages)
    }
}

pub(crate) async fn build(
    draft: &mut DraftDisk<'_>,
    given: &crate::Dockerfile,
    mut context: Arc<Tarball>,
    local: &LocalImages,
) -> Result<(), BuildError> {
    let plan = Plan::new(&given.text, &given.args)?;
    let needed = plan.needed(given.target.as_deref())?;
    if let Some(rules) = given.ignore.clone() {
        context = blocking(move || without_ignored(&context, &rules)).await?;
    }
    let mut other = DraftDisk::new(draft.job, &draft.job.slots[1]);
    other.force = draft.force;
    let finished = BTreeMap::new();
    let mut state =
        BuildState { plan: &plan, given, local, context, finished, other, has_staged: false };
    build_stages(draft, &mut state, needed).await?;
    if state.has_staged {
        draft.job.step(draft.enter_finalize(), draft.erase(mounts::STAGING).boxed()).await?;
    }
    Ok(())
}

fn without_ignored(context: &Tarball, rules: &str) -> Result<Arc<Tarball>> {
    if rules.len() > MAX_IGNORE_BYTES {
        return Err(Error::Invalid(format!(".dockerignore is over {MAX_IGNORE_BYTES} bytes")));
    }
    let ignored = Patterns::of_ignore_file(rules)
        .map_err(|why| Error::Invalid(format!(".dockerignore, {why}")))?;
    Ok(Arc::new(context.select(
        Path::new(""),
        |path| !ignored.matches(path),
        &mut IndexSize::default(),
    )?))
}

async fn build_stages<'a>(
    draft: &mut DraftDisk<'a>,
    state: &mut BuildState<'_, 'a>,
    mut waiting: BTreeSet<usize>,
) -> Result<(), BuildError> {
    let (job, plan) = (draft.job, state.plan);
    let (mut number, mut previous) = (0, None);
    while let Some(&index) = waiting.first() {
        let base = plan.base(index)?;
        if previous.is_some_and(|previous| base != Origin::Stage(previous)) {
            // The last stage's VM is the likeliest to be copied from, so it is kept.
            std::mem::swap(draft, &mut state.other);
        }
        let mut scope = Scope::new(index);
        let place = draft.enter_base();
        match base {
            Origin::Stage(earlier) => (draft.built, scope.args) = state.finished[&earlier].clone(),
            Origin::Image(name) => {
                job.step(place, start(draft, &name, state.local).boxed()).await?
            }
        }
        let triggers = std::mem::take(&mut draft.built.config.on_build);
        let triggers = parse::parse_triggers(&triggers).map_err(Error::Invalid)?;
        // Only now is it known which stages the triggers copy from. Those come first.
        let copied = plan.with_dependencies(plan.copied_stages(index, &triggers)?)?;
        waiting.extend(copied.into_iter().filter(|stage| !state.finished.contains_key(stage)));
        if waiting.first() != Some(&index) {
            continue;
        }

        let left: usize = waiting.iter().map(|&it| plan.file.stages[it].instructions.len()).sum();
        let count = number + triggers.len() + left;
        if count > MAX_STEPS {
            let problem =
                format!("with those of ONBUILD, there are more than {MAX_STEPS} instructions");
            return Err(Error::Invalid(problem).into());
        }
        for (text, instruction) in triggers.iter().chain(&plan.file.stages[index].instructions) {
            number += 1;
            let place = draft.enter(number, count, text);
            job.step(place, scope.perform(draft, state, instruction).boxed()).await?;
        }
        state.finished.insert(index, (draft.built.clone(), scope.args));
        previous = waiting.pop_first();
    }
    Ok(())
}

/// Starts from an image, as a `FROM` does.
pub(crate) async fn start(
    draft: &mut DraftDisk<'_>,
    name: &str,
    local: &LocalImages,
) -> Result<()> {
    let start = open(draft, name, local).await?;
    draft.take_dockers_defaults(start);
    Ok(())
}

async fn open(draft: &mut DraftDisk<'_>, name: &str, local: &LocalImages) -> Result<Start> {
    if let Some(built) = crate::full_image_name(name).ok().and_then(|name| local.get(&name)) {
        draft.built = built.clone();
        return Ok(Start::Image);
    }
    if name == "scratch" {
        return draft.convert(Image::scratch()).await;
    }
    draft.start_from(&Source::Image { reference: name.into(), credentials: None }).await
}
