//! Downloads a package from Debian's backports or a later suite, with all that it depends on.
//!
//! A fresh host does not list that suite. So apt gets sources, lists and an empty set of installed
//! packages of its own, and finds the suite on the mirrors that the host already uses.

use std::collections::BTreeSet;
use std::fs::{self, DirBuilder};
use std::os::unix::fs::DirBuilderExt;
use std::path::Path;
use std::process::Command;

use super::{SETTINGS, extract_all};
use crate::error::{Context, on_file};
use crate::program::run;
use crate::{Error, Result};

/// A host's other repositories may use Debian's names for their suites, but not Debian's keys.
const KEYRING: &str = "/usr/share/keyrings/debian-archive-keyring.gpg";

/// A node can do without these packages, so a mirror that does not answer must not hold it up for long.
const MORE_SETTINGS: &str = r#"#clear Acquire::IndexTargets::deb::DEP-11;
Acquire::Retries "1";
Acquire::http::Timeout "15";
Acquire::https::Timeout "15";
APT::Architectures { "amd64"; };
APT::Install-Recommends "false";
APT::Default-Release "";
"#;

/// A part of Debian's archive.
#[derive(Clone, Copy)]
pub(crate) enum Suite {
    /// The host's release with its backports.
    Backports,
    /// Another release, by name.
    Other(&'static str),
}

/// Unpacks `package`, of version `min_major` or later, and its dependencies into `root`.
pub(crate) fn unpack(
    package: &str,
    min_major: u32,
    suite: Suite,
    scratch: &Path,
    root: &Path,
) -> Result<()> {
    let codename = debian_codename(&fs::read_to_string("/etc/os-release").unwrap_or_default())
        .ok_or_else(|| Error::NotInSuite("this host does not run a release of Debian".into()))?;
    let query = ["indextargets", "--no-release-info", "--format", "$(RELEASE) $(REPO_URI)"];
    let targets = run("apt-get", |command| command.args(query).arg("Component: main"))?;
    let sources = sources(&targets, &codename, suite);
    if sources.is_empty() {
        return Err(Error::NotInSuite(format!("apt's sources name no mirror of {codename}")));
    }

    // A mirror's address may hold a password.
    let dir = scratch.join("apt");
    DirBuilder::new().recursive(true).mode(0o700).create(&dir).doing(on_file("create", &dir))?;
    for folder in ["lists/partial", "archives/partial", "empty"] {
        fs::create_dir_all(dir.join(folder)).doing(on_file("create", &dir))?;
    }
    let settings = [SETTINGS, MORE_SETTINGS].concat();
    for (name, content) in [("apt.conf", &*settings), ("sources.list", &sources), ("status", "")] {
        fs::write(dir.join(name), content).doing(on_file("write", &dir))?;
    }
    let apt = |program, args: &[&str]| run(program, |command| private(command, &dir).args(args));

    // One mirror that lacks the suite fails the update, though another's lists have arrived.
    let updated = apt("apt-get", &["update"]);
    let suite = match suite {
        Suite::Backports => format!("{codename}-backports"),
        Suite::Other(name) => name.into(),
    };
    let offered = apt("apt-cache", &["-t", &suite, "show", "--no-all-versions", package]);
    match offered.ok().as_deref().and_then(major_version) {
        Some(major) if major >= min_major => {}
        Some(major) => return Err(Error::NotInSuite(format!("{suite} has only version {major}"))),
        None => {
            updated?;
            return Err(Error::NotInSuite(format!("apt cannot reach {suite} on its mirrors")));
        }
    }
    tracing::info!("downloading {package} from {suite}; nothing is installed");
    apt("apt-get", &["-t", &suite, "install", "--download-only", "--yes", package])?;
    extract_all(&dir.join("archives"), root)
}

/// Makes apt keep all of its state in `dir`.
fn private<'a>(command: &'a mut Command, dir: &Path) -> &'a mut Command {
    for (option, name) in [
        ("Dir::State", ""),
        ("Dir::State::lists", "lists"),
        ("Dir::State::status", "status"),
        ("Dir::Cache::archives", "archives"),
        ("Dir::Log", ""),
        ("Dir::Etc::sourcelist", "sources.list"),
        ("Dir::Etc::sourceparts", "empty"),
    ] {
        command.arg("-o").arg(format!("{option}={}", dir.join(name).display()));
    }
    command.arg("-q").arg("-c").arg(dir.join("apt.conf"))
}

fn debian_codename(os_release: &str) -> Option<String> {
    let field = |name: &str| {
        let value = os_release.lines().find_map(|line| line.strip_prefix(name)?.strip_prefix('='));
        value.map(|value| value.trim_matches('"'))
    };
    field("ID").filter(|id| *id == "debian").and(field("VERSION_CODENAME")).map(Into::into)
}

/// A `sources.list` for `wanted`, given lines of the host's suites and mirrors.
fn sources(targets: &str, codename: &str, wanted: Suite) -> String {
    let mut lines = BTreeSet::new();
    for (suite, mirror) in targets.lines().filter_map(|line| line.split_once(' ')) {
        let (release, pocket) = suite.split_once('-').unwrap_or((suite, ""));
        if ![codename, "stable", "oldstable", "oldoldstable"].contains(&release) {
            continue;
        }
        let (name, pockets): (_, &[&str]) = match (wanted, pocket) {
            (Suite::Backports, "") => (codename, &["", "-backports"]),
            (Suite::Backports, "backports") => (codename, &["-backports"]),
            (Suite::Backports, "security") => (codename, &["-security"]),
            (Suite::Other(name), "") => (name, &[""]),
            (Suite::Other(name @ "stable"), "security") => (name, &["-security"]),
            _ => continue,
        };
        let mirror = mirror.trim_end_matches('/');
        let line = |pocket| format!("deb [signed-by={KEYRING}] {mirror} {name}{pocket} main\n");
        lines.extend(pockets.iter().map(line));
    }
    lines.into_iter().collect()
}

/// The upstream major version in a package's description.
fn major_version(description: &str) -> Option<u32> {
    let version = description.lines().find_map(|line| line.strip_prefix("Version: "))?;
    let upstream = version.split_once(':').map_or(version, |(_epoch, rest)| rest);
    upstream.split('.').next()?.parse().ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn suites_are_sought_on_the_hosts_own_mirrors() {
        let targets = "bookworm mirror+file:/etc/apt/mirrors/debian.list/\n\
                       bookworm mirror+file:/etc/apt/mirrors/debian.list/\n\
                       bookworm-updates http://updates.test/\n\
                       oldstable-security http://security.test/\n\
                       nodistro http://other.test/\n";
        let expected = [
            "http://security.test bookworm-security",
            "mirror+file:/etc/apt/mirrors/debian.list bookworm",
            "mirror+file:/etc/apt/mirrors/debian.list bookworm-backports",
        ];
        let expected = expected.map(|source| format!("deb [signed-by={KEYRING}] {source} main\n"));
        assert_eq!(sources(targets, "bookworm", Suite::Backports), expected.concat());

        let mirror = "mirror+file:/etc/apt/mirrors/debian.list";
        let testing = format!("deb [signed-by={KEYRING}] {mirror} testing main\n");
        assert_eq!(sources(targets, "bookworm", Suite::Other("testing")), testing);
    }

    #[test]
    fn only_debian_has_backports() {
        let debian = "VERSION_ID=\"12\"\nVERSION_CODENAME=bookworm\nID=debian\n";
        assert_eq!(debian_codename(debian).as_deref(), Some("bookworm"));
        assert_eq!(debian_codename("ID=ubuntu\nID_LIKE=debian\nVERSION_CODENAME=noble\n"), None);
    }

    #[test]
    fn an_epoch_is_not_a_major_version() {
        assert_eq!(major_version("Package: a\nVersion: 1:10.0.2+ds-2~bpo12+1\n"), Some(10));
        assert_eq!(major_version("Version: 7.2+dfsg-7\n"), Some(7));
    }
}
