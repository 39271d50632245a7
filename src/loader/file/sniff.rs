//! Says what a file is when it is not a library.

use std::fs::Metadata;

const BY_MAGIC: &[(&[u8], &str)] = &[
    (
        b"version https://git-lfs",
        "a Git LFS pointer; run `git lfs pull`",
    ),
    (
        b"!<arch>\n",
        "a static archive; link it into a shared library",
    ),
    (b"--- !tapi", "a text stub for Apple's linker"),
    (b"#!", "a script"),
    (b"MZ", "a Windows program or DLL"),
    (b"PK\x03\x04", "a zip archive; unpack it"),
    (b"\x1f\x8b", "a gzip archive; unpack it"),
    (
        b"\x50\xed\x55\xba",
        "a CUDA fat binary; load it as a GPU module",
    ),
];

/// What a directory entry is, unless it is a file with something in it.
pub(super) fn describe_entry(metadata: &Metadata) -> Option<&'static str> {
    if metadata.is_dir() {
        Some("a folder")
    } else if !metadata.is_file() {
        Some("a FIFO or a device")
    } else {
        (metadata.len() == 0).then(|| describe(&[]))
    }
}

/// What these bytes are, given that they are neither ELF nor Mach-O.
pub(super) fn describe(bytes: &[u8]) -> &'static str {
    let start = &bytes[..bytes.len().min(1024)];
    if let Some((_, what)) = BY_MAGIC.iter().find(|(magic, _)| start.starts_with(magic)) {
        return what;
    }
    let text = String::from_utf8_lossy(start);
    let is_command = |line: &str| {
        let word = line.split_once('(').map(|(word, _)| word.trim());
        matches!(word, Some("GROUP" | "INPUT" | "OUTPUT_FORMAT"))
    };
    if start.is_empty() {
        "an empty file"
    } else if start.iter().all(|&byte| byte == 0) {
        "a file that starts with zeros; copy it again"
    } else if start.contains(&0) {
        "a binary file that is neither ELF nor Mach-O"
    } else if text.lines().any(is_command) {
        "a linker script; open the versioned library that it names"
    } else {
        "a text file"
    }
}
