//! The names of the quantised block formats.

use std::fmt;
use std::str::FromStr;

use super::blocks::{self, BlockSpec};
use crate::Error;

macro_rules! formats {
    ($($(#[$doc:meta])* $variant:ident = $spec:ident,)*) => {
        /// A quantised format, byte for byte as ggml lays it out.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
        #[non_exhaustive]
        pub enum Quant {
            $($(#[$doc])* $variant,)*
        }

        impl Quant {
            /// Every format, in the order of declaration.
            pub const ALL: [Self; [$(Self::$variant),*].len()] = [$(Self::$variant),*];

            /// Where each bit of a block lies.
            #[inline(always)]
            pub(crate) const fn spec(self) -> &'static BlockSpec {
                const SPECS: &[BlockSpec; Quant::ALL.len()] = &[$(blocks::$spec),*];
                &SPECS[self as usize]
            }
        }
    };
}

formats! {
    /// 4-bit codes and a scale per 32 values.
    Q4_0 = Q4_0,
    /// 4-bit codes, a scale and a minimum per 32 values.
    Q4_1 = Q4_1,
    /// 5-bit codes and a scale per 32 values.
    Q5_0 = Q5_0,
    /// 5-bit codes, a scale and a minimum per 32 values.
    Q5_1 = Q5_1,
    /// 8-bit codes and a scale per 32 values.
    Q8_0 = Q8_0,
    /// 2-bit codes in blocks of 256, with a scale and a minimum per 16 values.
    Q2K = Q2_K,
    /// 3-bit codes in blocks of 256, with a scale per 16 values.
    Q3K = Q3_K,
    /// 4-bit codes in blocks of 256, with a scale and a minimum per 32 values.
    Q4K = Q4_K,
    /// 5-bit codes in blocks of 256, with a scale and a minimum per 32 values.
    Q5K = Q5_K,
    /// 6-bit codes in blocks of 256, with a scale per 16 values.
    Q6K = Q6_K,
    /// 4-bit indices into a non-linear table, and a scale per 32 values.
    Iq4Nl = IQ4_NL,
    /// The table of [`Iq4Nl`](Self::Iq4Nl) in blocks of 256, with a scale per 32 values.
    Iq4Xs = IQ4_XS,
    /// 4-bit floats and a power-of-two scale per 32 values.
    Mxfp4 = MXFP4,
    /// 4-bit floats in blocks of 64, with an 8-bit float scale per 16 values.
    Nvfp4 = NVFP4,
}

impl Quant {
    /// ggml's name in lower case, as in `q4_k`.
    pub const fn name(self) -> &'static str {
        self.spec().name
    }

    /// The values in one block.
    pub const fn block_len(self) -> usize {
        self.spec().len
    }

    /// The bytes of one block.
    pub const fn block_bytes(self) -> usize {
        self.spec().bytes
    }

    /// Whether [`quantize`](crate::ops::quantize) can write this format. All can be read.
    pub const fn can_quantize(self) -> bool {
        use Quant::*;
        matches!(self, Q4_0 | Q4_1 | Q5_0 | Q5_1 | Q8_0 | Q4K | Q6K | Mxfp4)
    }
}

impl fmt::Display for Quant {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}

impl FromStr for Quant {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self, Error> {
        Error::lookup("format", name, Self::ALL.into_iter(), Self::name)
    }
}
