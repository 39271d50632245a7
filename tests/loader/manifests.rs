//! Kernel libraries and their manifests, written in C and in Rust.

use dlkern::loader::{Error, LibraryFile, Stream, Value};
use dlkern::table::{KernelLibrary, Launchers, Manifest, PANICKED, Table, c_header};

use crate::common::{Fixtures, have, run, skip};
use crate::support::{INCLUDE, c, portable};

/// Shows whether any of a library's code has run.
const ABORTS: &str =
    "#include <stdlib.h>\n__attribute__((constructor)) static void stop(void) { abort(); }\n";

const IN_C: &str = r#"
    #include <dlkern.h>
    int launch_add(const float *a, const float *b, float *out, int n, dlkern_stream stream) {
        for (int i = 0; i < n; i++) out[i] = a[i] + b[i];
        return stream != 0;
    }
    DLKERN_EXPORT double mix(int8_t a, float b);
    double mix(int8_t a, float b) { return a * b; }
    DLKERN_EXPORT int unlisted(void);
    int unlisted(void) { return 0; }
    DLKERN_MANIFEST("cpu", "c 1.0", DLKERN_KERNEL(launch_add) DLKERN_CUSTOM_KERNEL(mix, "(i8, f32) -> f64"));
"#;

fn with_manifest(text: &str) -> String {
    format!("{ABORTS}const char dlkern_manifest[] = {text:?};")
}

#[test]
fn the_committed_header_is_the_generated_one() {
    let committed = include_str!("../../include/dlkern.h");
    assert!(
        committed == c_header(Launchers::ENTRIES),
        "run `cargo xtask header`"
    );
}

#[test]
fn a_library_in_c_binds_and_its_own_kernel_is_called_by_name() {
    let dir = Fixtures::new();
    let path = c!(
        dir,
        "c",
        IN_C,
        INCLUDE,
        "-fvisibility=hidden",
        "-Wall",
        "-Wextra",
        "-pedantic",
        "-Werror"
    );
    let library = unsafe { KernelLibrary::open(path, "cpu") }.unwrap();
    assert_eq!(library.manifest().unwrap().build, "c 1.0");
    assert_eq!(
        library.launchers().report().present().collect::<Vec<_>>(),
        ["launch_add"]
    );
    let (mix, _) = library.kernel("mix").unwrap();
    assert_eq!(
        unsafe { mix.call(&[(-3i8).into(), 0.5f32.into()]) },
        Ok(Value::from(-1.5f64))
    );
    assert!(matches!(
        library.kernel("unlisted"),
        Err(Error::Manifest { .. })
    ));
    assert!(matches!(library.kernel("absent"), Err(Error::Symbol(_))));
}

#[test]
fn the_header_serves_cpp_and_so_cuda() {
    if !have("c++") {
        return skip("it needs a C++ compiler");
    }
    let dir = Fixtures::new();
    let path = dir.library("cpp");
    let mut cpp = std::process::Command::new("c++");
    cpp.args(["-shared", "-fPIC", "-Wall", "-Werror", INCLUDE, "-o"])
        .arg(&path);
    run(cpp.arg(dir.write("kernels.cpp", IN_C)));
    // Only read, since under an emulator it is for the host's processor.
    let file = unsafe { LibraryFile::open(path) }.unwrap();
    assert_eq!(
        (
            file.check_function("launch_add"),
            file.check_function("mix")
        ),
        (Ok(()), Ok(()))
    );
    assert_eq!(Manifest::read(&file).unwrap().unwrap().kernels().len(), 2);
}

#[test]
fn a_manifest_is_judged_without_running_the_library() {
    let dir = Fixtures::new();
    let sources = [
        with_manifest(
            "dlkern 1\ndevice cpu\nkernel launch_add(*const f32, *const f32, *mut f32, i64, stream) -> i32\n",
        ),
        with_manifest("dlkern 2\ndevice cpu\n"),
        with_manifest("dlkern 1\ndevice cuda\nfuture line\n"),
        with_manifest("dlkern 1\n"),
        with_manifest("dlkern 1\ndevice cpu\nkernel f(long) -> i32\n"),
        with_manifest("dlkern 1\ndevice cpu\nkernel f() -> i32\nkernel f() -> i32\n"),
        with_manifest("hello"),
    ];
    let mut messages = Vec::new();
    for source in sources {
        let error = unsafe { KernelLibrary::open(c!(dir, "bad", &source), "cpu") }.unwrap_err();
        messages.push(portable(error, dir.dir()));
    }
    insta::assert_snapshot!(messages.join("\n"));
}

#[test]
fn any_table_is_checked_against_the_manifest() {
    dlkern::kernel_table! {
        struct Mistaken {
            optional fn mix(a: i8, b: f64) -> f64;
        }
    }
    let dir = Fixtures::new();
    let error = unsafe { Mistaken::open(c!(dir, "c", IN_C, INCLUDE)) }.unwrap_err();
    let Error::Signature {
        expected, found, ..
    } = error
    else {
        panic!("{error}")
    };
    assert_eq!(
        (&*expected, &*found),
        ("(i8, f64) -> f64", "(i8, f32) -> f64")
    );
}

#[test]
#[cfg(target_os = "linux")]
fn cuda_code_without_a_manifest_is_refused_on_the_cpu() {
    let dir = Fixtures::new();
    let source =
        format!(r#"{ABORTS}__attribute__((section(".nv_fatbin"))) const char image[] = "x";"#);
    let error = unsafe { KernelLibrary::open(c!(dir, "gpu", &source), "cpu") }.unwrap_err();
    assert!(
        matches!(&error, Error::WrongDevice { found, .. } if found == "cuda"),
        "{error}"
    );
}

#[test]
fn every_launcher_binds_without_a_manifest() {
    let dir = Fixtures::new();
    let source = Launchers::ENTRIES
        .iter()
        .map(|entry| format!("int {}() {{ return 0; }}", entry.symbol));
    let library =
        unsafe { KernelLibrary::open(c!(dir, "bare", &source.collect::<String>()), "cuda") };
    let library = library.unwrap();
    assert!(library.manifest().is_none());
    assert_eq!(library.launchers().report().present().count(), 11);
    assert!(matches!(
        library.kernel("launch_add"),
        Err(Error::Manifest { .. })
    ));
}

#[test]
fn a_library_in_rust_lists_what_it_exports() {
    let dir = Fixtures::new();
    let stale = "launch_repeat_interleave_f32";
    let path = dir.cpu_kernels("stale", &[stale]);
    let manifest = Manifest::read(&unsafe { LibraryFile::open(&path) }.unwrap())
        .unwrap()
        .unwrap();
    assert_eq!(
        (manifest.abi, &*manifest.device, manifest.kernels().len()),
        (1, "cpu", 11)
    );
    assert!(manifest.signature(stale).is_none());

    let library = unsafe { KernelLibrary::open(path, "cpu") }.unwrap();
    assert_eq!(
        library.launchers().report().missing().collect::<Vec<_>>(),
        [stale]
    );
    let (x, mut out) = ([1.0f32, 2.0], [0.0f32; 2]);
    let (x, y) = (x.as_ptr().into(), out.as_mut_ptr().into());
    let (axpy, _) = library.kernel("axpy_f32").unwrap();
    let call =
        |n: i32| unsafe { axpy.call(&[2.0f32.into(), x, x, y, n.into(), Stream::NULL.into()]) };
    assert_eq!((call(2), call(-1)), (Ok(0i32.into()), Ok(PANICKED.into())));
    assert_eq!(out, [3.0, 6.0]);
}
