//! Pages of a list, and the filters that travel in a query.

use axum::Json;
use axum::response::{IntoResponse, Response};
use base64::Engine;
use base64::prelude::BASE64_URL_SAFE_NO_PAD;
use http::HeaderValue;
use jiff::Timestamp;
use ortet_api::Order;
use percent_encoding::percent_decode_str;
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::error::ApiError;
use crate::limits::{PAGE, within};

/// A query's `limit` and `nextToken`.
pub(crate) struct Paging {
    pub limit: Option<u32>,
    pub next_token: Option<String>,
}

pub(crate) struct Page<T> {
    pub items: Vec<T>,
    pub next_token: Option<String>,
}

impl Paging {
    /// The number of items on a page, which may be up to `most`.
    pub fn size(&self, most: u32) -> Result<usize, ApiError> {
        Ok(within("limit", self.limit.unwrap_or(most), 1..=most)? as usize)
    }

    /// The time and the id of the last item given.
    pub fn after(&self) -> Result<Option<(Timestamp, String)>, ApiError> {
        let foreign = || ApiError::invalid("nextToken is not one that this server gave");
        let token = self.next_token.as_deref().filter(|token| !token.is_empty());
        token.map(|token| decode_token(token).ok_or_else(foreign)).transpose()
    }

    /// The token names the last item given and not a position, so items that come and go between
    /// two requests make no other item repeat or vanish.
    pub fn cut<T>(
        &self,
        items: Vec<T>,
        order: Order,
        key: impl Fn(&T) -> (Timestamp, &str),
    ) -> Result<Page<T>, ApiError> {
        self.cut_within(PAGE, items, order, key)
    }

    /// The same for a list whose pages may have up to `most` items.
    pub fn cut_within<T>(
        &self,
        most: u32,
        mut items: Vec<T>,
        order: Order,
        key: impl Fn(&T) -> (Timestamp, &str),
    ) -> Result<Page<T>, ApiError> {
        let limit = self.size(most)?;
        if let Some((time, id)) = self.after()? {
            items.retain(|item| compare(order, key(item), (time, &id)).is_gt());
        }
        items.sort_unstable_by(|a, b| compare(order, key(a), key(b)));
        let next_token = (items.len() > limit).then(|| {
            let (time, id) = key(&items[limit - 1]);
            BASE64_URL_SAFE_NO_PAD.encode(format!("{time} {id}"))
        });
        items.truncate(limit);
        Ok(Page { items, next_token })
    }

    /// One page from the pages of several servers, given the tokens of those that have more. It ends
    /// no later than the first of those, beyond which items are unknown.
    pub fn merge<'a, T>(
        &self,
        mut items: Vec<T>,
        order: Order,
        key: impl Fn(&T) -> (Timestamp, &str),
        tokens: impl Iterator<Item = &'a str>,
    ) -> Result<Page<T>, ApiError> {
        let ends = tokens.filter_map(|token| Some((decode_token(token)?, token)));
        let end = ends.min_by(|(a, _), (b, _)| compare(order, (a.0, &a.1), (b.0, &b.1)));
        if let Some(((time, id), _)) = &end {
            items.retain(|item| compare(order, key(item), (*time, id)).is_le());
        }
        let Page { items, next_token } = self.cut(items, order, key)?;
        Ok(Page { items, next_token: next_token.or(end.map(|(_, token)| token.to_owned())) })
    }
}

fn compare(order: Order, a: (Timestamp, &str), b: (Timestamp, &str)) -> std::cmp::Ordering {
    match order {
        Order::Asc => a.cmp(&b),
        Order::Desc => b.cmp(&a),
    }
}

fn decode_token(token: &str) -> Option<(Timestamp, String)> {
    let text = String::from_utf8(BASE64_URL_SAFE_NO_PAD.decode(token).ok()?).ok()?;
    let (time, id) = text.split_once(' ')?;
    Some((time.parse().ok()?, id.to_owned()))
}

impl<T> Page<T> {
    pub fn map<U>(self, convert: impl FnMut(T) -> U) -> Page<U> {
        Page { items: self.items.into_iter().map(convert).collect(), next_token: self.next_token }
    }

    /// For a reply that has the token in its body.
    pub fn into_parts(self) -> (Vec<T>, Option<String>) {
        (self.items, self.next_token)
    }

    /// A response whose body holds the items.
    pub fn respond<Body: Serialize>(self, body: impl FnOnce(Vec<T>) -> Body) -> Response {
        let token = self.next_token.and_then(|token| HeaderValue::try_from(token).ok());
        (token.map(|token| [("x-next-token", token)]), Json(body(self.items))).into_response()
    }
}

impl<T: Serialize> IntoResponse for Page<T> {
    fn into_response(self) -> Response {
        self.respond(|items| items)
    }
}

/// The items of a comma-joined parameter.
pub(super) fn commas(list: Option<&str>) -> impl Iterator<Item = &str> {
    list.unwrap_or_default().split(',').filter(|item| !item.is_empty())
}

/// The items of a comma-joined parameter, each a variant of an enum.
pub(super) fn variants<T: DeserializeOwned>(
    name: &str,
    list: Option<&str>,
) -> Result<Vec<T>, ApiError> {
    let parsed = commas(list).map(|word| serde_json::from_value(word.into()));
    parsed.collect::<Result<_, _>>().map_err(|error| ApiError::invalid(format!("{name}: {error}")))
}

/// The pairs of a `metadata` filter. The SDKs encode each key and value twice more than a query
/// needs: once by itself, and once as part of an inner query.
pub(super) fn metadata_pairs(filter: Option<&str>) -> Result<Vec<(String, String)>, ApiError> {
    let filter = filter.unwrap_or_default();
    if filter.split('&').any(|pair| !pair.is_empty() && !pair.contains('=')) {
        return Err(ApiError::invalid("metadata must be key=value pairs joined by '&'"));
    }
    let decode = |text: &str| percent_decode_str(text).decode_utf8_lossy().into_owned();
    let pairs = form_urlencoded::parse(filter.as_bytes());
    Ok(pairs.map(|(key, value)| (decode(&key), decode(&value))).collect())
}

#[cfg(test)]
mod tests {
    use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};
    use proptest::prelude::*;

    use super::*;
    use crate::seeded;

    proptest! {
        #![proptest_config(seeded())]

        #[test]
        fn pages_give_each_item_once_even_if_the_earlier_ones_are_deleted(
            times in prop::collection::vec(0..5_i128, 0..30),
            limit in 1..8_u32,
            order in prop::sample::select(&[Order::Asc, Order::Desc][..]),
        ) {
            let at = |time| Timestamp::from_nanosecond(time).unwrap();
            let item = |(id, time): (usize, _)| (at(time), id.to_string());
            let mut left: Vec<_> = times.into_iter().enumerate().map(item).collect();
            let mut expected = left.clone();
            expected.sort();
            if order == Order::Desc {
                expected.reverse();
            }
            let mut paging = Paging { limit: Some(limit), next_token: None };
            let mut seen = Vec::new();
            loop {
                let page = paging.cut(left.clone(), order, |(time, id)| (*time, id)).unwrap();
                left.retain(|item| Some(item) != page.items.first());
                seen.extend(page.items);
                paging.next_token = page.next_token;
                if paging.next_token.is_none() {
                    break;
                }
            }
            prop_assert_eq!(seen, expected);
        }

        #[test]
        fn merged_pages_give_each_item_of_each_server_once(
            places in prop::collection::vec((0..5_i128, 0..3_usize), 0..30),
            limit in 1..8_u32,
        ) {
            let (mut servers, mut expected) = ([vec![], vec![], vec![]], Vec::new());
            for (id, (time, server)) in places.into_iter().enumerate() {
                expected.push((Timestamp::from_nanosecond(time).unwrap(), id.to_string()));
                servers[server].extend(expected.last().cloned());
            }
            expected.sort();
            let (mut paging, mut seen) = (Paging { limit: Some(limit), next_token: None }, vec![]);
            loop {
                let cut = |items| paging.cut(items, Order::Asc, |(time, id): &(_, String)| (*time, id));
                let pages = servers.clone().map(|items| cut(items).unwrap());
                let items = pages.iter().flat_map(|page| page.items.clone()).collect();
                let tokens = pages.iter().filter_map(|page| page.next_token.as_deref());
                let page = paging.merge(items, Order::Asc, |(time, id)| (*time, id), tokens).unwrap();
                prop_assert!(page.items.len() <= limit as usize);
                seen.extend(page.items);
                paging.next_token = page.next_token;
                if paging.next_token.is_none() {
                    break;
                }
            }
            prop_assert_eq!(seen, expected);
        }

        #[test]
        fn any_metadata_survives_the_sdks_encoding(pairs in prop::collection::vec((".*", ".*"), 0..4)) {
            let quote = |text: &str| utf8_percent_encode(text, NON_ALPHANUMERIC).to_string();
            let filter = form_urlencoded::Serializer::new(String::new())
                .extend_pairs(pairs.iter().map(|(key, value)| (quote(key), quote(value))))
                .finish();
            prop_assert_eq!(metadata_pairs(Some(&filter)).unwrap(), pairs);
        }
    }
}
