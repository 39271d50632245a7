//! One file in memory.

use std::fmt::Display;
use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use memmap2::Mmap;

use super::file_error;
use crate::{Error, Result};

/// What is often found in a model's place, by its first bytes.
const IMPOSTORS: [(&[u8], &str); 5] = [
    (
        b"version https://git-lfs",
        "a Git LFS pointer; run `git lfs pull`",
    ),
    (
        b"PK\x03\x04",
        "a zip archive, such as a PyTorch checkpoint; convert it to safetensors",
    ),
    (b"<!DOCTYPE", "a web page; download the file itself"),
    (b"<!doctype", "a web page; download the file itself"),
    (b"GGUF", "a GGUF file"),
];

#[derive(Debug)]
pub(super) struct Mapped {
    pub path: PathBuf,
    pub bytes: Arc<Mmap>,
}

impl Mapped {
    /// # Safety
    /// The file must not change while the mapping lives.
    pub unsafe fn open(path: &Path) -> Result<Arc<Self>> {
        let failed = |error| file_error(path, error);
        // Asked first, since opening a FIFO would wait for a writer.
        if !fs::metadata(path).map_err(failed)?.is_file() {
            return Err(file_error(path, "this is not a regular file"));
        }
        // SAFETY: the caller keeps the file as it is.
        let bytes = unsafe { Mmap::map(&File::open(path).map_err(failed)?) }.map_err(failed)?;
        Ok(Arc::new(Self {
            path: path.into(),
            bytes: Arc::new(bytes),
        }))
    }

    pub fn error(&self, problem: impl Display) -> Error {
        file_error(&self.path, problem)
    }

    /// The error for a file whose first bytes are not those of `format`.
    pub fn is_not(&self, format: &str, otherwise: impl Display) -> Error {
        match IMPOSTORS
            .iter()
            .find(|(start, _)| self.bytes.starts_with(start))
        {
            Some((_, what)) => self.error(format!("this is not {format}, but {what}")),
            None if self.bytes.is_empty() => self.error("the file is empty"),
            None => self.error(otherwise),
        }
    }
}
