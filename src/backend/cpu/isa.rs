//! Which instructions this processor has.

use std::fmt;

/// A family of vector instructions. The best one is chosen at run time.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
#[non_exhaustive]
pub enum Isa {
    /// Plain Rust, for any processor.
    Scalar,
    /// arm64's Advanced SIMD, with its dot-product, i8mm and bf16 extensions where present.
    Neon,
    /// AVX2 with FMA and F16C.
    Avx2,
    /// AVX-512 F, BW, DQ and VL, with VNNI and BF16 where present.
    Avx512,
}

impl Isa {
    /// Every instruction set, from the narrowest.
    pub const ALL: [Self; 4] = [Self::Scalar, Self::Neon, Self::Avx2, Self::Avx512];

    /// The name that `DLKERN_ISA` takes.
    pub const fn name(self) -> &'static str {
        match self {
            Self::Scalar => "scalar",
            Self::Neon => "neon",
            Self::Avx2 => "avx2",
            Self::Avx512 => "avx512",
        }
    }

    /// The instruction sets that this processor runs, from the narrowest.
    pub fn available() -> impl Iterator<Item = Self> + Clone {
        Self::ALL
            .into_iter()
            .filter(|isa| Features::of(*isa).is_some())
    }
}

impl fmt::Display for Isa {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}

/// Proof that the processor runs an instruction set, and which of its extensions.
#[derive(Clone, Copy)]
pub(super) struct Features {
    isa: Isa,
    bf16: bool,
    int8: bool,
    int8_matrix: bool,
}

impl Features {
    const SCALAR: Self = Self {
        isa: Isa::Scalar,
        bf16: false,
        int8: false,
        int8_matrix: false,
    };

    /// The best that is present and not above `limit`.
    pub fn detect(limit: Option<Isa>) -> Self {
        let allowed = Isa::ALL
            .into_iter()
            .filter(|&isa| limit.is_none_or(|limit| isa <= limit));
        allowed.rev().find_map(Self::of).unwrap_or(Self::SCALAR)
    }

    fn of(isa: Isa) -> Option<Self> {
        #[cfg(target_arch = "aarch64")]
        use std::arch::is_aarch64_feature_detected as has;
        #[cfg(target_arch = "x86_64")]
        use std::arch::is_x86_feature_detected as has;
        match isa {
            Isa::Scalar => Some(Self::SCALAR),
            #[cfg(target_arch = "aarch64")]
            Isa::Neon => Some(Self {
                isa,
                bf16: has!("bf16"),
                int8: has!("dotprod"),
                int8_matrix: has!("dotprod") && has!("i8mm"),
            }),
            #[cfg(target_arch = "x86_64")]
            Isa::Avx2 if has!("avx2") && has!("fma") && has!("f16c") => Some(Self {
                isa,
                ..Self::SCALAR
            }),
            #[cfg(target_arch = "x86_64")]
            Isa::Avx512
                if has!("avx512f") && has!("avx512bw") && has!("avx512dq") && has!("avx512vl") =>
            {
                Self::of(Isa::Avx2).map(|_| Self {
                    isa,
                    bf16: has!("avx512bf16"),
                    int8: has!("avx512vnni"),
                    int8_matrix: false,
                })
            }
            _ => None,
        }
    }

    #[inline]
    pub fn isa(self) -> Isa {
        self.isa
    }

    /// Whether there is a dot product of `bf16` pairs.
    #[inline]
    pub fn bf16(self) -> bool {
        self.bf16
    }

    /// Whether there is a dot product of four bytes.
    #[inline]
    pub fn int8(self) -> bool {
        self.int8
    }

    /// Whether there is also a product of 2 by 8 bytes with 8 by 2.
    #[inline]
    pub fn int8_matrix(self) -> bool {
        self.int8_matrix
    }
}

impl fmt::Display for Features {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let int8 = if self.isa == Isa::Neon {
            "dotprod"
        } else {
            "vnni"
        };
        let extensions = [
            (self.bf16, "bf16"),
            (self.int8, int8),
            (self.int8_matrix(), "i8mm"),
        ];
        self.isa.fmt(f)?;
        extensions
            .iter()
            .filter(|(present, _)| *present)
            .try_for_each(|(_, name)| write!(f, "+{name}"))
    }
}
