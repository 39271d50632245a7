//! ggml's block layouts as data. Every back end decodes from these descriptions.
//!
//! A block is cut into groups. A value is `scale(group) * code + offset(group)`, where
//!
//! - the code comes from one or two bit [`Plane`]s and is mapped by [`Codes`];
//! - the scale is the block's [`Scale`] times the group's [`SubScales`] entry, if any;
//! - the offset, if any, is the block's `f16` at [`Offset::at`]: added as it is, or, with
//!   [`Offset::sub`], multiplied by the group's entry and subtracted.

/// One format.
#[derive(Debug)]
pub(crate) struct BlockSpec {
    pub name: &'static str,
    /// Values in a block.
    pub len: usize,
    /// Bytes in a block.
    pub bytes: usize,
    /// Values that share a scale: 16 or 32.
    pub group: usize,
    /// The low bits of each code.
    pub low: Plane,
    /// The bits above those.
    pub high: Option<Plane>,
    pub codes: Codes,
    pub scale: Scale,
    pub sub: Option<SubScales>,
    pub offset: Option<Offset>,
}

/// `bits` bits of every value in a block.
///
/// The first `span` values take the lowest bits of the first `span` bytes, the next `span` values
/// the next bits of the same bytes, and so on; when those bytes are full, the next `span` follow.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Plane {
    pub at: usize,
    pub bits: usize,
    pub span: usize,
}

/// A bit field within one byte of a block.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Field {
    pub byte: usize,
    pub shift: usize,
    pub bits: usize,
}

/// How stored bits become a signed integer.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Codes {
    /// Unsigned, less this number.
    Minus(u8),
    /// A two's-complement byte.
    Signed,
    /// An index into a table.
    Table(&'static [i8; 16]),
}

/// The floating-point scale, with the byte where it starts.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Scale {
    /// One `f16` for the block.
    Half(usize),
    /// One byte `e` for the block, meaning 2^(e - 128).
    Exponent(usize),
    /// One unsigned E4M3 byte for each group, halved. `0x7f` reads as zero.
    E4m3(usize),
}

/// A small integer for each group.
#[derive(Clone, Copy, Debug)]
pub(crate) struct SubScales {
    /// By group: the low bits, then the bits above them (which may be zero bits wide).
    pub fields: &'static [[Field; 2]],
    pub codes: Codes,
}

/// The additive term.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Offset {
    pub at: usize,
    pub sub: Option<SubScales>,
}

impl Plane {
    /// Where value `index` of the block has its bits.
    #[inline(always)]
    pub const fn field(self, index: usize) -> Field {
        let (run, runs_per_byte) = (index / self.span, 8 / self.bits);
        let byte = self.at + run / runs_per_byte * self.span + index % self.span;
        field(byte, run % runs_per_byte * self.bits, self.bits)
    }
}

const fn field(byte: usize, shift: usize, bits: usize) -> Field {
    Field { byte, shift, bits }
}

const fn plane(at: usize, bits: usize, span: usize) -> Plane {
    Plane { at, bits, span }
}

const NONE: Field = field(0, 0, 0);

/// Builds [`SubScales`] from an expression for group `$g`.
macro_rules! per_group {
    ($groups:literal, $codes:expr, |$g:ident| $fields:expr) => {
        Some(SubScales {
            fields: &const {
                let mut all = [[NONE; 2]; $groups];
                let mut $g = 0;
                while $g < $groups {
                    all[$g] = $fields;
                    $g += 1;
                }
                all
            },
            codes: $codes,
        })
    };
}

pub(crate) const Q4_0: BlockSpec = BlockSpec {
    name: "q4_0",
    len: 32,
    bytes: 18,
    group: 32,
    low: plane(2, 4, 16),
    high: None,
    codes: Codes::Minus(8),
    scale: Scale::Half(0),
    sub: None,
    offset: None,
};

pub(crate) const Q4_1: BlockSpec = BlockSpec {
    name: "q4_1",
    bytes: 20,
    low: plane(4, 4, 16),
    codes: Codes::Minus(0),
    offset: Some(Offset { at: 2, sub: None }),
    ..Q4_0
};

pub(crate) const Q5_0: BlockSpec = BlockSpec {
    name: "q5_0",
    bytes: 22,
    low: plane(6, 4, 16),
    high: Some(plane(2, 1, 1)),
    codes: Codes::Minus(16),
    ..Q4_0
};

pub(crate) const Q5_1: BlockSpec = BlockSpec {
    name: "q5_1",
    bytes: 24,
    low: plane(8, 4, 16),
    high: Some(plane(4, 1, 1)),
    ..Q4_1
};

pub(crate) const Q8_0: BlockSpec = BlockSpec {
    name: "q8_0",
    bytes: 34,
    low: plane(2, 8, 32),
    codes: Codes::Signed,
    ..Q4_0
};

pub(crate) const Q2_K: BlockSpec = BlockSpec {
    name: "q2_k",
    len: 256,
    bytes: 84,
    group: 16,
    low: plane(16, 2, 32),
    high: None,
    codes: Codes::Minus(0),
    scale: Scale::Half(80),
    sub: per_group!(16, Codes::Minus(0), |g| [field(g, 0, 4), NONE]),
    offset: Some(Offset {
        at: 82,
        sub: per_group!(16, Codes::Minus(0), |g| [field(g, 4, 4), NONE]),
    }),
};

pub(crate) const Q3_K: BlockSpec = BlockSpec {
    name: "q3_k",
    bytes: 110,
    low: plane(32, 2, 32),
    high: Some(plane(0, 1, 32)),
    codes: Codes::Minus(4),
    scale: Scale::Half(108),
    sub: per_group!(16, Codes::Minus(32), |g| [
        plane(96, 4, 8).field(g),
        plane(104, 2, 4).field(g)
    ]),
    offset: None,
    ..Q2_K
};

/// The twelve bytes that hold eight 6-bit scales (`half` 0) and eight 6-bit minima (`half` 1).
const fn six_bit(group: usize, half: usize) -> [Field; 2] {
    let byte = 4 + 4 * half + group % 4;
    if group < 4 {
        [field(byte, 0, 6), NONE]
    } else {
        [field(8 + group, 4 * half, 4), field(byte, 6, 2)]
    }
}

pub(crate) const Q4_K: BlockSpec = BlockSpec {
    name: "q4_k",
    len: 256,
    bytes: 144,
    group: 32,
    low: plane(16, 4, 32),
    high: None,
    codes: Codes::Minus(0),
    scale: Scale::Half(0),
    sub: per_group!(8, Codes::Minus(0), |g| six_bit(g, 0)),
    offset: Some(Offset {
        at: 2,
        sub: per_group!(8, Codes::Minus(0), |g| six_bit(g, 1)),
    }),
};

pub(crate) const Q5_K: BlockSpec = BlockSpec {
    name: "q5_k",
    bytes: 176,
    low: plane(48, 4, 32),
    high: Some(plane(16, 1, 32)),
    ..Q4_K
};

pub(crate) const Q6_K: BlockSpec = BlockSpec {
    name: "q6_k",
    len: 256,
    bytes: 210,
    group: 16,
    low: plane(0, 4, 64),
    high: Some(plane(128, 2, 32)),
    codes: Codes::Minus(32),
    scale: Scale::Half(208),
    sub: per_group!(16, Codes::Signed, |g| [field(192 + g, 0, 8), NONE]),
    offset: None,
};

pub(crate) const IQ4_NL: BlockSpec = BlockSpec {
    name: "iq4_nl",
    codes: Codes::Table(&[
        -127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113,
    ]),
    ..Q4_0
};

pub(crate) const IQ4_XS: BlockSpec = BlockSpec {
    name: "iq4_xs",
    len: 256,
    bytes: 136,
    low: plane(8, 4, 16),
    sub: per_group!(8, Codes::Minus(32), |g| [
        plane(4, 4, 1).field(g),
        plane(2, 2, 1).field(g)
    ]),
    ..IQ4_NL
};

pub(crate) const MXFP4: BlockSpec = BlockSpec {
    name: "mxfp4",
    bytes: 17,
    low: plane(1, 4, 16),
    // E2M1 values, doubled to make them integers; the scale is halved to match.
    codes: Codes::Table(&[0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12]),
    scale: Scale::Exponent(0),
    ..Q4_0
};

pub(crate) const NVFP4: BlockSpec = BlockSpec {
    name: "nvfp4",
    len: 64,
    bytes: 36,
    group: 16,
    low: plane(4, 4, 8),
    scale: Scale::E4m3(0),
    ..MXFP4
};
