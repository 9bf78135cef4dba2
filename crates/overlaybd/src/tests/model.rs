//! A volume against a plain array of bytes.

use std::collections::VecDeque;
use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use proptest::prelude::*;
use tempfile::TempDir;

use super::*;
use crate::{Upper, Volume};

/// The last block is partial.
const SIZE: usize = (128 << 10) + 1536;

#[derive(Clone, Debug)]
enum Step {
    Write(usize, usize, u8),
    WriteZeros(usize, usize),
    Zero(usize, usize),
    Cut,
    Seal,
    /// Replaces the layers from this one up by their compressed merge.
    Merge(usize),
    Reopen,
}

fn step() -> impl Strategy<Value = Step> {
    let range = || {
        (0..SIZE, 0..40_000_usize, prop::sample::select(vec![1, 512, 4096])).prop_map(
            |(at, len, unit)| {
                let at = at - at % unit;
                (at, (len - len % unit).min(SIZE - at))
            },
        )
    };
    prop_oneof![
        8 => (range(), any::<u8>()).prop_map(|((at, len), seed)| Step::Write(at, len, seed)),
        2 => range().prop_map(|(at, len)| Step::WriteZeros(at, len)),
        3 => range().prop_map(|(at, len)| Step::Zero(at, len)),
        2 => Just(Step::Cut),
        2 => Just(Step::Seal),
        1 => (0..3_usize).prop_map(Step::Merge),
        2 => Just(Step::Reopen),
    ]
}

/// The data file of the one upper in a folder.
fn upper_in(dir: &Path) -> Option<PathBuf> {
    let mut paths = fs::read_dir(dir).unwrap().map(|entry| entry.unwrap().path());
    paths.find(|path| path.extension().is_none())
}

/// Seals the oldest cut upper, if there is one.
fn seal(volume: &Volume) -> Option<Arc<Image>> {
    let upper = volume.oldest_cut()?;
    upper.seal().unwrap();
    let layer = Arc::new(Layer::open_file(upper.path()).unwrap());
    volume.absorb(Arc::new(volume.base().with([layer]).unwrap()));
    Some(volume.base())
}

fn empty_volume(size: u64) -> (TempDir, Volume) {
    let dir = TempDir::new().unwrap();
    let volume = Volume::new(Arc::default(), size, dir.path().join("upper"));
    (dir, volume)
}

fn run(steps: Vec<Step>) {
    let (dir, mut volume) = empty_volume(SIZE as u64);
    let mut model = vec![0; SIZE];
    let mut cuts = VecDeque::new();
    let mut written = false;
    let mut found = vec![0; SIZE];
    for step in steps.into_iter().chain([Step::Cut, Step::Seal]) {
        match step {
            Step::Write(at, len, seed) => {
                model[at..][..len].copy_from_slice(&pattern(seed, len));
                volume.write(at as u64, &model[at..][..len]).unwrap();
                written |= len > 0;
            }
            Step::WriteZeros(at, len) | Step::Zero(at, len) => {
                model[at..][..len].fill(0);
                match step {
                    Step::Zero(..) => volume.zero(at as u64, len as u64).unwrap(),
                    _ => volume.write(at as u64, &model[at..][..len]).unwrap(),
                }
                written |= len > 0;
            }
            Step::Cut => {
                volume.cut();
                cuts.extend(std::mem::take(&mut written).then(|| model.clone()));
            }
            Step::Reopen => {
                let base = Arc::new(Image::new(volume.base().layers().to_vec()).unwrap());
                let (stem, progress) = (dir.path().join("upper"), volume.progress());
                volume = Volume::reopen(base, SIZE as u64, stem, progress).unwrap();
            }
            Step::Seal => {
                for at_cut in cuts.drain(..) {
                    seal(&volume).unwrap().read(0, &mut found).unwrap();
                    assert!(found == at_cut, "a sealed stack differs from the disk at its cut");
                }
                assert!(volume.oldest_cut().is_none());
            }
            Step::Merge(from) => {
                let base = volume.base();
                let (kept, run) = base.layers().split_at(from.min(base.layers().len()));
                let merged = Image::new(run.to_vec()).unwrap().merge(Vec::new(), Uuid::nil());
                let merged = open(compress(&merged.unwrap(), Algorithm::Lz4, 8192)).unwrap();
                volume.rebase(Arc::new(Image::new([kept, &[merged]].concat()).unwrap()));
            }
        }
        found.fill(0xaa);
        let (head, tail) = found.split_at_mut(50_001);
        volume.read(0, head).and_then(|()| volume.read(50_001, tail)).unwrap();
        assert!(found == model, "the volume differs from the model after {step:?}");
    }
}

proptest! {
    #![proptest_config(seeded(100))]

    #[test]
    fn a_volume_reads_as_an_array_would(steps in prop::collection::vec(step(), 1..50)) {
        run(steps);
    }
}

#[test]
fn rewriting_and_discarding_forever_does_not_grow_an_upper() {
    let (dir, volume) = empty_volume(1 << 20);
    for round in 0..10_000 {
        volume.write(round % 200 * 4096, &[1; 8192]).unwrap();
        volume.write(round % 200 * 4096, &[2; 8192]).unwrap();
        volume.zero(round % 200 * 4096, 8192).unwrap();
    }
    let sizes =
        fs::read_dir(dir.path()).unwrap().map(|entry| entry.unwrap().metadata().unwrap().len());
    assert!(sizes.sum::<u64>() < 200_000);
}

#[test]
fn sealing_neither_moves_nor_reads_the_data() {
    let (dir, volume) = empty_volume(1 << 30);
    volume.write(0, &vec![1; 1 << 20]).unwrap();
    let path = upper_in(dir.path()).unwrap();
    let (inode, mut bytes) = (fs::metadata(&path).unwrap().ino(), fs::read(&path).unwrap());
    // A seal that read the data would take this damage into its checksums.
    bytes[5000] = 2;
    fs::write(&path, bytes).unwrap();
    volume.cut();
    volume.oldest_cut().unwrap().seal().unwrap();
    assert_eq!(fs::metadata(&path).unwrap().ino(), inode);
    assert!(read_sample(fs::read(&path).unwrap()).unwrap_err().to_string().contains("block 0"));
}

#[test]
fn a_damaged_log_or_a_short_data_file_does_not_reopen() {
    let (dir, volume) = empty_volume(1 << 20);
    volume.write(0, &[1; 8192]).unwrap();
    let path = upper_in(dir.path()).unwrap();
    let log_path = path.with_extension("log");
    let log = fs::read(&log_path).unwrap();
    for at in 0..log.len() {
        let mut damaged = log.clone();
        damaged[at] ^= 16;
        fs::write(&log_path, damaged).unwrap();
        assert!(Upper::open(&path).is_err());
    }
    fs::write(&log_path, [&log[..], b"torn"].concat()).unwrap();
    Upper::open(&path).unwrap();
    fs::File::options().write(true).open(&path).unwrap().set_len(8192).unwrap();
    assert!(Upper::open(&path).is_err());
}
