//! Signed file URLs, which stand in for a sandbox's access token on `/files`.

use std::borrow::Cow;

use base64::Engine;
use base64::prelude::BASE64_STANDARD_NO_PAD;
use http::{Method, Uri};
use ortet_util::Digest;
use ring::digest::{Context, SHA256};

use crate::secret;

/// Why a request is not let in. The SDKs' tests compare the wording of `Expired`.
#[derive(Debug, PartialEq, thiserror::Error)]
pub(super) enum Denied {
    #[error("unauthorized access: send the sandbox's X-Access-Token, or sign the file URL")]
    Unsigned,
    #[error("invalid signature")]
    Invalid,
    #[error("signature is already expired")]
    Expired,
}

/// What a URL claims, before any token has confirmed it.
pub(super) struct Signed {
    digest: Digest,
    /// The signed text, on either side of the token. The first part may be long, and anyone can
    /// have it tried against every sandbox, so it is hashed once.
    before: Context,
    after: String,
    expires: Option<i64>,
}

impl Signed {
    pub fn parse(method: &Method, uri: &Uri) -> Result<Self, Denied> {
        let operation = match (uri.path(), method) {
            ("/files", &Method::GET | &Method::HEAD) => "read",
            ("/files", &Method::POST) => "write",
            _ => return Err(Denied::Unsigned),
        };
        const NAMES: [&str; 4] = ["signature", "path", "username", "signature_expiration"];
        let mut values: [Option<Cow<'_, str>>; 4] = Default::default();
        for (name, value) in form_urlencoded::parse(uri.query().unwrap_or_default().as_bytes()) {
            // With two paths, the guest might serve the one that was not signed.
            if let Some(index) = NAMES.iter().position(|known| *known == name)
                && values[index].replace(value).is_some()
            {
                return Err(Denied::Invalid);
            }
        }
        let [signature, path, user, expires] = values;
        // A '+' that was not escaped has just been decoded as a space.
        let signature = signature.ok_or(Denied::Unsigned)?.replace(' ', "+");
        let digest = signature
            .strip_prefix("v1_")
            .and_then(|encoded| BASE64_STANDARD_NO_PAD.decode(encoded).ok()?.try_into().ok())
            .ok_or(Denied::Invalid)?;
        let expires = expires.map(|text| text.parse()).transpose().map_err(|_| Denied::Invalid)?;
        let (path, user) = (path.unwrap_or_default(), user.unwrap_or_default());
        // Else the fields of a signed text could be split differently.
        if user.contains(':') {
            return Err(Denied::Invalid);
        }
        let mut before = Context::new(&SHA256);
        before.update(format!("{path}:{operation}:{user}:").as_bytes());
        Ok(Self {
            digest: Digest(digest),
            before,
            after: expires.map(|expires| format!(":{expires}")).unwrap_or_default(),
            expires,
        })
    }

    pub fn is_by(&self, token: &str) -> bool {
        let mut hash = self.before.clone();
        hash.update(token.as_bytes());
        hash.update(self.after.as_bytes());
        secret::same(hash.finish(), self.digest.0)
    }

    /// `now` is in Unix seconds.
    pub fn check(&self, token: &str, now: i64) -> Result<(), Denied> {
        if !self.is_by(token) {
            return Err(Denied::Invalid);
        }
        match self.expires {
            Some(expires) if expires < now => Err(Denied::Expired),
            _ => Ok(()),
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn url(signed_text: &str, parameters: &[(&str, &str)]) -> Uri {
        let digest = BASE64_STANDARD_NO_PAD.encode(Digest::of(signed_text).0);
        let query = form_urlencoded::Serializer::new(String::new())
            .append_pair("signature", &format!("v1_{digest}"))
            .extend_pairs(parameters)
            .finish();
        format!("/files?{query}").parse().unwrap()
    }

    fn check(method: &Method, uri: &Uri, token: &str, now: i64) -> Result<(), Denied> {
        Signed::parse(method, uri)?.check(token, now)
    }

    #[test]
    fn a_signature_cannot_be_stretched_to_another_file_or_a_later_time() {
        let text = "a:read::token:100";
        let get = |parameters: &[_], now| check(&Method::GET, &url(text, parameters), "token", now);
        let (path, expires) = (("path", "a"), ("signature_expiration", "100"));
        assert_eq!(get(&[path, expires], 100), Ok(()));
        assert_eq!(get(&[path, expires], 101), Err(Denied::Expired));
        assert_eq!(get(&[path], 101), Err(Denied::Invalid));
        assert_eq!(get(&[path, ("path", "b"), expires], 0), Err(Denied::Invalid));
        assert_eq!(get(&[path, ("username", "root"), expires], 0), Err(Denied::Invalid));
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn a_url_opens_for_its_own_token_and_operation_only(path in ".*", user in "[a-z]{0,8}") {
            let uri = url(&format!("{path}:write:{user}:token"), &[("path", &path), ("username", &user)]);
            prop_assert_eq!(check(&Method::POST, &uri, "token", 0), Ok(()));
            prop_assert_eq!(check(&Method::POST, &uri, "other", 0), Err(Denied::Invalid));
            prop_assert_eq!(check(&Method::GET, &uri, "token", 0), Err(Denied::Invalid));
        }
    }
}
