//! Every op that has a launcher, against libraries that lack some, or whose launchers fail.

use dlkern::ops::Rope;
use dlkern::table::{Launchers, Table};
use dlkern::{DType, Device, Error, Result, Route, Tensor};

use crate::common::Fixtures;
use crate::{attach, tensor};

const SHAPE: [usize; 4] = [2, 3, 5, 14];
const LEN: usize = 420;
const EPS: f32 = 0.25;

/// Input `which`, at element `i`: between 0.5 and 2.5 in size, of either sign.
fn input(which: usize, i: usize) -> f64 {
    let size = 0.5 + ((i * 37 + which * 101) % 128) as f64 / 64.0;
    if (i + which).is_multiple_of(3) {
        -size
    } else {
        size
    }
}

fn operand(device: &Device, which: usize, shape: &[usize]) -> Tensor {
    tensor(device, shape, |i| input(which, i) as f32)
}

fn rms_norm(value: impl Fn(usize) -> f64, i: usize) -> f64 {
    let mean = (i - i % 14..)
        .take(14)
        .map(|j| value(j).powi(2))
        .sum::<f64>()
        / 14.0;
    value(i) / (mean + f64::from(EPS)).sqrt() * input(2, i % 14)
}

fn softmax_over_heads(i: usize) -> f64 {
    let lane = (0..3).map(|head| i / 210 * 210 + head * 70 + i % 70);
    input(0, i).exp() / lane.map(|j| input(0, j).exp()).sum::<f64>()
}

/// Turns the first 12 of each 14 elements.
fn rope(i: usize) -> f64 {
    let (column, angle) = (i % 14, i / 14 % 5 * 6 + i % 14 % 6);
    match column / 6 {
        0 => input(0, i) * input(2, angle) - input(0, i + 6) * input(3, angle),
        1 => input(0, i) * input(2, angle) + input(0, i - 6) * input(3, angle),
        _ => input(0, i),
    }
}

/// A launcher, an op that wants it, and that op's result at element `i`.
type Case = (
    &'static str,
    fn(&Device, &Tensor, &Tensor) -> Result<Tensor>,
    fn(usize) -> f64,
);

const CASES: [Case; 10] = [
    (
        "launch_add",
        |_, a, b| a.add(b),
        |i| input(0, i) + input(1, i),
    ),
    (
        "launch_sub",
        |_, a, b| a.sub(b),
        |i| input(0, i) - input(1, i),
    ),
    (
        "launch_mul",
        |_, a, b| a.mul(b),
        |i| input(0, i) * input(1, i),
    ),
    (
        "launch_div",
        |_, a, b| a.div(b),
        |i| input(0, i) / input(1, i),
    ),
    (
        "fused_swiglu_f32",
        |_, a, b| a.swiglu(b),
        |i| input(0, i) / (1.0 + (-input(0, i)).exp()) * input(1, i),
    ),
    ("launch_softmax", |_, a, _| a.softmax(1), softmax_over_heads),
    (
        "launch_rmsnorm",
        |device, a, _| a.rms_norm(&operand(device, 2, &[14]), EPS),
        |i| rms_norm(|j| input(0, j), i),
    ),
    (
        "fused_add_rmsnorm_f32",
        |device, a, b| {
            let (normed, sum) = a.add_rms_norm(b, &operand(device, 2, &[14]), EPS)?;
            let exact = (0..LEN).map(|i| (input(0, i) + input(1, i)) as f32);
            assert_eq!(sum.to_vec::<f32>()?, exact.collect::<Vec<_>>());
            Ok(normed)
        },
        |i| rms_norm(|j| input(0, j) + input(1, j), i),
    ),
    (
        "fused_rope_f32",
        |device, a, _| {
            a.rope(Rope::new(
                &operand(device, 2, &[5, 6]),
                &operand(device, 3, &[5, 6]),
            ))
        },
        rope,
    ),
    (
        "launch_repeat_interleave_f32",
        |_, a, _| a.repeat_interleave(2, 1),
        |i| input(0, i / 140 * 70 + i % 70),
    ),
];

fn run(device: &Device, (_, op, _): Case) -> Result<Tensor> {
    op(
        device,
        &operand(device, 0, &SHAPE),
        &operand(device, 1, &SHAPE),
    )
}

fn assert_right(device: &Device, case @ (symbol, _, expected): Case, route: Route) -> Tensor {
    let out = run(device, case).unwrap();
    let values = out.to_vec::<f32>().unwrap();
    assert!(
        values.len() >= LEN && out.route() == Some(route),
        "{symbol}: {:?}",
        out.dispatch()
    );
    for (i, value) in values.into_iter().enumerate() {
        // Four roundings of an f32.
        let bound = 4.0 * f64::from(f32::EPSILON) * expected(i).abs().max(0.25);
        assert!(
            (f64::from(value) - expected(i)).abs() <= bound,
            "{symbol}[{i}]: {value} for {}",
            expected(i)
        );
    }
    out
}

#[test]
fn any_subset_of_launchers_gives_right_values_or_names_what_it_lacks() {
    let all: Vec<&str> = Launchers::ENTRIES
        .iter()
        .map(|entry| entry.symbol)
        .collect();
    let mut random = fastrand::Rng::with_seed(3);
    let drawn = (0..8).map(|_| all.iter().copied().filter(|_| random.bool()).collect());
    let dir = Fixtures::new();
    for (n, omitted) in [vec![], all.clone()].into_iter().chain(drawn).enumerate() {
        let path = dir.cpu_kernels(&format!("subset{n}"), &omitted);
        let device = attach(&path);
        assert_eq!(
            device
                .kernels()
                .unwrap()
                .launchers()
                .report()
                .missing()
                .collect::<Vec<_>>(),
            omitted
        );
        for case @ (symbol, ..) in CASES {
            if omitted.contains(&symbol) {
                let out = assert_right(&device, case, Route::Builtin);
                assert_eq!(out.dispatch().unwrap().missing(), Some(symbol));
                let message = run(&device.strict(true), case).unwrap_err().to_string();
                assert!(
                    message.contains(&format!("`{symbol}`"))
                        && message.contains(path.to_str().unwrap())
                );
            } else {
                assert_right(&device.strict(true), case, Route::Library);
            }
        }
        // The simpler ops within a composed one each take the library's launcher if there is one.
        for case in &CASES[4..] {
            assert_right(&device.require(Route::Composed), *case, Route::Composed);
        }
    }
}

#[test]
fn a_failing_launcher_is_an_error_and_never_a_fallback() {
    let source = Launchers::ENTRIES
        .iter()
        .map(|entry| format!("int {}() {{ return -7; }}", entry.symbol));
    let dir = Fixtures::new();
    let Some(path) = dir.c("failing", &source.collect::<String>(), &[]) else {
        return;
    };
    let device = attach(&path);
    let composed = (device.require(Route::Composed), "launch_repeat", CASES[9]);
    for (device, wanted, case) in CASES
        .map(|case| (device.clone(), case.0, case))
        .into_iter()
        .chain([composed])
    {
        let error = run(&device, case).unwrap_err();
        let Error::Launch {
            symbol,
            library,
            status,
        } = &error
        else {
            panic!("{error}")
        };
        assert_eq!((&**symbol, library, *status), (wanted, &path, -7));
    }

    // Calls that do not fit a launcher never reach it.
    let a = operand(&device, 0, &SHAPE);
    let (narrow, turned) = (a.cast(DType::BF16).unwrap(), a.transpose(2, 3).unwrap());
    for out in [
        narrow.add(&narrow),
        turned.add(&turned),
        a.add(&operand(&device, 1, &[14])),
    ] {
        let dispatch = out.unwrap().dispatch().unwrap();
        assert_eq!((dispatch.route, dispatch.missing()), (Route::Builtin, None));
        assert!(
            dispatch
                .to_string()
                .contains("not library: launchers take only"),
            "{dispatch}"
        );
    }
}
