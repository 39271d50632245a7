//! The order in which a name is looked for.

use std::fs;
use std::path::{Path, PathBuf};

use dlkern::loader::{Error, FileProblem, Library, Search};

use crate::common::{Fixtures, in_child};
use crate::support::{answering, c, call, open};

const SYSTEM_VARIABLE: &str = if cfg!(target_os = "macos") {
    "DYLD_FALLBACK_LIBRARY_PATH"
} else {
    "LD_LIBRARY_PATH"
};

#[test]
fn code_comes_before_our_variable_and_that_before_the_systems() {
    let dir = Fixtures::new();
    for (folder, answer) in [
        ("before", 0),
        ("ours", 1),
        ("system", 2),
        ("after", 3),
        (".", 9),
    ] {
        let bytes = fs::read(c!(dir, "built", &answering(answer))).unwrap();
        // Library `n` is in every folder from the `n`th on, and all are in the working directory.
        for n in 0..=answer.min(4) {
            dir.write(&format!("{folder}/lib{n}.so"), &bytes);
        }
    }
    let list = |folder| format!(":{}:", dir.dir().join(folder).display());
    in_child(
        |child| {
            child.current_dir(dir.dir());
            child
                .env("DLKERN_LIBRARY_PATH", list("ours"))
                .env(SYSTEM_VARIABLE, list("system"));
        },
        || {
            let search = Search::new().before("before").after("after");
            for n in 0..4 {
                let library = unsafe { Library::open_in(format!("lib{n}.so"), &search) }.unwrap();
                assert_eq!(call(&library, "answer"), n);
            }
            let error = open("lib4.so").unwrap_err();
            assert!(
                matches!(error, Error::NotFound { .. }),
                "an empty entry is not `.`: {error}"
            );
            assert_eq!(call(&open("./lib4.so").unwrap(), "answer"), 9);

            let printed = search.to_string();
            let lines: Vec<&str> = printed.lines().collect();
            assert_eq!(
                (lines[0], lines[lines.len() - 1]),
                ("before (program)", "after (program)")
            );
            assert!(
                lines[1].ends_with("/ours (DLKERN_LIBRARY_PATH)"),
                "{printed}"
            );
            assert!(printed.contains("/system (system)\n"), "{printed}");
        },
    );
}

#[test]
fn not_found_lists_every_place() {
    let search = Search::new().after("/nowhere");
    let error = unsafe { Library::open_in("libabsent.so", &search) }.unwrap_err();
    let Error::NotFound { tried, .. } = &error else {
        panic!("{error}")
    };
    let paths: Vec<PathBuf> = tried.iter().map(|attempt| attempt.path.clone()).collect();
    assert_eq!(paths, search.candidates("libabsent.so"));
    assert!(
        paths
            .iter()
            .any(|path| path == Path::new("/usr/lib/libabsent.so"))
    );
    for path in paths {
        assert!(
            error
                .to_string()
                .contains(&format!("{} (no such file)", path.display()))
        );
    }
    let error = open("/nowhere/libabsent.so").unwrap_err();
    assert_eq!(
        error.to_string(),
        "cannot find library /nowhere/libabsent.so: no such file"
    );
}

#[test]
fn a_broken_copy_is_passed_over_and_reported_when_alone() {
    let dir = Fixtures::new();
    let bytes = fs::read(c!(dir, "built", &answering(1))).unwrap();
    let broken = dir.write("a/libtwice.so", &bytes[..100]);
    let good = dir.write("b/libtwice.so", &bytes);
    let search = Search::new().before(dir.dir().join("a"));
    let error = unsafe { Library::open_in("libtwice.so", &search) }.unwrap_err();
    assert!(
        matches!(&error, Error::Unloadable { path, problem: FileProblem::Truncated { .. }, .. } if *path == broken),
        "{error}"
    );
    let search = search.after(dir.dir().join("b"));
    assert_eq!(
        unsafe { Library::open_in("libtwice.so", &search) }
            .unwrap()
            .path(),
        good
    );
}

#[test]
#[cfg(all(target_os = "linux", target_env = "gnu"))]
fn every_library_in_the_systems_cache_is_a_candidate() {
    let Ok(listing) = std::process::Command::new("/sbin/ldconfig")
        .arg("-p")
        .output()
    else {
        return crate::common::skip("it needs ldconfig");
    };
    let listing = String::from_utf8(listing.stdout).unwrap();
    let kind = if cfg!(target_arch = "x86_64") {
        " (libc6,x86-64) => "
    } else {
        " (libc6,AArch64) => "
    };
    let entries: Vec<_> = listing
        .lines()
        .filter_map(|line| line.trim().split_once(kind))
        .collect();
    assert!(entries.len() > 5);
    for (name, path) in entries {
        assert!(
            Search::new().candidates(name).contains(&path.into()),
            "{path}"
        );
        // Whatever else it is, a library that the system lists is not damaged.
        if let Err(error) = unsafe { dlkern::loader::LibraryFile::open(path) } {
            assert!(!Path::new(path).exists(), "{error}");
        }
    }
}
