//! Text to tokens and back.

mod merge;
mod splitters;
mod vocabulary;

use anyhow::{Context, Result, anyhow};
use tokenizers::{DecodeOptions, DecodeStream, EncodeOptions, Override};

use crate::checkpoint::{Checkpoint, Files};
use vocabulary::Vocabulary;

/// A folder's tokenizer.json, or the tokenizer inside a GGUF file.
pub struct Tokenizer<'a>(Kind<'a>);

enum Kind<'a> {
    Json(tokenizers::Tokenizer),
    Gguf(Box<Vocabulary<'a>>),
}

impl<'a> Tokenizer<'a> {
    /// Loads the tokenizer that came with a model.
    pub fn load(checkpoint: &'a Checkpoint) -> Result<Self> {
        let (path, kind) = match &checkpoint.files {
            Files::Gguf(file) => (
                file.path().into(),
                Vocabulary::read(file).map(|found| Kind::Gguf(found.into())),
            ),
            Files::Folder(folder, _) => {
                let path = folder.join("tokenizer.json");
                let json = std::fs::read(&path)
                    .map_err(Into::into)
                    .and_then(tokenizers::from_bytes);
                (path, json.map(Kind::Json).map_err(|error| anyhow!(error)))
            }
        };
        kind.map(Self).with_context(|| {
            format!(
                "{}: cannot load the tokenizer, which --tokens does not need",
                path.display()
            )
        })
    }

    /// The tokens of a prompt, after a start token if the model takes one. Names of special tokens
    /// in the text, such as `<|im_start|>`, become those tokens.
    pub fn encode(&self, text: &str) -> Result<Vec<u32>> {
        match &self.0 {
            Kind::Gguf(vocabulary) => vocabulary.encode(text),
            Kind::Json(tokenizer) => {
                let mut options = EncodeOptions::default();
                (options.padding, options.truncation) = (Override::Off, Override::Off);
                let encodings = tokenizer
                    .encode(text, &options)
                    .wait()
                    .map_err(|error| anyhow!(error))?;
                Ok(encodings
                    .iter()
                    .flat_map(|encoding| encoding.ids())
                    .copied()
                    .collect())
            }
        }
    }

    /// A decoder of the tokens that follow `prompt`.
    pub fn stream(&self, prompt: &[u32]) -> TextStream<'_> {
        TextStream(match &self.0 {
            Kind::Gguf(vocabulary) => Stream::Gguf(vocabulary, Vec::new()),
            Kind::Json(tokenizer) => Stream::Json(
                tokenizer,
                tokenizer.decode_stream(prompt.into(), DecodeOptions::default()),
            ),
        })
    }
}

/// Turns tokens into text as they come.
pub struct TextStream<'a>(Stream<'a>);

enum Stream<'a> {
    Json(&'a tokenizers::Tokenizer, DecodeStream),
    /// With the bytes of a character that is not yet whole.
    Gguf(&'a Vocabulary<'a>, Vec<u8>),
}

impl TextStream<'_> {
    /// The text that `token` completes: none for a special token, or for the start of a character.
    pub fn push(&mut self, token: u32) -> String {
        match &mut self.0 {
            Stream::Json(tokenizer, stream) => stream
                .step(&[token])
                .map(Option::unwrap_or_default)
                .unwrap_or_else(|_| {
                    // Stray byte tokens have spoilt a character that was already given out.
                    *stream = tokenizer.decode_stream(Vec::new(), DecodeOptions::default());
                    char::REPLACEMENT_CHARACTER.to_string()
                        + &stream.step(&[token]).ok().flatten().unwrap_or_default()
                }),
            Stream::Gguf(vocabulary, pending) => {
                vocabulary.decode(token, pending);
                let tail = pending
                    .utf8_chunks()
                    .last()
                    .map_or(&[][..], |chunk| chunk.invalid());
                let unfinished =
                    str::from_utf8(tail).is_err_and(|error| error.error_len().is_none());
                let whole = pending.len() - if unfinished { tail.len() } else { 0 };
                String::from_utf8_lossy(pending.drain(..whole).as_slice()).into_owned()
            }
        }
    }
}
