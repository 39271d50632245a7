//! `cargo xtask check-dlpack`: the DLPack example, beside NumPy and PyTorch.

use std::env::consts::{DLL_PREFIX, DLL_SUFFIX};
use std::path::PathBuf;
use std::process::Command;

use anyhow::Result;

use crate::shell::{self, cargo, root, run};

/// PyPI's PyTorch for Linux would bring gigabytes of CUDA.
const PACKAGES: [&str; 3] = ["pytorch-cpu=2.10", "numpy=2.5", "libblas=*=*openblas"];

pub fn script() -> PathBuf {
    root().join("examples/dlpack/check.py")
}

/// Builds the example with all features, as the tests do, and gives its file.
pub fn library(profile: &str) -> Result<PathBuf> {
    run(cargo().args([
        "build",
        "--all-features",
        "--example=dlpack",
        "--profile",
        profile,
    ]))?;
    let folder = if profile == "dev" { "debug" } else { profile };
    let name = format!("examples/{DLL_PREFIX}dlpack{DLL_SUFFIX}");
    Ok(shell::target_dir().join(folder).join(name))
}

pub fn check() -> Result<()> {
    let python = shell::conda("pytorch", &PACKAGES)?.join("bin/python");
    run(Command::new(python).arg(script()).arg(library("dev")?))
}
