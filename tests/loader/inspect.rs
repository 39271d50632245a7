//! `dlkern inspect`.

use std::path::Path;

use serde_json::{Value, json};

use crate::common::{Fixtures, command};
use crate::support::{answering, c};

/// The output of a run that succeeds, or the one line of a run that exits with 1.
fn inspect(library: &Path, flags: &[&str], deadline: &str) -> Result<String, String> {
    let mut dlkern = command(env!("CARGO_BIN_EXE_dlkern"));
    dlkern
        .arg("inspect")
        .arg(library)
        .args(flags)
        .env("DLKERN_PROBE_TIMEOUT", deadline);
    let output = dlkern.output().unwrap();
    let [stdout, stderr] =
        [output.stdout, output.stderr].map(|text| String::from_utf8(text).unwrap());
    match output.status.code() {
        Some(0) => Ok(stdout),
        Some(1) if stdout.is_empty() && stderr.lines().count() == 1 => Err(stderr),
        _ => panic!("{}: {stdout}{stderr}", output.status),
    }
}

fn json(library: &Path, flags: &[&str]) -> Value {
    serde_json::from_str(&inspect(library, &[flags, &["--json"]].concat(), "120").unwrap()).unwrap()
}

fn on_load(statement: &str) -> String {
    let includes = "#include <stdio.h>\n#include <stdlib.h>\n#include <unistd.h>\n";
    format!(
        "{includes}__attribute__((constructor)) static void start(void) {{ {statement}; }} {}",
        answering(1)
    )
}

#[test]
fn lists_what_a_stale_library_has_and_lacks() {
    let dir = Fixtures::new();
    let stale = dir.cpu_kernels("stale", &["launch_repeat_interleave_f32"]);
    for flags in [&[][..], &["--load"]] {
        let report = json(&stale, flags);
        assert_eq!(report["missing"], json!(["launch_repeat_interleave_f32"]));
        assert_eq!(report["present"].as_array().unwrap().len(), 10);
        assert_eq!(
            (&report["device"], &report["loaded"]),
            (&json!("cpu"), &json!(!flags.is_empty()))
        );
    }
    let text = inspect(&stale, &[], "120").unwrap();
    assert!(
        text.contains("missing (1)   launch_repeat_interleave_f32\n"),
        "{text}"
    );
    assert!(text.contains("axpy_f32(f32, *const f32, *const f32, *mut f32, i32, stream) -> i32"));
}

#[test]
fn survives_a_library_that_aborts_exits_or_hangs() {
    let dir = Fixtures::new();
    for (statement, deadline, expected) in [
        (
            r#"fputs("no licence\n", stderr); abort()"#,
            "120",
            "SIGABRT",
        ),
        ("*(volatile int *)8 = 0", "120", "SIGSEGV"),
        ("exit(0)", "120", "crashed"),
        ("for (;;) pause()", "0.3", "hung"),
        (r#"for (;;) puts("noise")"#, "0.3", "hung"),
    ] {
        let path = c!(dir, "hostile", &on_load(statement));
        assert_eq!(
            json(&path, &[])["loaded"],
            false,
            "nothing runs without --load"
        );
        let message = inspect(&path, &["--load"], deadline).unwrap_err();
        assert!(
            message.contains(expected) && message.contains("libhostile"),
            "{message}"
        );
    }
}

#[test]
fn resolves_a_symbol_whatever_the_library_prints() {
    let dir = Fixtures::new();
    let path = c!(
        dir,
        "noisy",
        &(on_load(r#"printf("{banner")"#) + "int datum = 1;")
    );
    assert_eq!(
        json(&path, &["--symbol", "answer"])["symbol"]["origin"],
        "where the file says"
    );
    assert_eq!(
        json(&path, &["--symbol", "malloc", "--allow-reexports"])["symbol"]["name"],
        "malloc"
    );
    for name in ["datum", "malloc", "absent", ""] {
        let message = inspect(&path, &["--symbol", name], "120").unwrap_err();
        assert!(
            message.contains(&format!("has no function `{name}`")),
            "{message}"
        );
    }
}

#[test]
fn a_bad_file_is_one_message() {
    let dir = Fixtures::new();
    for flags in [&[][..], &["--load"]] {
        assert!(
            inspect(&dir.write("empty.so", ""), flags, "120")
                .unwrap_err()
                .contains("an empty file")
        );
        assert!(
            inspect(&dir.library("absent"), flags, "120")
                .unwrap_err()
                .contains("no such file")
        );
    }
}
