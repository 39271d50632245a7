//! The trampoline's address, its unwind information, and the checks before it.

use std::backtrace::Backtrace;
use std::ffi::c_void;
use std::ptr::NonNull;

use dlkern::loader::{Abi, CallError, Element, Function, Signature, Type, Value};

use crate::symbols::stated_address;

fn prepare(function: *const (), signature: &str) -> Function {
    Function::at(
        NonNull::new(function as *mut c_void).unwrap(),
        &signature.parse().unwrap(),
    )
    .unwrap()
}

#[unsafe(no_mangle)]
extern "C" fn dlkern_test_anchor() -> i32 {
    0x5eed
}

#[test]
fn the_address_called_is_the_trampolines_first_instruction() {
    // `push rbp; mov rbp, rsp`, or `stp x29, x30, [sp, #-16]!`
    let first = if cfg!(target_arch = "x86_64") {
        [0x55, 0x48, 0x89, 0xe5]
    } else {
        [0xfd, 0x7b, 0xbf, 0xa9]
    };
    assert_eq!(unsafe { Abi::trampoline().cast::<[u8; 4]>().read() }, first);

    let program = std::fs::read(std::env::current_exe().unwrap()).unwrap();
    let stated = stated_address(&program, |name| {
        name.contains("4call10trampoline10trampoline")
    });
    let anchor = stated_address(&program, |name| name == "dlkern_test_anchor");
    let slide = (dlkern_test_anchor as *const () as u64).wrapping_sub(anchor);
    assert_eq!(Abi::trampoline() as u64, stated.wrapping_add(slide));
}

/// Takes 11 arguments, so that some are on the stack under every convention.
#[rustfmt::skip]
extern "C-unwind" fn deep(
    trace: *mut c_void, _: u8, _: u8, _: u8, _: u8, _: u8, _: u8, _: u8, _: u8, _: u8, fail: u8,
) {
    unsafe { *trace.cast::<String>() = Backtrace::force_capture().to_string() };
    assert!(fail == 0, "on purpose");
}

#[inline(never)]
fn frame_above_the_trampoline(fail: u8) -> String {
    let mut trace = String::new();
    let mut arguments = [Value::from(fail); 11];
    arguments[0] = (&raw mut trace).cast::<c_void>().into();
    let function = prepare(
        deep as _,
        &format!("(*mut void{}) -> void", ", u8".repeat(10)),
    );
    unsafe { function.call(&arguments) }.unwrap();
    trace
}

#[test]
fn a_backtrace_and_a_panic_cross_the_trampoline() {
    let trace = frame_above_the_trampoline(0);
    let frames = [
        "deep",
        "trampoline::trampoline",
        "frame_above_the_trampoline",
        "a_backtrace_and",
    ];
    let places = frames.map(|frame| {
        trace
            .find(frame)
            .unwrap_or_else(|| panic!("no {frame}: {trace}"))
    });
    assert!(places.is_sorted(), "{trace}");
    assert!(std::panic::catch_unwind(|| frame_above_the_trampoline(1)).is_err());
}

#[test]
fn arguments_are_checked_before_the_call() {
    extern "C" fn sum(values: *const f32, count: i32) -> f32 {
        unsafe { std::slice::from_raw_parts(values, count as usize) }
            .iter()
            .sum()
    }
    let function = prepare(sum as _, "(*const f32, i32) -> f32");
    let call = |arguments: &[Value]| unsafe { function.call(arguments) };
    let mut values = [1.0f32, 2.0];
    let pointer = values.as_mut_ptr();
    assert_eq!(
        call(&[pointer.into(), 2i32.into()]).unwrap().get::<f32>(),
        Some(3.0)
    );
    assert_eq!(
        call(&[pointer.cast_const().into(), 1i32.into()])
            .unwrap()
            .get::<f64>(),
        None
    );
    assert_eq!(
        call(&[pointer.into()]),
        Err(CallError::Count {
            expected: 2,
            given: 1
        })
    );
    let wrong = |index, expected, given| {
        Err(CallError::Argument {
            index,
            expected,
            given,
        })
    };
    assert_eq!(
        call(&[pointer.into(), 2i64.into()]),
        wrong(1, Type::I32, Type::I64)
    );
    let (floats, bytes) = (Type::Const(Element::F32), Type::Mut(Element::U8));
    assert_eq!(
        call(&[pointer.cast::<u8>().into(), 2i32.into()]),
        wrong(0, floats, bytes)
    );

    let writer = prepare(sum as _, "(*mut f32, i32) -> f32");
    let outcome = unsafe { writer.call(&[pointer.cast_const().into(), 2i32.into()]) };
    assert_eq!(outcome, wrong(0, Type::Mut(Element::F32), floats));
}

#[test]
fn a_signature_that_cannot_be_passed_is_refused() {
    let refusal = |parameters: Vec<Type>, result| {
        Function::at(NonNull::dangling(), &Signature::new(parameters, result)).unwrap_err()
    };
    assert_eq!(
        refusal(vec![Type::I8; 33], Type::Void),
        CallError::TooManyParameters(33)
    );
    assert_eq!(
        refusal(vec![Type::Void], Type::Void),
        CallError::Unpassable(Type::Void)
    );
    assert_eq!(
        refusal(vec![], Type::Other),
        CallError::Unpassable(Type::Other)
    );
}

#[test]
fn narrow_integers_are_extended_by_their_own_sign() {
    for (value, bits) in [
        (Value::from(-2i8), -2),
        (254u8.into(), 254),
        ((-2i32).into(), -2),
        (u32::MAX.into(), 0xffff_ffff),
    ] {
        assert_eq!(value.to_bits() as i64, bits);
        assert_eq!(
            Value::from_bits(value.type_of(), bits as u64 ^ 1 << 50),
            value
        );
    }
}
