//! A layer from a registry or a repository: LSMT, perhaps in a ZFile, perhaps in a tar.

use std::io::Write;
use std::sync::Arc;

use ortet_overlaybd::zfile::{Algorithm, ZFileWriter};
use ortet_overlaybd::{Image, Layer, LayerWriter, Result, wrapper};
use uuid::Uuid;

const SIZE: usize = 32 << 10;

pub fn read(input: &[u8]) -> bool {
    let read = || {
        let image = Image::new([Arc::new(Layer::open(Arc::new(input.to_vec()))?)])?;
        let _ = image.read(image.size().saturating_sub(512), &mut [0; 512]);
        image.read(0, &mut [0; SIZE])
    };
    read().is_ok()
}

pub fn seeds() -> Vec<Vec<u8>> {
    let make = || -> Result<_> {
        let mut writer = LayerWriter::new(Vec::new(), Uuid::from_u128(1), SIZE as u64)?;
        writer.write(512, &[1; 1024])?;
        writer.zero(8192, 4096)?;
        let checked = writer.finish()?;
        // As other tools write it, with no checksum to stop a bad value early.
        let (mut plain, trailer) = (checked.clone(), checked.len() - 4096);
        [0, trailer].into_iter().for_each(|block| plain[block + 134..block + 390].fill(0));
        let mut seeds = vec![checked, plain.clone()];
        for algorithm in [Algorithm::Lz4, Algorithm::Zstd] {
            let mut writer = ZFileWriter::new(Vec::new(), algorithm, 4096)?;
            writer.write_all(&plain)?;
            let mut zfile = writer.finish()?;
            let trailer = zfile.len() - 512;
            zfile[trailer + 32] &= !16;
            let len = zfile.len() as u64;
            seeds.push([&wrapper::prefix(len)?, &zfile[..], &wrapper::suffix(len)].concat());
            seeds.push(zfile);
        }
        Ok(seeds)
    };
    make().expect("memory takes any write")
}
