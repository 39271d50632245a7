//! Opening a library and binding 130 functions. Each sample is a process of its own, since the
//! system's loader remembers what it has loaded.

use std::hint::black_box;
use std::path::Path;
use std::process::Command;
use std::time::Instant;

use dlkern::loader::Library;

use crate::{compare, compile, output};

fn names() -> Vec<String> {
    (0..130).map(|i| format!("launch_kernel_{i}_f32")).collect()
}

/// Opens each library, and prints the microseconds that the last took.
pub fn child(side: &str, libraries: &[String]) {
    let (names, mut microseconds) = (names(), 0.0);
    for path in libraries {
        let start = Instant::now();
        if side == "dlkern" {
            let library = unsafe { Library::open(path) }.unwrap();
            names
                .iter()
                .for_each(|name| _ = black_box(library.function(name).unwrap()));
        } else {
            let library = unsafe { libloading::Library::new(path) }.unwrap();
            let get = |name: &str| *unsafe { library.get::<extern "C" fn()>(name) }.unwrap();
            names.iter().for_each(|name| _ = black_box(get(name)));
            std::mem::forget(library); // dropping it would unload it
        }
        microseconds = start.elapsed().as_secs_f64() * 1e6;
    }
    println!("{microseconds}");
}

pub fn run(folder: &Path) {
    let functions = names()
        .into_iter()
        .map(|name| format!("int {name}(char *s) {{ return puts(s); }}\n"));
    let source = format!("#include <stdio.h>\n{}", functions.collect::<String>());
    let ballast = r#"__asm__(".section .rodata; .fill 62500000, 8, 1; .text");"#;
    let [small, other] = ["small", "other"].map(|name| compile(folder, name, &source));
    let large = compile(folder, "large", &(source + ballast));
    let time = |side: &str, libraries: &[&Path]| -> f64 {
        let mut child = Command::new(std::env::current_exe().unwrap());
        output(child.args(["open-child", side]).args(libraries))
            .trim()
            .parse()
            .unwrap()
    };
    for (what, libraries) in [
        ("open and bind 130, a process's first", &[&*small][..]),
        ("open and bind 130, a later library", &[&*other, &small]),
        ("the same, 500 MB", &[&*other, &large]),
    ] {
        compare(what, "libloading", "µs", 301, || {
            ["dlkern", "libloading"].map(|side| time(side, libraries))
        });
    }
    compare(
        "500 MB beside a small library",
        "dlkern",
        "µs",
        301,
        || [&large, &small].map(|library| time("dlkern", &[&other, library])),
    );
}
