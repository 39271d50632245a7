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

#[test]
#[cfg(all(target_os = "linux", target_env = "gnu", target_arch = "x86_64"))]
fn the_build_for_this_processor_is_the_one_that_glibc_takes() {
    let dir = Fixtures::new();
    for level in 1..=5 {
        let bytes = fs::read(c!(dir, "built", &answering(level))).unwrap();
        let folder = match level {
            1 => "lib".into(),
            _ => format!("lib/glibc-hwcaps/x86-64-v{level}"),
        };
        for name in ["libours.so", "libtheirs.so"] {
            dir.write(&format!("{folder}/{name}"), &bytes);
        }
    }
    in_child(
        |child| _ = child.env(SYSTEM_VARIABLE, dir.dir().join("lib")),
        || {
            assert!(!unsafe { libc::dlopen(c"libtheirs.so".as_ptr(), libc::RTLD_NOW) }.is_null());
            let theirs = call(
                &unsafe { Library::already_loaded("libtheirs.so") }.unwrap(),
                "answer",
            );
            if theirs == 1 {
                return crate::common::skip("it needs glibc 2.33");
            }
            assert_eq!(call(&open("libours.so").unwrap(), "answer"), theirs);
        },
    );
}

/// As a Python extension does, whose wheel puts its libraries beside it.
#[test]
#[cfg(all(target_os = "linux", target_env = "gnu"))]
fn a_library_that_embeds_dlkern_searches_its_own_run_path() {
    let (dir, root) = (Fixtures::new(), env!("CARGO_MANIFEST_DIR"));
    dir.write(
        "beside/libneighbour.so",
        fs::read(c!(dir, "built", "int f;")).unwrap(),
    );
    let package = "[package]\nname = 'host'\nedition = '2024'\n[workspace]\n[dependencies]";
    let dependency = format!("dlkern = {{ path = {root:?}, default-features = false }}");
    let manifest = dir.write("Cargo.toml", format!("{package}\n{dependency}"));
    dir.write(
        "Cargo.lock",
        fs::read(format!("{root}/Cargo.lock")).unwrap(),
    );
    let source = "#[unsafe(no_mangle)] extern \"C\" fn finds() -> i32 {
        unsafe { dlkern::loader::Library::open(\"libneighbour.so\") }.is_ok().into()
    }";
    dir.write("src/lib.rs", source);
    let (mut cargo, products, _lock) = crate::common::cargo("rustc");
    cargo.arg("--manifest-path").arg(manifest);
    let link = [
        "--crate-type=cdylib",
        "--",
        "-Clink-arg=-Wl,-rpath,$ORIGIN/beside",
    ];
    crate::common::run(cargo.args(link));
    let host = dir.write("libhost.so", fs::read(products.join("libhost.so")).unwrap());
    assert_eq!(call(&open(host).unwrap(), "finds"), 1);
    assert!(open("libneighbour.so").is_err());
}
