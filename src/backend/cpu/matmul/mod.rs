//! Float matrix products: how they are cut up for caches and threads.

pub(super) mod few;
pub(super) mod pack;
pub(super) mod tile;

use few::{Blend, Dots};
use pack::Lanes;
use tile::{Carry, Product, Strips, TILE_ROWS, Word};

use super::grid::Grid;
use super::memory::Scratch;
use super::rows::{Rows, each_span};
use super::simd::{LANES, WIDE, on_isa, prefetch_head};
use super::{Cpu, Isa};
use crate::Result;
use crate::backend::Operand;

/// The most rows that are ever multiplied without tiles.
const FEW: usize = 12;
/// What a thread aims to keep packed from one task to the next: its share of the last-level cache.
const PACKED_BYTES: usize = 2 << 20;

/// `out[j][i] = Σ y[j][l] * x[i][l] + bias[j][i]`, where `y` is the operand that gets packed.
#[derive(Clone, Copy)]
struct Problem {
    out: Rows,
    bias: Option<Rows>,
    x: Rows,
    y: Rows,
    x_rows: usize,
    y_rows: usize,
    len: usize,
    word: Word,
}

impl Problem {
    /// Up to how many rows of `y` it is faster to read `x` directly than to fill tiles in part.
    /// Tiles win sooner the less they must do to `x`, and with long rows.
    fn few(&self) -> usize {
        match (
            self.x.is_dense(),
            self.x.dtype == self.word.dtype() && self.len >= 1024,
        ) {
            (true, true) => 2,
            (true, false) => 4,
            (false, _) => FEW,
        }
    }
}

impl Cpu {
    pub(super) unsafe fn matmul(
        &self,
        out: &Operand,
        a: &Operand,
        b: &Operand,
        bias: Option<&Operand>,
    ) -> Result<()> {
        let (batch, &[m, n]) = out.shape().split_last_chunk().expect("a matrix");
        let (k, bias) = (
            a.shape()[batch.len() + 1],
            bias.map(|bias| Rows::of(bias, 0)),
        );
        let firsts = [out, a, b].map(|operand| Rows::of(operand, 0));
        let word = Word::best(self.features, b.dtype);
        let one = |cpu: &Cpu, starts: [Rows; 3]| {
            let [out, a, b] = std::array::from_fn(|i| Rows {
                start: starts[i].start,
                ..firsts[i]
            });
            // `b` as it usually comes to `matmul` packs without a transposition, which is worth more rows.
            let packs_b = if b.is_dense() || m <= FEW {
                n < m
            } else {
                n < 4 * m
            };
            let problem = match packs_b {
                false => Problem {
                    out,
                    bias,
                    x: b,
                    y: a,
                    x_rows: n,
                    y_rows: m,
                    len: k,
                    word,
                },
                true => Problem {
                    out: out.transposed(),
                    bias: bias.map(Rows::transposed),
                    x: a,
                    y: b,
                    x_rows: m,
                    y_rows: n,
                    len: k,
                    word,
                },
            };
            // SAFETY: the problem describes one matrix of each operand.
            unsafe {
                if problem.y_rows <= problem.few() || k == 0 {
                    cpu.few_rows(problem)
                } else {
                    cpu.tiled(problem)
                }
            }
        };
        if batch.is_empty() {
            return one(self, firsts);
        }

        let grid = Grid::new(firsts, batch, [out, a, b].map(Operand::strides));
        let cycles = 500 + (m.max(4) * n).saturating_mul(k) / 32;
        if grid.len() < 4 * self.thread_count && cycles > 100_000 {
            return (0..grid.len()).try_for_each(|index| one(self, grid.at(index)));
        }
        let alone = Cpu {
            features: self.features,
            threads: self.threads.clone(),
            thread_count: 1,
        };
        self.for_each(grid.len(), cycles, |mut range| {
            range.try_for_each(|index| one(&alone, grid.at(index)))
        })
    }

    unsafe fn few_rows(&self, problem: Problem) -> Result<()> {
        let Problem {
            x,
            x_rows,
            y_rows,
            len,
            ..
        } = problem;
        let by_dots = x.is_dense();
        // Only pairs that are there already are worth multiplying as pairs.
        let word = if by_dots && x.dtype == problem.word.dtype() {
            problem.word
        } else {
            Word::F32
        };

        // A blend reads across the rows of `x`, so it needs long pieces to read whole pages.
        let (unit, most) = if by_dots {
            (LANES, 256)
        } else {
            (
                x_rows
                    .div_ceil(self.thread_count)
                    .next_multiple_of(WIDE)
                    .min(1024),
                1024,
            )
        };
        let cycles = 20 + unit * len * (x.dtype.block_bytes() + y_rows / 2) / 16;
        self.spread(x_rows.div_ceil(unit), cycles, |claims| {
            let (_scratch, [staged, sums]) =
                Scratch::areas([y_rows * pack::staged_row_bytes(len), 4 * y_rows * most])?;
            let pieces = claims.flat_map(|units| {
                let end = x_rows.min(units.end * unit);
                (units.start * unit..end)
                    .step_by(most)
                    .map(move |first| (first, most.min(end - first)))
            });
            let mut pieces = pieces.peekable();
            if let Some((first, count)) = pieces.peek() {
                prefetch_head(x.row(*first).start, count * len * x.dtype.block_bytes());
            }
            // SAFETY: `y` has these sizes, and `staged` room for them.
            let few =
                unsafe { pack::stage_rows(self.features, word, problem.y, y_rows, len, staged) };
            let (few_floats, sums) = (
                Rows::floats(staged, few.row_bytes / 4),
                Rows::floats(sums, most),
            );
            for (first, count) in pieces {
                let matrix = x.row(first);
                // SAFETY: `matrix` has `count` rows from here, and `sums` room for their results.
                unsafe {
                    if by_dots {
                        Dots {
                            few,
                            few_rows: y_rows,
                            matrix,
                            rows: count,
                            len,
                            out: sums,
                        }
                        .run(self.features, word);
                    } else {
                        (0..y_rows).for_each(|row| {
                            sums.row(row)
                                .start
                                .write_bytes(0, 4 * count.next_multiple_of(WIDE))
                        });
                        let blend = Blend {
                            few: few_floats,
                            few_rows: y_rows,
                            matrix: matrix.transposed(),
                            rows: len,
                            width: count,
                            out: sums,
                        };
                        blend.run(self.features);
                    }
                    let (out, bias) = (
                        problem.out.column(first),
                        problem.bias.map(|bias| bias.column(first)),
                    );
                    on_isa!(self.features, |S| for row in 0..y_rows {
                        each_span!(count, |span| {
                            let sums = sums.row(row).load::<S>(span);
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
            Ok(())
        })
    }

    /// A task is a group of `y`'s rows, packed into lanes, by a block of `x`'s rows. It keeps a
    /// slice of each, and their sums, in the second-level cache.
    ///
    /// Each thread packs for itself. That costs as much as twenty rows of `x`, and less than it
    /// would to wait for the other threads and then read from their caches.
    unsafe fn tiled(&self, problem: Problem) -> Result<()> {
        let Problem {
            x,
            y,
            x_rows,
            y_rows,
            len,
            word,
            ..
        } = problem;
        // Processors without AVX-512 have half that cache or less.
        let (most_rows, most_steps) = if self.isa() == Isa::Avx512 {
            (192, 512)
        } else {
            (96, 256)
        };
        // Fewer lanes leave room for longer slices, unless the slice of `x` is copied too.
        let narrowness = if x.is_dense() {
            (128 / y_rows.next_multiple_of(LANES)).max(1)
        } else {
            1
        };
        let slice = even_pieces(
            len,
            most_steps * narrowness * 4 / word.dtype().block_bytes(),
            WIDE,
        );

        let strip_bytes = |len: usize| Strips::strip_bytes(word.steps(len.next_multiple_of(WIDE)));
        let most_lanes = (y_rows / self.thread_count)
            .min(PACKED_BYTES / strip_bytes(len) * LANES)
            .clamp(128, 256);
        let group = even_pieces(y_rows, most_lanes, LANES);
        let strips = group.div_ceil(WIDE) * 2;
        let folded = y_rows <= LANES / 2 && x.is_dense() && len.is_multiple_of(4);
        let keeps = strips * strip_bytes(len) <= 4 * PACKED_BYTES;
        let packed_bytes = strip_bytes(if keeps { len } else { slice });

        let groups = y_rows.div_ceil(group);
        let for_balance = if self.thread_count == 1 {
            x_rows
        } else {
            (x_rows * groups).div_ceil(4 * self.thread_count)
        };
        let block = even_pieces(
            x_rows,
            for_balance.clamp(2 * TILE_ROWS, most_rows),
            2 * TILE_ROWS,
        );
        let (blocks, sum_bytes) = (x_rows.div_ceil(block), Strips::strip_bytes(block));

        self.spread(
            groups * blocks,
            block * group * word.steps(len) / 32,
            |claims| {
                let (_scratch, [packed, sums, staging]) = Scratch::areas([
                    strips * packed_bytes,
                    strips * sum_bytes,
                    pack::staging_bytes(block, slice),
                ])?;
                let packed = Strips {
                    start: packed,
                    strip_bytes: packed_bytes,
                };
                let sums = Strips {
                    start: sums,
                    strip_bytes: sum_bytes,
                };
                let mut kept = None;
                for task in claims.flatten() {
                    let (lane, row) = (task / blocks * group, task % blocks * block);
                    let (rows, lanes) = (block.min(x_rows - row), group.min(y_rows - lane));
                    // SAFETY: the block, the group and each slice are clipped to the problem.
                    unsafe {
                        for start in (0..len).step_by(slice) {
                            let (len, packed) = (
                                slice.min(len - start),
                                packed.from(0, if keeps { word.steps(start) } else { 0 }),
                            );
                            if kept != Some(lane) {
                                pack::pack_lanes(
                                    self.features,
                                    word,
                                    packed,
                                    y.row(lane).column(start),
                                    lanes,
                                    len,
                                );
                                if folded {
                                    pack::fold(self.features, packed, word.steps(len));
                                }
                            }
                            let product = Product {
                                x: pack::broadcast_operand(
                                    self.features,
                                    word,
                                    x.row(row).column(start),
                                    rows,
                                    len,
                                    staging,
                                ),
                                y: packed,
                                out: sums,
                                rows,
                                strips: lanes.div_ceil(LANES),
                                steps: word.steps(len),
                                carry: if start == 0 {
                                    Carry::Dropped
                                } else {
                                    Carry::Added
                                },
                                folded,
                            };
                            product.run(self.features, word);
                        }
                        if folded {
                            pack::unfold(self.features, sums, rows);
                        }
                        let corner = |matrix: Rows| matrix.row(lane).column(row);
                        self.store(
                            corner(problem.out),
                            problem.bias.map(corner),
                            sums,
                            rows,
                            lanes,
                        );
                    }
                    kept = keeps.then_some(lane);
                }
                Ok(())
            },
        )
    }

    /// Writes `sums` to `out`, which has a row for each lane.
    unsafe fn store(&self, out: Rows, bias: Option<Rows>, sums: Strips, rows: usize, lanes: usize) {
        // SAFETY: the caller's promise.
        unsafe {
            if !out.is_dense() {
                return pack::store_rows(
                    self.features,
                    out.transposed(),
                    sums,
                    rows,
                    lanes,
                    bias.map(Rows::transposed),
                );
            }
            for first in (0..lanes).step_by(LANES) {
                let to = Lanes::new(lanes - first, |lane| out.row(first + lane));
                pack::store_lanes(
                    self.features,
                    &to,
                    sums.at(first / LANES, 0),
                    rows,
                    &[1.0; LANES],
                    bias.map(|bias| bias.row(first)),
                );
            }
        }
    }
}

/// The length, a multiple of `unit`, that cuts `len` into the fewest even pieces of about `most`.
pub(super) fn even_pieces(len: usize, most: usize, unit: usize) -> usize {
    len.div_ceil(len.div_ceil(most).max(1))
        .next_multiple_of(unit)
}
