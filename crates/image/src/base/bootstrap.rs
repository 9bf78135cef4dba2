//! Makes a small system from the host's own package mirror.
//!
//! Those packages are trusted as the host's own are, so the filesystem is made on the host, in
//! seconds, and needs no VM.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io;
use std::path::Path;

use ortet_store::Stack;
use ortet_util::Digest;
use reqwest::Url;

use super::{ALLOW_USER_INSTALLS, E2B_USER};
use crate::draft::DraftDisk;
use crate::error::BootstrapError;
use crate::error::Result;
use crate::error::ToolError;
use crate::error::blocking;
use crate::host::{make_filesystem, output, program};

/// Copyright files stay, since licences ask for that.
const DPKG_OPTIONS: [&str; 6] = [
    "force-unsafe-io",
    "path-exclude=/usr/share/doc/*",
    "path-include=/usr/share/doc/*/copyright",
    "path-exclude=/usr/share/info/*",
    "path-exclude=/usr/share/locale/*/*",
    "path-exclude=/usr/share/man/*/*",
];

/// The settings of the host's apt that it may need to reach its mirror.
const INHERITED: [&str; 4] = [
    "Acquire::http::Proxy",
    "Acquire::https::Proxy",
    "Acquire::Check-Valid-Until",
    "Acquire::Check-Date",
];

fn at(path: &Path) -> impl FnOnce(io::Error) -> BootstrapError {
    let path = path.to_owned();
    move |cause| BootstrapError::File { path, cause }
}

/// The system as a disk, from the cache if it is there. It is the host's own release, unless
/// `debian` names one of Debian's.
pub(super) async fn disk(
    draft: &DraftDisk<'_>,
    debian: Option<&str>,
    packages: &str,
) -> Result<Stack> {
    let node = &draft.job.node;
    let os_release = fs::read_to_string("/etc/os-release").unwrap_or_default();
    let is_debian = os_release.lines().any(|line| line == "ID=debian");
    let own = codename(&os_release).filter(|_| is_debian || debian.is_none());
    let own = own.ok_or(BootstrapError::NoMirror)?;
    let release = debian.unwrap_or(&own);
    let private = tempfile::tempdir_in(&node.scratch)?;
    let cache = node.config.base.cache_dir.as_deref().unwrap_or(private.path());
    let cache = std::path::absolute(cache).map_err(at(cache))?;
    fs::create_dir_all(&cache).map_err(at(&cache))?;

    let recipe = format!("{packages} {DPKG_OPTIONS:?} {}", setup_script());
    let name = format!("base-v1-{release}-{}", &Digest::of(recipe.as_bytes()).to_string()[..12]);
    let image = cache.join(format!("{name}.ext4"));
    if !image.exists() {
        let path = cache.join(format!("{name}.lock"));
        let lock = File::create(&path).map_err(at(&path))?;
        let _lock = blocking(move || lock.lock().map(|()| lock).map_err(at(&path))).await?;
        if !image.exists() {
            draft.info(&format!("Bootstrapping {release} from the host's package mirror"));
            let work = cache.join(format!("{name}.work"));
            // An earlier attempt may have been killed.
            remove(&work).await?;
            let outcome = bootstrap((&own, release), packages, &work, &image).await;
            remove(&work).await?;
            outcome?;
        }
    }
    let layers = node.layers.clone();
    blocking(move || layers.import(&image)).await
}

async fn remove(folder: &Path) -> Result<(), BootstrapError> {
    match tokio::fs::remove_dir_all(folder).await {
        Err(error) if error.kind() != io::ErrorKind::NotFound => Err(at(folder)(error)),
        _ => Ok(()),
    }
}

async fn bootstrap(
    (own, release): (&str, &str),
    packages: &str,
    work: &Path,
    image: &Path,
) -> Result<()> {
    let format = "$(ORIGIN)|$(REPO_URI)|$(RELEASE)|$(CODENAME)|$(COMPONENT)";
    let query = ["indextargets", "--format", format, "Identifier: Packages"];
    let targets = required(output(program("apt-get").args(query)).await)?;
    let mut sources = own_sources(&targets, own);
    if release != own {
        sources = of_release(sources, release);
    }
    if sources.is_empty() {
        return Err(BootstrapError::NoMirror.into());
    }
    let settings = output(program("apt-config").arg("dump").args(INHERITED)).await?;

    let [tree, part, list, conf] =
        ["tree", "image", "sources.list", "apt.conf"].map(|name| work.join(name));
    fs::create_dir(work).map_err(at(work))?;
    fs::write(&list, sources_list(&sources, true)).map_err(at(&list))?;
    fs::write(&conf, settings).map_err(at(&conf))?;

    let mut mmdebstrap = program("mmdebstrap");
    // In a mount namespace of its own, it leaves no mounts behind however it ends.
    mmdebstrap.args(["--mode=unshare", "--variant=apt", "--format=directory"]);
    mmdebstrap.arg(format!("--include={packages}")).arg("--aptopt").arg(&conf);
    mmdebstrap.args(DPKG_OPTIONS.map(|option| format!("--dpkgopt={option}")));
    mmdebstrap.env("SETUP", setup_script()).arg(r#"--customize-hook=chroot "$1" sh -ec "$SETUP""#);
    required(output(mmdebstrap.arg(release).arg(&tree).arg(&list)).await)?;

    // Guests are not to learn the host's name, proxy or mirror login.
    for private in ["etc/hostname", "etc/resolv.conf", "etc/apt/apt.conf.d/99mmdebstrap"] {
        let path = tree.join(private);
        if path.symlink_metadata().is_ok() {
            fs::remove_file(&path).map_err(at(&path))?;
        }
    }
    let copied = tree.join("etc/apt/sources.list.d");
    remove(&copied).await?;
    fs::create_dir(&copied).map_err(at(&copied))?;
    let public = tree.join("etc/apt/sources.list");
    fs::write(&public, sources_list(&sources, false)).map_err(at(&public))?;

    make_filesystem(&part, Some(&tree)).await?;
    let image = image.to_owned();
    blocking(move || {
        File::open(&part).and_then(|file| file.sync_all()).map_err(at(&part))?;
        fs::rename(&part, &image).map_err(at(&image))
    })
    .await
}

fn required(outcome: Result<String, ToolError>) -> Result<String> {
    outcome.map_err(|error| match error {
        ToolError::Missing(program) => BootstrapError::NoProgram(program).into(),
        other => other.into(),
    })
}

fn setup_script() -> String {
    format!(
        "useradd --create-home --shell /bin/bash --groups sudo {E2B_USER}
         echo '{E2B_USER} ALL=(ALL:ALL) NOPASSWD: ALL' > /etc/sudoers.d/{E2B_USER}
         chmod 0440 /etc/sudoers.d/{E2B_USER}
         if getent group docker; then usermod --append --groups docker {E2B_USER}; fi
         {ALLOW_USER_INSTALLS}
         rm -f /var/cache/debconf/*-old /var/lib/dpkg/*-old"
    )
}

fn codename(os_release: &str) -> Option<String> {
    let value = |key| os_release.lines().find_map(|line| line.strip_prefix(key));
    let name = value("UBUNTU_CODENAME=").or_else(|| value("VERSION_CODENAME="))?.trim_matches('"');
    (!name.is_empty() && name.bytes().all(|byte| byte.is_ascii_lowercase())).then(|| name.into())
}

/// Components by mirror and suite.
type Sources = BTreeMap<(Url, String), Vec<String>>;

/// The distribution's own entries among apt's index targets: no third party, and no backports.
fn own_sources(targets: &str, release: &str) -> Sources {
    let mut sources = Sources::new();
    for line in targets.lines() {
        let fields: Vec<_> = line.split('|').collect();
        let ["Debian" | "Ubuntu", uri, suite, codename, component @ ("main" | "universe")] =
            fields[..]
        else {
            continue;
        };
        let stable = !suite.ends_with("-backports") && !suite.contains("proposed");
        if stable
            && codename.split('-').next() == Some(release)
            && let Some(mirror) = mirror_url(uri)
        {
            let components = sources.entry((mirror, suite.into())).or_default();
            if !components.iter().any(|known| known == component) {
                components.push(component.into());
            }
        }
    }
    sources
}

/// The same mirrors and pockets, such as `-security`, for another release.
fn of_release(sources: Sources, release: &str) -> Sources {
    let rename =
        |suite: &str| format!("{release}{}", suite.find('-').map_or("", |at| &suite[at..]));
    sources.into_iter().map(|((mirror, suite), parts)| ((mirror, rename(&suite)), parts)).collect()
}

/// Cloud images name their mirrors in a file, which a guest does not have.
fn mirror_url(uri: &str) -> Option<Url> {
    let Some(path) = uri.strip_prefix("mirror+file:") else {
        return Url::parse(uri).ok().filter(|url| url.scheme().starts_with("http"));
    };
    let mirrors = fs::read_to_string(path.trim_end_matches('/')).ok()?;
    mirrors.split_whitespace().find(|word| word.starts_with("http"))?.parse().ok()
}

fn sources_list(sources: &Sources, with_logins: bool) -> String {
    let line = |((mirror, suite), components): (&(Url, String), &Vec<String>)| {
        let mut mirror = mirror.clone();
        if !with_logins {
            // Neither can fail for an HTTP URL.
            let _ = (mirror.set_username(""), mirror.set_password(None));
        }
        format!("deb {mirror} {suite} {}\n", components.join(" "))
    };
    sources.iter().map(line).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_distributions_own_sources_are_used_and_guests_get_no_login() {
        let targets = "\
Debian|http://me:secret@mirror.test/debian/|bookworm|bookworm|main
Debian|http://me:secret@mirror.test/debian/|bookworm|bookworm|main
Debian|http://me:secret@mirror.test/debian/|bookworm|bookworm|non-free
Debian|http://mirror.test/security/|bookworm-security|bookworm-security|main
Debian|http://mirror.test/debian/|trixie|trixie|main
Debian|http://mirror.test/debian/|bookworm-backports|bookworm-backports|main
Vendor|https://vendor.test/apt/|bookworm|bookworm|main
Debian|cdrom://disc/|bookworm|bookworm|main";
        let sources = own_sources(targets, "bookworm");
        assert_eq!(
            sources_list(&sources, false),
            "deb http://mirror.test/debian/ bookworm main\n\
             deb http://mirror.test/security/ bookworm-security main\n"
        );
        assert!(sources_list(&sources, true).contains("me:secret@"));
    }

    #[test]
    fn a_derivative_of_ubuntu_uses_ubuntus_release() {
        let derivative = "VERSION_CODENAME=wilma\nUBUNTU_CODENAME=noble\n";
        assert_eq!(codename(derivative).as_deref(), Some("noble"));
        assert_eq!(codename("ID=fedora\nVERSION_CODENAME=\"\"\n"), None);
    }
}
