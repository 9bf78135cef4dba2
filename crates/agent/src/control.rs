//! The control port, which only the host uses.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::path::{Path, PathBuf};
use std::rc::Rc;
use std::sync::{Arc, PoisonError};

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use http::StatusCode;
use http::header::{CONNECTION, HeaderValue, UPGRADE};
use ortet_agent_proto::control::{
    ARGUMENTS, Account, CopyIn, Port, StepMount, TrustedAuthority, VolumeMount, Workdir, route,
};
use ortet_agent_proto::{VERSION, link};
use serde::de::DeserializeOwned;
use tokio::net::{TcpSocket, TcpStream};

use crate::accounts;
use crate::archive::{self, ExportMode, Merge, Rules};
use crate::connections::Peer;
use crate::error::{Code, Context, Result, blocking, invalid, on_file};
use crate::guest::Guest;
use crate::places::Purpose;
use crate::system::{disk::SpaceReserver, erase, listeners, mounts};
use crate::trust::Trust;
use crate::users::{self, Users};
use crate::web::{self, Body, BodyReader, Request, Response, json, read_json};

const LOOPBACK: [IpAddr; 2] = [IpAddr::V4(Ipv4Addr::LOCALHOST), IpAddr::V6(Ipv6Addr::LOCALHOST)];

pub async fn handle(guest: &Rc<Guest>, peer: &Peer, request: Request) -> Response {
    dispatch(guest, peer, request).await.unwrap_or_else(web::failure)
}

async fn dispatch(guest: &Rc<Guest>, peer: &Peer, request: Request) -> Result<Response> {
    let system = &guest.system;
    match request.uri().path() {
        route::VERSION => return Ok(json(&VERSION)),
        route::METRICS => {
            return Ok(json(&system.meter.read(
                &system.isolation,
                &system.disk,
                system.incident_watcher.take(),
                !system.programs.is_empty(),
            )?));
        }
        route::PROGRAMS => return Ok(json(&system.programs.take())),
        route::IDLENESS => return Ok(json(&crate::idleness::look(guest).await?)),
        route::TUNNEL => return tunnel(guest, peer, request).await,
        route::EXPORT => {
            return export(absolute(&read_json::<String>(request.into_body()).await?)?).await;
        }
        route::TRUST => {
            return Ok(json(&trust(guest, read_json(request.into_body()).await?).await));
        }
        route::VOLUMES => {
            let outcome = mount_volumes(guest, read_json(request.into_body()).await?).await;
            return Ok(json(&outcome.err().map(|error| error.message)));
        }
        route::GROW => {
            let (disk, grow) = (system.disk.clone(), read_json(request.into_body()).await?);
            return Ok(json(&blocking(move || disk.grow(grow)).await?));
        }
        route::FREEZE_DISKS => system.filesystems.freeze().await?,
        route::THAW_DISKS => {
            // The thaw may have to wait for a slow freeze, and must still happen if the host hangs
            // up meanwhile.
            let guest = guest.clone();
            let thaw =
                tokio::task::spawn_local(async move { guest.system.filesystems.thaw().await });
            thaw.await.map_err(|error| Code::Internal.error(error.to_string()))??;
        }
        route::RECLAIM => {
            let how: Option<_> = read_json(request.into_body()).await?;
            crate::system::reclaim(system.isolation.clone(), how.unwrap_or_default()).await?;
        }
        route::LAYER => unpack(guest, request, || Ok(Rules::Layer)).await?,
        route::COPY => {
            let copy: CopyIn = arguments(&request)?;
            let rules = move || {
                Ok(Rules::Merge(Merge {
                    destination: absolute(&copy.destination)?,
                    top: None,
                    owner: copy.owner.map(|owner| Users::load().owner(&owner)).transpose()?,
                    mode: copy.mode,
                    keep_folders: copy.keep_folders,
                }))
            };
            unpack(guest, request, rules).await?;
        }
        route::DRIVE_LAYER => archive::drives::apply_layer(request).await?,
        route::DRIVE_COPY => archive::drives::copy_in(request).await?,
        route::DRIVE_MOUNT_AHEAD => {
            let drives: Vec<_> = read_json(request.into_body()).await?;
            system.attach_ahead(&drives)?;
        }
        route::DATASET_TAR => {
            archive::dataset::receive(system.disk.clone(), arguments(&request)?, request).await?;
        }
        route::DATASET_FINISH => archive::dataset::finish().await?,
        route::USER => {
            let account: Account = read_json(request.into_body()).await?;
            blocking(move || accounts::ensure(&account)).await?;
        }
        route::WORKDIR => {
            let Workdir { path, user } = read_json(request.into_body()).await?;
            blocking(move || {
                users::make_folders(&absolute(&path)?, Users::load().find(&user)?.owner)
            })
            .await?;
        }
        route::ERASE => {
            let path = absolute(&read_json::<String>(request.into_body()).await?)?;
            blocking(move || erase::erase(&path).doing(on_file("remove", &path))).await?;
        }
        route::STEP_MOUNTS => {
            let wanted: Vec<StepMount> = read_json(request.into_body()).await?;
            let mounts = system.step_mounts.clone();
            blocking(move || {
                mounts.lock().unwrap_or_else(PoisonError::into_inner).replace(&wanted)
            })
            .await?;
        }
        route::WITHDRAW_TRUST => {
            let trust = guest.processes.trust.borrow().clone();
            blocking(move || trust.map_or(Ok(()), |trust| trust.withdraw())).await?;
        }
        _ => return Err(web::no_route(&request)),
    }
    Ok(json(&()))
}

/// Gives what went wrong, if anything did.
async fn trust(guest: &Guest, authority: TrustedAuthority) -> Option<String> {
    let known = guest.processes.trust.borrow().clone();
    // After a resume or a fork. Commands check the files, which may be on a mount that hangs.
    if known.is_some_and(|known| known.authority == authority) {
        return None;
    }
    let trust = Arc::new(Trust::new(authority));
    guest.processes.trust.replace(Some(trust.clone()));
    // A build's other steps must see the image as it is.
    if trust.authority.is_temporary {
        return None;
    }
    let installed = blocking(move || trust.install()).await;
    crate::published_env::publish(guest);
    installed.err().map(|error| error.message)
}

async fn mount_volumes(guest: &Guest, wanted: Vec<VolumeMount>) -> Result<()> {
    for volume in wanted {
        let (volumes, path) = (guest.system.volumes.clone(), volume.path.clone());
        if !volumes.reconnect(&volume.id) {
            blocking(move || volumes.mount(volume)).await?;
            guest.places.show_to_systemd(path).await?;
        }
    }
    Ok(())
}

async fn tunnel(guest: &Guest, peer: &Peer, request: Request) -> Result<Response> {
    let port: Port = arguments(&request)?;
    let inner = match connect_in_guest(port).await {
        None => connect_in_service(guest, port).await,
        found => found,
    };
    let inner = inner
        .ok_or_else(|| Code::Unavailable.error(format!("port {} is not open", port.number)))?;
    inner.set_nodelay(true).doing("set up the tunnel")?;
    peer.tunnel.set(Some((hyper::upgrade::on(request), inner)));
    let mut response = web::empty(StatusCode::SWITCHING_PROTOCOLS);
    response.headers_mut().insert(CONNECTION, HeaderValue::from_static("upgrade"));
    response.headers_mut().insert(UPGRADE, HeaderValue::from_static("tcp"));
    Ok(response)
}

/// A port in the ephemeral range with no listener can end up connected to itself.
fn has_peer(stream: &TcpStream) -> bool {
    stream.local_addr().ok() != stream.peer_addr().ok()
}

async fn connect_in_guest(port: Port) -> Option<TcpStream> {
    let addresses = LOOPBACK.into_iter().chain([link::USER.guest_ip.into()]);
    // The kernel's socket tables are long, so they are read only if none of those addresses
    // answers.
    let others = std::iter::once_with(|| listeners::addresses_of(port.number)).flatten();
    let addresses = addresses.chain(others);
    for address in addresses.filter(|address| port.loopback || !address.is_loopback()) {
        if let Some(inner) = TcpStream::connect((address, port.number)).await.ok().filter(has_peer)
        {
            return Some(inner);
        }
    }
    None
}

/// A server that a command starts in a project's main service has no published port.
async fn connect_in_service(guest: &Guest, port: Port) -> Option<TcpStream> {
    let place = guest.places.find(guest.places.name(None), Purpose::Files).await.ok()??;
    let loopback = LOOPBACK.iter().filter(|_| port.loopback);
    for &address in loopback.chain(&place.addresses) {
        let place = place.clone();
        let socket = blocking(move || {
            let _inside = place.enter()?;
            if address.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() }
                .doing("make a socket")
        });
        let Ok(socket) = socket.await else { continue };
        if let Some(inner) =
            socket.connect((address, port.number).into()).await.ok().filter(has_peer)
        {
            return Some(inner);
        }
    }
    None
}

async fn unpack(
    guest: &Guest,
    request: Request,
    rules: impl FnOnce() -> Result<Rules> + Send + 'static,
) -> Result<()> {
    let (disk, mut tar) = (guest.system.disk.clone(), BodyReader::new(request.into_body()));
    let isolation = guest.system.isolation.clone();
    blocking(move || {
        let (rules, mut room) = (rules()?, SpaceReserver::new(&disk));
        let unpacked = mounts::on_bare_root(|| {
            archive::unpack(&mut tar, &rules, &mut |bytes| room.reserve(bytes))
        });
        // An entry that replaces a mount point takes the mount with it.
        unpacked.and(isolation.restore_mounts())
    })
    .await
}

async fn export(path: PathBuf) -> Result<Response> {
    let asked = path.clone();
    blocking(move || mounts::on_bare_root(|| archive::check_source(&asked))).await?;
    let body = Body::written_by(move |tar| {
        let name = path
            .strip_prefix("/")
            .ok()
            .filter(|name| *name != Path::new(""))
            .unwrap_or(Path::new("."));
        mounts::on_bare_root(|| archive::pack(&path, name, ExportMode::Exact, tar))
    });
    Ok(web::reply(StatusCode::OK, "application/x-tar", body))
}

fn arguments<T: DeserializeOwned>(request: &Request) -> Result<T> {
    let encoded = web::header(request, ARGUMENTS).and_then(|text| STANDARD.decode(text).ok());
    web::parse(
        &encoded.ok_or_else(|| {
            invalid(format!("the {ARGUMENTS} header is missing or is not base64"))
        })?,
    )
}

fn absolute(path: &str) -> Result<PathBuf> {
    if path.starts_with('/') {
        Ok(users::clean(Path::new(path)))
    } else {
        Err(invalid(format!("'{path}' is not an absolute path")))
    }
}
