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
use super::simd::{LANES, VECTOR, WIDE, on_isa};
use super::{Cpu, Isa};
use crate::Result;
use crate::backend::Operand;

/// Up to this many rows, dot products beat tiles whose lanes would be half empty.
const FEW: usize = 8;
/// The most that is packed at once, in bytes.
const PACKED_BYTES: usize = 8 << 20;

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
                if problem.y_rows <= FEW || k == 0 {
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
        let cycles = 500 + (m.max(FEW) * n).saturating_mul(k) / 32;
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
        let staged = Scratch::new(y_rows * pack::staged_row_bytes(len))?;
        // SAFETY: `y` has these sizes, and `staged` room for them.
        let few = unsafe {
            pack::stage_rows(self.features, word, problem.y, y_rows, len, staged.start())
        };
        let few_floats = Rows::floats(staged.start(), few.row_bytes / 4);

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
        self.for_each(x_rows.div_ceil(unit), cycles, |units| {
            let scratch = Scratch::new(4 * y_rows * most)?;
            let sums = Rows::floats(scratch.start(), most);
            let end = x_rows.min(units.end * unit);
            for first in (units.start * unit..end).step_by(most) {
                let (matrix, count) = (x.row(first), most.min(end - first));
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

    unsafe fn tiled(&self, problem: Problem) -> Result<()> {
        let Problem {
            y_rows, len, word, ..
        } = problem;
        let strip_bytes = Strips::strip_bytes(word.steps(len.next_multiple_of(WIDE)));
        let chunk = even_pieces(
            y_rows,
            (PACKED_BYTES / strip_bytes * LANES).max(256),
            4 * LANES,
        );
        let packed = Scratch::new(chunk.min(y_rows).div_ceil(WIDE) * 2 * strip_bytes)?;
        let packed = Strips {
            start: packed.start(),
            strip_bytes,
        };
        (0..y_rows).step_by(chunk).try_for_each(|first| {
            let part = Problem {
                out: problem.out.row(first),
                bias: problem.bias.map(|bias| bias.row(first)),
                y: problem.y.row(first),
                y_rows: chunk.min(y_rows - first),
                ..problem
            };
            // SAFETY: `packed` has room for the chunk.
            unsafe {
                self.pack(part, packed)
                    .and_then(|()| self.multiply(part, packed))
            }
        })
    }

    unsafe fn pack(
        &self,
        Problem {
            y,
            y_rows,
            len,
            word,
            ..
        }: Problem,
        to: Strips,
    ) -> Result<()> {
        // Tasks follow the source's memory: long pieces of a few rows, or short pieces of many.
        let by_columns = !y.is_dense() && y.transposed().is_dense();
        let (lanes, piece) = if by_columns {
            (32 * LANES, 2 * WIDE)
        } else {
            (LANES, 32 * WIDE)
        };
        let pieces = len.div_ceil(piece);
        self.for_each(
            y_rows.div_ceil(lanes) * pieces,
            lanes.min(y_rows) * piece.min(len) / 4,
            |tasks| {
                for task in tasks {
                    let (first, start) = (task / pieces * lanes, task % pieces * piece);
                    let (from, to) = (
                        y.row(first).column(start),
                        to.from(first / LANES, word.steps(start)),
                    );
                    let (count, len) = (lanes.min(y_rows - first), piece.min(len - start));
                    // SAFETY: the piece is clipped to `y`, and `to` has whole spans both ways.
                    unsafe {
                        match by_columns {
                            true => pack::pack_columns(
                                self.features,
                                word,
                                to,
                                VECTOR,
                                from.transposed(),
                                len,
                                count,
                            ),
                            false => pack::pack_rows(
                                self.features,
                                word,
                                to.start,
                                &Lanes::new(count, |lane| from.row(lane)),
                                len,
                            ),
                        }
                    }
                }
                Ok(())
            },
        )
    }

    /// A task is a block of `x`'s rows by a group of lanes. It keeps a slice of each, and their
    /// sums, in the second-level cache.
    unsafe fn multiply(&self, problem: Problem, y: Strips) -> Result<()> {
        let Problem {
            x,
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
        let slice = even_pieces(
            len,
            most_steps * 4 / word.dtype().block_bytes()
                * (128 / y_rows.next_multiple_of(LANES)).max(1),
            WIDE,
        );
        let group = even_pieces(y_rows, 256, 4 * LANES).min(y_rows.next_multiple_of(LANES));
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
        let sum_bytes = Strips::strip_bytes(block);

        self.for_each(
            x_rows.div_ceil(block) * groups,
            block * group * word.steps(len) / 32,
            |tasks| {
                let (_scratch, [sums, staging]) =
                    Scratch::areas([group / LANES * sum_bytes, pack::staging_bytes(block, slice)])?;
                let sums = Strips {
                    start: sums,
                    strip_bytes: sum_bytes,
                };
                for task in tasks {
                    let (row, lane) = (task / groups * block, task % groups * group);
                    let (rows, lanes) = (block.min(x_rows - row), group.min(y_rows - lane));
                    // SAFETY: the block, the group and each slice are clipped to the problem.
                    unsafe {
                        for start in (0..len).step_by(slice) {
                            let len = slice.min(len - start);
                            let product = Product {
                                x: pack::broadcast_operand(
                                    self.features,
                                    word,
                                    x.row(row).column(start),
                                    rows,
                                    len,
                                    staging,
                                ),
                                y: y.from(lane / LANES, word.steps(start)),
                                out: sums,
                                rows,
                                strips: lanes.div_ceil(LANES),
                                steps: word.steps(len),
                                carry: if start == 0 {
                                    Carry::Dropped
                                } else {
                                    Carry::Added
                                },
                            };
                            product.run(self.features, word);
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
