//! Runs one grouped-query Llama on candle's kernels and on dlkern's, and prints both speeds.
//!
//! `cargo run --release --example llama -- [MODEL.gguf]`

mod kernels;
mod model;
mod weights;

use std::num::NonZeroUsize;
use std::path::PathBuf;
use std::process::ExitCode;
use std::time::{Duration, Instant};

use candle_core::quantized::GgmlDType;
use candle_core::{Result, Tensor, bail};
use clap::Parser;

use kernels::{CANDLE_FLASH, CANDLE_MATMUL, DLKERN};
use model::Llama;
use weights::{Sizes, Weights};

/// Times a Llama on candle's kernels and on dlkern's, in turns, and compares their logits.
#[derive(Parser)]
struct Options {
    /// A GGUF file of the Llama family [default: four random layers of Llama 3.2 1B's sizes, in Q4_K]
    model: Option<PathBuf>,
    /// The length of the prompt whose prefill is timed
    #[arg(long, default_value = "512")]
    prompt: NonZeroUsize,
    /// How many tokens come before those whose decoding is timed
    #[arg(long, default_value_t = 4096)]
    context: usize,
    /// How many tokens are decoded in each round
    #[arg(long, default_value = "16")]
    decode: NonZeroUsize,
    /// The best of this many rounds counts
    #[arg(long, default_value = "3")]
    rounds: NonZeroUsize,
}

/// Both sides round activations to 8 bits, each in its own way, and the layers amplify that.
const MOST_DIFFERENCE: f32 = 0.1;

/// The distance of two vectors, as a share of the second's length.
fn difference(got: &Tensor, want: &Tensor) -> Result<f32> {
    (got - want)?.norm()?.div(&want.norm()?)?.to_scalar()
}

/// Runs `step` on each model in turn, prints the best speeds, and compares the logits.
fn race(
    title: &str,
    models: &mut [Llama; 3],
    (rounds, tokens): (usize, usize),
    step: impl Fn(&mut Llama, usize) -> Result<Tensor>,
) -> Result<()> {
    let (mut speeds, mut logits) = ([0f64; 3], Vec::new());
    for round in 0..rounds {
        logits.clear();
        for (model, best) in models.iter_mut().zip(&mut speeds) {
            // The last side's threads go to sleep meanwhile.
            std::thread::sleep(Duration::from_millis(20));
            let start = Instant::now();
            logits.push(step(model, round)?);
            *best = best.max(tokens as f64 / start.elapsed().as_secs_f64());
        }
    }
    println!("{title}, in tokens per second:");
    for (kernels, speed) in SIDES.iter().zip(speeds) {
        println!("  {:<20}{speed:>8.1}", kernels.name);
    }
    let (ours, theirs) = (
        difference(&logits[2], &logits[0])?,
        difference(&logits[1], &logits[0])?,
    );
    println!(
        "  dlkern is {:.2} times as fast as candle's best.",
        speeds[2] / speeds[0].max(speeds[1])
    );
    println!("  Its logits are {ours:.1e} from candle's, whose own two are {theirs:.1e} apart.");
    if ours.is_nan() || ours > MOST_DIFFERENCE {
        bail!("the logits differ by more than rounding explains");
    }
    Ok(())
}

const SIDES: [kernels::Kernels; 3] = [CANDLE_FLASH, CANDLE_MATMUL, DLKERN];

fn compare(options: &Options) -> Result<()> {
    let weights = match &options.model {
        Some(path) => Weights::read(path).map_err(|error| error.with_path(path))?,
        None => {
            let sizes = Sizes {
                layers: 4,
                width: 2048,
                kv_width: 512,
                hidden: 8192,
                vocabulary: 32_000,
            };
            Weights::drawn(&sizes, GgmlDType::Q4K)?
        }
    };
    let [prompt, decode, rounds] =
        [options.prompt, options.decode, options.rounds].map(usize::from);
    let context = options.context;
    let len = prompt.max(context + rounds * decode);
    let vocabulary = weights.get("token_embd")?.shape().dim(0)? as u32;
    let mut random = fastrand::Rng::with_seed(2);
    let tokens: Vec<_> = (0..len).map(|_| random.u32(..vocabulary)).collect();
    let [flash, matmul, ours] = SIDES.map(|kernels| Llama::new(&weights, kernels, len));
    let mut models = [flash?, matmul?, ours?];
    println!("dlkern runs on {}.", dlkern_candle::device()?.description());

    race(
        &format!("Prefill of {prompt} tokens"),
        &mut models,
        (rounds, prompt),
        |model, _| {
            model.clear();
            model.forward(&tokens[..prompt])
        },
    )?;
    for model in &mut models {
        model.clear();
        for part in tokens[..context].chunks(512) {
            model.forward(part)?;
        }
    }
    race(
        &format!("Decoding after {context} tokens"),
        &mut models,
        (rounds, decode),
        |model, round| {
            let new = &tokens[context + round * decode..][..decode];
            let logits = new.iter().map(|&token| model.forward(&[token]));
            logits.reduce(Result::and).expect("at least one token")
        },
    )
}

fn main() -> ExitCode {
    match compare(&Options::parse()) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("error: {error}");
            ExitCode::FAILURE
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The logits of a small model, through prefill and decoding.
    fn logits(format: GgmlDType, kernels: kernels::Kernels) -> Result<Tensor> {
        let sizes = Sizes {
            layers: 2,
            width: 256,
            kv_width: 128,
            hidden: 256,
            vocabulary: 50,
        };
        let mut model = Llama::new(&Weights::drawn(&sizes, format)?, kernels, 16)?;
        let steps = [&[3, 1, 4, 1, 5, 9, 2][..], &[6], &[5, 3, 5], &[8]];
        let logits: Result<Vec<_>> = steps
            .into_iter()
            .map(|tokens| model.forward(tokens))
            .collect();
        Tensor::cat(&logits?, 0)
    }

    #[test]
    fn float_logits_are_candles() -> Result<()> {
        let ours = logits(GgmlDType::F32, DLKERN)?;
        for theirs in [CANDLE_FLASH, CANDLE_MATMUL] {
            let found = difference(&ours, &logits(GgmlDType::F32, theirs)?)?;
            assert!(found < 4e-6, "{found} from {}", theirs.name);
        }
        Ok(())
    }

    #[test]
    fn quantised_logits_are_as_exact_as_candles() -> Result<()> {
        let unrounded = kernels::Kernels {
            linear: |weight| {
                Ok(Box::new(candle_nn::Linear::new(
                    weight.dequantize(&weight.device())?,
                    None,
                )))
            },
            ..CANDLE_MATMUL
        };
        for format in [GgmlDType::Q8_0, GgmlDType::Q4K] {
            let exact = logits(format, unrounded)?;
            let ours = difference(&logits(format, DLKERN)?, &exact)?;
            let theirs = difference(&logits(format, CANDLE_FLASH)?, &exact)?;
            assert!(
                ours < theirs,
                "{format:?}: {ours} against candle's {theirs}"
            );
        }
        Ok(())
    }
}
