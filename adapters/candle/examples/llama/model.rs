//! A Llama in ordinary candle code. Its kernels come from a table, so that they can be swapped.

use std::sync::Arc;

use candle_core::quantized::QTensor;
use candle_core::{Device::Cpu, Result, Tensor};
use candle_nn::kv_cache::KvCache;

use crate::kernels::{Kernels, Linear};
use crate::weights::{Config, Weights};

struct Layer {
    norms: [Tensor; 2],
    /// q, k, v and the output.
    attention: [Linear; 4],
    /// gate, up and down.
    mlp: [Linear; 3],
    cache: KvCache,
}

pub struct Llama {
    kernels: Kernels,
    config: Config,
    embedding: Arc<QTensor>,
    layers: Vec<Layer>,
    norm: Tensor,
    output: Linear,
    /// The cosines and sines of every position.
    tables: [Tensor; 2],
}

impl Llama {
    pub fn new(weights: &Weights, kernels: Kernels, context: usize) -> Result<Self> {
        let config = weights.config;
        let layer = |index| {
            let get = |name| weights.get(&format!("blk.{index}.{name}"));
            let norm = |name| get(name)?.dequantize(&Cpu);
            let linear = |name| (kernels.linear)(get(name)?);
            Ok(Layer {
                norms: [norm("attn_norm")?, norm("ffn_norm")?],
                attention: [
                    linear("attn_q")?,
                    linear("attn_k")?,
                    linear("attn_v")?,
                    linear("attn_output")?,
                ],
                mlp: [linear("ffn_gate")?, linear("ffn_up")?, linear("ffn_down")?],
                cache: KvCache::new(kernels.cache_axis, context),
            })
        };
        let embedding = weights.get("token_embd")?;
        let pairs = config.head_dim / 2;
        let angles = (0..context * pairs).map(|place| {
            let exponent = (place % pairs) as f32 / pairs as f32;
            (place / pairs) as f32 / config.rope_base.powf(exponent)
        });
        let angles = Tensor::from_iter(angles, &Cpu)?.reshape((context, 1, pairs))?;
        Ok(Self {
            layers: (0..config.layers).map(layer).collect::<Result<_>>()?,
            norm: weights.get("output_norm")?.dequantize(&Cpu)?,
            output: (kernels.linear)(weights.get("output").unwrap_or(embedding.clone()))?,
            tables: [angles.cos()?, angles.sin()?],
            embedding,
            kernels,
            config,
        })
    }

    pub fn clear(&mut self) {
        self.layers.iter_mut().for_each(|layer| layer.cache.reset());
    }

    /// Appends `tokens`, and gives the logits of the next one.
    pub fn forward(&mut self, tokens: &[u32]) -> Result<Tensor> {
        let (kernels, Config { eps, head_dim, .. }) = (&self.kernels, self.config);
        let (len, start) = (tokens.len(), self.layers[0].cache.current_seq_len());
        let [cos, sin] = self
            .tables
            .each_ref()
            .map(|table| table.narrow(0, start, len));
        let (cos, sin) = (cos?, sin?);
        // With each token as a batch of its own, the heads need not be moved in front of the tokens.
        let turn = |x: Tensor| (kernels.rope_i)(&x.reshape((len, (), 1, head_dim))?, &cos, &sin);
        let heads = |x: Tensor| x.reshape((1, len, (), head_dim));

        let mut x = self.embedding.embedding(&Tensor::new(tokens, &Cpu)?)?;
        for Layer {
            norms,
            attention: [q, k, v, out],
            mlp: [gate, up, down],
            cache,
        } in &mut self.layers
        {
            let normed = (kernels.rms_norm)(&x, &norms[0], eps)?;
            let q = heads(turn(q.forward(&normed)?)?)?;
            let (k, v) = (
                heads(turn(k.forward(&normed)?)?)?,
                heads(v.forward(&normed)?)?,
            );
            let stored = |x: Tensor| x.transpose(1, kernels.cache_axis)?.contiguous();
            let (keys, values) = cache.append(&stored(k)?, &stored(v)?)?;
            let mixed = (kernels.attention)(&q, &keys, &values)?;
            x = (x + out.forward(&mixed.transpose(1, 2)?.reshape((len, ()))?)?)?;

            let normed = (kernels.rms_norm)(&x, &norms[1], eps)?;
            let gated = (kernels.silu_mul)(&gate.forward(&normed)?, &up.forward(&normed)?)?;
            x = (x + down.forward(&gated)?)?;
        }
        let last = (kernels.rms_norm)(&x.narrow(0, len - 1, 1)?, &self.norm, eps)?;
        self.output.forward(&last)?.squeeze(0)
    }
}
