//! The C side of `src/backend/gpu/declarations.rs`.

use std::fmt::Write;

/// The text of `kernels/abi.h`, and the names of the kernels.
pub fn generate() -> (String, Vec<&'static str>) {
    let mut text = String::from(
        "// Written by `cargo xtask kernels` from src/backend/gpu/declarations.rs, which explains it.\n",
    );
    let mut names = Vec::new();

    macro_rules! declarations {
        ($($all:tt)*) => {{ $($all)* }};
    }
    macro_rules! emit {
        ($($format:tt)*) => { writeln!(text, $($format)*).expect("a string takes any text") };
    }
    macro_rules! constants {
        ($($(#[$doc:meta])* $name:ident = $value:expr;)*) => {
            emit!("");
            $(emit!("#define {} {}", stringify!($name), stringify!($value));)*
        };
    }
    macro_rules! enumeration {
        ($($name:ident,)*) => { emit!("\nenum {{ {} }};", [$(stringify!($name)),*].join(", ")); };
    }
    macro_rules! records {
        ($($(#[$doc:meta])* $name:ident {
            $($(#[$field_doc:meta])* $field:ident: $type:ident $([$len:expr])?,)*
        })*) => {
            emit!("");
            $(
                let fields = concat!($(stringify!($type), " ", stringify!($field), $("[", stringify!($len), "]",)? "; ",)*);
                emit!("typedef struct {{ {fields}}} {};", stringify!($name));
            )*
        };
    }
    macro_rules! kernels {
        ($($name:ident($($buffer:ident),*): $params:ident in $file:literal;)*) => {
            emit!("");
            $(
                let buffers = concat!($("Bytes ", stringify!($buffer), ", ",)*);
                let (name, params) = (stringify!($name), stringify!($params));
                emit!("#define PARAMETERS_{name} Bytes state, {buffers}i64 first_block, BY_VALUE {params} p");
                names.push(name);
            )*
            emit!("\n#define EACH_KERNEL(X){}", concat!($(" X(", stringify!($name), ")",)*));
        };
    }

    include!("../../../src/backend/gpu/declarations.rs");
    (text, names)
}
