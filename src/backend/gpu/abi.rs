//! The Rust side of `declarations.rs`.

macro_rules! declarations {
    ($($all:tt)*) => { $($all)* };
}

macro_rules! constants {
    ($($(#[$doc:meta])* $name:ident = $value:expr;)*) => {
        $($(#[$doc])* pub const $name: i32 = $value;)*
    };
}

macro_rules! enumeration {
    ($($name:ident,)*) => { enumeration!(@from 0; $($name)*); };
    (@from $value:expr;) => {};
    (@from $value:expr; $name:ident $($rest:ident)*) => {
        pub const $name: i32 = $value;
        enumeration!(@from $name + 1; $($rest)*);
    };
}

macro_rules! field_type {
    ($type:ident) => {
        $type
    };
    ($type:ident $len:expr) => {
        [$type; $len as usize]
    };
}

macro_rules! records {
    ($($(#[$doc:meta])* $name:ident {
        $($(#[$field_doc:meta])* $field:ident: $type:ident $([$len:expr])?,)*
    })*) => {$(
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, Default)]
        #[repr(C)]
        pub struct $name {
            $($(#[$field_doc])* pub $field: field_type!($type $($len)?),)*
        }
    )*};
}

macro_rules! kernels {
    ($($name:ident($($buffer:ident),*): $params:ident in $file:literal;)*) => {
        /// The built-in kernels, typed by their parameters and their number of buffers.
        #[allow(non_upper_case_globals, non_camel_case_types)]
        pub mod kernel {
            use super::*;

            enum Index { $($name,)* }

            pub const COUNT: usize = [$(Index::$name),*].len();

            $(pub const $name: Typed<$params, { [$(stringify!($buffer)),*].len() }> = Typed {
                builtin: Builtin {
                    index: Index::$name as usize,
                    symbol: concat!("dlk_", stringify!($name)),
                    #[cfg(feature = "opencl")]
                    source: include_str!(concat!("../../../kernels/", $file)),
                },
                params: std::marker::PhantomData,
            };)*
        }
    };
}

/// A built-in kernel. It takes `state`, its buffers, the number of its first block, and its parameters.
pub struct Builtin {
    pub index: usize,
    pub symbol: &'static str,
    /// The text of the file that defines it.
    #[cfg(feature = "opencl")]
    pub source: &'static str,
}

#[cfg(feature = "opencl")]
impl Builtin {
    /// The threads in a block of every one.
    pub const THREADS: u64 = BLOCK as u64;
    /// The one that nearly every program needs, since it also makes zeros.
    pub const COPY: Self = kernel::copy.builtin;
}

/// A [`Builtin`] whose parameters are a `P` and which takes `BUFFERS` buffers.
pub struct Typed<P, const BUFFERS: usize> {
    pub builtin: Builtin,
    params: std::marker::PhantomData<P>,
}

include!("declarations.rs");
