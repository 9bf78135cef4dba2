//! `POST /files`.

use std::collections::HashSet;
use std::io::{ErrorKind, Read, Write};
use std::os::unix::fs::fchown;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use flate2::read::MultiGzDecoder;
use rustix::fs::XattrFlags;
use serde::Serialize;

use super::content::Target;
use super::entry::{METADATA_PREFIX, Metadata, metadata_of, name_of};
use super::multipart::{Multipart, parameter};
use super::{Located, View, WriteLocks, query};
use crate::archive::is_virtual_file;
use crate::error::{Context, Result, blocking, invalid, on_file};
use crate::users::make_folders;
use crate::web::{self, BodyReader, Request, Response};

const MAX_KEY_BYTES: usize = 246;
const MAX_METADATA_BYTES: usize = 4096;
const MAX_KERNEL_FILE_BYTES: u64 = 1 << 20;

#[derive(Serialize)]
struct Written {
    name: String,
    path: String,
    r#type: &'static str,
    #[serde(skip_serializing_if = "Metadata::is_empty")]
    metadata: Metadata,
}

pub(super) async fn upload(
    locks: Arc<WriteLocks>,
    caller: Located,
    request: Request,
) -> Result<Response> {
    let (path, metadata) =
        (query(&request, "path").filter(|path| !path.is_empty()), metadata(&request));
    let [content_type, encoding] = ["content-type", "content-encoding"]
        .map(|name| web::header(&request, name).unwrap_or_default().to_owned());
    let body = BodyReader::new(request.into_body());
    blocking(move || {
        let (view, metadata) = (caller.view()?, metadata?);
        let mut body: Box<dyn Read> = match encoding.to_ascii_lowercase().as_str() {
            "" | "identity" => Box::new(body),
            "gzip" => Box::new(MultiGzDecoder::new(body)),
            _ => return Err(invalid(format!("unsupported Content-Encoding '{encoding}': use gzip or none"))),
        };
        let written = match content_type.split(';').next().unwrap_or_default().trim().to_ascii_lowercase().as_str() {
            "application/octet-stream" => {
                let path = path.ok_or_else(|| invalid("a raw upload needs the path parameter"))?;
                vec![write(&view, &locks, &view.resolve(&path)?, &metadata, &mut body)?]
            }
            "multipart/form-data" => {
                let boundary = parameter(&content_type, "boundary").ok_or_else(|| invalid("the Content-Type has no boundary"))?;
                write_parts(&view, &locks, path, &metadata, Multipart::new(body, &boundary))?
            }
            _ => return Err(invalid(format!("unsupported Content-Type '{content_type}': use multipart/form-data or application/octet-stream"))),
        };
        Ok(web::json(&written))
    })
    .await
}

fn metadata(request: &Request) -> Result<Metadata> {
    let mut metadata = Metadata::new();
    for (name, value) in request.headers() {
        let Some(key) = name.as_str().strip_prefix("x-metadata-") else { continue };
        match value.to_str() {
            Ok(value) if (1..=MAX_KEY_BYTES).contains(&key.len()) && !value.contains('\t') => {
                metadata.insert(key.into(), value.into())
            }
            _ => {
                return Err(invalid(format!(
                    "metadata '{key}' needs a key of 1 to {MAX_KEY_BYTES} bytes and a value in printable ASCII"
                )));
            }
        };
    }
    let total: usize =
        metadata.iter().map(|(key, value)| METADATA_PREFIX.len() + key.len() + value.len()).sum();
    if total > MAX_METADATA_BYTES {
        return Err(invalid(format!(
            "{total} bytes of metadata are over the limit of {MAX_METADATA_BYTES}"
        )));
    }
    Ok(metadata)
}

fn write_parts(
    view: &View,
    locks: &WriteLocks,
    path: Option<String>,
    metadata: &Metadata,
    mut parts: Multipart<impl Read>,
) -> Result<Vec<Written>> {
    let (mut written, mut seen) = (Vec::new(), HashSet::<PathBuf>::new());
    while let Some(part) = parts.next_part().doing("read the upload")? {
        if part.name.as_deref() != Some("file") {
            continue;
        }
        let name = path
            .clone()
            .or(part.filename)
            .ok_or_else(|| invalid("a part has no filename, and there is no path parameter"))?;
        let path = view.resolve(&name)?;
        if !seen.insert(path.clone()) {
            return Err(invalid(format!(
                "'{}' comes twice in one upload; only the first was written",
                path.display()
            )));
        }
        written.push(write(view, locks, &path, metadata, &mut parts)?);
    }
    Ok(written)
}

/// Watchers count on a small new file raising just three events: its creation, its change of owner
/// and one write.
fn write(
    view: &View,
    locks: &WriteLocks,
    path: &Path,
    metadata: &Metadata,
    content: &mut dyn Read,
) -> Result<Written> {
    let owner = view.user.owner;
    make_folders(path.parent().unwrap_or(path), owner)?;
    if path.metadata().is_ok_and(|found| !found.is_file()) {
        return Err(invalid(format!("path '{}' is not a regular file", path.display())));
    }
    let target = Target::open(path, locks).doing(on_file("write", path))?;
    let file = &target.file;
    let written = Written {
        name: name_of(path),
        path: path.to_string_lossy().into_owned(),
        r#type: "file",
        metadata: metadata.clone(),
    };
    if metadata.is_empty() && is_virtual_file(file) {
        let mut value = Vec::new();
        content
            .take(MAX_KERNEL_FILE_BYTES + 1)
            .read_to_end(&mut value)
            .doing(on_file("write", path))?;
        let fits = value.len() as u64 <= MAX_KERNEL_FILE_BYTES;
        let taken =
            if fits { (&*file).write_all(&value) } else { Err(ErrorKind::FileTooLarge.into()) };
        return taken.map(|()| written).map_err(|error| {
            invalid(format!("the kernel's file '{}' does not take this: {error}", path.display()))
        });
    }
    let set_owner = || fchown(file, Some(owner.uid), Some(owner.gid));
    target.replace(content, set_owner).doing(on_file("write", path))?;
    for key in metadata_of(&std::fs::canonicalize(path).doing(on_file("resolve", path))?).keys() {
        rustix::fs::fremovexattr(file, format!("{METADATA_PREFIX}{key}"))
            .doing(on_file("clear the metadata of", path))?;
    }
    for (key, value) in metadata {
        rustix::fs::fsetxattr(
            file,
            format!("{METADATA_PREFIX}{key}"),
            value.as_bytes(),
            XattrFlags::empty(),
        )
        .doing(on_file("set the metadata of", path))?;
    }
    Ok(written)
}
