//! Writes entries as a POSIX tar archive, with GNU's records for sparse files.

use std::io::{self, Read, Write};
use std::ops::Range;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use tar::{Builder, EntryType, Header};

use crate::{Entry, Error, Kind, Result, Special};

const BLOCK_BYTES: usize = 512;

/// A tar archive that is being written. Entries are named by their paths, without the leading `/`.
pub struct TarWriter<W: Write>(W);

impl<W: Write> TarWriter<W> {
    /// An empty archive.
    pub fn new(to: W) -> Self {
        Self(to)
    }

    /// Adds an entry. For a file, `content` must write its data, as
    /// [`Reader::copy_content`](crate::Reader::copy_content) does. Sockets are left out, as `tar`
    /// leaves them out.
    pub fn append(
        &mut self,
        entry: &Entry,
        content: impl FnOnce(&mut dyn Write) -> Result<()>,
    ) -> Result<()> {
        let length = self.write_headers(entry).map_err(Error::Output)?;
        content(&mut self.0)?;
        let mut padding = io::repeat(0).take(length.wrapping_neg() % BLOCK_BYTES as u64);
        io::copy(&mut padding, &mut self.0).map(drop).map_err(Error::Output)
    }

    /// Ends the archive. One that is dropped instead has no end, so it cannot pass for whole.
    pub fn finish(mut self) -> Result<W> {
        let ended = self.0.write_all(&[0; 2 * BLOCK_BYTES]).and_then(|()| self.0.flush());
        ended.map(|()| self.0).map_err(Error::Output)
    }

    /// Gives the length of the content that must follow.
    fn write_headers(&mut self, Entry { path, kind, attributes }: &Entry) -> io::Result<u64> {
        let text = |key: &str, value: &dyn ToString| (key.to_owned(), value.to_string().into());
        let mut records: Vec<(String, Vec<u8>)> = vec![
            text("mtime", &decimal(attributes.modified)),
            text("uid", &attributes.uid),
            text("gid", &attributes.gid),
        ];
        let xattrs = attributes.xattrs.iter();
        records.extend(xattrs.map(|(name, value)| (format!("SCHILY.xattr.{name}"), value.clone())));
        let mut header = Header::new_ustar();
        let (mut name_key, mut map, mut length) = ("path", Vec::new(), 0);
        let mut device = (0, 0);
        let entry_type = match kind {
            Kind::Folder => EntryType::Directory,
            Kind::File { size, data } => {
                length = data.iter().map(|range| range.end - range.start).sum();
                if length != *size {
                    (name_key, map) = ("GNU.sparse.name", sparse_map(*size, data));
                    records.push(text("GNU.sparse.major", &1));
                    records.push(text("GNU.sparse.minor", &0));
                    records.push(text("GNU.sparse.realsize", size));
                }
                EntryType::Regular
            }
            Kind::HardLink(first) => {
                records.push(("linkpath".into(), name(first)));
                EntryType::Link
            }
            Kind::Symlink(target) => {
                records.push(("linkpath".into(), target.as_os_str().as_bytes().into()));
                EntryType::Symlink
            }
            Kind::Special(Special::Character(major, minor)) => {
                device = (*major, *minor);
                EntryType::Char
            }
            Kind::Special(Special::Block(major, minor)) => {
                device = (*major, *minor);
                EntryType::Block
            }
            Kind::Special(Special::Fifo) => EntryType::Fifo,
            Kind::Special(Special::Socket) => return Ok(0),
        };
        records.push((name_key.into(), name(path)));
        // The records hold the real names, which may be too long for the header.
        header.set_path("entry")?;
        if matches!(kind, Kind::HardLink(_) | Kind::Symlink(_)) {
            header.set_link_name("entry")?;
        }
        header.set_entry_type(entry_type);
        header.set_mode(attributes.mode);
        header.set_size(map.len() as u64 + length);
        header.set_uid(0);
        header.set_gid(0);
        header.set_mtime(0);
        header.set_device_major(device.0)?;
        header.set_device_minor(device.1)?;
        header.set_cksum();

        let mut headers = Builder::new(Vec::new());
        headers.append_pax_extensions(records.iter().map(|(key, value)| (&**key, &**value)))?;
        self.0.write_all(&[headers.get_ref(), &header.as_bytes()[..], &map].concat())?;
        Ok(length)
    }
}

fn name(path: &Path) -> Vec<u8> {
    match path.strip_prefix("/").unwrap_or(path).as_os_str().as_bytes() {
        b"" => b".".into(),
        name => name.into(),
    }
}

/// A time as a decimal number. Before 1970, its fraction counts backwards.
fn decimal((seconds, nanoseconds): (i64, u32)) -> String {
    if seconds < 0 && nanoseconds > 0 {
        format!("-{}.{:09}", -(seconds + 1), 1_000_000_000 - nanoseconds)
    } else {
        format!("{seconds}.{nanoseconds:09}")
    }
}

/// The count of ranges, then each one's start and length. An empty range marks the file's end.
fn sparse_map(size: u64, data: &[Range<u64>]) -> Vec<u8> {
    let lines = data.iter().map(|range| format!("{}\n{}\n", range.start, range.end - range.start));
    let mut map =
        format!("{}\n{}{size}\n0\n", data.len() + 1, lines.collect::<String>()).into_bytes();
    map.resize(map.len().next_multiple_of(BLOCK_BYTES), 0);
    map
}
