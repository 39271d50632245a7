//! `asan` and `valgrind`: the tests under a memory checker. docs/checks.md says what each can see.

use std::process::Command;

use anyhow::{Result, ensure};

use crate::cross::{HOST_ONLY, emulated, variable};
use crate::gpu;
use crate::shell::{self, target_dir, test};

#[derive(clap::Args)]
pub struct Arguments {
    /// Run only the tests whose names contain one of these
    filters: Vec<String>,
}

/// Gives each tensor and each scratch area an allocation of its own, with no byte to spare.
const EXACT: &str = "--cfg=dlkern_exact_memory";

/// Tests of how much is allocated, which exact allocations and a checker's own memory change.
const OF_MEMORY_USE: &str = "--skip=host::memory::";

pub fn asan(arguments: &Arguments) -> Result<()> {
    let host = shell::host()?;
    let cargo = |targets: &[&str]| {
        let mut cargo = shell::nightly("cargo");
        tests(&mut cargo, &host, "asan", &["-Zsanitizer=address"], targets);
        // Tests ask for impossible sizes, and expect an error.
        cargo.env("ASAN_OPTIONS", "allocator_may_return_null=1");
        cargo
    };
    finds_planted_fault(cargo(&["--test=ops"]), "heap-buffer-overflow")?;
    test(cargo(&["--tests"]).args(&arguments.filters))?;

    let mut on_cuda = cargo(&["--test=ops"]);
    on_cuda
        .env("DLKERN_LIBRARY_PATH", gpu::test_driver()?)
        .env("DLKERN_TEST_DEVICE", "cuda")
        .args(["--skip=host::", "--skip=errors::wrong_", "--skip=large"]);
    if arguments.filters.is_empty() {
        test(&mut on_cuda)?;
    }
    Ok(())
}

pub fn valgrind(arguments: &Arguments) -> Result<()> {
    // Without fair scheduling, a spinning worker can keep the only running thread's turn for good.
    const VALGRIND: &str = "valgrind --quiet --error-exitcode=99 --fair-sched=yes \
                            --leak-check=full --show-leak-kinds=definite \
                            --errors-for-leak-kinds=definite";
    shell::apt(&["valgrind"])?;
    let host = shell::host()?;
    let cargo = |targets: &[&str]| {
        let mut cargo = shell::cargo();
        tests(&mut cargo, &host, "valgrind", &[], targets);
        emulated(cargo, &host, VALGRIND)
    };
    finds_planted_fault(cargo(&["--test=ops"]), "Invalid read of size 1")?;
    test(cargo(&["--tests"]).args(&arguments.filters))
}

/// Makes `cargo` run the tests in `targets`, built with `flags` in the build folder `name`.
fn tests(cargo: &mut Command, host: &str, name: &str, flags: &[&str], targets: &[&str]) {
    // Not a variable, which would pass to the cargo that builds the tests' own libraries.
    let flags = [flags, &[EXACT]].concat();
    cargo
        .args(["test", "--no-fail-fast", "--all-features", "--target", host])
        .arg(format!("--config=target.{host}.rustflags={flags:?}"))
        .env_remove("RUSTFLAGS")
        .env_remove(variable(host, "RUSTFLAGS"))
        .env("CARGO_TARGET_DIR", target_dir().join(name))
        .args(targets)
        .args(["--", OF_MEMORY_USE])
        .args(HOST_ONLY);
}

/// A clean run means nothing unless the checker can see into dlkern's memory.
fn finds_planted_fault(mut cargo: Command, finding: &str) -> Result<()> {
    cargo.args(["--ignored", "planted::"]);
    eprintln!("building the tests, and trying the checker on a planted fault");
    let output = cargo.env("DLKERN_TEST_PLANT", "1").output()?;
    let report = String::from_utf8_lossy(&output.stderr);
    ensure!(
        !output.status.success() && report.contains(finding),
        "the checker missed a planted fault:\n{report}"
    );
    Ok(())
}
