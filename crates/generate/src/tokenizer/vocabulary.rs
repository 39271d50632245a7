//! The tokenizer inside a GGUF file, which gives the tokens that the model's own gives.
//!
//! It borrows its strings from the mapped file. Rebuilding a tokenizer.json from them would take
//! longer than loading the model, and SentencePiece's scores have no place in one.

use std::collections::HashMap;

use anyhow::{Context, Result, bail, ensure};
use dlkern::formats::gguf::{Gguf, Value};

use super::merge::merge;
use super::splitters::Splitter;

/// Values of `tokenizer.ggml.token_type`.
const NORMAL: u64 = 1;
const UNKNOWN: u64 = 2;
const CONTROL: u64 = 3;
const USER_DEFINED: u64 = 4;
const BYTE: u64 = 6;

/// How SentencePiece writes a space.
const SPACE: &str = "\u{2581}";

pub struct Vocabulary<'a> {
    /// The text and the type of each token.
    tokens: Vec<(&'a [u8], u64)>,
    ids: HashMap<&'a [u8], u32>,
    /// The tokens that are found in a text before it is split, the longest first.
    special: Vec<(&'a str, u32)>,
    /// Whether most of those take the white space after them, as Phi-3's do. No key says so.
    special_takes_space: bool,
    /// What stands before and after every text.
    start: Option<u32>,
    end: Option<u32>,
    scheme: Scheme<'a>,
}

enum Scheme<'a> {
    /// Joins the pair that makes the token with the best score.
    SentencePiece {
        ranks: Vec<u32>,
        leading_space: bool,
    },
    /// Joins the pair that comes first in a list, as `left right`.
    BytePairs {
        ranks: HashMap<&'a [u8], u32>,
        splitter: Splitter,
    },
}

/// The value of a `tokenizer.ggml.` key, if it is there.
fn get<'a, T>(
    file: &'a Gguf,
    key: &str,
    convert: impl Fn(Value<'a>) -> Option<T>,
) -> Result<Option<T>> {
    let key = format!("tokenizer.ggml.{key}");
    file.get(&key)
        .map(|value| {
            convert(value)
                .with_context(|| format!("`{key}` is {value}, which is of the wrong type"))
        })
        .transpose()
}

fn list<'a, T>(
    file: &'a Gguf,
    key: &str,
    convert: fn(Value<'a>) -> Option<T>,
) -> Result<Option<Vec<T>>> {
    get(file, key, |value| value.as_array()?.map(convert).collect())
}

/// A list with a value for each of `len` tokens.
fn per_token<'a, T: Clone>(
    file: &'a Gguf,
    key: &str,
    convert: fn(Value<'a>) -> Option<T>,
    default: T,
    len: usize,
) -> Result<Vec<T>> {
    let values = list(file, key, convert)?.unwrap_or_else(|| vec![default; len]);
    ensure!(
        values.len() >= len,
        "`tokenizer.ggml.{key}` has {} values for {len} tokens",
        values.len()
    );
    Ok(values)
}

/// An integer that ascends as the score descends. Adding zero makes the two zeros equal.
fn rank_of_score(score: f64) -> u32 {
    let score = score as f32 + 0.0;
    if score < 0.0 {
        score.to_bits()
    } else {
        (u32::MAX >> 1) ^ score.to_bits()
    }
}

impl<'a> Vocabulary<'a> {
    pub fn read(file: &'a Gguf) -> Result<Self> {
        let model = get(file, "model", Value::as_str)?.unwrap_or("none");
        let texts =
            list(file, "tokens", Value::as_bytes)?.context("`tokenizer.ggml.tokens` is missing")?;
        let (scheme, adds_start) = match model {
            "llama" => {
                let scores = per_token(file, "scores", Value::as_f64, 0.0, texts.len())?;
                let ranks = scores.into_iter().map(rank_of_score).collect();
                let leading_space = get(file, "add_space_prefix", Value::as_bool)?.unwrap_or(true);
                (
                    Scheme::SentencePiece {
                        ranks,
                        leading_space,
                    },
                    true,
                )
            }
            "gpt2" => {
                let merges = list(file, "merges", Value::as_bytes)?
                    .context("`tokenizer.ggml.merges` is missing")?;
                // In reverse, so that a pair that is listed twice keeps its first rank.
                let ranks = merges
                    .into_iter()
                    .enumerate()
                    .rev()
                    .map(|(rank, pair)| (pair, rank as u32))
                    .collect();
                let splitter =
                    Splitter::new(get(file, "pre", Value::as_str)?.unwrap_or("default"))?;
                let adds_start = splitter.adds_start;
                (Scheme::BytePairs { ranks, splitter }, adds_start)
            }
            _ => bail!(
                "`tokenizer.ggml.model` is {model:?}, but only \"llama\" and \"gpt2\" are supported"
            ),
        };
        let marker = |role: &str, added: bool, sentence_piece_id: u32| {
            if !get(file, &format!("add_{role}_token"), Value::as_bool)?.unwrap_or(added) {
                return Ok(None);
            }
            let key = format!("{role}_token_id");
            let id = get(file, &key, |id| id.as_u64()?.try_into().ok())?;
            let id = id.or((model == "llama").then_some(sentence_piece_id));
            id.map(Some)
                .with_context(|| format!("`tokenizer.ggml.{key}` is missing"))
        };
        let (start, end) = (marker("bos", adds_start, 1)?, marker("eos", false, 2)?);

        let types = per_token(file, "token_type", Value::as_u64, NORMAL, texts.len())?;
        let ids = texts.iter().copied().zip(0..).collect();
        let tokens: Vec<_> = texts.into_iter().zip(types).collect();
        let special = tokens.iter().zip(0..).filter(|((text, kind), _)| {
            !text.is_empty() && matches!(*kind, UNKNOWN | CONTROL | USER_DEFINED)
        });
        let mut special: Vec<_> = special
            .filter_map(|(&(text, _), id)| Some((str::from_utf8(text).ok()?, id)))
            .collect();
        special.sort_by_key(|(text, _)| std::cmp::Reverse(text.len()));
        let architecture = file.get("general.architecture").and_then(Value::as_str);
        Ok(Self {
            special_takes_space: architecture == Some("phi3") && model == "llama",
            tokens,
            ids,
            special,
            start,
            end,
            scheme,
        })
    }

    pub fn encode(&self, text: &str) -> Result<Vec<u32>> {
        // Each part is a stretch of plain text, and the special token after it.
        let mut parts = vec![(text, None)];
        for &(name, id) in self.special.iter().filter(|(name, _)| text.contains(name)) {
            let trims =
                self.special_takes_space && !["<unk>", "<s>", "<|endoftext|>"].contains(&name);
            let mut finer = Vec::new();
            for (part, after) in parts {
                for (index, plain) in part.split(name).enumerate() {
                    let trimmed = (trims && index > 0).then(|| plain.trim_ascii_start());
                    finer.push((trimmed.unwrap_or(plain), Some(id)));
                }
                if let Some((_, last)) = finer.last_mut() {
                    *last = after;
                }
            }
            parts = finer;
        }
        let mut ids = Vec::from_iter(self.start);
        for (plain, special) in parts {
            if !plain.is_empty() {
                self.encode_plain(plain, &mut ids)?;
            }
            ids.extend(special);
        }
        ids.extend(self.end);
        Ok(ids)
    }

    fn encode_plain(&self, text: &str, ids: &mut Vec<u32>) -> Result<()> {
        let id = |piece: &str| self.ids.get(piece.as_bytes()).copied();
        match &self.scheme {
            Scheme::SentencePiece {
                ranks,
                leading_space,
            } => {
                let text = [if *leading_space { " " } else { "" }, text]
                    .concat()
                    .replace(' ', SPACE);
                for piece in merge(&text, |pair, _| Some(ranks[id(pair)? as usize])) {
                    let byte = |byte| {
                        id(&format!("<0x{byte:02X}>"))
                            .with_context(|| format!("the tokenizer cannot spell {piece:?}"))
                    };
                    match id(piece) {
                        Some(id) => ids.push(id),
                        None => ids.extend(piece.bytes().map(byte).collect::<Result<Vec<_>>>()?),
                    }
                }
            }
            Scheme::BytePairs { ranks, splitter } => {
                let rank = |pair: &str, middle| {
                    ranks
                        .get([&pair[..middle], &pair[middle..]].join(" ").as_bytes())
                        .copied()
                };
                for word in splitter.split(text)? {
                    let word: String = word
                        .bytes()
                        .map(|byte| PRINTABLE[usize::from(byte)])
                        .collect();
                    match id(&word).filter(|_| splitter.whole_words) {
                        Some(id) => ids.push(id),
                        // As in the `tokenizers` library, a byte that the vocabulary lacks is dropped.
                        None => ids.extend(merge(&word, rank).into_iter().filter_map(id)),
                    }
                }
            }
        }
        Ok(())
    }

    /// Appends a token's bytes, which may be part of a character.
    pub fn decode(&self, id: u32, bytes: &mut Vec<u8>) {
        let Some(&(raw, kind)) = self.tokens.get(id as usize) else {
            return;
        };
        let text = String::from_utf8_lossy(raw);
        match (kind, &self.scheme) {
            (USER_DEFINED, _) => bytes.extend(raw),
            (BYTE, _) => bytes.extend(
                text.get(3..5)
                    .and_then(|hex| u8::from_str_radix(hex, 16).ok()),
            ),
            (NORMAL, Scheme::SentencePiece { .. }) => {
                bytes.extend(text.replace(SPACE, " ").bytes())
            }
            (NORMAL, Scheme::BytePairs { .. }) => {
                bytes.extend(text.chars().filter_map(|letter| {
                    (0..=u8::MAX).find(|&byte| PRINTABLE[usize::from(byte)] == letter)
                }));
            }
            _ => {}
        }
    }
}

/// The character that stands for each byte in a byte-pair vocabulary: its own in Latin-1 if that
/// is visible, and otherwise the next from U+0100 on.
static PRINTABLE: [char; 256] = {
    let (mut table, mut byte, mut spare) = (['\0'; 256], 0, 0x100);
    while byte < 256 {
        let visible = matches!(byte, 0x21..=0x7e | 0xa1..=0xac | 0xae..=0xff);
        table[byte as usize] = char::from_u32(if visible { byte } else { spare }).unwrap();
        spare += !visible as u32;
        byte += 1;
    }
    table
};
