//! Help, wrong usage, and the pages that must keep up with the command.

use std::process::Command;

use crate::common::run;
use crate::{Outcome, dlkern};

#[test]
fn help_names_every_command_and_wrong_usage_is_status_2() {
    let help = Outcome::of(&mut dlkern(&["--help"]));
    assert_eq!(help.status, 0);
    assert!(
        ["doctor", "inspect", "run", "bench", "DLKERN_ISA"]
            .iter()
            .all(|word| help.stdout.contains(word))
    );
    let mistakes: [(&[&str], _); 4] = [
        (&[], "Usage"),
        (&["doctr"], "doctor"),
        (&["doctor", "--require", "metal"], "opencl"),
        (&["bench", "--device", "cuda:x"], "cuda[:N]"),
    ];
    for (arguments, words) in mistakes {
        Outcome::of(&mut dlkern(arguments)).expect_error(2, words);
    }
}

#[test]
fn each_help_has_examples_that_parse() {
    for command in [&[][..], &["doctor"], &["inspect"], &["run"], &["bench"]] {
        let help = run(dlkern(command).arg("--help"));
        let examples = help.split_once("Examples:\n").expect(&help).1.lines();
        let examples: Vec<_> = examples.take_while(|line| !line.is_empty()).collect();
        assert!(examples.len() >= 3, "{help}");
        for example in examples {
            // The shell splits the words, and clap checks those that come before `--help`.
            let script = format!("dlkern() {{ printf '%s\\n' \"$@\"; }}\n{example}");
            let words = run(Command::new("sh").args(["-c", &script]));
            run(dlkern(&words.lines().collect::<Vec<_>>()).arg("--help"));
        }
    }
}

#[test]
fn the_help_names_each_variable_of_the_commands_page() {
    let help = run(&mut dlkern(&["--help"]));
    let in_help = help
        .lines()
        .filter_map(|line| line.strip_prefix("  DLKERN_"));
    let page = include_str!("../../docs/command.md").lines();
    let in_page = page.filter_map(|row| row.strip_prefix("| `DLKERN_"));
    let name = |rest: &str| rest.split([' ', '`']).next().map(String::from);
    let in_help: Vec<_> = in_help.filter_map(name).collect();
    assert!(!in_help.is_empty());
    assert_eq!(in_help, in_page.filter_map(name).collect::<Vec<_>>());
}

#[test]
fn troubleshooting_has_a_section_for_each_reason() {
    // `Reason` may grow, so it offers no list of itself.
    let arms = include_str!("../../src/driver/error.rs").lines();
    let arms = arms.filter(|line| line.trim_start().starts_with("Reason::"));
    let codes: Vec<_> = arms.filter_map(|arm| arm.split('"').nth(1)).collect();
    assert!(codes.contains(&dlkern::driver::Reason::Forked.as_str()));
    let page = include_str!("../../docs/troubleshooting.md");
    for code in codes {
        assert!(page.contains(&format!("\n### `{code}`\n")), "{code}");
    }
}
