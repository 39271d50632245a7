//! A real model, which takes a download of 270 MB.

use std::env;
use std::io::Write;

use crate::{assert_within, fixture, generate, logits, prompt, reference, succeeds};

const NAME: &str = "HuggingFaceTB/SmolLM2-135M-Instruct";
const VOCABULARY: usize = 49152;
/// The fixture has the logits of every so many tokens of the vocabulary.
const STRIDE: usize = 769;

#[test]
fn smollm2_is_as_accurate_as_transformers_in_bf16() {
    let in_ci = env::var("CI").is_ok_and(|value| value == "true");
    let Some(model) = env::var_os("DLKERN_TEST_MODEL").or(in_ci.then(|| NAME.into())) else {
        // Not `eprintln!`, which the harness would hide.
        writeln!(
            std::io::stderr(),
            "skipped: set DLKERN_TEST_MODEL to {NAME} or to its folder"
        )
        .unwrap();
        return;
    };
    let text = succeeds(&mut generate(
        &model,
        &["--prompt", "The capital of France is", "-n", "2"],
    ));
    assert_eq!(text, " Paris.\n");

    let folder = fixture("smollm2");
    let (tokens, exact, limit) = (
        prompt(&folder),
        reference(&folder, "logits"),
        reference(&folder, "bf16_error")[0],
    );
    let sample = |arguments| -> Vec<f32> {
        logits(&model, &tokens, arguments)
            .chunks(VOCABULARY)
            .flat_map(|row| row.iter().step_by(STRIDE))
            .copied()
            .collect()
    };
    let prefill = sample(&[]);
    assert_within(&prefill, &exact, limit, "prefill");
    // The two round the same values to bf16 after sums in different orders, so they differ as much as either errs.
    let singly = sample(&["--chunk", "1"]);
    assert_within(&singly, &exact, limit, "token by token");
    assert_within(&singly, &prefill, limit, "token by token, against prefill");
}
