//! The nested host's root disk, put together from this host's own files.

use std::fs;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};

/// Where tests look for what they keep between runs.
pub const CACHE: &str = "/var/cache/ortet-test";
pub const BUSYBOX: &str = "/bin/busybox";
pub const QEMU: &str = "qemu-system-x86_64";

/// What the node and the tests run, and BusyBox lacks or does too simply.
const PROGRAMS: [&str; 10] =
    ["cp", "debugfs", "depmod", "ip", "mke2fs", "mkfs.ext4", "modprobe", "resize2fs", "tar", QEMU];
/// Each is copied if this host has it.
const FILES: [&str; 4] = [
    "/etc/mke2fs.conf",
    "/etc/ssl/certs/ca-certificates.crt",
    "/usr/share/qemu/pvh.bin",
    "/usr/share/qemu/qboot.rom",
];
/// The image is sparse, so room is free.
const SIZE_BYTES: u64 = 32 << 30;

/// The tree that becomes the disk.
pub struct Disk {
    root: PathBuf,
}

impl Disk {
    pub fn new(root: PathBuf) -> Result<Self> {
        let disk = Self { root };
        disk.add(Path::new(BUSYBOX)).context("the nested host needs busybox-static")?;
        for applet in output(Command::new(BUSYBOX).arg("--list"))?.lines() {
            if applet != "busybox" {
                symlink("busybox", disk.root.join("bin").join(applet))?;
            }
        }
        for name in PROGRAMS {
            disk.install(&find_program(name)?, name)?;
        }
        FILES.iter().map(Path::new).filter(|it| it.exists()).try_for_each(|it| disk.add(it))?;
        Ok(disk)
    }

    /// Adds a program, and puts it on the machine's `PATH` as `name`.
    pub fn install(&self, program: &Path, name: &str) -> Result<()> {
        let program = program.canonicalize().with_context(|| program.display().to_string())?;
        self.add_program(&program)?;
        Ok(symlink(&program, self.place(&Path::new("/opt/bin").join(name))?)?)
    }

    /// Adds a file and the libraries that it needs, if any.
    pub fn add_program(&self, program: &Path) -> Result<()> {
        self.add(program)?;
        let listing = Command::new("ldd").arg(program).output().context("cannot run ldd")?.stdout;
        let listing = String::from_utf8_lossy(&listing);
        let mut libraries = listing.split_whitespace().filter(|word| word.starts_with('/'));
        libraries.try_for_each(|library| self.add(Path::new(library)))
    }

    /// Puts the folder that holds `file` in the tests' cache, since the machine cannot download.
    pub fn add_to_cache(&self, file: &Path) -> Result<()> {
        let entry = file.parent().context("a cached file has no folder")?;
        let name = entry.file_name().context("a cached folder has no name")?;
        self.copy(entry, &Path::new(CACHE).join("kernel").join(name))
    }

    pub fn write(&self, name: &str, content: &str) -> Result<()> {
        Ok(fs::write(self.root.join(name), content)?)
    }

    pub fn into_image(self) -> Result<PathBuf> {
        let image = self.root.with_extension("ext4");
        fs::File::create(&image)?.set_len(SIZE_BYTES)?;
        let mut mkfs = Command::new(find_program("mkfs.ext4")?);
        mkfs.args(["-q", "-F", "-O", "^has_journal", "-N", "65536", "-d"]);
        output(mkfs.arg(&self.root).arg(&image))?;
        Ok(image)
    }

    /// An empty ext4 disk with a journal, as a real host's data directory would be on.
    pub fn blank(image: &Path) -> Result<()> {
        fs::File::create(image)?.set_len(SIZE_BYTES)?;
        output(Command::new(find_program("mkfs.ext4")?).args(["-q", "-N", "4096"]).arg(image))
            .map(drop)
    }

    fn add(&self, path: &Path) -> Result<()> {
        self.copy(path, path)
    }

    fn copy(&self, source: &Path, path: &Path) -> Result<()> {
        if source.is_dir() {
            return fs::read_dir(source)?.try_for_each(|entry| {
                let name = entry?.file_name();
                self.copy(&source.join(&name), &path.join(&name))
            });
        }
        let target = self.place(path)?;
        let source = source.canonicalize().with_context(|| source.display().to_string())?;
        if !target.exists() && fs::hard_link(&source, &target).is_err() {
            fs::copy(&source, &target).with_context(|| source.display().to_string())?;
        }
        Ok(())
    }

    /// Where the machine's absolute `path` is in the tree. Its folder is made.
    fn place(&self, path: &Path) -> Result<PathBuf> {
        let place = self.root.join(path.strip_prefix("/")?);
        fs::create_dir_all(place.parent().unwrap_or(&self.root))?;
        Ok(place)
    }
}

/// The absolute path of a program that is named as in a shell.
pub fn find_program(name: &str) -> Result<PathBuf> {
    if name.contains('/') {
        return Ok(std::path::absolute(name)?);
    }
    let path = format!("{}:/usr/sbin:/sbin", std::env::var("PATH")?);
    let found = path.split(':').map(|folder| Path::new(folder).join(name)).find(|it| it.is_file());
    found.with_context(|| format!("{name} is not on PATH; `make test-tools` installs it"))
}

fn output(command: &mut Command) -> Result<String> {
    let output = command.output().with_context(|| format!("cannot run {command:?}"))?;
    ensure!(output.status.success(), "{command:?}: {}", String::from_utf8_lossy(&output.stderr));
    Ok(String::from_utf8(output.stdout)?)
}
