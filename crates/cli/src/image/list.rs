//! `ortet pull --list`: a template for each image of a data set.
//!
//! The node is the only record of what is done. Each build gets a tag that stands for its image and
//! its settings, and a later run skips the images whose template has that tag.

use std::collections::HashMap;
use std::fs;
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use futures_util::{StreamExt, stream};
use ortet_api::BuildStatus;
use ortet_api::client::{self, Client};
use serde::Serialize;
use sha2::{Digest, Sha256};

use super::source::Source;
use super::{Settings, interruptible};
use crate::output::{Format, Progress, Row, note};

const MAX_BYTES: u64 = 64 << 20;

/// How many failures the summary describes. The table has them all.
const FAILURES_SHOWN: usize = 20;

#[derive(Debug, PartialEq)]
struct Entry {
    image: String,
    name: String,
}

#[derive(Serialize)]
struct Outcome {
    image: String,
    template: String,
    /// `pulled`, `skipped` or `failed`.
    status: &'static str,
    #[serde(skip_serializing_if = "Option::is_none")]
    error: Option<String>,
}

impl Row for Outcome {
    const COLUMNS: &[&str] = &["TEMPLATE", "IMAGE", "STATUS"];

    fn cells(&self) -> Vec<String> {
        vec![self.template.clone(), self.image.clone(), self.status.into()]
    }
}

fn parse(text: &str) -> Result<Vec<Entry>> {
    let text = text.trim_start_matches('\u{feff}').replace("\r\n", "\n");
    let (mut entries, mut taken) = (Vec::new(), HashMap::new());
    for (line, number) in text.split(['\n', '\r']).zip(1..) {
        let words =
            Vec::from_iter(line.split_whitespace().take_while(|word| !word.starts_with('#')));
        let (image, name) = match words[..] {
            [] => continue,
            // A data set may have thousands of tags of one image, which is more than a template holds.
            [image] => {
                let source = Source::parse(image).with_context(|| format!("line {number}"))?;
                (image, source.template_name().replace([':', '.'], "-"))
            }
            [image, name] => (image, name.to_lowercase()),
            _ => bail!("line {number} has more than an image and a name"),
        };
        match taken.insert(name.clone(), (image, number)) {
            None => entries.push(Entry { image: image.into(), name }),
            Some((earlier, _)) if earlier == image => {}
            Some((_, earlier)) => bail!(
                "the images of lines {earlier} and {number} would both be called {name}; put another name after one"
            ),
        }
    }
    ensure!(!entries.is_empty(), "it names no image");
    Ok(entries)
}

pub(super) async fn pull(
    client: &Client,
    file: &Path,
    jobs: u8,
    settings: &Settings,
    format: Format,
) -> Result<()> {
    let read = || {
        ensure!(
            fs::metadata(file)?.len() <= MAX_BYTES,
            "it is larger than {} MiB",
            MAX_BYTES >> 20
        );
        parse(&fs::read_to_string(file)?)
    };
    let entries = read().with_context(|| format!("cannot use {}", file.display()))?;
    let (total, progress) = (entries.len(), Progress::counting("Pulling", entries.len()));
    let pulls =
        entries.into_iter().map(async |entry| (pull_one(client, &entry, settings).await, entry));
    let mut pulls = stream::iter(pulls).buffer_unordered(jobs.into());
    let mut outcomes = Vec::new();
    while let Some((result, Entry { image, name })) =
        interruptible(async { Ok(pulls.next().await) }).await?
    {
        let (status, error) = match result {
            Ok(status) => (status, None),
            Err(error) if error.downcast_ref().is_some_and(fails_all) => {
                let done = outcomes.len();
                return Err(error.context(format!(
                    "stopped after {done} of {total} images; run this again to go on"
                )));
            }
            Err(error) => ("failed", Some(format!("{error:#}"))),
        };
        outcomes.push(Outcome { image, template: name, status, error });
        progress.bar().inc(1);
    }
    drop(progress);
    outcomes.sort_by(|a, b| a.template.cmp(&b.template));
    format.many(&outcomes)?;
    summarize(&outcomes)
}

fn fails_all(error: &client::Error) -> bool {
    matches!(error, client::Error::Unreachable { .. }) || error.status() == Some(401)
}

async fn pull_one(client: &Client, entry: &Entry, settings: &Settings) -> Result<&'static str> {
    let (mut template, recipe) = (settings.template(&entry.name), settings.recipe());
    let wanted = serde_json::to_vec(&(&entry.image, &template, &recipe))?;
    let mark = format!("list-{}", &hex::encode(Sha256::digest(wanted))[..16]);
    let (name, tag) = entry.name.split_once(':').unwrap_or((&entry.name, "default"));
    let tags = vec![tag.to_owned(), mark];
    let builds = match client.builds(name).await {
        Err(error) if error.status() == Some(404) => Vec::new(),
        other => other?,
    };
    let mut ready = builds.iter().filter(|build| build.status == BuildStatus::Ready);
    if ready.any(|build| tags.iter().all(|tag| build.tags.contains(tag))) {
        return Ok("skipped");
    }
    template.tags = Some(tags);
    super::pull(client, Source::parse(&entry.image)?, template, recipe, Progress::silent()).await?;
    Ok("pulled")
}

fn summarize(outcomes: &[Outcome]) -> Result<()> {
    let failures = outcomes.iter().filter_map(|it| Some((&it.image, it.error.as_ref()?)));
    failures.take(FAILURES_SHOWN).for_each(|(image, error)| note(&format!("{image}: {error}")));
    let [pulled, skipped, failed] = ["pulled", "skipped", "failed"]
        .map(|status| outcomes.iter().filter(|it| it.status == status).count());
    let summary = format!("{pulled} pulled, {skipped} done before, {failed} failed");
    ensure!(
        failed == 0,
        "{summary}; `ortet template logs NAME` shows why, and a rerun tries those again"
    );
    note(&summary);
    Ok(())
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    #[test]
    fn a_list_as_people_save_it_is_read_like_a_clean_one() {
        let clean = parse("ghcr.io/a/app:1.2\nb/db mine\n").unwrap();
        assert_eq!([&clean[0].name, &clean[1].name], ["app-1-2", "mine"]);
        let saved =
            "\u{feff}# images\r\n\r\n ghcr.io/a/app:1.2 # the app\r\nghcr.io/a/app:1.2\rb/db\tMine";
        assert_eq!(parse(saved).unwrap(), clean);
    }

    #[test]
    fn two_images_never_get_one_name() {
        let error = parse("a/app\r\n\r\nb/app").unwrap_err().to_string();
        assert!(error.contains("lines 1 and 3"), "{error}");
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

        #[test]
        fn any_text_gives_an_error_or_distinct_names(text in "[ab/:# \r\n]{0,30}") {
            let mut names = Vec::from_iter(parse(&text).into_iter().flatten().map(|it| it.name));
            names.sort();
            prop_assert!(names.windows(2).all(|pair| pair[0] != pair[1]));
        }
    }
}
