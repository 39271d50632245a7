//! Shorthands for the loader's tests.

use std::ffi::OsStr;
use std::path::Path;

use dlkern::loader::{Error, FileProblem, Library};

/// Builds a C library, or skips the test.
macro_rules! c {
    ($fixtures:expr, $name:expr, $source:expr $(, $flag:expr)* $(,)?) => {
        match $fixtures.c($name, $source, &[$($flag),*]) {
            Some(path) => path,
            None => return,
        }
    };
}
pub(crate) use c;

pub const INCLUDE: &str = concat!("-I", env!("CARGO_MANIFEST_DIR"), "/include");

pub fn answering(answer: i32) -> String {
    format!("int answer(void) {{ return {answer}; }}")
}

pub fn open(name: impl AsRef<OsStr>) -> Result<Library, Error> {
    unsafe { Library::open(name) }
}

/// Why a file does not load. The message must name it.
pub fn problem(path: &Path) -> FileProblem {
    let error = open(path).unwrap_err();
    assert!(
        error.to_string().contains(path.to_str().unwrap()),
        "{error}"
    );
    match error {
        Error::Unloadable { problem, .. } => problem,
        other => panic!("{other}"),
    }
}

/// Calls `int name(void)`.
pub fn call(library: &Library, name: &str) -> i32 {
    unsafe {
        library
            .function(name)
            .unwrap()
            .cast::<extern "C" fn() -> i32>()()
    }
}

/// A message with its temporary folder and the platform's suffix taken out.
pub fn portable(message: impl ToString, folder: &Path) -> String {
    message
        .to_string()
        .replace(folder.to_str().unwrap(), "DIR")
        .replace(".dylib", ".so")
}
