//! Times dlkern's loader beside its peers. `cargo xtask bench-loader [calls|open]` runs it.

mod calls;
mod open;

use std::path::{Path, PathBuf};
use std::process::Command;

fn main() {
    let arguments: Vec<String> = std::env::args().skip(1).collect();
    if let [mode, side, libraries @ ..] = &arguments[..]
        && mode == "open-child"
    {
        return open::child(side, libraries);
    }
    let folder = tempfile::tempdir().unwrap();
    println!(
        "{:44}{:>12}{:>24}{:>14}",
        "", "dlkern", "peer", "dlkern / peer"
    );
    let parts = [("calls", calls::run as fn(&Path)), ("open", open::run)];
    for (name, part) in parts {
        if arguments.is_empty() || arguments.iter().any(|wanted| wanted == name) {
            part(folder.path());
        }
    }
}

/// Prints the medians of `rounds` measurements of each side, taken in turn.
fn compare(
    what: &str,
    peer: &str,
    unit: &str,
    rounds: usize,
    mut measure: impl FnMut() -> [f64; 2],
) {
    let samples: Vec<[f64; 2]> = (0..rounds).map(|_| measure()).collect();
    let [ours, theirs] = [0, 1].map(|side| {
        let mut side: Vec<f64> = samples.iter().map(|sample| sample[side]).collect();
        side.sort_by(f64::total_cmp);
        side[rounds / 2]
    });
    println!(
        "{what:44}{ours:>9.2} {unit:2}{peer:>12}{theirs:>9.2} {unit:2}{:>14.2}",
        ours / theirs
    );
}

fn output(command: &mut Command) -> String {
    let output = command.output().unwrap();
    assert!(
        output.status.success(),
        "{command:?}: {}",
        String::from_utf8_lossy(&output.stderr)
    );
    String::from_utf8(output.stdout).unwrap()
}

fn compile(folder: &Path, name: &str, source: &str) -> PathBuf {
    let (file, library) = (
        folder.join(format!("{name}.c")),
        folder.join(format!("lib{name}.so")),
    );
    std::fs::write(&file, source).unwrap();
    output(
        Command::new("cc")
            .args(["-O2", "-shared", "-fPIC", "-o"])
            .arg(&library)
            .arg(file),
    );
    library
}
