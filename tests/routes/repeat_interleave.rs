//! Grouped-query attention's repeat of key heads, by every route, to the bit.

use dlkern::{Device, Error, Op, Route};

use crate::common::Fixtures;
use crate::{attach, tensor};

const FUSED: &str = "launch_repeat_interleave_f32";

/// `[batch, kv_heads, seq, dim]` and the repeats. No vector width divides the last two lengths.
const CASES: [([usize; 4], usize); 6] = [
    ([1, 2, 2, 8], 2),
    ([1, 2, 2, 8], 1),
    ([1, 8, 3, 16], 4),
    ([3, 2, 4, 8], 3),
    ([2, 3, 7, 13], 2),
    ([2, 4, 61, 63], 5),
];

/// Each element spells its own batch, head, position and dim, exactly.
fn code([batch, head, position, dim]: [usize; 4]) -> f32 {
    (batch * 1_000_000 + head * 10_000 + position * 100 + dim) as f32
}

fn coordinates(index: usize, [_, heads, seq, dim]: [usize; 4]) -> [usize; 4] {
    [
        index / (dim * seq * heads),
        index / (dim * seq) % heads,
        index / dim % seq,
        index % dim,
    ]
}

fn check(device: &Device, route: Route, missing: Option<&str>) {
    for (shape, repeats) in CASES {
        let keys = tensor(device, &shape, |i| code(coordinates(i, shape)));
        let out = keys.repeat_interleave(repeats, 1).unwrap();
        let dispatch = out.dispatch().unwrap();
        assert_eq!(
            (dispatch.route, dispatch.missing()),
            (route, missing),
            "{shape:?}"
        );

        let wide = [shape[0], shape[1] * repeats, shape[2], shape[3]];
        assert_eq!(out.shape(), wide);
        for (i, value) in out.to_vec::<f32>().unwrap().into_iter().enumerate() {
            let [batch, query_head, position, dim] = coordinates(i, wide);
            let expected = code([batch, query_head / repeats, position, dim]);
            assert_eq!(
                value.to_bits(),
                expected.to_bits(),
                "{route}, {shape:?}: {value} for {expected}"
            );
        }
    }
}

#[test]
fn without_a_library() {
    let cpu = Device::cpu().unwrap();
    check(&cpu, Route::Builtin, None);
    check(&cpu.require(Route::Composed), Route::Composed, None);
    check(&cpu.disable(&[Op::RepeatInterleave]), Route::Composed, None);
}

#[test]
fn with_a_whole_library() {
    let dir = Fixtures::new();
    let device = attach(&dir.cpu_kernels("whole", &[]));
    check(&device, Route::Library, None);
    check(
        &device.strict(true).require(Route::Library),
        Route::Library,
        None,
    );
    check(&device.require(Route::Builtin), Route::Builtin, None);
    check(
        &device.strict(true).require(Route::Composed),
        Route::Composed,
        None,
    );
}

#[test]
fn a_stale_library_costs_that_kernel_and_nothing_else() {
    let dir = Fixtures::new();
    let path = dir.cpu_kernels("stale", &[FUSED]);
    let device = attach(&path);
    check(&device, Route::Builtin, Some(FUSED));
    // Strict, so this shows that the repeat within it is the library's `launch_repeat`.
    check(
        &device.strict(true).require(Route::Composed),
        Route::Composed,
        None,
    );

    for device in [device.strict(true), device.require(Route::Library)] {
        let keys = tensor(&device, &[1, 2, 2, 8], |i| i as f32);
        let error = keys.repeat_interleave(2, 1).unwrap_err();
        assert!(
            matches!(&error, Error::MissingKernel { symbol: FUSED, library, .. } if *library == path),
            "{error}"
        );
        assert_eq!(keys.add(&keys).unwrap().route(), Some(Route::Library));
    }
}

#[test]
fn an_old_launch_repeat_that_tiles_gives_the_same() {
    let source = "int launch_repeat(const float *in, float *out, int outer, int axis, int inner, int repeats, void *s) {
        int block = axis * inner;
        for (int i = 0; i < outer * repeats * block; i++) out[i] = in[i / (repeats * block) * block + i % block];
        return 0;
    }";
    let dir = Fixtures::new();
    let Some(path) = dir.c("tiles", source, &[]) else {
        return;
    };
    check(
        &attach(&path).strict(true).require(Route::Composed),
        Route::Composed,
        None,
    );
}
