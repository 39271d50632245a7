//! RMS and layer normalisation.

use super::Cpu;
use super::reduce::sum_of;
use super::rows::{Rows, each_span, favouring_f32};
use super::simd::{Simd, Wide, on_isa};
use crate::Result;
use crate::backend::{Args, Norm};

#[derive(Clone, Copy)]
struct Affine {
    eps: f32,
    weight: Rows,
    bias: Option<Rows>,
}

impl Cpu {
    pub(super) unsafe fn norm(&self, kind: Norm, eps: f32, args: Args<'_>) -> Result<()> {
        let affine = Affine {
            eps,
            weight: Rows::of(&args[2], 0),
            bias: args.get(3).map(|bias| Rows::of(bias, 0)),
        };
        // SAFETY: all are floats of one shape, and the affine terms have its last axis.
        unsafe {
            let normalise = |out: &Rows, a: &Rows, count, len| {
                on_isa!(self.features, |S| for row in 0..count {
                    let (out, a, weight) = (out.row(row), a.row(row), affine.weight);
                    favouring_f32!(
                        S,
                        [out, a, weight],
                        match kind {
                            Norm::Rms => normalise::<S>(
                                Affine {
                                    weight,
                                    bias: None,
                                    ..affine
                                },
                                0.0,
                                out,
                                a,
                                len
                            ),
                            Norm::Layer => normalise::<S>(
                                Affine { weight, ..affine },
                                mean::<S>(a, len),
                                out,
                                a,
                                len
                            ),
                        }
                    );
                });
            };
            let (Some(residual), Some(sum)) = (args.get(4), args.get(5)) else {
                return self.with_adjacent_rows([&args[0], &args[1]], |operands| {
                    self.map_rows(operands, 8, &|[out, a], count, len| {
                        normalise(out, a, count, len);
                        Ok(())
                    })
                });
            };
            self.with_adjacent_rows([sum, &args[1], residual], |[sum, a, residual]| {
                self.map_rows(
                    [&args[0], a, residual, sum],
                    12,
                    &|[out, a, residual, sum], count, len| {
                        for row in 0..count {
                            on_isa!(self.features, |S| add::<S>(
                                sum.row(row),
                                a.row(row),
                                residual.row(row),
                                len
                            ));
                            normalise(&out.row(row), &sum.row(row), 1, len);
                        }
                        Ok(())
                    },
                )
            })
        }
    }
}

#[inline(always)]
unsafe fn mean<S: Simd>(a: Rows, len: usize) -> f32 {
    // SAFETY: `a` has `len` floats.
    unsafe { sum_of!(S, len, |span| a.load(span)) / len as f32 }
}

#[inline(always)]
unsafe fn add<S: Simd>(sum: Rows, a: Rows, residual: Rows, len: usize) {
    // SAFETY: all have `len` floats.
    each_span!(len, |span| unsafe {
        sum.store(span, a.load::<S>(span) + residual.load(span))
    });
}

#[inline(always)]
unsafe fn normalise<S: Simd>(
    Affine { eps, weight, bias }: Affine,
    mean: f32,
    out: Rows,
    a: Rows,
    len: usize,
) {
    // SAFETY: all have `len` floats.
    unsafe {
        let squares = sum_of!(S, len, |span| {
            let centred = (a.load::<S>(span) - mean).first(span.len, 0.0);
            centred * centred
        });
        let scale = Wide::<S>::splat((squares / len as f32 + eps).sqrt().recip());
        each_span!(len, |span| {
            a.row(1).prefetch(span);
            let scaled = (a.load(span) - mean) * scale * weight.load(span);
            out.store(
                span,
                if let Some(bias) = bias {
                    scaled + bias.load(span)
                } else {
                    scaled
                },
            );
        });
    }
}
