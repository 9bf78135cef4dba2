//! Reads the files on sealed disks, without running their guests.

use std::io;
use std::ops::Range;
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

    /// The ranges that its layers have written, apart from the lowest `count`.
    pub(crate) fn written_above(&self, count: usize) -> impl Iterator<Item = Range<u64>> {
        self.image.ranges_above(count)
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
    /// A limit for one kind of work, which takes a turn there before it takes one of the readers'.
    pub(crate) fn half_of_the_turns(&self) -> Arc<Semaphore> {
        Arc::new(Semaphore::new(host_cpus()))
    }

    /// A file for an answer that is too long to hold in memory.
    pub(crate) fn spool(&self) -> Result<Spool> {
        Spool::new(&self.capacity, &self.data_dir)
    }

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
            let tar = TarWriter::new(readers.spool()?);
            let reader = Reader::start((readers.program)(), &disk, &query);
            reader.and_then(|reader| write_layer(reader, tar)).map_err(of_reader)?.finish()
        })
        .await
    }
}

/// For `map_err`, where the output is a [`Spool`].
pub(crate) fn of_reader(error: ReadError) -> Error {
    match error {
        ReadError::Disk(why) => Error::Conflict(format!("cannot read the disk's files: {why}")),
        ReadError::Output(error) => Spool::error(error),
        error => Error::Platform(error.to_string()),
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
