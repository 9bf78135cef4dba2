//! The flags of `COPY` that change what it takes from a source: `--parents`, `--exclude`, and a
//! `--chmod` that is not a number.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use ortet_util::patterns::{Pattern, Patterns};
use serde::Serialize;

use super::{Part, has_wildcard};
use crate::archive::{IndexSize, Member, Tarball};
use crate::error::{Error, Result};
use crate::mode::ModeChanges;
use crate::oci::absolute;

const MAX_PATTERNS: usize = 256;
const MAX_PATTERN_BYTES: usize = 1024;

#[derive(Clone, Default, Serialize)]
pub(crate) struct Filter {
    /// Patterns for what is left out of a folder.
    pub(crate) exclude: Vec<String>,
    pub(crate) mode: Option<ModeChanges>,
    /// Whether each source keeps its path.
    pub(crate) parents: bool,
}

fn patterns(texts: &[String]) -> Result<Patterns> {
    if texts.len() > MAX_PATTERNS || texts.iter().any(|text| text.len() > MAX_PATTERN_BYTES) {
        let limit = format!("{MAX_PATTERNS} patterns of {MAX_PATTERN_BYTES} bytes each");
        return Err(Error::Invalid(format!("a copy can have {limit}")));
    }
    let parse = |text: &String| {
        Pattern::parse(text).map_err(|why| Error::Invalid(format!("{text:?}: {why}")))
    };
    texts.iter().map(parse).collect::<Result<_>>().map(Patterns)
}

impl Filter {
    /// As in Docker, a source that is a file is never excluded, and an archive is left as it is.
    pub(crate) fn apply(&self, mut parts: Vec<Part>) -> Result<Vec<Part>> {
        if self.exclude.is_empty() && self.mode.is_none() {
            return Ok(parts);
        }
        let excluded = patterns(&self.exclude)?;
        let change_mode = |member: &mut Member| {
            if let Some(changes) = &self.mode {
                member.mode = changes.apply(member.mode, member.is_folder());
            }
        };
        let mut size = IndexSize::default();
        for part in &mut parts {
            match part {
                Part::File(_, member) => change_mode(member),
                Part::Folder(tar, folder) => {
                    let mut kept = tar.select(folder, |path| !excluded.matches(path), &mut size)?;
                    kept.members_mut().for_each(change_mode);
                    *part = Part::Folder(Arc::new(kept), PathBuf::new());
                }
                Part::Archive(_) => {}
            }
        }
        Ok(parts)
    }

    /// What `sources` name in the context under `--parents`: the path of each is kept, from a `/./`
    /// on if it has one.
    pub(crate) fn with_parents(
        &self,
        context: &Arc<Tarball>,
        sources: &[String],
    ) -> Result<Vec<Part>> {
        let (excluded, mut size, mut parts) =
            (patterns(&self.exclude)?, IndexSize::default(), Vec::new());
        for source in sources {
            if !has_wildcard(source) {
                Part::in_context(context, source)?;
            }
            let (start, rest) = source.split_once("/./").unwrap_or(("/", source));
            let rest = absolute("/", rest);
            // A `!` is a plain character here, and an empty pattern would match nothing.
            let wanted = patterns(&[if rest == "/" { "*".into() } else { rest }])?;
            let keep = |path: &Path| wanted.matches(path) && !excluded.matches(path);
            for part in Part::in_context(context, start)? {
                if let Part::Folder(tar, folder) = part {
                    let kept = tar.select(&folder, keep, &mut size)?;
                    parts.push(Part::Folder(Arc::new(kept), PathBuf::new()));
                }
            }
        }
        Ok(parts)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::{index, tar};

    const FILES: [&str; 5] = ["a/b/c/x.py", "a/b/c/x.md", "a/b2/c/y.py", "a/z.py", "top.md"];

    fn copied(source: &str, parents: bool, exclude: &[&str]) -> Result<String> {
        let context = index(&tar(&FILES)).unwrap();
        let filter = Filter {
            exclude: exclude.iter().map(|it| it.to_string()).collect(),
            mode: None,
            parents,
        };
        let parts = match parents {
            true => filter.with_parents(&context, &[source.into()])?,
            false => Part::in_context(&context, source)?,
        };
        let names = filter.apply(parts)?.into_iter().flat_map(|part| match part {
            Part::Folder(tar, at) => tar.under(&at).map(|(name, _)| name.to_owned()).collect(),
            Part::File(name, _) => vec![name],
            Part::Archive(_) => unreachable!(),
        });
        Ok(Vec::from_iter(names.map(|name| name.display().to_string())).join(" "))
    }

    #[test]
    fn exclusions_start_at_the_source_folder() {
        for (source, exclude, expected) in [
            (".", &["*.md", "a/b"][..], "a/b2/c/y.py a/z.py"),
            (".", &["**/*.py"], "a/b/c/x.md top.md"),
            ("a", &["*", "!b2"], "b2/c/y.py"),
            ("a/b*", &["c/*.md"], "c/x.py c/y.py"),
            ("*.md", &["*.md"], "top.md"),
        ] {
            assert_eq!(copied(source, false, exclude).unwrap(), expected, "{source} {exclude:?}");
        }
        assert!(
            copied(".", false, &["[a"]).unwrap_err().to_string().contains("not a valid pattern")
        );
    }

    #[test]
    fn many_copies_of_one_folder_cannot_fill_the_memory() {
        let names = Vec::from_iter((0..1001).map(|number| number.to_string()));
        let context = index(&tar(&Vec::from_iter(names.iter().map(String::as_str)))).unwrap();
        let filter = Filter { mode: Some(ModeChanges::parse("+x").unwrap()), ..Filter::default() };
        let refused =
            filter.apply(vec![Part::Folder(context, PathBuf::new()); 1000]).err().unwrap();
        assert!(refused.to_string().contains("1000000"), "{refused}");
    }

    #[test]
    fn parents_are_kept_from_the_root_or_from_the_dot() {
        for (source, expected) in [
            ("./a/b/c/x.py", "a/b/c/x.py"),
            ("/a/b/c/.", "a/b/c/x.md a/b/c/x.py"),
            ("a/./b2", "b2/c/y.py"),
            ("a/./*/c/*.py", "b/c/x.py b2/c/y.py"),
            ("a/b*/./**/*.py", "c/x.py c/y.py"),
            ("**/*.md", "a/b/c/x.md top.md"),
            ("a/./none*", ""),
            (".", "a/b/c/x.md a/b/c/x.py a/b2/c/y.py a/z.py top.md"),
        ] {
            assert_eq!(copied(source, true, &[]).unwrap(), expected, "{source}");
        }
        assert_eq!(copied("a", true, &["a/b*"]).unwrap(), "a/z.py");
        assert!(copied("a/none", true, &[]).is_err());
    }
}
