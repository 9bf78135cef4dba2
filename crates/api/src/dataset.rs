//! Datasets: versioned disks that sandboxes mount.

use std::fmt;
use std::str::FromStr;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use uuid::Uuid;

use crate::Runtime;

/// The body of `POST /datasets`, which makes a version as a build that waits to be started.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
#[serde(rename_all = "camelCase")]
pub struct NewDataset {
    /// `name[:tag]`. A known name gets a new version.
    pub name: String,
    /// How much a sandbox can add to a writable mount, in MiB.
    #[serde(rename = "minFreeDiskMb", skip_serializing_if = "Option::is_none")]
    pub min_free_disk_mb: Option<u64>,
    /// What unpacks its files. Sandboxes of either runtime can mount the result.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub runtime: Option<Runtime>,
}

/// An uploaded tar whose files become a dataset.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
#[serde(rename_all = "camelCase")]
pub struct FilesSource {
    /// The upload's hash.
    pub files_hash: String,
    /// `UID` or `UID:GID`, for every file. The default is 1000, which is E2B's `user`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub owner: Option<String>,
}

/// One version of one of a team's datasets.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
#[serde(rename_all = "camelCase")]
pub struct Dataset {
    /// The dataset's name.
    pub name: String,
    /// `name:version` always means these very files.
    pub version: Uuid,
    /// The tags that name it now. The bare name means the version that has the tag `default`.
    pub tags: Vec<String>,
    /// When it was made.
    pub created_at: Timestamp,
    /// What it takes in storage, before compression.
    pub bytes: u64,
}

/// A dataset to mount. As text, it is `NAME[:TAG]:PATH[:rw]`.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
#[serde(rename_all = "camelCase")]
pub struct DatasetMount {
    /// `name` for the newest version, `name:tag` or `name:version`.
    pub name: String,
    /// An absolute path in the guest.
    pub path: String,
    /// Whether the sandbox may change the files. Its changes are its own.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub writable: bool,
}

impl FromStr for DatasetMount {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        const FORM: &str = "expected NAME:PATH or NAME:PATH:rw, with an absolute path";
        let (name, rest) = text.split_at(text.find(":/").ok_or(FORM)?);
        let (path, writable) = match rest[1..].split_once(':') {
            None => (&rest[1..], false),
            Some((path, "ro")) => (path, false),
            Some((path, "rw")) => (path, true),
            Some(_) => return Err(FORM),
        };
        Ok(Self { name: name.into(), path: path.into(), writable })
    }
}

impl fmt::Display for DatasetMount {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}:{}{}", self.name, self.path, if self.writable { ":rw" } else { "" })
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    #[test]
    fn a_mount_needs_an_absolute_path_and_a_known_mode() {
        for text in ["", "a", "a:b", "a:b:rw", "/a", "a:/b:wr", "a:/b:", "a:/b:rw:ro"] {
            assert!(text.parse::<DatasetMount>().is_err(), "{text}");
        }
        assert_eq!("a:/b:ro".parse::<DatasetMount>(), "a:/b".parse());
    }

    proptest! {
        #![proptest_config(ProptestConfig {
            rng_seed: RngSeed::Fixed(1),
            failure_persistence: None,
            ..ProptestConfig::default()
        })]

        #[test]
        fn a_mount_is_read_back_from_its_text(
            name in "[a-z]{1,4}(:(rw|ro|v1))?",
            path in "/[^:]{0,12}",
            writable: bool,
        ) {
            let mount = DatasetMount { name, path, writable };
            prop_assert_eq!(mount.to_string().parse(), Ok(mount));
        }
    }
}
