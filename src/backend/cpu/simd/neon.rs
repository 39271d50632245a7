//! NEON: four registers.
#![allow(
    unused_unsafe,
    reason = "`each!` is used inside and outside unsafe blocks"
)]
#![allow(
    clippy::undocumented_unsafe_blocks,
    reason = "see `Simd`: the type is only named where its features are present"
)]

use std::arch::aarch64::*;
use std::arch::asm;
use std::mem::transmute;

use super::{LANES, Simd, entries};

/// `INT8` is 1 with the dot-product extension, and 2 with the matrix extension as well.
#[derive(Clone, Copy)]
pub(in crate::backend::cpu) struct Neon<const INT8: u8>([float32x4_t; 4]);

impl Neon<0> {
    entries! {
        enter;
        enter_bf16 = "bf16";
    }
}

impl Neon<1> {
    entries! { enter_int8 = "dotprod"; }
}

impl Neon<2> {
    entries! { enter_int8 = "dotprod,i8mm"; }
}

impl<const INT8: u8> Neon<INT8> {
    #[inline(always)]
    fn int(self) -> [uint32x4_t; 4] {
        unsafe { transmute(self.0) }
    }

    #[inline(always)]
    fn halves(self) -> [uint16x8_t; 4] {
        unsafe { transmute(self.0) }
    }

    #[inline(always)]
    fn bytes(self) -> [int8x16_t; 4] {
        unsafe { transmute(self.0) }
    }

    /// Takes any four 128-bit registers.
    #[inline(always)]
    fn of<T: Copy>(registers: [T; 4]) -> Self {
        const { assert!(size_of::<T>() == 16) };
        Self(unsafe { std::mem::transmute_copy(&registers) })
    }
}

/// `$register` for each `$i` from 0 to 3.
macro_rules! each {
    (|$i:ident| $register:expr) => {
        unsafe {
            [
                {
                    let $i = 0;
                    $register
                },
                {
                    let $i = 1;
                    $register
                },
                {
                    let $i = 2;
                    $register
                },
                {
                    let $i = 3;
                    $register
                },
            ]
        }
    };
}

macro_rules! binary {
    (float: $($name:ident = $op:ident),*; int: $($int_name:ident = $int_op:ident),*) => {
        $(#[inline(always)]
        fn $name(self, other: Self) -> Self {
            Self(each!(|i| $op(self.0[i], other.0[i])))
        })*
        $(#[inline(always)]
        fn $int_name(self, other: Self) -> Self {
            Self::of(each!(|i| $int_op(self.int()[i], other.int()[i])))
        })*
    };
}

// The intrinsics for these three instructions are not stable.

#[inline]
#[target_feature(enable = "dotprod")]
fn sdot(mut sum: uint32x4_t, a: int8x16_t, b: int8x16_t) -> uint32x4_t {
    unsafe {
        asm!("sdot {:v}.4s, {:v}.16b, {:v}.16b", inout(vreg) sum, in(vreg) a, in(vreg) b, options(pure, nomem, nostack));
    }
    sum
}

/// Adds the 2 by 2 products of `a`'s two rows of eight bytes with `b`'s.
#[inline]
#[target_feature(enable = "i8mm")]
fn smmla(mut sums: uint32x4_t, a: int8x16_t, b: int8x16_t) -> uint32x4_t {
    unsafe {
        asm!("smmla {:v}.4s, {:v}.16b, {:v}.16b", inout(vreg) sums, in(vreg) a, in(vreg) b, options(pure, nomem, nostack));
    }
    sums
}

#[inline]
#[target_feature(enable = "bf16")]
fn bfdot(mut sum: float32x4_t, a: float32x4_t, b: float32x4_t) -> float32x4_t {
    unsafe {
        asm!("bfdot {:v}.4s, {:v}.8h, {:v}.8h", inout(vreg) sum, in(vreg) a, in(vreg) b, options(pure, nomem, nostack));
    }
    sum
}

#[inline(always)]
fn from_halves(halves: uint16x4_t) -> float32x4_t {
    unsafe { vcvt_f32_f16(vreinterpret_f16_u16(halves)) }
}

#[inline(always)]
fn quarter(halves: [uint16x8_t; 4], index: usize) -> uint16x4_t {
    unsafe {
        if index.is_multiple_of(2) {
            vget_low_u16(halves[index / 2])
        } else {
            vget_high_u16(halves[index / 2])
        }
    }
}

impl<const INT8: u8> Simd for Neon<INT8> {
    const SQUARES: bool = INT8 == 2;

    binary! {
        float: add = vaddq_f32, sub = vsubq_f32, mul = vmulq_f32, div = vdivq_f32, max = vmaxq_f32, min = vminq_f32;
        int: and = vandq_u32, or = vorrq_u32, xor = veorq_u32, add_int = vaddq_u32
    }

    #[inline(always)]
    fn splat_bits(bits: u32) -> Self {
        Self::of([unsafe { vdupq_n_u32(bits) }; 4])
    }

    #[inline(always)]
    fn splat_two(words: u64) -> Self {
        Self::of([unsafe { vdupq_n_u64(words) }; 4])
    }

    #[inline(always)]
    unsafe fn load(from: *const u8) -> Self {
        Self::of(each!(|i| vld1q_u8(from.add(16 * i))))
    }

    #[inline(always)]
    unsafe fn store(self, to: *mut u8) {
        each!(|i| vst1q_s8(to.add(16 * i).cast(), self.bytes()[i]));
    }

    #[inline(always)]
    unsafe fn load_u8(from: *const u8) -> Self {
        let bytes = unsafe { vld1q_u8(from) };
        let (low, high) = unsafe { (vmovl_u8(vget_low_u8(bytes)), vmovl_high_u8(bytes)) };
        Self::of(each!(|i| vmovl_u16(quarter([low, high, low, high], i))))
    }

    #[inline(always)]
    unsafe fn load_u16(from: *const u8) -> Self {
        Self::of(each!(|i| vmovl_u16(vreinterpret_u16_u8(vld1_u8(
            from.add(8 * i)
        )))))
    }

    #[inline(always)]
    unsafe fn load_columns(from: *const u8, row_bytes: usize) -> [Self; 4] {
        let squares = each!(|i| {
            let [a, b, c, d] =
                each!(|r| vreinterpretq_f32_u8(vld1q_u8(from.add((4 * i + r) * row_bytes))));
            let (low, high) = (
                [vzip1q_f32(a, c), vzip1q_f32(b, d)],
                [vzip2q_f32(a, c), vzip2q_f32(b, d)],
            );
            [
                vzip1q_f32(low[0], low[1]),
                vzip2q_f32(low[0], low[1]),
                vzip1q_f32(high[0], high[1]),
                vzip2q_f32(high[0], high[1]),
            ]
        });
        each!(|column| Self(each!(|i| squares[i][column])))
    }

    #[inline(always)]
    fn mul_add(self, by: Self, plus: Self) -> Self {
        Self(each!(|i| vfmaq_f32(plus.0[i], self.0[i], by.0[i])))
    }

    #[inline(always)]
    fn sqrt(self) -> Self {
        Self(each!(|i| vsqrtq_f32(self.0[i])))
    }

    #[inline(always)]
    fn if_less(self, other: Self, yes: Self, no: Self) -> Self {
        Self(each!(|i| vbslq_f32(
            vcltq_f32(self.0[i], other.0[i]),
            yes.0[i],
            no.0[i]
        )))
    }

    #[inline(always)]
    fn if_equal(self, other: Self, yes: Self, no: Self) -> Self {
        Self(each!(|i| vbslq_f32(
            vceqq_f32(self.0[i], other.0[i]),
            yes.0[i],
            no.0[i]
        )))
    }

    #[inline(always)]
    fn shl(self, bits: usize) -> Self {
        Self::of(each!(|i| vshlq_u32(
            self.int()[i],
            vdupq_n_s32(bits as i32)
        )))
    }

    #[inline(always)]
    fn shr(self, bits: usize) -> Self {
        Self::of(each!(|i| vshlq_u32(
            self.int()[i],
            vdupq_n_s32(-(bits as i32))
        )))
    }

    #[inline(always)]
    fn int_to_float(self) -> Self {
        Self(each!(|i| vcvtq_f32_s32(vreinterpretq_s32_f32(self.0[i]))))
    }

    #[inline(always)]
    fn half_to_float(self) -> Self {
        Self(each!(|i| from_halves(vmovn_u32(self.int()[i]))))
    }

    #[inline(always)]
    fn lookup(self, table: &[u8; 16]) -> Self {
        Self::of(each!(|i| vqtbl1q_u8(
            vld1q_u8(table.as_ptr()),
            vreinterpretq_u8_f32(self.0[i])
        )))
    }

    #[inline(always)]
    fn low_bytes(self) -> [u8; LANES] {
        let [a, b, c, d] = self.halves();
        unsafe {
            transmute(vuzp1q_u8(
                vreinterpretq_u8_u16(vuzp1q_u16(a, b)),
                vreinterpretq_u8_u16(vuzp1q_u16(c, d)),
            ))
        }
    }

    #[inline(always)]
    fn widen_f16(self) -> [Self; 2] {
        [
            Self(each!(|i| from_halves(quarter(self.halves(), i)))),
            Self(each!(|i| from_halves(quarter(self.halves(), 4 + i)))),
        ]
    }

    #[inline(always)]
    fn widen_bf16(self) -> [Self; 2] {
        [
            Self::of(each!(|i| vshll_n_u16::<16>(quarter(self.halves(), i)))),
            Self::of(each!(|i| vshll_n_u16::<16>(quarter(self.halves(), 4 + i)))),
        ]
    }

    #[inline(always)]
    fn narrow_f16(values: [Self; 2]) -> Self {
        Self::of(each!(|i| {
            let (low, high) = (values[i / 2].0[i % 2 * 2], values[i / 2].0[i % 2 * 2 + 1]);
            vcombine_u16(
                vreinterpret_u16_f16(vcvt_f16_f32(low)),
                vreinterpret_u16_f16(vcvt_f16_f32(high)),
            )
        }))
    }

    #[inline(always)]
    fn high_halves(values: [Self; 2]) -> Self {
        Self::of(each!(|i| vuzp2q_u16(
            values[i / 2].halves()[i % 2 * 2],
            values[i / 2].halves()[i % 2 * 2 + 1]
        )))
    }

    #[inline(always)]
    fn unzip(values: [Self; 2]) -> [Self; 2] {
        let pairs = each!(|i| (values[i / 2].0[i % 2 * 2], values[i / 2].0[i % 2 * 2 + 1]));
        [
            Self(each!(|i| vuzp1q_f32(pairs[i].0, pairs[i].1))),
            Self(each!(|i| vuzp2q_f32(pairs[i].0, pairs[i].1))),
        ]
    }

    #[inline(always)]
    fn zip([even, odd]: [Self; 2]) -> [Self; 2] {
        let (low, high) = (
            each!(|i| vzip1q_f32(even.0[i], odd.0[i])),
            each!(|i| vzip2q_f32(even.0[i], odd.0[i])),
        );
        [
            Self([low[0], high[0], low[1], high[1]]),
            Self([low[2], high[2], low[3], high[3]]),
        ]
    }

    #[inline(always)]
    fn sum(self) -> f32 {
        let [a, b, c, d] = self.0;
        unsafe { vaddvq_f32(vaddq_f32(vaddq_f32(a, b), vaddq_f32(c, d))) }
    }

    #[inline(always)]
    fn greatest(self) -> f32 {
        let [a, b, c, d] = self.0;
        unsafe { vmaxvq_f32(vmaxq_f32(vmaxq_f32(a, b), vmaxq_f32(c, d))) }
    }

    #[inline(always)]
    fn sums(values: [Self; 4]) -> [f32; 4] {
        let [a, b, c, d] = each!(|v| {
            let [a, b, c, d] = values[v].0;
            vaddq_f32(vaddq_f32(a, b), vaddq_f32(c, d))
        });
        unsafe { transmute(vpaddq_f32(vpaddq_f32(a, b), vpaddq_f32(c, d))) }
    }

    #[inline(always)]
    unsafe fn dot_i8<const BITS: usize>(self, weights: Self, activations: Self) -> Self {
        Self::of(each!(|i| {
            let (sum, w, a) = (self.int()[i], weights.bytes()[i], activations.bytes()[i]);
            if INT8 > 0 {
                sdot(sum, w, a)
            } else {
                // Two products fit in an i16, since no activation is -128.
                let pairs = vpaddq_s16(
                    vmull_s8(vget_low_s8(w), vget_low_s8(a)),
                    vmull_high_s8(w, a),
                );
                vreinterpretq_u32_s32(vpadalq_s16(vreinterpretq_s32_u32(sum), pairs))
            }
        }))
    }

    // Of a register's four weight rows, the first vector has two and the second the other two.
    #[inline(always)]
    unsafe fn dot_i8_square(
        sums: [Self; 2],
        weights: [Self; 2],
        activations: [*const u8; 2],
    ) -> [Self; 2] {
        let rows = unsafe {
            vcombine_s8(
                vld1_s8(activations[0].cast()),
                vld1_s8(activations[1].cast()),
            )
        };
        [
            Self::of(each!(|i| smmla(
                sums[0].int()[i],
                rows,
                weights[0].bytes()[i]
            ))),
            Self::of(each!(|i| smmla(
                sums[1].int()[i],
                rows,
                weights[1].bytes()[i]
            ))),
        ]
    }

    #[inline(always)]
    fn square_weights([a, b]: [Self; 2]) -> [Self; 2] {
        [
            Self(each!(|i| vzip1q_f32(a.0[i], b.0[i]))),
            Self(each!(|i| vzip2q_f32(a.0[i], b.0[i]))),
        ]
    }

    #[inline(always)]
    fn square_sums([a, b]: [Self; 2]) -> [Self; 2] {
        let (a, b) = (
            each!(|i| vreinterpretq_u64_f32(a.0[i])),
            each!(|i| vreinterpretq_u64_f32(b.0[i])),
        );
        [
            Self::of(each!(|i| vzip1q_u64(a[i], b[i]))),
            Self::of(each!(|i| vzip2q_u64(a[i], b[i]))),
        ]
    }

    #[inline(always)]
    unsafe fn dot_bf16(self, a: Self, b: Self) -> Self {
        Self(each!(|i| bfdot(self.0[i], a.0[i], b.0[i])))
    }
}
