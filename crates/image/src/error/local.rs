//! What can be wrong with an archive, a Dockerfile or one of the host's programs.

use std::io;
use std::path::PathBuf;

#[derive(Debug, thiserror::Error)]
pub(crate) enum ArchiveError {
    #[error("cannot open {}: {cause}", path.display())]
    Open { path: PathBuf, cause: io::Error },
    #[error("the archive is damaged, or is not a tar: {0}")]
    Damaged(io::Error),
    #[error("cannot pass the archive on: {0}")]
    Output(io::Error),
    #[error("it unpacks to more than {} GiB (the node's image.max_unpacked_gb)", .0 >> 30)]
    TooLarge(u64),
    #[error("refused as a decompression bomb: {packed} bytes unpack to more than {most}")]
    Bomb { packed: u64, most: u64 },
    #[error("the archive's entry {0:?} has a '..' in its path")]
    Escapes(PathBuf),
    #[error("the archive's entry {path:?} {problem}")]
    Entry { path: PathBuf, problem: &'static str },
    #[error("the archive has over {entries} entries or {} MiB of names", .bytes >> 20)]
    TooManyEntries { entries: usize, bytes: usize },
    #[error("wrong digest: expected {expected}, but the content has {actual}")]
    Digest { expected: String, actual: String },
}

#[derive(Debug, thiserror::Error)]
#[error("Dockerfile, line {line}: {problem}")]
pub(crate) struct SyntaxError {
    pub(crate) line: usize,
    pub(crate) problem: String,
}

#[derive(Debug, thiserror::Error)]
pub(crate) enum ToolError {
    #[error("the host has no {0}; `ortet doctor` names the package to install")]
    Missing(String),
    #[error("{program} failed: {message}")]
    Failed { program: String, message: String },
}

#[derive(Debug, thiserror::Error)]
pub(crate) enum BootstrapError {
    #[error("the host has no {0}")]
    NoProgram(String),
    #[error("the host's apt lists no mirror of Debian or Ubuntu (has `apt-get update` been run?)")]
    NoMirror,
    #[error("cannot use {}: {cause}", path.display())]
    File { path: PathBuf, cause: io::Error },
}

impl BootstrapError {
    pub(crate) fn is_unsuitable_host(&self) -> bool {
        matches!(self, Self::NoProgram(_) | Self::NoMirror)
    }
}
