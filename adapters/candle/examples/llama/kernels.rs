//! The functions that are swapped.

use std::sync::Arc;

use candle_core::quantized::QTensor;
use candle_core::{Device::Cpu, Module, Result, Tensor};
use candle_nn::attention::AttnMask;

pub type Linear = Box<dyn Module>;

#[derive(Clone, Copy)]
pub struct Kernels {
    pub name: &'static str,
    pub linear: fn(Arc<QTensor>) -> Result<Linear>,
    pub rms_norm: fn(&Tensor, &Tensor, f32) -> Result<Tensor>,
    pub rope_i: fn(&Tensor, &Tensor, &Tensor) -> Result<Tensor>,
    pub silu_mul: fn(&Tensor, &Tensor) -> Result<Tensor>,
    /// Causal attention of `q [1, S, H, D]` over the cache, as `[1, H, S, D]`.
    pub attention: fn(&Tensor, &Tensor, &Tensor) -> Result<Tensor>,
    /// Where the cache has its tokens: before the heads (1) or after them (2).
    pub cache_axis: usize,
}

pub const DLKERN: Kernels = Kernels {
    name: "dlkern",
    linear: |weight| {
        Ok(Box::new(dlkern_candle::quantized::QMatMul::from_arc(
            weight,
        )?))
    },
    rms_norm: dlkern_candle::ops::rms_norm,
    rope_i: dlkern_candle::rotary_emb::rope_i,
    silu_mul: dlkern_candle::ops::silu_mul,
    attention: |q, k, v| {
        dlkern_candle::ops::sdpa(&q.transpose(1, 2)?, k, v, None, true, scale(q)?, 1.0)
    },
    cache_axis: 2,
};

pub const CANDLE_FLASH: Kernels = Kernels {
    name: "candle, flash_attn",
    linear: |weight| Ok(Box::new(candle_core::quantized::QMatMul::from_arc(weight)?)),
    rms_norm: candle_nn::ops::rms_norm,
    rope_i: candle_nn::rotary_emb::rope_i,
    silu_mul: |gate, up| gate.silu()? * up,
    attention: |q, k, v| {
        let mask = AttnMask::causal_with_offset(k.dim(1)? - q.dim(1)?);
        candle_nn::attention::flash_attn::<f32>(q, k, v, scale(q)?, mask, None, None)
    },
    cache_axis: 1,
};

pub const CANDLE_MATMUL: Kernels = Kernels {
    name: "candle, matmul",
    attention: by_matmul,
    cache_axis: 2,
    ..CANDLE_FLASH
};

fn scale(q: &Tensor) -> Result<f32> {
    Ok((q.dim(3)? as f32).sqrt().recip())
}

/// The queries that share a key head form one matrix, so the cache is neither repeated nor copied.
fn by_matmul(q: &Tensor, k: &Tensor, v: &Tensor) -> Result<Tensor> {
    let ((_, queries, heads, dim), (_, kv_heads, keys, _)) = (q.dims4()?, k.dims4()?);
    let grouped = (q * f64::from(scale(q)?))?
        .transpose(1, 2)?
        .reshape((1, kv_heads, (), dim))?;
    let mut scores = grouped.matmul(&k.t()?)?.reshape((heads, queries, keys))?;
    if queries > 1 {
        let is_ahead = |place| place % keys > keys - queries + place / keys;
        let mask = (0..queries * keys).map(|place| {
            if is_ahead(place) {
                f32::NEG_INFINITY
            } else {
                0.0
            }
        });
        scores = scores.broadcast_add(&Tensor::from_iter(mask, &Cpu)?.reshape((queries, keys))?)?;
    }
    let weights = candle_nn::ops::softmax_last_dim(&scores)?.reshape((1, kv_heads, (), keys))?;
    weights.matmul(v)?.reshape((1, heads, queries, dim))
}
