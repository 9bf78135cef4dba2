//! Reads through stacks of finely scattered layers, against a plain array of bytes.

use std::fs::{self, File};
use std::os::unix::fs::FileExt;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};
use std::thread;

use proptest::prelude::*;
use tempfile::TempDir;

use super::*;
use crate::Error::Corrupt;
use crate::Volume;

const SIZE: usize = 640 << 10;

/// Runs of this unit, each with the gap before it, its length, and whether it holds data.
type Runs = (usize, Vec<(usize, usize, bool)>);

fn runs() -> impl Strategy<Value = Runs> {
    let run =
        (0..3_usize, prop_oneof![9 => 1..3_usize, 1 => 3..20_usize], prop::bool::weighted(0.9));
    (prop::sample::select(vec![512, 4096, 4096]), prop::collection::vec(run, 0..100))
}

/// No two words of a stack are alike.
fn words(layer: usize, offset: usize, len: usize) -> Vec<u8> {
    (offset..offset + len).step_by(8).flat_map(|at| (at << 8 | (layer + 1)).to_le_bytes()).collect()
}

/// Writes a layer, and lays it over the model.
fn layer_file(number: usize, (unit, runs): &Runs, model: &mut [u8]) -> Vec<u8> {
    let mut writer = LayerWriter::new(Vec::new(), Uuid::nil(), SIZE as u64).unwrap();
    let mut end = 0;
    for &(gap, len, is_data) in runs {
        let (offset, len) = (end + gap * unit, len * unit);
        end = offset + len;
        let Some(part) = model.get_mut(offset..end) else { break };
        if is_data {
            part.copy_from_slice(&words(number, offset, len));
            writer.write(offset as u64, part).unwrap();
        } else {
            part.fill(0);
            writer.zero(offset as u64, len as u64).unwrap();
        }
    }
    writer.finish().unwrap()
}

proptest! {
    #![proptest_config(seeded(60))]

    #[test]
    fn any_range_of_any_stack_reads_as_an_array_would(
        layers in prop::collection::vec((runs(), 0..6), 1..9),
        reads in prop::collection::vec((0..SIZE, 0..SIZE, prop::sample::select(vec![1, 512, 4096])), 20),
    ) {
        let (dir, mut model) = (TempDir::new().unwrap(), vec![0; SIZE]);
        let layers = layers.iter().enumerate().map(|(number, (runs, form))| {
            let (plain, path) = (layer_file(number, runs, &mut model), dir.path().join(number.to_string()));
            let file = match form {
                0 => compress(&plain, Algorithm::Zstd, 4096),
                1 => compress(&plain, Algorithm::Zstd, 32768),
                // Enough blocks for several groups of starts.
                2 => wrap(&compress(&plain, Algorithm::Lz4, 128)),
                _ => plain,
            };
            fs::write(&path, file).unwrap();
            Arc::new(Layer::open_file(&path).unwrap())
        });
        let image = Image::new(layers).unwrap();
        for (offset, len, unit) in reads.into_iter().chain([(0, SIZE, 1)]) {
            let offset = offset / unit * unit;
            let mut found = vec![0xaa; len.min(SIZE - offset) / unit * unit];
            image.read(offset as u64, &mut found).unwrap();
            prop_assert!(found == model[offset..][..found.len()]);
        }
    }
}

#[test]
fn damage_or_a_cut_in_an_open_file_fails_a_read_of_many_pieces() {
    let (dir, mut model) = (TempDir::new().unwrap(), vec![0; SIZE]);
    let path = dir.path().join("layer");
    let plain = layer_file(0, &(4096, vec![(1, 1, true); 80]), &mut model);
    fs::write(&path, &plain).unwrap();
    let image = Image::new([Arc::new(Layer::open_file(&path).unwrap())]).unwrap();
    let (file, mut found) = (File::options().write(true).open(&path).unwrap(), vec![0; SIZE]);
    for at in (4096..81 * 4096).step_by(4097) {
        file.write_all_at(&[!plain[at]], at as u64).unwrap();
        assert!(matches!(image.read(0, &mut found), Err(Corrupt(_))), "byte {at}");
        file.write_all_at(&[plain[at]], at as u64).unwrap();
    }
    image.read(0, &mut found).unwrap();
    assert!(found == model);
    // The buffer holds the right bytes already, so no checksum can notice this.
    file.set_len(75 * 4096).unwrap();
    assert!(matches!(image.read(0, &mut found), Err(Corrupt(_))));
}

#[test]
fn a_read_finds_every_finished_write_while_uppers_are_cut_and_absorbed() {
    const ROUNDS: u64 = 200;
    // Some of these are 2 GiB apart, where the volume's map of what was written repeats.
    let place = |round: u64| ((round % 3) << 31) + ((round % 5) << 16);
    let dir = TempDir::new().unwrap();
    let volume = Volume::new(Arc::default(), 8 << 30, dir.path().join("upper"));
    let finished = AtomicU64::new(0);
    let check = || {
        let (newest, mut found) = (finished.load(SeqCst), [0; 8]);
        for round in newest.saturating_sub(14)..=newest {
            volume.read(place(round), &mut found).unwrap();
            assert!(u64::from_le_bytes(found) >= round, "the write of round {round} is missing");
        }
    };
    thread::scope(|scope| {
        let writer = scope.spawn(|| {
            for round in 1..=ROUNDS {
                volume.write(place(round), &round.to_le_bytes()).unwrap();
                finished.store(round, SeqCst);
                // The last round's upper is absorbed while this round's is live.
                if let Some(upper) = volume.oldest_cut() {
                    upper.seal().unwrap();
                    let layer = Arc::new(Layer::open_file(upper.path()).unwrap());
                    volume.absorb(Arc::new(volume.base().with([layer]).unwrap()));
                }
                check();
                volume.cut();
            }
        });
        while !writer.is_finished() {
            check();
        }
    });
}
