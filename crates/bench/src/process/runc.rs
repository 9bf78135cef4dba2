//! `runc` as a baseline: containers on overlays of the unpacked root, forked with the node's CRIU.
//!
//! Wherever there is a choice, runc gets the faster one. It has no user namespace, seccomp filter or
//! network. Its state, CRIU's images and CRIU's findings about the kernel are on a tmpfs.

use std::ffi::{CStr, CString, OsString};
use std::fs::{self, File};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::sync::atomic::{AtomicU32, Ordering};

use anyhow::{Context, Result, anyhow, ensure};
use rustix::mount::{MountFlags, mount};
use serde_json::{Value, json};

use super::host::{Root, output};
use super::mounts::Mounts;
use crate::node::FIRST_COMMAND;

/// On the tmpfs.
const TOOLS: &str = "/run/bench";
const CRIU_CONFIG: &str = "/run/bench/criu.conf";
/// These override what runc asks of CRIU. runc itself puts a restored container in its cgroups.
const CRIU_OPTIONS: &str = "network-lock skip\nmanage-cgroups=ignore\nverbosity 1\n";

pub struct Runc {
    pub root: Root,
    /// Has a folder for each container.
    dir: PathBuf,
    mounts: Mounts,
    made: AtomicU32,
}

/// Dropping it deletes it.
pub struct Container<'a> {
    id: String,
    dir: PathBuf,
    /// What it runs, as in its spec.
    process: Value,
    runc: &'a Runc,
    /// Its own, since each runc would otherwise spend time on all the other containers' overlays.
    mounts: Mounts,
}

/// What `runc --version` says first.
pub fn version() -> Result<String> {
    let printed = output(&mut runc(&["--version"]));
    let printed = printed.context("the baseline is runc, which is in the package runc")?;
    Ok(printed.lines().next().unwrap_or_default().trim_start_matches("runc version ").into())
}

fn runc(args: &[&str]) -> Command {
    let path = std::env::var("PATH").unwrap_or_default();
    let mut command = Command::new("runc");
    command.args(args).env("PATH", format!("{TOOLS}:{path}:/usr/sbin:/sbin"));
    command.env("GNUTLS_NO_IMPLICIT_INIT", "1").env_remove("XDG_RUNTIME_DIR");
    command
}

/// Runs `work` for each item, all at once.
pub fn at_once<I: Send, T: Send>(
    items: impl IntoIterator<Item = I>,
    work: impl Fn(I) -> Result<T> + Sync,
) -> Result<Vec<T>> {
    std::thread::scope(|scope| {
        let threads = Vec::from_iter(items.into_iter().map(|item| scope.spawn(|| work(item))));
        threads.into_iter().map(|it| it.join().map_err(|_| anyhow!("it panicked"))?).collect()
    })
}

/// Deletes many at a time, since runc sleeps while it waits for each to die.
pub fn delete(mut containers: Vec<Container<'_>>) -> Result<()> {
    while !containers.is_empty() {
        at_once(containers.drain(containers.len().saturating_sub(32)..), |_dropped| Ok(()))?;
    }
    Ok(())
}

impl Runc {
    pub fn new(root: Root, dir: &Path, criu: &[OsString]) -> Result<Self> {
        fs::create_dir(dir)?;
        let quoted =
            |word: &OsString| format!("'{}'", word.to_string_lossy().replace('\'', r"'\''"));
        let words = Vec::from_iter(criu.iter().map(quoted)).join(" ");
        let mounts = Mounts::new(|| {
            // With large pages where the kernel has them, as for the node's own dumps.
            let tmpfs =
                |options: &CStr| mount("tmpfs", "/run", "tmpfs", MountFlags::empty(), options);
            tmpfs(c"mode=700,huge=within_size").or_else(|_| tmpfs(c"mode=700"))?;
            fs::create_dir(TOOLS)?;
            fs::write(CRIU_CONFIG, CRIU_OPTIONS)?;
            // runc takes a program, and no arguments for it.
            let program = Path::new(TOOLS).join("criu");
            fs::write(&program, format!("#!/bin/sh\nexec {words} \"$@\"\n"))?;
            Ok(fs::set_permissions(program, fs::Permissions::from_mode(0o755))?)
        })?;
        Ok(Self { root, dir: dir.canonicalize()?, mounts, made: AtomicU32::new(0) })
    }

    /// A container that is ready to run `argv`, with its overlay mounted.
    pub fn container(&self, argv: &[&str]) -> Result<Container<'_>> {
        let Root { uid, gid, workdir, .. } = &self.root;
        let process = json!({ "args": argv, "cwd": workdir, "user": { "uid": uid, "gid": gid } });
        self.container_with(process, |upper| Ok(fs::create_dir(upper)?))
    }

    /// The same as root, since CRIU can dump another user's process only with `CAP_SYS_RESOURCE`.
    pub fn container_to_fork(&self, argv: &[&str]) -> Result<Container<'_>> {
        let process = json!({ "args": argv, "cwd": "/", "user": { "uid": 0, "gid": 0 } });
        self.container_with(process, |upper| Ok(fs::create_dir(upper)?))
    }

    fn container_with(
        &self,
        process: Value,
        make_upper: impl FnOnce(&Path) -> Result<()>,
    ) -> Result<Container<'_>> {
        let number = self.made.fetch_add(1, Ordering::Relaxed);
        let id = format!("ortet-bench-{}-{number}", std::process::id());
        let dir = self.dir.join(&id);
        ["work", "rootfs"].iter().try_for_each(|name| fs::create_dir_all(dir.join(name)))?;
        make_upper(&dir.join("upper"))?;
        fs::write(dir.join("config.json"), self.spec(process.clone()).to_string())?;
        let (lower, own) = (self.root.path.display(), dir.display());
        let options = format!("lowerdir={lower},upperdir={own}/upper,workdir={own}/work,volatile");
        let options = CString::new(options)?;
        let overlay = || {
            mount("overlay", dir.join("rootfs"), "overlay", MountFlags::empty(), &*options)
                .context("cannot mount an overlay; choose a --scratch on ext4 or XFS")
        };
        let mounts = self.mounts.enter(|| Mounts::new(overlay))?;
        Ok(Container { id, dir, process, runc: self, mounts })
    }

    fn spec(&self, mut process: Value) -> Value {
        let Root { env, cpu_count, memory_mb, .. } = &self.root;
        process["env"] = json!(env.each_ref().map(|(name, value)| format!("{name}={value}")));
        let mount = |path, kind, options: &[&str]| json!({ "destination": path, "type": kind, "source": kind, "options": options });
        let namespaces = ["pid", "network", "ipc", "uts", "mount"].map(|it| json!({ "type": it }));
        json!({
            "ociVersion": "1.0.2",
            "root": { "path": "rootfs" },
            "process": process,
            "mounts": [
                mount("/proc", "proc", &[]),
                mount("/dev", "tmpfs", &["mode=755"]),
                mount("/dev/pts", "devpts", &["newinstance", "ptmxmode=0666"]),
                mount("/sys", "sysfs", &["ro"]),
            ],
            "annotations": { "org.criu.config": CRIU_CONFIG },
            "linux": {
                "namespaces": namespaces,
                "resources": {
                    "memory": { "limit": u64::from(*memory_mb) << 20 },
                    "cpu": { "quota": cpu_count * 100_000, "period": 100_000 },
                },
            },
        })
    }
}

impl<'a> Container<'a> {
    /// Runs it to its end. Taking it down is left for later, as it is for a sandbox.
    pub fn run(&self) -> Result<String> {
        self.call(&["run", "--keep", &self.id])
    }

    /// Starts it, and leaves it running.
    pub fn start(&self) -> Result<()> {
        self.call_detached(&["run", "--detach", &self.id])
    }

    /// Runs a command in it, as a sandbox would.
    pub fn exec(&self, argv: &[&str]) -> Result<String> {
        let Root { uid, gid, workdir, .. } = &self.runc.root;
        let user = format!("{uid}:{gid}");
        self.call(&[&["exec", "--user", &user, "--cwd", workdir, &self.id], argv].concat())
    }

    /// Children, with copies of its written files, that have each given a first result. It runs on.
    pub fn fork(&self, count: u32) -> Result<Vec<Container<'a>>> {
        // CRIU sleeps for 100 ms if it has to freeze a container itself.
        self.call(&["pause", &self.id])?;
        let copy = |upper: &Path| {
            output(Command::new("cp").arg("-a").arg(self.dir.join("upper")).arg(upper)).map(drop)
        };
        let images = format!("{TOOLS}/{}/images", self.id);
        let children = std::thread::scope(|scope| {
            let copying = scope.spawn(|| {
                at_once(0..count, |_| self.runc.container_with(self.process.clone(), copy))
            });
            let checkpoint = ["checkpoint", "--leave-running", "--image-path", &images];
            self.call(&[&checkpoint[..], &["--work-path", &self.on_tmpfs(), &self.id]].concat())?;
            copying.join().map_err(|_| anyhow!("it panicked"))?
        })?;
        at_once(children.iter().map(Some).chain([None]), |child| match child {
            Some(child) => child.restore(&images).and_then(|()| child.exec(&FIRST_COMMAND)),
            None => self.call(&["resume", &self.id]),
        })?;
        Ok(children)
    }

    fn restore(&self, images: &str) -> Result<()> {
        let paths = ["--image-path", images, "--work-path", &self.on_tmpfs()];
        self.call_detached(&[&["restore", "--detach"], &paths[..], &[&self.id]].concat())
    }

    fn on_tmpfs(&self) -> String {
        format!("{TOOLS}/{}", self.id)
    }

    fn call(&self, args: &[&str]) -> Result<String> {
        self.mounts
            .enter(|| output(runc(args).current_dir(&self.dir)).map_err(|it| self.explain(it)))
    }

    /// The container inherits runc's output, and CRIU cannot dump a pipe whose other end is ours.
    fn call_detached(&self, args: &[&str]) -> Result<()> {
        self.mounts.enter(|| {
            let log = self.dir.join("log");
            File::create(&log)?;
            let mut command = runc(&["--log", "log"]);
            command.args(args).current_dir(&self.dir).stdin(Stdio::null());
            let status = command.stdout(Stdio::null()).stderr(Stdio::null()).status()?;
            ensure!(status.success(), self.explain(anyhow!("runc: {}", fs::read_to_string(log)?)));
            Ok(())
        })
    }

    /// Adds what CRIU said, since its logs go with the tmpfs.
    fn explain(&self, error: anyhow::Error) -> anyhow::Error {
        let read = |name| fs::read_to_string(Path::new(&self.on_tmpfs()).join(name)).ok();
        let logs: String = ["dump.log", "restore.log"].into_iter().filter_map(read).collect();
        let errors = Vec::from_iter(logs.lines().filter(|line| line.contains("Error")));
        anyhow!("{error:#}\n{}", errors.join("\n"))
    }
}

impl Drop for Container<'_> {
    fn drop(&mut self) {
        let _ = self.call(&["delete", "--force", &self.id]);
        let _ = self.mounts.enter(|| Ok(fs::remove_dir_all(self.on_tmpfs())?));
        let _ = fs::remove_dir_all(&self.dir);
    }
}
