//! In place of the functions of [`candle_nn::rotary_emb`] with the same names.
//!
//! `cos` and `sin` are `[T, D/2]` or `[B, T, D/2]`, of which the first `S` rows are used. Nothing
//! has to be contiguous.

use candle_core::{D, Result, Tensor, bail};
use dlkern::ops::{self, Rope};
use dlkern::{View, ViewMut};

use crate::bridge::{apply, takes};

/// Turns element `i` of `xs [B, H, S, D]` with element `i + D/2`.
pub fn rope(xs: &Tensor, cos: &Tensor, sin: &Tensor) -> Result<Tensor> {
    if !takes("rope", &[xs, cos, sin]) {
        return candle_nn::rotary_emb::rope(xs, cos, sin);
    }
    rotate([xs, cos, sin], 2, false)
}

/// Turns element `2i` of `xs [B, H, S, D]` with element `2i + 1`.
pub fn rope_i(xs: &Tensor, cos: &Tensor, sin: &Tensor) -> Result<Tensor> {
    if !takes("rope", &[xs, cos, sin]) {
        return candle_nn::rotary_emb::rope_i(xs, cos, sin);
    }
    rotate([xs, cos, sin], 2, true)
}

/// Like [`rope`], for `xs [B, S, H, D]`.
pub fn rope_thd(xs: &Tensor, cos: &Tensor, sin: &Tensor) -> Result<Tensor> {
    if !takes("rope", &[xs, cos, sin]) {
        return candle_nn::rotary_emb::rope_thd(xs, cos, sin);
    }
    rotate([xs, cos, sin], 1, false)
}

fn rotate(
    inputs @ [xs, cos, sin]: [&Tensor; 3],
    token_axis: isize,
    interleaved: bool,
) -> Result<Tensor> {
    let (batch, .., dim) = xs.dims4()?;
    for table in [cos, sin] {
        // dlkern would take a narrower table, and leave the rest of each row unturned.
        if 2 * table.dim(D::Minus1)? != dim || (table.rank() == 3 && table.dim(0)? != batch) {
            bail!(
                "rope: a table {:?} does not fit {:?}",
                table.shape(),
                xs.shape()
            );
        }
    }
    apply(inputs, xs.dtype(), xs.dims(), |cpu, [xs, cos, sin], out| {
        let (xs, mut out) = (xs.transpose(token_axis, 2)?, out.transpose(token_axis, 2)?);
        let tokens = xs.shape()[2];
        let (cos, sin) = (cos.narrow(-2, 0..tokens)?, sin.narrow(-2, 0..tokens)?);
        let turn = |xs: View<'_>, cos: View<'_>, sin: View<'_>, out: ViewMut<'_>| {
            ops::rope(cpu, xs, Rope::new(cos, sin).interleaved(interleaved), out).map(drop)
        };
        if cos.shape().len() == 2 && sin.shape().len() == 2 {
            return turn(xs, cos, sin, out);
        }
        let each = [batch, tokens, dim / 2];
        let (cos, sin) = (cos.broadcast(&each)?, sin.broadcast(&each)?);
        if tokens == 1 {
            // A decoding batch is one call, with its sequences in the place of tokens.
            return turn(
                xs.transpose(0, 2)?,
                cos.select(1, 0)?,
                sin.select(1, 0)?,
                out.transpose(0, 2)?,
            );
        }
        (0..batch).try_for_each(|n| {
            let out = out.view_mut().narrow(0, n..n + 1)?;
            turn(
                xs.narrow(0, n..n + 1)?,
                cos.select(0, n)?,
                sin.select(0, n)?,
                out,
            )
        })
    })
}
