//! An op by name, with named inputs and attributes, as `run` and `bench` take it.

use std::collections::BTreeMap;
use std::fmt::Display;
use std::str::FromStr;

use dlkern::ops::{Attention, Rope, Weight};
use dlkern::{Op, Tensor};

use crate::{Result, Usage};

pub const OPS_HELP: &str = "\
Ops, with their inputs and attributes ([..] is optional):
  add sub mul div pow maximum minimum swiglu    a b
  neg abs exp log sin cos tanh sqrt rsqrt       a
  sigmoid relu silu                             a
  gelu                 a                   [approximate=none|tanh]
  sum mean max argmax  a                   [axis=-1] [keepdim=false]
  softmax              a                   [axis=-1]
  rms_norm             a weight            [eps=1e-6]
  add_rms_norm         a residual weight   [eps=1e-6]
  layer_norm           a weight [bias]     [eps=1e-5]
  matmul               a b
  linear               a weight [bias]     [format=Q]
  rope                 a cos sin           [interleaved=false]
  attention            q k v [mask]        [causal=false] [scale=S] [window=W] [softcap=C]
  repeat_interleave    a                   repeats=N axis=A
  permute              a                   axes=A,B,..
  concat               a b [c ..]          axis=A
  gather               a indices           [axis=0]
  scatter_add          a indices b
  cast                 a                   dtype=f32|f16|bf16|i32|i64
  quantize dequantize  a                   format=Q";

/// Parses the name of an op that can be called by itself.
pub fn op_named(name: &str) -> std::result::Result<Op, Usage> {
    let ops = Op::ALL
        .into_iter()
        .filter(|op| !matches!(op, Op::Repeat | Op::Append));
    ops.clone().find(|op| op.name() == name).ok_or_else(|| {
        Usage(format!(
            "`{name}` is not one of {}",
            ops.map(Op::name).collect::<Vec<_>>().join(", ")
        ))
    })
}

/// `KEY=VALUE` settings, each of which must be taken.
#[derive(Clone)]
pub struct Attributes {
    op: Op,
    left: BTreeMap<String, String>,
    known: Vec<&'static str>,
}

impl Attributes {
    pub fn new<'a>(op: Op, settings: impl IntoIterator<Item = &'a str>) -> Result<Self> {
        let mut left = BTreeMap::new();
        for setting in settings {
            let (key, value) = setting
                .split_once('=')
                .ok_or_else(|| Usage(format!("`{setting}` is not KEY=VALUE")))?;
            if left.insert(key.into(), value.into()).is_some() {
                return Err(Usage(format!("the attribute `{key}` is given twice")).into());
            }
        }
        Ok(Self {
            op,
            left,
            known: Vec::new(),
        })
    }

    pub fn optional<T: FromStr<Err: Display>>(&mut self, key: &'static str) -> Result<Option<T>> {
        self.known.push(key);
        let parse = |text: String| {
            text.parse()
                .map_err(|error| Usage(format!("the attribute {key}={text}: {error}")))
        };
        Ok(self.left.remove(key).map(parse).transpose()?)
    }

    pub fn required<T: FromStr<Err: Display>>(&mut self, key: &'static str) -> Result<T> {
        Ok(self
            .optional(key)?
            .ok_or_else(|| Usage(format!("{} needs the attribute `{key}`", self.op)))?)
    }

    fn finish(self) -> Result<()> {
        let Some(key) = self.left.keys().next() else {
            return Ok(());
        };
        let known = if self.known.is_empty() {
            "none".into()
        } else {
            self.known.join(", ")
        };
        Err(Usage(format!(
            "{} has no attribute `{key}`; it takes {known}",
            self.op
        ))
        .into())
    }
}

struct Axes(Vec<isize>);

impl FromStr for Axes {
    type Err = std::num::ParseIntError;

    fn from_str(list: &str) -> std::result::Result<Self, Self::Err> {
        list.split_terminator(',')
            .map(|axis| axis.trim().parse())
            .collect::<std::result::Result<_, _>>()
            .map(Self)
    }
}

/// Where a call's tensors come from.
pub trait Inputs {
    fn has(&self, name: &str) -> bool;
    fn get(&self, name: &str) -> Result<Tensor>;
}

/// One whole call of the public op. It gives `out`, and for `add_rms_norm` also `sum`.
pub type Call = Box<dyn Fn() -> dlkern::Result<(Tensor, Option<Tensor>)>>;

fn single(call: impl Fn() -> dlkern::Result<Tensor> + 'static) -> Call {
    Box::new(move || Ok((call()?, None)))
}

/// Loads the inputs and prepares a weight, as a model does once.
pub fn prepare(op: Op, inputs: &dyn Inputs, mut attributes: Attributes) -> Result<Call> {
    let optional = |name| inputs.has(name).then(|| inputs.get(name)).transpose();
    let a = inputs.get(if op == Op::Attention { "q" } else { "a" })?;
    macro_rules! call {
        ($($name:ident = $value:expr),* => $body:expr) => {{
            $(let $name = $value;)*
            single(move || $body)
        }};
    }
    macro_rules! binary {
        ($method:ident) => { call!(b = inputs.get("b")? => a.$method(&b)) };
    }
    macro_rules! reduce {
        ($method:ident) => {
            call!(axis = attributes.optional("axis")?.unwrap_or(-1), keep = attributes.optional("keepdim")?
                => a.$method(axis, keep.unwrap_or(false)))
        };
    }

    let call = match op {
        Op::Add => binary!(add),
        Op::Sub => binary!(sub),
        Op::Mul => binary!(mul),
        Op::Div => binary!(div),
        Op::Pow => binary!(pow),
        Op::Maximum => binary!(maximum),
        Op::Minimum => binary!(minimum),
        Op::Swiglu => binary!(swiglu),
        Op::Matmul => binary!(matmul),
        Op::Neg => call!(=> a.neg()),
        Op::Abs => call!(=> a.abs()),
        Op::Exp => call!(=> a.exp()),
        Op::Log => call!(=> a.log()),
        Op::Sin => call!(=> a.sin()),
        Op::Cos => call!(=> a.cos()),
        Op::Tanh => call!(=> a.tanh()),
        Op::Sqrt => call!(=> a.sqrt()),
        Op::Rsqrt => call!(=> a.rsqrt()),
        Op::Sigmoid => call!(=> a.sigmoid()),
        Op::Relu => call!(=> a.relu()),
        Op::Silu => call!(=> a.silu()),
        Op::Gelu => match attributes.optional::<String>("approximate")?.as_deref() {
            None | Some("none") => call!(=> a.gelu()),
            Some("tanh") => call!(=> a.gelu_tanh()),
            Some(other) => {
                return Err(Usage(format!(
                    "the attribute approximate={other}: it must be none or tanh"
                ))
                .into());
            }
        },
        Op::Sum => reduce!(sum),
        Op::Mean => reduce!(mean),
        Op::Max => reduce!(max),
        Op::Argmax => reduce!(argmax),
        Op::Softmax => call!(axis = attributes.optional("axis")?.unwrap_or(-1) => a.softmax(axis)),
        Op::RmsNorm => {
            let eps = attributes.optional("eps")?.unwrap_or(1e-6);
            call!(weight = inputs.get("weight")? => a.rms_norm(&weight, eps))
        }
        Op::AddRmsNorm => {
            let eps = attributes.optional("eps")?.unwrap_or(1e-6);
            let (residual, weight) = (inputs.get("residual")?, inputs.get("weight")?);
            Box::new(move || {
                a.add_rms_norm(&residual, &weight, eps)
                    .map(|(out, sum)| (out, Some(sum)))
            })
        }
        Op::LayerNorm => {
            let eps = attributes.optional("eps")?.unwrap_or(1e-5);
            call!(weight = inputs.get("weight")?, bias = optional("bias")? => a.layer_norm(&weight, bias.as_ref(), eps))
        }
        Op::Linear => {
            let weight = Weight::new(&inputs.get("weight")?)?;
            call!(bias = optional("bias")? => a.linear(&weight, bias.as_ref()))
        }
        Op::Rope => {
            let interleaved = attributes.optional("interleaved")?.unwrap_or(false);
            let (cos, sin) = (inputs.get("cos")?, inputs.get("sin")?);
            call!(=> a.rope(Rope::new(&cos, &sin).interleaved(interleaved)))
        }
        Op::Attention => {
            let causal = attributes.optional("causal")?.unwrap_or(false);
            let options = if causal {
                Attention::causal()
            } else {
                Attention::default()
            }
            .scale(attributes.optional::<f32>("scale")?)
            .window(attributes.optional::<usize>("window")?)
            .softcap(attributes.optional::<f32>("softcap")?);
            let (k, v, mask) = (inputs.get("k")?, inputs.get("v")?, optional("mask")?);
            call!(=> a.attention(&k, &v, mask.as_ref().map_or(options, |mask| options.mask(mask))))
        }
        Op::RepeatInterleave => {
            let (repeats, axis) = (
                attributes.required("repeats")?,
                attributes.required("axis")?,
            );
            call!(=> a.repeat_interleave(repeats, axis))
        }
        Op::Permute => call!(axes = attributes.required::<Axes>("axes")? => a.permuted(&axes.0)),
        Op::Concat => {
            let names = ('a'..='z')
                .map(String::from)
                .filter(|name| inputs.has(name));
            let parts = names
                .map(|name| inputs.get(&name))
                .collect::<Result<Vec<_>>>()?;
            call!(axis = attributes.required("axis")? => Tensor::concat(&parts.iter().collect::<Vec<_>>(), axis))
        }
        Op::Gather => {
            let axis = attributes.optional("axis")?.unwrap_or(0);
            call!(indices = inputs.get("indices")? => a.gather(&indices, axis))
        }
        Op::ScatterAdd => {
            call!(indices = inputs.get("indices")?, b = inputs.get("b")? => a.scatter_add(&indices, &b))
        }
        Op::Cast => call!(dtype = attributes.required("dtype")? => a.cast(dtype)),
        Op::Quantize => call!(format = attributes.required("format")? => a.quantize(format)),
        Op::Dequantize => call!(=> a.dequantize()),
        _ => return Err(Usage(format!("{op} cannot be called by itself")).into()),
    };
    attributes.finish()?;
    Ok(call)
}
