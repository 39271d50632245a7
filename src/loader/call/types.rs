//! The C types that a signature is made of, and their spelling in a manifest.

use std::borrow::Cow;
use std::fmt;
use std::str::FromStr;

use crate::loader::joined;

macro_rules! elements {
    ($($variant:ident $name:literal $c_name:literal,)*) => {
        /// What a pointer points to.
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        #[non_exhaustive]
        pub enum Element {
            $(#[doc = concat!("`", $c_name, "`")] $variant,)*
        }

        impl Element {
            const POINTERS: &[Type] = &[$(Type::Const(Self::$variant), Type::Mut(Self::$variant)),*];

            /// Its name in a manifest.
            pub const fn name(self) -> &'static str {
                match self { $(Self::$variant => $name,)* }
            }

            /// Its name in C.
            pub const fn c_name(self) -> &'static str {
                match self { $(Self::$variant => $c_name,)* }
            }
        }
    };
}

elements! {
    Void "void" "void",
    I8 "i8" "int8_t",
    U8 "u8" "uint8_t",
    I16 "i16" "int16_t",
    U16 "u16" "uint16_t",
    I32 "i32" "int32_t",
    U32 "u32" "uint32_t",
    I64 "i64" "int64_t",
    U64 "u64" "uint64_t",
    F16 "f16" "dlkern_f16",
    Bf16 "bf16" "dlkern_bf16",
    F32 "f32" "float",
    F64 "f64" "double",
}

/// The type of a parameter or a result.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Type {
    /// No result.
    Void,
    /// `int8_t`
    I8,
    /// `uint8_t`
    U8,
    /// `int16_t`
    I16,
    /// `uint16_t`
    U16,
    /// `int32_t`
    I32,
    /// `uint32_t`
    U32,
    /// `int64_t`
    I64,
    /// `uint64_t`
    U64,
    /// `float`
    F32,
    /// `double`
    F64,
    /// A pointer that the function only reads through.
    Const(Element),
    /// A pointer that the function may write through.
    Mut(Element),
    /// The device's [`Stream`](super::Stream).
    Stream,
    /// A type in a table that no manifest can describe, such as a struct or a callback.
    Other,
}

impl Type {
    /// Every type that a manifest can name.
    pub fn all() -> impl Iterator<Item = Self> {
        use Type::*;
        let others: &[Self] = &[Void, I8, U8, I16, U16, I32, U32, I64, U64, F32, F64, Stream];
        others.iter().chain(Element::POINTERS).copied()
    }

    /// The type's name in a manifest, in two parts so that a `const` can join them.
    pub const fn spelling(self) -> [&'static str; 2] {
        let prefix = match self {
            Self::Const(_) => "*const ",
            Self::Mut(_) => "*mut ",
            Self::Stream => return ["", "stream"],
            Self::Other => return ["", "?"],
            _ => "",
        };
        [prefix, self.element().name()]
    }

    /// What a pointer points to, or a number's own type.
    pub const fn element(self) -> Element {
        match self {
            Self::Void | Self::Stream | Self::Other => Element::Void,
            Self::I8 => Element::I8,
            Self::U8 => Element::U8,
            Self::I16 => Element::I16,
            Self::U16 => Element::U16,
            Self::I32 => Element::I32,
            Self::U32 => Element::U32,
            Self::I64 => Element::I64,
            Self::U64 => Element::U64,
            Self::F32 => Element::F32,
            Self::F64 => Element::F64,
            Self::Const(element) | Self::Mut(element) => element,
        }
    }

    pub(super) const fn is_float(self) -> bool {
        matches!(self, Self::F32 | Self::F64)
    }

    pub(super) const fn size_bytes(self) -> usize {
        match self {
            Self::I8 | Self::U8 => 1,
            Self::I16 | Self::U16 => 2,
            Self::I32 | Self::U32 | Self::F32 => 4,
            _ => 8,
        }
    }
}

impl fmt::Display for Type {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        self.spelling()
            .iter()
            .try_for_each(|part| f.write_str(part))
    }
}

impl FromStr for Type {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let text = text.trim_ascii();
        let is_it = |[prefix, name]: [&str; 2]| text.strip_prefix(prefix) == Some(name);
        Self::all()
            .find(|known| is_it(known.spelling()))
            .ok_or_else(|| format!("unknown type {text:?}"))
    }
}

/// A C function's parameters and result. It prints and parses as `(*const f32, i32) -> i32`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Signature {
    /// The parameters, in order.
    pub parameters: Cow<'static, [Type]>,
    /// The result.
    pub result: Type,
}

impl Signature {
    /// A signature from its parts.
    pub fn new(parameters: impl Into<Vec<Type>>, result: Type) -> Self {
        Self {
            parameters: Cow::Owned(parameters.into()),
            result,
        }
    }
}

impl fmt::Display for Signature {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let parameters = joined(self.parameters.iter(), ", ");
        write!(f, "({parameters}) -> {}", self.result)
    }
}

impl FromStr for Signature {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let parts = text
            .trim_ascii()
            .strip_prefix('(')
            .and_then(|rest| rest.split_once(')'));
        let parts =
            parts.and_then(|(list, rest)| Some((list, rest.trim_ascii().strip_prefix("->")?)));
        let (list, result) = parts.ok_or("a signature reads `(type, ...) -> type`")?;
        let mut parameters = Vec::new();
        for parameter in list.trim_ascii().split_terminator(',') {
            parameters.push(parameter.parse()?);
        }
        Ok(Self::new(parameters, result.parse()?))
    }
}
