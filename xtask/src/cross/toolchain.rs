//! A Rust toolchain with the other targets, and enough of a macOS SDK to link against.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::Result;

use crate::shell::{self, output, root, run, target_dir};

pub const LINUX_ARM64: &str = "aarch64-unknown-linux-gnu";
pub const LINUX_X86_64: &str = "x86_64-unknown-linux-gnu";
pub const MACOS: [&str; 2] = ["aarch64-apple-darwin", "x86_64-apple-darwin"];
pub const WINDOWS: &str = "x86_64-pc-windows-msvc";
const TARGETS: [&str; 4] = [LINUX_ARM64, MACOS[0], MACOS[1], WINDOWS];

/// The newest Rust that conda-forge has all these targets for is our minimum.
const MINIMUM_RUST: &str = concat!(env!("CARGO_PKG_RUST_VERSION"), ".0");

/// The name of one of cargo's variables for a target, such as its `LINKER`.
pub fn variable(target: &str, key: &str) -> String {
    format!(
        "CARGO_TARGET_{}_{key}",
        target.to_uppercase().replace('-', "_")
    )
}

pub struct Toolchain {
    sysroot: PathBuf,
    sdk: PathBuf,
}

impl Toolchain {
    pub fn install() -> Result<Self> {
        shell::apt(&[
            "gcc-aarch64-linux-gnu",
            "libc6-dev-arm64-cross",
            "qemu-user",
        ])?;
        Ok(Self {
            sysroot: sysroot()?,
            sdk: macos_sdk()?,
        })
    }

    /// Apart from the usual one, which another compiler fills.
    pub fn build_dir() -> PathBuf {
        target_dir().join("cross")
    }

    /// Cargo, for `target`.
    pub fn cargo(&self, subcommand: &str, target: &str) -> Command {
        let mut cargo = cargo_of(&self.sysroot, subcommand, target);
        cargo.env(variable(LINUX_ARM64, "LINKER"), "aarch64-linux-gnu-gcc");
        cargo.envs(MACOS.map(|target| (variable(target, "LINKER"), "rust-lld")));
        self.lend(&mut cargo);
        cargo
    }

    /// Lets the tests that `command` runs compile for macOS.
    pub fn lend(&self, command: &mut Command) {
        command
            .env("SDKROOT", &self.sdk)
            .env("DLKERN_TEST_CROSS_DIR", Self::build_dir());
        command.env("DLKERN_TEST_CROSS_RUSTC", self.sysroot.join("bin/rustc"));
    }
}

fn cargo_of(sysroot: &Path, subcommand: &str, target: &str) -> Command {
    let mut cargo = Command::new(sysroot.join("bin/cargo"));
    cargo
        .current_dir(root())
        .args([subcommand, "--target", target])
        .env("CARGO_TARGET_DIR", Toolchain::build_dir())
        .env("RUSTC", sysroot.join("bin/rustc"))
        // conda-forge's compiler would look for a linker of its own.
        .env(variable(LINUX_X86_64, "LINKER"), "cc");
    cargo
}

/// The cargo of the minimum Rust version, for this machine: conda-forge's, or rustup's.
pub fn minimum_cargo(subcommand: &str) -> Result<Command> {
    let sysroot = if has_micromamba() {
        conda_sysroot()?
    } else {
        let install = ["toolchain", "install", "--profile=minimal", MINIMUM_RUST];
        run(Command::new("rustup").args(install))?;
        let ask = ["run", MINIMUM_RUST, "rustc", "--print=sysroot"];
        output(Command::new("rustup").args(ask))?.trim().into()
    };
    Ok(cargo_of(&sysroot, subcommand, &shell::host()?))
}

/// The toolchain in use if it has the targets; else conda-forge's, or rustup adds them.
fn sysroot() -> Result<PathBuf> {
    let current = PathBuf::from(output(Command::new("rustc").arg("--print=sysroot"))?.trim());
    if TARGETS
        .iter()
        .all(|target| current.join("lib/rustlib").join(target).exists())
    {
        return Ok(current);
    }
    if has_micromamba() {
        return conda_sysroot();
    }
    run(Command::new("rustup").args(["target", "add"]).args(TARGETS))?;
    Ok(current)
}

fn has_micromamba() -> bool {
    Command::new("micromamba").arg("--version").output().is_ok()
}

fn conda_sysroot() -> Result<PathBuf> {
    let mut packages = vec![format!("rust={MINIMUM_RUST}")];
    packages.extend(TARGETS.map(|target| format!("rust-std-{target}={MINIMUM_RUST}")));
    shell::conda(
        "cross",
        &packages.iter().map(String::as_str).collect::<Vec<_>>(),
    )
}

/// Zig ships the list of libSystem's exports, so the linker rejects what macOS does not have.
fn macos_sdk() -> Result<PathBuf> {
    const ZIG: &str = "ziglang==0.17.1";
    let folder = shell::tool("macos", &[ZIG], |folder| {
        let (zig, libraries) = (folder.join("zig"), folder.join("MacOSX.sdk/usr/lib"));
        let pip = [
            "-m",
            "pip",
            "install",
            "-q",
            "--no-compile",
            ZIG,
            "--target",
        ];
        run(Command::new("python3").args(pip).arg(&zig))?;
        let system = fs::read_to_string(zig.join("ziglang/lib/libc/darwin/libSystem.tbd"))?;
        fs::remove_dir_all(zig)?;
        write_stubs(&libraries, &system)
    })?;
    Ok(folder.join("MacOSX.sdk"))
}

fn write_stubs(libraries: &Path, system: &str) -> Result<()> {
    fs::create_dir_all(libraries)?;
    // lld crashes on this architecture's name.
    let system = system.replace("arm64e.x1-", "arm64-");
    for name in ["libSystem.tbd", "libc.tbd", "libm.tbd"] {
        fs::write(libraries.join(name), &system)?;
    }
    let iconv = "--- !tapi-tbd\ntbd-version: 4\ntargets: [ x86_64-macos, arm64-macos ]\n\
                 install-name: /usr/lib/libiconv.2.dylib\n...\n";
    Ok(fs::write(libraries.join("libiconv.tbd"), iconv)?)
}
