//! Moving matrices into and out of [`Strips`].

use super::tile::{Strips, Word, Words};
use crate::backend::cpu::isa::Features;
use crate::backend::cpu::rows::{Kind, Rows, Span, each_span};
use crate::backend::cpu::simd::{LANES, Simd, VECTOR, WIDE, Wide, on_bf16, on_isa, prefetch};

/// Up to sixteen rows of one dtype and step, which need not be evenly spaced.
#[derive(Clone, Copy)]
pub struct Lanes {
    like: Rows,
    starts: [*mut u8; LANES],
    count: usize,
}

impl Lanes {
    /// `row(i)` for each `i` below `count` and sixteen. `count` is not zero.
    #[inline]
    pub fn new(count: usize, row: impl Fn(usize) -> Rows) -> Self {
        let count = count.min(LANES);
        Self {
            like: row(0),
            starts: std::array::from_fn(|lane| row(lane.min(count - 1)).start),
            count,
        }
    }

    #[inline(always)]
    fn row(&self, lane: usize) -> Rows {
        Rows {
            start: self.starts[lane],
            ..self.like
        }
    }
}

/// A span of a row as words: one vector of pairs, or two of f32.
#[inline(always)]
pub(super) unsafe fn load_words<S: Simd>(word: Word, row: Rows, span: Span) -> [S; 2] {
    // SAFETY: the span lies within the row.
    unsafe {
        match (word, row.kind) {
            (Word::F32, _) => row.load::<S>(span).0,
            (Word::Bf16Pair, Kind::BF16) => [
                S::load_part(row.start.wrapping_add(2 * span.at), 2 * span.len),
                S::zero(),
            ],
            (Word::Bf16Pair, _) => [
                S::high_halves(row.load::<S>(span).round_bf16().0),
                S::zero(),
            ],
        }
    }
}

/// Transposes `len` values of each row into one strip, which has room for whole spans. Missing
/// lanes repeat the last row.
pub unsafe fn pack_rows(features: Features, word: Word, to: *mut u8, from: &Lanes, len: usize) {
    // SAFETY: the caller's promise; `staged` is a matrix of 16 rows and 32 words.
    unsafe {
        on_isa!(features, |S| {
            let mut staged = [[S::zero(); 2]; LANES];
            each_span!(len, |span| {
                for lane in 0..LANES {
                    prefetch(
                        from.row(lane)
                            .start
                            .wrapping_add(from.like.dtype.block_bytes() * (span.at + 2 * WIDE)),
                    );
                    staged[lane] = load_words(word, from.row(lane), span);
                }
                let to = to.add(word.steps(span.at) * VECTOR);
                for quad in 0..word.steps(span.len).div_ceil(4) {
                    let columns =
                        S::load_columns(staged.as_ptr().cast::<u8>().add(16 * quad), 2 * VECTOR);
                    for i in 0..4 {
                        columns[i].store(to.add((4 * quad + i) * VECTOR));
                    }
                }
            });
        });
    }
}

/// Copies `len` rows of `width` columns, each column to a lane. `to` has room for whole spans, and
/// `step_bytes` leads from one step to the next within it.
unsafe fn pack_columns(
    features: Features,
    word: Word,
    to: Strips,
    step_bytes: usize,
    from: Rows,
    len: usize,
    width: usize,
) {
    #[inline(always)]
    unsafe fn pack<S: Simd, const PAIRS: bool>(
        to: Strips,
        step_bytes: usize,
        from: Rows,
        len: usize,
        width: usize,
    ) {
        let per_word = 1 + usize::from(PAIRS);
        for step in 0..len.div_ceil(per_word) {
            let first = from.row(step * per_word);
            // SAFETY: only rows below `len` are read.
            each_span!(width, |span| unsafe {
                let mut words = first.load::<S>(span).0;
                prefetch(first.row(8).column(span.at).start);
                prefetch(
                    first
                        .row(8 + usize::from(PAIRS))
                        .column(span.at + LANES)
                        .start,
                );
                if PAIRS {
                    let second = if 2 * step + 1 < len {
                        first.row(1).load::<S>(span)
                    } else {
                        Wide::splat(0.0)
                    };
                    words = [
                        words[0].pair_bf16(second.0[0]),
                        words[1].pair_bf16(second.0[1]),
                    ];
                }
                words[0].store(to.at(span.at / LANES, 0).add(step * step_bytes));
                words[1].store(to.at(span.at / LANES + 1, 0).add(step * step_bytes));
            });
        }
    }
    // SAFETY: the caller's promise.
    unsafe {
        match word {
            Word::F32 => on_isa!(features, |S| pack::<S, false>(
                to, step_bytes, from, len, width
            )),
            Word::Bf16Pair => on_bf16!(features, |S| pack::<S, true>(
                to, step_bytes, from, len, width
            )),
        }
    }
}

/// Packs `len` values of `count` rows, each row to a lane. `to` has room for whole spans both ways.
pub unsafe fn pack_lanes(
    features: Features,
    word: Word,
    to: Strips,
    from: Rows,
    count: usize,
    len: usize,
) {
    // SAFETY: the caller's promise.
    unsafe {
        if !from.is_dense() && from.transposed().is_dense() {
            return pack_columns(features, word, to, VECTOR, from.transposed(), len, count);
        }
        for first in (0..count).step_by(LANES) {
            pack_rows(
                features,
                word,
                to.at(first / LANES, 0),
                &Lanes::new(count - first, |lane| from.row(first + lane)),
                len,
            );
        }
    }
}

/// Splits each strip into two of eight rows, so that fewer lanes stay empty: a row takes two lanes,
/// and two steps become one. `to` has room for twice as many strips.
pub unsafe fn fold(features: Features, to: Strips, from: Strips, strips: usize, steps: usize) {
    // SAFETY: where the number of steps is odd, `from` has one more of zeros.
    unsafe {
        on_isa!(features, |S| for strip in 0..strips {
            for pair in 0..steps.div_ceil(2) {
                let [low, high] = S::zip([
                    S::load(from.at(strip, 2 * pair)),
                    S::load(from.at(strip, 2 * pair + 1)),
                ]);
                low.store(to.at(2 * strip, pair));
                high.store(to.at(2 * strip + 1, pair));
            }
        });
    }
}

/// Turns the product of `folded` strips into plain ones, by adding the two halves of each sum.
pub unsafe fn unfold(features: Features, sums: Strips, folded: usize, rows: usize) {
    // SAFETY: each strip has these rows, and is read before it is written.
    unsafe {
        on_isa!(features, |S| for strip in 0..folded.div_ceil(2) {
            let (low, high) = (2 * strip, (2 * strip + 1).min(folded - 1));
            for row in 0..rows {
                let [even, odd] =
                    S::unzip([S::load(sums.at(low, row)), S::load(sums.at(high, row))]);
                even.add(odd).store(sums.at(strip, row));
            }
        });
    }
}

/// The bytes of one row of words with `len` values. An odd count of vectors spreads the rows over
/// the cache's sets.
pub fn staged_row_bytes(len: usize) -> usize {
    Strips::strip_bytes(len.next_multiple_of(WIDE) / LANES)
}

/// The scratch space that [`broadcast_operand`] needs.
pub fn staging_bytes(rows: usize, len: usize) -> usize {
    (rows * staged_row_bytes(len)).max(len * staged_row_bytes(rows))
}

/// `rows` rows of `len` values as words: where they lie if they are words already, else in `staging`.
pub unsafe fn broadcast_operand(
    features: Features,
    word: Word,
    x: Rows,
    rows: usize,
    len: usize,
    staging: *mut u8,
) -> Words {
    if x.is_dense() && x.dtype == word.dtype() && (word == Word::F32 || len.is_multiple_of(2)) {
        return Words {
            start: x.start,
            row_bytes: x.row_bytes,
            step_bytes: 4,
        };
    }
    // SAFETY: `staging` has `staging_bytes(rows, len)`.
    unsafe {
        if !x.is_dense() && x.transposed().is_dense() {
            let step_bytes = staged_row_bytes(rows);
            pack_columns(
                features,
                word,
                Strips {
                    start: staging,
                    strip_bytes: VECTOR,
                },
                step_bytes,
                x.transposed(),
                len,
                rows,
            );
            return Words {
                start: staging,
                row_bytes: 4,
                step_bytes,
            };
        }
        stage_rows(features, word, x, rows, len, staging)
    }
}

/// Converts rows to words, each row padded with zeros to whole spans.
pub unsafe fn stage_rows(
    features: Features,
    word: Word,
    x: Rows,
    rows: usize,
    len: usize,
    to: *mut u8,
) -> Words {
    let row_bytes = staged_row_bytes(len);
    // SAFETY: `to` has `rows` rows of `row_bytes`.
    unsafe {
        on_isa!(features, |S| for row in 0..rows {
            each_span!(len, |span| {
                prefetch(
                    x.row(row + 4)
                        .start
                        .wrapping_add(x.dtype.block_bytes() * span.at),
                );
                let (words, to) = (
                    load_words::<S>(word, x.row(row), span),
                    to.add(row * row_bytes + 4 * word.steps(span.at)),
                );
                words[0].store(to);
                if word == Word::F32 {
                    words[1].store(to.add(VECTOR));
                }
            });
        });
    }
    Words {
        start: to,
        row_bytes,
        step_bytes: 4,
    }
}

/// Writes `rows` rows of `width` lanes to `out`, plus `bias`. The last strip is initialised whole.
pub unsafe fn store_rows(
    features: Features,
    out: Rows,
    from: Strips,
    rows: usize,
    width: usize,
    bias: Option<Rows>,
) {
    // SAFETY: the caller's promise. A second strip is only read where the span reaches it.
    unsafe {
        on_isa!(features, |S| for row in 0..rows {
            each_span!(width, |span| {
                let strip = span.at / LANES;
                let sums = Wide([
                    S::load(from.at(strip, row)),
                    S::load(from.at(strip + usize::from(span.len > LANES), row)),
                ]);
                out.row(row).store(
                    span,
                    if let Some(bias) = bias {
                        sums + bias.row(row).load(span)
                    } else {
                        sums
                    },
                );
            });
        });
    }
}

/// Writes each lane of a strip with `len` rows to a row of `out`, times its factor, plus `bias`.
/// The strip is initialised up to a multiple of sixteen rows.
pub unsafe fn store_lanes(
    features: Features,
    out: &Lanes,
    strip: *const u8,
    len: usize,
    factors: &[f32; LANES],
    bias: Option<Rows>,
) {
    // SAFETY: the caller's promise.
    unsafe {
        on_isa!(features, |S| for first in (0..out.count).step_by(4) {
            each_span!(len, |span| {
                let low = strip.add(span.at * VECTOR + 4 * first);
                let high = low.add(usize::from(span.len > LANES) * LANES * VECTOR);
                let (low, high) = (S::load_columns(low, VECTOR), S::load_columns(high, VECTOR));
                for i in 0..4 {
                    let lane = first + i;
                    if lane < out.count {
                        let sums = Wide([low[i], high[i]]) * factors[lane];
                        out.row(lane).store(
                            span,
                            if let Some(bias) = bias {
                                sums + bias.row(lane).load(span)
                            } else {
                                sums
                            },
                        );
                    }
                }
            });
        });
    }
}
