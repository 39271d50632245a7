//! The CPU time of a cold release build of an empty crate that depends on each side.

use std::fs;
use std::path::Path;
use std::process::Command;

use crate::{compare, output};

fn children_cpu_seconds() -> f64 {
    let mut usage = unsafe { std::mem::zeroed::<libc::rusage>() };
    assert_eq!(
        unsafe { libc::getrusage(libc::RUSAGE_CHILDREN, &mut usage) },
        0
    );
    [usage.ru_utime, usage.ru_stime]
        .iter()
        .map(|t| t.tv_sec as f64 + t.tv_usec as f64 / 1e6)
        .sum()
}

fn cold_build(folder: &Path, dependency: &str) -> f64 {
    let package = tempfile::tempdir_in(folder).unwrap();
    let head = "[package]\nname = 'user'\nedition = '2024'\n[lib]\npath = 'lib.rs'\n[dependencies]";
    fs::write(
        package.path().join("Cargo.toml"),
        format!("{head}\n{dependency}"),
    )
    .unwrap();
    fs::write(package.path().join("lib.rs"), "").unwrap();
    let cargo = |arguments: &[&str]| {
        output(
            Command::new("cargo")
                .current_dir(&package)
                .env_remove("CARGO_TARGET_DIR")
                .args(arguments),
        )
    };
    cargo(&["fetch"]);
    let before = children_cpu_seconds();
    cargo(&["build", "--release", "--offline"]);
    children_cpu_seconds() - before
}

pub fn run(folder: &Path) {
    let root = concat!(env!("CARGO_MANIFEST_DIR"), "/../..");
    let ours = format!("dlkern = {{ path = {root:?}, default-features = false }}");
    let theirs = "cudarc = { version = '=0.19.10', features = ['cuda-12090', 'dynamic-loading'] }";
    compare("cold release build, CPU time", "cudarc", "s", 3, || {
        [&*ours, theirs].map(|dependency| cold_build(folder, dependency))
    });
}
