//! `fuzz`: runs cargo-fuzz on the parsing of library files. It needs a nightly toolchain.

use std::fs;
use std::process::Command;

use anyhow::Result;

use crate::shell::{self, output, root, run};

pub fn run_for(seconds: u32) -> Result<()> {
    let tool = shell::tool("cargo-fuzz", &["cargo-fuzz"], |folder| {
        run(shell::cargo()
            .args(["install", "--locked", "--debug", "cargo-fuzz", "--root"])
            .arg(folder))
    })?;
    seed()?;
    let mut fuzz = shell::nightly(tool.join("bin/cargo-fuzz"));
    fuzz.args(["run", "library_file", "--", "-timeout=5"]);
    run(fuzz.arg(format!("-max_total_time={seconds}")))
}

/// Builds small libraries of each kind: ELF with either hash table, Mach-O, and a fat file.
fn seed() -> Result<()> {
    shell::apt(&["clang-15", "llvm-15"])?;
    let corpus = root().join("fuzz/corpus/library_file");
    fs::create_dir_all(&corpus)?;
    let libraries = output(Command::new("rustc").arg("--print=target-libdir"))?;
    let linkers = format!("-B{}/../bin/gcc-ld", libraries.trim());
    for (name, target, flag) in [
        (
            "gnu",
            "x86_64-linux-gnu",
            "-Wl,--hash-style=gnu,-soname,libseed.so,-rpath,$ORIGIN",
        ),
        ("sysv", "aarch64-linux-gnu", "-Wl,--hash-style=sysv"),
        ("intel", "x86_64-apple-macos11", "-Wl,-no_fixup_chains"),
        ("arm", "arm64-apple-macos13", "-Wl,-fixup_chains"),
    ] {
        let mut clang = Command::new("clang-15");
        clang.args([
            "-shared",
            "-fPIC",
            "-ffreestanding",
            "-nostdlib",
            "-fuse-ld=lld",
            &linkers,
        ]);
        clang
            .args(["-target", target, flag])
            .arg(root().join("fuzz/seed.c"));
        run(clang.arg("-o").arg(corpus.join(name)))?;
    }
    let mut lipo = Command::new("llvm-lipo-15");
    run(lipo
        .current_dir(corpus)
        .args(["-create", "intel", "arm", "-output", "fat"]))
}
