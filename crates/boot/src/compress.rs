//! Undoes the compression that kernels and modules come in.

use std::io::{self, Read};

/// No kernel or module is larger, debug symbols included.
const MAX_BYTES: usize = 1 << 30;
const LZ4_BLOCK_BYTES: usize = 8 << 20;

/// Decompresses the one stream that `data` starts with. Bytes after it are ignored, since a
/// bzImage's payload ends with its size. An ELF file is returned as it is.
pub(crate) fn decompress(data: &[u8]) -> io::Result<Vec<u8>> {
    match data {
        [0x7f, b'E', b'L', b'F', ..] => Ok(data.to_vec()),
        [0x28, 0xb5, 0x2f, 0xfd, ..] => read(zstd::Decoder::with_buffer(data)?.single_frame()),
        [0xfd, b'7', b'z', b'X', b'Z', ..] => read(lzma_rust2::XzReader::new(data, false)),
        [0x1f, 0x8b, ..] => read(flate2::bufread::GzDecoder::new(data)),
        [0x02, 0x21, 0x4c, 0x18, blocks @ ..] => legacy_lz4(blocks),
        _ => Err(io::Error::other("it is not compressed with zstd, xz, gzip or LZ4")),
    }
}

fn read(decoder: impl Read) -> io::Result<Vec<u8>> {
    let mut out = Vec::new();
    decoder.take(MAX_BYTES as u64 + 1).read_to_end(&mut out)?;
    check_size(&out)?;
    Ok(out)
}

fn legacy_lz4(mut blocks: &[u8]) -> io::Result<Vec<u8>> {
    let mut out = Vec::new();
    while let Some((length, rest @ [_, ..])) = blocks.split_first_chunk() {
        let (block, rest) = rest
            .split_at_checked(u32::from_le_bytes(*length) as usize)
            .ok_or(io::ErrorKind::UnexpectedEof)?;
        out.extend(lz4_flex::decompress(block, LZ4_BLOCK_BYTES).map_err(io::Error::other)?);
        check_size(&out)?;
        blocks = rest;
    }
    Ok(out)
}

fn check_size(out: &[u8]) -> io::Result<()> {
    if out.len() > MAX_BYTES {
        return Err(io::Error::other(format!("it unpacks to more than {MAX_BYTES} bytes")));
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use std::io::Write;

    use super::*;

    #[test]
    fn the_size_that_follows_a_payload_is_ignored() {
        let plain = b"a kernel".repeat(1000);
        let mut gzip = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::fast());
        gzip.write_all(&plain).unwrap();
        let block = lz4_flex::compress(&plain);
        let length = u32::try_from(block.len()).unwrap().to_le_bytes();
        let lz4 = [&[0x02, 0x21, 0x4c, 0x18], &length, &block[..]].concat();
        for mut payload in [gzip.finish().unwrap(), zstd::encode_all(&plain[..], 1).unwrap(), lz4] {
            payload.extend(8000u32.to_le_bytes());
            assert_eq!(decompress(&payload).unwrap(), plain);
        }
    }
}
