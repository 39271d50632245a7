//! Turns the descriptions of the block formats into the tables that `kernels/blocks.h` decodes by.

use super::abi::{self, Format, Recipe};
use crate::data::blocks::{BlockSpec, Codes, Field, Scale, SubScales};
use crate::data::{DType, Quant};
use crate::{Error, Result};

/// Each format's parameters, in the order of [`Quant::ALL`].
pub(super) struct Formats([Format; Quant::ALL.len()]);

impl Formats {
    /// Appends every format's recipes to `state`.
    pub fn new(state: &mut Vec<u8>) -> Self {
        Self(Quant::ALL.map(|quant| {
            let spec = quant.spec();
            let format = format_of(spec, state.len());
            for first in (0..spec.len).step_by(abi::PACK as usize) {
                let Recipe {
                    codes,
                    sub_scale,
                    sub_offset,
                    scale_at,
                } = recipe_of(spec, first);
                state.extend(bytemuck::bytes_of(&[
                    codes, sub_scale, sub_offset, scale_at,
                ]));
            }
            format
        }))
    }

    /// The format of `dtype`, which kernels ignore for a dense one, for blocks that lie a whole
    /// number of blocks past an address with the low bits `base`.
    pub fn of(&self, dtype: DType, base: i64) -> Result<Format> {
        let Some(quant) = dtype.quant() else {
            return Ok(Format::default());
        };
        let mut format = self.0[quant as usize];
        format.align = 1 << (i64::from(format.align) | base).trailing_zeros();
        // Codes can be read byte by byte, but an f16 scale is always read whole.
        if format.align == 1 && format.scale_kind == abi::SCALE_HALF {
            return Err(Error::Invalid {
                what: "address",
                problem: format!("{quant} data on a GPU must be aligned to 2 bytes"),
            });
        }
        Ok(format)
    }
}

fn format_of(spec: &BlockSpec, recipes: usize) -> Format {
    let high_in_one_byte = spec.high.is_some_and(|plane| plane.span == 1);
    let high_at = spec
        .high
        .filter(|_| !high_in_one_byte)
        .map_or(0, |plane| plane.at);
    let (bias, table) = match spec.codes {
        Codes::Minus(bias) => (bias, None),
        Codes::Signed => (0, None),
        Codes::Table(table) => (0, Some(bytemuck::cast(*table))),
    };
    // Flipping the top bit of a signed byte adds 128 to it.
    let (sub_flip, sub_bias) = match spec.sub.map(|sub| sub.codes) {
        Some(Codes::Minus(bias)) => (0, bias.into()),
        _ => (128, 128),
    };
    Format {
        recipes: recipes as i32,
        len_shift: spec.len.ilog2() as i32,
        bytes: spec.bytes as i32,
        group: spec.group as i32,
        align: 1 << (spec.bytes | spec.low.at | high_at | 4).trailing_zeros(),
        low_bits: spec.low.bits as i32,
        high_bits: spec.high.map_or(0, |plane| plane.bits as i32),
        high_in_one_byte: high_in_one_byte.into(),
        bias: bias.into(),
        has_table: table.is_some().into(),
        table: table.unwrap_or_default(),
        scale_kind: match spec.scale {
            Scale::Half(_) => abi::SCALE_HALF,
            Scale::Exponent(_) => abi::SCALE_EXPONENT,
            Scale::E4m3(_) => abi::SCALE_E4M3,
        },
        has_sub_scales: spec.sub.is_some().into(),
        sub_flip,
        sub_bias,
        offset_kind: match spec.offset.map(|offset| offset.sub) {
            None => abi::OFFSET_NONE,
            Some(None) => abi::OFFSET_ADDED,
            Some(Some(_)) => abi::OFFSET_SUBTRACTED,
        },
        offset_at: spec.offset.map_or(0, |offset| offset.at as i32),
    }
}

/// The recipe for the pack that starts at value `first` of a block.
fn recipe_of(spec: &BlockSpec, first: usize) -> Recipe {
    let group = first / spec.group;
    let packed = |Field { byte, shift, bits }| (byte | shift << 8 | bits << 12) as u32;
    let pair = |sub: Option<SubScales>| {
        sub.map_or(0, |sub| {
            packed(sub.fields[group][0]) | packed(sub.fields[group][1]) << 16
        })
    };
    let high = spec.high.map_or(0, |plane| packed(plane.field(first)));
    Recipe {
        codes: packed(spec.low.field(first)) | high << 16,
        sub_scale: pair(spec.sub),
        sub_offset: pair(spec.offset.and_then(|offset| offset.sub)),
        scale_at: match spec.scale {
            Scale::Half(at) | Scale::Exponent(at) => at as u32,
            Scale::E4m3(at) => (at + group) as u32,
        },
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A new format that breaks one of these needs a change to the decoder.
    #[test]
    fn every_format_is_one_that_the_decoder_can_describe() {
        for quant in Quant::ALL {
            let spec = quant.spec();
            assert!(
                spec.len.is_power_of_two() && spec.len <= 256 && spec.bytes <= 256,
                "{quant}"
            );
            assert!(spec.group.is_multiple_of(abi::UNIT as usize), "{quant}");
            assert!(spec.low.span.is_multiple_of(abi::PACK as usize), "{quant}");
            if let Some(high) = spec.high {
                let in_one_byte = (high.span, high.bits) == (1, 1);
                assert!(
                    in_one_byte || high.span.is_multiple_of(abi::PACK as usize),
                    "{quant}"
                );
            }
            assert!(
                !matches!(spec.sub.map(|sub| sub.codes), Some(Codes::Table(_))),
                "{quant}"
            );
            let minima = spec.offset.and_then(|offset| offset.sub);
            assert!(
                minima.is_none_or(|sub| matches!(sub.codes, Codes::Minus(0))),
                "{quant}"
            );
        }
    }
}
