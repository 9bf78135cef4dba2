//! Unpacks a tar that a guest wrote, so that nothing lands outside the target.
//!
//! Every path is walked one name at a time from the target's open folder, and no link is ever
//! followed, whether it came in this tar or was there before. Links are stored as they are.

use std::cell::Cell;
use std::ffi::{OsStr, OsString};
use std::fs::{self, File};
use std::io::{self, Read};
use std::os::fd::OwnedFd;
use std::path::{Component, Path, PathBuf};
use std::time::{Duration, SystemTime};

use anyhow::{Context, Result, bail, ensure};
use rustix::fs::{AtFlags, FileType, Mode, OFlags};
use rustix::io::Errno;
use tar::{Archive, Entry, EntryType, Header};

use super::{DAMAGED, PROBLEMS, ROOT};

/// The most that the headers of one entry may take; the tar crate holds them in memory.
const MAX_HEADERS: u64 = 1 << 20;
const MAX_PATH: usize = 4096;
const MAX_ENTRIES: u64 = 10_000_000;
/// The most that the paths of all new folders may take; they are held until the end.
const MAX_FOLDER_PATHS: usize = 256 << 20;
const FOLDER: OFlags =
    OFlags::RDONLY.union(OFlags::DIRECTORY).union(OFlags::NOFOLLOW).union(OFlags::CLOEXEC);

/// Unpacks `tar` so that its top entry becomes `name` in `folder`. The name `.` merges into `folder`.
pub fn unpack(tar: impl Read, folder: &Path, name: &OsStr, max_bytes: u64) -> Result<()> {
    fs::create_dir_all(folder).with_context(|| format!("cannot make {}", folder.display()))?;
    let base = File::open(folder).with_context(|| format!("cannot open {}", folder.display()))?;
    let mut target = Target { base: base.into(), name, new_folders: Vec::new(), folder_paths: 0 };
    let allowance = Cell::new(MAX_HEADERS);
    let mut archive = Archive::new(LimitedReader { inner: tar, allowance: &allowance });
    let (mut bytes, mut count, mut last) = (0u64, 0, None);
    for entry in archive.entries()? {
        let mut entry = entry?;
        count += 1;
        ensure!(count <= MAX_ENTRIES, "it has more than {MAX_ENTRIES} entries");
        if *entry.path()? == *Path::new(DAMAGED) {
            last = None;
            continue;
        }
        last.take().map_or(Ok(()), TempEntry::keep)?;
        if *entry.path()? == *Path::new(PROBLEMS) {
            target.finish()?;
            bail!("{}", io::read_to_string(entry.take(MAX_HEADERS / 2))?.trim_end());
        }
        bytes = bytes.saturating_add(entry.size());
        ensure!(bytes <= max_bytes, "it is larger than {} MiB; see --max-size-mb", max_bytes >> 20);
        let path = target.place(&entry.path()?)?;
        allowance.set(entry.size());
        last = target
            .add(&path, &mut entry)
            .with_context(|| format!("cannot write {}", path.display()))?;
        allowance.set(MAX_HEADERS);
    }
    ensure!(count > 0, "it is not a file or folder");
    // The guest reports a failure by breaking off the reply, which only shows at its end.
    io::copy(&mut archive.into_inner(), &mut io::sink())?;
    last.map_or(Ok(()), TempEntry::keep)?;
    target.finish()
}

/// A reader that fails once it has given what it was last allowed to.
struct LimitedReader<'a, R> {
    inner: R,
    allowance: &'a Cell<u64>,
}

impl<R: Read> Read for LimitedReader<'_, R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let length = self.inner.read(buffer)?;
        let left = self.allowance.get().checked_sub(length as u64);
        self.allowance
            .set(left.ok_or_else(|| io::Error::other("an entry's headers are longer than 1 MiB"))?);
        Ok(length)
    }
}

struct Target<'a> {
    base: OwnedFd,
    name: &'a OsStr,
    /// These get their modes and times last: a read-only folder could not be filled. Folders that
    /// were there before keep theirs.
    new_folders: Vec<(PathBuf, Attributes)>,
    folder_paths: usize,
}

impl Target<'_> {
    /// Where an entry goes, relative to `base`.
    fn place(&self, entry: &Path) -> Result<PathBuf> {
        ensure!(entry.as_os_str().len() <= MAX_PATH, "a path is longer than {MAX_PATH} bytes");
        let plain =
            |rest: &&Path| rest.components().all(|part| matches!(part, Component::Normal(_)));
        let rest = entry.strip_prefix(ROOT).ok().filter(plain);
        let rest = rest.with_context(|| format!("the entry {entry:?} leads outside the target"))?;
        Ok(std::iter::once(self.name).chain(rest).collect())
    }

    /// Opens the folder that holds `path`, and gives the name in it.
    fn parent(&self, path: &Path) -> Result<(OwnedFd, OsString)> {
        let mut names = path.iter();
        let last = names.next_back().context("the path is empty")?;
        let mut folder = self.base.try_clone()?;
        for name in names {
            folder = match rustix::fs::openat(&folder, name, FOLDER, Mode::empty()) {
                Err(Errno::LOOP | Errno::NOTDIR) => {
                    bail!("{name:?} is a link or file, not a folder")
                }
                opened => opened?,
            };
        }
        Ok((folder, last.to_owned()))
    }

    fn add(&mut self, path: &Path, entry: &mut Entry<impl Read>) -> Result<Option<TempEntry>> {
        let (folder, name) = self.parent(path)?;
        let attributes = Attributes::of(entry.header())?;
        let is_top = path == Path::new(self.name);
        let link = entry.link_name()?.unwrap_or_default().into_owned();
        let kind = entry.header().entry_type();
        if kind == EntryType::Directory {
            if make_folder(&folder, &name)? {
                self.folder_paths += path.as_os_str().len();
                ensure!(self.folder_paths <= MAX_FOLDER_PATHS, "it has too many folders");
                self.new_folders.push((path.to_owned(), attributes));
            }
            return Ok(None);
        }
        let spare = format!(".ortet-{}", uuid::Uuid::new_v4().simple());
        let draft = TempEntry { folder, spare, name, path: path.to_owned() };
        let TempEntry { folder, spare, .. } = &draft;
        match kind {
            EntryType::Regular => {
                let flags = OFlags::WRONLY | OFlags::CREATE | OFlags::EXCL | OFlags::CLOEXEC;
                let mut file =
                    File::from(rustix::fs::openat(folder, spare, flags, Mode::RUSR | Mode::WUSR)?);
                ensure!(io::copy(entry, &mut file)? == entry.size(), "it was cut short");
                attributes.apply(&file)?;
            }
            EntryType::Symlink if !is_top => rustix::fs::symlinkat(&link, folder, spare)?,
            EntryType::Link if !is_top => {
                let (old_folder, old_name) = self.parent(&self.place(&link)?)?;
                rustix::fs::linkat(&old_folder, &old_name, folder, spare, AtFlags::empty())?;
            }
            kind => bail!("an entry of the kind {kind:?} is not allowed here"),
        }
        Ok(Some(draft))
    }

    fn finish(self) -> Result<()> {
        for (path, attributes) in self.new_folders.iter().rev() {
            let (folder, name) = self.parent(path)?;
            attributes.apply(&rustix::fs::openat(folder, name, FOLDER, Mode::empty())?.into())?;
        }
        Ok(())
    }
}

/// Makes a folder, in place of a link if need be. False if it was there already.
fn make_folder(parent: &OwnedFd, name: &OsStr) -> Result<bool> {
    let existing = rustix::fs::statat(parent, name, AtFlags::SYMLINK_NOFOLLOW);
    match existing.map(|stat| FileType::from_raw_mode(stat.st_mode)) {
        Ok(FileType::Directory) => return Ok(false),
        Ok(FileType::Symlink) => rustix::fs::unlinkat(parent, name, AtFlags::empty())?,
        Ok(_) => bail!("a file is in the way of a folder"),
        Err(_) => {}
    }
    rustix::fs::mkdirat(parent, name, Mode::RWXU)?;
    Ok(true)
}

/// An entry under a spare name. It is renamed once it is known to be whole, so that a failure costs
/// no existing file, and a link in the way is replaced rather than written through.
struct TempEntry {
    folder: OwnedFd,
    spare: String,
    name: OsString,
    path: PathBuf,
}

impl TempEntry {
    fn keep(self) -> Result<()> {
        rustix::fs::renameat(&self.folder, &self.spare, &self.folder, &self.name)
            .with_context(|| format!("cannot write {}", self.path.display()))
    }
}

impl Drop for TempEntry {
    /// Also after a success: renaming onto another name of the same file leaves both.
    fn drop(&mut self) {
        let _ = rustix::fs::unlinkat(&self.folder, &self.spare, AtFlags::empty());
    }
}

struct Attributes {
    mode: u32,
    modified: SystemTime,
}

impl Attributes {
    fn of(header: &Header) -> io::Result<Self> {
        let modified = SystemTime::UNIX_EPOCH.checked_add(Duration::from_secs(header.mtime()?));
        // The copy belongs to whoever runs this, so a guest's set-id bits would hand it their rights.
        Ok(Self {
            mode: header.mode()? & 0o777,
            modified: modified.unwrap_or_else(SystemTime::now),
        })
    }

    fn apply(&self, file: &File) -> io::Result<()> {
        file.set_modified(self.modified)?;
        file.set_permissions(std::os::unix::fs::PermissionsExt::from_mode(self.mode))
    }
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::{MetadataExt, PermissionsExt, symlink};

    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;
    use tempfile::TempDir;

    use super::*;
    use crate::files::pack::Packer;

    /// A tar with these kinds, paths and link targets, which no well-behaved writer would allow.
    fn tar_of(entries: &[(EntryType, &str, &str)]) -> Vec<u8> {
        let mut tar = tar::Builder::new(Vec::new());
        for &(kind, path, link) in entries {
            let contents: &[u8] = if kind.is_file() { b"guest" } else { b"" };
            let mut header = Header::new_gnu();
            header.as_old_mut().name[..path.len()].copy_from_slice(path.as_bytes());
            header.set_link_name_literal(link).unwrap();
            header.set_entry_type(kind);
            header.set_mode(0o6777);
            header.set_size(contents.len() as u64);
            header.set_cksum();
            tar.append(&header, contents).unwrap();
        }
        tar.into_inner().unwrap()
    }

    /// A folder with `outside/precious`, beside which a tar is unpacked as `copy`.
    struct Fixture(TempDir);

    impl Fixture {
        fn new() -> Self {
            let fixture = Self(tempfile::tempdir().unwrap());
            fs::create_dir(fixture.path("outside")).unwrap();
            fs::write(fixture.path("outside/precious"), "mine").unwrap();
            fixture
        }

        fn path(&self, name: &str) -> PathBuf {
            self.0.path().join(name)
        }

        fn unpack(&self, tar: &[u8]) -> Result<()> {
            unpack(tar, self.0.path(), OsStr::new("copy"), 1 << 20)
        }

        fn assert_untouched(&self) {
            let others = fs::read_dir(self.0.path())
                .unwrap()
                .filter(|e| e.as_ref().unwrap().file_name() != "copy");
            assert_eq!(others.count(), 1);
            assert_eq!(fs::read_dir(self.path("outside")).unwrap().count(), 1);
            assert_ne!(self.path("outside").metadata().unwrap().mode() & 0o777, 0o777);
            assert_eq!(fs::read(self.path("outside/precious")).unwrap(), b"mine");
            assert_eq!(self.path("outside/precious").metadata().unwrap().nlink(), 1);
        }
    }

    const TOP: (EntryType, &str, &str) = (EntryType::Directory, "root/", "");

    #[test]
    fn a_tree_keeps_its_modes_times_and_links() {
        let fixture = Fixture::new();
        let long = format!("{}/.//x", "l".repeat(200));
        fs::set_permissions(fixture.path("outside/precious"), PermissionsExt::from_mode(0o751))
            .unwrap();
        File::open(fixture.path("outside/precious"))
            .unwrap()
            .set_modified(SystemTime::UNIX_EPOCH)
            .unwrap();
        symlink("/etc//./passwd", fixture.path("outside/link")).unwrap();
        symlink(&long, fixture.path("outside/long")).unwrap();
        let mut tar = Vec::new();
        Packer::new(&mut tar).tree(&fixture.path("outside"), Path::new(ROOT)).unwrap();
        fixture.unpack(&tar).unwrap();
        let copy = fixture.path("copy/precious").metadata().unwrap();
        assert_eq!((copy.mode() & 0o7777, copy.mtime(), copy.len()), (0o751, 0, 4));
        assert_eq!(fs::read_link(fixture.path("copy/link")).unwrap().as_os_str(), "/etc//./passwd");
        assert_eq!(fs::read_link(fixture.path("copy/long")).unwrap().as_os_str(), long.as_str());
    }

    #[test]
    fn every_way_out_of_the_target_is_refused() {
        let door = (EntryType::Symlink, "root/door", "../outside");
        let attempts: [&[_]; 7] = [
            &[TOP, (EntryType::Regular, "root/../outside/precious", "")],
            &[TOP, (EntryType::Regular, "outside/precious", "")],
            &[TOP, door, (EntryType::Regular, "root/door/precious", "")],
            &[TOP, door, (EntryType::Link, "root/hard", "root/door/precious")],
            &[TOP, (EntryType::Link, "root/hard", "outside/precious")],
            &[(EntryType::Symlink, "root", "outside")],
            &[TOP, (EntryType::Char, "root/device", "")],
        ];
        for entries in attempts {
            let fixture = Fixture::new();
            assert!(fixture.unpack(&tar_of(entries)).is_err(), "{entries:?}");
            fixture.assert_untouched();
        }
    }

    #[test]
    fn a_link_from_an_earlier_download_is_replaced_and_set_id_bits_are_dropped() {
        let fixture = Fixture::new();
        fixture
            .unpack(&tar_of(&[TOP, (EntryType::Symlink, "root/a", "../outside/precious")]))
            .unwrap();
        fixture.unpack(&tar_of(&[TOP, (EntryType::Regular, "root/a", "")])).unwrap();
        assert_eq!(fixture.path("copy/a").symlink_metadata().unwrap().mode(), 0o100_777);
        fixture.assert_untouched();
    }

    #[test]
    fn a_file_that_is_cut_short_or_damaged_leaves_the_old_one() {
        let fixture = Fixture::new();
        fs::write(fixture.path("copy"), "old").unwrap();
        assert!(fixture.unpack(&tar_of(&[(EntryType::Regular, "root", "")])[..514]).is_err());
        let damaged = ["root", DAMAGED, PROBLEMS].map(|name| (EntryType::Regular, name, ""));
        assert!(fixture.unpack(&tar_of(&damaged)).is_err());
        assert_eq!(fs::read(fixture.path("copy")).unwrap(), b"old");
        fixture.assert_untouched();
    }

    #[test]
    fn an_endless_name_or_file_is_refused() {
        for (kind, cause) in [(EntryType::GNULongName, "headers"), (EntryType::Regular, "larger")] {
            let mut header = Header::new_gnu();
            header.set_entry_type(kind);
            header.set_size(1 << 40);
            header.set_cksum();
            let endless = header.as_bytes().chain(io::repeat(b'a'));
            let error =
                unpack(endless, Fixture::new().0.path(), OsStr::new("copy"), 1 << 20).unwrap_err();
            assert!(error.to_string().contains(cause), "{error}");
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn no_sequence_of_entries_touches_anything_outside(rest in prop::collection::vec((
            prop::sample::select(vec![EntryType::Regular, EntryType::Directory, EntryType::Symlink, EntryType::Link]),
            prop::sample::select(vec!["root", "root/a", "root/b", "root/a/precious", "root/b/new", "root/a/.."]),
            prop::sample::select(vec!["../outside", "../outside/precious", "..", "a", "root/a", "root/a/precious"]),
        ), 0..6)) {
            let fixture = Fixture::new();
            let _ = fixture.unpack(&tar_of(&[&[TOP], &rest[..]].concat()));
            fixture.assert_untouched();
        }
    }
}
