//! `kernel_table!`.

use std::ffi::c_void;

use dlkern::loader::{Element, Error, Library, Origin, SymbolProblem, Type};
use dlkern::table::{KernelLibrary, Launchers, Table};

use crate::common::Fixtures;
use crate::support::{c, portable};

#[repr(C)]
struct Pair(i32, i32);

dlkern::kernel_table! {
    struct Api {
        required fn add(a: i32, b: f32) -> f64;
        required fn total(pair: *const Pair, twice: Option<extern "C" fn(i32) -> i32>) -> i32 = "total_v2";
        optional fn store(place: *mut u8);
        optional fn newer() -> i32;
    }
}

const OLD: &str = "double add(int a, float b) { return a + b; }
    int total_v2(const int *pair, int (*twice)(int)) { return twice(pair[0] + pair[1]); }
    void store(unsigned char *place) { *place = 200; }";

#[test]
fn entries_are_called_and_an_absent_one_names_itself() {
    extern "C" fn twice(x: i32) -> i32 {
        2 * x
    }
    let dir = Fixtures::new();
    let path = c!(dir, "old", OLD);
    let api = unsafe { Api::open(&path) }.unwrap();
    let mut place = 0;
    unsafe {
        assert_eq!(api.add(1, 0.5), 1.5);
        assert_eq!(api.total(&Pair(3, 4), Some(twice)), 14);
        api.store().unwrap()(&mut place);
    }
    assert_eq!(place, 200);
    let error = api.newer().unwrap_err();
    assert_eq!((&*error.symbol, &*error.path), ("newer", path.as_path()));
    assert!(api.supports("total_v2") && !api.supports("newer") && !api.supports("unheard_of"));
    assert_eq!(
        api.report().present().collect::<Vec<_>>(),
        ["add", "total_v2", "store"]
    );
    assert_eq!(api.report().missing().collect::<Vec<_>>(), ["newer"]);
    assert_eq!(
        Api::ENTRIES[1].parameters,
        [Type::Const(Element::Void), Type::Other]
    );
}

#[test]
fn no_library_and_no_symbol_are_different_errors() {
    let dir = Fixtures::new();
    let absent = unsafe { Api::open(dir.library("absent")) }.unwrap_err();
    let lacking = unsafe { Api::open(c!(dir, "lacking", "int add = 1;")) }.unwrap_err();
    assert!(matches!(
        (&absent, &lacking),
        (Error::NotFound { .. }, Error::Incomplete { .. })
    ));
    insta::assert_snapshot!(portable(format!("{absent}\n{lacking}"), dir.dir()));
}

#[test]
fn a_resolver_fills_a_table_with_checked_addresses() {
    extern "C" fn add(a: i32, b: f32) -> f64 {
        f64::from(a) - f64::from(b)
    }
    let heap = Box::new(0u64);
    let resolve = |symbol: &str| match symbol {
        "add" | "total_v2" => add as *const c_void,
        "store" => (&raw const *heap).cast(),
        _ => std::ptr::null(),
    };
    let api = unsafe { Api::from_resolver("fake", resolve) }.unwrap();
    assert_eq!(unsafe { api.add(3, 1.0) }, 2.0);
    assert_eq!(
        api.report()
            .entries()
            .next()
            .unwrap()
            .1
            .as_ref()
            .unwrap()
            .origin(),
        Origin::Resolver
    );
    assert!(matches!(
        api.store().unwrap_err().problem,
        SymbolProblem::NotAFunction(_)
    ));
    assert_eq!(api.newer().unwrap_err().problem, SymbolProblem::Missing);
    assert!(unsafe { Api::from_resolver("fake", |_| std::ptr::null()) }.is_err());
}

#[test]
fn tables_and_errors_cross_threads() {
    fn shareable<T: Clone + Send + Sync + 'static>() {}
    shareable::<(
        Api,
        Launchers,
        Library,
        KernelLibrary,
        Error,
        dlkern::loader::Function,
    )>();
}

#[test]
fn an_unchecked_optional_call_does_not_compile() {
    trybuild::TestCases::new().compile_fail("tests/loader/ui/*.rs");
}
