//! Cached reads and writes of a disk, from the host, beside a qcow2 chain that
//! `qemu-storage-daemon` exports over FUSE. Both have the same layers, and get the same requests.

use std::fs::{self, File};
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::path::Path;
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use ortet_blockd::{Client, Frontend, Options};
use ortet_store::{Layers, Stack};
use rustix::fs::OFlags;
use rustix::process::{Pid, Signal, kill_process};

use crate::Bench;
use crate::node::Site;
use crate::report::Bound::AtLeast;

const DEPTH: usize = 8;
const DEEP: usize = 32;
/// qcow2's unit, in which the upper layers are written.
const CLUSTER: u64 = 64 << 10;
const QSD: &str = "qemu-storage-daemon";

#[derive(Clone, Copy)]
struct Load {
    bytes: usize,
    random: bool,
    write: bool,
    depth: u64,
}

impl Load {
    fn name(self) -> String {
        let order = if self.random { "random" } else { "sequential" };
        let what = if self.write { "writes" } else { "reads" };
        format!("{order} {} KiB {what}, depth {}", self.bytes >> 10, self.depth)
    }

    /// MiB a second, with a thread for each request in flight.
    fn run(self, path: &Path, time: Duration) -> Result<f64> {
        let file = open_direct(path)?;
        let (places, began) = (file.metadata()?.len() / self.bytes as u64, Instant::now());
        let work = |thread: u64| {
            let (mut rng, mut room) = (fastrand::Rng::new(), vec![7_u8; self.bytes + 4096]);
            let (buffer, mut done) = (aligned(&mut room, self.bytes), 0);
            // On a slow host, a short turn can be over before its thread starts.
            while done == 0 || began.elapsed() < time {
                let next = thread * places / self.depth + done;
                let offset =
                    (if self.random { rng.u64(..) } else { next }) % places * self.bytes as u64;
                match self.write {
                    true => file.write_all_at(buffer, offset)?,
                    false => file.read_exact_at(buffer, offset)?,
                }
                done += 1;
            }
            anyhow::Ok(done)
        };
        let requests: u64 = std::thread::scope(|scope| {
            let threads: Vec<_> = (0..self.depth).map(|n| scope.spawn(move || work(n))).collect();
            threads
                .into_iter()
                .map(|it| it.join().ok().context("a thread panicked")?)
                .sum::<Result<_>>()
        })?;
        Ok((requests * self.bytes as u64) as f64
            / f64::from(1 << 20)
            / began.elapsed().as_secs_f64())
    }
}

/// So that requests reach the server, and not the page cache in front of it.
fn open_direct(path: &Path) -> Result<File> {
    let direct = OFlags::DIRECT.bits().cast_signed();
    Ok(File::options().read(true).write(true).custom_flags(direct).open(path)?)
}

pub(crate) fn aligned(room: &mut [u8], bytes: usize) -> &mut [u8] {
    let start = room.as_ptr().align_offset(4096);
    &mut room[start..][..bytes]
}

fn read_through(path: &Path) -> Result<()> {
    let (file, mut room) = (open_direct(path)?, vec![0; 2 << 20]);
    let mut offsets = (0..file.metadata()?.len()).step_by(1 << 20);
    Ok(offsets.try_for_each(|offset| file.read_exact_at(aligned(&mut room, 1 << 20), offset))?)
}

/// What each layer of a stack covers: all for the first, and scattered clusters for the others.
fn extents(layer: usize, size: u64) -> Vec<(u64, u64)> {
    if layer == 0 {
        return (0..size).step_by(1 << 20).map(|offset| (offset, 1 << 20)).collect();
    }
    let mut rng = fastrand::Rng::with_seed(layer as u64);
    (0..size / CLUSTER).filter(|_| rng.u8(..16) == 0).map(|n| (n * CLUSTER, CLUSTER)).collect()
}

/// The storage daemon of `data_dir`, which is started if there is none.
pub async fn daemon(site: &Site, data_dir: &Path, frontend: Frontend) -> Result<Client> {
    let [dir, layers, cache] = ["blockd", "layers", "cache"].map(|name| data_dir.join(name));
    let store = ortet_store::Config::default();
    let options = Options { dir, layers, frontend, cache, reserve_bytes: 0, store };
    let mut daemon = site.ortet.command();
    daemon.arg("blockd").arg(serde_json::to_string(&options)?);
    Ok(Client::connect_or_spawn(&options, daemon).await?)
}

/// Dropping it ends the export.
struct Export(std::process::Child);

impl Export {
    async fn of_chain(dir: &Path, size: u64, at: &Path) -> Result<Self> {
        let run = |command: &mut Command| {
            let status = command.current_dir(dir).stdout(Stdio::null()).status()?;
            ensure!(status.success(), "{:?} failed", command.get_program());
            Ok(())
        };
        for layer in 0..DEPTH {
            let (name, mut create) = (format!("{layer}.qcow2"), Command::new("qemu-img"));
            create.args(["create", "-f", "qcow2"]);
            layer
                .checked_sub(1)
                .map(|below| create.args(["-F", "qcow2", "-b", &format!("{below}.qcow2")]));
            run(create.arg(&name).arg(size.to_string()))?;
            let writes = extents(layer, size)
                .into_iter()
                .map(|(at, len)| format!("-cwrite -P 7 {at} {len}"));
            run(Command::new("qemu-io").args(["-t", "unsafe"]).args(writes).arg(&name))?;
        }
        let below = format!("{}.qcow2", DEPTH - 1);
        run(Command::new("qemu-img").args([
            "create",
            "-f",
            "qcow2",
            "-F",
            "qcow2",
            "-b",
            &below,
            "top.qcow2",
        ]))?;
        File::create(at)?;
        let mut daemon = Command::new(QSD);
        daemon.args([
            "--blockdev",
            "driver=qcow2,node-name=top,file.driver=file,file.filename=top.qcow2",
        ]);
        daemon.args(["--export", "type=fuse,id=disk,node-name=top,writable=on,mountpoint=export"]);
        let mut export = Self(daemon.current_dir(dir).spawn()?);
        while fs::metadata(at)?.len() != size {
            ensure!(export.0.try_wait()?.is_none(), "{QSD} cannot export over FUSE");
            tokio::time::sleep(Duration::from_millis(20)).await;
        }
        Ok(export)
    }
}

impl Drop for Export {
    fn drop(&mut self) {
        let _ = kill_process(Pid::from_child(&self.0), Signal::TERM);
        let _ = self.0.wait();
    }
}

impl Bench {
    pub(crate) async fn blocks(&mut self) -> Result<()> {
        let (size, turns, milliseconds) = self.scaled((256 << 20, 5, 200), (2 << 20, 1, 10));
        let (dir, time) = (self.site.path("blocks"), Duration::from_millis(milliseconds));
        let layers = Layers::open(&dir.join("layers"))?;
        let (mut stack, data) = (Stack { layers: Vec::new(), size }, vec![7; 1 << 20]);
        for layer in 0..DEEP {
            let mut new = layers.create(size)?;
            for (offset, len) in extents(layer, size) {
                new.write(offset, &data[..usize::try_from(len)?])?;
            }
            stack = stack.with(new.finish()?);
        }
        let blockd = daemon(&self.site, &dir, Frontend::Fuse).await?;
        let open = async |slot, depth: usize| {
            let stack = Stack { layers: stack.layers[..depth].into(), size };
            blockd.open_disk("bench", slot, &stack.record(), false).await
        };
        let (one, ours, deep) = (open(0, 1).await?, open(1, DEPTH).await?, open(2, DEEP).await?);
        let (theirs, has) =
            (dir.join("export"), |program| Command::new(program).arg("--version").output().is_ok());
        let export = match has(QSD) && has("qemu-img") {
            true => Some(Export::of_chain(&dir, size, &theirs).await?),
            false => None,
        };
        if export.is_none() {
            eprintln!("SKIPPED: the qcow2 baseline, which needs {QSD} and the package qemu-utils");
        }
        rustix::fs::syncfs(File::open(&dir)?)?;

        let report = &mut self.report;
        let mut compare = |load: Load, sides: [(&str, Option<&Path>); 2], least, slices: u32| {
            let names = sides.map(|(side, _)| format!("{}{side}", load.name()));
            // The host may have dropped what has not been read for a while.
            sides.iter().filter_map(|side| side.1).try_for_each(read_through)?;
            // The first turn only warms up.
            for turn in 0..=turns * slices {
                for (name, path) in
                    names.iter().zip(sides).filter_map(|(name, side)| Some((name, side.1?)))
                {
                    let rate = load.run(path, time / slices)?;
                    if turn > 0 {
                        report.add(name, "MiB/s", rate);
                    }
                }
            }
            if sides[1].1.is_some() {
                report.compare(&names[0], &names[1], AtLeast(least));
            }
            anyhow::Ok(())
        };
        let sides = [("", Some(&*ours)), (", qcow2", export.as_ref().map(|_| &*theirs))];
        for (bytes, random, write) in [
            (1 << 20, false, false),
            (128 << 10, false, false),
            (4096, true, false),
            (4096, true, true),
        ] {
            for depth in [1, 8, 64] {
                compare(Load { bytes, random, write, depth }, sides, 1.5, 1)?;
            }
        }
        let load = Load { bytes: 4096, random: true, write: false, depth: 1 };
        // With one request in flight, the rate halves or doubles whenever the scheduler moves a
        // thread. Only many short turns give both sides the same share of that.
        compare(load, [(", 32 layers", Some(&deep)), (", 1 layer", Some(&one))], 0.9, 40)?;
        blockd.release("bench").await?;
        drop(blockd);
        File::open(dir.join("blockd/daemon.lock"))?.lock()?;
        Ok(())
    }
}
