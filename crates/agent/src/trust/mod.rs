//! Has the guest's programs trust the authority of the host's proxy. All of this may block.
//!
//! Programs that use the system's roots find it in the [`system`] files. Those that bring their own
//! roots, or that are not installed yet, are told by variables.
//!
//! Before each command, the agent checks that the system's bundle is as it left it, and installs
//! the authority if not. That also covers the container of a Compose service, which has its own
//! files, and each step of a build, after which all is [withdrawn](Trust::withdraw).

mod java;
mod pem;
mod system;

use std::collections::BTreeMap;
use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::sync::{Mutex, PoisonError};

use ortet_agent_proto::control::TrustedAuthority;

use crate::error::{Context, Result, on_file};

// These are in memory, among the agent's own files.
const AUTHORITY: &str = "/dev/.ortet/ca.crt";
/// The system's roots and the authority: a link to the system's bundle, or else a copy of it.
const BUNDLE: &str = "/dev/.ortet/ca-bundle.crt";
const JAVA_STORE: &str = "/dev/.ortet/cacerts";
/// Says what was installed last.
const STAMP: &str = "/dev/.ortet/ca.stamp";

pub struct Trust {
    pub authority: TrustedAuthority,
    /// What a build's step has got, oldest first. It stays locked while any file is changed.
    changes: Mutex<Vec<system::Change>>,
}

impl Trust {
    pub fn new(authority: TrustedAuthority) -> Self {
        Self { authority, changes: Mutex::default() }
    }

    /// Installs the authority where the calling thread is, unless that has been done. If the disk
    /// takes no writes, this fails, and the variables work all the same.
    pub fn install(&self) -> Result<()> {
        let is_installed = || system::read(STAMP).is_ok_and(|it| it == self.stamp().as_bytes());
        if is_installed() {
            return Ok(());
        }
        let mut changes = self.changes.lock().unwrap_or_else(PoisonError::into_inner);
        if is_installed() {
            return Ok(());
        }
        let TrustedAuthority { certificate, is_temporary } = &self.authority;
        replace(AUTHORITY, |path| fs::write(path, certificate))?;
        let on_disk = system::install(&self.authority, &mut changes);
        if !is_temporary {
            changes.clear();
        }

        let found = system::bundle();
        let mut roots = found.and_then(|path| system::read(path).ok()).unwrap_or_default();
        let missing = system::missing_from(&roots, certificate);
        roots.extend(missing.concat().bytes());
        // In a build, nothing puts the authority back if the step replaces the system's bundle.
        match found.filter(|_| missing.is_empty() && !is_temporary) {
            Some(bundle) => replace(BUNDLE, |path| std::os::unix::fs::symlink(bundle, path))?,
            None => replace(BUNDLE, |path| fs::write(path, &roots))?,
        }
        replace(JAVA_STORE, |path| fs::write(path, java::trust_store(&pem::decode(&roots))))?;
        replace(STAMP, |path| fs::write(path, self.stamp()))?;
        on_disk
    }

    /// Takes the authority off a build's disk, until the next command.
    pub fn withdraw(&self) -> Result<()> {
        let mut changes = self.changes.lock().unwrap_or_else(PoisonError::into_inner);
        replace(STAMP, |path| fs::write(path, ""))?;
        changes.drain(..).rev().try_for_each(|change| change.undo())
    }

    /// Adds to a command's variables. No command is refused for what its guest has done to the files.
    pub fn prepare_command(&self, env: &mut BTreeMap<String, String>) {
        self.install().unwrap_or_else(|error| error.report());
        name_certificates(env);
    }

    fn stamp(&self) -> String {
        let found = system::bundle().and_then(|path| fs::metadata(path).ok());
        let state = found.map(|it| (it.ino(), it.len(), it.mtime(), it.mtime_nsec()));
        format!("{}{state:?}", self.authority.certificate)
    }
}

/// Adds the variables that tell programs where the installed authority is.
pub fn name_certificates(env: &mut BTreeMap<String, String>) {
    // The system's own path also holds for a program that gives its children another `/dev`.
    let bundle = fs::read_link(BUNDLE).unwrap_or_else(|_| BUNDLE.into());
    add_variables(env, &bundle.to_string_lossy());
}

/// Whatever the image, the sandbox or the command has chosen still holds.
fn add_variables(env: &mut BTreeMap<String, String>, bundle: &str) {
    // Python's requests reads this one too, but only if its own is not set.
    if !env.contains_key("CURL_CA_BUNDLE") {
        env.entry("REQUESTS_CA_BUNDLE".into()).or_insert_with(|| bundle.into());
    }
    env.entry("SSL_CERT_FILE".into()).or_insert_with(|| bundle.into());
    env.entry("NODE_EXTRA_CA_CERTS".into()).or_insert_with(|| AUTHORITY.into());

    const STORE: &str = "-Djavax.net.ssl.trustStore=";
    let options = match env.get("JAVA_TOOL_OPTIONS") {
        None => format!("{STORE}{JAVA_STORE}"),
        Some(theirs) if theirs.is_empty() || theirs.contains(STORE) => return,
        Some(theirs) => format!("{STORE}{JAVA_STORE} {theirs}"),
    };
    env.insert("JAVA_TOOL_OPTIONS".into(), options);
}

/// Has `make` make a file, which takes the place of `path` at once, since programs may be reading it.
fn replace(path: &str, make: impl FnOnce(&Path) -> std::io::Result<()>) -> Result<()> {
    let draft = Path::new(path).with_added_extension("new");
    let _ = fs::remove_file(&draft);
    make(&draft).and_then(|()| fs::rename(&draft, path)).doing(on_file("write", path))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn variables(own: &[(&str, &str)]) -> BTreeMap<String, String> {
        let mut env = own.iter().map(|&(name, value)| (name.into(), value.into())).collect();
        add_variables(&mut env, "/bundle");
        env
    }

    #[test]
    fn a_users_own_choices_hold() {
        let env = variables(&[("SSL_CERT_FILE", "/a"), ("CURL_CA_BUNDLE", "/b")]);
        assert_eq!((&*env["SSL_CERT_FILE"], env.get("REQUESTS_CA_BUNDLE")), ("/a", None));
        let java =
            |theirs| variables(&[("JAVA_TOOL_OPTIONS", theirs)])["JAVA_TOOL_OPTIONS"].clone();
        assert_eq!(java("-Xmx1g"), "-Djavax.net.ssl.trustStore=/dev/.ortet/cacerts -Xmx1g");
        for theirs in ["", "-Djavax.net.ssl.trustStore=/mine"] {
            assert_eq!(java(theirs), theirs);
        }
    }
}
