//! Large float products: how they are cut up for caches and threads.
//!
//! A task is a group of `y`'s rows, packed into lanes, by a block of `x`'s rows. It keeps a slice of
//! each, and their sums, in the second-level cache.
//!
//! Each thread packs for itself. That costs as much as twenty rows of `x`, and less than it would to
//! wait for the other threads and then read from their caches.

use std::ops::Range;

use super::pack::{self, Lanes};
use super::tile::{Carry, Product, Strips, TILE_ROWS};
use super::{Problem, even_pieces};
use crate::Result;
use crate::backend::cpu::memory::Scratch;
use crate::backend::cpu::rows::Rows;
use crate::backend::cpu::simd::{LANES, VECTOR, WIDE};
use crate::backend::cpu::{Cpu, Isa};

/// What a thread aims to keep packed from one task to the next: its share of the last-level cache.
const PACKED_BYTES: usize = 2 << 20;

/// The sizes of the pieces. Only `slice` and `folded` affect the result, and neither depends on the threads.
struct Cuts {
    slice: usize,
    group: usize,
    block: usize,
    /// Where the whole slices end. A ragged rest must be copied, so it is a slice of its own, and
    /// the others stay where they lie.
    even: usize,
    folded: bool,
    /// Whether a group stays packed from one task to the next.
    keeps: bool,
}

/// A thread's memory.
struct Workspace {
    packed: Strips,
    /// One slice, before it is folded.
    unfolded: Strips,
    sums: Strips,
    staging: *mut u8,
}

impl Problem {
    fn strip_bytes(&self, len: usize) -> usize {
        Strips::strip_bytes(self.word.steps(len.next_multiple_of(WIDE)))
    }

    fn cuts(&self, isa: Isa, threads: usize) -> Cuts {
        let Self {
            x,
            y,
            x_rows,
            y_rows,
            len,
            word,
            ..
        } = *self;
        // Processors without AVX-512 have half the second-level cache or less.
        let (most_rows, most_steps) = if isa == Isa::Avx512 {
            (192, 512)
        } else {
            (96, 256)
        };
        // Fewer lanes leave room for longer slices, which read memory in longer runs. Where `x` must
        // be converted, fewer rows make room for that copy.
        let narrowness = if x.is_dense() {
            (128 / y_rows.next_multiple_of(LANES)).max(1)
        } else {
            1
        };
        let most_rows = if x.dtype == word.dtype() {
            most_rows
        } else {
            (most_rows / narrowness).max(2 * TILE_ROWS)
        };
        let slice = even_pieces(
            len,
            most_steps * narrowness * 4 / word.dtype().block_bytes(),
            WIDE,
        );

        let most_lanes = (y_rows / threads).min(PACKED_BYTES / self.strip_bytes(len) * LANES);
        let group = even_pieces(y_rows, most_lanes.clamp(128, 256), LANES);
        let for_balance = if threads == 1 {
            x_rows
        } else {
            (x_rows * y_rows.div_ceil(group)).div_ceil(4 * threads)
        };

        // A lone strip is bound by its loads, and half a strip is much of a narrow product. Folding
        // reads `x` along its rows, and needs the zeros that pad a packed row.
        let eights = y_rows.div_ceil(LANES / 2);
        let pays = matches!(eights, 1 | 3 | 5) || eights == 2 && isa == Isa::Avx512;
        Cuts {
            slice,
            group,
            block: even_pieces(
                x_rows,
                for_balance.clamp(2 * TILE_ROWS, most_rows),
                2 * TILE_ROWS,
            ),
            even: if len.is_multiple_of(4) || !x.is_dense() {
                len
            } else {
                len / WIDE * WIDE
            },
            folded: pays && x.is_dense() && (y.is_dense() || len.is_multiple_of(4)),
            keeps: group / LANES * self.strip_bytes(len) <= 4 * PACKED_BYTES,
        }
    }
}

impl Cpu {
    pub(super) unsafe fn blocked(&self, problem: Problem) -> Result<()> {
        let Problem {
            x_rows,
            y_rows,
            len,
            word,
            ..
        } = problem;
        let cuts @ Cuts {
            slice,
            group,
            block,
            folded,
            keeps,
            ..
        } = problem.cuts(self.isa(), self.thread_count);
        let (blocks, strips) = (x_rows.div_ceil(block), group.div_ceil(WIDE) * 2);
        let (kept_len, halves) = (if keeps { len } else { slice }, 1 + usize::from(folded));
        let strip_bytes = [
            problem.strip_bytes(kept_len.next_multiple_of(WIDE) / halves),
            problem.strip_bytes(slice),
            Strips::strip_bytes(block),
        ];

        self.spread(
            y_rows.div_ceil(group) * blocks,
            block * group * word.steps(len) / 32,
            &|claims| {
                let (_scratch, starts) = Scratch::areas([
                    strips * halves * strip_bytes[0],
                    strips * (halves - 1) * strip_bytes[1],
                    strips * halves * strip_bytes[2],
                    pack::staging_bytes(block, slice),
                ])?;
                let [packed, unfolded, sums] = [0, 1, 2].map(|i| Strips {
                    start: starts[i],
                    strip_bytes: strip_bytes[i],
                });
                let (space, mut kept) = (
                    Workspace {
                        packed,
                        unfolded,
                        sums,
                        staging: starts[3],
                    },
                    None,
                );
                for task in claims.flatten() {
                    let (lane, row) = (task / blocks * group, task % blocks * block);
                    let corner = |matrix: Rows| matrix.row(lane).column(row);
                    let part = Problem {
                        out: corner(problem.out),
                        bias: problem.bias.map(corner),
                        x: problem.x.row(row),
                        y: problem.y.row(lane),
                        x_rows: block.min(x_rows - row),
                        y_rows: group.min(y_rows - lane),
                        ..problem
                    };
                    // SAFETY: the part is clipped to the problem, and the workspace sized for the cuts.
                    unsafe {
                        self.multiply(&part, &cuts, &space, kept == Some(lane));
                        self.store(part.out, part.bias, space.sums, part.x_rows, part.y_rows);
                    }
                    kept = keeps.then_some(lane);
                }
                Ok(())
            },
        )
    }

    /// Leaves one task's product in the workspace's sums.
    unsafe fn multiply(&self, part: &Problem, cuts: &Cuts, space: &Workspace, is_packed: bool) {
        let (
            Problem {
                x,
                y,
                x_rows: rows,
                y_rows,
                len,
                word,
                ..
            },
            features,
        ) = (*part, self.features);
        let Cuts {
            slice,
            even,
            folded,
            keeps,
            ..
        } = *cuts;
        let halves = 1 + usize::from(folded);
        let strips = y_rows.div_ceil(LANES / halves);
        let whole = (0..even)
            .step_by(slice)
            .map(|start| start..even.min(start + slice));
        // SAFETY: each slice lies within the part.
        unsafe {
            for Range { start, end } in whole.chain((even < len).then_some(even..len)) {
                let (x, y, len) = (x.column(start), y.column(start), end - start);
                let packed = space
                    .packed
                    .from(0, if keeps { word.steps(start) / halves } else { 0 });
                if !is_packed {
                    pack::pack_lanes(
                        features,
                        word,
                        if folded { space.unfolded } else { packed },
                        y,
                        y_rows,
                        len,
                    );
                    if folded {
                        pack::fold(
                            features,
                            packed,
                            space.unfolded,
                            y_rows.div_ceil(LANES),
                            word.steps(len),
                        );
                    }
                }
                let x = match start < even {
                    true => pack::broadcast_operand(features, word, x, rows, len, space.staging),
                    false => pack::stage_rows(features, word, x, rows, len, space.staging),
                };
                let (steps, carry) = (
                    word.steps(len),
                    if start == 0 {
                        Carry::Dropped
                    } else {
                        Carry::Added
                    },
                );
                Product {
                    x,
                    y: packed,
                    out: space.sums,
                    rows,
                    strips,
                    steps,
                    carry,
                    folded,
                }
                .run(features, word);
            }
            if folded {
                pack::unfold(features, space.sums, strips, rows);
            }
        }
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
                // `store_lanes` reads whole sixteens of rows, of which a block is made.
                const { assert!((2 * TILE_ROWS).is_multiple_of(LANES)) };
                let padding_bytes = VECTOR * (rows.next_multiple_of(LANES) - rows);
                sums.at(first / LANES, rows).write_bytes(0, padding_bytes);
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
