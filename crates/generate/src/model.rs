//! The weights of a decoder, loaded onto a device.

use std::collections::HashSet;

use anyhow::{Context, Result, bail, ensure};
use dlkern::ops::{self, Weight, WeightRef};
use dlkern::{DType, Device, DeviceId, Quant, Tensor};

use crate::checkpoint::{Checkpoint, Name};
use crate::config::Config;

const EMBEDDINGS: Name = ["embed_tokens", "token_embd"];
const HEAD: Name = ["lm_head", "output"];

/// A model that is ready to run. Any number of [`Session`](crate::Session)s can share it.
pub struct Model<'a> {
    pub(crate) config: &'a Config,
    pub(crate) device: Device,
    /// Absent where the output matrix is that table too.
    embeddings: Option<Tensor>,
    pub(crate) embedding_scale: Option<Tensor>,
    pub(crate) layers: Vec<Layer>,
    pub(crate) final_norm: Tensor,
    pub(crate) head: Linear,
    pub(crate) logit_softcap: Option<Tensor>,
    substitutes: Vec<DType>,
}

pub(crate) struct Layer {
    pub attention_norm: Tensor,
    pub query: Linear,
    pub key: Linear,
    pub value: Linear,
    pub query_norm: Option<Tensor>,
    pub key_norm: Option<Tensor>,
    pub output: Linear,
    pub after_attention_norm: Option<Tensor>,
    pub mlp_norm: Tensor,
    pub gate: Linear,
    pub up: Linear,
    pub down: Linear,
    pub after_mlp_norm: Option<Tensor>,
}

pub(crate) struct Linear {
    pub weight: Weight,
    bias: Option<Tensor>,
}

impl Linear {
    pub fn apply(&self, input: &Tensor, out: &mut Tensor) -> dlkern::Result<()> {
        ops::linear(
            input.device(),
            input,
            &self.weight,
            self.bias.as_ref().map(Tensor::view),
            out,
        )
        .map(drop)
    }
}

impl<'a> Model<'a> {
    /// Prepares the weights for `device`, packing float matrices into `quantize` if that is given.
    pub fn load(
        checkpoint: &'a Checkpoint,
        device: &Device,
        quantize: Option<Quant>,
    ) -> Result<Self> {
        let (config, tensors) = (&checkpoint.config, checkpoint.tensors());
        let mut loader = Loader {
            checkpoint,
            device,
            quantize,
            loaded: HashSet::new(),
            substitutes: Vec::new(),
        };
        let scalar = |value: f32| Tensor::from_slice(device, &[value], &[]);

        // A model that ties the two tables may store either.
        let [table, head] = [EMBEDDINGS, HEAD].map(|name| checkpoint.name(None, name) + ".weight");
        let (table, head) = match (
            config.tied,
            tensors.contains(&table),
            tensors.contains(&head),
        ) {
            (true, _, false) => (&table, &table),
            (true, false, true) => (&head, &head),
            _ => (&table, &head),
        };
        let rows = tensors
            .info(table)
            .and_then(|info| info.shape().first().copied());
        let shape = [config.vocabulary.or(rows).unwrap_or(0), config.hidden];
        let embeddings = (table != head)
            .then(|| loader.tensor(table, &shape))
            .transpose()?;
        let head_matrix = loader.tensor(head, &shape)?;

        let model = Self {
            // Errors in the last matrix reach the logits undamped, so it keeps eight bits.
            head: loader.prepare(head_matrix, None, quantize.map(|_| Quant::Q8_0))?,
            layers: (0..config.windows.len())
                .map(|index| loader.layer(index))
                .collect::<Result<_>>()?,
            final_norm: loader.norm(None, ["norm", "output_norm"], config.hidden)?,
            embedding_scale: config
                .family
                .is_gemma()
                .then(|| scalar((config.hidden as f32).sqrt()))
                .transpose()?,
            logit_softcap: config.logit_softcap.map(scalar).transpose()?,
            substitutes: loader.substitutes,
            device: device.clone(),
            embeddings,
            config,
        };
        // A tensor that nothing asked for is a feature that this decoder lacks.
        match tensors
            .names()
            .find(|name| !loader.loaded.contains(*name) && !Checkpoint::is_optional(name))
        {
            Some(name) => bail!(
                "{}: tensor `{name}` has no place in the model as it is configured",
                tensors.path().display()
            ),
            None => Ok(model),
        }
    }

    /// The number of tokens that the model knows, and so of logits in a row.
    pub fn vocabulary(&self) -> usize {
        self.head.weight.shape()[0]
    }

    /// The embedding table, and the dtype in which its rows come.
    pub(crate) fn embeddings(&self) -> (WeightRef<'_>, DType) {
        let (table, dtype) = match &self.embeddings {
            Some(table) => (table.into(), table.dtype()),
            None => ((&self.head.weight).into(), self.head.weight.dtype()),
        };
        (table, if dtype.is_float() { dtype } else { DType::F32 })
    }

    /// The dtypes given to matrices whose rows are not whole blocks of the format that was asked for.
    pub fn substitutes(&self) -> &[DType] {
        &self.substitutes
    }
}

struct Loader<'a> {
    checkpoint: &'a Checkpoint,
    device: &'a Device,
    quantize: Option<Quant>,
    loaded: HashSet<String>,
    substitutes: Vec<DType>,
}

impl Loader<'_> {
    fn layer(&mut self, index: usize) -> Result<Layer> {
        let &Config {
            family,
            hidden,
            intermediate,
            heads,
            kv_heads,
            head_dim,
            biases,
            ..
        } = &self.checkpoint.config;
        let (queries, keys, at) = (heads * head_dim, kv_heads * head_dim, Some(index));
        let mut norm_if =
            |present: bool, name, len| present.then(|| self.norm(at, name, len)).transpose();
        let before_mlp = if family.is_gemma() {
            "pre_feedforward_layernorm"
        } else {
            "post_attention_layernorm"
        };
        Ok(Layer {
            query_norm: norm_if(
                family.has_qk_norm(),
                ["self_attn.q_norm", "attn_q_norm"],
                head_dim,
            )?,
            key_norm: norm_if(
                family.has_qk_norm(),
                ["self_attn.k_norm", "attn_k_norm"],
                head_dim,
            )?,
            after_attention_norm: norm_if(
                family.is_gemma(),
                ["post_attention_layernorm", "post_attention_norm"],
                hidden,
            )?,
            after_mlp_norm: norm_if(
                family.is_gemma(),
                ["post_feedforward_layernorm", "post_ffw_norm"],
                hidden,
            )?,
            attention_norm: self.norm(at, ["input_layernorm", "attn_norm"], hidden)?,
            mlp_norm: self.norm(at, [before_mlp, "ffn_norm"], hidden)?,
            query: self.linear(
                at,
                ["self_attn.q_proj", "attn_q"],
                [queries, hidden],
                biases.qkv,
            )?,
            key: self.linear(
                at,
                ["self_attn.k_proj", "attn_k"],
                [keys, hidden],
                biases.qkv,
            )?,
            value: self.linear(
                at,
                ["self_attn.v_proj", "attn_v"],
                [keys, hidden],
                biases.qkv,
            )?,
            output: self.linear(
                at,
                ["self_attn.o_proj", "attn_output"],
                [hidden, queries],
                biases.output,
            )?,
            gate: self.linear(
                at,
                ["mlp.gate_proj", "ffn_gate"],
                [intermediate, hidden],
                biases.mlp,
            )?,
            up: self.linear(
                at,
                ["mlp.up_proj", "ffn_up"],
                [intermediate, hidden],
                biases.mlp,
            )?,
            down: self.linear(
                at,
                ["mlp.down_proj", "ffn_down"],
                [hidden, intermediate],
                biases.mlp,
            )?,
        })
    }

    fn tensor(&mut self, name: &str, shape: &[usize]) -> Result<Tensor> {
        let tensors = self.checkpoint.tensors();
        let (tensor, path) = (tensors.load(name, self.device)?, tensors.path().display());
        let (found, dtype) = (tensor.shape(), tensor.dtype());
        ensure!(
            found == shape,
            "{path}: tensor `{name}` is {found:?}, but the configuration needs {shape:?}"
        );
        ensure!(
            dtype.is_float() || dtype.quant().is_some(),
            "{path}: tensor `{name}` is {dtype}, which cannot be a weight"
        );
        self.loaded.insert(name.into());
        Ok(tensor)
    }

    /// A vector in f32, which is what it will be applied to.
    fn vector(&mut self, name: &str, len: usize) -> Result<Tensor> {
        Ok(self.tensor(name, &[len])?.cast(DType::F32)?)
    }

    fn norm(&mut self, layer: Option<usize>, name: Name, len: usize) -> Result<Tensor> {
        let stored = self.vector(&(self.checkpoint.name(layer, name) + ".weight"), len)?;
        Ok(stored.add(&Tensor::from_slice(
            self.device,
            &[self.checkpoint.norm_offset()],
            &[],
        )?)?)
    }

    fn linear(
        &mut self,
        layer: Option<usize>,
        name: Name,
        shape: [usize; 2],
        may_have_bias: bool,
    ) -> Result<Linear> {
        let name = self.checkpoint.name(layer, name);
        let bias = Some(format!("{name}.bias"))
            .filter(|bias| may_have_bias && self.checkpoint.tensors().contains(bias));
        let bias = bias.map(|bias| self.vector(&bias, shape[0])).transpose()?;
        let matrix = self.tensor(&format!("{name}.weight"), &shape)?;
        self.prepare(matrix, bias, self.quantize)
            .with_context(|| format!("tensor `{name}.weight`"))
    }

    fn prepare(
        &mut self,
        mut matrix: Tensor,
        bias: Option<Tensor>,
        quantize: Option<Quant>,
    ) -> Result<Linear> {
        if let Some(wanted) = quantize {
            ensure!(
                matrix.dtype().is_float(),
                "the model is already quantised, as {}; leave out --quantize",
                matrix.dtype()
            );
            // As in llama.cpp, rows too short for a format's blocks take one with more bits.
            let smaller_blocks = if wanted == Quant::Q4K {
                Quant::Q5_0
            } else {
                Quant::Q8_0
            };
            let fits = |format: &Quant| matrix.shape()[1].is_multiple_of(format.block_len());
            if let Some(format) = [wanted, smaller_blocks].into_iter().find(fits) {
                matrix = matrix.quantize(format)?;
            }
            if matrix.dtype() != wanted.into() && !self.substitutes.contains(&matrix.dtype()) {
                self.substitutes.push(matrix.dtype());
            }
        }
        let weight = Weight::new(&matrix)?;
        // Only a float matrix on the CPU is read from the file again; any other has been copied.
        if weight.dtype().quant().is_some() || self.device.id() != DeviceId::Cpu {
            self.checkpoint.tensors().evict()?;
        }
        Ok(Linear { weight, bias })
    }
}
