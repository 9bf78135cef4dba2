//! `COPY` and `ADD`: picks files out of a tar or another stage, and puts them on the disk.

mod export;
mod filter;

use std::collections::BTreeSet;
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::UNIX_EPOCH;

use glob::Pattern;
use ortet_agent_client::{Agent, CopyIn};
use ortet_util::Hashing;
use serde::Serialize;
use serde_json::json;

use self::export::{export, export_with_parents};
pub(crate) use self::filter::Filter;
use crate::archive::{Blob, Member, Tarball, feed, holds_tar, unpack, write_members};
use crate::draft::{DraftDisk, PendingStep};
use crate::error::ArchiveError;
use crate::error::blocking;
use crate::error::{Error, Result};
use crate::guest;
use crate::job::Job;
use crate::oci::absolute;

/// One source of a copy.
#[derive(Clone)]
pub(crate) enum Part {
    /// Anything but a folder, with its name.
    File(PathBuf, Box<Member>),
    /// A folder of a tar, whose contents are merged into the destination.
    Folder(Arc<Tarball>, PathBuf),
    /// A tar that is unpacked there.
    Archive(Blob),
}

/// Where a copy goes, and as whose.
#[derive(Serialize)]
pub(crate) struct Target {
    /// It may be relative. A final `/` says that it is a folder.
    pub(crate) path: String,
    /// Without one, folders and files keep the owners that they have.
    pub(crate) owner: Option<String>,
    /// The same for what is unpacked from an archive.
    pub(crate) archive_owner: Option<String>,
    pub(crate) mode: Option<u32>,
    /// Whether folders that exist keep their owner and mode.
    pub(crate) keep_folders: bool,
}

impl Target {
    /// A path, for files that keep their modes. Without an owner they keep theirs too.
    pub(crate) fn plain(path: impl Into<String>, owner: Option<&str>) -> Self {
        let owner = owner.map(Into::into);
        Self { path: path.into(), owner, archive_owner: None, mode: None, keep_folders: false }
    }
}

impl Part {
    /// What is at exactly `path`, called as the last component of `name` is.
    pub(crate) fn at(tar: &Arc<Tarball>, path: &Path, name: &Path) -> Option<Self> {
        let is_root = path.as_os_str().is_empty();
        match tar.get(path) {
            Some(member) if !member.is_folder() && !is_root => {
                Some(Self::File(name.file_name()?.into(), Box::new(member.clone())))
            }
            None if !is_root && tar.under(path).next().is_none() => None,
            _ => Some(Self::Folder(tar.clone(), path.into())),
        }
    }

    /// What a Dockerfile's `source` names in its context. Links are followed within the context.
    pub(crate) fn in_context(context: &Arc<Tarball>, source: &str) -> Result<Vec<Self>> {
        let mut paths = vec![PathBuf::new()];
        for component in components(source) {
            let Some(pattern) = wildcard(&component)? else {
                paths.iter_mut().for_each(|path| path.push(&component));
                continue;
            };
            let mut matches = BTreeSet::new();
            for path in &paths {
                let Some(folder) = context.resolve(path) else { continue };
                let names = context.under(&folder).filter_map(|(below, _)| below.iter().next());
                let names = names.filter(|name| pattern.matches(&name.to_string_lossy()));
                matches.extend(names.map(|name| path.join(name)));
            }
            paths = Vec::from_iter(matches);
        }
        let found =
            paths.iter().filter_map(|path| Self::at(context, &context.resolve(path)?, path));
        match Vec::from_iter(found) {
            parts if parts.is_empty() && !has_wildcard(source) => Err(Error::Invalid(format!(
                "{source:?} is not in the build context (is it in .dockerignore?)"
            ))),
            parts => Ok(parts),
        }
    }

    /// A file that the build has written itself.
    pub(crate) fn written(job: &Job, name: &str, content: &[u8]) -> Result<Self> {
        let mut file = job.scratch_file()?;
        file.write_all(content)?;
        let now = UNIX_EPOCH.elapsed().unwrap_or_default().as_secs();
        Ok(Self::File(name.into(), Box::new(Member::file(Blob::whole(file)?, now))))
    }

    /// As `ADD` takes it: a file that holds a tar stands for that tar's contents.
    pub(crate) fn unpacked(self) -> Self {
        let Self::File(_, member) = &self else { return self };
        member.blob().filter(|blob| holds_tar(blob)).cloned().map_or(self, Self::Archive)
    }

    fn fingerprint(&self, output: &mut dyn Write) -> io::Result<()> {
        let mut add = |kind: &str, name: &Path, member: &Member| {
            write!(output, "{kind} {name:?} ")?;
            member.fingerprint(output)
        };
        match self {
            Self::File(name, member) => add("file", name, member),
            Self::Archive(blob) => add("archive", Path::new(""), &Member::file(blob.clone(), 0)),
            Self::Folder(tar, path) => {
                tar.under(path).try_for_each(|(name, member)| add("in", name, member))?;
                write!(output, "end of folder")
            }
        }
    }
}

pub(crate) fn has_wildcard(path: &str) -> bool {
    path.contains(['*', '?', '['])
}

fn components(source: &str) -> Vec<String> {
    absolute("/", source).split('/').filter(|part| !part.is_empty()).map(Into::into).collect()
}

/// One component of a path as Go's `filepath.Match` reads it, unless it is plain.
fn wildcard(component: &str) -> Result<Option<Pattern>> {
    if !has_wildcard(component) {
        return Ok(None);
    }
    let mut pattern = component.replace("[^", "[!");
    while pattern.contains("**") {
        pattern = pattern.replace("**", "*");
    }
    let invalid = |error| Error::Invalid(format!("{component:?} is not a valid pattern: {error}"));
    Pattern::new(&pattern).map(Some).map_err(invalid)
}

impl DraftDisk<'_> {
    /// Copies files that are at hand. It is cached by their content.
    pub(crate) async fn copy(&mut self, parts: Vec<Part>, target: &Target) -> Result<()> {
        let hashed = parts.clone();
        let content = blocking(move || {
            let mut hasher = Hashing::new(io::sink());
            let outcome = hashed.iter().try_for_each(|part| part.fingerprint(&mut hasher));
            outcome.map(|()| hasher.finish().0.to_string()).map_err(ArchiveError::Damaged)
        });
        if let Some(work) = self.begin(json!(["copy", content.await?, target])).await? {
            self.finish_copy(work, parts, target).await?;
        }
        Ok(())
    }

    /// Copies from the disk of `stage`. It is cached by that disk's identity.
    pub(crate) async fn copy_from(
        &mut self,
        stage: &DraftDisk<'_>,
        sources: &[String],
        filter: Filter,
        target: &Target,
    ) -> Result<()> {
        let inputs = json!(["copy from", stage.layer_ids(), sources, filter, target]);
        if let Some(work) = self.begin(inputs).await? {
            let agent = stage.agent().await?;
            let parts = match filter.parents {
                true => export_with_parents(self.job, &agent, sources, &filter).await?,
                false => export(self.job, &agent, sources).await?,
            };
            let parts = blocking(move || filter.apply(parts)).await?;
            self.finish_copy(work, parts, target).await?;
        }
        Ok(())
    }

    async fn finish_copy(
        &mut self,
        mut work: PendingStep,
        parts: Vec<Part>,
        to: &Target,
    ) -> Result<()> {
        while let Err(error) = self.put(&work.agent, parts.clone(), to).await {
            if !self.make_room_after(&error) {
                return Err(error);
            }
            work.agent = self.agent().await?;
        }
        self.finish(work).await
    }

    async fn put(&self, agent: &Agent, parts: Vec<Part>, target: &Target) -> Result<()> {
        let path = self.locate(agent, &target.path).await?;
        let names_folder = matches!(target.path.rsplit('/').next(), Some("" | "." | ".."));
        let renames = matches!(parts[..], [Part::File(..)])
            && !names_folder
            && !guest::is_folder(agent, &path).await?;
        let budget = self.job.budget();
        for mut part in parts {
            let mut destination = path.clone();
            if let (true, Part::File(name, _)) = (renames, &mut part) {
                *name = path.rsplit('/').next().unwrap_or_default().into();
                destination = absolute(&path, "..");
            }
            let is_archive = matches!(part, Part::Archive(_));
            let owner = if is_archive { &target.archive_owner } else { &target.owner }.clone();
            let (mode, keep_folders) = (target.mode, target.keep_folders);
            let copy = CopyIn { destination, owner, mode, keep_folders };
            let budget = budget.clone();
            let produce = move |output: &mut dyn Write| match &part {
                Part::Archive(blob) => unpack(blob, &budget, output, drop),
                Part::File(name, member) => write_members([(&**name, &**member)], output),
                Part::Folder(tar, path) => write_members(tar.under(path), output),
            };
            feed(produce, |tar| agent.copy_in(tar, &copy)).await?;
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::{index, tar};

    fn picked(source: &str) -> Result<Vec<String>> {
        let entries = ["a.txt", ".b.txt", "c.md", "d/e/f.txt", "ln -> d/e", "host -> /etc/passwd"];
        let parts = Part::in_context(&index(&tar(&entries)).unwrap(), source)?;
        let name = |part: Part| match part {
            Part::File(name, _) => name.display().to_string(),
            Part::Folder(_, path) => format!("{}/", path.display()),
            Part::Archive(_) => unreachable!(),
        };
        Ok(parts.into_iter().map(name).collect())
    }

    #[test]
    fn sources_are_matched_and_followed_within_the_context() {
        for (source, expected) in [
            (".", &["/"][..]),
            ("*.txt", &[".b.txt", "a.txt"]),
            ("[^a].*", &["c.md"]),
            ("../../a.txt", &["a.txt"]),
            ("ln", &["d/e/"]),
            ("l?/*", &["f.txt"]),
            ("*.none", &[]),
        ] {
            assert_eq!(picked(source).unwrap(), expected, "{source}");
        }
        assert!(picked("host").unwrap_err().to_string().contains("is not in the build context"));
    }

    #[test]
    fn a_copy_is_keyed_by_names_and_content() {
        let key = |entries: &[&str]| {
            let mut hasher = Hashing::new(io::sink());
            Part::Folder(index(&tar(entries)).unwrap(), "d".into())
                .fingerprint(&mut hasher)
                .unwrap();
            hasher.finish().0
        };
        assert_eq!(key(&["d/a", "d/b"]), key(&["d/b", "elsewhere", "d/a"]));
        assert_ne!(key(&["d/a"]), key(&["d/b"]));
        assert_ne!(key(&["x", "d/a => x"]), key(&["y", "d/a => y"]));
        assert_ne!(key(&["d/a -> x"]), key(&["d/a -> y"]));
    }
}
