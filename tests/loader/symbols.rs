//! Only a function that the library defines becomes callable.

use dlkern::loader::{Origin, SymbolProblem};

use crate::common::Fixtures;
use crate::support::{answering, c, call, open, portable};

#[test]
fn what_is_not_a_function_is_refused() {
    let dir = Fixtures::new();
    let source =
        "int variable = 1; int zeroed; const int constant[4] = {1}; __thread int local = 1;";
    let library = open(c!(dir, "data", source, "-fno-common")).unwrap();
    let names = [
        "variable", "zeroed", "constant", "local", "absent", "", "a\0b",
    ];
    let messages = names.map(|name| portable(library.function(name).unwrap_err(), dir.dir()));
    insta::assert_snapshot!(messages.join("\n"));
}

#[test]
fn a_dependencys_function_binds_only_on_request() {
    let dir = Fixtures::new();
    let inner = c!(dir, "inner", &(answering(6) + "const int table[4] = {1};"));
    let source =
        "#include <stdlib.h>\nint answer(void); void *outer(void) { return malloc(answer()); }";
    let library = open(c!(dir, "umbrella", source, inner.to_str().unwrap())).unwrap();
    for name in ["malloc", "answer"] {
        let problem = library.function(name).unwrap_err().problem;
        assert!(
            matches!(problem, SymbolProblem::Elsewhere(_)),
            "{name}: {problem}"
        );
    }
    let library = library.allow_reexports();
    assert_eq!(call(&library, "answer"), 6);
    assert_eq!(
        library.function("answer").unwrap().origin(),
        Origin::Reexported
    );
    assert!(matches!(
        library.function("table").unwrap_err().problem,
        SymbolProblem::NotAFunction(_)
    ));
}

#[test]
fn the_address_is_the_one_that_the_file_states() {
    let dir = Fixtures::new();
    let long = "x".repeat(300);
    let source = format!(
        "#![no_std] #[panic_handler] fn panic(_: &core::panic::PanicInfo) -> ! {{ loop {{}} }}
         #[cfg(target_os = \"macos\")] #[link(name = \"System\")] unsafe extern \"C\" {{}}
         #[unsafe(no_mangle)] extern \"C\" fn first() -> i32 {{ 1 }}
         #[unsafe(no_mangle)] extern \"C\" fn {long}() -> i32 {{ 2 }}"
    );
    let library = open(dir.rust_with("exact", &source, &["-O"])).unwrap();
    let file = library.file().unwrap();
    for (name, answer) in [("first", 1), (&long, 2)] {
        let symbol = library.function(name).unwrap();
        let mut info = unsafe { std::mem::zeroed::<libc::Dl_info>() };
        assert_ne!(unsafe { libc::dladdr(symbol.address(), &mut info) }, 0);
        let offset = symbol.address() as u64 - info.dli_fbase as u64;
        assert_eq!(
            offset,
            stated_address(file.bytes(), |symbol| symbol == name)
        );
        assert_eq!(
            (symbol.origin(), call(&library, name)),
            (Origin::File, answer)
        );
        let code = unsafe { symbol.address().cast::<[u8; 4]>().read() };
        assert_eq!(file.code(name).unwrap()[..4], code);
    }
}

/// The address of the one function that `wanted` accepts, by the file's full symbol table, which
/// the loader does not read.
pub fn stated_address(file: &[u8], wanted: impl Fn(&str) -> bool) -> u64 {
    let found: Vec<u64> = if let Ok(elf) = goblin::elf::Elf::parse(file) {
        let named = elf
            .syms
            .iter()
            .filter(|s| s.is_function() && wanted(&elf.strtab[s.st_name]));
        named.map(|symbol| symbol.st_value).collect()
    } else {
        let macho = goblin::mach::MachO::parse(file, 0).unwrap();
        let symbols = macho
            .symbols()
            .flatten()
            .filter(|(_, symbol)| !symbol.is_stab());
        let named = symbols.filter(|(name, _)| name.strip_prefix('_').is_some_and(&wanted));
        named.map(|(_, symbol)| symbol.n_value).collect()
    };
    assert_eq!(found.len(), 1);
    found[0]
}
