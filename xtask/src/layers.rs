//! `layers`: checks that each layer of the crate uses only those before it.
//!
//! The order is that of ARCHITECTURE.md's table. Every path from one layer into another passes
//! through the crate's root, so it is enough to find what each file names there. The files are read
//! as tokens, which takes in macros and every `cfg`, and leaves out comments and strings.

use std::collections::HashMap;
use std::fs;
use std::path::Path;

use anyhow::{Context, Result, anyhow, ensure};
use proc_macro2::{Delimiter, TokenStream, TokenTree};

use crate::shell::{files_under, root};

/// The one error type. Any layer may return it, and it holds types of the layers up to this one.
const ERROR: (&str, &str) = ("error", "backend");

pub fn check() -> Result<()> {
    let architecture = fs::read_to_string(root().join("ARCHITECTURE.md"))?;
    let layers: Vec<_> = architecture
        .lines()
        .filter_map(|row| row.strip_prefix("| `src/")?.split(['/', '.']).next())
        .collect();
    let mut sources = Vec::new();
    for path in files_under(&root().join("src"))? {
        if path.extension().is_some_and(|kind| kind == "rs") {
            let name = path.strip_prefix(root().join("src"))?.to_string_lossy();
            sources.push((name.into_owned(), fs::read_to_string(&path)?));
        }
    }
    for layer in &layers {
        let exists = sources.iter().any(|(name, _)| top_module(name) == *layer);
        ensure!(exists, "ARCHITECTURE.md lists src/{layer}, which is empty");
    }
    let breaches = breaches(&layers, &sources)?;
    ensure!(
        breaches.is_empty(),
        "a layer uses a later one:\n{}",
        breaches.join("\n")
    );
    println!("each uses only earlier ones: {}", layers.join(", "));
    Ok(())
}

/// `ops` for `ops/rope.rs`, and `error` for `error.rs`.
fn top_module(file: &str) -> &str {
    file.split(['/', '.']).next().unwrap_or(file)
}

/// `sources` are the files under `src`, by name.
fn breaches(layers: &[&str], sources: &[(String, String)]) -> Result<Vec<String>> {
    let place = |module: &str| layers.iter().position(|layer| *layer == module);
    let (mut files, mut exports) = (Vec::new(), Vec::new());
    // The module behind each name in the root. One of another crate has none.
    let mut owners = HashMap::new();
    for (name, text) in sources {
        let module = top_module(name);
        let tokens = text.parse().map_err(|error| anyhow!("{name}: {error}"))?;
        match module {
            "bin" => {}
            "lib" => exports = uses(tokens),
            _ => {
                let path = Path::new(name);
                let mut scan = Scan::default();
                let depth = path.iter().count() - usize::from(path.ends_with("mod.rs"));
                scan.visit(tokens, depth);
                owners.insert(module.to_owned(), Some(module));
                owners.extend(scan.macros.into_iter().map(|name| (name, Some(module))));
                files.push((name, module, scan.in_root));
            }
        }
    }
    let mut globbed = Vec::new();
    for path in exports {
        let head = path
            .iter()
            .find(|word| !["crate", "self"].contains(&word.as_str()));
        let owner = head.and_then(|head| *owners.get(head)?);
        match path.last().context("an empty path")?.as_str() {
            "*" => globbed.extend(owner),
            name => _ = owners.insert(name.into(), owner),
        }
    }
    // A name that is not spelled out came from a glob, and is taken to be of the latest.
    let otherwise = globbed.into_iter().max_by_key(|module| place(module));

    let mut breaches = Vec::new();
    for (name, module, in_root) in files {
        let limit = place(if module == ERROR.0 { ERROR.1 } else { module });
        let limit = limit.with_context(|| format!("ARCHITECTURE.md's table lacks src/{name}"))?;
        for (line, word) in in_root {
            let owner = owners.get(&word).copied().unwrap_or(otherwise);
            let what = match owner {
                _ if ["*", "as"].contains(&&*word) => "the whole root".into(),
                Some(owner) if place(owner) > Some(limit) => format!("`{word}`, of {owner}"),
                _ => continue,
            };
            breaches.push(format!("src/{name}:{line}: {what}"));
        }
    }
    Ok(breaches)
}

#[derive(Default)]
struct Scan {
    /// The names that are looked up in the crate's root, each with its line.
    in_root: Vec<(usize, String)>,
    /// The exported macros, which are names in the root wherever they stand.
    macros: Vec<String>,
}

impl Scan {
    /// `depth` is the number of `super`s that lead to the root from here.
    fn visit(&mut self, tokens: TokenStream, depth: usize) {
        let tokens: Vec<_> = tokens.into_iter().collect();
        let mut exported = false;
        for (at, token) in tokens.iter().enumerate() {
            let before = |back| at.checked_sub(back).map(|at| &tokens[at]);
            match token {
                TokenTree::Group(group) => {
                    exported |= is(group.stream().into_iter().next().as_ref(), "macro_export");
                    let is_module = is(before(2), "mod");
                    self.visit(group.stream(), depth + usize::from(is_module));
                }
                TokenTree::Ident(name) if exported && is(before(2), "macro_rules") => {
                    self.macros.push(name.to_string());
                    exported = false;
                }
                // The first word of a path only.
                TokenTree::Ident(word)
                    if ["crate", "super", "self"].iter().any(|head| word == head)
                        && !(at >= 2 && is_separator(&tokens[at - 2..])) =>
                {
                    let names = paths(&tokens[at..]).into_iter();
                    let names = names.filter_map(|path| name_in_root(path, depth));
                    let line = word.span().start().line;
                    self.in_root.extend(names.map(|name| (line, name)));
                }
                _ => {}
            }
        }
    }
}

fn is(token: Option<&TokenTree>, word: &str) -> bool {
    matches!(token, Some(TokenTree::Ident(ident)) if ident == word)
}

/// Whether `tokens` start with `::`.
fn is_separator(tokens: &[TokenTree]) -> bool {
    matches!(tokens, [TokenTree::Punct(a), TokenTree::Punct(b), ..]
        if a.as_char() == ':' && b.as_char() == ':')
}

/// The paths at the start of `tokens`, with groups multiplied out. `a as b` is three words.
fn paths(tokens: &[TokenTree]) -> Vec<Vec<String>> {
    match tokens {
        [TokenTree::Group(group), ..] if group.delimiter() == Delimiter::Brace => {
            let tokens: Vec<_> = group.stream().into_iter().collect();
            let items = tokens.split(|token| token.to_string() == ",");
            items.flat_map(paths).collect()
        }
        [word, rest @ ..] if is_separator(rest) => paths(&rest[2..])
            .into_iter()
            .map(|rest| [vec![word.to_string()], rest].concat())
            .collect(),
        [_, next, _, ..] if is(Some(next), "as") => {
            vec![tokens[..3].iter().map(TokenTree::to_string).collect()]
        }
        [word, ..] => vec![vec![word.to_string()]],
        [] => Vec::new(),
    }
}

/// The word that `path` looks up in the root, if it goes there from `depth` modules down.
fn name_in_root(path: Vec<String>, mut depth: usize) -> Option<String> {
    for word in path {
        match &*word {
            "crate" => depth = 0,
            "super" => depth = depth.saturating_sub(1),
            "self" => {}
            _ => return (depth == 0).then_some(word),
        }
    }
    None
}

/// The paths of every `use`, also inside a macro's braces.
fn uses(tokens: TokenStream) -> Vec<Vec<String>> {
    let tokens: Vec<_> = tokens.into_iter().collect();
    let mut found = Vec::new();
    for (at, token) in tokens.iter().enumerate() {
        match token {
            TokenTree::Group(group) => found.extend(uses(group.stream())),
            _ if is(Some(token), "use") => found.extend(paths(&tokens[at + 1..])),
            _ => {}
        }
    }
    found
}

#[cfg(test)]
mod tests {
    /// The breaches in a crate of three layers, where `file` holds `code`.
    fn found(file: &str, code: &str) -> anyhow::Result<String> {
        let sources = [
            (
                "lib.rs",
                "pub use {half::f16, low::Low, mid::*, high::{inner::Old as New, High}};",
            ),
            (
                "low/other.rs",
                "#[macro_export] macro_rules! early { () => {} }",
            ),
            ("mid/other.rs", ""),
            (
                "high.rs",
                "#[macro_export] #[doc(hidden)] macro_rules! late { () => {} }",
            ),
            (file, code),
        ];
        let sources = sources.map(|(name, text)| (name.into(), text.into()));
        Ok(super::breaches(&["low", "mid", "high"], &sources)?.join("; "))
    }

    #[test]
    fn each_way_into_a_later_layer_is_found() {
        for (file, code, what) in [
            ("low/a.rs", "use crate::high::Thing;", "`high`"),
            ("low/a.rs", "use crate::{low::{A, B}, mid::C};", "`mid`"),
            ("low/a.rs", "use {std::fs, crate :: high};", "`high`"),
            (
                "low/a.rs",
                "fn f(x: super::super::high::Thing) {}",
                "`high`",
            ),
            (
                "low/a.rs",
                "use self::super::{super::{High}};",
                "`High`, of high",
            ),
            ("low/mod.rs", "use super::high;", "`high`"),
            ("low/mod.rs", "mod b { use super::super::high; }", "`high`"),
            (
                "mid/b/mod.rs",
                "type T = super::super::New;",
                "`New`, of high",
            ),
            ("low/a.rs", "use crate::Globbed;", "`Globbed`, of mid"),
            (
                "low/a.rs",
                "macro_rules! m { () => { $crate::High } }",
                "`High`",
            ),
            ("mid/a.rs", "crate::late!();", "`late`, of high"),
            ("low/mod.rs", "use super::*;", "the whole root"),
            ("low/a.rs", "use crate as root;", "the whole root"),
            ("low/a.rs", "use crate::{self as root};", "the whole root"),
        ] {
            let found = found(file, code).unwrap();
            let expected = format!("src/{file}:1: {what}");
            assert!(found.starts_with(&expected), "{code} gives {found:?}");
        }
    }

    #[test]
    fn earlier_layers_comments_and_strings_are_no_breach() {
        for (file, code) in [
            (
                "mid/a.rs",
                "use crate::{Low, Globbed, f16, low::high, mid::X};",
            ),
            (
                "low/a.rs",
                "use super::high; crate::early!(); pub(crate) fn f(self) {}",
            ),
            (
                "low/mod.rs",
                "mod tests { use super::*; } pub(super) struct A;",
            ),
            (
                "low/a.rs",
                "/// [`crate::High`]\nconst A: &str = \"crate::high\";",
            ),
        ] {
            assert_eq!(found(file, code).unwrap(), "", "{code}");
        }
    }

    #[test]
    fn a_module_that_the_table_lacks_is_an_error() {
        assert!(found("new/mod.rs", "").is_err());
    }
}
