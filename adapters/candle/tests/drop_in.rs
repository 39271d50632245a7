//! Each function beside candle's own, with the route that ran.

use std::cell::RefCell;
use std::sync::Arc;

use candle_core::quantized::{GgmlDType, QMatMul as Theirs, QTensor};
use candle_core::{D, DType, Device::Cpu, Module, Result, Shape, Tensor, Var};
use candle_nn::attention::AttnMask;
use dlkern_candle::attention::flash_attn;
use dlkern_candle::quantized::QMatMul;
use dlkern_candle::{ops, rotary_emb};

thread_local! {
    static ROUTES: RefCell<Vec<String>> = const { RefCell::new(Vec::new()) };
}

struct Routes;

impl log::Log for Routes {
    fn enabled(&self, about: &log::Metadata<'_>) -> bool {
        about.target() == "dlkern::route"
    }

    fn log(&self, record: &log::Record<'_>) {
        if self.enabled(record.metadata()) {
            ROUTES.with_borrow_mut(|routes| routes.push(record.args().to_string()));
        }
    }

    fn flush(&self) {}
}

/// Runs `call`, all of whose reports must hold `route`.
#[track_caller]
fn by(route: &str, call: impl FnOnce() -> Result<Tensor>) -> Tensor {
    let _ = log::set_logger(&Routes);
    log::set_max_level(log::LevelFilter::Trace);
    ROUTES.take();
    let (result, routes) = (call().unwrap(), ROUTES.take());
    assert!(
        !routes.is_empty() && routes.iter().all(|line| line.contains(route)),
        "{routes:?}"
    );
    result
}

/// Seeded by its shape and `salt`, in -2..2.
fn drawn(shape: impl Into<Shape>, salt: u64) -> Tensor {
    let shape = shape.into();
    let mut random = fastrand::Rng::with_seed(shape.elem_count() as u64 ^ (salt << 32));
    let values = (0..shape.elem_count()).map(|_| 4.0 * random.f32() - 2.0);
    Tensor::from_iter(values, &Cpu)
        .unwrap()
        .reshape(shape)
        .unwrap()
}

/// The greatest error must be within `tolerance` of the greatest value.
#[track_caller]
fn assert_near(got: Tensor, want: Result<Tensor>, tolerance: f32) {
    let want = want.unwrap();
    assert_eq!((got.dtype(), got.shape()), (want.dtype(), want.shape()));
    assert!(got.is_contiguous());
    let [got, want] = [got, want].map(|x| {
        x.to_dtype(DType::F32)
            .unwrap()
            .flatten_all()
            .unwrap()
            .to_vec1::<f32>()
            .unwrap()
    });
    let size = want.iter().fold(0f32, |size, x| size.max(x.abs()));
    for (place, (got, want)) in got.iter().zip(want).enumerate() {
        assert!(
            (got - want).abs() <= tolerance * size,
            "{got} is not {want}, at {place}"
        );
    }
}

/// The 16-bit errors are mostly candle's, which rounds between the steps of an op.
const FLOATS: [(DType, f32); 3] = [(DType::F32, 1e-6), (DType::F16, 5e-3), (DType::BF16, 5e-2)];

#[test]
fn row_ops_agree_on_any_strides() -> Result<()> {
    for (dtype, tolerance) in FLOATS {
        let strided = drawn((5, 3, 80), 0)
            .to_dtype(dtype)?
            .transpose(0, 1)?
            .narrow(2, 3, 70)?;
        let dense = strided.contiguous()?;
        let [alpha, beta] = [1, 2].map(|salt| drawn(70, salt).to_dtype(dtype).unwrap());
        for xs in [&strided, &dense] {
            let check = |route, ours: &dyn Fn() -> _, theirs| {
                assert_near(by(route, ours), theirs, tolerance)
            };
            use candle_nn::ops as theirs;
            check(
                "rms_norm: builtin",
                &|| ops::rms_norm(xs, &alpha, 0.5),
                theirs::rms_norm(&dense, &alpha, 0.5),
            );
            check(
                "layer_norm: builtin",
                &|| ops::layer_norm(xs, &alpha, &beta, 0.5),
                theirs::layer_norm(&dense, &alpha, &beta, 0.5),
            );
            check(
                "softmax: builtin",
                &|| ops::softmax(xs, 1),
                theirs::softmax(xs, 1),
            );
            check(
                "softmax: builtin",
                &|| ops::softmax_last_dim(xs),
                theirs::softmax(xs, D::Minus1),
            );
            check("silu: builtin", &|| ops::silu(xs), theirs::silu(xs));
            check("swiglu: builtin", &|| ops::swiglu(xs), theirs::swiglu(xs));
        }
    }
    Ok(())
}

#[test]
fn rope_agrees_for_shared_and_batched_tables() -> Result<()> {
    type Rope = fn(&Tensor, &Tensor, &Tensor) -> Result<Tensor>;
    let pairs: [(Rope, Rope, usize); 3] = [
        (rotary_emb::rope, candle_nn::rotary_emb::rope, 2),
        (rotary_emb::rope_i, candle_nn::rotary_emb::rope_i, 2),
        (rotary_emb::rope_thd, candle_nn::rotary_emb::rope_thd, 1),
    ];
    for (ours, theirs, token_axis) in pairs {
        for tokens in [1, 5] {
            let xs = drawn((2, 3, tokens, 24), 0).transpose(token_axis, 2)?;
            for table in [vec![tokens + 2, 12], vec![2, tokens, 12]] {
                let (cos, sin) = (drawn(&table[..], 1), drawn(&table[..], 2));
                let got = by("rope: builtin", || ours(&xs, &cos, &sin));
                assert_near(got, theirs(&xs.contiguous()?, &cos, &sin), 1e-6);
            }
            for misfit in [vec![tokens, 8], vec![tokens - 1, 12], vec![1, tokens, 12]] {
                let table = drawn(misfit, 1);
                assert!(ours(&xs, &table, &table).is_err());
            }
        }
    }
    Ok(())
}

#[test]
fn flash_attn_agrees_for_every_mask() -> Result<()> {
    for (batch, queries) in [(1, 1), (1, 19), (2, 19)] {
        let q = drawn((batch, queries, 6, 32), 0);
        // Part of a cache whose heads come first.
        let [k, v] = [1, 2].map(|salt| {
            drawn((batch, 2, 50, 32), salt)
                .narrow(2, 0, 40)
                .unwrap()
                .transpose(1, 2)
                .unwrap()
        });
        let causal = AttnMask::causal_with_offset(40 - queries);
        let mut cases = vec![(AttnMask::None, None), (causal.clone(), None)];
        if batch == 1 {
            cases.extend([
                (causal, Some(1.5)),
                (AttnMask::Mask(drawn((1, queries, 40), 3)), Some(1.5)),
            ]);
        }
        for (mask, cap) in cases {
            let got = by("attention: builtin", || {
                flash_attn::<f32>(&q, &k, &v, 0.3, mask.clone(), None, cap)
            });
            let (k, v) = (k.contiguous()?, v.contiguous()?);
            // One query sees every key. candle's causal kernel would add ALiBi to its capped scores.
            let mask = if queries == 1 && mask.is_causal() {
                AttnMask::None
            } else {
                mask
            };
            assert_near(
                got,
                candle_nn::attention::flash_attn::<f32>(&q, &k, &v, 0.3, mask, None, cap),
                3e-6,
            );
        }
        let [q, k, v] = [q, k, v].map(|x| x.to_dtype(DType::F16).unwrap().contiguous().unwrap());
        type Half = dlkern_candle::dlkern::f16;
        let got = by("attention: builtin", || {
            flash_attn::<Half>(&q, &k, &v, 0.3, AttnMask::None, None, None)
        });
        assert_near(
            got,
            candle_nn::attention::flash_attn::<Half>(&q, &k, &v, 0.3, AttnMask::None, None, None),
            1e-3,
        );
    }
    Ok(())
}

#[test]
fn sdpa_is_the_masked_and_capped_softmax_of_grouped_heads() -> Result<()> {
    let (q, k, v) = (
        drawn((2, 6, 4, 16), 0),
        drawn((2, 2, 9, 16), 1),
        drawn((2, 2, 9, 8), 2),
    );
    let mask = drawn((2, 1, 4, 9), 3);
    let groups = Tensor::new(&[0u32, 0, 0, 1, 1, 1], &Cpu)?;
    let scores = (q.matmul(&k.index_select(&groups, 1)?.t()?)? * 0.3)?;
    let mixed =
        |scores: Tensor| candle_nn::ops::softmax(&scores, 3)?.matmul(&v.index_select(&groups, 1)?);
    let got = by("attention: builtin", || {
        ops::sdpa(&q, &k, &v, None, false, 0.3, 1.0)
    });
    assert_near(got, mixed(scores.clone()), 3e-6);

    let ahead = Tensor::tril2(9, DType::F32, &Cpu)?.narrow(0, 5, 4)?.log()?;
    let capped = ((scores / 2.0)?.tanh()? * 2.0)?
        .broadcast_add(&mask)?
        .broadcast_add(&ahead)?;
    let got = by("attention: builtin", || {
        ops::sdpa(&q, &k, &v, Some(&mask), true, 0.3, 2.0)
    });
    assert_near(got, mixed(capped), 3e-6);
    Ok(())
}

#[test]
fn every_gguf_format_multiplies_and_embeds() -> Result<()> {
    use GgmlDType::*;
    let ids = Tensor::new(&[[36u32, 0], [17, 17]], &Cpu)?;
    for format in [
        F32, F16, BF16, Q4_0, Q4_1, Q5_0, Q5_1, Q8_0, Q2K, Q3K, Q4K, Q5K, Q6K,
    ] {
        let weight = Arc::new(QTensor::quantize(&drawn((37, 512), 0), format)?);
        let (ours, exact) = (QMatMul::from_arc(weight.clone())?, weight.dequantize(&Cpu)?);
        let tolerance = if matches!(format, F32 | F16) {
            3e-6
        } else {
            1e-2
        };
        for xs in [drawn((1, 512), 1), drawn((21, 2, 512), 1).transpose(0, 1)?] {
            let got = by("linear: builtin", || ours.forward(&xs));
            assert_near(
                got,
                xs.contiguous()?.broadcast_matmul(&exact.t()?),
                tolerance,
            );
        }
        assert_near(
            ours.embedding(&ids)?,
            Theirs::from_arc(weight)?.embedding(&ids),
            1e-6,
        );
        for id in [37i64, -1] {
            assert!(ours.embedding(&Tensor::new(&[id], &Cpu)?).is_err());
        }
        let refusal = ours.forward(&drawn((2, 500), 0)).unwrap_err().to_string();
        assert!(
            refusal.contains("[2, 500]") && refusal.contains("512"),
            "{refusal}"
        );
    }
    let (xs, weight, bias) = (drawn((3, 40), 0), drawn((7, 40), 1), drawn(7, 2));
    let got = by("linear: builtin", || ops::linear(&xs, &weight, Some(&bias)));
    assert_near(
        got,
        candle_nn::Linear::new(weight, Some(bias)).forward(&xs),
        1e-6,
    );
    Ok(())
}

#[test]
fn candle_keeps_what_dlkern_cannot_do() -> Result<()> {
    let wide = drawn((2, 8), 0).to_dtype(DType::F64)?;
    let got = by("candle's own, since an input is F64", || {
        ops::softmax_last_dim(&wide)
    });
    assert_near(got, candle_nn::ops::softmax_last_dim(&wide), 0.0);

    let (q, kv) = (drawn((1, 3, 2, 8), 0), drawn((1, 7, 2, 8), 1));
    for (offset, alibi) in [(2, None), (4, Some(8.0))] {
        let mask = AttnMask::causal_with_offset(offset);
        let got = by("candle's own", || {
            flash_attn::<f32>(&q, &kv, &kv, 0.3, mask.clone(), alibi, None)
        });
        assert_near(
            got,
            candle_nn::attention::flash_attn::<f32>(&q, &kv, &kv, 0.3, mask, alibi, None),
            0.0,
        );
    }

    let (x, weight) = (Var::from_tensor(&drawn((2, 8), 0))?, drawn((4, 8), 1));
    let ours = by("needs a gradient", || {
        ops::softmax(
            &ops::swiglu(&ops::silu(&ops::linear(&x, &weight, None)?)?)?,
            1,
        )
    });
    let theirs = candle_nn::ops::softmax(
        &candle_nn::ops::swiglu(&x.matmul(&weight.t()?)?.silu()?)?,
        1,
    )?;
    let [ours, theirs] = [ours, theirs].map(|y| {
        y.sqr()
            .unwrap()
            .backward()
            .unwrap()
            .get(&x)
            .unwrap()
            .clone()
    });
    assert_near(ours, Ok(theirs), 1e-6);
    Ok(())
}
