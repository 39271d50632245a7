//! Writing safetensors files.

use std::collections::BTreeSet;
use std::fs::{self, File};
use std::hash::{BuildHasher, RandomState};
use std::io::{self, Write};
use std::path::{Path, PathBuf};

use serde_json::Value;

use super::file_error;
use super::safetensors::{DTYPES, LENGTH_BYTES, METADATA};
use crate::loader::joined;
use crate::{Result, Tensor};

/// Writes named tensors, from any device and with any strides, as a safetensors file.
///
/// A quantised tensor is written as u8, with the bytes of a row as its last axis, which
/// [`Tensor::as_blocks`] reads back. An existing file is replaced only once the new one is whole, so
/// tensors that are mapped from it stay valid. It keeps its permissions.
pub fn save_safetensors(path: impl AsRef<Path>, tensors: &[(&str, &Tensor)]) -> Result<()> {
    save(path.as_ref(), tensors)
}

fn save(path: &Path, given: &[(&str, &Tensor)]) -> Result<()> {
    let mut names = BTreeSet::new();
    if let Some((name, _)) = given
        .iter()
        .find(|(name, _)| *name == METADATA || !names.insert(name.to_string()))
    {
        return Err(file_error(
            path,
            format!("the tensor name `{name}` is taken"),
        ));
    }
    // The widest first, which leaves each one aligned.
    let mut tensors = Vec::new();
    for align in [8, 4, 2, 1] {
        tensors.extend(
            given
                .iter()
                .filter(|(_, tensor)| tensor.dtype().align() == align),
        );
    }
    let header = write_header(&tensors).map_err(|error| file_error(path, error))?;

    let write = |mut file: &File| {
        file.write_all(&(header.len() as u64).to_le_bytes())?;
        file.write_all(&header)?;
        tensors
            .iter()
            .try_for_each(|(_, tensor)| match tensor.as_bytes() {
                Ok(bytes) => file.write_all(bytes),
                Err(_) => file.write_all(&tensor.to_bytes().map_err(io::Error::other)?),
            })
    };
    replace(path, write).map_err(|error| file_error(path, error))
}

fn write_header(tensors: &[(&str, &Tensor)]) -> Result<Vec<u8>> {
    let (mut entries, mut end) = (Vec::new(), 0usize);
    for &(name, tensor) in tensors {
        let (ours, mut shape, start) = (tensor.dtype(), tensor.shape().to_vec(), end);
        end = end.saturating_add(ours.len_bytes(&shape)?);
        if let (Some(_), Some(last)) = (ours.quant(), shape.last_mut()) {
            *last = ours.bytes(*last);
        }
        let known = DTYPES.iter().find(|(_, dtype)| *dtype == ours);
        entries.push(format!(
            r#"{}:{{"dtype":"{}","shape":[{}],"data_offsets":[{start},{end}]}}"#,
            Value::from(name),
            known.map_or("U8", |&(theirs, _)| theirs),
            joined(shape, ","),
        ));
    }
    let mut json = format!("{{{}}}", joined(entries, ",")).into_bytes();
    json.resize(json.len().next_multiple_of(LENGTH_BYTES), b' ');
    Ok(json)
}

/// Writes beside the file and renames. A pipe or a device must stay what it is, and is written directly.
fn replace(path: &Path, write: impl Fn(&File) -> io::Result<()>) -> io::Result<()> {
    let old = fs::metadata(path).ok();
    if old.as_ref().is_some_and(|old| !old.is_file()) {
        return write(&File::create(path)?);
    }
    let target = fs::canonicalize(path).or_else(|_| std::path::absolute(path))?;
    let (file, mut staged) = Staged::beside(&target)?;
    if let Some(old) = &old {
        // Before any data is in it. A file system without permissions refuses, and has none to keep.
        let _ = file.set_permissions(old.permissions());
    }
    write(&file)?;
    if old.is_some() {
        // The name could otherwise reach the disk before the data, and a crash lose both versions.
        file.sync_data()?;
    }
    fs::rename(&staged.path, &target)?;
    staged.renamed = true;
    Ok(())
}

/// The name of a file that is removed unless it was renamed. A crate for this would add a
/// twentieth to the library's build time.
struct Staged {
    path: PathBuf,
    renamed: bool,
}

impl Staged {
    fn beside(target: &Path) -> io::Result<(File, Self)> {
        // Each `RandomState` has keys of its own, which no other process can guess.
        let random = RandomState::new().hash_one(std::process::id());
        let path = target.with_file_name(format!(".dlkern-{random:016x}"));
        Ok((
            File::create_new(&path)?,
            Self {
                path,
                renamed: false,
            },
        ))
    }
}

impl Drop for Staged {
    fn drop(&mut self) {
        if !self.renamed {
            // The error that led here is the one to report.
            let _ = fs::remove_file(&self.path);
        }
    }
}
