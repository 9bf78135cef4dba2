//! What a build is asked to make, and what it gives back.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::path::PathBuf;

use ortet_store::Stack;
use serde::Serialize;

/// What an image says about the commands that run in it.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct ImageConfig {
    /// Variables of every command.
    pub env: BTreeMap<String, String>,
    /// A name, `uid`, `name:group` or `uid:gid`. Without one, commands run as root.
    pub user: Option<String>,
    /// Where commands start. Without one they start in the user's home.
    pub workdir: Option<String>,
    /// The image's `ENTRYPOINT`. It is recorded, not run.
    pub entrypoint: Vec<String>,
    /// The image's `CMD`. It is recorded, not run.
    pub cmd: Vec<String>,
    /// Exposed ports, such as `80/tcp`.
    pub ports: BTreeSet<String>,
    /// Paths declared as volumes. They are plain folders of the disk.
    pub volumes: BTreeSet<String>,
    /// The image's labels.
    pub labels: BTreeMap<String, String>,
    /// What runs the shell form of a Dockerfile's `RUN`. Empty means `/bin/sh -c`.
    pub shell: Vec<String>,
    /// The `ONBUILD` instructions, which a Dockerfile runs first when it builds on the image.
    pub on_build: Vec<String>,
}

/// A root disk with its defaults.
#[derive(Clone, Default)]
pub struct Built {
    /// An ext4 filesystem that fills the stack's size exactly.
    pub disk: Stack,
    /// The defaults of its commands.
    pub config: ImageConfig,
    /// Whether no untrusted code could ever write it block by block, so that a host may mount it.
    pub trusted: bool,
}

/// A registry login.
#[derive(Clone, PartialEq, Eq, Hash)]
pub struct Credentials {
    /// The account's name.
    pub username: String,
    /// Its password or access token.
    pub password: String,
}

impl fmt::Debug for Credentials {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut shown = formatter.debug_struct("Credentials");
        shown.field("username", &self.username).finish_non_exhaustive()
    }
}

/// Where a build starts.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Source {
    /// In [`Recipe::Pull`], makes the disk of `base`. In [`Recipe::Steps`], starts from that template.
    Base,
    /// An image in a registry. `e2bdev/base` means the template `base`.
    Image {
        /// `name[:tag][@digest]`.
        reference: String,
        /// The login that came with the request.
        credentials: Option<Credentials>,
    },
    /// An OCI layout or the output of `docker save`, as a tar that may be compressed.
    Archive {
        /// The uploaded file.
        path: PathBuf,
        /// Which image to take, if it holds several.
        tag: Option<String>,
    },
    /// Another template, by name.
    Template(String),
}

/// One step of an E2B template build.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Step {
    /// `RUN`, `COPY`, `ADD`, `ENV`, `ARG`, `WORKDIR` or `USER`.
    pub kind: String,
    /// Its arguments, as E2B's SDKs send them.
    pub args: Vec<String>,
    /// The upload of a `COPY`: a tar that may be compressed.
    pub files: Option<PathBuf>,
    /// The client's name for that upload. The step cache goes by the content instead.
    pub files_hash: Option<String>,
    /// Whether this step and all after it run even if they are cached.
    pub force: bool,
}

/// How to make a disk.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Recipe {
    /// An image as it is, with Docker's defaults: root, in `/`.
    Pull(Source),
    /// An E2B build, with E2B's defaults: `user`, in its home.
    Steps {
        /// What it starts from.
        from: Source,
        /// The steps in order.
        steps: Vec<Step>,
        /// Whether cached steps run again.
        force: bool,
    },
    /// A Docker build, with Docker's defaults.
    Dockerfile {
        /// The Dockerfile.
        text: String,
        /// A tar that may be compressed, with `.dockerignore` already applied.
        context: PathBuf,
        /// Values for its `ARG`s.
        args: BTreeMap<String, String>,
        /// The stage to build; else the last.
        target: Option<String>,
        /// Whether cached steps run again.
        force: bool,
    },
}

/// How large a finished disk is. Disks are thin, so unused space costs nothing.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize)]
pub struct DiskSize {
    /// The exact size in bytes. A filesystem never shrinks, so one that is larger is an error.
    pub total: Option<u64>,
    /// Without `total`, how many bytes must be free.
    pub min_free: u64,
}

impl Default for DiskSize {
    fn default() -> Self {
        Self { total: None, min_free: 10 << 30 }
    }
}
