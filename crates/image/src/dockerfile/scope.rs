//! What a Dockerfile's instructions can refer to: the context, earlier stages and variables.

use std::collections::BTreeMap;
use std::sync::Arc;

use super::{LocalImages, Origin, Plan, Variables, open};
use crate::archive::Tarball;
use crate::command::set_variables;
use crate::draft::DraftDisk;
use crate::error::Result;
use crate::expand::{Syntax, expand};
use crate::{Built, Dockerfile};

/// What the stages of one build have in common.
pub(super) struct BuildState<'p, 'a> {
    pub(super) plan: &'p Plan,
    pub(super) given: &'p Dockerfile,
    pub(super) local: &'p LocalImages,
    pub(super) context: Arc<Tarball>,
    /// Each finished stage, with the `ARG`s that a stage built on it inherits.
    pub(super) finished: BTreeMap<usize, (Built, Variables)>,
    /// Where `COPY --from` reads.
    pub(super) other: DraftDisk<'a>,
    /// Whether a mount has put anything on the disk.
    pub(super) has_staged: bool,
}

impl<'a> BuildState<'_, 'a> {
    /// The disk that a `from` in stage `index` names. Its log lines belong to `step`.
    pub(super) async fn open(
        &mut self,
        index: usize,
        from: &str,
        step: &str,
    ) -> Result<&DraftDisk<'a>> {
        self.other.step = step.into();
        match self.plan.source(index, from)? {
            Origin::Stage(earlier) => self.other.built = self.finished[&earlier].0.clone(),
            Origin::Image(name) => drop(open(&mut self.other, &name, self.local).await?),
        }
        Ok(&self.other)
    }
}

/// The variables as they were before an instruction.
pub(super) struct Expansion {
    pub(super) variables: Variables,
    pub(super) escape: char,
}

impl Expansion {
    pub(super) fn of(&self, text: &str, syntax: Syntax) -> Result<String> {
        Ok(expand(text, syntax, &|name| self.variables.get(name).cloned())?)
    }

    pub(super) fn word(&self, word: &str) -> Result<String> {
        self.of(word, Syntax::Word(self.escape))
    }

    pub(super) fn pairs(&self, pairs: &[(String, String)], into: &mut Variables) -> Result<()> {
        let pairs = pairs.iter().map(|(name, value)| Ok((self.word(name)?, self.word(value)?)));
        set_variables(into, pairs)
    }

    /// A flag's value, unless it is absent or empty.
    pub(super) fn flag(&self, value: Option<&String>) -> Result<Option<String>> {
        Ok(value.map(|value| self.word(value)).transpose()?.filter(|value| !value.is_empty()))
    }
}
