//! `cross`: proves the other targets on an x86-64 Debian machine.

mod toolchain;

use std::fs;
use std::path::Path;
use std::process::Command;
use std::time::Instant;

use anyhow::{Context, Result, ensure};
use clap::ValueEnum;
use goblin::mach::MachO;
use goblin::mach::constants::{S_MOD_INIT_FUNC_POINTERS, SECTION_TYPE};

use crate::shell::{self, QUICK, output, root, run, test};
use toolchain::{LINUX_ARM64, LINUX_X86_64, MACOS, Toolchain, WINDOWS};
pub use toolchain::{minimum_cargo, variable};

/// Tests of the build machine, not of the target.
pub const HOST_ONLY: [&str; 3] = [
    "--skip=does_not_compile",
    "--skip=systems_cache",
    "--skip=cpu_only",
];

#[derive(Clone, Copy, Debug, ValueEnum)]
pub enum Check {
    /// Link the library, command and tests for both Macs; run Apple's trampolines.
    Macos,
    /// Run the tests under qemu, with and without the dot-product extensions.
    Arm64,
    /// Run the tests of the ops on a processor without AVX2.
    OldX86,
    /// `cargo check` for Windows.
    Windows,
    /// Run a static executable: no loading, but a working CPU.
    Static,
    /// actionlint on the GitHub workflow.
    Workflow,
}

/// Runs these checks, or all of them.
pub fn run_checks(checks: &[Check]) -> Result<()> {
    let toolchain = Toolchain::install()?;
    for check in shell::or_all(checks) {
        let start = Instant::now();
        match check {
            Check::Macos => macos(&toolchain),
            Check::Arm64 => arm64(&toolchain),
            Check::OldX86 => old_x86(),
            Check::Windows => run(toolchain.cargo("check", WINDOWS).arg("--all-features")),
            Check::Static => static_executable(&toolchain),
            Check::Workflow => workflow(),
        }
        .with_context(|| format!("the {check:?} check failed"))?;
        eprintln!("cross: {check:?} passed in {:.0?}", start.elapsed());
    }
    Ok(())
}

/// Runs `cargo`'s tests under qemu, which is some thirty times slower, and so on a sample of the
/// ops' cases unless the user has chosen one.
pub fn emulated(mut cargo: Command, target: &str, qemu: &str) -> Command {
    const SHRINK: &str = "DLKERN_TEST_SHRINK";
    cargo.env(variable(target, "RUNNER"), qemu);
    cargo.env(SHRINK, std::env::var_os(SHRINK).unwrap_or("12".into()));
    cargo
}

fn arm64_tests(toolchain: &Toolchain, processor: &str) -> Command {
    let qemu = format!("qemu-aarch64 -cpu {processor} -L /usr/aarch64-linux-gnu");
    emulated(toolchain.cargo("test", LINUX_ARM64), LINUX_ARM64, &qemu)
}

/// The same build as a plain `cargo test` makes.
fn host_tests() -> Command {
    let mut cargo = shell::cargo();
    cargo.arg("test");
    cargo
}

fn arm64(toolchain: &Toolchain) -> Result<()> {
    // Emulated pointer authentication is slow, and no test needs it.
    let newest = [
        "--test=loader",
        "--test=routes",
        "--test=formats",
        "--test=ops",
        "--",
    ];
    test(
        arm64_tests(toolchain, "max,pauth=off")
            .args(newest)
            .args(HOST_ONLY),
    )?;
    test(arm64_tests(toolchain, "cortex-a53").arg("--test=ops"))
}

fn old_x86() -> Result<()> {
    test(emulated(host_tests(), LINUX_X86_64, "qemu-x86_64 -cpu Nehalem").arg("--test=ops"))
}

fn macos(toolchain: &Toolchain) -> Result<()> {
    for target in MACOS {
        let all = [
            "--features=cli",
            "-p=dlkern",
            "-p=cpu-kernels",
            "--lib",
            "--bins",
            "--tests",
        ];
        run(toolchain.cargo("build", target).args(QUICK).args(all))?;
        for product in ["dlkern", "libkernels.dylib"] {
            let path = Toolchain::build_dir()
                .join(target)
                .join("debug")
                .join(product);
            check_macho(&path).with_context(|| path.display().to_string())?;
        }
    }
    for mut cargo in [host_tests(), arm64_tests(toolchain, "cortex-a53")] {
        toolchain.lend(&mut cargo);
        test(cargo.args(["--test=loader", "--", "--ignored", "apple::"]))?;
    }
    Ok(())
}

/// Nothing may run at start-up, and no GPU library may be linked.
fn check_macho(path: &Path) -> Result<()> {
    const S_INIT_FUNC_OFFSETS: u32 = 0x16;
    let bytes = fs::read(path)?;
    let macho = MachO::parse(&bytes, 0)?;
    for section in macho.segments.sections().flatten() {
        let (section, _) = section?;
        let initialises = matches!(
            section.flags & SECTION_TYPE,
            S_MOD_INIT_FUNC_POINTERS | S_INIT_FUNC_OFFSETS
        );
        ensure!(!initialises, "it has initialisers, in {}", section.name()?);
    }
    // The first is the file itself.
    let linked = &macho.libs[1..];
    let allowed = ["/usr/lib/libSystem.B.dylib", "/usr/lib/libiconv.2.dylib"];
    ensure!(
        linked.contains(&allowed[0]) && linked.iter().all(|l| allowed.contains(l)),
        "it links {linked:?}"
    );
    Ok(())
}

fn static_executable(toolchain: &Toolchain) -> Result<()> {
    let cargo = |subcommand| {
        let mut cargo = toolchain.cargo(subcommand, LINUX_X86_64);
        cargo.env(
            variable(LINUX_X86_64, "RUSTFLAGS"),
            "-Ctarget-feature=+crt-static",
        );
        cargo.args(QUICK).arg("--features=cli");
        cargo
    };
    test(cargo("test").arg("--test=loader"))?;
    let doctor = Toolchain::build_dir()
        .join(LINUX_X86_64)
        .join("debug/dlkern");
    let report = output(Command::new(doctor).args(["doctor", "--json"]))?;
    let report: serde_json::Value = serde_json::from_str(&report)?;
    let backends = report["backends"]
        .as_array()
        .context("doctor lists no back ends")?;
    let unsupported = backends
        .iter()
        .filter(|backend| backend["reason"] == "unsupported_platform");
    let cpu_works = report["selected"] == "cpu" && report["self_test"]["passed"] == true;
    ensure!(
        unsupported.count() == 2 && cpu_works,
        "doctor says {report:#}"
    );
    Ok(())
}

fn workflow() -> Result<()> {
    let actionlint = shell::conda("actionlint", &["actionlint"])?.join("bin/actionlint");
    run(Command::new(actionlint).arg(root().join(".github/workflows/ci.yml")))
}
