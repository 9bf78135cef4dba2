//! Reads the files on sealed disks, without running their guests.

use std::io;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::Arc;

use ortet_diskreader::{Disk, Error as ReadError, Limits, Query, Reader, TarWriter};
use ortet_store::{Layers, Stack};
use tokio::sync::Semaphore;

use crate::capacity::{Capacity, host_cpus};
use crate::download::{Spool, Spooled};
use crate::error::{Context, Error, Result, blocking};

/// In a layer, a name that starts so deletes a file.
pub(crate) const WHITEOUT: &str = ".wh.";

const MOST_FILES_OF_A_DISK: u64 = 10_000_000;

/// The node's disk readers.
pub(crate) struct DiskReaders {
    pub program: fn() -> Command,
    /// Each reader may use a CPU, and much memory.
    pub turns: Arc<Semaphore>,
    layers: Layers,
    capacity: Arc<Capacity>,
    data_dir: PathBuf,
}

impl DiskReaders {
    pub(crate) fn new(
        program: fn() -> Command,
        layers: &Layers,
        capacity: &Arc<Capacity>,
        data_dir: &Path,
    ) -> Arc<Self> {
        Arc::new(Self {
            program,
            turns: Arc::new(Semaphore::new(2 * host_cpus())),
            layers: layers.clone(),
            capacity: capacity.clone(),
            data_dir: data_dir.into(),
        })
    }
}

pub(crate) struct SealedDisk {
    image: Arc<ortet_overlaybd::Image>,
    /// Keeps the layers alive.
    stack: Stack,
}

impl SealedDisk {
    pub(crate) fn open(layers: &Layers, stack: &Stack) -> Result<Self> {
        let image = layers.images().open(&stack.record().layers).doing("open a disk's layers")?;
        Ok(Self { image, stack: stack.clone() })
    }
}

impl Disk for SealedDisk {
    fn size(&self) -> u64 {
        self.stack.size
    }

    fn read(&self, offset: u64, buffer: &mut [u8]) -> io::Result<()> {
        self.image.read(offset, buffer).map_err(io::Error::other)
    }
}

impl DiskReaders {
    /// All files of a disk, as one OCI layer. What was deleted or overwritten is not in it.
    pub(crate) async fn files_of(self: &Arc<Self>, disk: &Stack) -> Result<Spooled> {
        let turns = self.turns.clone();
        let turn = turns.acquire_owned().await.doing("wait for a disk reader")?;
        let (readers, disk) = (self.clone(), disk.clone());
        blocking(move || {
            let _turn = turn;
            let limits = Limits { entries: MOST_FILES_OF_A_DISK, bytes: disk.size };
            let query = Query { paths: vec!["/".into()], recursive: true, content: true, limits };
            let disk = SealedDisk::open(&readers.layers, &disk)?;
            let tar = TarWriter::new(Spool::new(&readers.capacity, &readers.data_dir)?);
            let reader = Reader::start((readers.program)(), &disk, &query);
            match reader.and_then(|reader| write_layer(reader, tar)) {
                Ok(spool) => spool.finish(),
                Err(ReadError::Disk(why)) => {
                    Err(Error::Conflict(format!("cannot read the disk's files: {why}")))
                }
                Err(ReadError::Output(error)) => Err(Spool::error(error)),
                Err(error) => Err(Error::Platform(error.to_string())),
            }
        })
        .await
    }
}

fn write_layer(mut reader: Reader<'_>, mut tar: TarWriter<Spool>) -> Result<Spool, ReadError> {
    while let Some(entry) = reader.next_entry()? {
        let name = entry.path.file_name().unwrap_or_default();
        if name.as_bytes().starts_with(WHITEOUT.as_bytes()) {
            return Err(ReadError::Disk(format!(
                "no image can hold {:?}, since a name that starts with {WHITEOUT:?} means a deletion",
                entry.path
            )));
        }
        tar.append(&entry, |to| reader.copy_content(to))?;
    }
    tar.finish()
}
