//! Methods that change a shape and move no data.

use std::ops::{Bound, Range, RangeBounds};

use super::{Tensor, View, ViewMut};
use crate::data::{Layout, Quant, axis_index};
use crate::{Error, Result};

#[inline]
fn bounded(range: impl RangeBounds<usize>, len: usize) -> Range<usize> {
    let start = match range.start_bound() {
        Bound::Included(&start) => start,
        Bound::Excluded(&before) => before.saturating_add(1),
        Bound::Unbounded => 0,
    };
    start..match range.end_bound() {
        Bound::Included(&last) => last.saturating_add(1),
        Bound::Excluded(&end) => end,
        Bound::Unbounded => len,
    }
}

/// The methods that tensors and both kinds of view share. `$($by)?` is `&` where `self` is borrowed.
macro_rules! shape_methods {
    ($ty:ty, $($by:tt)?) => {
        impl $ty {
            /// The length of each axis.
            #[inline]
            pub fn shape(&self) -> &[usize] {
                self.layout().shape()
            }

            /// The shape as an array, or an error if the number of axes differs.
            pub fn dims<const RANK: usize>(&self) -> Result<[usize; RANK]> {
                let shape = self.shape();
                shape.try_into().map_err(|_| Error::shape("tensor", format!("{shape:?} must have {RANK} axes")))
            }

            /// Reorders the axes: new axis `i` is old axis `axes[i]`.
            pub fn permute($($by)? self, axes: &[isize]) -> Result<Self> {
                self.relaid(self.layout().permute(axes)?)
            }

            /// Swaps two axes.
            pub fn transpose($($by)? self, first: isize, second: isize) -> Result<Self> {
                self.relaid(self.layout().transpose(first, second)?)
            }

            /// Keeps `range` of one axis.
            pub fn narrow($($by)? self, axis: isize, range: impl RangeBounds<usize>) -> Result<Self> {
                let len = self.shape()[axis_index("narrow", axis, self.shape())?];
                self.relaid(self.layout().narrow(axis, bounded(range, len))?)
            }

            /// Keeps one index of an axis, and drops the axis.
            pub fn select($($by)? self, axis: isize, index: usize) -> Result<Self> {
                let slice = self.layout().narrow(axis, index..index.saturating_add(1))?;
                let axis = axis_index("select", axis, self.shape())?;
                self.relaid(slice.splice(axis..axis + 1, &[])?)
            }
        }
    };
}

shape_methods!(Tensor, &);
shape_methods!(View<'_>, &);
shape_methods!(ViewMut<'_>,);

impl Tensor {
    fn relaid(&self, layout: Layout) -> Result<Self> {
        layout.check_blocks(self.dtype)?;
        Ok(Self {
            layout,
            ..self.clone()
        })
    }

    /// The same elements in another shape. This copies only if no strides can describe it.
    pub fn reshape(&self, shape: &[usize]) -> Result<Self> {
        match self.layout.reshape(shape)? {
            Some(layout) => self.relaid(layout),
            None => self.copy()?.reshape(shape),
        }
    }

    /// Reads the rows of a u8 tensor as quantised blocks, which is how a safetensors file holds them.
    pub fn as_blocks(&self, format: Quant) -> Result<Self> {
        self.view().expect_dtype::<u8>("as_blocks")?;
        let (mut shape, size) = (self.layout.shape, format.block_bytes());
        let Some(len) = shape.last_mut().filter(|len| len.is_multiple_of(size)) else {
            let problem = format!(
                "the rows of {:?} are not whole {format} blocks of {size} bytes",
                self.shape()
            );
            return Err(Error::shape("as_blocks", problem));
        };
        *len = (*len / size).saturating_mul(format.block_len());
        let in_place = self.layout.is_contiguous() && self.layout.offset == 0;
        let bytes = if in_place { self.clone() } else { self.copy()? };
        Self {
            dtype: format.into(),
            ..bytes
        }
        .relaid(Layout::contiguous(&shape)?)
    }

    /// Repeats axes of length one, and adds leading axes, as NumPy does.
    pub fn broadcast(&self, shape: &[usize]) -> Result<Self> {
        self.relaid(self.layout.broadcast("broadcast", shape)?)
    }
}

impl View<'_> {
    #[inline]
    fn relaid(&self, layout: Layout) -> Result<Self> {
        layout.check_blocks(self.dtype())?;
        Ok(self.with(layout))
    }

    /// The same elements in another shape, or an error if that would need a copy.
    pub fn reshape(&self, shape: &[usize]) -> Result<Self> {
        self.relaid(self.layout().reshape(shape)?.ok_or_else(|| {
            Error::shape(
                "reshape",
                format!(
                    "{:?} cannot be viewed as {shape:?} without a copy",
                    self.layout()
                ),
            )
        })?)
    }

    /// Repeats axes of length one, and adds leading axes, as NumPy does.
    pub fn broadcast(&self, shape: &[usize]) -> Result<Self> {
        self.relaid(self.layout().broadcast("broadcast", shape)?)
    }
}

impl ViewMut<'_> {
    fn relaid(&self, layout: Layout) -> Result<Self> {
        self.0.relaid(layout).map(Self)
    }

    /// The same elements in another shape, or an error if that would need a copy.
    pub fn reshape(self, shape: &[usize]) -> Result<Self> {
        self.0.reshape(shape).map(Self)
    }
}
