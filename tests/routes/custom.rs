//! Kernels that dlkern knows only from a manifest.

use dlkern::ops::{Argument, CustomKernel};
use dlkern::{DType, Device, Error, Tensor};

use crate::common::Fixtures;
use crate::{attach, tensor};

/// Its stream is not last, and it has enough arguments to need the stack.
const SOURCE: &str = r#"
    #include <dlkern.h>
    int pick(dlkern_stream stream, const float *table, const int64_t *indices, const float *bias, float *out,
             uint16_t n, int8_t a, int16_t b, int64_t c, double scale, int8_t d, int32_t status) {
        for (int i = 0; i < n; i++) out[i] = scale * table[indices[i]] + (bias ? bias[i] : a + 10 * b + 100 * c + 1000 * d);
        return stream ? 1 : status;
    }
    float norm(void) { return 0; }
    DLKERN_MANIFEST("cpu", "test", DLKERN_CUSTOM_KERNEL(norm, "() -> f32") DLKERN_CUSTOM_KERNEL(pick,
        "(stream, *const f32, *const i64, *const f32, *mut f32, u16, i8, i16, i64, f64, i8, i32) -> i32"));
"#;

fn device(dir: &Fixtures) -> Option<Device> {
    Some(attach(&dir.c(
        "custom",
        SOURCE,
        &[concat!("-I", env!("CARGO_MANIFEST_DIR"), "/include")],
    )?))
}

/// Launches `pick`, with one argument replaced.
fn pick(device: &Device, replaced: Option<(usize, Argument<'_>)>) -> dlkern::Result<Vec<f32>> {
    let table = tensor(device, &[4], |i| i as f32).narrow(0, 1..4)?;
    let indices = Tensor::from_slice(device, &[2i64, 0], &[2])?;
    let mut out = Tensor::zeros(device, DType::F32, &[2])?;
    let mut arguments = vec![
        (&table).into(),
        (&indices).into(),
        Argument::NULL,
        out.view_mut()?.into(),
    ];
    arguments.extend([
        2usize.into(),
        (-1).into(),
        2.into(),
        3.into(),
        0.5.into(),
        (-4).into(),
        0.into(),
    ]);
    if let Some((index, argument)) = replaced {
        arguments[index] = argument;
    }
    unsafe { CustomKernel::new(device, "pick")?.launch(&arguments) }?;
    out.to_vec()
}

#[test]
fn tensors_and_numbers_arrive_and_a_status_is_an_error() {
    let dir = Fixtures::new();
    let Some(device) = device(&dir) else { return };
    assert_eq!(pick(&device, None).unwrap(), [1.5 - 3681.0, 0.5 - 3681.0]);
    let bias = tensor(&device, &[2], |i| 10.0 * i as f32);
    assert_eq!(
        pick(&device, Some((2, (&bias).into()))).unwrap(),
        [1.5, 10.5]
    );
    let error = pick(&device, Some((10, 700.into()))).unwrap_err();
    assert!(
        matches!(&error, Error::Launch { symbol, status: 700, .. } if symbol == "pick"),
        "{error}"
    );
}

#[test]
fn arguments_that_do_not_fit_the_manifest_are_refused() {
    let dir = Fixtures::new();
    let Some(device) = device(&dir) else { return };
    let floats = tensor(&device, &[2, 2], |_| 0.0);
    let column = floats.select(1, 0).unwrap();
    let wrong = [
        (0, (&column).into()),
        (0, 1.into()),
        (1, (&floats).into()),
        (3, (&floats).into()),
        (4, 65_536.into()),
        (4, (-1).into()),
        (5, 128.into()),
        (5, 1.0.into()),
        (7, u64::MAX.into()),
        (8, 1.into()),
        (8, Argument::NULL),
    ];
    let mut errors: Vec<Error> = wrong
        .into_iter()
        .map(|wrong| pick(&device, Some(wrong)).unwrap_err())
        .collect();
    errors.push(unsafe { CustomKernel::new(&device, "pick").unwrap().launch(&[]) }.unwrap_err());
    errors.push(CustomKernel::new(&device, "norm").unwrap_err());
    errors.push(CustomKernel::new(&Device::cpu().unwrap(), "pick").unwrap_err());
    insta::assert_snapshot!(
        errors
            .iter()
            .map(Error::to_string)
            .collect::<Vec<_>>()
            .join("\n")
    );
}

#[test]
fn a_captured_launch_replays_on_new_contents() {
    let dir = Fixtures::new();
    let device = attach(&dir.cpu_kernels("whole", &[]));
    let (mut x, mut out) = (
        tensor(&device, &[3], |_| 0.0),
        tensor(&device, &[3], |_| 0.0),
    );
    let (graph, ()) = device
        .capture(|| {
            let y = tensor(&device, &[3], |i| i as f32);
            let arguments = [
                2.0.into(),
                (&x).into(),
                (&y).into(),
                out.view_mut()?.into(),
                3.into(),
            ];
            unsafe { CustomKernel::new(&device, "axpy_f32")?.launch(&arguments) }
        })
        .unwrap();
    x.write(&[10.0f32, 20.0, 30.0]).unwrap();
    graph.replay().unwrap();
    assert_eq!(out.to_vec::<f32>().unwrap(), [20.0, 41.0, 62.0]);
}
