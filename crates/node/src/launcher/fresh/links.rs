//! Whether a symbolic link stays among the taken paths. One that leaves them could point a grader
//! at its own expected answer, or have it overwrite one of its files.

use std::collections::BTreeMap;
use std::path::{Component, Path, PathBuf};

/// Linux follows no more in one path.
const MOST_LINKS_FOLLOWED: usize = 40;
/// The names that are looked up for one link, which bounds what hostile links can cost.
const MOST_STEPS: usize = 512;

/// Follows `link` as the kernel would. `targets` has all links in the `taken` paths, and the
/// folders above those paths are known not to be links.
pub(super) fn stays_inside(
    link: &Path,
    targets: &BTreeMap<&Path, &Path>,
    taken: &[PathBuf],
) -> bool {
    let is_inside = |path: &Path| taken.iter().any(|top| path.starts_with(top));
    let is_above = |path: &Path| taken.iter().any(|top| top.starts_with(path));
    let mut at = link.parent().unwrap_or(link).to_owned();
    let mut pending: Vec<_> = link.components().next_back().into_iter().collect();
    let mut followed = 0;
    for _ in 0..MOST_STEPS {
        match pending.pop() {
            None => return is_inside(&at),
            Some(Component::CurDir) => {}
            Some(Component::ParentDir) => drop(at.pop()),
            Some(part) => {
                at.push(part);
                if let Some(target) = targets.get(at.as_path()) {
                    followed += 1;
                    pending.extend(target.components().rev());
                    at.pop();
                } else if !is_inside(&at) && !is_above(&at) {
                    // It may be a link of the starting state's, or become one of the grader's.
                    return false;
                }
            }
        }
        if followed > MOST_LINKS_FOLLOWED {
            return false;
        }
    }
    false
}

#[cfg(test)]
mod tests {
    use std::fs;
    use std::os::unix::fs::symlink;

    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    #[test]
    fn links_are_judged_by_where_they_really_lead() {
        let cases = [
            ("/srv/work/near", "file", true),
            ("/srv/work/absolute", "/srv/work/a/b", true),
            ("/srv/work/sibling", "../data/x", true),
            ("/srv/work/a/up", "..", true),
            ("/srv/work/chain", "a/up/near", true),
            ("/srv/work/grader", "/tests/expected", false),
            ("/srv/work/above", "..", false),
            ("/srv/work/prefix", "/srv/work2", false),
            ("/srv/work/looks-inside", "a/up/../expected", false),
            ("/srv/work/out-and-back", "/lib/../srv/work/file", false),
            ("/srv/work/through", "grader/x", false),
            ("/srv/work/loop", "loop", false),
        ];
        let targets = cases.iter().map(|it| (Path::new(it.0), Path::new(it.1))).collect();
        let taken = ["/srv/work".into(), "/srv/data".into()];
        for (link, _, stays) in cases {
            assert_eq!(stays_inside(Path::new(link), &targets, &taken), stays, "{link}");
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn the_kernel_resolves_no_link_that_is_kept_to_a_place_outside(
            texts in prop::array::uniform3(r"(\.\.|\.|work|d|x|y|z)(/(\.\.|work|d|x|y|z)){0,3}")
        ) {
            let folder = tempfile::tempdir().unwrap();
            let work = folder.path().canonicalize().unwrap().join("work");
            fs::create_dir_all(work.join("d")).unwrap();
            let links = ["x", "d/y", "z"].map(|name| work.join(name));
            let targets: BTreeMap<_, _> =
                links.iter().map(PathBuf::as_path).zip(texts.iter().map(Path::new)).collect();
            targets.iter().for_each(|(link, target)| symlink(target, link).unwrap());
            for link in &links {
                if stays_inside(link, &targets, std::slice::from_ref(&work)) {
                    prop_assert!(link.canonicalize().ok().is_none_or(|it| it.starts_with(&work)));
                }
            }
        }
    }
}
