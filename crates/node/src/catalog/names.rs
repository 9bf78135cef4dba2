//! The grammar of template references: `[team/]name[:tag]`.

use uuid::Uuid;

use crate::error::{Error, Result};
use crate::model::{DATASET_PREFIX, MAX_TAGS};
use crate::{ADMIN_TEAM, random};

/// The template that every node has.
pub(crate) const BASE: &str = "base";

const LONGEST: usize = 128;

/// A reference to a template, taken apart and lower-cased but not checked: one that breaks the
/// rules for names simply names nothing.
#[derive(Debug, PartialEq, Eq)]
pub(crate) struct Reference {
    pub team: Option<String>,
    /// A name or a template id.
    pub name: String,
    /// A tag or a build id.
    pub tag: Option<String>,
}

impl Reference {
    pub(crate) fn parse(text: &str) -> Self {
        let text = text.trim().to_ascii_lowercase();
        let (rest, tag) = text.split_once(':').map_or((&*text, None), |(r, tag)| (r, Some(tag)));
        let (team, name) = match rest.split_once('/') {
            Some(("e2bdev", BASE)) | None => (None, rest.trim_start_matches("e2bdev/")),
            Some((team, name)) => (Some(team), name),
        };
        Self { team: team.map(Into::into), name: name.into(), tag: tag.map(Into::into) }
    }
}

/// Where the template that a reference means may be.
#[derive(Debug, PartialEq, Eq)]
pub(crate) enum Place {
    Id(String),
    Name { team: String, name: String },
}

/// All that `text` may mean to `team`, in the order in which they win.
pub(crate) fn places(team: &str, text: &str) -> Vec<Place> {
    let named = |team: &str, name: &str| Place::Name { team: team.into(), name: name.into() };
    let own_image = text.strip_prefix(team).and_then(|rest| rest.strip_prefix('/'));
    let images = [Some(text), own_image].into_iter().flatten();
    let images = images.filter(|name| ortet_image::is_image_name(name));
    let mut places: Vec<_> = images.map(|name| named(team, name)).collect();
    match Reference::parse(text) {
        Reference { team: Some(owner), name, .. } => places.push(named(&owner, &name)),
        Reference { team: None, name, .. } => {
            places.extend(random::is_id(&name).then(|| Place::Id(name.clone())));
            places.extend([named(team, &name), named(ADMIN_TEAM, &name)]);
        }
    }
    places.dedup();
    places
}

/// The id that nodes with a repository give the team's template of this name.
pub(crate) fn id_for_name(team: &str, name: &str) -> String {
    random::id_of(&format!("{team}/{name}"))
}

/// A valid name for a template that a team makes.
#[derive(Debug)]
pub(crate) struct OwnName {
    pub name: String,
    pub tag: Option<String>,
}

impl OwnName {
    pub(crate) fn parse(team: &str, text: &str) -> Result<Self> {
        let Reference { team: named, name, tag } = Reference::parse(text);
        if let Some(named) = named.filter(|named| named != team) {
            let named = shortened(&named);
            return Err(Error::Invalid(format!(
                "the name begins with {named:?}, but your team is {team:?}"
            )));
        }
        check("template name", &name, "_-")?;
        Ok(Self { name, tag: tag.as_deref().map(checked_tag).transpose()? })
    }
}

/// Takes a dataset's `name[:tag]` apart. The name that it gives is that of the template which holds
/// the dataset, and the tag may be a version.
pub(crate) fn dataset_reference(text: &str) -> Result<OwnName> {
    let text = text.trim().to_ascii_lowercase();
    let (name, tag) = text.split_once(':').map_or((&*text, None), |(name, tag)| (name, Some(tag)));
    check("dataset name", name, "_-")?;
    tag.map(|tag| check("tag", tag, "_-.")).transpose()?;
    Ok(OwnName { name: format!("{DATASET_PREFIX}{name}"), tag: tag.map(Into::into) })
}

pub(crate) fn checked_tag(text: &str) -> Result<String> {
    let tag = text.trim().to_ascii_lowercase();
    check("tag", &tag, "_-.")?;
    if Uuid::try_parse(&tag).is_ok() {
        return Err(Error::Invalid(format!("invalid tag {tag:?}: a UUID there means a build id")));
    }
    Ok(tag)
}

fn check(what: &str, text: &str, punctuation: &str) -> Result<()> {
    let allowed = |c: char| c.is_ascii_alphanumeric() || punctuation.contains(c);
    if (1..=LONGEST).contains(&text.len()) && text.chars().all(allowed) {
        return Ok(());
    }
    Err(Error::Invalid(format!(
        "invalid {what} {:?}: use 1 to {LONGEST} letters, digits or any of {punctuation:?}",
        shortened(text)
    )))
}

/// As much of a user's text as an error message should repeat.
pub(crate) fn shortened(text: &str) -> &str {
    &text[..text.floor_char_boundary(2 * LONGEST)]
}

pub(crate) fn checked_tags<'a>(tags: impl IntoIterator<Item = &'a String>) -> Result<Vec<String>> {
    let mut checked = tags.into_iter().map(|tag| checked_tag(tag)).collect::<Result<Vec<_>>>()?;
    checked.sort();
    checked.dedup();
    if checked.len() > MAX_TAGS {
        let count = checked.len();
        return Err(Error::Invalid(format!("{count} tags; a build can have {MAX_TAGS}")));
    }
    Ok(checked)
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    #[test]
    fn e2bs_base_image_is_our_base() {
        assert_eq!(Reference::parse("e2bdev/base"), Reference::parse("base"));
        assert_eq!(Reference::parse("e2bdev/other").team.as_deref(), Some("e2bdev"));
    }

    #[test]
    fn a_name_in_another_team_or_a_tag_that_is_a_uuid_is_refused() {
        assert!(OwnName::parse("a", "b/x").unwrap_err().to_string().contains("your team"));
        let text = format!("x:{}", Uuid::nil());
        assert!(OwnName::parse("a", &text).unwrap_err().to_string().contains("build id"));
    }

    proptest! {
        #![proptest_config(ProptestConfig {
            rng_seed: RngSeed::Fixed(1),
            failure_persistence: None,
            ..ProptestConfig::default()
        })]

        #[test]
        fn a_valid_name_is_found_again_by_its_full_form(
            name in "[a-zA-Z0-9_-]{1,20}",
            tag in "[a-zA-Z0-9_.-]{1,20}",
        ) {
            let own = OwnName::parse("team", &format!("{name}:{tag}")).unwrap();
            let full = Reference::parse(&format!("Team/{name}:{tag}"));
            prop_assert_eq!(full, Reference { team: Some("team".into()), name: own.name, tag: own.tag });
        }

        #[test]
        fn whatever_is_accepted_is_plain_text(text in "\\PC{0,8}[a-z/:]{0,4}\\PC{0,300}") {
            if let Ok(own) = OwnName::parse("team", &text) {
                prop_assert!(own.name.chars().all(|c| c.is_ascii_alphanumeric() || "_-".contains(c)));
            }
        }
    }
}
