//! A program that uses only the CPU needs no C compiler, links no GPU library and opens no driver.

use std::fs;

use crate::common::{self, Fixtures, command, run};

/// Asks for a GPU only if it is given an argument.
const PROGRAM: &str = r#"
fn main() -> dlkern::Result<()> {
    assert_eq!(std::fs::read_dir("/proc/self/task").unwrap().count(), 1, "a thread was started");
    let x = dlkern::Tensor::from_slice(&dlkern::Device::cpu()?, &[1.0f32, 2.0], &[2])?;
    println!("{:?}", x.add(&x)?.to_vec::<f32>()?);
    if std::env::args().len() > 1 {
        let _ = dlkern::driver::gpus();
    }
    Ok(())
}"#;

#[test]
fn builds_without_cc_links_no_gpu_library_and_opens_no_driver() {
    let (dir, root) = (Fixtures::new(), env!("CARGO_MANIFEST_DIR"));
    let package = "[package]\nname = 'cpu-only'\nedition = '2024'\n[workspace]\n[dependencies]";
    let manifest = dir.write(
        "Cargo.toml",
        format!("{package}\ndlkern = {{ path = {root:?} }}"),
    );
    dir.write(
        "Cargo.lock",
        fs::read(format!("{root}/Cargo.lock")).unwrap(),
    );
    dir.write("src/main.rs", PROGRAM);
    // This cargo has CC=/bin/false.
    let (mut cargo, products, _lock) = common::cargo("build");
    run(cargo.arg("--manifest-path").arg(manifest));
    let program = products.join("cpu-only");

    let bytes = fs::read(&program).unwrap();
    let linked = goblin::elf::Elf::parse(&bytes).unwrap().libraries;
    let system = [
        "libc.so",
        "libm.so",
        "libgcc_s.so",
        "libdl.so",
        "libpthread.so",
        "ld-linux",
    ];
    let is_system = |library: &&str| system.iter().any(|name| library.starts_with(name));
    assert!(
        !linked.is_empty() && linked.iter().all(is_system),
        "{linked:?}"
    );

    let source = "#include <stdio.h>\n__attribute__((constructor)) static void start(void) { puts(\"driver\"); }";
    let Some(driver) = dir.c("driver", source, &[]) else {
        return;
    };
    for name in ["libcuda.so.1", "libOpenCL.so.1"] {
        fs::copy(&driver, dir.dir().join(name)).unwrap();
    }
    let mut program = command(program);
    program
        .env("DLKERN_LIBRARY_PATH", dir.dir())
        .env("LD_LIBRARY_PATH", dir.dir());
    assert_eq!(run(&mut program), "[2.0, 4.0]\n");
    // Asking for a GPU does open them, so the run above would have noticed.
    assert_eq!(run(program.arg("gpu")).matches("driver").count(), 2);
}
