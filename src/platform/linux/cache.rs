//! Reads glibc's `/etc/ld.so.cache`, where `ldconfig` lists the libraries of extra folders.
//!
//! glibc has no call that consults it without also loading what it finds.

use std::ffi::{CStr, OsStr};
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;

const OLD_MAGIC: &[u8] = b"ld.so-1.7.0";
const MAGIC: &[u8] = b"glibc-ld.so.cache1.1";
const HEADER_LEN: usize = 48;
const ENTRY_LEN: usize = 24;
/// `FLAG_ELF_LIBC6`, with `FLAG_X8664_LIB64` or `FLAG_AARCH64_LIB64`.
const OUR_FLAGS: usize = if cfg!(target_arch = "x86_64") {
    0x0303
} else {
    0x0a03
};

/// The paths that the cache gives for a name, best first.
pub(crate) fn cached_paths(name: &OsStr) -> Vec<PathBuf> {
    let cache = std::fs::read("/etc/ld.so.cache").unwrap_or_default();
    look_up(&cache, name.as_bytes()).unwrap_or_default()
}

fn word(bytes: &[u8], at: usize) -> Option<usize> {
    Some(u32::from_ne_bytes(*bytes.get(at..)?.first_chunk()?) as usize)
}

fn look_up(mut cache: &[u8], name: &[u8]) -> Option<Vec<PathBuf>> {
    // Before glibc 2.32 a table in an older format, of 12 bytes an entry, came first.
    if cache.starts_with(OLD_MAGIC) {
        cache = cache.get((16 + 12 * word(cache, 12)?).next_multiple_of(8)..)?;
    }
    let count = word(cache.strip_prefix(MAGIC)?, 0)?;
    let text = |at: usize| {
        Some(
            CStr::from_bytes_until_nul(cache.get(at..)?)
                .ok()?
                .to_bytes(),
        )
    };
    let entries = cache.get(HEADER_LEN..)?.chunks_exact(ENTRY_LEN).take(count);
    let paths = entries.filter_map(|entry| {
        // A non-zero last field marks a variant for newer processors, which `variants` finds.
        let wanted = word(entry, 0)? == OUR_FLAGS && entry[16..] == [0; 8];
        let path = (wanted && text(word(entry, 4)?)? == name).then(|| text(word(entry, 8)?))??;
        Some(OsStr::from_bytes(path).into())
    });
    Some(paths.collect())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn cache(entries: &[(usize, &str, &str, u64)]) -> Vec<u8> {
        let mut bytes = MAGIC.to_vec();
        bytes.extend((entries.len() as u32).to_ne_bytes());
        bytes.resize(HEADER_LEN, 0);
        let mut strings = String::new();
        for &(flags, name, path, capabilities) in entries {
            let at = HEADER_LEN + ENTRY_LEN * entries.len() + strings.len();
            strings += &format!("{name}\0{path}\0");
            for field in [flags, at, at + name.len() + 1, 0] {
                bytes.extend((field as u32).to_ne_bytes());
            }
            bytes.extend(capabilities.to_ne_bytes());
        }
        [bytes, strings.into_bytes()].concat()
    }

    #[test]
    fn finds_this_architectures_baseline_entry_in_both_layouts() {
        let new = cache(&[
            (0x0003, "libx.so", "/lib32/libx.so", 0),
            (OUR_FLAGS, "libx.so", "/v4/libx.so", 1 << 62),
            (OUR_FLAGS, "libx.so", "/opt/libx.so", 0),
            (OUR_FLAGS, "liby.so", "/opt/liby.so", 0),
        ]);
        let old = [OLD_MAGIC, &[0, 1, 0, 0, 0], &[0; 16], &new].concat();
        for cache in [&new, &old] {
            assert_eq!(
                look_up(cache, b"libx.so"),
                Some(vec!["/opt/libx.so".into()])
            );
            for len in 0..cache.len() {
                assert!(look_up(&cache[..len], b"liby.so").is_none_or(|found| found.is_empty()));
            }
        }
    }
}
