//! safetensors: a length, a JSON header, then the tensors end to end.

use std::collections::BTreeSet;
use std::ops::Deref;
use std::path::{Component, Path};
use std::sync::Arc;

use serde_json::{Map, Value};

use super::mapped::Mapped;
use super::{TensorInfo, Tensors, file_error};
use crate::{DType, Result};

/// The format's own limit.
const MAX_HEADER_BYTES: usize = 100_000_000;
pub(super) const LENGTH_BYTES: usize = size_of::<u64>();
pub(super) const METADATA: &str = "__metadata__";

pub(super) const DTYPES: [(&str, DType); 7] = [
    ("F32", DType::F32),
    ("F16", DType::F16),
    ("BF16", DType::BF16),
    ("I32", DType::I32),
    ("I64", DType::I64),
    ("U8", DType::U8),
    ("BOOL", DType::Bool),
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
        for shard in shards_in(&shard_of) {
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
        Ok(shards_in(&read_index(&file)?))
    }
}

impl Deref for SafeTensors {
    type Target = Tensors;

    fn deref(&self) -> &Tensors {
        &self.0
    }
}

fn object(file: &Mapped, what: &str, json: &[u8]) -> Result<Map<String, Value>> {
    match serde_json::from_slice(json) {
        Ok(Value::Object(members)) => Ok(members),
        Ok(_) => Err(file.error(format!("the {what} is not a JSON object"))),
        Err(error) => Err(file.error(format!("the {what} is not JSON: {error}"))),
    }
}

/// Each tensor's name, and its shard.
fn read_index(file: &Mapped) -> Result<Vec<(String, String)>> {
    // Windows editors start a file with a byte-order mark.
    let json = file.bytes.strip_prefix("\u{feff}".as_bytes());
    let mut index = object(file, "index", json.unwrap_or(&file.bytes))?;
    let Some(Value::Object(map)) = index.remove("weight_map") else {
        return Err(file.error("the index has no `weight_map` object"));
    };
    let stays = |part: Component<'_>| matches!(part, Component::Normal(_) | Component::CurDir);
    let mut shard_of = Vec::new();
    for (name, shard) in map {
        let Some(inside) = shard
            .as_str()
            .filter(|path| Path::new(path).components().all(stays))
        else {
            return Err(file.error(format!(
                "`weight_map` puts `{name}` in {shard}, which is no file within the index's folder"
            )));
        };
        shard_of.push((name, inside.to_owned()));
    }
    Ok(shard_of)
}

fn shards_in(shard_of: &[(String, String)]) -> BTreeSet<String> {
    let mut shards = BTreeSet::new();
    shards.extend(shard_of.iter().map(|(_, shard)| shard.clone()));
    shards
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

    let (mut tensors, mut covered) = (Vec::new(), 0usize);
    for (name, entry) in object(file, "header", json)? {
        if name != METADATA {
            let info = read_entry(file, &entry, file_len - data.len())
                .map_err(|problem| file.error(format!("tensor `{name}`: {problem}")))?;
            covered = covered.saturating_add(info.len_bytes);
            tensors.push((name, info));
        }
    }
    if covered < data.len() {
        let problem = format!(
            "the `data_offsets` cover {covered} bytes, but {} follow the header",
            data.len()
        );
        return Err(file.error(problem));
    }
    Ok(tensors)
}

fn read_entry(file: &Arc<Mapped>, entry: &Value, data_start: usize) -> Result<TensorInfo, String> {
    let sizes = |field: &str| {
        let size = |value: &Value| usize::try_from(value.as_u64()?).ok();
        let sizes = entry[field]
            .as_array()
            .and_then(|list| list.iter().map(size).collect());
        sizes.ok_or_else(|| format!("`{field}` is missing, or is not a list of sizes"))
    };
    let name = entry["dtype"].as_str().ok_or("`dtype` is missing")?;
    let (shape, offsets): (Vec<usize>, _) = (sizes("shape")?, sizes("data_offsets")?);
    let (start, len_bytes) = match offsets[..] {
        [start, end] if start <= end => (start, end - start),
        _ => return Err(format!("`data_offsets` are {offsets:?}, which is no range")),
    };

    // A type that this crate lacks is never read, so its length does not matter.
    let known = DTYPES.iter().find(|(theirs, _)| *theirs == name);
    if let Some((_, dtype)) = known {
        let needed = shape
            .iter()
            .try_fold(dtype.block_bytes(), |bytes, &len| bytes.checked_mul(len))
            .ok_or_else(|| format!("`shape` {shape:?} passes the address space"))?;
        if needed != len_bytes {
            return Err(format!(
                "{name} of `shape` {shape:?} takes {needed} bytes, but `data_offsets` are {offsets:?}"
            ));
        }
    }
    Ok(TensorInfo {
        file: file.clone(),
        dtype: known.map(|&(_, dtype)| dtype).ok_or_else(|| name.into()),
        shape,
        offset_bytes: data_start.saturating_add(start),
        len_bytes,
    })
}
