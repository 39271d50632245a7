//! Where a library's name is looked for.

use std::ffi::OsStr;
use std::fmt;
use std::path::{Path, PathBuf};

use super::{Attempt, Error, FileProblem};
use crate::platform::{self, Step};

const VARIABLE: &str = "DLKERN_LIBRARY_PATH";

/// The order in which a name is looked for. `Display` prints it, a step a line.
///
/// 1. the folders given to [`before`](Self::before);
/// 2. the folders in `DLKERN_LIBRARY_PATH`;
/// 3. the system's own order;
/// 4. the folders given to [`after`](Self::after).
///
/// A name with a slash is a path, and is not searched for. On macOS, `DYLD_LIBRARY_PATH` comes
/// before all of these, and before a path too: dyld allows no other order.
///
/// ```
/// use dlkern::loader::Search;
///
/// let search = Search::new().before("/opt/app/lib").after("/opt/rocm/lib");
/// let places = search.candidates("libhip.so");
/// assert!(places.last().unwrap().ends_with("opt/rocm/lib/libhip.so"));
/// ```
#[derive(Clone, Debug, Default)]
pub struct Search {
    before: Vec<PathBuf>,
    after: Vec<PathBuf>,
}

impl Search {
    /// The default order.
    pub fn new() -> Self {
        Self::default()
    }

    /// Adds a folder to search before the environment's and the system's.
    #[must_use]
    pub fn before(mut self, folder: impl Into<PathBuf>) -> Self {
        self.before.push(folder.into());
        self
    }

    /// Adds a folder to search when all others have failed.
    #[must_use]
    pub fn after(mut self, folder: impl Into<PathBuf>) -> Self {
        self.after.push(folder.into());
        self
    }

    /// Each group of steps, and who asked for it.
    fn steps(&self) -> [(Vec<Step>, &'static str); 5] {
        [
            (Step::folders(&platform::overriding_folders()), "system"),
            (Step::folders(&self.before), "program"),
            (Step::folders(&platform::folders_in(VARIABLE)), VARIABLE),
            (platform::search_order(), "system"),
            (Step::folders(&self.after), "program"),
        ]
    }

    /// The absolute paths that `name` may have, in order, whether they exist or not.
    pub fn candidates(&self, name: impl AsRef<OsStr>) -> Vec<PathBuf> {
        self.paths_of(name.as_ref())
    }

    fn paths_of(&self, name: &OsStr) -> Vec<PathBuf> {
        let mut paths = Vec::new();
        if is_path(name) {
            if let Some(leaf) = Path::new(name).file_name() {
                expand(
                    &Step::folders(&platform::overriding_folders()),
                    leaf,
                    &mut paths,
                );
            }
            paths.retain(|copy| copy.exists());
            paths.push(absolute(name.as_ref()));
        } else {
            for (steps, _) in &self.steps() {
                expand(steps, name, &mut paths);
            }
        }
        paths
    }

    /// The first candidate that `open` accepts. One that it finds unloadable is noted and passed
    /// over; any other error ends the search.
    pub fn find<T>(
        &self,
        name: impl AsRef<OsStr>,
        mut open: impl FnMut(&Path) -> Result<T, Error>,
    ) -> Result<T, Error> {
        let mut found = None;
        self.try_each(name.as_ref(), &mut |path| {
            open(path).map(|value| found = Some(value))
        })?;
        Ok(found.expect("a search succeeds only if `open` did"))
    }

    fn try_each(
        &self,
        name: &OsStr,
        open: &mut dyn FnMut(&Path) -> Result<(), Error>,
    ) -> Result<(), Error> {
        let text = || name.to_string_lossy().into_owned();
        if name.is_empty() || name.as_encoded_bytes().contains(&0) {
            return Err(Error::InvalidName { name: text() });
        }
        let mut tried = Vec::new();
        for path in self.candidates(name) {
            match open(&path) {
                Err(Error::Unloadable { problem, .. }) => {
                    // A later candidate would stand in for a library that this process is using.
                    let stop = problem == FileProblem::Replaced;
                    match problem {
                        FileProblem::NotFound => log::trace!("there is no {}", path.display()),
                        _ => log::warn!("cannot load {}: {problem}", path.display()),
                    }
                    tried.push(Attempt { path, problem });
                    if stop {
                        break;
                    }
                }
                outcome => return outcome,
            }
        }
        let found = tried
            .iter()
            .find(|attempt| attempt.problem != FileProblem::NotFound);
        Err(match found.cloned() {
            Some(Attempt { path, problem }) => Error::Unloadable {
                path,
                problem,
                tried,
            },
            None => Error::NotFound {
                name: text(),
                tried,
            },
        })
    }
}

impl fmt::Display for Search {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        for (steps, source) in &self.steps() {
            for step in steps {
                match step {
                    Step::Folder(folder) => writeln!(f, "{} ({source})", folder.display())?,
                    Step::Cache => writeln!(f, "/etc/ld.so.cache ({source})")?,
                }
            }
        }
        Ok(())
    }
}

pub(super) fn is_path(name: &OsStr) -> bool {
    name.as_encoded_bytes()
        .iter()
        .any(|&byte| std::path::is_separator(byte.into()))
}

/// `dlopen` only ever gets absolute paths: given another, macOS tries the working directory.
pub(super) fn absolute(path: &Path) -> PathBuf {
    if path.is_absolute() {
        return path.into();
    }
    std::path::absolute(path).unwrap_or_else(|_| path.into())
}

/// Adds the paths of `name` along `steps`, each once.
pub(super) fn expand(steps: &[Step], name: &OsStr, paths: &mut Vec<PathBuf>) {
    for step in steps {
        let found = match step {
            Step::Folder(folder) => vec![absolute(&folder.join(name))],
            Step::Cache => platform::cached_paths(name),
        };
        for path in found {
            for path in platform::variants(&path).into_iter().chain([path]) {
                if !paths.contains(&path) {
                    paths.push(path);
                }
            }
        }
    }
}
