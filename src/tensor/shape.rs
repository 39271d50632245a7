//! Methods that change a shape and move no data.

use std::ops::Range;

use super::{Tensor, View, ViewMut};
use crate::data::{Layout, axis_index};
use crate::{Error, Result};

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
            pub fn narrow($($by)? self, axis: isize, range: Range<usize>) -> Result<Self> {
                self.relaid(self.layout().narrow(axis, range)?)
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
