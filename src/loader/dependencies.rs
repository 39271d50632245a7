//! Checks the files that loading a library will bring in with it.
//!
//! glibc maps a truncated dependency as blindly as a truncated library. dyld checks for itself.

use std::path::{Path, PathBuf};

use super::{Error, FileProblem, Format, LibraryFile, search};
use crate::platform::{self, Step};

/// Bounds the work, and the depth of the recursion.
const MAX_CHECKED: usize = 256;

/// Fails if a dependency that is not loaded yet is broken. One that we cannot find is left to
/// the system's loader, whose word on that is final.
///
/// # Safety
/// As for [`LibraryFile::open`], for each dependency.
pub(super) unsafe fn check(library: &LibraryFile) -> Result<(), FileProblem> {
    if library.format() != Format::Elf {
        return Ok(());
    }
    // SAFETY: the caller's promise.
    unsafe { check_below(library, &[], &mut Vec::new()) }
}

/// `inherited` holds the `DT_RPATH`s of the libraries that led here; `DT_RUNPATH` is not passed on.
unsafe fn check_below(
    file: &LibraryFile,
    inherited: &[Step],
    seen: &mut Vec<String>,
) -> Result<(), FileProblem> {
    for name in file.dependencies() {
        let known = platform::image_named(name.as_ref()).is_some() || seen.contains(name);
        if known || seen.len() == MAX_CHECKED {
            continue;
        }
        seen.push(name.clone());
        let (rpath, runpath) = file.run_paths();
        let mut rpath = folders(file, rpath);
        rpath.extend_from_slice(inherited);
        let mut candidates = Vec::new();
        if search::is_path(name.as_ref()) {
            candidates.push(name.into());
        } else {
            let first = if runpath.is_some() { &[][..] } else { &rpath };
            let listed = Step::folders(&platform::folders_in(platform::PATH_VARIABLE));
            for steps in [
                first,
                &listed,
                &folders(file, runpath),
                &platform::search_order(),
            ] {
                search::expand(steps, name.as_ref(), &mut candidates);
            }
        }
        // SAFETY: the promise made to `check`.
        unsafe {
            if let Some(dependency) = first_usable(candidates)? {
                check_below(&dependency, &rpath, seen)?;
            }
        }
    }
    Ok(())
}

fn folders(file: &LibraryFile, list: Option<&str>) -> Vec<Step> {
    let origin = file.path().parent().unwrap_or(Path::new("/"));
    let mut steps = Vec::new();
    for entry in list.unwrap_or_default().split_terminator(':') {
        let rest = entry
            .strip_prefix("$ORIGIN")
            .or(entry.strip_prefix("${ORIGIN}"));
        steps.push(Step::Folder(match rest {
            Some(rest) => origin.join(rest.trim_start_matches('/')),
            None => entry.into(),
        }));
    }
    steps
}

/// The file that the system will take: it passes over those for other processors.
unsafe fn first_usable(candidates: Vec<PathBuf>) -> Result<Option<LibraryFile>, FileProblem> {
    use FileProblem::{NotFound, Unreadable, WrongArchitecture};
    for path in candidates {
        // SAFETY: the promise made to `check`.
        match unsafe { LibraryFile::open(&path) } {
            Ok(file) if file.check_host().is_ok() => return Ok(Some(file)),
            Err(Error::Unloadable { problem, .. })
                if !matches!(problem, NotFound | Unreadable(_) | WrongArchitecture { .. }) =>
            {
                return Err(FileProblem::BrokenDependency {
                    path,
                    problem: problem.into(),
                });
            }
            _ => {}
        }
    }
    Ok(None)
}
