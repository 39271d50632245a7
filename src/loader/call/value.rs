//! Arguments and results whose type is known only at run time.

use std::ffi::c_void;
use std::fmt;

use super::{Element, Type};

/// The queue that a launcher is to use: a `cudaStream_t`, or null on the CPU.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(transparent)]
pub struct Stream(pub *mut c_void);

impl Stream {
    /// What launchers get on the CPU.
    pub const NULL: Self = Self(std::ptr::null_mut());
}

mod sealed {
    /// A value as a register holds it. Integers are extended to 64 bits by their own sign,
    /// which clang's and Apple's callees rely on.
    pub trait Bits {
        fn into_bits(self) -> u64;
        fn from_register(bits: u64) -> Self;
    }
}

/// A Rust type that a [`Type`] describes.
pub trait CType: sealed::Bits + Copy {
    /// The description.
    const TYPE: Type;
}

/// A Rust type that an [`Element`] describes.
pub trait Pointee {
    /// The description.
    const ELEMENT: Element;
}

macro_rules! c_type {
    ($(<$pointee:ident>)? for $rust:ty = $type:expr, |$value:pat_param| $into:expr, |$bits:pat_param| $from:expr) => {
        impl$(<$pointee: Pointee>)? CType for $rust {
            const TYPE: Type = $type;
        }
        impl$(<$pointee: Pointee>)? sealed::Bits for $rust {
            #[inline]
            fn into_bits(self) -> u64 {
                let $value = self;
                $into
            }
            #[inline]
            fn from_register($bits: u64) -> Self {
                $from
            }
        }
    };
}

macro_rules! integers {
    ($($rust:ty = $variant:ident),*) => {$(
        c_type!(for $rust = Type::$variant, |value| value as u64, |bits| bits as $rust);
        pointees!($rust = $variant);
    )*};
}

macro_rules! pointees {
    ($($rust:ty = $variant:ident),*) => {$(
        impl Pointee for $rust {
            const ELEMENT: Element = Element::$variant;
        }
    )*};
}

integers!(
    i8 = I8,
    u8 = U8,
    i16 = I16,
    u16 = U16,
    i32 = I32,
    u32 = U32,
    i64 = I64,
    u64 = U64
);
integers!(isize = I64, usize = U64);
pointees!(c_void = Void, f32 = F32, f64 = F64);
#[cfg(feature = "cpu")]
pointees!(half::f16 = F16, half::bf16 = Bf16);
c_type!(for f32 = Type::F32, |value| value.to_bits().into(), |bits| f32::from_bits(bits as u32));
c_type!(for f64 = Type::F64, |value| value.to_bits(), |bits| f64::from_bits(bits));
c_type!(for () = Type::Void, |()| 0, |_| ());
c_type!(for Stream = Type::Stream, |value| value.0 as u64, |bits| Stream(bits as _));
c_type!(<T> for *const T = Type::Const(T::ELEMENT), |value| value as u64, |bits| bits as _);
c_type!(<T> for *mut T = Type::Mut(T::ELEMENT), |value| value as u64, |bits| bits as _);

/// An argument or a result, with its type. Make one with `into()`.
///
/// Two are equal if their types and bits are, so a NaN equals itself.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Value {
    pub(super) bits: u64,
    /// The type as one integer, so that checking an argument is one comparison.
    pub(super) code: u32,
}

impl Type {
    #[inline]
    pub(super) const fn code(self) -> u32 {
        let class = match self {
            Self::Const(_) => 1,
            Self::Mut(_) => 2,
            Self::Stream => 3,
            Self::Other => 4,
            _ => 0,
        };
        class << 8 | self.element() as u32
    }

    pub(super) fn from_code(code: u32) -> Self {
        Self::all()
            .find(|known| known.code() == code)
            .unwrap_or(Self::Other)
    }
}

/// Which bits of a register a type defines. A callee leaves the others as it likes.
#[derive(Clone, Copy, Debug)]
pub(super) struct Width {
    mask: u64,
    sign: u64,
}

impl Width {
    pub(super) fn of(of: Type) -> Self {
        let mask = u64::MAX >> (64 - 8 * of.size_bytes());
        match of {
            Type::Void => Self { mask: 0, sign: 0 },
            Type::I8 | Type::I16 | Type::I32 => Self {
                mask,
                sign: mask / 2 + 1,
            },
            _ => Self { mask, sign: 0 },
        }
    }

    #[inline]
    pub(super) fn extend(self, bits: u64) -> u64 {
        ((bits & self.mask) ^ self.sign).wrapping_sub(self.sign)
    }
}

impl Value {
    /// A value of a type chosen at run time, from the low bits of `bits`: an integer's two's
    /// complement, a float's encoding, or an address.
    pub fn from_bits(of: Type, bits: u64) -> Self {
        Self {
            bits: Width::of(of).extend(bits),
            code: of.code(),
        }
    }

    /// The inverse of [`from_bits`](Self::from_bits). Signed integers are extended by their sign.
    pub fn to_bits(self) -> u64 {
        self.bits
    }

    /// The value's type.
    pub fn type_of(self) -> Type {
        Type::from_code(self.code)
    }

    /// The value, if `T` is its type.
    #[inline]
    pub fn get<T: CType>(self) -> Option<T> {
        (self.code == T::TYPE.code()).then(|| T::from_register(self.bits))
    }
}

impl<T: CType> From<T> for Value {
    #[inline]
    fn from(value: T) -> Self {
        Self {
            bits: value.into_bits(),
            code: T::TYPE.code(),
        }
    }
}

impl fmt::Debug for Value {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let bits = self.to_bits();
        match self.type_of() {
            Type::F32 => write!(f, "{:?}f32", f32::from_bits(bits as u32)),
            Type::F64 => write!(f, "{:?}f64", f64::from_bits(bits)),
            of @ (Type::I8 | Type::I16 | Type::I32 | Type::I64) => write!(f, "{}{of}", bits as i64),
            of => write!(f, "{bits:#x} as {of}"),
        }
    }
}
