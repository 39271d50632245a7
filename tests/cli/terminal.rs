//! Colour, on a real pseudo-terminal and off it.

use std::fs::File;
use std::io::Read;
use std::os::fd::{FromRawFd, OwnedFd};
use std::process::Command;
use std::ptr::null_mut;

use crate::common::Fixtures;
use crate::{Outcome, dlkern};

/// What a terminal receives from `command`, on both streams.
fn on_terminal(mut command: Command) -> String {
    let (mut ours, mut theirs) = (-1, -1);
    // SAFETY: `openpty` may be given no name, settings or size, and opens both descriptors for us.
    let (mut ours, theirs) = unsafe {
        let status = libc::openpty(&mut ours, &mut theirs, null_mut(), null_mut(), null_mut());
        assert_eq!(status, 0, "{}", std::io::Error::last_os_error());
        (File::from_raw_fd(ours), OwnedFd::from_raw_fd(theirs))
    };
    command.stdout(theirs.try_clone().unwrap()).stderr(theirs);
    let mut child = command.env("TERM", "xterm").spawn().unwrap();
    drop(command);
    let mut shown = Vec::new();
    // Linux reports the end as an error.
    let _ = ours.read_to_end(&mut shown);
    child.wait().unwrap();
    String::from_utf8(shown).unwrap()
}

#[test]
fn text_has_colour_only_on_a_terminal_and_without_no_color() {
    let fixtures = Fixtures::new();
    let library = fixtures.rust("empty", "");
    let cases: [(&[&str], _, _); 6] = [
        (&["doctor"], "32", "passed"),
        (&["inspect", library.to_str().unwrap()], "33", "missing"),
        (&["bench", "neg a=f32:4", "--seconds=0"], "1", "cpu:"),
        (&["inspect", "./absent.so"], "31", "error:"),
        (&["doctr"], "31", "error:"),
        (&["--help"], "32", "Commands:"),
    ];
    for (arguments, colour, word) in cases {
        let shown = on_terminal(dlkern(arguments));
        assert!(
            shown.contains(&format!("\x1b[{colour}m{word}")),
            "{shown:?}"
        );

        let mut no_color = dlkern(arguments);
        no_color.env("NO_COLOR", "1");
        let piped = Outcome::of(dlkern(arguments).env("TERM", "xterm"));
        for plain in [on_terminal(no_color), piped.stdout + &piped.stderr] {
            assert!(plain.contains(word) && !plain.contains('\x1b'), "{plain:?}");
        }
    }
}

#[test]
fn json_has_no_colour_even_on_a_terminal() {
    let shown = on_terminal(dlkern(&["doctor", "--json"]));
    let report: serde_json::Value = serde_json::from_str(&shown).unwrap();
    assert_eq!(report["selected"], "cpu");
}

#[test]
fn a_name_in_an_error_cannot_drive_the_terminal() {
    let shown = on_terminal(dlkern(&["inspect", "./\x1b[2Jabsent.so"]));
    assert!(shown.contains("\u{fffd}[2Jabsent.so"), "{shown:?}");
}
