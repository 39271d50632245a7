//! Mach-O and fat files, put together byte by byte so that no Apple toolchain is needed.
//! `apple.rs` reads what a real linker writes.

use dlkern::loader::{FileProblem, Format, LibraryFile, SymbolProblem};
use dlkern::table::Manifest;

use crate::common::Fixtures;
use crate::support::problem;

const X86_64: u32 = 0x0100_0007;
const ARM64: u32 = 0x0100_000c;
const OURS: u32 = if cfg!(target_arch = "x86_64") {
    X86_64
} else {
    ARM64
};
const THEIRS: u32 = X86_64 ^ ARM64 ^ OURS;

/// A library with code at 0x200, a manifest at 0x280 and an export trie at 0x300.
fn dylib(cpu: u32, build: &str) -> Vec<u8> {
    let words = |words: &[u32]| {
        words
            .iter()
            .flat_map(|word| word.to_le_bytes())
            .collect::<Vec<_>>()
    };
    let name = |name: &str| format!("{name:\0<16}").into_bytes();
    let mut bytes = [
        words(&[0xfeed_facf, cpu, 0, 6, 3, 208, 0, 0]),
        words(&[0x19, 152]),
        name("__TEXT"),
        words(&[0, 0, 0x400, 0, 0, 0, 0x400, 0, 5, 5, 1, 0]),
        name("__text"),
        name("__TEXT"),
        words(&[0x200, 0, 0x80, 0, 0x200, 0, 0, 0, 0x8000_0400, 0, 0, 0]),
        words(&[0xc, 40, 24, 0, 0, 0]),
        name("libneeded.dylib"),
        words(&[0x8000_0033, 16, 0x300, 0x100]),
    ]
    .concat();
    bytes.resize(0x280, 0);
    bytes.extend(format!("dlkern 1\ndevice cpu\nbuild {build}\n").bytes());
    bytes.resize(0x300, 0);
    // The root's edges, then a leaf for each: the record's length, flags, address, no edges.
    bytes.extend(b"\0\x04_run\0\x40_dlkern_manifest\0\x48_local\0\x50_theirs\0\x58");
    for (at, leaf) in [
        [3, 0, 0x80, 4],
        [3, 0, 0x80, 5],
        [3, 1, 0x80, 5],
        [3, 8, 1, 0],
    ]
    .iter()
    .enumerate()
    {
        bytes.resize(0x340 + 8 * at, 0);
        bytes.extend(leaf);
    }
    bytes.resize(0x400, 0);
    bytes
}

#[cfg(target_os = "linux")]
pub fn fat(slices: &[&[u8]]) -> Vec<u8> {
    fat_file(slices, false)
}

/// With `wide`, offsets and lengths have 64 bits, as `lipo -fat64` writes them.
fn fat_file(slices: &[&[u8]], wide: bool) -> Vec<u8> {
    let mut header = vec![0xcafe_babe + u32::from(wide), slices.len() as u32];
    let mut body = vec![0; 0x100];
    for slice in slices {
        let cpu = u32::from_le_bytes(slice[4..8].try_into().unwrap());
        let (offset, len) = (body.len() as u32, slice.len() as u32);
        match wide {
            true => header.extend([cpu, 0, 0, offset, 0, len, 0, 0]),
            false => header.extend([cpu, 0, offset, len, 0]),
        }
        body.extend(*slice);
    }
    let header: Vec<u8> = header.into_iter().flat_map(u32::to_be_bytes).collect();
    body[..header.len()].copy_from_slice(&header);
    body
}

pub fn assert_every_cut_is_truncated(bytes: &[u8]) {
    for len in 1..bytes.len() {
        let problem = LibraryFile::from_bytes(bytes[..len].to_vec()).unwrap_err();
        assert!(
            matches!(problem, FileProblem::Truncated { .. }),
            "at {len}: {problem}"
        );
    }
}

#[test]
fn exports_are_told_apart() {
    let file = LibraryFile::from_bytes(dylib(OURS, "thin")).unwrap();
    assert_eq!(
        (file.format(), file.dependencies()),
        (Format::MachO, &["libneeded.dylib".to_owned()][..])
    );
    assert_eq!(file.check_function("run"), Ok(()));
    assert_eq!(
        file.check_function("dlkern_manifest"),
        Err(SymbolProblem::NotAFunction("data"))
    );
    assert_eq!(
        file.check_function("local"),
        Err(SymbolProblem::NotAFunction("a thread-local variable"))
    );
    for name in ["theirs", "ru", "runs"] {
        assert_eq!(file.check_function(name), Err(SymbolProblem::Missing));
    }
}

#[test]
fn a_fat_file_is_read_through_our_slice() {
    let (ours, theirs) = (dylib(OURS, "ours"), dylib(THEIRS, "theirs"));
    for (slices, build) in [
        (&[&*ours, &theirs][..], "ours"),
        (&[&theirs, &ours], "ours"),
        (&[&theirs], "theirs"),
    ] {
        for wide in [false, true] {
            let file = LibraryFile::from_bytes(fat_file(slices, wide)).unwrap();
            assert_eq!(Manifest::read(&file).unwrap().unwrap().build, build);
            assert_eq!(file.slices().len(), slices.len());
        }
    }
}

#[test]
fn one_for_another_machine_does_not_load() {
    let problem = problem(&Fixtures::new().write("libfar.dylib", dylib(THEIRS, "")));
    match cfg!(target_os = "macos") {
        true => assert!(matches!(problem, FileProblem::WrongArchitecture { .. })),
        false => assert_eq!(problem, FileProblem::WrongFormat(Format::MachO)),
    }
}

#[test]
fn cuts_and_zeros_are_refused() {
    let thin = dylib(OURS, "");
    assert_every_cut_is_truncated(&thin);
    for wide in [false, true] {
        assert_every_cut_is_truncated(&fat_file(&[&thin, &dylib(THEIRS, "")], wide));
    }
    for start in (8..=0x300).step_by(8) {
        let mut bytes = thin.clone();
        bytes[start..].fill(0);
        let outcome = LibraryFile::from_bytes(bytes);
        assert!(
            outcome.is_err() || outcome.unwrap().check_function("run").is_err(),
            "from {start}"
        );
    }
}
