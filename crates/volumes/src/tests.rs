use std::fs::{self, File};
use std::io;
use std::os::unix::fs::{MetadataExt, symlink};
use std::path::PathBuf;
use std::sync::Arc;

use bytes::Bytes;
use futures_util::{TryStreamExt, stream};
use rustix::fs::{CWD, FileType, Mode};
use tempfile::TempDir;

use crate::volume::look_up;
use crate::*;

pub(crate) struct Rig {
    folder: TempDir,
    pub store: Arc<Store>,
}

fn store_in(dir: PathBuf) -> Arc<Store> {
    Store::new(Options { dir, is_configured: true, reserve_bytes: 0 })
}

impl Rig {
    pub fn new() -> Self {
        let folder = tempfile::tempdir().unwrap();
        Self { store: store_in(folder.path().into()), folder }
    }

    /// As another node or a later server has it.
    pub fn second_store(&self) -> Arc<Store> {
        store_in(self.folder.path().into())
    }

    pub fn volume(&self, name: &str) -> Arc<Volume> {
        self.store.create("team", name).unwrap().into()
    }

    /// A file that is in no volume.
    pub fn outside(&self) -> PathBuf {
        let path = self.folder.path().join("outside");
        fs::write(&path, "private").map(|()| path).unwrap()
    }
}

async fn write(volume: &Arc<Volume>, path: &str, data: &[u8]) -> Result<Entry> {
    let chunks = stream::iter([Ok(Bytes::copy_from_slice(data))]);
    volume.write(path, Permissions::default(), true, chunks).await
}

async fn read(volume: &Arc<Volume>, path: &str) -> Result<Vec<u8>> {
    Ok(volume.read(path).await?.1.try_collect::<Vec<_>>().await?.concat())
}

#[test]
fn a_name_is_its_teams_own_and_is_free_again_after_a_delete() {
    let rig = Rig::new();
    let (store, first) = (&rig.store, rig.volume("a"));
    for name in ["a", "", "../a", "a b", &"a".repeat(129)] {
        assert!(matches!(store.create("team", name), Err(Error::Invalid(_))), "{name}");
    }
    store.create("other", "a").unwrap();
    assert!(matches!(store.delete("other", first.id()), Err(Error::NotFound(_))));
    store.delete("team", first.id()).unwrap();
    let second = rig.volume("a");
    assert!(matches!(store.delete("team", first.id()), Err(Error::NotFound(_))));
    rig.second_store().finish_deleting().unwrap();
    assert_eq!(store.list("team").unwrap(), [("a".into(), second.id().into())]);
}

#[test]
fn a_share_that_is_not_mounted_is_not_taken_for_an_empty_one() {
    let store = store_in(Rig::new().folder.path().join("share"));
    assert!(matches!(store.create("team", "a"), Err(Error::Away(_))));
    assert!(matches!(store.list("team"), Err(Error::Away(_))));
}

#[test]
fn a_token_holds_for_its_own_volume_until_it_expires() {
    let rig = Rig::new();
    let (own, other) = (rig.volume("a"), rig.volume("b"));
    assert!(rig.second_store().open(own.id()).unwrap().accepts(&own.token()));
    let expired = own.token_until(jiff::Timestamp::now().as_second() - 1);
    for token in [other.token(), format!("9{expired}"), expired, ".".into(), String::new()] {
        assert!(!own.accepts(&token), "{token}");
    }
}

#[tokio::test]
async fn no_path_leads_out_of_a_volume() {
    let rig = Rig::new();
    let (volume, outside) = (rig.volume("a"), rig.outside());
    let inside = |name| volume.folder().join(name);
    symlink(&outside, inside("absolute")).unwrap();
    symlink("../../..", inside("up")).unwrap();
    rustix::fs::mknodat(CWD, inside("pipe"), FileType::Fifo, Mode::RWXU, 0).unwrap();
    for path in ["absolute", "up/outside", "../../../outside", "pipe", "a\0b", ""] {
        assert!(matches!(read(&volume, path).await, Err(Error::Invalid(_))), "{path}");
    }
    let open = Permissions { uid: Some(7), gid: None, mode: Some(0o777) };
    assert!(volume.list("up", 1).await.is_err() && volume.remove("up/outside").await.is_err());
    assert!(write(&volume, "up/outside", b"x").await.is_err());
    assert!(volume.make_folder("up/new", open, true).await.is_err());
    assert!(volume.update("up/outside", open).await.is_err());
    assert_eq!(volume.list("/", MAX_DEPTH).await.unwrap().len(), 3);
    // These act on the links themselves.
    volume.update("absolute", open).await.unwrap();
    write(&volume, "absolute", b"x").await.unwrap();
    volume.remove("up").await.unwrap();
    let found = outside.metadata().unwrap();
    assert_eq!((fs::read(&outside).unwrap(), found.mode() & 0o111), (b"private".to_vec(), 0));
    assert_ne!(found.uid(), 7);

    symlink("./absolute", inside("within")).unwrap();
    assert_eq!(read(&volume, "/within").await.unwrap(), b"x");
}

#[tokio::test]
async fn a_listing_of_long_links_is_refused_before_it_fills_the_memory() {
    let rig = Rig::new();
    let volume = rig.volume("a");
    let link = volume.folder().join("link");
    symlink("x".repeat(4000), &link).unwrap();
    for index in 0..9000 {
        fs::hard_link(&link, volume.folder().join(index.to_string())).unwrap();
    }
    assert!(matches!(volume.list("/", 1).await, Err(Error::Invalid(_))));
}

#[tokio::test]
async fn an_upload_that_breaks_off_leaves_the_old_file() {
    let rig = Rig::new();
    let volume = rig.volume("a");
    write(&volume, "a/b", b"old").await.unwrap();
    let chunks = [Ok(Bytes::from(vec![1; 3 << 20])), Err(io::ErrorKind::BrokenPipe.into())];
    volume.write("a/b", Permissions::default(), true, stream::iter(chunks)).await.unwrap_err();
    assert_eq!(read(&volume, "a/b").await.unwrap(), b"old");
    assert!(rig.store.measure("team").unwrap()[volume.id()] < 1 << 20);
}

#[tokio::test]
async fn a_write_past_the_quota_is_refused_until_files_are_deleted() {
    let rig = Rig::new();
    let (volume, store) = (rig.volume("a"), Arc::downgrade(&rig.store));
    let left =
        move |team: &str| Some((3_u64 << 20).saturating_sub(store.upgrade()?.bytes_of(team)));
    rig.store.limit_by(Box::new(left));
    let data = vec![1; 2 << 20];
    write(&volume, "first", &data).await.unwrap();
    assert!(matches!(write(&volume, "second", &data).await, Err(Error::Full(_))));
    volume.remove("first").await.unwrap();
    rig.store.measure("team").unwrap();
    write(&volume, "second", &data).await.unwrap();
}

#[tokio::test]
async fn a_tree_of_any_depth_is_removed_and_cannot_hide_from_the_quota() {
    let rig = Rig::new();
    let volume = rig.volume("a");
    let mut folder = File::open(volume.folder()).unwrap();
    for _ in 0..3000 {
        rustix::fs::mkdirat(&folder, "d", Mode::RWXU).unwrap();
        folder = look_up(&folder, "d").unwrap();
    }
    drop(folder);
    assert!(rig.store.measure("team").unwrap()[volume.id()] > 1 << 40);
    volume.remove("d").await.unwrap();
    assert!(volume.list("/", 1).await.unwrap().is_empty());
}
