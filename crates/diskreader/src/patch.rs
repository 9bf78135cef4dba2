//! Writes changes as a patch that `git apply` takes.

use std::io::Write;
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;
use std::time::{Duration, Instant};

use flate2::Compression;
use flate2::write::ZlibEncoder;
use sha1_smol::Sha1;

use crate::git::{self, BinaryLines, quoted};
use crate::process::spend;
use crate::tree::chunks;
use crate::{Aspect, Change, Comparison, Error, FileInfo, FileKind, Result, Tree};

/// A larger file counts as binary, so that it need not be held in memory.
const MAX_TEXT_BYTES: u64 = 8 << 20;
const MAX_TEXT_LINES: usize = 500_000;
/// The sizes of all files that a patch is made from.
const MAX_CONTENT_BYTES: u64 = 1 << 30;
/// How long a patch searches for short hunks.
const SEARCH_TIME: Duration = Duration::from_secs(30);

const LINK_MODE: u32 = 0o120_000;
const NO_BLOB: &str = "0000000000000000000000000000000000000000";

/// A patch that is being written. It holds regular files and symbolic links, as git does.
pub struct Patch<'w> {
    to: &'w mut dyn Write,
    folder: PathBuf,
    binary: bool,
    content_bytes: u64,
    deadline: Instant,
}

/// One side of a file in a patch.
struct Blob<'t, 'a> {
    tree: &'t mut Tree<'a>,
    number: u32,
    info: &'t FileInfo,
    mode: u32,
}

impl<'t, 'a> Blob<'t, 'a> {
    fn new(
        tree: &'t mut Option<Tree<'a>>,
        number: Option<u32>,
        info: &'t Option<FileInfo>,
    ) -> Option<Self> {
        let info = info.as_ref()?;
        let mode = match info.kind {
            FileKind::File if info.attributes.mode & 0o100 == 0 => 0o100_644,
            FileKind::File => 0o100_755,
            FileKind::Symlink(_) => LINK_MODE,
            FileKind::Folder | FileKind::Special(_) => return None,
        };
        Some(Self { tree: tree.as_mut()?, number: number?, info, mode })
    }

    fn read(&mut self, mut take: impl FnMut(&[u8]) -> std::io::Result<()>) -> Result<()> {
        if let FileKind::Symlink(target) = &self.info.kind {
            return take(target).map_err(Error::Output);
        }
        chunks(0..self.info.size)
            .try_for_each(|chunk| take(&self.tree.read(self.number, chunk)?).map_err(Error::Output))
    }

    /// git's id of its content, and that content if it is text.
    fn inspect(&mut self) -> Result<(String, Option<Vec<u8>>)> {
        let mut hash = Sha1::from(format!("blob {}\0", self.info.size));
        let mut text = (self.info.size <= MAX_TEXT_BYTES).then(Vec::new);
        self.read(|bytes| {
            hash.update(bytes);
            text.take_if(|_| bytes.contains(&0));
            text.iter_mut().for_each(|text| text.extend(bytes));
            Ok(())
        })?;
        text.take_if(|text| text.split(|byte| *byte == b'\n').count() > MAX_TEXT_LINES);
        Ok((hash.digest().to_string(), text))
    }
}

impl<'w> Patch<'w> {
    /// A patch for `folder`, from which its paths are counted. Without `binary` it is only for
    /// reading: it has no binary data, and it has the paths that git refuses.
    pub fn new(to: &'w mut dyn Write, folder: PathBuf, binary: bool) -> Self {
        Self { to, folder, binary, content_bytes: 0, deadline: Instant::now() + SEARCH_TIME }
    }

    /// Adds those of a comparison's `changes` that are inside the folder.
    pub fn add(&mut self, comparison: &mut Comparison<'_>, changes: &[Change]) -> Result<()> {
        let [old_tree, new_tree] = &mut comparison.trees;
        let (mut kept, mut refused) = (Vec::new(), Vec::new());
        for change in changes {
            let Ok(path) = change.path.strip_prefix(&self.folder) else { continue };
            let path = path.as_os_str().as_bytes();
            let old = Blob::new(old_tree, change.numbers[0], &change.before).map(|it| it.mode);
            let new = Blob::new(new_tree, change.numbers[1], &change.after).map(|it| it.mode);
            if path.is_empty() || old.or(new).is_none() {
                continue;
            }
            match self.binary && git::refuses(path, [old, new].contains(&Some(LINK_MODE))) {
                true => refused.push(path),
                false => kept.push((path, change)),
            }
        }
        // git passes over text before a file's header.
        for path in refused {
            self.line(format_args!(
                "# Left out, since git refuses the path: {}",
                quoted("", path)
            ))?;
        }
        for (path, change) in kept {
            let old = Blob::new(old_tree, change.numbers[0], &change.before);
            let new = Blob::new(new_tree, change.numbers[1], &change.after);
            let has = |aspect| change.differs.contains(&aspect);
            match (old, new) {
                (Some(old), Some(new)) if has(Aspect::Type) => {
                    self.file(path, Some(old), None)?;
                    self.file(path, None, Some(new))?;
                }
                (Some(old), Some(new)) if !has(Aspect::Content) && !has(Aspect::Target) => {
                    if old.mode != new.mode {
                        self.header(path, Some(old.mode), Some(new.mode))?;
                    }
                }
                (old, new) => self.file(path, old, new)?,
            }
        }
        Ok(())
    }

    fn line(&mut self, text: std::fmt::Arguments<'_>) -> Result<()> {
        writeln!(self.to, "{text}").map_err(Error::Output)
    }

    fn header(&mut self, path: &[u8], old: Option<u32>, new: Option<u32>) -> Result<()> {
        self.line(format_args!("diff --git {} {}", quoted("a/", path), quoted("b/", path)))?;
        match (old, new) {
            (None, Some(new)) => self.line(format_args!("new file mode {new:o}")),
            (Some(old), None) => self.line(format_args!("deleted file mode {old:o}")),
            (Some(old), Some(new)) if old != new => {
                self.line(format_args!("old mode {old:o}\nnew mode {new:o}"))
            }
            _ => Ok(()),
        }
    }

    fn file<'t, 'a>(
        &mut self,
        path: &[u8],
        old: Option<Blob<'t, 'a>>,
        new: Option<Blob<'t, 'a>>,
    ) -> Result<()> {
        let mut blobs = [old, new];
        let [old_mode, new_mode] = blobs.each_ref().map(|blob| blob.as_ref().map(|it| it.mode));
        let name =
            |prefix, mode: Option<u32>| mode.map_or("/dev/null".into(), |_| quoted(prefix, path));
        let (old_name, new_name) = (name("a/", old_mode), name("b/", new_mode));
        let differ = format!("Binary files {old_name} and {new_name} differ");
        self.header(path, old_mode, new_mode)?;
        if !self.binary && blobs.iter().flatten().any(|blob| blob.info.size > MAX_TEXT_BYTES) {
            return self.line(format_args!("{differ}"));
        }
        for blob in blobs.iter().flatten() {
            spend(&mut self.content_bytes, blob.info.size, MAX_CONTENT_BYTES, "bytes for a patch")?;
        }
        let absent = || Ok((NO_BLOB.into(), Some(Vec::new())));
        let [old, new] = blobs.each_mut().map(|it| it.as_mut().map_or_else(absent, Blob::inspect));
        let ((old_id, old_text), (new_id, new_text)) = (old?, new?);
        let mode = new_mode.filter(|_| old_mode == new_mode).map(|mode| format!(" {mode:o}"));
        self.line(format_args!("index {old_id}..{new_id}{}", mode.unwrap_or_default()))?;
        match old_text.zip(new_text) {
            Some((old, new)) if old == new => Ok(()),
            Some((old, new)) => {
                // A tab marks the end of a name that has spaces.
                let end = |name: &str| if name.contains(' ') { "\t" } else { "" };
                self.line(format_args!("--- {old_name}{}", end(&old_name)))?;
                self.line(format_args!("+++ {new_name}{}", end(&new_name)))?;
                git::write_hunks(self.to, [&old, &new], self.deadline).map_err(Error::Output)
            }
            None if self.binary => self.binary_data(blobs[1].as_mut()),
            None => self.line(format_args!("{differ}")),
        }
    }

    fn binary_data(&mut self, new: Option<&mut Blob<'_, '_>>) -> Result<()> {
        let size = new.as_ref().map_or(0, |blob| blob.info.size);
        self.line(format_args!("GIT binary patch\nliteral {size}"))?;
        let mut packed = ZlibEncoder::new(BinaryLines::new(self.to), Compression::fast());
        new.map_or(Ok(()), |blob| blob.read(|bytes| packed.write_all(bytes)))?;
        packed.finish().and_then(BinaryLines::finish).map_err(Error::Output)
    }
}
