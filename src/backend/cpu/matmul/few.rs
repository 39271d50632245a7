//! Products of a few rows with a large matrix, which is read once, in the order of its memory.

use super::pack::load_words;
use super::tile::{Word, Words, multiply_add};
use crate::backend::cpu::isa::Features;
use crate::backend::cpu::rows::{Kind, Rows, each_span};
use crate::backend::cpu::simd::{Simd, VECTOR, WIDE, Wide, on_bf16, on_isa, prefetch};

/// How far ahead of its reads a kernel asks for memory. The processor's own prefetcher stops at
/// each page, and mapped files have small pages.
const AHEAD_BYTES: usize = 8192;

/// `out[i][j] = Σ few[i][l] * matrix[j][l]`
#[derive(Clone, Copy)]
pub struct Dots {
    /// From `stage_rows`.
    pub few: Words,
    pub few_rows: usize,
    /// Dense; bf16 where the words are pairs.
    pub matrix: Rows,
    pub rows: usize,
    pub len: usize,
    /// f32, with room for a multiple of four in each row.
    pub out: Rows,
}

impl Dots {
    /// # Safety
    /// The matrices must be as the fields describe them.
    pub unsafe fn run(&self, features: Features, word: Word) {
        // SAFETY: the caller's promise. Each arm states the kind, which leaves one branch of its loads.
        unsafe {
            match (word, self.matrix.kind) {
                (Word::Bf16Pair, _) => on_bf16!(features, |S| self.by_tiles::<S, true>(Kind::BF16)),
                (_, Kind::F32) => on_isa!(features, |S| self.by_tiles::<S, false>(Kind::F32)),
                (_, Kind::BF16) => on_isa!(features, |S| self.by_tiles::<S, false>(Kind::BF16)),
                _ => on_isa!(features, |S| self.by_tiles::<S, false>(Kind::F16)),
            }
        }
    }

    #[inline(always)]
    unsafe fn by_tiles<S: Simd, const PAIRS: bool>(mut self, kind: Kind) {
        self.matrix.kind = kind;
        let ahead = AHEAD_BYTES
            .div_ceil(self.matrix.row_bytes.max(1))
            .next_multiple_of(4)
            * self.matrix.row_bytes;
        for first in (0..self.rows).step_by(4) {
            let mut done = 0;
            while done < self.few_rows {
                // SAFETY: no tile is taller than the rows that are left, but for a last one that repeats.
                done += unsafe {
                    match self.few_rows - done {
                        2.. if S::ROOMY => self.tile::<S, PAIRS, 4>(first, done, ahead),
                        _ => self.tile::<S, PAIRS, 1>(first, done, ahead),
                    }
                };
            }
        }
    }

    /// Four rows of the matrix by `FEW` rows. Rows past an end repeat the last.
    #[inline(always)]
    unsafe fn tile<S: Simd, const PAIRS: bool, const FEW: usize>(
        self,
        first: usize,
        first_few: usize,
        ahead: usize,
    ) -> usize {
        let (word, size) = (
            if PAIRS { Word::Bf16Pair } else { Word::F32 },
            if self.matrix.kind == Kind::F32 { 4 } else { 2 },
        );
        let (mut rows, mut few, mut next) = ([self.matrix; 4], [self.few.start; FEW], [0; 4]);
        let passes = self.few_rows.div_ceil(if S::ROOMY { 4 } else { 1 }).min(4);
        for j in 0..4 {
            // Each pass over these rows asks for its share of the next, so that memory never rests.
            next[j] =
                if [0, 0, j & 1, j.min(2), j][passes] == first_few / if S::ROOMY { 4 } else { 1 } {
                    ahead
                } else {
                    0
                };
            rows[j] = self.matrix.row((first + j).min(self.rows - 1));
        }
        for i in 0..FEW {
            few[i] = self
                .few
                .start
                .wrapping_add((first_few + i).min(self.few_rows - 1) * self.few.row_bytes);
        }
        let mut sums = [[S::zero(); 4]; FEW];
        // SAFETY: all rows have `len` values, and the staged ones zeros up to a whole span.
        unsafe {
            each_span!(self.len, |span| for j in 0..4 {
                for line in 0..size * WIDE / VECTOR {
                    prefetch(
                        rows[j]
                            .start
                            .wrapping_add(size * span.at + line * VECTOR + next[j]),
                    );
                }
                let words = load_words::<S>(word, rows[j], span);
                for half in 0..if PAIRS { 1 } else { 2 } {
                    for i in 0..FEW {
                        let other = S::load(few[i].add(4 * word.steps(span.at) + half * VECTOR));
                        sums[i][j] = multiply_add::<S, PAIRS>(sums[i][j], words[half], other);
                    }
                }
            });
            for i in 0..FEW {
                if first_few + i < self.few_rows {
                    self.out
                        .row(first_few + i)
                        .start
                        .add(4 * first)
                        .cast::<[f32; 4]>()
                        .write(S::sums(sums[i]));
                }
            }
        }
        FEW
    }
}

/// `out[i][j] += Σ few[i][l] * matrix[l][j]`
#[derive(Clone, Copy)]
pub struct Blend {
    /// Adjacent f32.
    pub few: Rows,
    pub few_rows: usize,
    pub matrix: Rows,
    pub rows: usize,
    pub width: usize,
    /// f32, with room for whole spans in each row.
    pub out: Rows,
}

impl Blend {
    /// # Safety
    /// The matrices must be as the fields describe them.
    pub unsafe fn run(&self, features: Features) {
        // SAFETY: the caller's promise.
        unsafe { on_isa!(features, |S| self.by_tiles::<S>()) }
    }

    #[inline(always)]
    unsafe fn by_tiles<S: Simd>(self) {
        // A band of rows is read side by side, while a later one is asked for.
        let height = (AHEAD_BYTES / 2 / self.matrix.row_bytes.max(1)).clamp(8, 128);
        for first in (0..self.rows).step_by(height) {
            let (band, mut done) = (first..self.rows.min(first + height), 0);
            while done < self.few_rows {
                // SAFETY: as for `Dots`.
                done += unsafe {
                    match self.few_rows - done {
                        2.. if S::ROOMY => self.tile::<S, 4>(band.start, band.len(), done),
                        2.. => self.tile::<S, 2>(band.start, band.len(), done),
                        _ => self.tile::<S, 1>(band.start, band.len(), done),
                    }
                };
            }
        }
    }

    #[inline(always)]
    unsafe fn tile<S: Simd, const FEW: usize>(
        self,
        first: usize,
        rows: usize,
        first_few: usize,
    ) -> usize {
        let (matrix, size) = (self.matrix.row(first), self.matrix.dtype.block_bytes());
        let mut few = [self.few.start.cast::<f32>(); FEW];
        for i in 0..FEW {
            few[i] = self
                .few
                .row((first_few + i).min(self.few_rows - 1))
                .start
                .cast::<f32>()
                .wrapping_add(first);
        }
        // SAFETY: the band lies within the matrix, and `out` has whole spans.
        each_span!(self.width, |span| unsafe {
            let mut sums = [Wide::<S>::splat(0.0); FEW];
            for l in 0..rows {
                let next = matrix.row(l + 2 * rows).start.wrapping_add(size * span.at);
                prefetch(next);
                if matrix.kind == Kind::F32 {
                    prefetch(next.wrapping_add(VECTOR));
                }
                let values = matrix.row(l).load::<S>(span);
                for i in 0..FEW {
                    sums[i] = values.mul_add(few[i].add(l).read(), sums[i]);
                }
            }
            for i in 0..FEW {
                if first_few + i < self.few_rows {
                    let to = self.out.row(first_few + i).start.cast::<f32>().add(span.at);
                    (Wide::<S>::load(to) + sums[i]).store(to);
                }
            }
        });
        FEW
    }
}
