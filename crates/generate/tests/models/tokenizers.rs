//! Both kinds of file give the tokens on which `tokenizers` and llama.cpp agree.

use std::collections::BTreeMap;
use std::fs;

use generate::{Checkpoint, Tokenizer};

use crate::fixture;

fn with_each(names: &[&str], check: impl Fn(&str, &Tokenizer<'_>, &BTreeMap<String, Vec<u32>>)) {
    for name in names {
        let folder = fixture("tokenizers").join(name);
        let cases: BTreeMap<_, _> =
            serde_json::from_slice(&fs::read(folder.join("cases.json")).unwrap()).unwrap();
        assert!(!cases.is_empty());
        for path in [folder.join("vocabulary.gguf"), folder] {
            // SAFETY: nothing writes the fixtures.
            let checkpoint = unsafe { Checkpoint::open(&path) }.unwrap();
            check(
                &path.to_string_lossy(),
                &Tokenizer::load(&checkpoint).unwrap(),
                &cases,
            );
        }
    }
}

const LOSSLESS: [&str; 7] = [
    "llama",
    "gemma",
    "llama-bpe",
    "qwen2",
    "tekken",
    "smollm",
    "gpt-4o",
];

#[test]
fn texts_give_their_tokens() {
    with_each(
        &[&LOSSLESS[..], &["phi3"]].concat(),
        |name, tokenizer, cases| {
            for (text, tokens) in cases {
                assert_eq!(&tokenizer.encode(text).unwrap(), tokens, "{name}: {text:?}");
            }
        },
    );
}

#[test]
fn tokens_stream_back_as_whole_characters_without_special_tokens() {
    with_each(&LOSSLESS, |name, tokenizer, cases| {
        for (text, tokens) in cases {
            let mut stream = tokenizer.stream(&tokenizer.encode("Say").unwrap());
            let found: String = tokens.iter().map(|&token| stream.push(token)).collect();
            let expected = match name.contains("llama/") || name.ends_with("llama") {
                // Llama 2 puts a space before each stretch of plain text.
                true if text.starts_with("<s>") => " specials  within<think>  the text".into(),
                true => format!(" {text}"),
                false => text.replace("<s>", "").replace("</s>", ""),
            };
            assert_eq!(found, expected, "{name}");
        }
    });
}

#[test]
fn stray_bytes_become_replacement_characters() {
    with_each(&["gemma"], |name, tokenizer, _| {
        let (byte, mut stream) = (|value: u32| 3 + value, tokenizer.stream(&[]));
        let word = tokenizer.encode("jump").unwrap();
        let found: String = [byte(0x41), byte(0x80)]
            .iter()
            .chain(&word)
            .map(|&token| stream.push(token))
            .collect();
        assert_eq!(found, "A\u{fffd}jump", "{name}");
    });
}
