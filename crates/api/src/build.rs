//! Building a template: ask for a build, upload its files, start it, follow its status.

use std::collections::BTreeMap;
use std::fmt;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use uuid::Uuid;

use crate::{LogLevel, Runtime};

/// A password or token, which `Debug` does not show.
#[derive(Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
pub struct Secret(pub String);

impl fmt::Debug for Secret {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("<secret>")
    }
}

/// The body of `POST /v3/templates`, which makes a build that waits to be started.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
#[serde(rename_all = "camelCase")]
pub struct NewBuild {
    /// The template, as `name[:tag]`. A known name keeps its id.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub name: Option<String>,
    /// An older word for `name`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub alias: Option<String>,
    /// Tags for the build; `default` if there are none here or in the name.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub tags: Option<Vec<String>>,
    /// vCPUs of sandboxes that ask for no other number.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub cpu_count: Option<u32>,
    /// RAM in MiB of sandboxes that ask for no other size.
    #[serde(rename = "memoryMB", skip_serializing_if = "Option::is_none")]
    pub memory_mb: Option<u32>,
    /// The least free space on the finished disk, in MiB.
    #[serde(rename = "minFreeDiskMb", skip_serializing_if = "Option::is_none")]
    pub min_free_disk_mb: Option<u64>,
    /// What it is built on, and what its sandboxes run on unless they ask for another. By default
    /// both are the node's choice.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub runtime: Option<Runtime>,
    /// The most vCPUs that its sandboxes may ask for. By default only the node limits them.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub max_cpu_count: Option<u32>,
    /// The most RAM in MiB that its sandboxes may ask for.
    #[serde(rename = "maxMemoryMB", skip_serializing_if = "Option::is_none")]
    pub max_memory_mb: Option<u32>,
}

/// The reply to `POST /v3/templates`.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
#[serde(rename_all = "camelCase")]
pub struct CreatedBuild {
    /// The template's id.
    #[serde(rename = "templateID")]
    pub template_id: String,
    /// The build's id.
    #[serde(rename = "buildID")]
    pub build_id: Uuid,
    /// Whether every team may use the template.
    pub public: bool,
    /// The template's names.
    pub names: Vec<String>,
    /// The build's tags.
    pub tags: Vec<String>,
    /// The template's names, without the team.
    pub aliases: Vec<String>,
}

/// The reply to `GET /templates/{id}/files/{hash}`.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
#[serde(rename_all = "camelCase")]
pub struct FileUpload {
    /// Whether the node already has this archive.
    pub present: bool,
    /// Where to `PUT` it. The URL is absolute and needs no key.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub url: Option<String>,
    /// Headers to send with it.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub headers: Option<BTreeMap<String, String>>,
}

/// The body of `POST /v2/templates/{id}/builds/{buildID}`.
///
/// It holds either E2B's recipe (`fromImage` or `fromTemplate`, and `steps`), or one of `pull`,
/// `archive`, `dockerfile` and `compose`, which take the user and working directory that Docker would.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
#[serde(rename_all = "camelCase")]
pub struct StartBuild {
    /// The image to start from.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub from_image: Option<String>,
    /// The template to start from.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub from_template: Option<String>,
    /// Credentials for `fromImage`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub from_image_registry: Option<RegistryLogin>,
    /// Credentials for the images that `dockerfile` or `compose` names. Each goes only to its registry.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub registry_logins: Option<Vec<NamedRegistryLogin>>,
    /// What to do to it.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub steps: Option<Vec<BuildStep>>,
    /// An image in a registry, to take as it is.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub pull: Option<RegistryImage>,
    /// An uploaded image, to take as it is.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub archive: Option<ArchiveSource>,
    /// For a dataset: an uploaded tar of its files. A dataset can be made from `pull` or `archive` too.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub files: Option<crate::FilesSource>,
    /// A Dockerfile and its uploaded context.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub dockerfile: Option<DockerfileSource>,
    /// A Compose project and its uploaded folder.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub compose: Option<ComposeSource>,
    /// The name of a template that ortet knows how to build: `docker` or `code-interpreter-v1`.
    /// It needs the admin key.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub ready_made: Option<String>,
    /// What starts whenever the template's disk boots. By default nothing does, unless the
    /// template that it is built from starts something.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub init: Option<Init>,
    /// With `init: entrypoint`, a command that only keeps a container alive, in place of the
    /// image's `CMD`. It is given to the `ENTRYPOINT`. If the image has none, nothing runs.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub keep_alive_cmd: Option<Vec<String>>,
    /// With `init: entrypoint`, further variables for the entrypoint and its health check.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub init_env: Option<BTreeMap<String, String>>,
    /// True bypasses the cache.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub force: Option<bool>,
    /// How the steps download: `direct` (the default), `cache`, `record:NAME` or `replay:NAME`.
    /// The template's sandboxes and its start command do not inherit it.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub downloads: Option<String>,
    /// The `downloads` of the team's sandboxes from this build, unless their create has its own.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub default_downloads: Option<String>,
    /// A command to leave running in the template's RAM snapshot.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub start_cmd: Option<String>,
    /// A command that is retried until it succeeds, before that snapshot is taken.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub ready_cmd: Option<String>,
}

/// What starts whenever a template's disk boots.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
#[serde(rename_all = "lowercase")]
pub enum Init {
    /// Nothing.
    None,
    /// The image's `ENTRYPOINT` and `CMD`.
    Entrypoint,
    /// The image's systemd.
    Systemd,
}

/// A Compose project and its uploaded folder.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
#[serde(rename_all = "camelCase")]
pub struct ComposeSource {
    /// The upload: a tar of the folder, gzipped or not. The guest has it at `/project`.
    pub files_hash: String,
    /// The paths of the compose files in that folder. Later ones override earlier ones.
    pub files: Vec<String>,
    /// The variables that those files see.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub env: Option<BTreeMap<String, String>>,
    /// The service that commands and files go to; by default `main`, `default` or the only one.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub service: Option<String>,
}

/// Credentials for a registry.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
#[serde(tag = "type", rename_all = "lowercase")]
pub enum RegistryLogin {
    /// A user name and password.
    Registry {
        /// The user name.
        username: String,
        /// The password or token.
        password: Secret,
    },
    /// An AWS access key, which the node exchanges for a password to ECR.
    Aws {
        /// The key's id.
        #[serde(rename = "awsAccessKeyId")]
        access_key_id: String,
        /// The key's secret.
        #[serde(rename = "awsSecretAccessKey")]
        secret_access_key: Secret,
        /// The registry's region, such as `us-east-1`.
        #[serde(rename = "awsRegion")]
        region: String,
    },
    /// A Google service account.
    Gcp {
        /// Its key file.
        #[serde(rename = "serviceAccountJson")]
        service_account_json: Secret,
    },
}

/// Credentials, with the registry that they are for.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
pub struct NamedRegistryLogin {
    /// `host[:port]`, or `docker.io`.
    pub registry: String,
    /// The credentials.
    #[serde(flatten)]
    pub login: RegistryLogin,
}

/// One step of E2B's recipe.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
#[serde(rename_all = "camelCase")]
pub struct BuildStep {
    /// `RUN`, `COPY`, `ADD`, `ENV`, `ARG`, `WORKDIR` or `USER`.
    #[serde(rename = "type")]
    pub kind: String,
    /// Its arguments.
    #[serde(default)]
    pub args: Vec<String>,
    /// The upload that `COPY` and `ADD` read.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub files_hash: Option<String>,
    /// True bypasses the cache from this step on.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub force: Option<bool>,
}

/// An image in a registry.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
#[serde(rename_all = "camelCase")]
pub struct RegistryImage {
    /// `name[:tag][@digest]`.
    pub image: String,
    /// The user name for its registry.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub username: Option<String>,
    /// The password or token for its registry.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub password: Option<Secret>,
}

/// An uploaded image: a tar of an OCI layout or from `docker save`, compressed or not.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
#[serde(rename_all = "camelCase")]
pub struct ArchiveSource {
    /// The upload.
    pub files_hash: String,
    /// Which image to take, if it holds several.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub tag: Option<String>,
}

/// A Dockerfile and its uploaded context.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
#[serde(rename_all = "camelCase")]
pub struct DockerfileSource {
    /// The Dockerfile.
    pub text: String,
    /// The upload: a tar of the context, gzipped or not.
    pub files_hash: String,
    /// The text of a `.dockerignore`, if the upload still holds the files that it names.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub ignore: Option<String>,
    /// The values of `RUN --mount=type=secret` by id, in base64. They are never stored.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub secrets: Option<BTreeMap<String, Secret>>,
    /// Values for its `ARG`s.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub build_args: Option<BTreeMap<String, String>>,
    /// The stage to build; by default the last.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub target: Option<String>,
}

/// How far a build has come.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
#[serde(rename_all = "lowercase")]
pub enum BuildStatus {
    /// It has not been started.
    Waiting,
    /// It is under way.
    Building,
    /// Sandboxes can be made from it.
    Ready,
    /// It failed.
    Error,
}

/// The query of `GET /templates/{id}/builds/{buildID}/status`.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[cfg_attr(feature = "openapi", derive(utoipa::IntoParams), into_params(parameter_in = Query))]
#[serde(rename_all = "camelCase")]
pub struct BuildStatusQuery {
    /// How many log entries to skip.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub logs_offset: Option<u32>,
    /// The most log entries to return.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub limit: Option<u32>,
    /// The least level of the entries to count and return.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub level: Option<LogLevel>,
}

/// The reply to `GET /templates/{id}/builds/{buildID}/status`.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
#[serde(rename_all = "camelCase")]
pub struct BuildInfo {
    /// The template's id.
    #[serde(rename = "templateID")]
    pub template_id: String,
    /// The build's id.
    #[serde(rename = "buildID")]
    pub build_id: Uuid,
    /// How far it has come.
    pub status: BuildStatus,
    /// Always empty; see `logEntries`.
    pub logs: Vec<String>,
    /// Its log, from `logsOffset` on.
    pub log_entries: Vec<BuildLogEntry>,
    /// Why it failed.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub reason: Option<BuildFailure>,
    /// The long piece of work under way.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub progress: Option<BuildProgress>,
}

/// A line of a build's log.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
#[serde(rename_all = "camelCase")]
pub struct BuildLogEntry {
    /// When it was written.
    pub timestamp: Timestamp,
    /// How much it matters.
    pub level: LogLevel,
    /// Its text.
    pub message: String,
    /// `base`, `finalize` or a step's number, from 1.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub step: Option<String>,
}

/// Why a build failed.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
#[serde(rename_all = "camelCase")]
pub struct BuildFailure {
    /// The cause.
    pub message: String,
    /// The step that failed: `base`, `finalize` or its number, from 1.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub step: Option<String>,
    /// `client` if the recipe or its image is at fault, or else `platform`: it may then work again.
    #[serde(default)]
    pub blame: String,
}

/// How far a download or conversion has come.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
#[serde(rename_all = "camelCase")]
pub struct BuildProgress {
    /// What is being done.
    pub what: String,
    /// Bytes so far.
    pub done: u64,
    /// Bytes in all, if that is known.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub total: Option<u64>,
}
