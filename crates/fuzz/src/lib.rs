//! Fuzz targets. Each gives bytes to code that must not trust them, which may refuse them but must
//! not panic, hang or exhaust memory.

mod agent;
mod layer;

/// One reader of untrusted bytes.
pub struct Target {
    /// Its name for `cargo xtask fuzz`.
    pub name: &'static str,
    /// Reads an input, and says whether it was understood.
    pub read: fn(&[u8]) -> bool,
    /// Inputs that are understood, to start from.
    pub seeds: fn() -> Vec<Vec<u8>>,
}

/// All of them.
pub static TARGETS: [Target; 4] = [
    Target { name: "layer", read: layer::read, seeds: layer::seeds },
    Target { name: "archive", read: ortet_image::fuzz_archive, seeds: archives },
    Target { name: "packets", read: ortet_net::fuzz_packets, seeds: packets },
    Target { name: "agent", read: agent::read, seeds: agent::seeds },
];

/// A tar as a guest exports it for `COPY --from`.
fn archives() -> Vec<Vec<u8>> {
    let write = || {
        let mut tar = tar::Builder::new(Vec::new());
        let header = |kind, size| {
            let mut header = tar::Header::new_gnu();
            header.set_entry_type(kind);
            header.set_mode(0o644);
            header.set_uid(0);
            header.set_gid(0);
            header.set_size(size);
            header
        };
        tar.append_pax_extensions([("SCHILY.xattr.user.a", &b"b"[..]), ("mtime", b"1.5")])?;
        tar.append_data(&mut header(tar::EntryType::Regular, 4), "a/file", &b"text"[..])?;
        tar.append_link(&mut header(tar::EntryType::Link, 0), "a/hard", "a/file")?;
        tar.append_link(&mut header(tar::EntryType::Symlink, 0), "long".repeat(30), "a")?;
        tar.into_inner()
    };
    vec![write().expect("memory takes any write")]
}

fn packets() -> Vec<Vec<u8>> {
    let syn = b"\x45\0\0\x28\0\0\0\0\x40\x06\0\0\xa9\xfe\0\x15\xc0\0\x02\x01\
                \x80\0\0\x50\0\0\0\x01\0\0\0\0\x50\x02\xff\xff\0\0\0\0";
    let query = b"\0\x01\x01\0\0\x01\0\0\0\0\0\0\x03one\x04test\0\0\x01\0\x01";
    let name = b"\0\0\x02\0\x9c\x01\0\0\x11\0\0\0\x0d\0\x0b\0\0\x08one.test";
    let hello = [&b"\x16\x03\x01\0\x40\x01\0\0\x3c"[..], &[3; 34], name].concat();
    vec![syn.into(), query.into(), hello, b"GET / HTTP/1.1\r\nHost: one.test\r\n\r\n".into()]
}

#[cfg(test)]
mod tests {
    #[test]
    fn every_target_understands_its_seeds_and_survives_damage_to_them() {
        let mut rng = fastrand::Rng::with_seed(1);
        for target in &super::TARGETS {
            for (number, seed) in (target.seeds)().into_iter().enumerate() {
                assert!((target.read)(&seed), "{} refuses its seed {number}", target.name);
                for _ in 0..50 {
                    let mut damaged = seed.clone();
                    damaged[rng.usize(..seed.len())] = rng.u8(..);
                    (target.read)(&damaged);
                }
            }
        }
    }
}
