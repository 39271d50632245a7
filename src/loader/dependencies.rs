//! Checks the files that loading a library will bring in with it.
//!
//! glibc maps a truncated dependency as blindly as a truncated library. dyld checks for itself.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use super::{Error, FileProblem, Format, LibraryFile, search};
use crate::platform::{self, Step};

/// Fails if a dependency that is not loaded yet is broken. One that we cannot find is left to
/// the system's loader, whose word on that is final.
///
/// # Safety
/// As for [`LibraryFile::open`], for each dependency.
pub(super) unsafe fn check(library: &LibraryFile) -> Result<(), FileProblem> {
    if library.format() != Format::Elf {
        return Ok(());
    }
    let mut seen = BTreeSet::new();
    let mut pending = vec![(library.clone(), Vec::new())];
    while let Some((file, inherited)) = pending.pop() {
        for name in file.dependencies() {
            if platform::image_named(name.as_ref()).is_some() || !seen.insert(name.clone()) {
                continue;
            }
            // `DT_RPATH` also serves the dependencies' dependencies; `DT_RUNPATH` does not.
            let (rpath, runpath) = file.run_paths();
            let rpath = [folders(&file, rpath), inherited.clone()].concat();
            let before = if runpath.is_some() { &[][..] } else { &rpath };
            let listed = platform::folders_in(platform::PATH_VARIABLE);
            let own = [before, &listed, &folders(&file, runpath)].concat();
            let steps = own
                .into_iter()
                .map(Step::Folder)
                .chain(platform::search_order());
            let candidates = match search::is_path(name.as_ref()) {
                true => vec![name.into()],
                false => search::expand(steps, name.as_ref()),
            };
            // SAFETY: the caller's promise.
            if let Some(dependency) = unsafe { first_usable(candidates) }? {
                pending.push((dependency, rpath));
            }
        }
    }
    Ok(())
}

fn folders(file: &LibraryFile, list: Option<&str>) -> Vec<PathBuf> {
    let origin = file
        .path()
        .parent()
        .unwrap_or(Path::new("/"))
        .to_string_lossy();
    let entries = list.into_iter().flat_map(|list| list.split(':'));
    entries
        .map(|e| {
            e.replace("${ORIGIN}", "$ORIGIN")
                .replace("$ORIGIN", &origin)
                .into()
        })
        .collect()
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
