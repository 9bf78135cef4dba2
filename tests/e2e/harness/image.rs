//! Small OCI images, made from the host's static BusyBox.

use std::fs;
use std::io::Read;
use std::path::Path;
use std::process::Command;

use serde_json::{Value, json};
use sha2::{Digest, Sha256};
use tar::{EntryType, Header};

const BUSYBOX: &str = "/bin/busybox";

/// One layer. Paths are relative to the root, and belong to root.
#[derive(Default)]
pub struct Layer(Vec<(Header, String, Vec<u8>)>);

impl Layer {
    pub fn folder(self, path: &str, mode: u32) -> Self {
        self.entry(EntryType::Directory, path, mode, Vec::new())
    }

    pub fn file(self, path: &str, mode: u32, contents: impl Into<Vec<u8>>) -> Self {
        self.entry(EntryType::Regular, path, mode, contents.into())
    }

    pub fn symlink(self, path: &str, target: &str) -> Self {
        let mut layer = self.entry(EntryType::Symlink, path, 0o777, Vec::new());
        layer.0.last_mut().unwrap().0.set_link_name(target).unwrap();
        layer
    }

    /// Adds BusyBox, which acts as the program that it is named after.
    pub fn program(self, path: &str) -> Self {
        self.file(
            path,
            0o755,
            fs::read(BUSYBOX).expect("the tests need the package busybox-static"),
        )
    }

    fn entry(mut self, kind: EntryType, path: &str, mode: u32, contents: Vec<u8>) -> Self {
        let mut header = Header::new_gnu();
        header.set_entry_type(kind);
        header.set_mode(mode);
        header.set_uid(0);
        header.set_gid(0);
        header.set_size(contents.len() as u64);
        self.0.push((header, path.to_owned(), contents));
        self
    }

    pub fn tar(self) -> Vec<u8> {
        let mut tar = tar::Builder::new(Vec::new());
        for (mut header, path, contents) in self.0 {
            tar.append_data(&mut header, path, &contents[..]).unwrap();
        }
        tar.into_inner().unwrap()
    }
}

/// An image with uncompressed layers.
#[derive(Default)]
pub struct Image {
    layers: Vec<Vec<u8>>,
    config: Value,
    architecture: Option<&'static str>,
    pub is_overlaybd: bool,
}

impl Image {
    /// Every BusyBox program in `/bin`, and the users `root` (the default) and `user`. It has no bash.
    pub fn busybox() -> Self {
        let mut layer = Layer::default()
            .folder("bin", 0o755)
            .folder("etc", 0o755)
            .folder("home", 0o755)
            .folder("home/user", 0o777)
            .folder("root", 0o700)
            .folder("tmp", 0o1777)
            .file(
                "etc/passwd",
                0o644,
                "root:x:0:0::/root:/bin/sh\nuser:x:1000:1000::/home/user:/bin/sh\n",
            )
            .file("etc/group", 0o644, "root:x:0:\nuser:x:1000:\n")
            .program("bin/busybox");
        let names = Command::new(BUSYBOX).arg("--list").output().unwrap().stdout;
        for name in str::from_utf8(&names).unwrap().lines().filter(|name| *name != "busybox") {
            layer = layer.symlink(&format!("bin/{name}"), "busybox");
        }
        Self::default().layer(layer)
    }

    pub fn layer(self, layer: Layer) -> Self {
        self.tar(layer.tar())
    }

    /// Adds a layer that is a tar already.
    pub fn tar(mut self, tar: Vec<u8>) -> Self {
        self.layers.push(tar);
        self
    }

    /// Adds an overlaybd layer. All of the image's layers must be such.
    pub fn overlaybd(self, blob: Vec<u8>) -> Self {
        Self { is_overlaybd: true, ..self.tar(blob) }
    }

    /// Sets the image's `config` object: `Env`, `User`, `WorkingDir` and so on.
    pub fn config(self, config: Value) -> Self {
        Self { config, ..self }
    }

    pub fn architecture(self, name: &'static str) -> Self {
        Self { architecture: Some(name), ..self }
    }

    /// Writes an OCI layout with the tag `latest`, and gives its name for `ortet pull` and skopeo.
    pub fn write(&self, folder: &Path) -> String {
        let blobs = folder.join("blobs/sha256");
        fs::create_dir_all(&blobs).unwrap();
        let blob = |kind: &str, bytes: &[u8]| {
            let hash = sha256(bytes);
            fs::write(blobs.join(&hash), bytes).unwrap();
            let kind = format!("application/vnd.oci.image.{kind}");
            json!({"mediaType": kind, "digest": format!("sha256:{hash}"), "size": bytes.len()})
        };
        let mut layers: Vec<_> = self.layers.iter().map(|tar| blob("layer.v1.tar", tar)).collect();
        for layer in layers.iter_mut().filter(|_| self.is_overlaybd) {
            layer["annotations"] =
                json!({"containerd.io/snapshot/overlaybd/blob-digest": layer["digest"]});
        }
        let diff_ids: Vec<_> = layers.iter().map(|layer| &layer["digest"]).collect();
        let config = json!({
            "architecture": self.architecture.unwrap_or("amd64"),
            "os": "linux",
            "config": self.config.as_object().cloned().unwrap_or_default(),
            "rootfs": {"type": "layers", "diff_ids": diff_ids},
        });
        let config = blob("config.v1+json", config.to_string().as_bytes());
        let manifest = json!({"schemaVersion": 2, "config": config, "layers": layers});
        let mut manifest = blob("manifest.v1+json", manifest.to_string().as_bytes());
        manifest["annotations"] = json!({"org.opencontainers.image.ref.name": "latest"});
        let index = json!({"schemaVersion": 2, "manifests": [manifest]});
        fs::write(folder.join("index.json"), index.to_string()).unwrap();
        fs::write(folder.join("oci-layout"), r#"{"imageLayoutVersion": "1.0.0"}"#).unwrap();
        format!("oci:{}:latest", folder.display())
    }
}

pub fn gzip(bytes: &[u8]) -> Vec<u8> {
    let mut packed = Vec::new();
    flate2::read::GzEncoder::new(bytes, Default::default()).read_to_end(&mut packed).unwrap();
    packed
}

pub fn sha256(bytes: impl AsRef<[u8]>) -> String {
    hex::encode(Sha256::digest(bytes))
}

/// This many MiB that do not compress.
pub fn noise(mib: u64) -> Vec<u8> {
    let mut data = Vec::new();
    fs::File::open("/dev/urandom").unwrap().take(mib << 20).read_to_end(&mut data).unwrap();
    data
}
