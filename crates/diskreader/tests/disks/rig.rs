//! A folder with a tree of files, and a disk that `mke2fs` made of it.

use std::fs::{self, File};
use std::io;
use std::os::unix::fs::FileExt;
use std::path::PathBuf;
use std::process::Command;

use ortet_diskreader::{Disk, Entry, Limits, Query, Reader, Result};

/// The features of a guest's disk. Groups are small, so that a small disk has several.
const MKE2FS: &str = "mke2fs -q -F -t ext4 -b 4096 -I 256 -g 256 -N 2048 -d tree -O \
    none,has_journal,ext_attr,dir_index,filetype,extent,64bit,flex_bg,meta_bg,sparse_super,\
    large_file,huge_file,dir_nlink,extra_isize";

pub struct Rig(tempfile::TempDir);

pub struct ImageFile(pub File);

impl Disk for ImageFile {
    fn size(&self) -> u64 {
        self.0.metadata().unwrap().len()
    }

    fn read(&self, offset: u64, buffer: &mut [u8]) -> io::Result<()> {
        self.0.read_exact_at(buffer, offset)
    }
}

pub fn program() -> Command {
    Command::new(env!("CARGO_BIN_EXE_ortet-diskreader"))
}

pub fn query(paths: &[&str]) -> Query {
    let limits = Limits { entries: 10_000, bytes: 16 << 20 };
    Query { paths: paths.iter().map(Into::into).collect(), recursive: true, content: true, limits }
}

/// Every entry, with its content.
pub fn read(disk: &dyn Disk, query: &Query) -> Result<Vec<(Entry, Vec<u8>)>> {
    let (mut reader, mut all) = (Reader::start(program(), disk, query)?, Vec::new());
    while let Some(entry) = reader.next_entry()? {
        let mut content = Vec::new();
        reader.copy_content(&mut content)?;
        all.push((entry, content));
    }
    Ok(all)
}

/// The pid of the one process that this thread has started.
pub fn own_child() -> i32 {
    fs::read_to_string("/proc/thread-self/children").unwrap().trim().parse().unwrap()
}

impl Rig {
    /// A disk of what `script` puts in an empty folder.
    pub fn new(script: &str) -> Self {
        Self::with(script, ",metadata_csum")
    }

    /// Without checksums, damage reaches the parsers. A guest can turn them off, or mend them.
    pub fn without_checksums(script: &str) -> Self {
        Self::with(script, "")
    }

    fn with(script: &str, features: &str) -> Self {
        let rig = Self(tempfile::tempdir().unwrap());
        rig.sh(&format!("mkdir tree; (cd tree; {script}\n); {MKE2FS}{features} disk 96M"));
        rig
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    pub fn sh(&self, script: &str) -> String {
        let script = format!("PATH=$PATH:/sbin:/usr/sbin; {script}");
        let ran = Command::new("sh").args(["-ec", &script]).current_dir(&self.0).output().unwrap();
        let [stdout, stderr] = [&ran.stdout, &ran.stderr].map(|it| String::from_utf8_lossy(it));
        assert!(ran.status.success(), "{script}\n{stdout}{stderr}");
        stdout.into_owned()
    }

    /// Changes the disk, and gives what the commands print.
    pub fn debugfs(&self, commands: &str) -> String {
        fs::write(self.path("commands"), format!("{commands}\n")).unwrap();
        self.sh("debugfs -w -f commands disk | sed '/^debugfs/d'")
    }

    pub fn disk(&self) -> ImageFile {
        ImageFile(File::open(self.path("disk")).unwrap())
    }

    pub fn read(&self, paths: &[&str]) -> Result<Vec<(Entry, Vec<u8>)>> {
        read(&self.disk(), &query(paths))
    }
}
