//! The search for a driver, and the memory of its result, for any API.

use std::collections::HashSet;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicU32, Ordering};
use std::sync::{Mutex, OnceLock, PoisonError, TryLockError};

use super::{Api, Attempt, CallError, Found, Reason, Unavailable};
use crate::loader::{self, FileProblem, Library, LibraryFile, Search};

/// What the search needs to know about one API's driver.
pub(super) trait Discover: Sized {
    const API: Api;
    /// File names, the versioned one first: only a development package has the other.
    const NAMES: &[&str];
    /// Where drivers lie on systems that do not tell the dynamic linker.
    const FOLDERS: &[&str];
    /// What to do when there is no such file.
    const REMEDY: &str;

    /// Refuses a file that must not even be loaded.
    fn screen(_file: &LibraryFile) -> Result<(), Refusal> {
        Ok(())
    }

    /// Binds and initialises the driver, and lists its devices.
    ///
    /// # Safety
    ///
    /// Functions that `library` exports under this API's names must have their C signatures.
    unsafe fn start(library: &Library) -> Result<Self, Refusal>;

    fn found(&mut self) -> &mut Found;
}

/// Why one file was not taken.
pub(super) struct Refusal(pub Reason, pub String);

impl Refusal {
    /// How far the file got. Of several failures, the furthest is reported.
    fn progress(&self) -> u8 {
        match self.0 {
            Reason::DriverNotFound => 0,
            Reason::DriverUnloadable | Reason::DriverStub => 1,
            Reason::DriverTooOld => 2,
            Reason::DriverMismatch => 3,
            _ => Self::FINAL,
        }
    }

    /// The system's real driver has answered, so another copy would say the same.
    const FINAL: u8 = 4;
}

impl From<loader::Error> for Refusal {
    fn from(error: loader::Error) -> Self {
        match error {
            loader::Error::Unloadable {
                problem: FileProblem::NotFound,
                ..
            } => Self(Reason::DriverNotFound, "not found".into()),
            loader::Error::Unloadable { problem, .. } => {
                Self(Reason::DriverUnloadable, problem.to_string())
            }
            loader::Error::Incomplete { missing, .. } => {
                let names: Vec<&str> = missing.iter().map(|m| &*m.symbol).collect();
                let message = format!("it lacks {}; update the driver", names.join(", "));
                Self(Reason::DriverTooOld, message)
            }
            other => Self(Reason::DriverUnloadable, other.to_string()),
        }
    }
}

impl From<CallError> for Refusal {
    fn from(error: CallError) -> Self {
        Self(Reason::DriverError, error.to_string())
    }
}

/// The result of probing one API.
pub(super) struct Probe<D> {
    driver: OnceLock<D>,
    /// Held during the search, so that threads which ask together probe once.
    failure: Mutex<Option<Unavailable>>,
    /// The process that probed, or 0.
    process: AtomicU32,
}

impl<D: Discover> Probe<D> {
    pub(super) const fn new() -> Self {
        Self {
            driver: OnceLock::new(),
            failure: Mutex::new(None),
            process: AtomicU32::new(0),
        }
    }

    pub(super) fn get(&self) -> Result<&D, Unavailable> {
        self.claim()?;
        if let Some(driver) = self.driver.get() {
            return Ok(driver);
        }
        let mut failure = self.failure.lock().unwrap_or_else(PoisonError::into_inner);
        match (self.driver.get(), &*failure) {
            (Some(driver), _) => Ok(driver),
            (None, Some(why)) => Err(why.clone()),
            (None, None) => match search::<D>() {
                Ok(driver) => Ok(self.driver.get_or_init(|| driver)),
                Err(why) => {
                    log::info!("{why}");
                    Err(failure.insert(why).clone())
                }
            },
        }
    }

    pub(super) fn forget_failure(&self) {
        if self.claim().is_ok() {
            *self.failure.lock().unwrap_or_else(PoisonError::into_inner) = None;
        }
    }

    /// Fails in the child of a process that had started the driver, or was starting it: the
    /// driver's threads are gone there, and so is whichever thread held our lock.
    fn claim(&self) -> Result<(), Unavailable> {
        let this = std::process::id();
        let busy = || matches!(self.failure.try_lock(), Err(TryLockError::WouldBlock));
        let owner = || self.process.load(Ordering::SeqCst);
        let earlier = owner();
        if earlier != this {
            // The second look at the owner tells a sibling thread that has just got ahead of us.
            if earlier != 0 && (self.driver.get().is_some() || busy()) && owner() != this {
                return Err(Unavailable::forked(D::API));
            }
            self.process.store(this, Ordering::SeqCst);
        }
        Ok(())
    }
}

/// Every path where one of `names` may lie, in order, each file once.
fn candidates(names: &[&str], folders: &[&str]) -> Vec<PathBuf> {
    let search = folders.iter().fold(Search::new(), |s, dir| s.after(*dir));
    let mut seen = HashSet::new();
    let paths = names.iter().flat_map(|name| search.candidates(name));
    paths
        .filter(|path| seen.insert(path.canonicalize().unwrap_or_else(|_| path.clone())))
        .collect()
}

fn load<D: Discover>(path: &Path) -> Result<Library, Refusal> {
    // SAFETY: discovery trusts the files on the system's search path, as the dynamic linker does.
    unsafe {
        // The system's frameworks exist only in dyld's cache, so there is no file to screen.
        if cfg!(target_os = "macos") && path.starts_with("/System/Library") {
            return Ok(Library::open(path)?);
        }
        let file = LibraryFile::open(path)?;
        D::screen(&file)?;
        Ok(Library::load(file)?)
    }
}

fn search<D: Discover>() -> Result<D, Unavailable> {
    let unavailable = |reason, message| Unavailable::new(D::API, reason, message);
    loader::ensure_supported()
        .map_err(|why| unavailable(Reason::UnsupportedPlatform, why.to_string()))?;
    let Some(name) = D::NAMES.first() else {
        let message = format!("there is no such driver for {}", std::env::consts::OS);
        return Err(unavailable(Reason::UnsupportedPlatform, message));
    };

    // SAFETY: the host has loaded this library itself, and its code has already run.
    let hosts = unsafe { Library::already_loaded(name) };
    let hosts = hosts.map(|library| (library.path().to_owned(), Ok(library)));
    let hosts_path = hosts.as_ref().map(|(path, _)| path.clone());
    let on_disk = candidates(D::NAMES, D::FOLDERS)
        .into_iter()
        .filter(|path| Some(path) != hosts_path.as_ref())
        .map(|path| (path.clone(), load::<D>(&path)));

    let mut tried = Vec::new();
    let mut worst: Option<(PathBuf, Refusal)> = None;
    for (path, library) in hosts.into_iter().chain(on_disk) {
        // GPU-sharing layers interpose entries, and vendors' umbrella libraries re-export them.
        // SAFETY: a library under the driver's name, on the trusted path, is that driver.
        let started =
            library.and_then(|l| unsafe { D::start(&l.allow_interposed().allow_reexports()) });
        let outcome = started
            .as_ref()
            .map_or_else(|r| r.1.clone(), |_| "loaded".into());
        log::debug!("{}: {}: {outcome}", D::API, path.display());
        tried.push(Attempt {
            path: path.clone(),
            outcome,
        });
        match started {
            Ok(mut driver) => {
                log::info!("{}: using {}", D::API, path.display());
                driver.found().tried = tried;
                return Ok(driver);
            }
            Err(refusal) => {
                let progress = refusal.progress();
                if progress > worst.as_ref().map_or(0, |(_, w)| w.progress()) {
                    worst = Some((path, refusal));
                }
                if progress == Refusal::FINAL {
                    break;
                }
            }
        }
    }

    let (reason, message) = match worst {
        Some((path, Refusal(reason, why))) => (reason, format!("{}: {why}", path.display())),
        None => (Reason::DriverNotFound, nowhere::<D>(&tried)),
    };
    Err(Unavailable {
        tried,
        ..unavailable(reason, message)
    })
}

fn nowhere<D: Discover>(tried: &[Attempt]) -> String {
    let mut seen = HashSet::new();
    let folders = tried.iter().filter_map(|attempt| attempt.path.parent());
    let folders: Vec<_> = folders
        .filter(|folder| seen.insert(*folder))
        .map(Path::to_string_lossy)
        .collect();
    format!(
        "no {} in {}; {}, or name its folder in DLKERN_LIBRARY_PATH",
        D::NAMES[0],
        folders.join(", "),
        D::REMEDY
    )
}
