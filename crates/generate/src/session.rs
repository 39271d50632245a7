//! One sequence of tokens: its cache, its prefill, and its decoding by replay.

use std::num::NonZeroUsize;

use anyhow::{Context, Result, ensure};
use dlkern::{DType, Graph, Tensor, ops};

use crate::Model;
use crate::cache::Cache;
use crate::step::Step;

/// Enough rows for products to run at full speed, and few enough to keep the activations small.
const CHUNK: usize = 512;

/// How a [`Session`] trades memory for speed and accuracy.
#[derive(Clone, Copy, Debug, Default)]
pub struct Options {
    /// The dtype of cached keys and values. It is the weights' own by default, or bf16 if they are quantised.
    pub cache: Option<DType>,
    /// The most tokens of a prompt that run at a time.
    pub chunk: Option<NonZeroUsize>,
}

/// Greedy generation of one sequence.
pub struct Session<'a> {
    model: &'a Model<'a>,
    chunk: usize,
    cache: Cache,
    len: usize,
    /// The pass over one token, its results, and the recording of it.
    single: Step<'a>,
    logits: Tensor,
    choice: Tensor,
    graph: Graph,
}

impl<'a> Session<'a> {
    /// Makes room for `capacity` tokens, and captures the decoding step.
    pub fn new(model: &'a Model<'a>, capacity: usize, options: Options) -> Result<Self> {
        let (device, config) = (&model.device, model.config);
        ensure!(
            capacity <= config.context || !config.rope.iter().any(|rope| rope.bounded),
            "{capacity} tokens pass `max_position_embeddings`, {}, beyond which `dynamic` rope scaling is not supported",
            config.context
        );
        let weights = Some(model.layers[0].qkv.dtype()).filter(|dtype| dtype.is_float());
        let dtype = options.cache.or(weights).unwrap_or(DType::BF16);
        let chunk = options.chunk.map_or(CHUNK, NonZeroUsize::get);
        let mut cache = Cache::new(model, dtype, capacity.max(1), chunk)
            .with_context(|| format!("cannot make a {dtype} cache for {capacity} tokens"))?;

        let mut single = Step::new(model, 1, dtype)?;
        let mut logits = Tensor::zeros(device, DType::F32, &[1, model.vocabulary()])?;
        let mut choice = Tensor::zeros(device, DType::I64, &[1])?;
        let (graph, _) = device.capture(|| {
            single.fill_cache(&mut cache)?;
            single.predict(&cache, &mut logits)?;
            ops::argmax(device, &logits, -1, false, &mut choice)
        })?;
        Ok(Self {
            model,
            chunk,
            cache,
            len: 0,
            single,
            logits,
            choice,
            graph,
        })
    }

    /// Adds `tokens` to the sequence, and returns the likeliest next one.
    ///
    /// With `all_logits`, a row for each token is appended to it. That costs a product with the
    /// whole vocabulary for each, where otherwise only the last token needs one.
    pub fn prefill(
        &mut self,
        tokens: &[u32],
        mut all_logits: Option<&mut Vec<f32>>,
    ) -> Result<u32> {
        let (model, device) = (self.model, &self.model.device);
        let tokens = tokens
            .iter()
            .map(|&token| self.index(token))
            .collect::<Result<Vec<_>>>()?;
        let &last = tokens.last().context("the prompt has no tokens")?;
        self.ensure_room(tokens.len())?;

        let dtype = self.cache.dtype();
        // Chunks of nearly one size, since a short last chunk would read all weights for little work.
        let rows = tokens.len().div_ceil(tokens.len().div_ceil(self.chunk));
        let mut step = Step::new(model, rows, dtype)?;
        for (index, chunk) in tokens.chunks(rows).enumerate() {
            if chunk.len() < rows {
                drop(step);
                step = Step::new(model, chunk.len(), dtype)?;
            }
            self.cache.make_room(self.len, chunk.len())?;
            step.set_inputs(chunk, self.len, &self.cache)?;
            step.fill_cache(&mut self.cache)?;
            self.len += chunk.len();
            if index * rows + chunk.len() == tokens.len() {
                self.single.take_over(&step)?;
            }
            if let Some(all_logits) = &mut all_logits {
                let mut logits =
                    Tensor::zeros(device, DType::F32, &[chunk.len(), model.vocabulary()])?;
                step.predict(&self.cache, &mut logits)?;
                all_logits.extend(logits.to_vec::<f32>()?);
            }
        }
        self.single.set_inputs(&[last], self.len - 1, &self.cache)?;
        self.single.predict(&self.cache, &mut self.logits)?;
        ops::argmax(device, &self.logits, -1, false, &mut self.choice)?;
        self.choice()
    }

    /// Adds one token, and returns the likeliest next one. This allocates nothing.
    pub fn decode(&mut self, token: u32) -> Result<u32> {
        self.ensure_room(1)?;
        let token = self.index(token)?;
        self.cache.make_room(self.len, 1)?;
        self.single.set_inputs(&[token], self.len, &self.cache)?;
        self.graph.replay()?;
        self.len += 1;
        self.choice()
    }

    /// The logits of the token that comes next, for a caller that chooses it in another way.
    pub fn logits(&self) -> &Tensor {
        &self.logits
    }

    fn choice(&self) -> Result<u32> {
        let mut choice = [0i64];
        self.choice.read(&mut choice)?;
        Ok(choice[0].try_into()?)
    }

    fn index(&self, token: u32) -> Result<i32> {
        let vocabulary = self.model.vocabulary();
        ensure!(
            (token as usize) < vocabulary,
            "token {token} is outside the model's vocabulary of {vocabulary}"
        );
        Ok(token.try_into()?)
    }

    fn ensure_room(&self, more: usize) -> Result<()> {
        let (needed, capacity) = (self.len + more, self.cache.capacity);
        ensure!(
            needed <= capacity,
            "{needed} tokens pass the session's capacity of {capacity}"
        );
        Ok(())
    }
}
