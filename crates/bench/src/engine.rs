//! The block engine in this process, without FUSE or ublk, beside the least that a read can cost.
//! A disk is opened and read as the storage daemon does it: a volume over the layers of `Images`.

use std::fs::{self, File};
use std::io::{Read, Write};
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::{Duration, Instant};
use std::{slice, thread};

use anyhow::{Context, Result, ensure};
use ortet_overlaybd::{Volume, to_usize};
use ortet_store::{Config, Images, Layers, Repository, Stack};
use rustix::fs::{Advice, fadvise};

use crate::blocks::aligned;
use crate::report::Bound::AtLeast;
use crate::report::Report;

const DEPTH: usize = 8;
const PAGE: usize = 4096;
/// The unit in which the layers above the first are written.
const CLUSTER: usize = 64 << 10;
const MIB: usize = 1 << 20;

#[derive(Clone, Copy)]
struct Load {
    bytes: usize,
    random: bool,
    in_flight: usize,
}

struct Turns<'a> {
    report: &'a mut Report,
    /// What the disk holds.
    content: &'a [u8],
    count: usize,
    time: Duration,
}

pub fn measure(dir: &Path, report: &mut Report, quick: bool) -> Result<()> {
    let (size, count, milliseconds) = if quick { (2 * MIB, 1, 2) } else { (256 * MIB, 15, 30) };
    let layers = Layers::open(&dir.join("layers"))?;
    let (stack, content) = write_layers(&layers, size)?;
    let time = Duration::from_millis(milliseconds);
    let mut turns = Turns { report, content: &content, count, time };

    let disk = open_disk(&Images::new(layers.dir()), &stack, &content, &dir.join("upper"))?;
    let flat = write_flat(&dir.join("flat"), &content)?;
    for layer in &stack.layers {
        recache(&File::open(layer.id().path_in(layers.dir()))?)?;
    }
    recache(&flat)?;
    let pread = || |offset, buf: &mut [u8]| Ok(flat.read_exact_at(buf, offset)?);
    for (bytes, random) in [(MIB, false), (128 << 10, false), (PAGE, true)] {
        for in_flight in [1, 16] {
            turns.compare(Load { bytes, random, in_flight }, "engine", &disk, "pread", pread)?;
        }
    }

    let images = publish(&layers, &stack, dir)?;
    let disk = open_disk(&images, &stack, &content, &dir.join("second-upper"))?;
    let (packed, starts) = write_packed(&dir.join("packed"), &content)?;
    let unpack = || {
        let (mut zstd, mut room) = (zstd::bulk::Decompressor::default(), [0; 2 * PAGE]);
        let (packed, starts) = (&packed, &starts);
        move |offset, buf: &mut [u8]| {
            let number = to_usize(offset) / PAGE;
            let stored = &mut room[..starts[number + 1] - starts[number]];
            packed.read_exact_at(stored, starts[number] as u64)?;
            zstd.decompress_to_buffer(stored, buf)?;
            Ok(())
        }
    };
    for in_flight in [1, 16] {
        let load = Load { bytes: PAGE, random: true, in_flight };
        turns.compare(load, "engine, zstd", &disk, "pread and zstd", unpack)?;
    }
    Ok(fs::remove_dir_all(dir)?)
}

/// A full layer and scattered clusters above it, and what they read as. They are filled from this
/// program's own file, which compresses as the programs of an image do.
fn write_layers(layers: &Layers, size: usize) -> Result<(Stack, Vec<u8>)> {
    let program = fs::read("/proc/self/exe")?;
    let clusters = Vec::from_iter(program.chunks_exact(CLUSTER));
    let (mut stack, mut content) = (Stack { layers: Vec::new(), size: size as u64 }, vec![0; size]);
    let mut rng = fastrand::Rng::with_seed(1);
    for depth in 0..DEPTH {
        let mut layer = layers.create(stack.size)?;
        for (number, cluster) in content.chunks_mut(CLUSTER).enumerate() {
            if depth == 0 || rng.u8(..16) == 0 {
                cluster.copy_from_slice(clusters[rng.usize(..clusters.len())]);
                layer.write((number * CLUSTER) as u64, cluster)?;
            }
        }
        stack = stack.with(layer.finish()?);
    }
    layers.sync(&stack)?;
    Ok((stack, content))
}

fn write_flat(path: &Path, content: &[u8]) -> Result<File> {
    let mut file = File::create(path)?;
    content.chunks(MIB).try_for_each(|part| file.write_all(part))?;
    file.sync_all()?;
    Ok(File::open(path)?)
}

/// The speed of a cached file depends on the size of the writes that made it, since those set the
/// size of its pieces in the page cache. Reading each file in afresh treats both sides alike.
fn recache(mut file: &File) -> Result<()> {
    fadvise(file, 0, None, Advice::DontNeed)?;
    let mut buf = vec![0; MIB];
    while file.read(&mut buf)? > 0 {}
    Ok(())
}

/// A file of pages that are each compressed alone, and where each of them starts and the last ends.
fn write_packed(path: &Path, content: &[u8]) -> Result<(File, Vec<usize>)> {
    let (mut zstd, mut packed, mut starts) = (zstd::bulk::Compressor::new(3)?, Vec::new(), vec![0]);
    for page in content.chunks(PAGE) {
        packed.extend(zstd.compress(page)?);
        starts.push(packed.len());
    }
    Ok((write_flat(path, &packed)?, starts))
}

/// Publishes the stack, and gives the reader of another node, which has only pointers to its layers.
fn publish(layers: &Layers, stack: &Stack, dir: &Path) -> Result<Images> {
    let (mut config, pointers) = (Config::default(), dir.join("pointers"));
    config.backend.posix_fs.snapshot_store = Some(dir.join("repository"));
    ortet_store::init_repository(&config)?;
    let repository = Repository::open(&config, layers, "bench")?.context("no repository")?;
    repository.publish(slice::from_ref(stack))?;
    fs::create_dir(&pointers)?;
    for layer in &stack.layers {
        let pointer = |dir: &Path| layer.id().path_in(dir).with_added_extension("remote");
        fs::copy(pointer(layers.dir()), pointer(&pointers))?;
    }
    let images = Images::with_cache(&pointers, &dir.join("cache"));
    images.configure(&config)?;
    Ok(images)
}

/// A disk whose guest has written a little, without changing what it reads as.
fn open_disk(images: &Images, stack: &Stack, content: &[u8], upper: &Path) -> Result<Volume> {
    let disk = Volume::new(images.open(&stack.record().layers)?, stack.size, upper.into());
    for offset in (0..content.len()).step_by(4 * MIB) {
        disk.write(offset as u64, &content[offset..][..CLUSTER])?;
    }
    Ok(disk)
}

impl Turns<'_> {
    /// `baseline` makes a reader for each thread.
    fn compare<R: FnMut(u64, &mut [u8]) -> Result<()>>(
        &mut self,
        load: Load,
        ours: &str,
        disk: &Volume,
        theirs: &str,
        baseline: impl Fn() -> R + Sync,
    ) -> Result<()> {
        let engine = || |offset, buf: &mut [u8]| Ok(disk.read(offset, buf)?);
        let order = if load.random { "random" } else { "sequential" };
        let name =
            |side| format!("{side}: {order} {} KiB, depth {}", load.bytes >> 10, load.in_flight);
        let (ours, theirs) = (name(ours), name(theirs));
        self.check(load, engine()).with_context(|| ours.clone())?;
        self.check(load, baseline()).with_context(|| theirs.clone())?;
        for _ in 0..self.count {
            let rates = [self.run(load, engine)?, self.run(load, &baseline)?];
            self.report.add(&ours, "MiB/s", rates[0]);
            self.report.add(&theirs, "MiB/s", rates[1]);
        }
        self.report.compare(&ours, &theirs, AtLeast(0.8));
        Ok(())
    }

    /// Reads everything once, which also fills the caches.
    fn check(&self, load: Load, mut read: impl FnMut(u64, &mut [u8]) -> Result<()>) -> Result<()> {
        let mut buf = vec![0; load.bytes];
        for (number, expected) in self.content.chunks(load.bytes).enumerate() {
            let offset = (number * load.bytes) as u64;
            read(offset, &mut buf)?;
            ensure!(buf == expected, "wrong data at offset {offset}");
        }
        Ok(())
    }

    /// MiB a second, with a thread for each request in flight.
    fn run<R: FnMut(u64, &mut [u8]) -> Result<()>>(
        &self,
        load: Load,
        reader: impl Fn() -> R + Sync,
    ) -> Result<f64> {
        let (places, stop) = (self.content.len() / load.bytes, AtomicBool::new(false));
        let work = || {
            let (mut read, mut room) = (reader(), vec![0; load.bytes + PAGE]);
            let (buf, mut rng) = (aligned(&mut room, load.bytes), fastrand::Rng::new());
            let (mut place, mut done) = (rng.usize(..places), 0);
            // On a slow host, a turn can be over before its thread starts.
            while done == 0 || !stop.load(Relaxed) {
                place = if load.random { rng.usize(..places) } else { (place + 1) % places };
                read((place * load.bytes) as u64, buf)?;
                done += load.bytes;
            }
            anyhow::Ok(done)
        };
        let began = Instant::now();
        let bytes: usize = thread::scope(|scope| {
            let threads = Vec::from_iter((0..load.in_flight).map(|_| scope.spawn(work)));
            thread::sleep(self.time);
            stop.store(true, Relaxed);
            let joined =
                threads.into_iter().map(|it| it.join().ok().context("a thread panicked")?);
            joined.sum::<Result<_>>()
        })?;
        Ok(bytes as f64 / MIB as f64 / began.elapsed().as_secs_f64())
    }
}
