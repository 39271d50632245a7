//! The ways in which an operand can lie in memory.
//!
//! What surrounds an operand is all ones: NaN as a float or a scale. So a stray read spoils the
//! result, and a stray or missing write shows.

use dlkern::{DType, Device, Layout, Result, Tensor, View, ViewMut};

use super::data::{Data, indices};

const POISON: u8 = 0xff;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Place {
    Dense,
    /// Dense, but one element past an aligned address.
    Shifted,
    /// With gaps between rows.
    Padded,
    /// With a gap after every element.
    Stepped,
    /// With the last two axes swapped.
    Transposed,
    /// With the two axes before the last swapped, as heads and tokens are in a model.
    Interleaved,
}

/// Cuts `$shape` out of a tensor or a view whose shape is `backing`. `$unit` is the block length.
macro_rules! carve {
    ($place:expr, $whole:expr, $shape:expr, $unit:expr) => {
        match $place {
            Place::Dense => Ok($whole),
            Place::Shifted => $whole
                .narrow(0, $unit..$unit + $shape.iter().product::<usize>())?
                .reshape($shape),
            Place::Padded => $whole.narrow(-1, $unit..$unit + $shape[$shape.len() - 1]),
            Place::Stepped => $whole.select(-1, 1),
            Place::Transposed => $whole.transpose(-1, -2),
            Place::Interleaved => $whole.transpose(-2, -3),
        }
    };
}

impl Place {
    pub const ALL: [Self; 6] = [
        Self::Dense,
        Self::Shifted,
        Self::Padded,
        Self::Stepped,
        Self::Transposed,
        Self::Interleaved,
    ];

    /// The nearest layout that this operand can have, and the shape of the memory around it.
    fn backing(self, dtype: DType, shape: &[usize]) -> (Self, Vec<usize>) {
        let (rank, unit, mut whole) = (shape.len(), dtype.block_len(), shape.to_vec());
        match self {
            Self::Dense => {}
            Self::Padded if rank > 0 => whole[rank - 1] += 3 * unit,
            Self::Stepped if unit == 1 && rank < 8 => whole.push(2),
            Self::Transposed if unit == 1 && rank > 1 => whole.swap(rank - 1, rank - 2),
            Self::Interleaved if rank > 2 => whole.swap(rank - 2, rank - 3),
            _ => {
                return (
                    Self::Shifted,
                    vec![shape.iter().product::<usize>() + 2 * unit],
                );
            }
        }
        (self, whole)
    }

    pub fn input(self, device: &Device, data: &Data) -> Tensor {
        if self == Self::Dense {
            return data.tensor(device);
        }
        let Placed { place, whole, .. } = self.output(device, data.dtype, &data.shape, Some(data));
        let cut = || carve!(place, whole, &data.shape, data.dtype.block_len());
        cut().unwrap()
    }

    pub fn output(
        self,
        device: &Device,
        dtype: DType,
        shape: &[usize],
        contents: Option<&Data>,
    ) -> Placed {
        let (place, backing) = self.backing(dtype, shape);
        let mut bytes = vec![POISON; dtype.len_bytes(&backing).unwrap()];
        let cells = vec![0u8; backing.iter().product()];
        let layout = || -> Result<Layout> {
            let whole = View::new(&cells, &backing)?;
            carve!(place, whole, shape, dtype.block_len()).map(|view| *view.layout())
        };
        let layout = layout().unwrap();
        if let Some(data) = contents {
            runs(&layout, dtype, |dense, at, len| {
                bytes[at..][..len].copy_from_slice(&data.bytes[dense..][..len])
            });
        }
        Placed {
            place,
            layout,
            whole: Tensor::from_bytes(device, dtype, &backing, &bytes).unwrap(),
        }
    }
}

/// Visits each run of adjacent bytes: its place in row-major order, its place in memory, its length.
fn runs(layout: &Layout, dtype: DType, mut visit: impl FnMut(usize, usize, usize)) {
    let (outer, run) = match (layout.shape().split_last(), layout.strides().last()) {
        _ if layout.is_empty() => return,
        (Some((&len, outer)), Some(1)) => (outer, len),
        _ => (layout.shape(), 1),
    };
    let bytes = |count: usize| count / dtype.block_len() * dtype.block_bytes();
    let (mut dense, len) = (0, bytes(run));
    indices(outer, |index| {
        let at: usize = index
            .iter()
            .zip(layout.strides())
            .map(|(at, stride)| at * stride)
            .sum();
        visit(dense, bytes(layout.offset() + at), len);
        dense += len;
    });
}

/// An output within a larger tensor.
pub struct Placed {
    place: Place,
    layout: Layout,
    whole: Tensor,
}

impl Placed {
    pub fn view_mut(&mut self) -> ViewMut<'_> {
        let (place, shape, unit) = (
            self.place,
            self.layout.shape(),
            self.whole.dtype().block_len(),
        );
        let whole = self.whole.view_mut().unwrap();
        let cut = || carve!(place, whole, shape, unit);
        cut().unwrap()
    }

    /// The output's values, after a check that nothing around them was written.
    #[track_caller]
    pub fn read(&self, device: &Device, what: &str) -> Data {
        assert_eq!(self.whole.device().id(), device.id(), "{what}");
        let dtype = self.whole.dtype();
        let mut bytes = self
            .whole
            .to_bytes()
            .unwrap_or_else(|error| panic!("{what}: {error}"));
        let mut dense = Vec::new();
        runs(&self.layout, dtype, |_, at, len| {
            dense.extend_from_slice(&bytes[at..][..len]);
            bytes[at..][..len].fill(POISON);
        });
        let stray = bytes.iter().position(|&byte| byte != POISON);
        assert_eq!(stray, None, "{what}: a byte outside the output was written");
        match dtype.quant() {
            None => Data::from_bytes(dtype, self.layout.shape(), dense),
            Some(_) => {
                let host =
                    Tensor::from_bytes(&Device::cpu().unwrap(), dtype, self.layout.shape(), &dense);
                Data::read(&host.unwrap())
            }
        }
    }
}
