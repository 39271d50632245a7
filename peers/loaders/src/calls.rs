//! The cost of one call. Both sides are prepared once, with their arguments already in memory.

use std::hint::black_box;
use std::path::Path;
use std::time::Instant;

use dlkern::loader::{Function, Library, Signature, Type, Value};
use dlkern::table::Table;
use libffi::middle::{self, Arg, Cif, CodePtr};

use crate::{compare, compile};

dlkern::kernel_table! {
    struct Sums {
        required fn sum2(a: i64, b: i64) -> i64;
        optional fn maybe(a: i64, b: i64) -> i64 = "sum2";
    }
}

#[inline(never)]
fn nanoseconds(mut call: impl FnMut() -> i64) -> f64 {
    const CALLS: i64 = 200_000;
    let start = Instant::now();
    let total: i64 = (0..CALLS).map(|_| call()).sum();
    let elapsed = start.elapsed();
    assert_eq!(total, CALLS * call());
    elapsed.as_secs_f64() * 1e9 / CALLS as f64
}

pub fn run(folder: &Path) {
    // Integers, and a kernel's usual mix of wide, narrow and float arguments.
    let mix = [
        Type::I64,
        Type::I64,
        Type::I64,
        Type::I32,
        Type::I32,
        Type::F32,
        Type::I32,
    ];
    let signatures =
        [2, 8, 14].map(|count| mix.into_iter().cycle().take(count).collect::<Vec<_>>());
    let source = signatures.iter().map(|types| {
        let each = |text: &dyn Fn(usize) -> String| (0..types.len()).map(text).collect::<Vec<_>>();
        let parameters = each(&|i| format!("{} a{i}", types[i].element().c_name())).join(", ");
        let sum = each(&|i| format!("(int64_t)a{i}")).join(" + ");
        format!(
            "#include <stdint.h>\nint64_t sum{}({parameters}) {{ return {sum}; }}\n",
            types.len()
        )
    });
    let library =
        unsafe { Library::open(compile(folder, "sums", &source.collect::<String>())) }.unwrap();

    let sums = unsafe { Sums::bind(&library) }.unwrap();
    let plain: unsafe extern "C" fn(i64, i64) -> i64 =
        unsafe { library.function("sum2").unwrap().cast() };
    let plain = || nanoseconds(|| unsafe { black_box(&plain)(1, 2) });
    compare("call a required entry", "pointer", "ns", 101, || {
        [
            nanoseconds(|| unsafe { black_box(&sums).sum2(1, 2) }),
            plain(),
        ]
    });
    compare("call an optional entry", "pointer", "ns", 101, || {
        [
            nanoseconds(|| unsafe { black_box(&sums).maybe().unwrap()(1, 2) }),
            plain(),
        ]
    });

    for types in signatures {
        let symbol = library.function(&format!("sum{}", types.len())).unwrap();
        let function = Function::new(symbol, &Signature::new(&types[..], Type::I64)).unwrap();
        let (values, (ffi_types, ffi_values)): (Vec<Value>, (Vec<_>, Vec<Arg>)) = (types.iter())
            .map(|of| match of {
                Type::I64 => (Value::from(1i64), (middle::Type::i64(), Arg::new(&1i64))),
                Type::I32 => (Value::from(1i32), (middle::Type::i32(), Arg::new(&1i32))),
                _ => (Value::from(1f32), (middle::Type::f32(), Arg::new(&1f32))),
            })
            .unzip();
        let (cif, code) = (
            Cif::new(ffi_types, middle::Type::i64()),
            CodePtr::from_ptr(symbol.address()),
        );
        let ours = || {
            unsafe { black_box(&function).call(black_box(&values)) }
                .unwrap()
                .get()
                .unwrap()
        };
        let theirs = || unsafe { black_box(&cif).call::<i64>(code, black_box(&ffi_values)) };
        assert_eq!([ours(), theirs()], [types.len() as i64; 2]);
        let what = format!("call by trampoline, {} arguments", types.len());
        compare(&what, "libffi", "ns", 51, || {
            [nanoseconds(ours), nanoseconds(theirs)]
        });
    }
}
