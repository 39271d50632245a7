//! `asan` and `valgrind`: the tests under a memory checker. docs/checks.md says what each can see.

use std::process::Command;

use anyhow::{Result, ensure};

use crate::cross::{HOST_ONLY, emulated, variable};
use crate::gpu;
use crate::shell::{self, root, target_dir, test};

#[derive(clap::Args)]
pub struct Arguments {
    /// Run only the tests whose names contain one of these
    filters: Vec<String>,
}

/// Gives each tensor and each scratch area an allocation of its own, with no byte to spare.
const EXACT: &str = "--cfg=dlkern_exact_memory";

/// Tests of what a checker changes: how much is allocated, what a refused allocation prints, and
/// `dlsym`, which the checker needs as it is.
const DISTURBED: [&str; 3] = [
    "--skip=host::memory::",
    "--skip=a_case_that_makes_no_sense",
    "--skip=an_address_64_bytes_off",
];

/// Tests expect an error for an impossible size, and a signal from a library that crashes. PoCL's
/// LLVM replaces the signal stack, which the sanitizer would then try to unmap.
const ASAN_OPTIONS: &str = "allocator_may_return_null=1:handle_segv=0:use_sigaltstack=0";

pub fn asan(arguments: &Arguments) -> Result<()> {
    let host = shell::host()?;
    let cargo = |targets: &[&str]| {
        let mut cargo = shell::nightly("cargo");
        tests(&mut cargo, &host, "asan", &["-Zsanitizer=address"], targets);
        let ignored = root().join("xtask/leaks.txt");
        let leaks = format!("suppressions={ignored:?}:print_suppressions=0");
        cargo.envs([("ASAN_OPTIONS", ASAN_OPTIONS), ("LSAN_OPTIONS", &leaks)]);
        cargo
    };
    finds_planted_fault(cargo(&["--test=ops"]), "heap-buffer-overflow")?;
    test(cargo(&["--tests"]).args(&arguments.filters))?;
    if !arguments.filters.is_empty() {
        return Ok(());
    }
    test(
        cargo(&["--test=ops"])
            .env("DLKERN_LIBRARY_PATH", gpu::test_driver()?)
            .env("DLKERN_TEST_DEVICE", "cuda")
            .args(["--skip=host::", "--skip=errors::wrong_", "--skip=large"]),
    )
}

pub fn valgrind(arguments: &Arguments) -> Result<()> {
    // Without fair scheduling, a spinning worker can keep the only running thread's turn for good.
    const VALGRIND: &str = "valgrind --quiet --error-exitcode=99 --fair-sched=yes \
                            --leak-check=full --show-leak-kinds=definite \
                            --errors-for-leak-kinds=definite";
    shell::apt(&["valgrind"])?;
    let host = shell::host()?;
    let ignored = root().join("xtask/valgrind.supp");
    let runner = format!("{VALGRIND} --suppressions={}", ignored.display());
    let cargo = |targets: &[&str]| {
        let mut cargo = shell::cargo();
        tests(&mut cargo, &host, "valgrind", &[], targets);
        emulated(cargo, &host, &runner)
    };
    finds_planted_fault(cargo(&["--test=ops"]), "Invalid read of size 1")?;
    let areas = ["exchange", "formats", "loader", "ops", "routes"];
    let targets = areas.iter().flat_map(|area| ["--test", area]);
    let targets: Vec<_> = targets.chain(["--lib"]).collect();
    test(cargo(&targets).args(&arguments.filters))?;
    if !arguments.filters.is_empty() {
        return Ok(());
    }
    // The kernels of PoCL and of the test driver are compiled for the real processor, whose
    // instructions valgrind may lack.
    test(cargo(&["--test=gpu"]).args(["discovery::", "--skip=opencl"]))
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
        .arg("--")
        .args(DISTURBED)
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
