//! The metadata of a GGUF file, as llama.cpp reads it.

use anyhow::{Context, Result, ensure};
use dlkern::formats::gguf::{Gguf, Value};
use dlkern::{DType, Device};
use serde_json::Value as Json;

use super::rope::{Frequencies, Yarn};
use super::settings::{COUNT, FLAG, LIST, NOT_NEGATIVE, POSITIVE, SIZE, Settings, TEXT, TOKENS};
use super::{Activation, Biases, Config, Family, periodic, turned};

/// Mistral's models are `llama` here.
const FAMILIES: [(&str, Family); 6] = [
    ("llama", Family::Llama),
    ("qwen2", Family::Qwen2),
    ("qwen3", Family::Qwen3),
    ("gemma2", Family::Gemma2),
    ("gemma3", Family::Gemma3),
    ("phi3", Family::Phi3),
];

const HARMLESS: [&str; 5] = [
    "vocab_size",
    "tensor_data_layout",
    "pooling_type",
    "attention.layer_norm_epsilon",
    "rope.scaling.finetuned",
];

/// A file names one end token, but chat models have several, which go by these names.
const END_TOKENS: [&str; 7] = [
    "<|endoftext|>",
    "<|end_of_text|>",
    "<|eot_id|>",
    "<|eom_id|>",
    "<|im_end|>",
    "<|end|>",
    "<end_of_turn>",
];

impl Config {
    /// Tensors with a divisor for each pair that turns: Llama 3's, then the two of LongRoPE.
    pub const ROPE_DIVISORS: [&str; 3] = [
        "rope_freqs.weight",
        "rope_factors_short.weight",
        "rope_factors_long.weight",
    ];

    pub fn from_gguf(file: &Gguf) -> Result<Self> {
        parse(file).with_context(|| file.path().display().to_string())
    }
}

/// The keys that start with `prefix`.
fn section(file: &Gguf, prefix: String) -> Settings {
    fn json(value: Value<'_>) -> Json {
        match value {
            Value::Unsigned(number) => number.into(),
            Value::Signed(number) => number.into(),
            Value::Float(number) if number.is_finite() => number.into(),
            Value::Bool(flag) => flag.into(),
            // The lists that are settings have a value for each layer.
            Value::Array(values) if values.len() <= 1024 => values.map(json).collect(),
            other => other
                .as_str()
                .map_or_else(|| other.to_string(), str::to_owned)
                .into(),
        }
    }
    let values = file
        .keys()
        .filter_map(|key| Some((key.strip_prefix(&prefix)?.to_owned(), json(file.get(key)?))));
    Settings {
        values: values.collect(),
        prefix,
    }
}

fn parse(file: &Gguf) -> Result<Config> {
    let mut general = section(file, "general.".into());
    let name = general.clone().required("architecture", TEXT)?;
    let family = general
        .choice("architecture", &FAMILIES)?
        .context("`general.architecture` is missing")?;
    let mut settings = section(file, format!("{name}."));

    let layers = settings.required("block_count", SIZE)?;
    let (hidden, heads) = (
        settings.required("embedding_length", SIZE)?,
        settings.required("attention.head_count", SIZE)?,
    );
    let head_dim = settings
        .optional("attention.key_length", SIZE)?
        .unwrap_or(hidden / heads);
    let context = settings.required("context_length", COUNT)?;
    settings.only("attention.value_length", head_dim)?;
    let count = settings.optional("rope.dimension_count", SIZE)?;
    let turned = turned(count.unwrap_or(head_dim), head_dim, family)
        .with_context(|| format!("`{name}.rope.dimension_count`"))?;
    settings.only("rope.dimension_count_swa", turned)?;
    settings.only("attention.causal", true)?;
    if family == Family::Gemma2 {
        settings.or_defaults(serde_json::json!({
            "attention.sliding_window": 4096, "attn_logit_softcapping": 50, "final_logit_softcapping": 30,
        }));
    }
    // The 27B Gemmas scale their scores differently. Their files do not say so: llama.cpp knows them by their depth.
    let is_27b = matches!(
        (family, layers),
        (Family::Gemma2, 46) | (Family::Gemma3, 62)
    );
    let mut unless_zero = |key| {
        anyhow::Ok(
            settings
                .optional(key, NOT_NEGATIVE)?
                .map(|number| number as f32)
                .filter(|&number| number > 0.0),
        )
    };

    let config = Config {
        attention_scale: unless_zero("attention.scale")?
            .or(is_27b.then(|| ((hidden / heads) as f32).powf(-0.5))),
        attention_softcap: unless_zero("attn_logit_softcapping")?,
        logit_softcap: unless_zero("final_logit_softcapping")?,
        family,
        hidden,
        intermediate: settings.required("feed_forward_length", SIZE)?,
        heads,
        kv_heads: settings
            .optional("attention.head_count_kv", SIZE)?
            .unwrap_or(heads),
        head_dim,
        vocabulary: None,
        windows: windows(&mut settings, family, layers)?,
        norm_eps: settings.required("attention.layer_norm_rms_epsilon", NOT_NEGATIVE)? as f32,
        activation: if family.is_gemma() {
            Activation::GeluTanh
        } else {
            Activation::Silu
        },
        biases: Biases {
            qkv: true,
            output: true,
            mlp: true,
        },
        tied: true,
        rope: ropes(file, &mut settings, family, turned, context)?,
        // The converter reorders the rows of `llama`'s queries and keys to suit.
        rope_interleaved: family == Family::Llama,
        context,
        stop: stop_tokens(file)?,
    };
    settings.finish(&HARMLESS)?;
    config.checked()
}

fn windows(settings: &mut Settings, family: Family, layers: usize) -> Result<Vec<Option<usize>>> {
    let window = settings
        .optional("attention.sliding_window", COUNT)?
        .filter(|&keys| keys > 0);
    let key = "attention.sliding_window_pattern";
    let sliding = if settings.values.get(key).is_some_and(Json::is_array) {
        let flags = settings.required(key, LIST)?;
        ensure!(
            flags.len() == layers,
            "`{}{key}` lists {} layers, but there are {layers}",
            settings.prefix,
            flags.len()
        );
        flags
            .iter()
            .map(|flag| *flag == true || *flag == 1)
            .collect()
    } else {
        periodic(
            layers,
            settings
                .optional(key, COUNT)?
                .unwrap_or(family.window_period()),
        )
    };
    Ok(sliding
        .into_iter()
        .map(|sliding| window.filter(|_| sliding))
        .collect())
}

fn ropes(
    file: &Gguf,
    settings: &mut Settings,
    family: Family,
    turned: usize,
    context: usize,
) -> Result<[Frequencies; 2]> {
    #[derive(Clone, Copy)]
    enum Scaling {
        None,
        Linear,
        Yarn,
    }
    let scalings = [
        ("none", Scaling::None),
        // Its factors are tensors.
        ("longrope", Scaling::None),
        ("linear", Scaling::Linear),
        ("yarn", Scaling::Yarn),
    ];
    let plain = Frequencies::new(
        settings
            .optional("rope.freq_base", POSITIVE)?
            .unwrap_or(1e4),
        turned,
    );
    let original_context = settings
        .optional("rope.scaling.original_context_length", COUNT)?
        .unwrap_or(context);
    let factor = settings
        .optional("rope.scaling.factor", NOT_NEGATIVE)?
        .or(settings.optional("rope.scale_linear", NOT_NEGATIVE)?);
    let factor = factor.filter(|&factor| factor > 0.0).unwrap_or(1.0);
    let mut full = match settings
        .choice("rope.scaling.type", &scalings)?
        .unwrap_or(Scaling::Linear)
    {
        Scaling::None => plain,
        Scaling::Linear => plain.linear(factor),
        Scaling::Yarn => plain.yarn(Yarn {
            factor,
            original_context,
            beta_fast: settings.optional("rope.scaling.yarn_beta_fast", POSITIVE)?,
            beta_slow: settings.optional("rope.scaling.yarn_beta_slow", POSITIVE)?,
            truncate: settings.optional("rope.scaling.yarn_truncate", FLAG)?,
            magnitude: settings.optional("rope.scaling.yarn_attn_factor", POSITIVE)?,
        }),
    };
    settings.only("rope.scaling.yarn_ext_factor", 1)?;
    full.magnitude *= settings
        .optional("rope.scaling.attn_factor", POSITIVE)?
        .unwrap_or(1.0);

    let divided = |frequencies: &Frequencies, name| {
        let divisors = file.load(name, &Device::cpu()?)?.cast(DType::F32)?;
        let divisors = divisors.to_vec::<f32>()?.into_iter().map(f64::from);
        frequencies.clone().divided(name, &Vec::from_iter(divisors))
    };
    let [always, short, long] = Config::ROPE_DIVISORS;
    if file.contains(always) {
        full = divided(&full, always)?;
    } else if file.contains(short) || file.contains(long) {
        full = divided(&full, short)?.beyond(original_context, divided(&full, long)?);
    }
    let sliding = match settings.optional("rope.freq_base_swa", POSITIVE)? {
        None if family != Family::Gemma3 => full.clone(),
        theta => Frequencies::new(theta.unwrap_or(1e4), turned),
    };
    Ok([full, sliding])
}

fn stop_tokens(file: &Gguf) -> Result<Vec<u32>> {
    let tokens = file
        .get("tokenizer.ggml.tokens")
        .and_then(Value::as_array)
        .into_iter()
        .flatten();
    let is_end = |token: Value<'_>| {
        END_TOKENS
            .iter()
            .any(|end| token.as_bytes() == Some(end.as_bytes()))
    };
    let mut stop: Vec<u32> = tokens
        .zip(0..)
        .filter_map(|(token, id)| is_end(token).then_some(id))
        .collect();
    for role in ["eos", "eot", "eom"] {
        let mut settings = section(file, format!("tokenizer.ggml.{role}_"));
        stop.extend(settings.optional("token_id", TOKENS)?.into_iter().flatten());
    }
    Ok(stop)
}
