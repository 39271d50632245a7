//! How byte-pair tokenizers cut a text into words. A GGUF file only names its rule.

use anyhow::{Result, bail};
use fancy_regex::Regex;

const GPT2: &str = r"'(?:[stmd]|re|ve|ll)| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)";
const WORDS: &str = r"'(?i:[stmd]|re|ve|ll)|[^\r\n\p{L}\p{N}]?\p{L}+";
const UPPER: &str = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]";
const LOWER: &str = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]";
const SIGNS: &str = r" ?[^\s\p{L}\p{N}]+";
const SPACES: &str = r"\s*[\r\n]+|\s+(?!\S)|\s+";

pub struct Splitter {
    /// Each cuts, at both ends of its matches, the parts that the one before it left.
    patterns: Vec<Regex>,
    /// Whether a word that is a token is taken whole, whatever the merges would make of it.
    pub whole_words: bool,
    /// Whether a text begins with the start token, unless the file says.
    pub adds_start: bool,
}

impl Splitter {
    /// The rule that `tokenizer.ggml.pre` names.
    pub fn new(name: &str) -> Result<Self> {
        let with_digits = |digits| vec![format!(r"{WORDS}|{digits}|{SIGNS}[\r\n]*|{SPACES}")];
        let by_case = |suffix, digits| {
            let words = format!(r"[^\r\n\p{{L}}\p{{N}}]?(?:{UPPER}*{LOWER}+|{UPPER}+{LOWER}*)");
            vec![format!(
                r"{words}{suffix}|{digits}|{SIGNS}[\r\n/]*|{SPACES}"
            )]
        };
        let fixed =
            |patterns: &[&str]| patterns.iter().map(|&pattern| pattern.to_owned()).collect();
        let (patterns, tiktoken) = match name {
            "llama3" | "llama-v3" | "llama-bpe" | "falcon3" => (with_digits(r"\p{N}{1,3}"), true),
            "smaug-bpe" | "dbrx" => (with_digits(r"\p{N}{1,3}"), false),
            "qwen2" | "deepseek-r1-qwen" | "stablelm2" | "megrez" => (with_digits(r"\p{N}"), false),
            "tekken" | "pixtral" => (by_case("", r"\p{N}"), true),
            "gpt-4o" => (by_case("(?:'(?i:[stmd]|re|ve|ll))?", r"\p{N}{1,3}"), false),
            "smollm" | "starcoder" | "refact" | "command-r" | "minerva-7b" => {
                (fixed(&[r"\p{N}", GPT2]), false)
            }
            "gpt-2" | "olmo" | "mpt" => (fixed(&[GPT2]), false),
            "deepseek-coder" => {
                let cjk = r"[\x{800}-\x{9fa5}\x{ac00}-\x{d7ff}]+";
                (
                    fixed(&[r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", cjk, r"\p{N}"]),
                    false,
                )
            }
            "default" => (
                fixed(&[r"[\p{P}$+<=>^~|]+", GPT2, r"\p{N}+", "[0-9]{3}"]),
                false,
            ),
            _ => bail!("`tokenizer.ggml.pre` is {name:?}, which is not supported"),
        };
        let patterns = patterns
            .iter()
            .map(|pattern| Ok(Regex::new(pattern)?))
            .collect::<Result<_>>()?;
        Ok(Self {
            patterns,
            whole_words: tiktoken,
            adds_start: tiktoken,
        })
    }

    pub fn split<'t>(&self, text: &'t str) -> Result<Vec<&'t str>> {
        self.patterns.iter().try_fold(vec![text], |parts, pattern| {
            let mut words = Vec::new();
            for part in parts {
                let mut done = 0;
                for found in pattern.find_iter(part) {
                    let found = found?;
                    words.extend([&part[done..found.start()], found.as_str()]);
                    done = found.end();
                }
                words.push(&part[done..]);
            }
            words.retain(|word| !word.is_empty());
            Ok(words)
        })
    }
}
