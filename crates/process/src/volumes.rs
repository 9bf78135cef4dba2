//! Folders of the host that a container shares with others. All of this blocks.
//!
//! A volume's files are in no capture, and change without the container. CRIU assumes the opposite,
//! so this keeps it from comparing them, and refuses what two copies cannot both have.

use std::fs::{self, File};
use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};

use ortet_agent_proto::container::{Kind, Mount, Plan, Site, Task};
use prost::encoding::{self, DecodeContext, WireType};
use serde::{Deserialize, Serialize};

use crate::Record;
use crate::container::State;
use crate::error::{Context, Error, Result};
use crate::obstacles::refusal;

/// The fields of CRIU's `file_entry` and `reg_file_entry`.
const REGULAR_FILE: u32 = 3;
const NAME: u32 = 6;
const SIZE: u32 = 8;
const MODE: u32 = 10;
const BUILD_ID: u32 = 11;

/// A folder of the host's, mounted in a container.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Volume {
    /// The folder. Its last two names must tell it from every other volume.
    pub folder: PathBuf,
    /// Its path in the container.
    pub path: String,
}

impl Volume {
    pub(crate) fn mount(&self) -> Mount {
        Mount { kind: Kind::Volume, source: self.folder.clone(), path: self.path.clone() }
    }
}

impl State {
    pub(crate) fn mount(&mut self, volume: Volume) -> Result<()> {
        const MOUNT: &str = "mount a volume";
        let (pid, site) =
            (self.record.pid, Site { mounts: vec![volume.mount()], ..Site::default() });
        // Once the container has ended, its pid may belong to another.
        if !self.record.cgroup.members().contains(&pid) {
            return Err(Error::host(MOUNT, "the sandbox has ended"));
        }
        let plan = Plan { site, task: Task::Attach { pid } };
        let launch = |null: File| self.host.launcher.launch(&plan, null.into());
        let mut launched = File::open("/dev/null").and_then(launch).doing(MOUNT)?;
        launched.finish().map_err(|why| Error::Unclear(why.to_string()))?;
        self.record.volumes.push(volume);
        Ok(())
    }
}

/// A path from one of the kernel's tables of mounts.
pub(crate) fn unescape(path: &str) -> String {
    let escapes = [("\\040", " "), ("\\011", "\t"), ("\\012", "\n"), ("\\134", "\\")];
    escapes.into_iter().fold(path.to_owned(), |path, (code, text)| path.replace(code, text))
}

/// Where the container has each volume now. One moves with the folders above it.
pub(crate) fn mount_points(record: &Record) -> Result<Vec<String>> {
    if record.volumes.is_empty() {
        return Ok(Vec::new());
    }
    let table = fs::read(format!("/proc/{}/mountinfo", record.pid));
    let table = table.doing("list the sandbox's mounts")?;
    let table = String::from_utf8_lossy(&table);
    let point = |volume: &Volume| {
        let found = table.lines().rev().find_map(|line| {
            let mut fields = line.split(' ').skip(3);
            let root = Path::new(fields.next()?).iter().rev().take(2);
            fields.next().filter(|_| root.eq(volume.folder.iter().rev().take(2)))
        });
        found.map_or_else(|| volume.path.clone(), unescape)
    };
    Ok(record.volumes.iter().map(point).collect())
}

fn is_on_one_of(points: &[String], path: &Path) -> bool {
    points.iter().any(|point| path.starts_with(point))
}

/// A restore would wait for such a lock until the original has let go of it.
pub(crate) fn check_locks(record: &Record, points: &[String]) -> Result<()> {
    let is_exclusive = |line: &str| line.starts_with("lock:") && line.contains(" WRITE ");
    for pid in record.cgroup.members().into_iter().filter(|_| !points.is_empty()) {
        for entry in fs::read_dir(format!("/proc/{pid}/fd")).into_iter().flatten().flatten() {
            let Ok(path) = fs::read_link(entry.path()) else { continue };
            let state = Path::new(&format!("/proc/{pid}/fdinfo")).join(entry.file_name());
            if is_on_one_of(points, &path)
                && fs::read_to_string(state).is_ok_and(|state| state.lines().any(is_exclusive))
            {
                let why = format!("it holds an exclusive lock on {path:?}, which is on a volume");
                return Err(refusal(Some(pid), &why));
            }
        }
    }
    Ok(())
}

/// Takes the sizes and modes of the volumes' open files out of a dump. CRIU would refuse to restore
/// it once someone has appended to one of them.
pub(crate) fn allow_changes(images: &Path, points: &[String]) -> io::Result<()> {
    if points.is_empty() {
        return Ok(());
    }
    let path = images.join("files.img");
    let image = fs::read(&path)?;
    // Two magic numbers, and then each entry with its length.
    let (magic, mut rest) = image.split_at_checked(8).ok_or(ErrorKind::InvalidData)?;
    let mut edited = magic.to_vec();
    while let Some((length, after)) = rest.split_first_chunk() {
        let length = u32::from_le_bytes(*length) as usize;
        let (old, after) = after.split_at_checked(length).ok_or(ErrorKind::InvalidData)?;
        let mut entry = Vec::new();
        for field in fields(old)? {
            match field.number {
                REGULAR_FILE => {
                    let file = without_checks(field.content, points)?;
                    encoding::bytes::encode(REGULAR_FILE, &file, &mut entry);
                }
                _ => entry.extend_from_slice(field.whole),
            }
        }
        edited.extend(u32::try_from(entry.len()).map_err(io::Error::other)?.to_le_bytes());
        edited.extend(entry);
        rest = after;
    }
    fs::write(path, edited)
}

fn without_checks(file: &[u8], points: &[String]) -> io::Result<Vec<u8>> {
    let mut all = fields(file)?;
    let find = |number| all.iter().find(|field| field.number == number);
    let name = find(NAME).map(|name| String::from_utf8_lossy(name.content)).unwrap_or_default();
    // A process cannot go on with another program or library, so those are still compared.
    if is_on_one_of(points, Path::new(&*name)) && find(BUILD_ID).is_none() {
        all.retain(|field| ![SIZE, MODE].contains(&field.number));
    }
    Ok(all.iter().flat_map(|field| field.whole).copied().collect())
}

struct Field<'a> {
    number: u32,
    whole: &'a [u8],
    /// Without its length, for a string or a message.
    content: &'a [u8],
}

/// Splits a protobuf message. Decoding it into a struct would drop the fields that we do not know.
fn fields(mut message: &[u8]) -> io::Result<Vec<Field<'_>>> {
    let mut all = Vec::new();
    while !message.is_empty() {
        let start = message;
        let (number, kind) = encoding::decode_key(&mut message)?;
        let mut content = message;
        encoding::skip_field(kind, number, &mut message, DecodeContext::default())?;
        if kind == WireType::LengthDelimited {
            encoding::decode_varint(&mut content)?;
        }
        let [whole, content] = [start, content].map(|it| &it[..it.len() - message.len()]);
        all.push(Field { number, whole, content });
    }
    Ok(all)
}
