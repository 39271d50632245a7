//! `kernels --lib cpu` and `header`: the example kernel library, and the header for writing one.

use std::env::consts::{DLL_PREFIX, DLL_SUFFIX};
use std::fs;
use std::path::Path;

use anyhow::{Result, ensure};
use dlkern::loader::LibraryFile;
use dlkern::table::{Launchers, Table, c_header};

use crate::shell::{cargo, root, run, target_dir};

/// Builds the library without the launchers in `omit`, and prints its path.
pub fn build(omit: &[String], out: Option<&Path>) -> Result<()> {
    let name = format!("{DLL_PREFIX}kernels{DLL_SUFFIX}");
    let built = target_dir().join("release").join(&name);
    let compile = |omit: &[String]| {
        let omit = omit.iter().map(|symbol| format!("--cfg=omit={symbol:?}"));
        run(cargo()
            .args(["rustc", "--release", "-p", "cpu-kernels", "--"])
            .args(omit))
    };
    compile(&[])?;
    if !omit.is_empty() {
        let whole = LibraryFile::from_bytes(fs::read(&built)?)?;
        for symbol in omit {
            ensure!(
                whole.check_function(symbol).is_ok(),
                "the library has no `{symbol}` to omit"
            );
        }
        compile(omit)?;
    }
    let folder = match omit {
        [] => "cpu".into(),
        _ => format!("cpu-without-{}", omit.join("-")),
    };
    let out = out.map_or_else(
        || target_dir().join("kernels").join(folder).join(name),
        Into::into,
    );
    fs::create_dir_all(out.parent().unwrap_or(Path::new("")))?;
    // Renamed into place, since writing over a library would crash a process that has it loaded.
    let partial = out.with_added_extension("partial");
    fs::copy(built, &partial)?;
    fs::rename(partial, &out)?;
    println!("{}", out.display());
    Ok(())
}

/// Writes `include/dlkern.h`. A test fails while it is out of date.
pub fn write_header() -> Result<()> {
    Ok(fs::write(
        root().join("include/dlkern.h"),
        c_header(Launchers::ENTRIES),
    )?)
}
