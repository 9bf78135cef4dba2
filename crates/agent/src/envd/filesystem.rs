//! envd's filesystem service.

use std::fs;
use std::io::ErrorKind;
use std::path::{Path, PathBuf};

use http::StatusCode;
use serde::Deserialize;
use serde_json::json;

use super::connect::{Empty, unary};
use super::entry::{Entry, stat};
use super::{Caller, View, watch};
use crate::archive;
use crate::error::{Code, Context, Result, blocking, invalid, on_file};
use crate::users::make_folders;
use crate::web::{self, Body, Request, Response};

/// The most entries in one listing, which is built in memory.
const MAX_LISTED: usize = 200_000;

/// The request of any method that works on paths.
#[derive(Default, Deserialize)]
#[serde(default)]
struct Paths {
    path: String,
    depth: u32,
    source: String,
    destination: String,
}

pub(super) async fn call(
    watchers: &watch::Watchers,
    caller: Caller,
    method: &str,
    request: Request,
) -> Result<Response> {
    let serve: fn(&View, Paths) -> Result<Response> = match method {
        "Stat" => |view, request| describe(view, &view.resolve(&request.path)?),
        "MakeDir" => make_dir,
        "Move" => rename,
        "ListDir" => list,
        "Remove" => remove,
        _ => return watch::call(watchers, caller, method, request).await,
    };
    let (request, caller) = (unary(request).await?, caller.located().await?);
    blocking(move || serve(&caller.view()?, request)).await
}

fn describe(view: &View, path: &Path) -> Result<Response> {
    Ok(web::json(&json!({"entry": Entry::read(path, &view.users)?})))
}

fn make_dir(view: &View, request: Paths) -> Result<Response> {
    let path = view.resolve(&request.path)?;
    if path.is_dir() {
        return Err(
            Code::AlreadyExists.error(format!("directory '{}' already exists", path.display()))
        );
    }
    make_folders(&path, view.user.owner)?;
    describe(view, &path)
}

fn rename(view: &View, request: Paths) -> Result<Response> {
    let (source, destination) =
        (view.resolve(&request.source)?, view.resolve(&request.destination)?);
    stat(&source, fs::symlink_metadata(&source))?;
    make_folders(destination.parent().unwrap_or(&destination), view.user.owner)?;
    fs::rename(&source, &destination).doing(format_args!(
        "move '{}' to '{}'",
        source.display(),
        destination.display()
    ))?;
    describe(view, &destination)
}

fn remove(view: &View, request: Paths) -> Result<Response> {
    let path = view.resolve(&request.path)?;
    match archive::remove(&path) {
        Err(error) if error.kind() == ErrorKind::NotADirectory => {}
        removed => removed.doing(on_file("remove", &path))?,
    }
    Ok(web::json(&Empty {}))
}

/// Fails unless `path` is, or links to, a folder.
pub(super) fn check_folder(path: &Path) -> Result<()> {
    if stat(path, fs::metadata(path))?.is_dir() {
        Ok(())
    } else {
        Err(invalid(format!("path '{}' is not a directory", path.display())))
    }
}

/// Lists depth first and by name, following a link only at the top.
fn list(view: &View, request: Paths) -> Result<Response> {
    let top = view.resolve(&request.path)?;
    check_folder(&top)?;
    let mut pending = Vec::new();
    push_children(&mut pending, &top, request.depth.max(1)).doing(on_file("list", &top))?;
    let (mut body, mut count) = (Vec::from(r#"{"entries":["#), 0);
    while let Some((path, depth_left)) = pending.pop() {
        if count + pending.len() >= MAX_LISTED {
            return Err(invalid(format!(
                "'{}' has over {MAX_LISTED} entries at this depth: list less at a time",
                top.display()
            )));
        }
        // Whatever vanishes in the meantime is left out.
        let Ok(entry) = Entry::read(&path, &view.users) else { continue };
        if count > 0 {
            body.push(b',');
        }
        web::append_json(&mut body, &entry);
        count += 1;
        if depth_left > 0 {
            let _ = push_children(&mut pending, &path, depth_left);
        }
    }
    body.extend(b"]}");
    Ok(web::reply(StatusCode::OK, "application/json", Body::Whole(body.into())))
}

/// Pushes a folder's entries in reverse order, each with how much deeper to go from it.
fn push_children(
    pending: &mut Vec<(PathBuf, u32)>,
    folder: &Path,
    depth: u32,
) -> std::io::Result<()> {
    let first = pending.len();
    for entry in fs::read_dir(folder)?.flatten().take(MAX_LISTED + 1) {
        let is_folder = entry.file_type().is_ok_and(|kind| kind.is_dir());
        pending.push((entry.path(), if is_folder { depth - 1 } else { 0 }));
    }
    pending[first..].sort_unstable_by(|(a, _), (b, _)| b.as_os_str().cmp(a.as_os_str()));
    Ok(())
}
