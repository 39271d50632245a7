//! Loops that keep the arithmetic units, or the loads, as busy as they can be.
//!
//! The arithmetic is assembly, so that no compiler and no build profile changes what is measured.

use dlkern::Isa;

/// Each loop returns the operations or bytes that it did. One that the processor lacks is `None`.
pub struct Loops {
    pub f32: Option<fn() -> f64>,
    pub bf16: Option<fn() -> f64>,
    pub int8: Option<fn() -> f64>,
    pub read: fn(&[Line]) -> f64,
}

/// A cache line.
#[derive(Clone, Copy)]
#[repr(align(64))]
pub struct Line(pub [u64; 8]);

/// Loads every integer vector `V` of `lines`, in two streams, which keep more misses in flight than
/// one.
#[inline(always)]
fn read<V>(lines: &[Line]) -> f64 {
    const { assert!(size_of::<Line>().is_multiple_of(size_of::<V>())) };
    const { assert!(align_of::<V>() <= align_of::<Line>()) };
    let (first, second) = lines.split_at(lines.len() / 2);
    for (one, other) in first.iter().zip(second) {
        for part in 0..size_of::<Line>() / size_of::<V>() {
            // SAFETY: any bits are a `V`, and its size and alignment were checked above.
            unsafe {
                one.0.as_ptr().cast::<V>().add(part).read_volatile();
                other.0.as_ptr().cast::<V>().add(part).read_volatile();
            }
        }
    }
    2.0 * size_of_val(first) as f64
}

#[cfg(not(target_arch = "aarch64"))]
const PORTABLE: Loops = Loops {
    f32: None,
    bf16: None,
    int8: None,
    read: read::<u128>,
};

#[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
const TURNS: usize = 20_000;

/// About 0.01 as f32 and as bf16: the sums stay normal numbers, and the inputs are not zeros.
#[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
static FACTORS: Line = Line([0x3c23_3c57_3c1d_3c65; 8]);

#[cfg(target_arch = "x86_64")]
impl Loops {
    /// The fastest loops of this processor; those of AVX2 if `isa` is that.
    pub fn up_to(isa: Isa) -> Self {
        /// Runs `$before`, a register's number, `$after` for 14 independent accumulators.
        macro_rules! turns {
            ($present:expr, $vector:literal, $operations:literal, $before:literal $after:literal) => {
                turns!($present, $vector, $operations, $before $after, 0 1 2 3 4 5 6 7 8 9 10 11 12 13)
            };
            ($present:expr, $vector:literal, $operations:literal, $before:literal $after:literal, $($n:literal)*) => {
                $present.then_some::<fn() -> f64>(|| {
                    // SAFETY: the instructions are present, and touch only `FACTORS` and clobbered registers.
                    unsafe {
                        std::arch::asm!(
                            "vzeroall",
                            concat!("vmovups ", $vector, "15, [rsi]"),
                            "2:",
                            $(concat!($before, $n, $after),)*
                            "dec rdi",
                            "jnz 2b",
                            "vzeroupper",
                            inout("rdi") TURNS => _,
                            in("rsi") &raw const FACTORS,
                            clobber_abi("C"),
                        );
                    }
                    (TURNS * 14 * $operations) as f64
                })
            };
        }
        use std::arch::is_x86_feature_detected as has;
        #[target_feature(enable = "avx512f")]
        fn read_avx512(lines: &[Line]) -> f64 {
            read::<std::arch::x86_64::__m512i>(lines)
        }
        #[target_feature(enable = "avx2")]
        fn read_avx2(lines: &[Line]) -> f64 {
            read::<std::arch::x86_64::__m256i>(lines)
        }

        if has!("avx512f") && isa != Isa::Avx2 {
            Self {
                f32: turns!(true, "zmm", 32, "vfmadd231ps zmm" ", zmm15, zmm15"),
                bf16: turns!(has!("avx512bf16"), "zmm", 64, "vdpbf16ps zmm" ", zmm15, zmm15"),
                int8: turns!(has!("avx512vnni"), "zmm", 128, "vpdpbusd zmm" ", zmm15, zmm15"),
                // SAFETY: AVX-512 is present.
                read: |lines| unsafe { read_avx512(lines) },
            }
        } else if has!("avx2") && has!("fma") {
            // Without VNNI, a second multiplication widens the products of the first.
            let widening = turns!(true, "ymm", 64, "vpmaddubsw ymm14, ymm15, ymm15\nvpmaddwd ymm" ", ymm14, ymm15");
            Self {
                f32: turns!(true, "ymm", 16, "vfmadd231ps ymm" ", ymm15, ymm15"),
                bf16: None,
                int8: turns!(has!("avxvnni"), "ymm", 64, "{{vex}} vpdpbusd ymm" ", ymm15, ymm15")
                    .or(widening),
                // SAFETY: AVX2 is present.
                read: |lines| unsafe { read_avx2(lines) },
            }
        } else {
            PORTABLE
        }
    }
}

#[cfg(target_arch = "aarch64")]
impl Loops {
    /// The fastest loops of this processor.
    pub fn up_to(_: Isa) -> Self {
        /// Runs `$before`, a register's number, `$after` for 20 independent accumulators.
        macro_rules! turns {
            ($feature:tt, $operations:literal, $before:literal $after:literal) => {
                turns!($feature, $operations, $before $after, 0 1 2 3 4 5 6 7 8 9 10 11 12 13 14 15 16 17 18 19)
            };
            ($feature:tt, $operations:literal, $before:literal $after:literal, $($n:literal)*) => {{
                #[target_feature(enable = $feature)]
                fn spin() -> f64 {
                    // SAFETY: the instructions touch only `FACTORS` and clobbered registers.
                    unsafe {
                        std::arch::asm!(
                            $(concat!("movi v", $n, ".2d, #0"),)*
                            "ldr q31, [x1]",
                            "2:",
                            $(concat!($before, $n, $after),)*
                            "subs x0, x0, #1",
                            "b.ne 2b",
                            inout("x0") TURNS => _,
                            in("x1") &raw const FACTORS,
                            clobber_abi("C"),
                        );
                    }
                    (TURNS * 20 * $operations) as f64
                }
                // SAFETY: the feature is present.
                std::arch::is_aarch64_feature_detected!($feature).then_some::<fn() -> f64>(|| unsafe { spin() })
            }};
        }
        let dots = turns!("dotprod", 32, "sdot v" ".4s, v31.16b, v31.16b");
        Self {
            f32: turns!("neon", 8, "fmla v" ".4s, v31.4s, v31.4s"),
            bf16: turns!("bf16", 16, "bfdot v" ".4s, v31.8h, v31.8h"),
            int8: turns!("i8mm", 64, "smmla v" ".4s, v31.16b, v31.16b").or(dots),
            read: read::<std::arch::aarch64::uint8x16_t>,
        }
    }
}

#[cfg(not(any(target_arch = "x86_64", target_arch = "aarch64")))]
impl Loops {
    pub fn up_to(_: Isa) -> Self {
        PORTABLE
    }
}
