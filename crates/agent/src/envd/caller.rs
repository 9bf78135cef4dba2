//! Who a request is from, and where it goes.

use std::path::PathBuf;
use std::rc::Rc;
use std::sync::Arc;

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use ortet_agent_proto::control::{Identity, SERVICE};

use super::query;
use crate::error::Result;
use crate::guest::Guest;
use crate::place::{Entered, Place};
use crate::places::{Places, Purpose};
use crate::users::{User, Users};
use crate::web::{self, Request};

/// What a request says of itself.
pub(super) struct Caller {
    user: Option<String>,
    pub place_name: String,
    identity: Arc<Identity>,
    places: Rc<Places>,
}

/// A caller whose place has been found, with the defaults of that place.
pub(super) struct Located {
    pub user: String,
    pub identity: Arc<Identity>,
    pub place: Option<Arc<Place>>,
}

/// The filesystem as a caller sees it. The thread is in the caller's place while this lives.
pub(super) struct View {
    pub user: User,
    pub users: Users,
    identity: Arc<Identity>,
    _inside: Option<Entered>,
}

impl Caller {
    pub fn of(guest: &Guest, request: &Request) -> Self {
        let basic = || {
            let encoded = web::header(request, "authorization")?.strip_prefix("Basic ")?;
            // A value that cannot be decoded is used as the name, so that the request fails and
            // does not run as the default user.
            let text = STANDARD.decode(encoded).map_or_else(
                |_| encoded.into(),
                |bytes| String::from_utf8_lossy(&bytes).into_owned(),
            );
            // The password is empty, so every colon but the last is part of `user:group`.
            Some(text.rsplit_once(':').map_or(text.as_str(), |(user, _)| user).to_owned())
        };
        let service =
            request.headers().get(SERVICE).map(|it| String::from_utf8_lossy(it.as_bytes()));
        Self {
            user: query(request, "username").or_else(basic).filter(|user| !user.is_empty()),
            place_name: guest.places.name(service.as_deref()).into(),
            identity: guest.identity(),
            places: guest.places.clone(),
        }
    }

    /// Finds the place for a file operation.
    pub async fn located(&self) -> Result<Located> {
        self.located_for(Purpose::Files).await
    }

    pub async fn located_for(&self, purpose: Purpose) -> Result<Located> {
        let place = self.places.find(&self.place_name, purpose).await?;
        let own = place.as_ref().and_then(|place| place.identity(&self.identity));
        let identity = own.map_or_else(|| self.identity.clone(), Arc::new);
        let user = self.user.clone().unwrap_or_else(|| identity.default_user.clone());
        Ok(Located { user, identity, place })
    }
}

impl Located {
    /// Enters the place and looks the user up, which may block.
    pub fn view(&self) -> Result<View> {
        let _inside = self.place.as_deref().map(Place::enter_files).transpose()?;
        let users = Users::load();
        Ok(View { user: users.find(&self.user)?, users, identity: self.identity.clone(), _inside })
    }
}

impl View {
    pub fn resolve(&self, path: &str) -> Result<PathBuf> {
        self.user.resolve(path, self.identity.default_workdir.as_deref())
    }
}
