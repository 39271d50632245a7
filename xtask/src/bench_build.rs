//! The CPU time of a cold release build of an empty crate that depends on dlkern, or on a peer.

use std::fs;

use anyhow::{Result, ensure};
use clap::ValueEnum;

use crate::shell;

/// What to compare with.
#[derive(Clone, Copy, ValueEnum)]
pub enum Peer {
    /// candle-core, against the default features.
    Candle,
    /// cudarc, against the loader alone.
    Cudarc,
}

impl Peer {
    /// Whether dlkern gets its default features, and the peer's line in a manifest.
    fn sides(self) -> (bool, &'static str) {
        match self {
            Self::Candle => (true, "candle-core = '=0.11.1'"),
            Self::Cudarc => (
                false,
                "cudarc = { version = '=0.19.10', features = ['cuda-12090', 'dynamic-loading'] }",
            ),
        }
    }
}

pub fn compare(peer: Peer) -> Result<()> {
    let (defaults, theirs) = peer.sides();
    let root = shell::root();
    let ours = format!("dlkern = {{ path = {root:?}, default-features = {defaults} }}");
    // Before and after the peer, so that a drift in the machine's speed falls on both sides.
    let (before, theirs_s, after) = (cold_build(&ours)?, cold_build(theirs)?, cold_build(&ours)?);
    let ours_s = before.midpoint(after);
    println!("{ours_s:6.1} CPU-seconds  dlkern (the mean of {before:.1} and {after:.1})");
    println!("{theirs_s:6.1} CPU-seconds  {theirs}");
    println!("{:6.3} dlkern / peer", ours_s / theirs_s);
    Ok(())
}

/// The CPU-seconds to build `dependency`, once it is downloaded.
fn cold_build(dependency: &str) -> Result<f64> {
    let package = tempfile::tempdir()?;
    let head = "[package]\nname = 'user'\nedition = '2024'\n[lib]\npath = 'lib.rs'\n[dependencies]";
    let manifest = format!("{head}\n{dependency}\n");
    fs::write(package.path().join("Cargo.toml"), manifest)?;
    fs::write(package.path().join("lib.rs"), "")?;
    let cargo = |arguments: &[&str]| {
        shell::run(
            shell::cargo()
                .current_dir(&package)
                .env("CARGO_TARGET_DIR", package.path().join("target"))
                // A compiler cache would make the build warm.
                .env("RUSTC_WRAPPER", "")
                .args(arguments),
        )
    };
    cargo(&["fetch", "--quiet"])?;
    let before = children_cpu_seconds()?;
    cargo(&["build", "--quiet", "--release", "--offline"])?;
    Ok(children_cpu_seconds()? - before)
}

/// The user and system time of all child processes that have ended.
fn children_cpu_seconds() -> Result<f64> {
    // SAFETY: the structure holds only integers, and the call only writes it.
    let (status, usage) = unsafe {
        let mut usage = std::mem::zeroed();
        (libc::getrusage(libc::RUSAGE_CHILDREN, &mut usage), usage)
    };
    ensure!(
        status == 0,
        "getrusage: {}",
        std::io::Error::last_os_error()
    );
    let seconds = |time: libc::timeval| time.tv_sec as f64 + time.tv_usec as f64 / 1e6;
    Ok(seconds(usage.ru_utime) + seconds(usage.ru_stime))
}
