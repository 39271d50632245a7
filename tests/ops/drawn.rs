//! Products and attention at sizes that nobody chose, drawn from a fixed seed.

use dlkern::{DType, Quant};
use fastrand::Rng;

use crate::attention::{self, CACHES, CAUSAL};
use crate::harness::{Data, FLOATS, too_large};
use crate::reference::Attend;
use crate::{matmul, quant};

const DRAWS: u64 = 40;

fn draws() -> impl Iterator<Item = Rng> {
    (0..if too_large() { 0 } else { DRAWS }).map(Rng::with_seed)
}

/// From 1 to `most`, evenly in the logarithm, since most special cases are among small sizes.
fn size(rng: &mut Rng, most: usize) -> usize {
    ((most + 1) as f64).powf(rng.f64()) as usize
}

fn float(rng: &mut Rng) -> DType {
    rng.choice(FLOATS).unwrap()
}

#[test]
fn large_sample_of_float_products() {
    for mut rng in draws() {
        let [m, k, n] = [70, 700, 150].map(|most| size(&mut rng, most));
        matmul::check_product(float(&mut rng), &[m, k], &[k, n]);
        matmul::check_unrounded(float(&mut rng), float(&mut rng), &[m], [k, n]);
    }
}

#[test]
fn large_sample_of_quantised_products() {
    for mut rng in draws() {
        let format = rng.choice(Quant::ALL).unwrap();
        let [m, k, n] = [40, 1200, 100].map(|most| size(&mut rng, most));
        let k = k.next_multiple_of(format.block_len());
        quant::check_exact_product(format, float(&mut rng), [m, k, n]);
    }
}

#[test]
fn large_sample_of_attention() {
    for mut rng in draws() {
        let [batch, group, heads, queries, keys, dim, v_dim] =
            [2, 5, 3, 40, 300, 100, 100].map(|most| size(&mut rng, most));
        let k = rng.choice(CACHES).unwrap();
        let v = rng.choice([k, k, k, DType::F16]).unwrap();
        let q = if k.is_float() && rng.bool() {
            k
        } else {
            float(&mut rng)
        };
        let (dim, v_dim) = (
            dim.next_multiple_of(k.block_len()),
            v_dim.next_multiple_of(v.block_len()),
        );
        let sizes = [batch, group * heads, heads, queries, keys, dim, v_dim];
        let mask = (rng.u8(..3) == 0)
            .then(|| Data::draw(DType::Bool, &[queries, keys], |rng| rng.bool().into()));
        let causal = rng.bool();
        let options = Attend {
            causal,
            window: (causal && rng.bool()).then(|| size(&mut rng, keys)),
            ..CAUSAL
        };
        attention::check(
            &attention::operands([q, k, v], sizes),
            mask.as_ref(),
            options,
        );
    }
}
