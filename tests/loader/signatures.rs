//! Random signatures, callees that rustc compiles for them, and what those callees receive.

use std::fmt::Write;

use dlkern::loader::{Element, Function, MAX_ARGUMENTS, Signature, Type, Value};
use proptest::prelude::*;
use proptest::strategy::ValueTree;
use proptest::test_runner::TestRunner;

use crate::common::Fixtures;
use crate::support::open;

/// A callee's record: its arguments, its stack's misalignment, and what it is to return.
pub type Record = [u64; MAX_ARGUMENTS + 2];

#[derive(Debug)]
pub struct Case {
    pub signature: Signature,
    pub arguments: Vec<Value>,
    pub result: Value,
}

const INTEGERS: &[Type] = {
    use Type::*;
    &[
        I8,
        U8,
        I16,
        U16,
        I32,
        U32,
        I64,
        U64,
        Const(Element::F32),
        Mut(Element::Void),
        Stream,
    ]
};
const FLOATS: &[Type] = &[Type::F32, Type::F64];

/// Apple puts these at stack offsets 0, 2, 4, 8 and 16; AAPCS64 at 0, 8, 16, 24 and 32.
const PACKED: [Type; 5] = [Type::I8, Type::I16, Type::I32, Type::I8, Type::I64];

/// The first case fills the registers, then passes [`PACKED`].
pub fn cases() -> Vec<Case> {
    // Signatures of mostly one class are the ones that spill it to the stack.
    let parameters = (1..20u32).prop_flat_map(|floats| {
        let of = prop_oneof![
            20 - floats => prop::sample::select(INTEGERS),
            floats => prop::sample::select(FLOATS),
        ];
        prop::collection::vec(of, 0..=MAX_ARGUMENTS)
    });
    let result = prop::sample::select([INTEGERS, FLOATS, &[Type::Void]].concat());
    let bits = prop::collection::vec(any::<u64>(), MAX_ARGUMENTS + 1);
    let drawn = prop::collection::vec((parameters, result, bits), 400);
    let mut drawn = drawn
        .new_tree(&mut TestRunner::deterministic())
        .unwrap()
        .current();
    drawn[0].0 = [&[Type::I64; 8][..], &PACKED].concat();
    for (case, &of) in drawn[1..].iter_mut().zip(INTEGERS.iter().chain(FLOATS)) {
        case.0 = vec![of; MAX_ARGUMENTS];
    }
    let cases = drawn.into_iter().map(|(parameters, result, bits)| Case {
        arguments: parameters
            .iter()
            .zip(&bits)
            .map(|(&of, &bits)| Value::from_bits(of, bits))
            .collect(),
        result: Value::from_bits(result, bits[MAX_ARGUMENTS]),
        signature: Signature::new(parameters, result),
    });
    cases.collect()
}

fn rust_type(of: Type) -> String {
    match of {
        Type::Void => "()".into(),
        Type::Const(_) | Type::Mut(_) | Type::Stream => "*mut u8".into(),
        number => number.to_string(),
    }
}

/// `callee_N` for each case, and `record`, which gives the address of their [`Record`].
pub fn source(cases: &[Case]) -> String {
    let mut source = String::from(
        r#"static mut RECORD: [u64; 34] = [0; 34];
        #[unsafe(no_mangle)] extern "C" fn record() -> *mut [u64; 34] { &raw mut RECORD }
        #[repr(align(16))] struct Aligned(#[allow(dead_code)] u8);
        #[inline(never)] fn misalignment() -> u64 {
            core::hint::black_box(&Aligned(core::hint::black_box(0)) as *const Aligned) as u64 % 16
        }"#,
    );
    for (n, Case { signature, .. }) in cases.iter().enumerate() {
        let (mut parameters, mut body) = (String::new(), String::new());
        for (i, &of) in signature.parameters.iter().enumerate() {
            let bits = if FLOATS.contains(&of) {
                ".to_bits()"
            } else {
                ""
            };
            write!(parameters, "a{i}: {}, ", rust_type(of)).unwrap();
            write!(body, "RECORD[{i}] = a{i}{bits} as u64; ").unwrap();
        }
        let result = rust_type(signature.result);
        let value = match signature.result {
            Type::Void => String::new(),
            Type::F32 | Type::F64 => format!("{result}::from_bits(RECORD[33] as _)"),
            _ => format!("RECORD[33] as {result}"),
        };
        let body = format!("unsafe {{ {body} RECORD[32] = misalignment(); {value} }}");
        let head = format!("extern \"C\" fn callee_{n}({parameters}) -> {result}");
        writeln!(source, "#[unsafe(no_mangle)] {head} {{ {body} }}").unwrap();
    }
    source
}

/// Whether the callee that `call` reaches got the case's arguments on an aligned stack, and its
/// result came back.
pub fn agrees(case: &Case, record: *mut Record, call: impl FnOnce() -> Value) -> bool {
    let mut expected: Record = [0x5555; MAX_ARGUMENTS + 2];
    // The callee leaves bits above a narrow result in its register, if it likes.
    let noise = Value::from_bits(case.signature.result, 1 << 32).to_bits() == 0;
    expected[MAX_ARGUMENTS + 1] = case.result.to_bits() ^ (u64::from(noise) << 40);
    unsafe { record.write(expected) };
    let result = call();
    for (place, argument) in expected.iter_mut().zip(&case.arguments) {
        *place = argument.to_bits();
    }
    expected[MAX_ARGUMENTS] = 0;
    (unsafe { record.read() }, result) == (expected, case.result)
}

#[test]
fn the_trampoline_agrees_with_the_compiler() {
    let (dir, cases) = (Fixtures::new(), cases());
    // Optimised, so that callees rely on all that the convention promises.
    let library = open(dir.rust_with("callees", &source(&cases), &["-Copt-level=1"])).unwrap();
    let record: extern "C" fn() -> *mut Record =
        unsafe { library.function("record").unwrap().cast() };
    for (n, case) in cases.iter().enumerate() {
        let callee = library.function(&format!("callee_{n}")).unwrap();
        let function = Function::new(callee, &case.signature).unwrap();
        let call = || unsafe { function.call(&case.arguments) }.unwrap();
        assert!(agrees(case, record(), call), "{case:?}");
        assert_eq!(
            case.signature.to_string().parse().as_ref(),
            Ok(&case.signature)
        );
    }
}
