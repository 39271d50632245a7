//! Users' kernels and kernel libraries. `devices` and `cuda` run these.

use std::path::Path;

use dlkern::ops::Rope;
use dlkern::{DType, Device, DeviceId, Error, Function, Grid, Module, Param, Route, Tensor};

use crate::devices::{assert_close, floats, random};
use crate::support::assert_says;

const AXPY: [Param; 4] = [
    Param::Out(DType::F32),
    Param::In(DType::F32),
    Param::F32,
    Param::I32,
];

fn axpy_module(device: &Device) -> Module {
    let source = "kernel void axpy(global float *y, global const float *x, float a, int n) {
        int i = get_global_id(0);
        if (i < n) y[i] += a * x[i];
    }";
    match device.id() {
        DeviceId::Cuda(_) => Module::from_ptx(device, include_str!("images/axpy.ptx")),
        _ => Module::from_opencl(device, source),
    }
    .unwrap()
}

/// `y += 2 x`, over 100 values.
fn axpy(function: &Function, y: &mut Tensor, x: &Tensor) -> dlkern::Result<()> {
    // SAFETY: the tests pass 100 values, or arguments that are refused.
    unsafe {
        function.launch(
            Grid::new(2, 64),
            &[y.view_mut()?.into(), x.into(), 2f32.into(), 100.into()],
        )
    }
}

pub fn own_kernels_run_in_order_and_in_graphs(device: &Device) {
    let mut modules = vec![axpy_module(device)];
    if let DeviceId::Cuda(index) = device.id()
        && dlkern::driver::Api::Cuda.probe().unwrap().devices[index].compute_capability
            == Some((9, 0))
    {
        // SAFETY: nvcc wrote it.
        modules.push(
            unsafe { Module::from_cubin(device, include_bytes!("images/axpy.cubin")) }.unwrap(),
        );
    }
    for module in modules {
        let function = module.function("axpy", &AXPY).unwrap();
        let x = Tensor::from_vec(device, (0..100).map(|n| n as f32).collect(), &[100]).unwrap();
        let mut y = x.neg().unwrap();
        axpy(&function, &mut y, &x).unwrap();
        let (graph, ()) = device.capture(|| axpy(&function, &mut y, &x)).unwrap();
        drop((module, function, x));
        (0..2).for_each(|_| graph.replay().unwrap());
        drop(graph);
        assert_eq!(
            floats(&y),
            (0..100).map(|n| 5.0 * n as f32).collect::<Vec<_>>()
        );
    }
}

pub fn own_kernels_are_checked(device: &Device) {
    let (module, is_cuda) = (
        axpy_module(device),
        matches!(device.id(), DeviceId::Cuda(_)),
    );
    assert_says(module.function("saxpy", &AXPY).unwrap_err(), &["saxpy"]);
    assert_says(module.function("ax\0py", &AXPY).unwrap_err(), &["NUL"]);
    assert_says(
        module.function("axpy", &AXPY[..3]).unwrap_err(),
        &["4 parameters", "3 are declared"],
    );
    assert_says(
        module
            .function("axpy", &[AXPY[0], AXPY[1], Param::F32, Param::I64])
            .unwrap_err(),
        &["parameter 3", "I64"],
    );
    let (ptx, source) = (
        Module::from_ptx(device, "not a program"),
        Module::from_opencl(device, "not a program"),
    );
    assert_says(
        ptx.unwrap_err(),
        &[if is_cuda { "JIT log" } else { "is for cuda" }],
    );
    assert_says(
        source.unwrap_err(),
        &[if is_cuda {
            "is for opencl"
        } else {
            "build log"
        }],
    );
    if is_cuda {
        let future = include_str!("images/axpy.ptx").replace(".version 8.8", ".version 99.0");
        assert_says(
            Module::from_ptx(device, &future).unwrap_err(),
            &["PTX 99.0", "the driver supports CUDA", "compute capability"],
        );
    }

    let function = module.function("axpy", &AXPY).unwrap();
    let (mut y, x) = (random(device, &[100]), random(device, &[100, 2]));
    let before = floats(&y);
    let mut refused = |x: dlkern::Result<Tensor>| axpy(&function, &mut y, &x.unwrap()).unwrap_err();
    assert_says(refused(x.cast(DType::F16)), &["argument 1", "f16", "F32"]);
    assert_says(refused(x.select(1, 0)), &["argument 1", "contiguous"]);
    assert!(matches!(
        refused(x.to_device(&Device::cpu().unwrap())),
        Error::Device { .. }
    ));
    if !is_cuda {
        assert_says(refused(x.narrow(0, 50..100)), &["100 elements into"]);
    }
    // SAFETY: each of these is refused, or has no threads.
    unsafe {
        assert_says(
            function.launch(Grid::new(1, 1), &[]).unwrap_err(),
            &["4 arguments"],
        );
        assert_says(
            function
                .launch(
                    Grid::new(1, 1),
                    &[(&y).into(), (&x).into(), 1f32.into(), 1.into()],
                )
                .unwrap_err(),
            &["argument 0", "Out"],
        );
        let args = [
            y.view_mut().unwrap().into(),
            (&x).into(),
            1f32.into(),
            1.into(),
        ];
        assert!(matches!(
            function.launch(Grid::new(1, 1 << 20), &args),
            Err(Error::Driver { .. })
        ));
        function.launch(Grid::new(0, 64), &args).unwrap();
    }
    assert_eq!(floats(&y), before);
}

/// Each launcher of the library that `kernels/library.cu` gives, against the built-in route.
pub fn compare_library(device: &Device, library: &Path) {
    // SAFETY: it is this project's own library.
    let attached = unsafe { device.attach(library) }.unwrap();
    let manifest = attached.kernels().unwrap().manifest().unwrap();
    assert_eq!(manifest.kernels().len(), 11);
    type Case = fn(&Tensor, &Tensor) -> dlkern::Result<Tensor>;
    let cases: [Case; 11] = [
        |a, b| a.add(b),
        |a, b| a.sub(b),
        |a, b| a.mul(b),
        |a, b| a.div(b),
        |a, b| a.swiglu(b),
        |a, _| a.repeat_interleave(3, 1),
        |a, _| a.repeat_interleave(2, 3),
        |a, _| a.softmax(1),
        |a, _| a.rms_norm(&random(a.device(), &[22]), 1e-6),
        |a, b| Ok(a.add_rms_norm(b, &random(a.device(), &[22]), 1e-6)?.0),
        |a, _| {
            a.rope(Rope::new(
                &random(a.device(), &[4, 9]),
                &random(a.device(), &[4, 9]),
            ))
        },
    ];
    for (index, case) in cases.into_iter().enumerate() {
        let operands = |device: &Device| {
            (
                random(device, &[2, 3, 4, 22]),
                random(device, &[3, 3, 4, 22]).narrow(0, 1..3).unwrap(),
            )
        };
        let ((a, b), (c, d)) = (
            operands(&attached.require(Route::Library)),
            operands(&device.require(Route::Builtin)),
        );
        let (graph, replayed) = device.capture(|| case(&a, &b)).unwrap();
        graph.replay().unwrap();
        for found in [case(&a, &b).unwrap(), replayed] {
            assert_eq!(found.route(), Some(Route::Library));
            assert_close(
                &format!("case {index}"),
                &found,
                &case(&c, &d).unwrap(),
                1e-6,
            );
        }
    }
}

#[test]
#[ignore = "needs a real GPU, and DLKERN_TEST_LIBRARY from `cargo xtask kernels --lib cuda`"]
fn the_cuda_library_runs_on_hardware() {
    compare_library(
        &Device::named("cuda").unwrap(),
        Path::new(&std::env::var_os("DLKERN_TEST_LIBRARY").unwrap()),
    );
}
