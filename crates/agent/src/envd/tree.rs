//! `GET /tree` and `PUT /tree`: whole trees as tar streams, for images that have no `tar`. These
//! routes are not in E2B's envd. In both directions the tree's top is the entry named [`TOP`].

use std::path::Path;

use http::StatusCode;

use super::{Located, query};
use crate::archive::{self, ExportMode, Merge, Rules};
use crate::error::{Result, blocking};
use crate::web::{self, Body, BodyReader, Request, Response};

const TOP: &str = "root";

pub(super) async fn download(caller: Located, request: Request) -> Result<Response> {
    let path = query(&request, "path").unwrap_or_default();
    let (path, caller) = blocking(move || {
        let view = caller.view()?;
        let path = view.resolve(&path)?;
        archive::check_source(&path).map(|()| (path, caller))
    })
    .await?;
    let body = Body::written_by(move |tar| {
        let _view = caller.view()?;
        archive::pack(&path, Path::new(TOP), ExportMode::Portable, tar)
    });
    Ok(web::reply(StatusCode::OK, "application/x-tar", body))
}

pub(super) async fn upload(caller: Located, request: Request) -> Result<Response> {
    let path = query(&request, "path").unwrap_or_default();
    let mut tar = BodyReader::new(request.into_body());
    blocking(move || {
        let view = caller.view()?;
        let merge = Merge {
            destination: view.resolve(&path)?,
            top: Some(TOP),
            owner: Some(view.user.owner),
            mode: None,
            keep_folders: true,
        };
        archive::unpack(&mut tar, &Rules::Merge(merge), &mut |_| Ok(()))
    })
    .await?;
    Ok(web::empty(StatusCode::NO_CONTENT))
}
