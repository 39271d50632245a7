//! Products with a quantised weight, in 8-bit integers.
//!
//! Each lane holds a weight row, so scales are applied to sixteen rows at once and nothing is
//! summed across lanes. One activation row decodes the weight in registers. More rows decode a
//! chunk into the first-level cache, where all formats look alike, and share one tile kernel.

use std::ops::Range;

use super::activations::{self, Record};
use super::decode::scales;
use super::panel::{CHUNK, STEP, Shape, code_bits};
use super::per_format;
use crate::Result;
use crate::backend::Operand;
use crate::backend::cpu::matmul::even_pieces;
use crate::backend::cpu::matmul::pack::store_rows;
use crate::backend::cpu::matmul::tile::Strips;
use crate::backend::cpu::memory::Scratch;
use crate::backend::cpu::rows::Rows;
use crate::backend::cpu::simd::{LANES, Simd, VECTOR, on_int8, prefetch};
use crate::backend::cpu::{Cpu, Isa};
use crate::data::Quant;
use crate::data::blocks::BlockSpec;

/// Activation rows in a tile.
const TILE: usize = 4;
/// Panels in a tile, where there are registers for them.
const PANELS: usize = 3;
/// The most activation rows that are quantised at once.
const BATCH: usize = 512;
const QUADS: usize = STEP / 4;
/// A decoded step of a panel: its codes, then a scale and an offset for each group.
const DECODED: usize = QUADS + 4;
/// How far ahead of its reads the one-row kernel asks for memory.
const AHEAD_BYTES: usize = 3072;

#[derive(Clone, Copy)]
struct Problem {
    format: Quant,
    /// The weight's rows, or with `repacked` its panels.
    weight: Rows,
    repacked: bool,
    n: usize,
    k: usize,
    out: Rows,
    bias: Option<Rows>,
    m: usize,
    /// By chunk, tile, step and row within the tile: the order in which they are read.
    records: Rows,
    tile: usize,
}

impl Problem {
    /// The first record of a tile within the chunk from `start`.
    #[inline(always)]
    fn records(&self, start: usize, tile: usize) -> *mut Record {
        let before = start * self.m.next_multiple_of(self.tile)
            + tile * self.tile * CHUNK.min(self.k - start);
        self.records
            .start
            .cast::<Record>()
            .wrapping_add(before / STEP)
    }
}

impl Cpu {
    pub(in crate::backend::cpu) unsafe fn quantised_matmul(
        &self,
        format: Quant,
        repacked: bool,
        [out, a, b]: [&Operand; 3],
        bias: Option<&Operand>,
    ) -> Result<()> {
        let (&[rows, n], k) = (out.shape(), a.shape()[1]) else {
            unreachable!("a matrix")
        };
        let (tile, batch) = if rows == 1 {
            (1, 1)
        } else {
            (TILE, even_pieces(rows, BATCH, TILE))
        };
        let records = Scratch::new(batch * (k / STEP) * size_of::<Record>())?;
        let (records, weight, bias) = (
            Rows::floats(records.start(), 0),
            Rows::of(b, 0),
            bias.map(|bias| Rows::of(bias, 0)),
        );
        (0..rows).step_by(batch).try_for_each(|first| {
            let (out, a, m) = (
                Rows::of(out, 0).row(first),
                Rows::of(a, 0).row(first),
                batch.min(rows - first),
            );
            let problem = Problem {
                format,
                weight,
                repacked,
                n,
                k,
                out,
                bias,
                m,
                records,
                tile,
            };
            // SAFETY: the problem describes this batch of the operands.
            unsafe {
                self.quantize_activations(&problem, a)?;
                if rows == 1 {
                    self.one_row(&problem)
                } else {
                    self.many_rows(&problem)
                }
            }
        })
    }

    unsafe fn quantize_activations(&self, problem: &Problem, a: Rows) -> Result<()> {
        let Problem {
            format, k, m, tile, ..
        } = *problem;
        self.for_each(m.div_ceil(tile), tile * k / 2, |tiles| {
            // SAFETY: rows past the end repeat the last, and there are records for whole tiles.
            unsafe {
                on_int8!(
                    self.features,
                    |S| for row in tiles.start * tile..tiles.end * tile {
                        for start in (0..k).step_by(CHUNK) {
                            let (to, from) = (
                                problem.records(start, row / tile).add(row % tile),
                                a.row(row.min(m - 1)).column(start),
                            );
                            activations::quantize::<S>(
                                format.spec(),
                                to,
                                tile,
                                from,
                                CHUNK.min(k - start),
                            );
                        }
                    }
                );
            }
            Ok(())
        })
    }

    /// A panel's chunk from `start`: where it lies if it was repacked, and otherwise in `staging`.
    #[inline]
    unsafe fn chunk(
        &self,
        problem: &Problem,
        panel: usize,
        start: usize,
        staging: *mut u8,
    ) -> Result<*const u8> {
        let (shape, Problem { weight, n, k, .. }) = (Shape::of(problem.format), *problem);
        // SAFETY: the panel and the chunk exist.
        unsafe {
            if problem.repacked {
                return Ok(weight
                    .start
                    .add(panel * shape.panel_bytes(k) + shape.panel_bytes(start)));
            }
            self.interleave(
                shape,
                staging,
                weight.row(panel * LANES).column(start),
                n - panel * LANES,
                CHUNK.min(k - start),
            )?;
        }
        Ok(staging)
    }

    unsafe fn one_row(&self, problem: &Problem) -> Result<()> {
        const GROUP: usize = 16;
        let (shape, Problem { n, k, .. }) = (Shape::of(problem.format), *problem);
        self.for_each(
            n.div_ceil(LANES),
            20 + shape.panel_bytes(k) / 12,
            |panels| {
                let staging = (!problem.repacked)
                    .then(|| Scratch::new(shape.panel_bytes(CHUNK)))
                    .transpose()?;
                for first in panels.clone().step_by(GROUP) {
                    let (count, mut sums) = (GROUP.min(panels.end - first), [[0f32; LANES]; GROUP]);
                    // SAFETY: every panel and chunk is clipped to the problem.
                    unsafe {
                        let dot = |panels: *const u8, start, len, sums: &mut [[f32; LANES]]| {
                            let records = problem.records(start, 0);
                            per_format!(problem.format, |F| on_int8!(self.features, |S| {
                                dot_panels::<S, F>(panels, records, len, sums)
                            }));
                        };
                        match &staging {
                            None => dot(
                                self.chunk(problem, first, 0, std::ptr::null_mut())?,
                                0,
                                k,
                                &mut sums[..count],
                            ),
                            Some(staging) => {
                                for (i, start) in (0..count).flat_map(|i| {
                                    (0..k).step_by(CHUNK).map(move |start| (i, start))
                                }) {
                                    dot(
                                        self.chunk(problem, first + i, start, staging.start())?,
                                        start,
                                        CHUNK.min(k - start),
                                        &mut sums[i..=i],
                                    );
                                }
                            }
                        }
                        self.store_panels(
                            problem,
                            Strips {
                                start: sums.as_mut_ptr().cast(),
                                strip_bytes: VECTOR,
                            },
                            first..first + count,
                            0..1,
                        );
                    }
                }
                Ok(())
            },
        )
    }

    unsafe fn many_rows(&self, problem: &Problem) -> Result<()> {
        let (
            shape,
            Problem {
                format, n, k, m, ..
            },
        ) = (Shape::of(problem.format), *problem);
        let width = if self.isa() == Isa::Avx512 && self.features.int8() {
            PANELS
        } else {
            1
        };
        let (panels, bands) = (n.div_ceil(LANES), n.div_ceil(width * LANES));
        // Rows are only split where the weight alone has too few tasks: each part decodes it again.
        let part = even_pieces(m, (m * bands / (2 * self.thread_count)).max(8 * TILE), TILE);
        let (parts, sum_bytes) = (m.div_ceil(part), Strips::strip_bytes(part));

        self.for_each(
            bands * parts,
            (part + TILE) * width * (1 + k / 6),
            |tasks| {
                let decoded_bytes = CHUNK / STEP * width * DECODED * VECTOR;
                let (_scratch, [decoded, sums, staging]) =
                    Scratch::areas([decoded_bytes, width * sum_bytes, shape.panel_bytes(CHUNK)])?;
                let sums = Strips {
                    start: sums,
                    strip_bytes: sum_bytes,
                };
                for task in tasks {
                    let (first, row) = (task / parts * width, task % parts * part);
                    let rows = row..m.min(row + part);
                    // SAFETY: panels past the end repeat the last, and the rest is clipped to the problem.
                    unsafe {
                        sums.start.write_bytes(0, width * sum_bytes);
                        for start in (0..k).step_by(CHUNK) {
                            let len = CHUNK.min(k - start);
                            for i in 0..width {
                                let chunk = self.chunk(
                                    problem,
                                    (first + i).min(panels - 1),
                                    start,
                                    staging,
                                )?;
                                let ahead = if problem.repacked {
                                    width * shape.panel_bytes(k)
                                } else {
                                    0
                                };
                                per_format!(format, |F| on_int8!(
                                    self.features,
                                    |S| decode_chunk::<S, F>(decoded, i, chunk, len, ahead)
                                ));
                            }
                            self.tiles(
                                format.spec(),
                                decoded,
                                problem.records(start, row / TILE),
                                len / STEP,
                                rows.len(),
                                sums,
                            );
                        }
                        self.store_panels(problem, sums, first..panels.min(first + width), rows);
                    }
                }
                Ok(())
            },
        )
    }

    /// Formats that decode to the same kind of codes and scales share a kernel.
    unsafe fn tiles(
        &self,
        spec: &BlockSpec,
        decoded: *const u8,
        records: *const Record,
        steps: usize,
        rows: usize,
        sums: Strips,
    ) {
        macro_rules! like {
            ($($format:ident),*) => {$(
                let like = Quant::$format.spec();
                if code_bits(spec) <= code_bits(like) && (spec.group, spec.offset.is_some()) == (like.group, like.offset.is_some()) {
                    const F: usize = Quant::$format as usize;
                    // SAFETY: the caller's promise.
                    return unsafe {
                        on_int8!(self.features, |S| match S::ROOMY {
                            true => multiply_tiles::<S, F, PANELS>(decoded, records, steps, rows, sums),
                            false => multiply_tiles::<S, F, 1>(decoded, records, steps, rows, sums),
                        })
                    };
                }
            )*};
        }
        like!(Q4_0, Q4_1, Q5_0, Q5_1, Q8_0, Q2K, Q6K);
        unreachable!(
            "{} is like none of the formats that have a kernel",
            spec.name
        );
    }

    unsafe fn store_panels(
        &self,
        problem: &Problem,
        sums: Strips,
        panels: Range<usize>,
        rows: Range<usize>,
    ) {
        let (first, end) = (panels.start * LANES, problem.n.min(panels.end * LANES));
        let (out, bias) = (
            problem.out.row(rows.start).column(first),
            problem.bias.map(|bias| bias.column(first)),
        );
        // SAFETY: `sums` has these panels and rows.
        unsafe { store_rows(self.features, out, sums, rows.len(), end - first, bias) };
    }
}

/// The vectors of a decoded step that a format uses.
#[inline(always)]
const fn decoded_vectors(spec: &BlockSpec) -> usize {
    QUADS + STEP / spec.group * if spec.offset.is_some() { 2 } else { 1 }
}

#[inline(always)]
unsafe fn dot<S: Simd, const F: usize>(sum: S, weights: S, activations: *const [u8; 4]) -> S {
    // SAFETY: the caller's promise.
    unsafe {
        let activations = S::load_splat(activations.cast());
        match const { code_bits(Quant::ALL[F].spec()) } {
            4 => sum.dot_i8::<4>(weights, activations),
            6 => sum.dot_i8::<6>(weights, activations),
            _ => sum.dot_i8::<8>(weights, activations),
        }
    }
}

/// The integer sum that a group starts from. Where sums are plain `i32`, that is the correction
/// for the codes' bias, which then costs no instruction.
#[inline(always)]
fn opening<S: Simd, const F: usize>(record: &Record, group: usize) -> S {
    let spec = const { Quant::ALL[F].spec() };
    let narrow = S::NARROW_SUMS && const { code_bits(Quant::ALL[F].spec()) } == 4;
    if narrow || spec.offset.is_some() {
        S::zero()
    } else {
        S::splat_bits(record.sums[group])
    }
}

/// Adds a group's integer sum, which started from [`opening`], to the running f32 sum.
#[inline(always)]
fn closing<S: Simd, const F: usize>(
    sum: S,
    mut integers: S,
    (scale, offset): (S, S),
    record: &Record,
    group: usize,
) -> S {
    let has_offset = const { Quant::ALL[F].spec().offset.is_some() };
    if S::NARROW_SUMS && const { code_bits(Quant::ALL[F].spec()) } == 4 {
        integers = integers.dot_i8_total::<4>();
        if !has_offset {
            integers = integers.add_int(S::splat_bits(record.sums[group]));
        }
    }
    let sum = integers
        .int_to_float()
        .mul_add(scale.mul(S::splat(record.scale)), sum);
    if has_offset {
        offset.mul_add(S::splat_bits(record.sums[group]), sum)
    } else {
        sum
    }
}

/// Adds the products of one activation row with panels of `len` values that follow each other.
#[inline(always)]
unsafe fn dot_panels<S: Simd, const F: usize>(
    panels: *const u8,
    records: *const Record,
    len: usize,
    sums: &mut [[f32; LANES]],
) {
    let (spec, shape) = const { (Quant::ALL[F].spec(), Shape::of(Quant::ALL[F])) };
    let (steps, groups) = (spec.len / STEP, STEP / spec.group);
    for (panel, total) in sums.iter_mut().enumerate() {
        let mut sum = S::from_array(*total);
        for start in (0..len).step_by(CHUNK) {
            let (chunk, chunk_len) = (
                panels.wrapping_add(panel * shape.panel_bytes(len) + shape.panel_bytes(start)),
                CHUNK.min(len - start),
            );
            for index in 0..chunk_len / spec.len {
                let block = shape.block(chunk, chunk_len, index);
                for step in 0..steps {
                    let passed = (index * steps + step) * (spec.bytes * LANES / steps);
                    for line in 0..(spec.bytes * LANES / steps).div_ceil(VECTOR) {
                        prefetch(chunk.wrapping_add(passed + line * VECTOR + AHEAD_BYTES));
                    }
                    // SAFETY: there is a record for each step of the panel.
                    unsafe {
                        let record = &*records.add(start / STEP + index * steps + step);
                        for group in 0..groups {
                            let mut integers = opening::<S, F>(record, group);
                            for quad in group * QUADS / groups..(group + 1) * QUADS / groups {
                                integers = dot::<S, F>(
                                    integers,
                                    block.codes(step, quad),
                                    &record.codes[quad],
                                );
                            }
                            sum = closing::<S, F>(
                                sum,
                                integers,
                                scales(spec, block, step * groups + group),
                                record,
                                group,
                            );
                        }
                    }
                }
            }
        }
        *total = sum.to_array();
    }
}

/// Decodes a chunk as panel `place` of a tile, and asks for the memory `ahead` of it.
#[inline(always)]
unsafe fn decode_chunk<S: Simd, const F: usize>(
    decoded: *mut u8,
    place: usize,
    chunk: *const u8,
    len: usize,
    ahead: usize,
) {
    let (spec, shape) = const { (Quant::ALL[F].spec(), Shape::of(Quant::ALL[F])) };
    let (steps, groups, width) = (
        spec.len / STEP,
        STEP / spec.group,
        if S::ROOMY { PANELS } else { 1 },
    );
    for index in 0..len / spec.len {
        let block = shape.block(chunk, len, index);
        for step in 0..steps {
            let passed = (index * steps + step) * (spec.bytes * LANES / steps);
            for line in 0..(spec.bytes * LANES / steps).div_ceil(VECTOR) {
                prefetch(chunk.wrapping_add(passed + line * VECTOR + ahead));
            }
            // SAFETY: `decoded` has room for a chunk of `width` panels.
            unsafe {
                let to = decoded
                    .add(((index * steps + step) * width + place) * decoded_vectors(spec) * VECTOR);
                for quad in 0..QUADS {
                    block.codes::<S>(step, quad).store(to.add(quad * VECTOR));
                }
                for group in 0..groups {
                    let (scale, offset) = scales::<S>(spec, block, step * groups + group);
                    scale.store(to.add((QUADS + group) * VECTOR));
                    if spec.offset.is_some() {
                        offset.store(to.add((QUADS + groups + group) * VECTOR));
                    }
                }
            }
        }
    }
}

/// Adds the products of `rows` activation rows with a decoded chunk of `WIDTH` panels.
#[inline(always)]
unsafe fn multiply_tiles<S: Simd, const F: usize, const WIDTH: usize>(
    decoded: *const u8,
    records: *const Record,
    steps: usize,
    rows: usize,
    out: Strips,
) {
    let spec = const { Quant::ALL[F].spec() };
    let (groups, vectors) = (STEP / spec.group, decoded_vectors(spec));
    // SAFETY: the records and `out` have whole tiles.
    unsafe {
        for tile in 0..rows.div_ceil(TILE) {
            let mut sums = [[S::zero(); WIDTH]; TILE];
            for step in 0..steps {
                let records = &*records
                    .add((tile * steps + step) * TILE)
                    .cast::<[Record; TILE]>();
                for line in 0..size_of_val(records).div_ceil(VECTOR) {
                    prefetch(
                        records
                            .as_ptr()
                            .cast::<u8>()
                            .wrapping_add(2048 + line * VECTOR),
                    );
                }
                let vector = |panel: usize, index: usize| {
                    decoded.add(((step * WIDTH + panel) * vectors + index) * VECTOR)
                };
                for group in 0..groups {
                    let mut integers = [[S::zero(); WIDTH]; TILE];
                    for row in 0..TILE {
                        integers[row] = [opening::<S, F>(&records[row], group); WIDTH];
                    }
                    for quad in group * QUADS / groups..(group + 1) * QUADS / groups {
                        for panel in 0..WIDTH {
                            let weights = S::load(vector(panel, quad));
                            for row in 0..TILE {
                                integers[row][panel] = dot::<S, F>(
                                    integers[row][panel],
                                    weights,
                                    &records[row].codes[quad],
                                );
                            }
                        }
                    }
                    for panel in 0..WIDTH {
                        let offset = if spec.offset.is_some() {
                            S::load(vector(panel, QUADS + groups + group))
                        } else {
                            S::zero()
                        };
                        let factors = (S::load(vector(panel, QUADS + group)), offset);
                        for row in 0..TILE {
                            sums[row][panel] = closing::<S, F>(
                                sums[row][panel],
                                integers[row][panel],
                                factors,
                                &records[row],
                                group,
                            );
                        }
                    }
                }
            }
            for panel in 0..WIDTH {
                for row in 0..TILE {
                    let to = out.at(panel, tile * TILE + row);
                    S::load(to).add(sums[row][panel]).store(to);
                }
            }
        }
    }
}
