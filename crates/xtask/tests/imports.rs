//! Checks that the top-level modules of the larger crates do not import each other in a circle.
//!
//! A name that the crate root re-exports counts as an import of the module that it comes from. What
//! the root itself defines counts as one more module. Test code does not count.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::Path;

use proc_macro2::{Delimiter, TokenStream, TokenTree};

const CRATES: &[&str] = &["agent", "blockd", "image", "node"];
const ROOT: &str = "(crate root)";

/// For each top-level module, the others that it imports.
type Graph = BTreeMap<String, BTreeSet<String>>;

fn is(token: Option<&TokenTree>, text: &str) -> bool {
    token.is_some_and(|token| !matches!(token, TokenTree::Group(_)) && token.to_string() == text)
}

fn is_path_separator(tokens: &[TokenTree]) -> bool {
    is(tokens.first(), ":") && is(tokens.get(1), ":")
}

fn braces(token: Option<&TokenTree>) -> Option<TokenStream> {
    match token? {
        TokenTree::Group(group) if group.delimiter() == Delimiter::Brace => Some(group.stream()),
        _ => None,
    }
}

/// The tokens of one block, without the items and fields that only tests have.
fn without_tests(block: TokenStream) -> Vec<TokenTree> {
    let mut kept = Vec::new();
    let mut tokens = block.into_iter();
    while let Some(token) = tokens.next() {
        let is_attribute = is(kept.last(), "#");
        let text = if is_attribute { token.to_string().replace(' ', "") } else { String::new() };
        if !(text == "[cfg(test)]" || text.starts_with("[cfg(any(test,")) {
            kept.push(token);
            continue;
        }
        let mut is_item = false;
        for token in tokens.by_ref() {
            let token = Some(&token);
            is_item |= ["fn", "impl", "type", "const", "static"].iter().any(|word| is(token, word));
            if is(token, ";") || braces(token).is_some() || (is(token, ",") && !is_item) {
                break;
            }
        }
    }
    kept
}

fn parse(file: &Path) -> TokenStream {
    let text = fs::read_to_string(file).unwrap_or_else(|error| panic!("{file:?}: {error}"));
    text.parse().unwrap()
}

/// The name and the code of the module that `tokens` start by declaring, in a module of `dir`.
fn declared_module(tokens: &[TokenTree], dir: &Path) -> Option<(String, TokenStream)> {
    let name = tokens.get(1).filter(|_| is(tokens.first(), "mod"))?.to_string();
    let code = braces(tokens.get(2)).unwrap_or_else(|| {
        let flat = dir.join(format!("{name}.rs"));
        parse(&if flat.exists() { flat } else { dir.join(&name).join("mod.rs") })
    });
    Some((name, code))
}

/// The first segments of a path: `a` for `a::b`, and `a` and `c` for `{a::b, c}`.
fn first_segments(path: &[TokenTree]) -> Vec<String> {
    let Some(list) = braces(path.first()) else {
        return path.first().map(ToString::to_string).into_iter().collect();
    };
    let list = Vec::from_iter(list);
    list.split(|token| is(Some(token), ",")).flat_map(first_segments).collect()
}

/// Collects the names that a module, `depth` levels below the crate root, takes from the root.
fn collect_imports(block: TokenStream, dir: &Path, depth: usize, names: &mut BTreeSet<String>) {
    let tokens = without_tests(block);
    let mut rest = &tokens[..];
    while let [first, after @ ..] = rest {
        if let Some((name, code)) = declared_module(rest, dir) {
            collect_imports(code, &dir.join(name), depth + 1, names);
            rest = &rest[3..];
            continue;
        }
        let is_super = |step: &&[TokenTree]| is(step.first(), "super") && is(step.get(2), ":");
        if is(Some(first), "crate") && is_path_separator(after) {
            names.extend(first_segments(&after[2..]));
        } else if rest.chunks(3).take_while(is_super).count() == depth {
            names.extend(first_segments(&rest[3 * depth..]));
        } else if let TokenTree::Group(group) = first {
            collect_imports(group.stream(), dir, depth, names);
        }
        rest = after;
    }
}

/// Every identifier in `tokens`, at any depth, that is not a field's or a variable's name.
fn collect_words(tokens: &[TokenTree], words: &mut BTreeSet<String>) {
    for (at, token) in tokens.iter().enumerate() {
        match token {
            TokenTree::Group(group) => collect_words(&without_tests(group.stream()), words),
            TokenTree::Ident(word) => {
                let word = word.to_string();
                if word.starts_with(char::is_uppercase) || is_path_separator(&tokens[at + 1..]) {
                    words.insert(word);
                }
            }
            _ => {}
        }
    }
}

/// The names that a `use` declaration brings into scope.
fn imported_names(path: &[TokenTree]) -> Vec<String> {
    let Some(list) = braces(path.last()) else {
        assert!(!is(path.last(), "*"), "a glob in the crate root hides where its names come from");
        return path.last().map(ToString::to_string).into_iter().collect();
    };
    Vec::from_iter(list).split(|token| is(Some(token), ",")).flat_map(imported_names).collect()
}

fn import_graph(src: &Path) -> Graph {
    let root = ["lib.rs", "main.rs"].map(|name| src.join(name));
    let tokens = without_tests(parse(root.iter().find(|file| file.exists()).unwrap()));
    // Where each name of the root comes from: one of the crate's modules, or another crate.
    let mut origins = BTreeMap::new();
    let (mut imports, mut root_code) = (Graph::new(), Vec::new());
    let mut rest = &tokens[..];
    while let [first, after @ ..] = rest {
        if let Some((name, code)) = declared_module(rest, src) {
            collect_imports(code, &src.join(&name), 1, imports.entry(name.clone()).or_default());
            origins.insert(name.clone(), name);
            rest = &rest[3..];
        } else if is(Some(first), "use") {
            let end = after.iter().position(|token| is(Some(token), ";")).unwrap();
            let is_prefixed = is(after.first(), "crate") || is(after.first(), "self");
            let path = &after[if is_prefixed { 3 } else { 0 }..end];
            let list = braces(path.first()).map_or_else(|| path.to_vec(), Vec::from_iter);
            for path in list.split(|token| is(Some(token), ",")).filter(|path| !path.is_empty()) {
                let origin = path[0].to_string();
                origins.extend(imported_names(path).into_iter().map(|name| (name, origin.clone())));
            }
            rest = &after[end..];
        } else {
            root_code.push(first.clone());
            rest = after;
        }
    }
    collect_words(&root_code, imports.entry(ROOT.into()).or_default());
    let origin = |name: &String| origins.get(name).map_or(ROOT, String::as_str).to_owned();
    let resolve = |(module, names): (&String, &BTreeSet<String>)| {
        let others = names.iter().map(origin).filter(|it| it != module && imports.contains_key(it));
        (module.clone(), others.collect())
    };
    imports.iter().map(resolve).collect()
}

/// The shortest circle through each module that is on one, written as `a -> b -> a`.
fn circles(graph: &Graph) -> Vec<String> {
    let shortest = |start: &String| {
        let (mut paths, mut seen) = (std::collections::VecDeque::new(), BTreeSet::new());
        paths.push_back((start, start.clone()));
        while let Some((module, path)) = paths.pop_front() {
            for next in graph[module].iter().filter(|next| seen.insert(*next)) {
                if next == start {
                    return Some(format!("{path} -> {next}"));
                }
                paths.push_back((next, format!("{path} -> {next}")));
            }
        }
        None
    };
    graph.keys().filter_map(shortest).collect()
}

#[test]
fn no_modules_import_each_other_in_a_circle() {
    let mut found = Vec::new();
    for name in CRATES {
        let src = Path::new(env!("CARGO_MANIFEST_DIR")).join("..").join(name).join("src");
        found.extend(circles(&import_graph(&src)).iter().map(|circle| format!("{name}: {circle}")));
    }
    assert!(found.is_empty(), "modules import each other in a circle:\n{}", found.join("\n"));
}

#[test]
fn every_way_to_import_closes_a_circle_except_in_test_code() {
    let circles_with = |code: &str| {
        let src = tempfile::tempdir().unwrap();
        let root = "mod a; mod b; pub use a::{A, Old as New}; pub struct Top(b::B);";
        for (file, text) in [("lib.rs", root), ("a.rs", "use crate::b::B;"), ("b.rs", code)] {
            fs::write(src.path().join(file), text).unwrap();
        }
        circles(&import_graph(src.path()))
    };
    for code in [
        "use crate::a::A;",
        "use crate::{b::B, New};",
        "use super::A;",
        "mod inner { fn f() { log!(super::super::a::f()); } }",
        "struct S { #[cfg(test)] x: u8, y: crate::A }",
    ] {
        assert_eq!(circles_with(code), ["a -> b -> a", "b -> a -> b"], "{code}");
    }
    assert_eq!(circles_with("use crate::Top;")[0], "(crate root) -> b -> (crate root)");
    for code in [
        "/// See [`crate::A`].\npub(crate) struct B;",
        "mod inner { use super::A; }",
        "#[cfg(test)] mod tests { use crate::A; }",
        "#[cfg(test)] fn f() -> Result<u8, crate::A> { crate::a::f() }",
    ] {
        assert_eq!(circles_with(code), [""; 0], "{code}");
    }
}
