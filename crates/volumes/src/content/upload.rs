//! Receives a file beside the volume's tree, and moves it in once it is whole.

use std::fs::{self, File, Metadata};
use std::io::{self, Write};
use std::os::unix::fs::MetadataExt;
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use futures_util::{Stream, StreamExt};
use rustix::fs::{AtFlags, CWD};
use rustix::io::Errno;
use tempfile::NamedTempFile;

use super::{CHUNK_BYTES, CleanPath, Entry, Permissions, describe};
use crate::Volume;
use crate::error::{Error, Result};
use crate::store::unless_missing;
use crate::volume::{look_up, open_folder};

/// An upload that has not grown for this long was left by a server that died.
const ABANDONED_AFTER: Duration = Duration::from_secs(24 * 3600);

impl Volume {
    /// Stores a file, which appears whole and on the disk, or not at all. With `force`, it makes the
    /// folders above, and replaces a file, whose owner and mode it keeps unless `wanted` has others.
    pub async fn write(
        self: &Arc<Self>,
        path: &str,
        wanted: Permissions,
        force: bool,
        chunks: impl Stream<Item = io::Result<Bytes>>,
    ) -> Result<Entry> {
        let (path, wanted) = (CleanPath::parse(path)?, wanted.check()?);
        let begun = self.at(&path, move |volume, path| {
            volume.place_for(path, wanted, force).and_then(|_| volume.begin_upload())
        });
        let (mut draft, mut chunks, mut gathered) = (begun.await?, pin!(chunks), Vec::new());
        let mut is_last = false;
        while !is_last {
            let chunk = chunks.next().await.transpose();
            match chunk.map_err(|error| Error::Invalid(format!("the upload broke off: {error}")))? {
                Some(chunk) => gathered.extend_from_slice(&chunk),
                None => is_last = true,
            }
            if gathered.len() >= CHUNK_BYTES || is_last {
                let data = std::mem::take(&mut gathered);
                draft = self.at(&path, move |volume, _| volume.append(draft, &data)).await?;
            }
        }
        self.at(&path, move |volume, path| volume.finish_upload(draft, path, wanted, force)).await
    }

    /// The folder that an upload goes in, and the permissions that it gets.
    fn place_for(
        &self,
        path: &CleanPath,
        wanted: Permissions,
        force: bool,
    ) -> io::Result<(File, Permissions)> {
        let (folder, name) = path.split()?;
        let folder = self.parent(folder, wanted, force)?;
        let old = unless_missing(look_up(&folder, name).and_then(|old| old.metadata()))?;
        let kept = match old {
            Some(old) if old.is_dir() => return Err(Errno::ISDIR.into()),
            Some(_) if !force => return Err(Errno::EXIST.into()),
            old => old.filter(Metadata::is_file),
        };
        let permissions = Permissions {
            uid: wanted.uid.or(kept.as_ref().map(Metadata::uid)),
            gid: wanted.gid.or(kept.as_ref().map(Metadata::gid)),
            mode: wanted.mode.or(kept.map(|old| old.mode() & 0o777)).or(Some(0o666)),
        };
        Ok((folder, permissions))
    }

    fn begin_upload(&self) -> io::Result<NamedTempFile> {
        let uploads = self.store.tree(self.id()).join("uploads");
        for other in fs::read_dir(&uploads)?.flatten() {
            let changed = other.metadata().and_then(|found| found.modified());
            if changed.is_ok_and(|time| time.elapsed().is_ok_and(|age| age > ABANDONED_AFTER)) {
                unless_missing(fs::remove_file(other.path()))?;
            }
        }
        self.make_room_for_entry()?;
        NamedTempFile::new_in(uploads)
    }

    fn append(&self, mut draft: NamedTempFile, data: &[u8]) -> io::Result<NamedTempFile> {
        let bytes = data.len() as u64;
        self.check_room(bytes)?;
        draft.as_file_mut().write_all(data)?;
        self.has_grown(bytes);
        self.store.meters.written_bytes.inc_by(bytes);
        Ok(draft)
    }

    fn finish_upload(
        &self,
        draft: NamedTempFile,
        path: &CleanPath,
        wanted: Permissions,
        force: bool,
    ) -> io::Result<Entry> {
        if !self.is_live()? {
            return Err(Errno::NOENT.into());
        }
        let ((folder, permissions), (_, name)) =
            (self.place_for(path, wanted, force)?, path.split()?);
        let (file, source) = draft.into_parts();
        permissions.apply(&file).and_then(|()| file.sync_all())?;
        match force {
            true => rustix::fs::renameat(CWD, &*source, &folder, name)?,
            // Unlike a rename that must not replace, this works on network filesystems too.
            false => rustix::fs::linkat(CWD, &*source, &folder, name, AtFlags::empty())?,
        }
        open_folder(&folder)?.sync_all()?;
        describe(&file, path.text())
    }
}
