//! The ways to name an image.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};

#[derive(Debug, PartialEq)]
pub enum Source {
    /// `name[:tag][@digest]`
    Registry(String),
    /// An OCI layout's folder or an archive, and which of its images to take.
    Local { path: PathBuf, tag: Option<String> },
}

impl Source {
    pub fn parse(text: &str) -> Result<Self> {
        let Some((scheme @ ("oci" | "oci-archive" | "docker-archive"), rest)) =
            text.split_once(':')
        else {
            ensure!(
                !text.starts_with(['.', '/']),
                "{text} is a path; put oci:, oci-archive: or docker-archive: before it"
            );
            return Ok(Self::Registry(text.strip_prefix("docker://").unwrap_or(text).to_owned()));
        };
        // Both a path and a tag may hold colons, so the longest path that exists wins.
        let tagged =
            rest.rmatch_indices(':').map(|(at, _)| (&rest[..at], Some(rest[at + 1..].to_owned())));
        let (path, tag) = std::iter::once((rest, None))
            .chain(tagged)
            .find(|(path, _)| Path::new(path).exists())
            .with_context(|| format!("{rest} does not exist"))?;
        let path = PathBuf::from(path);
        if scheme == "oci" {
            ensure!(
                path.join("index.json").is_file(),
                "{} is not an OCI layout, as it has no index.json; for a tar, use oci-archive:",
                path.display()
            );
        } else {
            ensure!(
                path.is_file(),
                "{} is not a file; for an OCI layout's folder, use oci:",
                path.display()
            );
        }
        Ok(Self::Local { path, tag })
    }

    /// The image's own name and tag, as far as a template can have them.
    pub fn template_name(&self) -> String {
        let clean = |text: &str, extra: char| -> String {
            let keep =
                |c: char| if c.is_ascii_alphanumeric() || c == '_' || c == extra { c } else { '-' };
            text.to_lowercase().chars().map(keep).collect()
        };
        match self {
            Self::Registry(image) => {
                let named = image.split('@').next().unwrap_or_default();
                let last = named.rsplit('/').next().unwrap_or_default();
                match last.split_once(':').unwrap_or((last, "latest")) {
                    (name, "latest") => clean(name, '-'),
                    (name, tag) => format!("{}:{}", clean(name, '-'), clean(tag, '.')),
                }
            }
            Self::Local { path, .. } => {
                let path = path.canonicalize().unwrap_or_else(|_| path.clone());
                clean(&path.file_prefix().unwrap_or_default().to_string_lossy(), '-')
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_template_is_named_after_its_image() {
        let name = |text| Source::parse(text).unwrap().template_name();
        assert_eq!(name("ubuntu:24.04"), "ubuntu:24.04");
        assert_eq!(name("localhost:5000/swe/sweb.eval.x86_64:latest"), "sweb-eval-x86_64");
        assert_eq!(name("ghcr.io/a/b@sha256:00"), "b");
    }

    #[test]
    fn a_path_and_a_tag_may_both_hold_colons() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("a:b.tar");
        std::fs::write(&path, "").unwrap();
        let source = Source::parse(&format!("docker-archive:{}:repo:v1", path.display())).unwrap();
        assert_eq!(source.template_name(), "a-b");
        assert_eq!(source, Source::Local { path, tag: Some("repo:v1".into()) });
    }
}
