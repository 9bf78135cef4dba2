mod damage;
mod fixtures;
mod format;
mod model;
mod stacks;

use std::io::Write;
use std::sync::Arc;

use proptest::test_runner::{Config, RngSeed};
use uuid::Uuid;

use crate::zfile::{Algorithm, ZFileWriter};
use crate::{Image, Layer, LayerWriter, Result, to_usize, wrapper};

const SAMPLE_SIZE: u64 = 64 << 10;

fn seeded(cases: u32) -> Config {
    Config { cases, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() }
}

/// Bytes that differ from place to place, so that misplaced data shows.
fn pattern(seed: u8, len: usize) -> Vec<u8> {
    (0..len).map(|i| (i * 31 + i / 509).to_le_bytes()[0] ^ seed).collect()
}

/// A small layer with data, an unaligned run, a zeroed range and gaps; and what it reads as.
fn sample() -> (Vec<u8>, Vec<u8>) {
    let mut content = vec![0; to_usize(SAMPLE_SIZE)];
    let mut writer = LayerWriter::new(Vec::new(), Uuid::from_u128(1), SAMPLE_SIZE).unwrap();
    for (offset, len) in [(512, 1024), (8192, 8192)] {
        content[offset..][..len].copy_from_slice(&pattern(1, len));
        writer.write(offset as u64, &content[offset..][..len]).unwrap();
    }
    writer.zero(32768, 4096).unwrap();
    (writer.finish().unwrap(), content)
}

fn compress(bytes: &[u8], algorithm: Algorithm, block_size: u32) -> Vec<u8> {
    let mut writer = ZFileWriter::new(Vec::new(), algorithm, block_size).unwrap();
    writer.write_all(bytes).unwrap();
    writer.finish().unwrap()
}

fn wrap(payload: &[u8]) -> Vec<u8> {
    let len = payload.len() as u64;
    [&wrapper::prefix(len).unwrap(), payload, &wrapper::suffix(len)].concat()
}

fn open(file: Vec<u8>) -> Result<Arc<Layer>> {
    Layer::open(Arc::new(file)).map(Arc::new)
}

fn read_sample(file: Vec<u8>) -> Result<Vec<u8>> {
    let mut content = vec![1; to_usize(SAMPLE_SIZE)];
    Image::new([open(file)?])?.read(0, &mut content)?;
    Ok(content)
}
