//! Reads the names, types and doc comments of the config structs from the workspace's source.

use std::fs;
use std::path::{Path, PathBuf};

use syn::{Attribute, Expr, GenericArgument, Item, Lit, Meta, PathArguments, Type};

/// One field of a config struct.
pub struct Field {
    pub name: String,
    /// The paragraphs of its doc comment.
    pub doc: Vec<String>,
    pub kind: Kind,
}

pub enum Kind {
    /// A key.
    Value { type_name: String, optional: bool },
    /// A table with these fields.
    Table(Vec<Field>),
    /// Any number of tables with these fields, each under a name that the user chooses.
    NamedTables(Vec<Field>),
}

/// The outermost tables of the config file.
pub fn tables() -> Vec<Field> {
    let root = Path::new(super::ROOT).join("src");
    let Some(Item::Struct(config)) = find(&root, "Config") else { panic!("no Config in src") };
    let tables = fields(&root, &config.fields).into_iter().flat_map(|field| match field.kind {
        Kind::Table(tables) if field.name == "node" => tables,
        _ => vec![field],
    });
    tables.collect()
}

/// The fields that serde reads. `folder` holds the source of the crate that defines them.
fn fields(folder: &Path, fields: &syn::Fields) -> Vec<Field> {
    let is_skipped = |attribute: &Attribute| {
        attribute.path().is_ident("serde")
            && attribute.parse_args::<syn::Ident>().is_ok_and(|it| it == "skip")
    };
    let read = fields.iter().filter(|field| !field.attrs.iter().any(is_skipped));
    read.map(|field| Field {
        name: field.ident.as_ref().unwrap().to_string(),
        doc: paragraphs(&field.attrs),
        kind: kind(folder, &field.ty),
    })
    .collect()
}

fn paragraphs(attributes: &[Attribute]) -> Vec<String> {
    let mut lines = Vec::new();
    for attribute in attributes.iter().filter(|it| it.path().is_ident("doc")) {
        if let Meta::NameValue(pair) = &attribute.meta
            && let Expr::Lit(literal) = &pair.value
            && let Lit::Str(line) = &literal.lit
        {
            lines.push(line.value().trim().to_owned());
        }
    }
    lines.split(String::is_empty).filter(|it| !it.is_empty()).map(|it| it.join(" ")).collect()
}

fn kind(folder: &Path, rust_type: &Type) -> Kind {
    let Type::Path(syn::TypePath { path, .. }) = rust_type else { panic!("an unnamed type") };
    let last = path.segments.last().unwrap();
    let inner = match &last.arguments {
        PathArguments::AngleBracketed(arguments) => match arguments.args.last() {
            Some(GenericArgument::Type(inner)) => Some(kind(folder, inner)),
            _ => None,
        },
        _ => None,
    };
    let type_name = match (last.ident.to_string().as_str(), inner) {
        ("Option", Some(Kind::Value { type_name, .. })) => {
            return Kind::Value { type_name, optional: true };
        }
        ("Option", Some(table)) => return table,
        ("BTreeMap", Some(Kind::Table(fields))) => return Kind::NamedTables(fields),
        ("BTreeMap", Some(Kind::Value { type_name, .. })) => format!("table, each a {type_name}"),
        ("Vec", Some(Kind::Value { type_name, .. })) if type_name == "string" => {
            "list of strings".into()
        }
        ("Vec", Some(Kind::Value { type_name, .. })) => format!("list of {type_name}"),
        ("bool", _) => "boolean".into(),
        ("u8" | "u16" | "u32" | "u64" | "usize", _) => "integer".into(),
        ("NonZeroU32" | "NonZeroU64" | "NonZeroUsize", _) => "integer above 0".into(),
        ("f64", _) => "number".into(),
        ("String", _) => "string".into(),
        ("PathBuf", _) => "path".into(),
        ("IpAddr", _) => "IP address".into(),
        ("SocketAddr", _) => "IP address and port".into(),
        (name, _) => return our_own(folder, &path.segments[0].ident.to_string(), name),
    };
    Kind::Value { type_name, optional: false }
}

/// A struct or enum of this workspace. `qualifier` is the first part of its path.
fn our_own(folder: &Path, qualifier: &str, name: &str) -> Kind {
    let crates = Path::new(super::ROOT).join("crates");
    let likeliest = match qualifier.strip_prefix("ortet_") {
        Some(name) => crates.join(name.replace('_', "-")).join("src"),
        None => folder.into(),
    };
    // A type that is imported or re-exported is in another crate.
    let others = entries(&crates).into_iter().map(|it| it.join("src"));
    let found = [likeliest].into_iter().chain(others).find_map(|it| Some((find(&it, name)?, it)));
    match found {
        Some((Item::Struct(item), folder)) => Kind::Table(fields(&folder, &item.fields)),
        Some((Item::Enum(item), _)) => {
            let names = item.variants.iter().map(|it| snake_case(&it.ident.to_string()));
            let names: Vec<_> = names.map(|name| format!("`\"{name}\"`")).collect();
            let type_name = names.join(" or ").replacen(" or ", ", ", names.len() - 2);
            Kind::Value { type_name, optional: false }
        }
        _ => panic!("the config page cannot describe the type {name}"),
    }
}

/// The public struct or enum called `name`, in the source file or folder at `path`.
fn find(path: &Path, name: &str) -> Option<Item> {
    if path.is_dir() {
        return entries(path).iter().find_map(|entry| find(entry, name));
    }
    let text = fs::read_to_string(path).ok()?;
    // Parsing every file would take seconds.
    if !["struct", "enum"].iter().any(|word| text.contains(&format!("\npub {word} {name} {{"))) {
        return None;
    }
    syn::parse_file(&text).unwrap().items.into_iter().find(|item| match item {
        Item::Struct(item) => item.ident == name,
        Item::Enum(item) => item.ident == name,
        _ => false,
    })
}

fn entries(folder: &Path) -> Vec<PathBuf> {
    let mut paths: Vec<_> = fs::read_dir(folder).unwrap().map(|it| it.unwrap().path()).collect();
    paths.sort();
    paths
}

/// An enum variant's name as the config file spells it: `RoundRobin` is `round_robin`.
pub fn snake_case(name: &str) -> String {
    let mut snake = String::new();
    for letter in name.chars() {
        if letter.is_uppercase() && !snake.is_empty() {
            snake.push('_');
        }
        snake.push(letter.to_ascii_lowercase());
    }
    snake
}
