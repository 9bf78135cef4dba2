//! What a build is asked to make, and what it gives back.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::path::PathBuf;

use ortet_store::Stack;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use crate::{Credentials, Logins};

/// What an image says about the commands that run in it.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct ImageConfig {
    /// Variables of every command.
    pub env: BTreeMap<String, String>,
    /// A name, `uid`, `name:group` or `uid:gid`. Without one, commands run as root.
    pub user: Option<String>,
    /// Where commands start. Without one they start in the user's home.
    pub workdir: Option<String>,
    /// The image's `ENTRYPOINT`, which runs only with [`Init::Entrypoint`].
    pub entrypoint: Vec<String>,
    /// The image's `CMD`: the entrypoint's arguments, or else the program to run.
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
    /// The image's `HEALTHCHECK`.
    pub healthcheck: Option<Healthcheck>,
    /// The image's `STOPSIGNAL`, which only a Compose service uses.
    pub stop_signal: Option<String>,
    /// What starts whenever the disk boots.
    pub init: Init,
    /// With [`Init::Entrypoint`], further variables for the entrypoint. They are no part of the image.
    pub init_env: BTreeMap<String, String>,
    /// With [`Init::Compose`], the service that commands go to. Without one they go to the guest.
    pub main_service: Option<String>,
}

/// What starts whenever a disk boots.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub enum Init {
    /// Nothing.
    #[default]
    None,
    /// The image's `ENTRYPOINT` and `CMD`.
    Entrypoint,
    /// The image's systemd.
    Systemd,
    /// Docker's daemon.
    Docker,
    /// Docker's daemon, and then the project that [`COMPOSE_UP`](crate::COMPOSE_UP) starts.
    Compose,
}

/// How to tell that an image's program is ready. Times are in nanoseconds, and 0 means Docker's
/// default. It serializes as in an image's config.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, rename_all = "PascalCase")]
pub struct Healthcheck {
    /// `CMD` and a program with its arguments, `CMD-SHELL` and a text, or `NONE`.
    pub test: Vec<String>,
    /// The time between two checks.
    pub interval: u64,
    /// How long one check may take.
    pub timeout: u64,
    /// How long failures do not count at first.
    pub start_period: u64,
    /// The time between two checks in that period.
    pub start_interval: u64,
    /// How many failures in a row make it unhealthy.
    pub retries: u32,
}

impl ImageConfig {
    /// The command of its health check, if it has one.
    pub fn health_command(&self) -> Option<Vec<String>> {
        match self.healthcheck.as_ref()?.test.split_first()? {
            (form, argv) if form == "CMD" => Some(argv.to_vec()),
            (form, [text]) if form == "CMD-SHELL" => Some(self.in_shell(text)),
            _ => None,
        }
    }

    /// The config of an OCI image whose layers have these digests when they are not compressed.
    pub(crate) fn to_oci(&self, diff_ids: Value) -> String {
        fn set<'a>(names: impl IntoIterator<Item = &'a String>) -> Value {
            names.into_iter().map(|name| (name.clone(), json!({}))).collect()
        }
        let config = json!({
            "Env": Vec::from_iter(self.env.iter().map(|(name, value)| format!("{name}={value}"))),
            "User": self.user,
            "WorkingDir": self.workdir,
            "Entrypoint": self.entrypoint,
            "Cmd": self.cmd,
            "Shell": self.shell,
            "OnBuild": self.on_build,
            "Healthcheck": self.healthcheck,
            "StopSignal": self.stop_signal,
            "ExposedPorts": set(&self.ports),
            "Volumes": set(&self.volumes),
            "Labels": self.labels,
        });
        let rootfs = json!({"type": "layers", "diff_ids": diff_ids});
        json!({"architecture": "amd64", "os": "linux", "config": config, "rootfs": rootfs})
            .to_string()
    }

    /// The command that has the image's shell run `text`.
    pub(crate) fn in_shell(&self, text: &str) -> Vec<String> {
        match self.shell.is_empty() {
            true => ["/bin/sh", "-c", text].map(Into::into).into(),
            false => self.shell.iter().cloned().chain([text.into()]).collect(),
        }
    }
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
    /// Further disks, each with the path at which it is mounted read-only.
    pub drives: Vec<(String, Stack)>,
}

/// The values of a Dockerfile's `RUN --mount=type=secret`, by id. `Debug` does not show them.
#[derive(Clone, Default, PartialEq, Eq, Hash)]
pub struct Secrets(pub BTreeMap<String, Vec<u8>>);

impl fmt::Debug for Secrets {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.debug_set().entries(self.0.keys()).finish()
    }
}

/// A Dockerfile, and all that a build of it is given but its context.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Dockerfile {
    /// The file's content.
    pub text: String,
    /// The content of a `.dockerignore` that is yet to be applied to the context.
    pub ignore: Option<String>,
    /// Values for its `ARG`s.
    pub args: BTreeMap<String, String>,
    /// The stage to build; else the last.
    pub target: Option<String>,
    /// Values for its secret mounts.
    pub secrets: Secrets,
}

/// A Compose project, but for its files.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Project {
    /// The paths of its compose files in the context. Later ones override earlier ones.
    pub files: Vec<String>,
    /// The variables that those files see.
    pub env: BTreeMap<String, String>,
    /// The service that commands go to, if the project is not to decide.
    pub service: Option<String>,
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
        file: Dockerfile,
        /// A tar that may be compressed.
        context: PathBuf,
        /// For the images that it names.
        logins: Logins,
        /// Whether cached steps run again.
        force: bool,
    },
    /// The disk of the template `docker`.
    Docker,
    /// The disk of the template `code-interpreter-v1`.
    Interpreter,
    /// The template `docker` with a Compose project, and with a disk for each image of its services.
    Compose {
        /// The project.
        project: Project,
        /// A tar of its folder, which may be compressed.
        context: PathBuf,
        /// For the images that it and its Dockerfiles name.
        logins: Logins,
        /// Whether cached steps run again.
        force: bool,
    },
    /// A disk that has these files and no others. It is only mounted, and never booted.
    Dataset(DatasetSource),
}

/// What a dataset is made from.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum DatasetSource {
    /// The files of a tar.
    Files {
        /// The upload, which may be compressed.
        path: PathBuf,
        /// The uid and gid that every file gets.
        owner: (u32, u32),
    },
    /// The files of an image, in a registry or in an archive, with their own owners.
    Image(Source),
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
