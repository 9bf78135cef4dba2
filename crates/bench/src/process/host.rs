//! The host as a baseline: the template's own programs, from an unpacked copy of its files.
//!
//! The host's own `bash`, profile and Python would make this a comparison of two distributions.

use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::time::Instant;

use anyhow::{Context, Result, bail, ensure};
use ortet_api::client::Exec;
use rustix::mount::mount_bind;
use rustix::process::{Gid, Uid, chdir, chroot};
use rustix::thread::{set_no_new_privs, set_thread_groups, set_thread_res_gid, set_thread_res_uid};

use super::mounts::Mounts;
use crate::node::{Node, Site, TEMPLATE};
use crate::setup::Config;

/// Runs an image's programs on the host in place of root.
const NOBODY: u32 = 65534;

/// The template's files as a folder, and how a sandbox runs a command in them.
pub struct Root {
    pub path: PathBuf,
    pub uid: u32,
    pub gid: u32,
    pub workdir: String,
    pub env: [(&'static str, String); 2],
    pub cpu_count: u32,
    pub memory_mb: u32,
}

pub struct Host<'a> {
    root: &'a Root,
    mounts: Mounts,
}

impl Root {
    pub async fn unpack(site: &Site, node: &Node, config: &Config) -> Result<Self> {
        let sandbox = node.started(TEMPLATE).await?;
        let describe = Exec::shell(r#"id -u; id -g; pwd; echo "$PATH"; echo "$HOME""#);
        let facts = node.run(&sandbox, None, &describe).await?;
        let [uid, gid, workdir, search_path, home] = facts.lines().collect::<Vec<_>>()[..] else {
            bail!("the guest describes itself as {facts:?}");
        };
        let (disk, path) = (site.path("disk"), site.path("root"));
        crate::plain::copy_disk(site, node, config.storage.frontend, &disk).await?;
        fs::create_dir(&path)?;
        let mut debugfs = Command::new("/sbin/debugfs");
        output(debugfs.args(["-R", "rdump / .", "../disk"]).current_dir(&path))?;
        fs::remove_file(disk)?;
        // So that writing it back does not fall into a measurement.
        rustix::fs::syncfs(File::open(&path)?)?;
        Ok(Self {
            path: path.canonicalize()?,
            uid: uid.parse()?,
            gid: gid.parse()?,
            workdir: workdir.into(),
            env: [("PATH", search_path.into()), ("HOME", home.into())],
            cpu_count: sandbox.cpu_count.context("no size")?,
            memory_mb: sandbox.memory_mb.context("no size")?,
        })
    }
}

impl<'a> Host<'a> {
    pub fn new(root: &'a Root) -> Result<Self> {
        let mounts = Mounts::new(|| {
            // Not by a link, which the image could point at the host's own.
            let dev = root.path.join("dev");
            fs::remove_dir_all(&dev).or_else(|_| fs::remove_file(&dev)).ok();
            fs::create_dir(&dev)?;
            for name in ["null", "urandom"] {
                File::create_new(dev.join(name))?;
                mount_bind(Path::new("/dev").join(name), dev.join(name))?;
            }
            Ok(())
        })?;
        Ok(Self { root, mounts })
    }

    /// What the command printed, and the milliseconds that it took.
    pub fn run(&self, argv: &[&str]) -> Result<(String, f64)> {
        let Root { path, uid, gid, workdir, env, .. } = self.root;
        let [uid, gid] = [uid, gid].map(|&id| if id == 0 { NOBODY } else { id });
        let (uid, gid) = (Uid::from_raw(uid), Gid::from_raw(gid));
        // The thread changes its root and user, since a child that did would need a slower spawn.
        self.mounts.enter(|| {
            chroot(path)?;
            chdir(workdir)?;
            set_no_new_privs(true)?;
            set_thread_groups(&[])?;
            set_thread_res_gid(gid, gid, gid)?;
            set_thread_res_uid(uid, uid, uid)?;
            let mut command = Command::new(argv[0]);
            command.args(&argv[1..]).env_clear().envs(env.clone());
            timed(|| output(&mut command))
        })
    }
}

/// What a program that succeeds prints.
pub fn output(command: &mut Command) -> Result<String> {
    let program = command.get_program().display().to_string();
    let ran = command.stdin(Stdio::null()).output();
    let ran = ran.with_context(|| format!("cannot run {program}"))?;
    let said = String::from_utf8_lossy(&ran.stderr);
    ensure!(ran.status.success(), "{program} failed ({}): {}", ran.status, said.trim());
    Ok(String::from_utf8(ran.stdout)?)
}

/// Runs `work`, and gives its result with the milliseconds that it took.
pub fn timed<T>(work: impl FnOnce() -> Result<T>) -> Result<(T, f64)> {
    let began = Instant::now();
    let outcome = work()?;
    Ok((outcome, began.elapsed().as_secs_f64() * 1000.0))
}
