//! The forward pass over a fixed number of tokens.
//!
//! Every op writes into a buffer that exists, and all that differs between two passes is the
//! contents of tensors. So a pass allocates nothing, and can be captured and replayed.

use dlkern::ops::{self, Attention, InPlace, Rope};
use dlkern::{DType, DeviceId, Result, Tensor, View, ViewMut};

use crate::Model;
use crate::config::{Activation, Config};
use crate::model::Layer;

/// The inputs and activations of one pass. Activations are f32, with a row for each token.
pub struct Step<'a> {
    model: &'a Model<'a>,
    pub rows: usize,
    tokens: Tensor,
    position: Tensor,
    /// `[global or windowed layers, cos or sin, rows, pairs]`, and its copy on the host.
    rope: Tensor,
    rope_values: Vec<f32>,
    embedded: Tensor,
    /// The residual stream, its normalised form that the next block reads, and what that block adds.
    stream: Tensor,
    normed: Tensor,
    update: Tensor,
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    attended: Tensor,
    /// `queries` and `attended` in bf16, for a cache of that type: attention is fastest with one type throughout.
    narrow: Option<[Tensor; 2]>,
    gate: Tensor,
    up: Tensor,
}

/// Keys and values for each layer, as `[1, kv_heads, capacity, head_dim]`.
pub type Cache = [[Tensor; 2]];

impl<'a> Step<'a> {
    pub fn new(model: &'a Model<'a>, rows: usize, cache: DType) -> Result<Self> {
        let &Config {
            hidden,
            intermediate,
            heads,
            kv_heads,
            head_dim,
            ..
        } = model.config;
        let zeros = |dtype, shape: &[usize]| Tensor::zeros(&model.device, dtype, shape);
        let floats = |width| zeros(DType::F32, &[rows, width]);
        let narrow = || zeros(cache, &[rows, heads * head_dim]);
        let ropes = if model.config.windows.iter().any(Option::is_some) {
            2
        } else {
            1
        };
        Ok(Self {
            model,
            rows,
            tokens: zeros(DType::I32, &[rows])?,
            position: zeros(DType::I64, &[1])?,
            rope: zeros(DType::F32, &[ropes, 2, rows, head_dim / 2])?,
            rope_values: vec![0.0; ropes * rows * head_dim],
            embedded: zeros(model.embeddings().1, &[rows, hidden])?,
            stream: floats(hidden)?,
            normed: floats(hidden)?,
            update: floats(hidden)?,
            queries: floats(heads * head_dim)?,
            keys: floats(kv_heads * head_dim)?,
            values: floats(kv_heads * head_dim)?,
            attended: floats(heads * head_dim)?,
            // For one row on a GPU the two casts would only be two more launches.
            narrow: if cache == DType::BF16 && (rows > 1 || model.device.id() == DeviceId::Cpu) {
                Some([narrow()?, narrow()?])
            } else {
                None
            },
            gate: floats(intermediate)?,
            up: floats(intermediate)?,
        })
    }

    /// Sets the tokens of the next pass, and the position of the first.
    pub fn set_inputs(&mut self, tokens: &[i32], position: usize) -> Result<()> {
        let config = self.model.config;
        for (frequencies, tables) in config
            .rope
            .iter()
            .zip(self.rope_values.chunks_mut(self.rows * config.head_dim))
        {
            let (cos, sin) = tables.split_at_mut(tables.len() / 2);
            frequencies.fill(position, cos, sin);
        }
        self.rope.write(&self.rope_values)?;
        self.position.write(&[position as i64])?;
        self.tokens.write(tokens)
    }

    /// Runs as far as later tokens need: up to the last layer's keys and values.
    pub fn fill_cache(&mut self, cache: &mut Cache) -> Result<()> {
        let Model {
            device,
            config,
            layers,
            ..
        } = self.model;
        ops::embed(
            device,
            self.model.embeddings().0,
            &self.tokens,
            &mut self.embedded,
        )?;
        ops::cast(device, &self.embedded, DType::F32, &mut self.stream)?;
        if let Some(scale) = &self.model.embedding_scale {
            ops::mul(device, InPlace, scale, &mut self.stream)?;
        }
        ops::rms_norm(
            device,
            &self.stream,
            &layers[0].attention_norm,
            config.norm_eps,
            &mut self.normed,
        )?;
        for (index, cache) in cache.iter_mut().enumerate() {
            self.store(index, cache)?;
            if let Some(next) = layers.get(index + 1) {
                self.layer(index, cache, &next.attention_norm)?;
            }
        }
        Ok(())
    }

    /// Runs the rest, after [`fill_cache`](Self::fill_cache).
    pub fn predict(&mut self, cache: &Cache, logits: &mut Tensor) -> Result<()> {
        let (model, device, last) = (self.model, &self.model.device, cache.len() - 1);
        self.layer(last, &cache[last], &model.final_norm)?;
        model.head.apply(&self.normed, logits)?;
        if let Some(cap) = &model.logit_softcap {
            ops::div(device, InPlace, cap, &mut *logits)?;
            ops::tanh(device, InPlace, &mut *logits)?;
            ops::mul(device, InPlace, cap, logits)?;
        }
        Ok(())
    }

    /// Takes over the last tokens of a longer pass that has filled the cache, to predict from those alone.
    pub fn take_over(&mut self, longer: &Self) -> Result<()> {
        for (from, to) in [
            (&longer.stream, &mut self.stream),
            (&longer.normed, &mut self.normed),
        ] {
            ops::cast(
                &self.model.device,
                from.view()
                    .narrow(0, longer.rows - self.rows..longer.rows)?,
                DType::F32,
                to,
            )?;
        }
        Ok(())
    }

    /// Appends one layer's keys and values to its cache.
    fn store(&mut self, index: usize, cache: &mut [Tensor; 2]) -> Result<()> {
        let (model, layer) = (self.model, &self.model.layers[index]);
        layer.key.apply(&self.normed, &mut self.keys)?;
        layer.value.apply(&self.normed, &mut self.values)?;
        model.place(index, &self.rope, layer.key_norm.as_ref(), &mut self.keys)?;
        for (new, cached) in [&self.keys, &self.values].into_iter().zip(cache) {
            ops::append(
                &model.device,
                model.heads(new)?,
                &self.position,
                cached.view_mut()?,
            )?;
        }
        Ok(())
    }

    /// Runs the rest of a layer, and leaves the stream normalised by `next_norm`.
    fn layer(&mut self, index: usize, cache: &[Tensor; 2], next_norm: &Tensor) -> Result<()> {
        let layer = &self.model.layers[index];
        self.attention(index, cache)?;
        self.add_update(layer.after_attention_norm.as_ref(), &layer.mlp_norm)?;
        self.mlp(layer)?;
        self.add_update(layer.after_mlp_norm.as_ref(), next_norm)
    }

    fn attention(&mut self, index: usize, [keys, values]: &[Tensor; 2]) -> Result<()> {
        let (model, layer) = (self.model, &self.model.layers[index]);
        let Model { device, config, .. } = model;
        layer.query.apply(&self.normed, &mut self.queries)?;
        model.place(
            index,
            &self.rope,
            layer.query_norm.as_ref(),
            &mut self.queries,
        )?;

        let options = Attention::causal()
            .at(&self.position)
            .window(config.windows[index])
            .scale(config.attention_scale)
            .softcap(config.attention_softcap);
        let attend = |queries: &Tensor, out: &mut Tensor| {
            ops::attention(
                device,
                model.heads(queries)?,
                keys,
                values,
                options,
                model.heads_mut(out)?,
            )
        };
        if let Some([queries, attended]) = &mut self.narrow {
            ops::cast(device, &self.queries, queries.dtype(), &mut *queries)?;
            attend(queries, attended)?;
            ops::cast(device, &*attended, DType::F32, &mut self.attended)?;
        } else {
            attend(&self.queries, &mut self.attended)?;
        }
        layer.output.apply(&self.attended, &mut self.update)
    }

    fn mlp(&mut self, layer: &Layer) -> Result<()> {
        let device = &self.model.device;
        layer.gate.apply(&self.normed, &mut self.gate)?;
        layer.up.apply(&self.normed, &mut self.up)?;
        let (gate, up) = (&mut self.gate, &self.up);
        match self.model.config.activation {
            Activation::Silu => ops::swiglu(device, InPlace, up, gate),
            Activation::Gelu => ops::gelu(device, InPlace, &mut *gate)
                .and_then(|_| ops::mul(device, InPlace, up, gate)),
            Activation::GeluTanh => ops::gelu_tanh(device, InPlace, &mut *gate)
                .and_then(|_| ops::mul(device, InPlace, up, gate)),
            Activation::Relu => ops::relu(device, InPlace, &mut *gate)
                .and_then(|_| ops::mul(device, InPlace, up, gate)),
        }?;
        layer.down.apply(&self.gate, &mut self.update)
    }

    fn add_update(&mut self, update_norm: Option<&Tensor>, next_norm: &Tensor) -> Result<()> {
        let (device, eps) = (&self.model.device, self.model.config.norm_eps);
        if let Some(norm) = update_norm {
            ops::rms_norm(device, InPlace, norm, eps, &mut self.update)?;
        }
        ops::add_rms_norm(
            device,
            &self.update,
            InPlace,
            next_norm,
            eps,
            &mut self.normed,
            &mut self.stream,
        )
        .map(drop)
    }
}

impl Model<'_> {
    /// Views `[rows, heads * head_dim]` as `[1, heads, rows, head_dim]`. Ops follow the strides, so nothing moves.
    fn heads<'t>(&self, tensor: &'t Tensor) -> Result<View<'t>> {
        tensor
            .view()
            .reshape(&self.split_rows(tensor)?)?
            .transpose(1, 2)
    }

    fn heads_mut<'t>(&self, tensor: &'t mut Tensor) -> Result<ViewMut<'t>> {
        let shape = self.split_rows(tensor)?;
        tensor.view_mut()?.reshape(&shape)?.transpose(1, 2)
    }

    fn split_rows(&self, tensor: &Tensor) -> Result<[usize; 4]> {
        let [rows, width] = tensor.dims()?;
        Ok([1, rows, width / self.config.head_dim, self.config.head_dim])
    }

    /// Normalises the queries or keys of a layer, if it does so, and turns them by their positions.
    fn place(
        &self,
        layer: usize,
        rope: &Tensor,
        norm: Option<&Tensor>,
        tensor: &mut Tensor,
    ) -> Result<()> {
        if let Some(norm) = norm {
            ops::rms_norm(
                &self.device,
                InPlace,
                norm,
                self.config.norm_eps,
                self.heads_mut(tensor)?.transpose(1, 2)?,
            )?;
        }
        let tables = rope
            .view()
            .select(0, self.config.windows[layer].is_some().into())?;
        let tables = Rope::new(tables.select(0, 0)?, tables.select(0, 1)?)
            .interleaved(self.config.rope_interleaved);
        ops::rope(&self.device, InPlace, tables, self.heads_mut(tensor)?).map(drop)
    }
}
