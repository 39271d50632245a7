//! Files that are not whole libraries for this machine, and libraries that change or leave.

use std::fs;
use std::process::Command;

use dlkern::loader::{Error, FileProblem, Library};

use crate::common::{Fixtures, in_child, run};
use crate::support::{answering, c, call, open, portable, problem};

#[test]
fn says_what_a_file_is_when_it_is_no_library() {
    let dir = Fixtures::new();
    let fifo = dir.dir().join("fifo");
    run(Command::new("mkfifo").arg(&fifo));
    let paths = [
        dir.write("empty", ""),
        dir.write(
            "lfs",
            "version https://git-lfs.github.com/spec/v1\noid sha256:0a\nsize 9\n",
        ),
        dir.write(
            "script",
            "/* GNU ld script */\nGROUP ( libm.so.6 AS_NEEDED ( libmvec.so.1 ) )\n",
        ),
        dir.write("page", "<html>404</html>"),
        dir.write("zeros", [0; 4096]),
        dir.write("archive", "!<arch>\n"),
        dir.write("dll", "MZ\0\0"),
        dir.write("class", b"\xca\xfe\xba\xbe\0\0\0\x3d"),
        dir.write("folder/file", "").parent().unwrap().into(),
        fifo,
    ];
    let messages = paths.map(|path| portable(open(path).unwrap_err(), dir.dir()));
    insta::assert_snapshot!(messages.join("\n"));
}

#[test]
fn an_empty_name_or_one_with_nul_is_refused() {
    for name in ["", "libc\0.so"] {
        assert_eq!(
            open(name).unwrap_err(),
            Error::InvalidName { name: name.into() }
        );
        assert!(unsafe { Library::already_loaded(name) }.is_none());
    }
}

#[test]
fn an_executable_is_not_a_library() {
    let program = std::env::current_exe().unwrap();
    assert_eq!(problem(&program), FileProblem::NotALibrary("an executable"));
}

#[test]
fn a_library_cut_at_any_byte_is_truncated() {
    let dir = Fixtures::new();
    let path = c!(dir, "cut", &answering(1));
    let file = fs::File::options().write(true).open(&path).unwrap();
    let whole = file.metadata().unwrap().len();
    for len in (1..whole).rev() {
        file.set_len(len).unwrap();
        let FileProblem::Truncated { actual, expected } = problem(&path) else {
            panic!("at {len}: {}", problem(&path))
        };
        assert!(
            actual == len && len < expected && expected <= whole,
            "{actual} of {expected}"
        );
        assert!(
            len < 4096 || expected == whole,
            "once the headers are whole, so is the size"
        );
    }
}

#[test]
fn a_missing_dependency_is_named_with_its_user() {
    let dir = Fixtures::new();
    let inner = c!(dir, "inner", &answering(1));
    let source = "int answer(void); int outer(void) { return answer(); }";
    let outer = c!(dir, "outer", source, inner.to_str().unwrap());
    fs::remove_file(&inner).unwrap();
    assert_eq!(
        problem(&outer),
        FileProblem::MissingDependency(inner.to_str().unwrap().into())
    );
}

#[test]
fn an_undefined_symbol_is_an_error_at_open() {
    let dir = Fixtures::new();
    let allow = if cfg!(target_os = "macos") {
        "-Wl,-undefined,dynamic_lookup"
    } else {
        "-w"
    };
    let path = c!(
        dir,
        "loose",
        "int nowhere(void); int f(void) { return nowhere(); }",
        allow
    );
    assert_eq!(
        problem(&path),
        FileProblem::UndefinedSymbol("nowhere".into())
    );
}

#[test]
fn a_library_replaced_on_disk_is_not_served_from_memory() {
    let dir = Fixtures::new();
    // Without a build ID, the two differ in nothing but one byte of code.
    let anonymous = if cfg!(target_os = "linux") {
        "-Wl,--build-id=none"
    } else {
        "-w"
    };
    let path = c!(dir, "live", &answering(1), anonymous);
    let old = open(&path).unwrap();
    assert_eq!(
        call(&open(&path).unwrap(), "answer"),
        1,
        "the same file opens again"
    );
    fs::rename(c!(dir, "next", &answering(2), anonymous), &path).unwrap();
    assert_eq!(problem(&path), FileProblem::Replaced);
    assert_eq!(call(&old, "answer"), 1);
}

#[test]
fn so_is_one_that_other_code_loaded() {
    let dir = Fixtures::new();
    let path = c!(dir, "theirs", &(answering(1) + "const int table[4] = {1};"));
    let name = std::ffi::CString::new(path.to_str().unwrap()).unwrap();
    assert!(!unsafe { libc::dlopen(name.as_ptr(), libc::RTLD_NOW) }.is_null());
    fs::rename(
        c!(dir, "next", &(answering(2) + "const int table[4] = {1};")),
        &path,
    )
    .unwrap();
    assert_eq!(problem(&path), FileProblem::Replaced);

    let loaded = unsafe { Library::already_loaded(path.file_name().unwrap()) }.unwrap();
    assert!(
        loaded.file().is_none(),
        "the new file says nothing about the old code"
    );
    assert_eq!(call(&loaded, "answer"), 1);
    assert!(loaded.function("table").is_err());
}

#[test]
fn a_thread_destructor_outlives_the_library_value() {
    in_child(
        |_| (),
        || {
            let dir = Fixtures::new();
            let source = "#include <pthread.h>
            static void done(void *flag) { *(int *)flag = 1; }
            void arm(int *flag) {
                pthread_key_t key; pthread_key_create(&key, done); pthread_setspecific(key, flag);
            }";
            let path = c!(dir, "tls", source, "-pthread");
            let mut flag = 0i32;
            let address = &raw mut flag as usize;
            let thread = std::thread::spawn(move || {
                let library = open(path).unwrap();
                unsafe {
                    library
                        .function("arm")
                        .unwrap()
                        .cast::<extern "C" fn(usize)>()(address)
                };
            });
            thread.join().unwrap();
            assert_eq!(unsafe { (address as *const i32).read_volatile() }, 1);
        },
    );
}

#[test]
fn a_stale_dlerror_fails_no_good_call() {
    let dir = Fixtures::new();
    let path = c!(dir, "good", &answering(5));
    let spoil =
        || assert!(unsafe { libc::dlopen(c"/nothing/here".as_ptr(), libc::RTLD_NOW) }.is_null());
    spoil();
    let library = open(path).unwrap();
    spoil();
    assert_eq!(call(&library, "answer"), 5);
}

#[test]
fn many_threads_open_one_library() {
    let dir = Fixtures::new();
    let path = c!(dir, "shared", &answering(8));
    std::thread::scope(|scope| {
        for _ in 0..8 {
            scope.spawn(|| assert_eq!(call(&open(&path).unwrap(), "answer"), 8));
        }
    });
}

#[test]
#[cfg(target_os = "macos")]
fn a_system_library_without_a_file_loads() {
    let zlib = open("libz.1.dylib").unwrap();
    assert!(zlib.function("zlibVersion").is_ok());
    assert!(zlib.function("malloc").is_err());
    assert!(
        open("/usr/lib/libSystem.B.dylib")
            .unwrap()
            .allow_reexports()
            .function("cos")
            .is_ok()
    );
}
