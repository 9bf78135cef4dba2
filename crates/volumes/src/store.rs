//! The folder that holds all volumes.
//!
//! ```text
//!  names/TEAM/NAME    a link whose text is the volume's id
//!  trees/ID/about     its team, its name and its key
//!          /live      there until the volume is deleted
//!          /files/    what sandboxes and the API see
//!          /uploads/  files that the API is still receiving
//!  deleting/ID        its `live`, until its files are gone
//! ```
//!
//! Each change takes effect by one atomic call, so nodes that share the folder need no lock. A
//! deleted volume keeps its empty `files`, so that a sandbox which has it mounted can still resume.

use std::fs::{self, DirBuilder, File, Permissions};
use std::io::{self, ErrorKind, Write};
use std::os::unix::fs::{DirBuilderExt, PermissionsExt, chown, symlink};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use serde::{Deserialize, Serialize};
use tokio::sync::Semaphore;
use uuid::Uuid;

use crate::error::{Context, Error, Result, blocking};
use crate::space::{Meters, Space};
use crate::{Volume, tree};

const MAX_NAME_BYTES: usize = 128;

/// How many threads may wait for the folder. A share that hangs must not take all of the node's.
const THREADS: usize = 64;

/// The owner of a deleted volume's folder. No container has this id, so none can write there.
const NOBODY: u32 = 1 << 30;

/// Where a store is.
pub struct Options {
    /// Its folder.
    pub dir: PathBuf,
    /// Whether the operator chose the folder. Such a one is never made, since it may be missing
    /// only because a share is not mounted.
    pub is_configured: bool,
    /// The free space that writes must leave on its filesystem.
    pub reserve_bytes: u64,
}

/// All teams' volumes. Its functions block, and belong in [`Store::run`].
pub struct Store {
    pub(crate) options: Options,
    pub(crate) space: Space,
    /// What has gone through this node.
    pub meters: Meters,
    threads: Arc<Semaphore>,
}

/// The stored form of the file `about`.
#[derive(Serialize, Deserialize)]
pub(crate) struct About {
    pub team: String,
    pub name: String,
    /// Signs its tokens and its file handles.
    pub key: [u8; 32],
}

impl Store {
    /// This does not touch the folder.
    pub fn new(options: Options) -> Arc<Self> {
        let (space, meters) = Default::default();
        Arc::new(Self { options, space, meters, threads: Arc::new(Semaphore::new(THREADS)) })
    }

    /// Does `work` on a thread that may block.
    pub async fn run<T: Send + 'static>(
        self: &Arc<Self>,
        work: impl FnOnce(&Arc<Self>) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let (store, turn) = (self.clone(), self.threads.clone().acquire_owned().await);
        blocking(move || {
            let _turn = turn;
            work(&store)
        })
        .await
    }

    /// Makes an empty volume in which every user may write.
    pub fn create(self: &Arc<Self>, team: &str, name: &str) -> Result<Volume> {
        const CREATE: &str = "create the volume";
        if !is_name(name) {
            return Err(Error::Invalid(format!(
                "a volume's name must be 1 to {MAX_NAME_BYTES} letters, digits, '_' or '-'"
            )));
        }
        self.check_present()?;
        let (id, mut key) = (Uuid::new_v4().to_string(), [0; 32]);
        getrandom::fill(&mut key).expect("the kernel's random source works");
        let (tree, names) = (self.tree(&id), self.names(team));
        let about = About { team: team.into(), name: name.into(), key };
        let made = self.make_tree(&tree, &about).and_then(|()| make_private(&names));
        if let Err(error) = made.and_then(|()| symlink(&id, names.join(name))) {
            // Nobody has been told of it, so what cannot be removed does no harm.
            let _ = fs::remove_dir_all(&tree);
            return match error.kind() {
                ErrorKind::AlreadyExists => {
                    Err(Error::Invalid(format!("the volume {name:?} exists already")))
                }
                _ => Err(error).doing(CREATE),
            };
        }
        names.ancestors().take(3).try_for_each(sync).doing(CREATE)?;
        self.open(&id)
    }

    fn make_tree(&self, tree: &Path, about: &About) -> io::Result<()> {
        [self.deleting(), tree.join("files"), tree.join("uploads")]
            .iter()
            .try_for_each(|it| make_private(it))?;
        fs::set_permissions(tree.join("files"), Permissions::from_mode(0o777))?;
        File::create(tree.join("live"))?;
        let mut file = File::create(tree.join("about"))?;
        file.write_all(&serde_json::to_vec(about)?)?;
        file.sync_all()?;
        tree.ancestors().take(2).try_for_each(sync)
    }

    /// The name and the id of each of a team's volumes, by name.
    pub fn list(&self, team: &str) -> Result<Vec<(String, String)>> {
        self.check_present()?;
        let mut all = Vec::new();
        for name in names_in(&self.names(team)).doing("list volumes")? {
            all.extend(self.id_of(team, &name)?.map(|id| (name, id)));
        }
        all.sort();
        Ok(all)
    }

    /// The teams that have had a volume.
    pub fn teams(&self) -> Result<Vec<String>> {
        names_in(&self.options.dir.join("names")).doing("list volumes")
    }

    /// The id of the team's volume of this name.
    pub fn id_of(&self, team: &str, name: &str) -> Result<Option<String>> {
        if !is_name(name) {
            return Ok(None);
        }
        match fs::read_link(self.names(team).join(name)) {
            Ok(id) => Ok(Some(id.to_string_lossy().into_owned())),
            Err(error) if error.kind() == ErrorKind::NotFound => {
                self.check_present().map(|()| None)
            }
            Err(error) => Err(error).doing("find the volume"),
        }
    }

    /// The volume with this id, unless it is another team's or has been deleted.
    pub fn get(self: &Arc<Self>, team: &str, id: &str) -> Result<Volume> {
        let volume = self.open(id)?;
        match volume.team() == team && volume.is_live().doing("find the volume")? {
            true => Ok(volume),
            false => Err(Error::no_volume(id)),
        }
    }

    /// The volume with this id, whoever has it, and even if it has been deleted.
    pub fn open(self: &Arc<Self>, id: &str) -> Result<Volume> {
        if !Uuid::try_parse(id).is_ok_and(|parsed| parsed.to_string() == id) {
            return Err(Error::no_volume(id));
        }
        let tree = self.tree(id);
        let open = || {
            let about = serde_json::from_slice(&fs::read(tree.join("about"))?)?;
            io::Result::Ok((about, File::open(tree.join("files"))?))
        };
        match open() {
            Ok((about, root)) => Ok(Volume::new(self.clone(), id.into(), about, root)),
            Err(error) if error.kind() == ErrorKind::NotFound => {
                self.check_present().and(Err(Error::no_volume(id)))
            }
            Err(error) => Err(error).doing("open the volume"),
        }
    }

    /// Deletes a volume. Its files stay until [`Self::finish_deleting`].
    pub fn delete(self: &Arc<Self>, team: &str, id: &str) -> Result<()> {
        const DELETE: &str = "delete the volume";
        let volume = self.get(team, id)?;
        match fs::rename(self.tree(id).join("live"), self.deleting().join(id)) {
            Err(error) if error.kind() == ErrorKind::NotFound => return Err(Error::no_volume(id)),
            renamed => renamed.and_then(|()| sync(&self.deleting())).doing(DELETE)?,
        }
        self.space.forget(team, id);
        self.close(&volume)
    }

    /// Frees a deleted volume's name, and keeps containers from adding to its top folder.
    fn close(&self, volume: &Volume) -> Result<()> {
        const DELETE: &str = "delete the volume";
        if self.id_of(volume.team(), volume.name())?.as_deref() == Some(volume.id()) {
            let link = self.names(volume.team()).join(volume.name());
            unless_missing(fs::remove_file(link)).doing(DELETE)?;
        }
        chown(volume.folder(), Some(NOBODY), Some(NOBODY))
            .and_then(|()| fs::set_permissions(volume.folder(), Permissions::from_mode(0o555)))
            .doing(DELETE)
    }

    /// Removes the files of all deleted volumes, also of those that an earlier server began on.
    pub fn finish_deleting(self: &Arc<Self>) -> Result<()> {
        const REMOVE: &str = "remove a deleted volume's files";
        let finish = |id: &String| {
            let volume = self.open(id)?;
            self.close(&volume)?;
            tree::empty(&volume.root).doing(REMOVE)?;
            unless_missing(fs::remove_dir_all(self.tree(id).join("uploads"))).doing(REMOVE)?;
            unless_missing(fs::remove_file(self.deleting().join(id))).map(drop).doing(REMOVE)
        };
        let outcomes: Vec<_> =
            names_in(&self.deleting()).doing(REMOVE)?.iter().map(finish).collect();
        outcomes.into_iter().collect()
    }

    fn check_present(&self) -> Result<()> {
        let Options { dir, is_configured, .. } = &self.options;
        if !is_configured || dir.is_dir() {
            return Ok(());
        }
        let dir = dir.display();
        Err(Error::Away(format!("volumes.dir is {dir}, which is no folder; mount it, or make it")))
    }

    pub(crate) fn tree(&self, id: &str) -> PathBuf {
        self.options.dir.join("trees").join(id)
    }

    fn names(&self, team: &str) -> PathBuf {
        self.options.dir.join("names").join(team)
    }

    fn deleting(&self) -> PathBuf {
        self.options.dir.join("deleting")
    }
}

fn is_name(name: &str) -> bool {
    (1..=MAX_NAME_BYTES).contains(&name.len())
        && name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"_-".contains(&byte))
}

/// Guests choose their files' owners and modes, setuid included, so no user of the host may reach them.
fn make_private(folder: &Path) -> io::Result<()> {
    DirBuilder::new().recursive(true).mode(0o700).create(folder)
}

fn sync(folder: &Path) -> io::Result<()> {
    File::open(folder)?.sync_all()
}

fn names_in(folder: &Path) -> io::Result<Vec<String>> {
    let entries = unless_missing(fs::read_dir(folder))?.into_iter().flatten();
    entries.map(|entry| Ok(entry?.file_name().to_string_lossy().into_owned())).collect()
}

pub(crate) fn unless_missing<T>(outcome: io::Result<T>) -> io::Result<Option<T>> {
    match outcome {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
        outcome => outcome.map(Some),
    }
}
