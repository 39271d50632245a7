//! Checks that each layer of the crate uses only those before it.

use std::fs;
use std::path::Path;

use anyhow::{Result, ensure};

use crate::shell;

/// In the order of ARCHITECTURE.md's table.
const LAYERS: [&str; 10] = [
    "platform", "loader", "table", "driver", "data", "backend", "device", "tensor", "ops",
    "formats",
];

/// The types that the crate's root exports for a layer, and so are other paths into it.
const EXPORTS: [(&str, &[&str]); 2] = [
    ("device", &["CpuOptions", "Device", "Graph"]),
    ("tensor", &["Tensor", "View", "ViewMut"]),
];

pub fn check() -> Result<()> {
    let mut breaches = Vec::new();
    for (place, layer) in LAYERS.iter().enumerate() {
        let later = &LAYERS[place + 1..];
        let exports = EXPORTS.iter().filter(|(layer, _)| later.contains(layer));
        let forbidden: Vec<_> = later
            .iter()
            .chain(exports.flat_map(|(_, names)| *names))
            .copied()
            .collect();
        let files = visit(
            &shell::root().join("src").join(layer),
            &forbidden,
            &mut breaches,
        )?;
        ensure!(files > 0, "src/{layer} has no source to check");
    }
    ensure!(
        breaches.is_empty(),
        "a layer uses a later one:\n{}",
        breaches.join("\n")
    );
    println!("{} layers use only earlier ones", LAYERS.len());
    Ok(())
}

/// Returns the number of files read.
fn visit(path: &Path, forbidden: &[&str], breaches: &mut Vec<String>) -> Result<usize> {
    if path.is_dir() {
        return fs::read_dir(path)?
            .map(|entry| visit(&entry?.path(), forbidden, breaches))
            .sum();
    }
    let text = fs::read_to_string(path)?;
    let code: String = text
        .lines()
        .filter(|line| !line.trim_start().starts_with("//"))
        .collect();
    for rest in code.split("crate::").skip(1) {
        // Either one path, or a group of them up to the end of the `use`.
        let paths = match rest.strip_prefix('{') {
            Some(group) => group
                .split(';')
                .next()
                .unwrap_or_default()
                .split(',')
                .collect(),
            None => vec![rest],
        };
        let heads = paths
            .iter()
            .filter_map(|path| path.trim().split(|c: char| !c.is_alphanumeric()).next());
        for name in heads.filter(|name| forbidden.contains(name)) {
            breaches.push(format!("{}: crate::{name}", path.display()));
        }
    }
    Ok(1)
}
