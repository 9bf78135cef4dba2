//! Makes a dataset on a builder's root disk.
//!
//! A boot puts `/dev`, `/proc`, `/tmp` and more on its disk, in place of whatever has those names. A
//! dataset must have its own files and no others. So they are unpacked in a folder, which takes the
//! place of the root at the very end.

use std::fs::{self, Permissions};
use std::io;
use std::os::unix::fs::{MetadataExt, PermissionsExt, chown};
use std::path::Path;
use std::sync::Arc;

use ortet_agent_proto::control::DatasetTar;

use super::{Merge, Rules, remove, store, unpack};
use crate::error::{Context, Result, blocking, on_file};
use crate::system::disk::{Disk, SpaceReserver};
use crate::system::{container, mounts, times_of};
use crate::users::Owner;
use crate::web::{BodyReader, Request};

const FOLDER: &str = "/.ortet-dataset";

pub async fn receive(disk: Arc<Disk>, kind: DatasetTar, request: Request) -> Result<()> {
    let mut tar = BodyReader::new(request.into_body());
    blocking(move || {
        fs::create_dir_all(FOLDER).doing(on_file("create", FOLDER))?;
        let rules = match kind {
            DatasetTar::Layer => Rules::Layer,
            DatasetTar::Files(uid, gid) => {
                let owner = Owner { uid, gid };
                container::check_owner(owner, Path::new("/"))?;
                chown(FOLDER, Some(uid), Some(gid)).doing(on_file("set the owner of", FOLDER))?;
                let (destination, owner) = ("/".into(), Some(owner));
                Rules::Merge(Merge {
                    destination,
                    top: None,
                    owner,
                    mode: None,
                    keep_folders: false,
                })
            }
        };
        let mut room = SpaceReserver::new(&disk);
        mounts::on_bare_folder(FOLDER, || {
            unpack(&mut tar, &rules, &mut |bytes| room.reserve(bytes))
        })
    })
    .await
}

pub async fn finish() -> Result<()> {
    blocking(|| {
        mounts::on_bare_root(|| replace_root().doing("move the dataset's files into place"))
    })
    .await
}

fn replace_root() -> io::Result<()> {
    let (root, folder) = (Path::new("/"), Path::new(FOLDER));
    // An image may have no layer.
    fs::create_dir_all(folder)?;
    for entry in fs::read_dir(root)? {
        let path = entry?.path();
        if path != folder {
            remove(&path)?;
        }
    }
    let attributes = fs::metadata(folder)?;
    for entry in fs::read_dir(folder)? {
        let entry = entry?;
        fs::rename(entry.path(), root.join(entry.file_name()))?;
    }
    fs::remove_dir(folder)?;
    chown(root, Some(attributes.uid()), Some(attributes.gid()))?;
    fs::set_permissions(root, Permissions::from_mode(attributes.mode()))?;
    store::set_times(root, &times_of(&attributes))
}
