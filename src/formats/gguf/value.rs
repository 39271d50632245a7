//! Metadata values, which borrow the file.

use std::fmt;

use super::reader::{Parsed, Reader};

/// Arrays within arrays are rare; this keeps a file from choosing the depth of the stack.
const MAX_DEPTH: usize = 8;

const STRING: u32 = 8;
const ARRAY: u32 = 9;
/// The bytes of a value, by its type's number. For a string or an array, the least it can take.
const VALUE_BYTES: [usize; 13] = [1, 1, 2, 2, 4, 4, 4, 1, 8, 12, 8, 8, 8];

/// A metadata value. Numbers are widened, since writers differ in the widths that they choose.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Value<'a> {
    /// An unsigned integer.
    Unsigned(u64),
    /// A signed integer.
    Signed(i64),
    /// An f32 or an f64.
    Float(f64),
    /// A boolean.
    Bool(bool),
    /// Text. It should be UTF-8, but some vocabularies hold other bytes.
    String(&'a [u8]),
    /// Values of one type.
    Array(Array<'a>),
}

impl<'a> Value<'a> {
    /// Any integer that is not negative.
    pub fn as_u64(self) -> Option<u64> {
        match self {
            Self::Unsigned(value) => Some(value),
            Self::Signed(value) => value.try_into().ok(),
            _ => None,
        }
    }

    /// Any number.
    pub fn as_f64(self) -> Option<f64> {
        match self {
            Self::Unsigned(value) => Some(value as f64),
            Self::Signed(value) => Some(value as f64),
            Self::Float(value) => Some(value),
            _ => None,
        }
    }

    /// A boolean.
    pub fn as_bool(self) -> Option<bool> {
        if let Self::Bool(value) = self {
            Some(value)
        } else {
            None
        }
    }

    /// The bytes of a string.
    pub fn as_bytes(self) -> Option<&'a [u8]> {
        if let Self::String(bytes) = self {
            Some(bytes)
        } else {
            None
        }
    }

    /// A string that is UTF-8.
    pub fn as_str(self) -> Option<&'a str> {
        str::from_utf8(self.as_bytes()?).ok()
    }

    /// An array.
    pub fn as_array(self) -> Option<Array<'a>> {
        if let Self::Array(array) = self {
            Some(array)
        } else {
            None
        }
    }

    /// Reads and checks a value whose type has the number `kind`.
    pub(super) fn read(reader: &mut Reader<'a>, kind: u32, depth: usize) -> Parsed<Self> {
        macro_rules! number {
            ($variant:ident, $ty:ty) => {
                Self::$variant(<$ty>::from_le_bytes(reader.bytes("value")?).into())
            };
        }
        Ok(match kind {
            0 => number!(Unsigned, u8),
            1 => number!(Signed, i8),
            2 => number!(Unsigned, u16),
            3 => number!(Signed, i16),
            4 => number!(Unsigned, u32),
            5 => number!(Signed, i32),
            6 => number!(Float, f32),
            7 => Self::Bool(reader.bytes("value")? != [0]),
            STRING => Self::String(reader.string("string length")?),
            ARRAY => Self::Array(Array::read(reader, depth)?),
            10 => number!(Unsigned, u64),
            11 => number!(Signed, i64),
            12 => number!(Float, f64),
            _ => return Err(format!("the value type {kind} is unknown")),
        })
    }
}

impl fmt::Display for Value<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Unsigned(value) => value.fmt(f),
            Self::Signed(value) => value.fmt(f),
            Self::Float(value) => write!(f, "{value:?}"),
            Self::Bool(value) => value.fmt(f),
            Self::String(bytes) => write!(f, "{:?}", String::from_utf8_lossy(bytes)),
            Self::Array(array) => write!(f, "{array:?}"),
        }
    }
}

/// An iterator over the values of an array.
#[derive(Clone, Copy, PartialEq)]
pub struct Array<'a> {
    kind: u32,
    len: usize,
    items: Reader<'a>,
}

impl<'a> Array<'a> {
    fn read(reader: &mut Reader<'a>, depth: usize) -> Parsed<Self> {
        if depth == MAX_DEPTH {
            return Err(format!("arrays are nested more than {MAX_DEPTH} deep"));
        }
        let kind = reader.u32("array type")?;
        let item_bytes = *VALUE_BYTES
            .get(kind as usize)
            .ok_or_else(|| format!("the array type {kind} is unknown"))?;
        let len = reader.count("array length", item_bytes)?;
        let mut start = *reader;
        if matches!(kind, STRING | ARRAY) {
            (0..len).try_for_each(|_| Value::read(reader, kind, depth + 1).map(drop))?;
        } else {
            reader.take(len * item_bytes);
        }
        Ok(Self {
            kind,
            len,
            items: Reader(start.take(start.0.len() - reader.0.len())),
        })
    }
}

impl<'a> Iterator for Array<'a> {
    type Item = Value<'a>;

    fn next(&mut self) -> Option<Value<'a>> {
        self.len = self.len.checked_sub(1)?;
        Value::read(&mut self.items, self.kind, 0).ok()
    }

    fn size_hint(&self) -> (usize, Option<usize>) {
        (self.len, Some(self.len))
    }
}

impl ExactSizeIterator for Array<'_> {}

impl fmt::Debug for Array<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "an array of {}", self.len)
    }
}
