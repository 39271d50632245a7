//! A library of launchers, opened for one kind of device.

use std::ffi::OsStr;
use std::path::Path;

use super::{Launchers, Manifest, Table};
use crate::loader::{Error, Function, Library, LibraryFile, Search, Signature, ensure_supported};

/// A loaded kernel library: the [`Launchers`] that it has, and the kernels of its manifest.
///
/// `Device::attach` opens one for the ops. Without tensors:
///
/// ```no_run
/// use dlkern::table::{KernelLibrary, Stream};
///
/// // SAFETY: the library is our own.
/// let library = unsafe { KernelLibrary::open("./libkernels.so", "cpu")? };
/// let (add, x, mut out) = (library.launchers().launch_add()?, [1.0f32; 8], [0.0f32; 8]);
/// // SAFETY: each buffer holds eight elements.
/// let status = unsafe { add(x.as_ptr(), x.as_ptr(), out.as_mut_ptr(), 8, Stream::NULL) };
/// assert_eq!((status, out), (0, [2.0; 8]));
/// # Ok::<(), dlkern::loader::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct KernelLibrary {
    library: Library,
    launchers: Launchers,
    manifest: Option<Manifest>,
}

impl KernelLibrary {
    /// Opens a library by name or path, for a kind of device such as `cpu` or `cuda`.
    ///
    /// One that is for another device, or whose manifest disagrees with [`Launchers`], is refused
    /// before any of its code runs.
    ///
    /// # Safety
    /// As for [`Library::open`]. Each launcher must also do what [`Launchers`] says of it.
    pub unsafe fn open(name: impl AsRef<OsStr>, device: &str) -> Result<Self, Error> {
        ensure_supported()?;
        Search::new().find(name.as_ref(), |path| {
            // SAFETY: the caller's promise.
            let file = unsafe { LibraryFile::open(path)? };
            let manifest = Manifest::read(&file)?;
            if let Some(found) = Self::device_of(&file, manifest.as_ref()).filter(|&d| d != device)
            {
                let (found, wanted) = (found.into(), device.into());
                return Err(Error::WrongDevice {
                    path: path.into(),
                    found,
                    wanted,
                });
            }
            manifest
                .iter()
                .try_for_each(|manifest| manifest.check(Launchers::ENTRIES))?;
            // SAFETY: the caller's promise.
            let library = unsafe { Library::load(file)? };
            // SAFETY: the caller's promise.
            let launchers = unsafe { Launchers::bind(&library)? };
            log::info!(
                "{} has {} of the {} launchers",
                path.display(),
                launchers.report().present().count(),
                Launchers::ENTRIES.len()
            );
            Ok(Self {
                library,
                launchers,
                manifest,
            })
        })
    }

    /// The device that a file is for, where its manifest or its contents show that.
    pub fn device_of<'a>(file: &LibraryFile, manifest: Option<&'a Manifest>) -> Option<&'a str> {
        match manifest {
            Some(manifest) => Some(&manifest.device),
            None => file.holds_cuda_code().then_some("cuda"),
        }
    }

    /// The library's absolute path.
    pub fn path(&self) -> &Path {
        self.library.path()
    }

    /// The library itself, to bind another table to.
    pub fn library(&self) -> &Library {
        &self.library
    }

    /// The launchers that ops know.
    pub fn launchers(&self) -> &Launchers {
        &self.launchers
    }

    /// The library's manifest, if it has one.
    pub fn manifest(&self) -> Option<&Manifest> {
        self.manifest.as_ref()
    }

    /// Prepares any kernel that the manifest lists for calls, and gives its signature.
    pub fn kernel(&self, name: &str) -> Result<(Function, &Signature), Error> {
        let symbol = self.library.function(name)?;
        let unusable = |problem: String| Error::Manifest {
            path: self.path().into(),
            problem,
        };
        let signature = match &self.manifest {
            Some(manifest) => manifest
                .signature(name)
                .ok_or("it does not list the kernel"),
            None => Err("there is none"),
        };
        let signature = signature
            .map_err(|why| unusable(format!("{why}, so the signature of `{name}` is unknown")))?;
        let function = Function::new(symbol, signature)
            .map_err(|error| unusable(format!("kernel `{name}`: {error}")))?;
        Ok((function, signature))
    }
}
