//! The image's users and groups, read as `docker exec` reads them, and paths as a user means them.

use std::fs::{self, DirBuilder, File};
use std::io::{ErrorKind, Read};
use std::os::unix::fs::{DirBuilderExt, chown};
use std::path::{Component, Path, PathBuf};

use crate::error::{Code, Context, Result, invalid, on_file};

/// How much of `/etc/passwd` and `/etc/group` is read.
const MAX_DATABASE_BYTES: u64 = 16 << 20;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Owner {
    pub uid: u32,
    pub gid: u32,
}

#[derive(Debug, PartialEq, Eq)]
pub struct User {
    /// Absent for a uid that has no account.
    pub name: Option<String>,
    pub owner: Owner,
    /// Every group, the primary one first.
    pub groups: Vec<u32>,
    pub home: PathBuf,
}

/// A line of `/etc/passwd` or `/etc/group`, which agree on the first three fields.
struct Record<'a> {
    name: &'a str,
    id: u32,
    rest: &'a str,
}

impl Record<'_> {
    /// A field after the id.
    fn field(&self, index: usize) -> &str {
        self.rest.split(':').nth(index).unwrap_or_default()
    }
}

fn records(text: &str) -> impl Iterator<Item = Record<'_>> {
    text.lines().filter(|line| !line.starts_with('#')).filter_map(|line| {
        let mut fields = line.trim().splitn(4, ':');
        Some(Record {
            name: fields.next()?,
            id: number(fields.nth(1)?)?,
            rest: fields.next().unwrap_or_default(),
        })
    })
}

/// Parses a user or group id. `u32::MAX` is refused: to the kernel it means "leave unchanged", so
/// the process would stay root.
pub fn number(text: &str) -> Option<u32> {
    text.parse().ok().filter(|id| *id != u32::MAX)
}

/// Finds a record by name or number. A number need not have one, and neither does `root`.
fn look_up<'a>(text: &'a str, wanted: &str) -> Option<(u32, Option<Record<'a>>)> {
    let id = number(wanted);
    match records(text).find(|record| id.map_or(record.name == wanted, |id| record.id == id)) {
        Some(record) => Some((record.id, Some(record))),
        None => Some((id.or((wanted == "root").then_some(0))?, None)),
    }
}

pub struct Users {
    passwd: String,
    group: String,
}

impl Users {
    /// Reads both databases. An image need not have them.
    pub fn load() -> Self {
        let read = |path| {
            let mut bytes = Vec::with_capacity(4096);
            let _ = File::open(path)
                .and_then(|file| file.take(MAX_DATABASE_BYTES).read_to_end(&mut bytes));
            String::from_utf8_lossy(&bytes).into_owned()
        };
        Self { passwd: read("/etc/passwd"), group: read("/etc/group") }
    }

    /// Resolves `user` or `user:group`, each a name or a number. Empty means root.
    pub fn find(&self, spec: &str) -> Result<User> {
        let (user, group) = spec.split_once(':').unwrap_or((spec, ""));
        let (uid, account) = look_up(&self.passwd, if user.is_empty() { "0" } else { user })
            .ok_or_else(|| Code::Unauthenticated.error(format!("invalid username: '{user}'")))?;
        let gid = match group {
            "" => account.as_ref().and_then(|account| number(account.field(0))).unwrap_or(0),
            _ => self
                .group_id(group)
                .ok_or_else(|| Code::Unauthenticated.error(format!("invalid group: '{group}'")))?,
        };
        let mut groups = vec![gid];
        if let (Some(account), "") = (&account, group) {
            let joined = records(&self.group)
                .filter(|group| group.field(0).split(',').any(|name| name == account.name));
            groups.extend(joined.map(|group| group.id).filter(|id| *id != gid));
        }
        let home =
            account.as_ref().map(|account| account.field(2)).filter(|home| home.starts_with('/'));
        Ok(User {
            name: account.as_ref().map(|account| account.name.into()),
            owner: Owner { uid, gid },
            groups,
            home: home.unwrap_or("/").into(),
        })
    }

    /// Resolves the argument of `COPY --chown`, where a lone number is the gid too.
    pub fn owner(&self, spec: &str) -> Result<Owner> {
        match number(spec) {
            Some(id) => Ok(Owner { uid: id, gid: id }),
            None => Ok(self.find(spec)?.owner),
        }
    }

    pub fn group_id(&self, group: &str) -> Option<u32> {
        look_up(&self.group, group).map(|(id, _)| id)
    }

    /// The names of the user and the group, or their numbers if they have none.
    pub fn names(&self, owner: Owner) -> (String, String) {
        let name = |text, id: u32| {
            records(text)
                .find(|record| record.id == id)
                .map_or_else(|| id.to_string(), |record| record.name.into())
        };
        (name(&self.passwd, owner.uid), name(&self.group, owner.gid))
    }

    /// The first id from 1000 up that no user and no group has.
    pub fn free_id(&self) -> u32 {
        let mut taken: Vec<_> =
            records(&self.passwd).chain(records(&self.group)).map(|record| record.id).collect();
        taken.sort_unstable();
        taken.into_iter().fold(1000, |free, id| free + u32::from(id == free))
    }
}

impl User {
    /// Makes a client's path absolute, as E2B does: relative paths start at the home folder, and
    /// only the empty one means the default working directory.
    pub fn resolve(&self, path: &str, workdir: Option<&str>) -> Result<PathBuf> {
        let path = if path.is_empty() { workdir.unwrap_or_default() } else { path };
        let path = match path.strip_prefix('~') {
            Some(rest) if rest.is_empty() || rest.starts_with('/') => rest.trim_start_matches('/'),
            Some(_) => {
                return Err(invalid(format!(
                    "cannot expand '{path}': only ~ and ~/ are understood"
                )));
            }
            None if path.starts_with('/') => return Ok(path.into()),
            None => path,
        };
        Ok(clean(&self.home.join(path)))
    }
}

/// Removes `.` and `..` from an absolute path, without looking at the disk.
pub fn clean(path: &Path) -> PathBuf {
    let mut cleaned = PathBuf::from("/");
    for component in path.components() {
        match component {
            Component::Normal(name) => cleaned.push(name),
            Component::ParentDir => drop(cleaned.pop()),
            _ => {}
        }
    }
    cleaned
}

/// Makes the folder `path`. It and its parents belong to `owner` if they were missing.
pub fn make_folders(path: &Path, owner: Owner) -> Result<()> {
    let missing: Vec<_> = path
        .ancestors()
        .take_while(|folder| !fs::metadata(folder).is_ok_and(|found| found.is_dir()))
        .collect();
    for folder in missing.into_iter().rev() {
        match DirBuilder::new().mode(0o755).create(folder) {
            Err(error) if error.kind() == ErrorKind::AlreadyExists => {
                if !folder.is_dir() {
                    return Err(invalid(format!(
                        "'{}' exists and is not a directory",
                        folder.display()
                    )));
                }
            }
            made => made
                .and_then(|()| chown(folder, Some(owner.uid), Some(owner.gid)))
                .doing(on_file("create", folder))?,
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn users() -> Users {
        Users {
            passwd: "root:x:0:0::/root:/bin/sh\nbroken\nann:x:1000:1001::/home/ann:/bin/sh\r\n"
                .into(),
            group: "root:x:0:\nsudo:x:27:bob,ann\nann:x:1001:\nannex:x:1003:anne\n".into(),
        }
    }

    #[test]
    fn a_name_or_its_uid_brings_home_and_groups() {
        let ann = users().find("ann").unwrap();
        assert_eq!(
            (ann.owner.uid, &ann.groups[..], &*ann.home),
            (1000, &[1001, 27][..], Path::new("/home/ann"))
        );
        assert_eq!(users().find("1000").unwrap(), ann);
    }

    #[test]
    fn an_explicit_group_replaces_all_others() {
        assert_eq!(users().find("ann:sudo").unwrap().groups, [27]);
    }

    #[test]
    fn a_uid_needs_no_account() {
        let user = users().find("1234:99").unwrap();
        assert_eq!(
            user,
            User {
                name: None,
                owner: Owner { uid: 1234, gid: 99 },
                groups: vec![99],
                home: "/".into()
            }
        );
        assert_eq!(users().find("1234").unwrap().owner.gid, 0);
        assert_eq!(users().owner("1234").unwrap().gid, 1234);
    }

    #[test]
    fn root_needs_no_account() {
        let none = Users { passwd: String::new(), group: String::new() };
        assert_eq!(none.find("root:root").unwrap().owner, Owner::default());
    }

    #[test]
    fn unknown_names_and_the_id_that_means_unchanged_are_refused() {
        for spec in ["bob", "ann:nobody", "4294967295", "-1"] {
            assert_eq!(users().find(spec).unwrap_err().code, Code::Unauthenticated, "{spec}");
        }
    }

    #[test]
    fn a_new_id_is_free_among_users_and_groups() {
        assert_eq!(users().free_id(), 1002);
    }

    #[test]
    fn relative_paths_start_at_home_and_the_empty_one_is_the_workdir() {
        let ann = users().find("ann").unwrap();
        let resolve = |path| ann.resolve(path, Some("/srv")).unwrap();
        assert_eq!(
            ["", "a/../b", "~", "~/c", "/d"].map(resolve),
            ["/srv", "/home/ann/b", "/home/ann", "/home/ann/c", "/d"].map(PathBuf::from)
        );
        assert!(ann.resolve("~bob/x", None).is_err());
    }
}
