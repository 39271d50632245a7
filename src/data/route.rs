//! The names of ops and routes, and the record of which route ran.

use std::fmt;
use std::str::FromStr;

use crate::Error;

/// Declares an enum whose variants have the names that scripts use.
macro_rules! named {
    ($(#[$meta:meta])* $ty:ident as $what:literal { $($(#[$doc:meta])* $variant:ident = $name:literal,)* }) => {
        $(#[$meta])*
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
        #[non_exhaustive]
        pub enum $ty {
            $(#[doc = concat!("`", $name, "`")] $(#[$doc])* $variant,)*
        }

        impl $ty {
            /// Every value, in the order of declaration.
            pub const ALL: [Self; [$($name),*].len()] = [$(Self::$variant),*];

            /// The name in snake case.
            pub const fn name(self) -> &'static str {
                (const { &[$($name),*] })[self as usize]
            }
        }

        impl fmt::Display for $ty {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.pad(self.name())
            }
        }

        impl FromStr for $ty {
            type Err = Error;

            fn from_str(name: &str) -> Result<Self, Error> {
                Error::lookup($what, name, Self::ALL.into_iter(), Self::name)
            }
        }
    };
}

named! {
    /// Where an op's kernel comes from. Routes are tried in this order.
    Route as "route" {
        /// is a launcher in the attached kernel library.
        Library = "library",
        /// is the GPU vendor's library.
        Vendor = "vendor",
        /// is dlkern's own kernel.
        Builtin = "builtin",
        /// is a sequence of simpler ops on the same device.
        Composed = "composed",
    }
}

named! {
    /// An op, as errors, reports and `DLKERN_DISABLE` name it.
    Op as "op" {
        Add = "add", Sub = "sub", Mul = "mul", Div = "div", Pow = "pow",
        Maximum = "maximum", Minimum = "minimum", Swiglu = "swiglu",
        Neg = "neg", Abs = "abs", Exp = "exp", Log = "log", Sin = "sin", Cos = "cos", Tanh = "tanh",
        Sqrt = "sqrt", Rsqrt = "rsqrt", Sigmoid = "sigmoid", Relu = "relu", Silu = "silu", Gelu = "gelu",
        Sum = "sum", Mean = "mean", Max = "max", Argmax = "argmax", Softmax = "softmax",
        RmsNorm = "rms_norm", AddRmsNorm = "add_rms_norm", LayerNorm = "layer_norm",
        Matmul = "matmul", Linear = "linear", Rope = "rope", Attention = "attention",
        Repeat = "repeat", RepeatInterleave = "repeat_interleave", Permute = "permute",
        Concat = "concat", Gather = "gather", ScatterAdd = "scatter_add", Append = "append",
        Cast = "cast", Quantize = "quantize", Dequantize = "dequantize",
    }
}

impl Op {
    /// Whether the op has a [`Route::Composed`], and so can be disabled.
    pub const fn is_fused(self) -> bool {
        use Op::*;
        matches!(
            self,
            Swiglu
                | Softmax
                | RmsNorm
                | AddRmsNorm
                | LayerNorm
                | Linear
                | Rope
                | Attention
                | RepeatInterleave
        )
    }
}

/// Why a route that exists was passed over.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Skip {
    /// The attached library lacks this symbol.
    Missing(&'static str),
    /// The route does not accept the call's dtype, layout or size.
    Unfit(&'static str),
    /// The op is disabled, in code or by `DLKERN_DISABLE`.
    Disabled,
    /// Another route is required.
    NotRequired,
}

impl fmt::Display for Skip {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Missing(symbol) => write!(f, "the library lacks `{symbol}`"),
            Self::Unfit(why) => f.write_str(why),
            Self::Disabled => f.write_str("the op is disabled"),
            Self::NotRequired => f.write_str("another route is required"),
        }
    }
}

/// Which route an op took, and why it passed over earlier ones.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Dispatch {
    /// The op that ran.
    pub op: Op,
    /// The route that it took.
    pub route: Route,
    /// By route. Nothing follows the last, so that one is never passed over.
    pub(crate) skips: [Option<Skip>; Route::ALL.len() - 1],
}

impl Dispatch {
    /// The earlier routes that exist for this op on this device, each with its reason.
    pub fn skipped(&self) -> impl Iterator<Item = (Route, Skip)> + use<> {
        let all = Route::ALL.into_iter().zip(self.skips);
        all.filter_map(|(route, skip)| Some((route, skip?)))
    }

    /// The symbol that the attached library lacked for this op.
    pub fn missing(&self) -> Option<&'static str> {
        match self.skips[Route::Library as usize] {
            Some(Skip::Missing(symbol)) => Some(symbol),
            _ => None,
        }
    }
}

impl fmt::Display for Dispatch {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}: {}", self.op, self.route)?;
        self.skipped()
            .try_for_each(|(route, skip)| write!(f, " (not {route}: {skip})"))
    }
}
