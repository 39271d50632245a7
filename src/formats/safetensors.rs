//! safetensors: a length, a JSON header, then the tensors end to end.
//!
//! The `safetensors` crate gives the header's types. Its checks of a whole file do not say which
//! tensor or field is wrong, so those are made here.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Deref;
use std::path::{Component, Path};
use std::sync::Arc;

use safetensors::tensor::Dtype;
use serde_json::value::RawValue;

use super::mapped::Mapped;
use super::{TensorInfo, Tensors, file_error};
use crate::{DType, Result};

/// The format's own limit.
const MAX_HEADER_BYTES: usize = 100_000_000;
pub(super) const LENGTH_BYTES: usize = size_of::<u64>();
pub(super) const METADATA: &str = "__metadata__";

pub(super) const DTYPES: [(Dtype, DType); 7] = [
    (Dtype::F32, DType::F32),
    (Dtype::F16, DType::F16),
    (Dtype::BF16, DType::BF16),
    (Dtype::I32, DType::I32),
    (Dtype::I64, DType::I64),
    (Dtype::U8, DType::U8),
    (Dtype::BOOL, DType::Bool),
];

/// A safetensors file, or all the shards that an index lists. It dereferences to its [`Tensors`].
///
/// ```no_run
/// use dlkern::formats::SafeTensors;
///
/// // SAFETY: nothing changes the folder's files while their tensors live.
/// let model = unsafe { SafeTensors::open("models/SmolLM2-135M") }?;
/// for name in model.names() {
///     println!("{name}: {:?}", model.load(name, &dlkern::Device::cpu()?)?);
/// }
/// # Ok::<(), dlkern::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct SafeTensors(Tensors);

impl SafeTensors {
    /// Maps a file, the shards of a `*.json` index, or the model in a folder: its
    /// `model.safetensors`, or else its `model.safetensors.index.json`.
    ///
    /// # Safety
    /// The files must not be written or truncated while this, or a tensor from it, lives.
    pub unsafe fn open(path: impl AsRef<Path>) -> Result<Self> {
        let mut path = path.as_ref().to_path_buf();
        if path.is_dir() {
            let names = ["model.safetensors", "model.safetensors.index.json"];
            let found = names
                .iter()
                .map(|name| path.join(name))
                .find(|file| file.exists());
            path = found.ok_or_else(|| {
                file_error(
                    &path,
                    format!("the folder has no {}", names.join(" and no ")),
                )
            })?;
        }
        // SAFETY: the caller keeps the files as they are.
        let open = |path: &Path| unsafe { Mapped::open(path) };
        let (file, mut tensors) = (open(&path)?, Tensors::new(&path));
        if path.extension().is_none_or(|extension| extension != "json") {
            tensors.extend(read_header(&file)?)?;
            return Ok(Self(tensors));
        }

        let shard_of = read_index(&file)?;
        for shard in shard_of.values().collect::<BTreeSet<_>>() {
            tensors.extend(read_header(&open(&path.with_file_name(shard))?)?)?;
        }
        match shard_of.iter().find(|(name, _)| !tensors.contains(name)) {
            Some((name, shard)) => Err(file.error(format!(
                "`weight_map` puts `{name}` in {shard}, which lacks it"
            ))),
            None => Ok(Self(tensors)),
        }
    }

    /// The files that an index lists, relative to its folder, for a program that must fetch them.
    ///
    /// # Safety
    /// The index must not be written or truncated during the call.
    pub unsafe fn shards(index: impl AsRef<Path>) -> Result<BTreeSet<String>> {
        // SAFETY: the mapping ends with this call.
        let file = unsafe { Mapped::open(index.as_ref()) }?;
        Ok(read_index(&file)?.into_values().collect())
    }
}

impl Deref for SafeTensors {
    type Target = Tensors;

    fn deref(&self) -> &Tensors {
        &self.0
    }
}

/// The members of a JSON object, unparsed.
fn members<'a>(
    file: &Mapped,
    what: &str,
    json: &'a [u8],
) -> Result<BTreeMap<String, &'a RawValue>> {
    serde_json::from_slice(json)
        .map_err(|error| file.error(format!("the {what} is not a JSON object: {error}")))
}

/// The shard of each tensor.
fn read_index(file: &Mapped) -> Result<BTreeMap<String, String>> {
    // Windows editors start a file with a byte-order mark.
    let json = file.bytes.strip_prefix("\u{feff}".as_bytes());
    let map = members(file, "index", json.unwrap_or(&file.bytes))?.remove("weight_map");
    let map = map.ok_or_else(|| file.error("the index has no `weight_map`"))?;
    let map: BTreeMap<String, String> = serde_json::from_str(map.get())
        .map_err(|error| file.error(format!("`weight_map`: {error}")))?;
    let escapes = |shard| {
        !Path::new(shard)
            .components()
            .all(|part| matches!(part, Component::Normal(_) | Component::CurDir))
    };
    match map.values().find(|&shard| escapes(shard)) {
        Some(shard) => Err(file.error(format!(
            "`weight_map` names {shard}, which is outside the index's folder"
        ))),
        None => Ok(map),
    }
}

fn read_header(file: &Arc<Mapped>) -> Result<Vec<(String, TensorInfo)>> {
    let (file_len, refuse) = (file.bytes.len(), |problem| {
        file.is_not("safetensors", problem)
    });
    let Some((&length, rest)) = file.bytes.split_first_chunk::<LENGTH_BYTES>() else {
        return Err(refuse(format!(
            "the file's {file_len} bytes are too few for the header length; it is truncated"
        )));
    };
    let length = u64::from_le_bytes(length);
    let Some((json, data)) = usize::try_from(length)
        .ok()
        .and_then(|length| rest.split_at_checked(length))
    else {
        let problem = "the file is truncated, or is not safetensors";
        return Err(refuse(format!(
            "the header length {length} passes the file's {file_len} bytes; {problem}"
        )));
    };
    if json.len() > MAX_HEADER_BYTES {
        return Err(refuse(format!(
            "the header length {length} passes the limit of {MAX_HEADER_BYTES} bytes"
        )));
    }

    let entries = members(file, "header", json)?
        .into_iter()
        .filter(|(name, _)| name != METADATA);
    let tensors = entries.map(
        |(name, json)| match read_entry(file, json, file_len - data.len()) {
            Ok(info) => Ok((name, info)),
            Err(problem) => Err(file.error(format!("tensor `{name}`: {problem}"))),
        },
    );
    let tensors = tensors.collect::<Result<Vec<_>>>()?;
    let covered = tensors
        .iter()
        .fold(0usize, |sum, (_, info)| sum.saturating_add(info.len_bytes));
    if covered < data.len() {
        let problem = format!(
            "the `data_offsets` cover {covered} bytes, but {} follow the header",
            data.len()
        );
        return Err(file.error(problem));
    }
    Ok(tensors)
}

fn read_entry(
    file: &Arc<Mapped>,
    json: &RawValue,
    data_start: usize,
) -> Result<TensorInfo, String> {
    fn field<'a, T>(
        fields: &BTreeMap<String, &'a RawValue>,
        name: &str,
        parse: fn(&'a str) -> serde_json::Result<T>,
    ) -> Result<T, String> {
        let json = fields
            .get(name)
            .ok_or_else(|| format!("`{name}` is missing"))?;
        parse(json.get()).map_err(|error| format!("`{name}`: {error}"))
    }
    let fields = serde_json::from_str(json.get()).map_err(|error| error.to_string())?;
    let dtype: Dtype = field(&fields, "dtype", serde_json::from_str)?;
    let shape: Vec<usize> = field(&fields, "shape", serde_json::from_str)?;
    let (start, end): (usize, usize) = field(&fields, "data_offsets", serde_json::from_str)?;

    let bits = shape
        .iter()
        .try_fold(dtype.bitsize(), |bits, &len| bits.checked_mul(len));
    let len_bytes = bits
        .ok_or_else(|| format!("`shape` {shape:?} passes the address space"))?
        .div_ceil(8);
    if end.checked_sub(start) != Some(len_bytes) {
        return Err(format!(
            "{dtype} of `shape` {shape:?} takes {len_bytes} bytes, but `data_offsets` are [{start}, {end}]"
        ));
    }
    let ours = DTYPES
        .iter()
        .find(|(theirs, _)| *theirs == dtype)
        .map(|&(_, ours)| ours);
    let dtype = ours.ok_or_else(|| dtype.to_string());
    Ok(TensorInfo {
        file: file.clone(),
        dtype,
        shape,
        offset_bytes: data_start.saturating_add(start),
        len_bytes,
    })
}
