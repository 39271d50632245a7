//! Runs commands, and installs the tools that tasks need on a bare Debian 12 machine.

use std::env;
use std::ffi::OsStr;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};

/// For code that is linked but hardly run.
pub const QUICK: [&str; 2] = [
    "--config=profile.dev.package.dlkern.opt-level=0",
    "--config=profile.dev.debug=false",
];

/// The repository's top folder.
pub fn root() -> &'static Path {
    Path::new(env!("CARGO_MANIFEST_DIR"))
        .parent()
        .expect("xtask lies in the repository")
}

/// Cargo's build folder.
pub fn target_dir() -> PathBuf {
    root().join(env::var_os("CARGO_TARGET_DIR").unwrap_or("target".into()))
}

/// Where installed tools are kept between runs.
pub fn tools_dir() -> PathBuf {
    let home = || env::home_dir().unwrap_or_default().join(".cache");
    env::var_os("XDG_CACHE_HOME")
        .map_or_else(home, PathBuf::from)
        .join("dlkern-tools")
}

/// Cargo, started in the repository's top folder.
pub fn cargo() -> Command {
    let mut cargo = Command::new(env::var_os("CARGO").unwrap_or("cargo".into()));
    cargo.current_dir(root());
    cargo
}

/// A program of rustup's nightly toolchain, or one that runs its cargo.
pub fn nightly(program: impl AsRef<OsStr>) -> Command {
    let mut rustup = Command::new("rustup");
    rustup.current_dir(root()).env_remove("CARGO");
    rustup.args(["run", "nightly"]).arg(program);
    rustup
}

fn announce(command: &Command) -> String {
    let words = [command.get_program()]
        .into_iter()
        .chain(command.get_args());
    let line = words
        .map(|word| word.to_string_lossy())
        .collect::<Vec<_>>()
        .join(" ");
    eprintln!("$ {line}");
    line
}

/// Runs a command that must succeed.
pub fn run(command: &mut Command) -> Result<()> {
    output(command.stdout(Stdio::inherit())).map(drop)
}

/// Runs a command that must succeed, and returns its standard output.
pub fn output(command: &mut Command) -> Result<String> {
    let line = announce(command);
    let output = command.stderr(Stdio::inherit()).output();
    let output = output.with_context(|| format!("cannot start `{line}`"))?;
    ensure!(
        output.status.success(),
        "`{line}` failed: {}",
        output.status
    );
    Ok(String::from_utf8(output.stdout)?)
}

/// Runs tests, and fails if a filter has left none.
pub fn test(cargo: &mut Command) -> Result<()> {
    announce(cargo);
    let report = cargo.stderr(Stdio::inherit()).output()?;
    let text = String::from_utf8_lossy(&report.stdout);
    ensure!(report.status.success(), "{cargo:?} failed:\n{text}");
    let results: Vec<&str> = text
        .lines()
        .filter(|line| line.starts_with("test result"))
        .collect();
    eprintln!("{}", results.join("\n"));
    ensure!(
        results.iter().any(|line| !line.contains(" 0 passed")),
        "{cargo:?} ran no test"
    );
    Ok(())
}

/// The parts that the user chose, or else all.
pub fn or_all<T: clap::ValueEnum>(chosen: &[T]) -> &[T] {
    match chosen {
        [] => T::value_variants(),
        _ => chosen,
    }
}

/// What `cargo metadata` says of the dlkern package.
pub fn manifest() -> Result<serde_json::Value> {
    let metadata = output(cargo().args(["metadata", "--no-deps", "--format-version=1"]))?;
    let metadata: serde_json::Value = serde_json::from_str(&metadata)?;
    let mut packages = metadata["packages"].as_array().into_iter().flatten();
    let dlkern = packages.find(|package| package["name"] == "dlkern");
    dlkern.cloned().context("the workspace lacks dlkern")
}

/// The target that this machine runs.
pub fn host() -> Result<String> {
    Ok(output(Command::new("rustc").arg("--print=host-tuple"))?
        .trim()
        .into())
}

/// Every file in `folder` and below it, in order.
pub fn files_under(folder: &Path) -> Result<Vec<PathBuf>> {
    let mut files = Vec::new();
    for entry in std::fs::read_dir(folder)? {
        match entry?.path() {
            path if path.is_dir() => files.extend(files_under(&path)?),
            path => files.push(path),
        }
    }
    files.sort();
    Ok(files)
}

/// Installs those of these Debian packages that are not installed yet.
pub fn apt(packages: &[&str]) -> Result<()> {
    let is_installed = |package: &&str| {
        let query = Command::new("dpkg-query")
            .args(["-W", "-f=${db:Status-Status}", package])
            .output();
        query.is_ok_and(|query| query.stdout.starts_with(b"installed"))
    };
    if packages.iter().all(is_installed) {
        return Ok(());
    }
    let apt_get = || {
        let mut apt_get = Command::new("apt-get");
        apt_get.env("DEBIAN_FRONTEND", "noninteractive").arg("-qq");
        apt_get
    };
    run(apt_get().arg("update"))
        .and_then(|()| {
            run(apt_get()
                .args(["install", "-y", "--no-install-recommends"])
                .args(packages))
        })
        .with_context(|| format!("install these packages, as root: {}", packages.join(" ")))
}

/// Keeps other runs out of the tools folder `name`, until it is dropped.
pub fn lock(name: &str) -> Result<std::fs::File> {
    std::fs::create_dir_all(tools_dir())?;
    let lock = std::fs::File::create(tools_dir().join(format!("{name}.lock")))?;
    lock.lock()?;
    Ok(lock)
}

/// The tools folder `name`, which `install` fills unless it already holds exactly `contents`.
pub fn tool(
    name: &str,
    contents: &[&str],
    install: impl FnOnce(&Path) -> Result<()>,
) -> Result<PathBuf> {
    let (folder, _lock) = (tools_dir().join(name), lock(name)?);
    // Written last, so that an interrupted install is done again.
    let (stamp, wanted) = (folder.join(".installed"), contents.join("\n"));
    if std::fs::read_to_string(&stamp).ok().as_ref() != Some(&wanted) {
        if folder.exists() {
            std::fs::remove_dir_all(&folder)?;
        }
        install(&folder)?;
        std::fs::write(stamp, wanted)?;
    }
    Ok(folder)
}

/// The prefix of a conda-forge environment that holds these packages.
pub fn conda(name: &str, packages: &[&str]) -> Result<PathBuf> {
    tool(name, packages, |prefix| {
        let create = [
            "create",
            "-qy",
            "--override-channels",
            "-c",
            "conda-forge",
            "-p",
        ];
        run(Command::new("micromamba")
            .args(create)
            .arg(prefix)
            .args(packages))
    })
}
