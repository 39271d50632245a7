//! A Llama's weights: from a GGUF file, or drawn at random.

use std::collections::HashMap;
use std::fs::File;
use std::io::BufReader;
use std::path::Path;
use std::sync::Arc;

use candle_core::quantized::{GgmlDType, QTensor, gguf_file};
use candle_core::{Context, Device::Cpu, Result, Tensor, bail};

#[derive(Clone, Copy)]
pub struct Config {
    pub layers: usize,
    pub head_dim: usize,
    pub eps: f32,
    pub rope_base: f32,
}

pub struct Weights {
    pub config: Config,
    tensors: HashMap<String, Arc<QTensor>>,
}

/// The sizes of a model that is drawn.
pub struct Sizes {
    pub layers: usize,
    pub width: usize,
    pub kv_width: usize,
    pub hidden: usize,
    pub vocabulary: usize,
}

impl Weights {
    pub fn get(&self, name: &str) -> Result<Arc<QTensor>> {
        let found = self.tensors.get(&format!("{name}.weight")).cloned();
        found.with_context(|| format!("the model has no tensor `{name}.weight`"))
    }

    pub fn read(path: &Path) -> Result<Self> {
        let mut file = BufReader::new(File::open(path)?);
        let content = gguf_file::Content::read(&mut file)?;
        let setting = |key| {
            content
                .metadata
                .get(key)
                .with_context(|| format!("it has no `{key}`, so it is no Llama"))
        };
        let count = |key| Ok::<_, candle_core::Error>(setting(key)?.to_u32()? as usize);
        let config = Config {
            layers: count("llama.block_count")?,
            head_dim: count("llama.rope.dimension_count")?,
            eps: setting("llama.attention.layer_norm_rms_epsilon")?.to_f32()?,
            rope_base: setting("llama.rope.freq_base").map_or(Ok(1e4), |base| base.to_f32())?,
        };
        if config.layers == 0 || config.head_dim < 2 {
            bail!("it has no layer, or no rotary embedding");
        }
        let mut tensors = HashMap::new();
        for name in content.tensor_infos.keys() {
            tensors.insert(name.clone(), content.tensor(&mut file, name, &Cpu)?.into());
        }
        Ok(Self { config, tensors })
    }

    pub fn drawn(sizes: &Sizes, format: GgmlDType) -> Result<Self> {
        let &Sizes {
            layers,
            width,
            kv_width,
            hidden,
            vocabulary,
        } = sizes;
        let mut shapes = vec![
            ("token_embd".into(), vec![vocabulary, width]),
            ("output_norm".into(), vec![width]),
        ];
        for layer in 0..layers {
            let parts: [(_, &[_]); _] = [
                ("attn_norm", &[width]),
                ("attn_q", &[width, width]),
                ("attn_k", &[kv_width, width]),
                ("attn_v", &[kv_width, width]),
                ("attn_output", &[width, width]),
                ("ffn_norm", &[width]),
                ("ffn_gate", &[hidden, width]),
                ("ffn_up", &[hidden, width]),
                ("ffn_down", &[width, hidden]),
            ];
            shapes
                .extend(parts.map(|(name, shape)| (format!("blk.{layer}.{name}"), shape.to_vec())));
        }
        let mut random = fastrand::Rng::with_seed(1);
        let tensors = shapes.into_iter().map(|(name, shape): (String, _)| {
            // A product keeps its input's variance, and a norm's weights lie around one.
            let (centre, spread, format) = match shape[..] {
                [_, inputs] => (0.0, (12.0 / inputs as f32).sqrt(), format),
                _ => (1.0, 0.5, GgmlDType::F32),
            };
            let values =
                (0..shape.iter().product()).map(|_: usize| centre + spread * (random.f32() - 0.5));
            let values = Tensor::from_iter(values, &Cpu)?.reshape(shape)?;
            Ok((name + ".weight", QTensor::quantize(&values, format)?.into()))
        });
        Ok(Self {
            config: Config {
                layers,
                head_dim: 64,
                eps: 1e-5,
                rope_base: 5e5,
            },
            tensors: tensors.collect::<Result<_>>()?,
        })
    }
}
