//! Machine code and files that were built for macOS, run and read on Linux.
//!
//! `cargo xtask cross` runs these: it brings the toolchain, and names its rustc and its build
//! folder in `DLKERN_TEST_CROSS_RUSTC` and `DLKERN_TEST_CROSS_DIR`.

use std::env::{self, consts::ARCH};
use std::ffi::{CString, c_void};
use std::path::PathBuf;
use std::process::Command;
use std::ptr::{self, NonNull};

use dlkern::loader::{FileProblem, Function, LibraryFile, SymbolProblem, Type, Value};
use dlkern::table::Manifest;
use goblin::mach::MachO;

use crate::common::{Fixtures, run};
use crate::macho::{assert_every_cut_is_truncated, fat};
use crate::signatures::{Record, agrees, cases, source};

/// dlkern's public call path, as compiled for macOS. Types travel as places in `Type::all()`.
const CALLER: &str = r#"
    use dlkern::loader::*;
    #[unsafe(no_mangle)]
    unsafe extern "C" fn call(
        target: std::ptr::NonNull<std::ffi::c_void>, types: *const usize, bits: *const u64, count: usize,
    ) -> u64 { unsafe {
        let of = |i| Type::all().nth(*types.add(i)).unwrap();
        let signature = Signature::new((0..count).map(of).collect::<Vec<_>>(), of(count));
        let arguments: Vec<_> = (0..count).map(|i| Value::from_bits(of(i), *bits.add(i))).collect();
        Function::at(target, &signature).unwrap().call(&arguments).unwrap().to_bits()
    } }"#;

fn dylib(arch: &str, source: &str, flags: &[&str]) -> Vec<u8> {
    let build =
        PathBuf::from(env::var_os("DLKERN_TEST_CROSS_DIR").expect("run `cargo xtask cross`"));
    let (dir, target) = (Fixtures::new(), format!("{arch}-apple-darwin"));
    let products = build.join(&target).join("debug");
    let mut rustc = Command::new(env::var_os("DLKERN_TEST_CROSS_RUSTC").unwrap());
    rustc.args([
        "--edition=2024",
        "--crate-type=cdylib",
        "-Clinker=rust-lld",
        "--target",
        &target,
    ]);
    rustc.arg(format!(
        "--extern=dlkern={}",
        products.join("libdlkern.rlib").display()
    ));
    rustc
        .arg("-L")
        .arg(products.join("deps"))
        .arg("-L")
        .arg(build.join("debug/deps"));
    rustc
        .arg("-Copt-level=1")
        .args(flags)
        .arg(dir.write("fixture.rs", source));
    run(rustc.arg("-o").arg(dir.dir().join("out")));
    std::fs::read(dir.dir().join("out")).unwrap()
}

/// Lays a dylib's segments out in this process, and gives it this libc's `memcpy`, `malloc` and
/// the like, which take only registers. Returns its base.
fn map(bytes: &[u8]) -> *mut u8 {
    let macho = MachO::parse(bytes, 0).unwrap();
    let len = macho
        .segments
        .iter()
        .map(|s| s.vmaddr + s.vmsize)
        .max()
        .unwrap() as usize;
    let (writable, anonymous) = (
        libc::PROT_READ | libc::PROT_WRITE,
        libc::MAP_PRIVATE | libc::MAP_ANONYMOUS,
    );
    unsafe {
        let base = libc::mmap(ptr::null_mut(), len, writable, anonymous, -1, 0).cast::<u8>();
        for segment in &macho.segments {
            base.add(segment.vmaddr as usize)
                .copy_from(segment.data.as_ptr(), segment.data.len());
        }
        for import in macho.imports().unwrap() {
            let name = CString::new(import.name.trim_start_matches('_')).unwrap();
            let address = libc::dlsym(libc::RTLD_DEFAULT, name.as_ptr());
            base.add(import.address as usize)
                .cast::<*mut c_void>()
                .write(address);
        }
        let text = macho.segments[0].vmsize as usize;
        assert_eq!(
            libc::mprotect(base.cast(), text, libc::PROT_READ | libc::PROT_EXEC),
            0
        );
        base
    }
}

#[test]
#[ignore = "`cargo xtask cross` runs it"]
fn apples_trampoline_agrees_with_callees_compiled_for_macos() {
    let cases = cases();
    let bytes = dylib(ARCH, &(source(&cases) + CALLER), &[]);
    let (base, file) = (map(&bytes), LibraryFile::from_bytes(bytes).unwrap());
    // __TEXT starts the file and the image, so a function is as far into the one as the other.
    let function = |name: &str| {
        let offset = file.code(name).unwrap().as_ptr() as usize - file.bytes().as_ptr() as usize;
        NonNull::new(base.wrapping_add(offset).cast::<c_void>()).unwrap()
    };
    let record: extern "C" fn() -> *mut Record = unsafe { std::mem::transmute(function("record")) };
    let call: extern "C" fn(NonNull<c_void>, *const usize, *const u64, usize) -> u64 =
        unsafe { std::mem::transmute(function("call")) };
    for (n, case) in cases.iter().enumerate() {
        let types = case
            .signature
            .parameters
            .iter()
            .chain([&case.signature.result]);
        let types: Vec<usize> = types
            .map(|&of| Type::all().position(|t| t == of).unwrap())
            .collect();
        let bits: Vec<u64> = case.arguments.iter().map(|value| value.to_bits()).collect();
        let callee = function(&format!("callee_{n}"));
        let call = || call(callee, types.as_ptr(), bits.as_ptr(), bits.len());
        assert!(
            agrees(case, record(), || Value::from_bits(
                case.signature.result,
                call()
            )),
            "{case:?}"
        );
    }

    // Linux's layout must get packed arguments wrong on arm64, or the above shows nothing.
    let linux = Function::at(function("callee_0"), &cases[0].signature).unwrap();
    let call = || unsafe { linux.call(&cases[0].arguments) }.unwrap();
    assert_eq!(agrees(&cases[0], record(), call), ARCH == "x86_64");
}

#[test]
#[ignore = "`cargo xtask cross` runs it"]
fn a_real_linkers_files_are_read() {
    let source = r#"
        #![no_std]
        #[panic_handler] fn panic(_: &core::panic::PanicInfo) -> ! { loop {} }
        #[link(name = "System")] unsafe extern "C" {}
        #[unsafe(no_mangle)] extern "C" fn function() {}
        #[unsafe(no_mangle)] static mut variable: i32 = 1;
        #[unsafe(no_mangle)] static dlkern_manifest: [u8; 21] = *b"dlkern 1\ndevice cpu\n\0";"#;
    let flags = ["-Cpanic=abort", "-Awarnings"];
    let slices = ["x86_64", "aarch64"].map(|arch| dylib(arch, source, &flags));
    let chained = dylib(
        ARCH,
        source,
        &[&flags[..], &["-Clink-arg=-fixup_chains"]].concat(),
    );
    for bytes in [
        &slices[0],
        &slices[1],
        &chained,
        &fat(&[&slices[0], &slices[1]]),
    ] {
        let file = LibraryFile::from_bytes(bytes.clone()).unwrap();
        assert_eq!(file.dependencies(), ["/usr/lib/libSystem.B.dylib"]);
        assert_eq!(file.check_function("function"), Ok(()));
        for name in ["variable", "dlkern_manifest"] {
            assert_eq!(
                file.check_function(name),
                Err(SymbolProblem::NotAFunction("data"))
            );
        }
        assert_eq!(Manifest::read(&file).unwrap().unwrap().device, "cpu");
    }
    for mut bytes in slices {
        assert_every_cut_is_truncated(&bytes);
        let tables = MachO::parse(&bytes, 0)
            .unwrap()
            .segments
            .last()
            .unwrap()
            .fileoff;
        bytes[tables as usize..].fill(0);
        assert!(matches!(
            LibraryFile::from_bytes(bytes),
            Err(FileProblem::Damaged(_))
        ));
    }
}
