//! In place of [`candle_nn::attention`].

use candle_core::{DType, Result, Tensor, WithDType};
#[doc(no_inline)]
pub use candle_nn::attention::AttnMask;
use dlkern::ops::{self, Attention};

use crate::bridge::{apply, leave, takes};

/// Attention of `q [B, Sq, Hq, D]` over `k` and `v [B, Skv, Hkv, D]`, as `[B, Hq, Sq, D]`.
///
/// As in candle, a single sequence's result is f32 and a batch's has `q`'s dtype. The inputs may have
/// any strides, so a cache need not be made contiguous.
///
/// candle's own function runs for ALiBi (`max_bias`), for a mask tensor that is not one `[Sq, Skv]`,
/// and for a causal offset that does not put the last query on the last key.
pub fn flash_attn<T: WithDType + num_traits::Float>(
    q: &Tensor,
    k: &Tensor,
    v: &Tensor,
    softmax_scale: f32,
    attn_mask: AttnMask,
    max_bias: Option<f32>,
    softcap: Option<f32>,
) -> Result<Tensor> {
    let ((batch, queries, heads, _), (_, keys, _, dim)) = (q.dims4()?, v.dims4()?);
    let unfit = match &attn_mask {
        _ if max_bias.is_some_and(|bias| bias != 0.0) => Some("dlkern has no ALiBi"),
        AttnMask::Causal { kv_offset } if keys.checked_sub(queries) != Some(*kv_offset) => {
            Some("the last query is not the last key")
        }
        AttnMask::Mask(mask) if mask.elem_count() != queries * keys => {
            Some("the mask is not one matrix")
        }
        _ => None,
    };
    if unfit.inspect(|why| leave("attention", why)).is_some() || !takes("attention", &[q, k, v]) {
        return candle_nn::attention::flash_attn::<T>(
            q,
            k,
            v,
            softmax_scale,
            attn_mask,
            max_bias,
            softcap,
        );
    }

    let q = &q.to_dtype(if batch == 1 { DType::F32 } else { q.dtype() })?;
    let mask = match &attn_mask {
        AttnMask::Mask(mask) => &mask.reshape((queries, keys))?,
        _ => q,
    };
    apply(
        [q, k, v, mask],
        q.dtype(),
        &[batch, heads, queries, dim],
        |cpu, [q, k, v, mask], out| {
            let options = match attn_mask {
                AttnMask::None => Attention::default(),
                AttnMask::Causal { .. } => Attention::causal(),
                AttnMask::Mask(_) => Attention::default().mask(mask),
            };
            let options = options
                .scale(softmax_scale)
                .softcap(softcap.filter(|&cap| cap != 0.0));
            let [q, k, v] = [q.transpose(1, 2)?, k.transpose(1, 2)?, v.transpose(1, 2)?];
            ops::attention(cpu, q, k, v, options, out)
        },
    )
}
