//! Has a C++ compiler compare each driver table, constant and type with the vendor's own header.

use std::fmt::Write;
use std::mem::offset_of;
use std::path::PathBuf;
use std::process::Command;
use std::{env, fs};

use dlkern::driver::cuda::api::{CUmemPoolProps, Cuda};
use dlkern::driver::opencl::api::OpenCl;
use dlkern::driver::{Api, Reason};
use dlkern::table::{Entry, Table};

use crate::common::{self, Fixtures};
use crate::support::*;

/// Rust's names for C's types. `alike` holds for integers of one size and sign, and for an enum and an `int`.
const PRELUDE: &str = "
#include <stddef.h>
#include <stdint.h>
#include <string_view>
#include <type_traits>
using c_char = char; using c_uchar = unsigned char; using c_int = int; using c_uint = unsigned;
using c_longlong = long long; using c_void = void; using f32 = float; using i32 = int32_t;
using u32 = uint32_t; using u64 = unsigned long long; using usize = size_t; using isize = intptr_t;
template <class A, class B> constexpr bool alike = sizeof(A) == sizeof(B) && (std::is_enum_v<A> || std::is_signed_v<A> == std::is_signed_v<B>);
#define TEXT(name) #name
#define EXPANDED(name) std::string_view(TEXT(name))
";

fn c_type(rust: &str) -> String {
    let rust = rust.trim();
    match (rust.strip_prefix("*mut"), rust.strip_prefix("*const")) {
        (Some(to), _) => format!("{} *", c_type(to)),
        (_, Some(to)) => format!("{} const *", c_type(to)),
        _ => rust.into(),
    }
}

/// A folder of what `cargo xtask gpu-test tools` installs, or a skip.
fn tool(package: &str, path: &str) -> Option<PathBuf> {
    let cache = env::var_os("XDG_CACHE_HOME")
        .map_or_else(|| env::home_dir().unwrap().join(".cache"), PathBuf::from);
    let targets = fs::read_dir(cache.join("dlkern-tools").join(package).join("targets"));
    let found = targets
        .ok()
        .and_then(|mut targets| Some(targets.next()?.ok()?.path().join(path)));
    if found.is_none() {
        common::skip(&format!(
            "it needs {package}'s files; run `cargo xtask gpu-test tools`"
        ));
    }
    found
}

fn compare(file: &str, entries: &[Entry], opening: &str, includes: &[PathBuf]) {
    if !common::have("g++") {
        return common::skip("it needs g++");
    }
    let mut source = format!("{PRELUDE}{opening}\n");
    let mut check = |claim: String| writeln!(source, "static_assert({claim});").unwrap();
    assert!(entries.len() >= 5, "nothing to compare");
    for Entry {
        symbol,
        parameter_texts,
        result_text,
        ..
    } in entries
    {
        let parameters: Vec<_> = parameter_texts.iter().map(|text| c_type(text)).collect();
        // This cast compiles only if the header has a function of exactly that type.
        check(format!(
            "sizeof(static_cast<{} (*)({})>({symbol}))",
            c_type(result_text),
            parameters.join(", ")
        ));
        // The header turns a plain name into its current version.
        let plain = symbol.rsplit_once("_v").map_or(*symbol, |(plain, _)| plain);
        check(format!("EXPANDED({plain}) == \"{symbol}\""));
    }
    let mut constants = 0;
    for line in fs::read_to_string(root().join(file)).unwrap().lines() {
        let Some((name, value)) = line.trim_end_matches(';').split_once(" = ") else {
            continue;
        };
        if let Some((name, _)) = name
            .strip_prefix("pub const ")
            .and_then(|rest| rest.split_once(':'))
        {
            constants += 1;
            check(format!("{name} == {}", value.replace('_', "")));
        } else if let Some(name) = name
            .strip_prefix("pub type ")
            .filter(|name| !name.ends_with("Callback"))
        {
            check(format!("alike<{name}, {value}>"));
        }
    }
    assert!(constants >= 5, "no constants to compare");
    let fixtures = Fixtures::new();
    let mut compiler = Command::new("g++");
    compiler
        .args(["-std=c++17", "-fsyntax-only", "-w"])
        .arg(fixtures.write("compare.cpp", source));
    common::run(
        compiler.args(
            includes
                .iter()
                .map(|folder| format!("-I{}", folder.display())),
        ),
    );
}

#[test]
fn cuda_matches_its_header() {
    let Some(include) = tool("cuda", "include") else {
        return;
    };
    let layout = format!(
        "#include <cuda.h>\nstatic_assert(sizeof(CUmemPoolProps) == {} && offsetof(CUmemPoolProps, location) == {} && offsetof(CUmemPoolProps, maxSize) == {});",
        size_of::<CUmemPoolProps>(),
        offset_of!(CUmemPoolProps, location),
        offset_of!(CUmemPoolProps, reserved),
    );
    compare("src/driver/cuda/api.rs", Cuda::ENTRIES, &layout, &[include]);
}

#[test]
#[cfg(feature = "cuda")]
fn cublas_matches_its_header() {
    let (Some(cuda), Some(cublas)) = (tool("cuda", "include"), tool("cublas", "include")) else {
        return;
    };
    let opening = "#include <cuda.h>\n#include <cublas_v2.h>";
    compare(
        "src/driver/cublas.rs",
        dlkern::driver::cublas::Cublas::ENTRIES,
        opening,
        &[cuda, cublas],
    );
}

#[test]
fn opencl_matches_its_header() {
    if !fs::exists("/usr/include/CL/cl.h").unwrap() {
        return common::skip("it needs opencl-c-headers");
    }
    // With this target version, the header declares nothing newer.
    let opening = "#define CL_TARGET_OPENCL_VERSION 120\n#include <CL/cl.h>\n#include <CL/cl_ext.h>
        using ContextCallback = void (*)(const char *, const void *, size_t, void *);
        using ProgramCallback = void (*)(cl_program, void *);";
    compare("src/driver/opencl/api.rs", OpenCl::ENTRIES, opening, &[]);
}

#[test]
fn the_real_stub_exports_every_entry_and_is_refused() {
    let Some(stub) = tool("cuda", "lib/stubs/libcuda.so") else {
        return;
    };
    with_folders(
        |folders, _| drop(folders.add(&fs::read(&stub).unwrap(), "")),
        || {
            let tried = Api::Cuda.probe().map_or_else(
                |why| {
                    assert_eq!(why.reason, Reason::DriverStub);
                    why.tried
                },
                |found| found.tried.clone(),
            );
            assert_says(&tried[0].outcome, &["stub"]);
            assert!(!is_mapped(folder(0).to_str().unwrap()));
            // SAFETY: the stub has no initialisers, and nothing is called.
            let table = unsafe { Cuda::open(&stub) }.unwrap();
            assert!(
                Cuda::ENTRIES
                    .iter()
                    .all(|entry| table.supports(entry.symbol))
            );
        },
    );
}
