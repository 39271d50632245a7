//! What only the OpenCL back end has: its cache of compiled programs, above all.

use std::fs;
use std::path::{Path, PathBuf};

use dlkern::driver::Reason;
use dlkern::{DType, Device, Error, Grid, Module, Param, Tensor};

use crate::common::{self, Fixtures};
use crate::support::*;

fn files(folder: &Path) -> Vec<PathBuf> {
    fs::read_dir(folder)
        .unwrap()
        .map(|file| file.unwrap().path())
        .collect()
}

fn gathers() {
    let device = Device::named("opencl").unwrap();
    let a = Tensor::from_slice(&device, &[5.0f32, 6.0], &[2]).unwrap();
    let picked = a
        .gather(&Tensor::from_slice(&device, &[1, 0], &[2]).unwrap(), 0)
        .unwrap();
    assert_eq!(picked.to_vec::<f32>().unwrap(), [6.0, 5.0]);
}

#[test]
fn programs_are_cached_and_a_damaged_cache_is_rebuilt() {
    if std::env::var_os("DLKERN_TEST_CHILD").is_some() {
        return gathers();
    }
    if !have_opencl() {
        return;
    }
    let fixtures = Fixtures::new();
    let run =
        |cache: &Path| common::in_child(|child| _ = child.env("DLKERN_CACHE_DIR", cache), gathers);
    let cache = fixtures.dir().join("cache");
    run(&cache);
    let [file] = &files(&cache)[..] else {
        panic!("{:?}", files(&cache))
    };
    let written = || fs::metadata(file).unwrap().modified().unwrap();
    let (sound, first) = (fs::read(file).unwrap(), written());
    run(&cache);
    assert_eq!(written(), first, "a sound program was compiled again");

    let mut flipped = sound.clone();
    flipped[sound.len() / 2] ^= 1;
    for damaged in [&sound[..sound.len() / 2], &flipped, &[]] {
        fs::write(file, damaged).unwrap();
        run(&cache);
        let rebuilt = fs::read(file).unwrap();
        assert!(rebuilt != damaged && rebuilt.len() > sound.len() / 2);
    }
    // A cache that cannot be made costs only time.
    run(&file.join("below a file"));
}

#[test]
fn a_forked_child_gets_an_error() {
    if have_opencl() {
        common::in_child(
            |_| (),
            || {
                let x =
                    Tensor::from_slice(&Device::named("opencl").unwrap(), &[1.0f32], &[1]).unwrap();
                in_fork(|| {
                    assert!(
                        matches!(x.to_vec::<f32>(), Err(Error::Unavailable(why)) if why.reason == Reason::Forked)
                    )
                });
                assert_eq!(x.to_vec::<f32>().unwrap(), [1.0]);
            },
        );
    }
}

#[test]
#[ignore = "`cargo xtask gpu-test oclgrind` runs it, to see that Oclgrind is watching"]
fn faults_for_oclgrind_to_find() {
    let device = Device::named("opencl").unwrap();
    if !device.description().contains("Oclgrind") {
        return common::skip("only a simulator can run this kernel safely");
    }
    let source =
        "kernel void bad(global int *x) { x[0] = get_global_id(0); x[1 + get_global_id(0)] = 1; }";
    let bad = Module::from_opencl(&device, source)
        .unwrap()
        .function("bad", &[Param::Out(DType::I32)])
        .unwrap();
    let mut x = Tensor::from_slice(&device, &[0, 0], &[2]).unwrap();
    // SAFETY: the simulator drops a write that is out of bounds.
    unsafe { bad.launch(Grid::new(1, 2), &[x.view_mut().unwrap().into()]) }.unwrap();
    assert_eq!(x.to_vec::<i32>().unwrap()[1], 1);
}
