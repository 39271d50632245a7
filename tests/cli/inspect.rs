//! `dlkern inspect`.

use std::path::{Path, PathBuf};

use serde_json::{Value, json};

use crate::common::Fixtures;
use crate::{Outcome, dlkern};

/// The output of a run that succeeds, or the one line of a run that exits with 1.
fn inspect(library: &Path, flags: &[&str], deadline: &str) -> Result<String, String> {
    let mut command = dlkern(&["inspect"]);
    command
        .arg(library)
        .args(flags)
        .env("DLKERN_PROBE_TIMEOUT", deadline);
    let Outcome {
        status,
        stdout,
        stderr,
    } = Outcome::of(&mut command);
    match status {
        0 => Ok(stdout),
        1 if stdout.is_empty() && stderr.lines().count() == 1 => Err(stderr),
        _ => panic!("{status}: {stdout}{stderr}"),
    }
}

fn json(library: &Path, flags: &[&str]) -> Value {
    serde_json::from_str(&inspect(library, &[flags, &["--json"]].concat(), "120").unwrap()).unwrap()
}

/// Builds a library that runs `statement` as it loads.
fn on_load(dir: &Fixtures, name: &str, statement: &str) -> Option<PathBuf> {
    let source = format!(
        "#include <stdio.h>\n#include <stdlib.h>\n#include <unistd.h>
        __attribute__((constructor)) static void start(void) {{ {statement}; }}
        int datum = 1; int answer(void) {{ return 1; }}"
    );
    dir.c(name, &source, &[])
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
        let Some(path) = on_load(&dir, "hostile", statement) else {
            return;
        };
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
    let Some(path) = on_load(&dir, "noisy", r#"printf("{banner")"#) else {
        return;
    };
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

#[test]
fn prints_the_search_order() {
    let mut command = dlkern(&["inspect", "--search-order"]);
    let order = Outcome::of(command.env("DLKERN_LIBRARY_PATH", "/first")).stdout;
    assert!(
        order.starts_with("/first (DLKERN_LIBRARY_PATH)\n")
            && order.contains("/usr/lib (system)\n"),
        "{order}"
    );
}
