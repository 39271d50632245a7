//! What the test binaries share: visible skips, fixture libraries and child processes.
//!
//! When the tests run under an emulator, cargo's own `CARGO_TARGET_<TRIPLE>_RUNNER` and
//! `_LINKER` variables also say how to run and to build things for that target.
#![allow(dead_code, reason = "each test binary uses its own part")]

use std::env::consts::{ARCH, DLL_PREFIX, DLL_SUFFIX};
use std::ffi::OsStr;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

fn test_name() -> String {
    std::thread::current().name().unwrap_or("a test").to_owned()
}

/// Says that this test is not checking anything, and why. Under `CI=true` that is a failure.
#[track_caller]
pub fn skip(why: &str) {
    dlkern::testing::skip("CI", why);
}

/// Whether a program can be started.
pub fn have(tool: &str) -> bool {
    Command::new(tool)
        .arg("--version")
        .stdin(Stdio::null())
        .output()
        .is_ok()
}

/// The target that the tests were built for.
pub fn target() -> String {
    let system = match () {
        () if cfg!(target_os = "macos") => "apple-darwin",
        () if cfg!(target_env = "musl") => "unknown-linux-musl",
        () => "unknown-linux-gnu",
    };
    format!("{ARCH}-{system}")
}

fn target_setting(key: &str) -> Option<String> {
    let target = target().to_uppercase().replace('-', "_");
    std::env::var(format!("CARGO_TARGET_{target}_{key}")).ok()
}

/// A command for a program that was built for the tests' own target.
pub fn command(program: impl AsRef<OsStr>) -> Command {
    let runner = target_setting("RUNNER").unwrap_or_default();
    let mut words = runner
        .split_whitespace()
        .map(OsStr::new)
        .chain([program.as_ref()]);
    let mut command = Command::new(words.next().unwrap());
    command.args(words);
    command
}

/// Runs a command that must succeed, and returns its standard output.
pub fn run(command: &mut Command) -> String {
    let output = command
        .output()
        .unwrap_or_else(|error| panic!("{command:?}: {error}"));
    let [stdout, stderr] =
        [&output.stdout, &output.stderr].map(|text| String::from_utf8_lossy(text));
    assert!(
        output.status.success(),
        "{command:?}: {}\n{stdout}{stderr}",
        output.status
    );
    stdout.into_owned()
}

/// In a test's own process, a command that runs the calling test again in a fresh one, with its
/// output captured as usual. In that child, `None`.
pub fn this_test_again() -> Option<Command> {
    const MARK: &str = "DLKERN_TEST_CHILD";
    std::env::var_os(MARK).is_none().then(|| {
        let mut child = command(std::env::current_exe().unwrap());
        child
            .args([&test_name(), "--exact", "--include-ignored"])
            .env(MARK, "1");
        child
    })
}

/// Runs `body` in a fresh process, for tests of process-wide state. The child runs the calling
/// test again from its start, so work that only the parent should do belongs in `prepare`.
pub fn in_child(prepare: impl FnOnce(&mut Command), body: impl FnOnce()) {
    let Some(mut child) = this_test_again() else {
        return body();
    };
    prepare(child.arg("--nocapture"));
    let output = run(&mut child);
    assert!(
        output.contains("1 passed"),
        "the child ran no test:\n{output}"
    );
}

/// rustc, set up for the tests' own target.
pub fn rustc() -> Command {
    let mut rustc = Command::new(std::env::var_os("RUSTC").unwrap_or("rustc".into()));
    rustc.args(["--edition=2024", "--target", &target()]);
    rustc.args(target_setting("LINKER").map(|linker| format!("-Clinker={linker}")));
    rustc
}

/// A temporary folder to build libraries in.
pub struct Fixtures(tempfile::TempDir);

impl Fixtures {
    pub fn new() -> Self {
        Self(tempfile::tempdir().unwrap())
    }

    pub fn dir(&self) -> &Path {
        self.0.path()
    }

    /// Writes a file, and the folders that lead to it.
    pub fn write(&self, name: &str, contents: impl AsRef<[u8]>) -> PathBuf {
        let path = self.dir().join(name);
        std::fs::create_dir_all(path.parent().unwrap()).unwrap();
        std::fs::write(&path, contents).unwrap();
        path
    }

    /// The path of library `name`: `libname.so` or `libname.dylib`.
    pub fn library(&self, name: &str) -> PathBuf {
        self.dir().join(format!("{DLL_PREFIX}{name}{DLL_SUFFIX}"))
    }

    /// Builds library `name` from Rust.
    pub fn rust(&self, name: &str, source: &str) -> PathBuf {
        self.rust_with(name, source, &[])
    }

    /// Builds library `name` from Rust, with more arguments for rustc.
    pub fn rust_with(&self, name: &str, source: &str, flags: &[&str]) -> PathBuf {
        let (source, library) = (
            self.write(&format!("{name}.rs"), source),
            self.library(name),
        );
        let usual = [
            "--crate-type=cdylib",
            "-Cpanic=abort",
            "-Cstrip=debuginfo",
            "-o",
        ];
        run(rustc().arg(source).args(usual).arg(&library).args(flags));
        library
    }

    /// Builds library `name` from C. Without a C compiler, skips the test and returns `None`.
    pub fn c(&self, name: &str, source: &str, flags: &[&str]) -> Option<PathBuf> {
        let cc = target_setting("LINKER").unwrap_or("cc".into());
        if !have(&cc) {
            skip("it needs a C compiler");
            return None;
        }
        let (source, library) = (self.write(&format!("{name}.c"), source), self.library(name));
        let mut cc = Command::new(cc);
        run(cc
            .args(["-shared", "-fPIC", "-O1"])
            .arg(source)
            .arg("-o")
            .arg(&library)
            .args(flags));
        Some(library)
    }
}

/// Cargo, building for the tests' own target in a folder of its own. Returns it with the folder
/// that products land in, and a lock to hold until they have been used or copied.
pub fn cargo(subcommand: &str) -> (Command, PathBuf, std::fs::File) {
    let folder = Path::new(env!("CARGO_TARGET_TMPDIR")).join("nested");
    std::fs::create_dir_all(&folder).unwrap();
    let lock = std::fs::File::create(folder.join("lock")).unwrap();
    lock.lock().unwrap();
    let mut cargo = Command::new(env!("CARGO"));
    cargo.current_dir(env!("CARGO_MANIFEST_DIR"));
    cargo
        .args([
            subcommand,
            "--offline",
            "--target",
            &target(),
            "--target-dir",
        ])
        .arg(&folder);
    cargo.args([
        "--config=profile.dev.debug=false",
        "--config=profile.dev.package.dlkern.opt-level=0",
    ]);
    // Any dependency that compiled C would fail.
    cargo.env("CC", "/bin/false").env("CXX", "/bin/false");
    (cargo, folder.join(target()).join("debug"), lock)
}

impl Fixtures {
    /// Builds the example kernel library as `name`, without the launchers in `omit`.
    pub fn cpu_kernels(&self, name: &str, omit: &[&str]) -> PathBuf {
        let (mut cargo, products, _lock) = cargo("rustc");
        cargo.args(["-p", "cpu-kernels", "--"]);
        run(cargo.args(omit.iter().map(|symbol| format!("--cfg=omit=\"{symbol}\""))));
        let built = products.join(format!("{DLL_PREFIX}kernels{DLL_SUFFIX}"));
        std::fs::copy(built, self.library(name)).unwrap();
        self.library(name)
    }
}
