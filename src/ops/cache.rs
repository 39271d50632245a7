//! Keys and values that grow in place.

use super::attention::cached;
use super::call::Call;
use super::operands::{ensure, float};
use super::position::Position;
use crate::Result;
use crate::backend::Kernel;
use crate::data::{DType, Dispatch, Op};
use crate::device::Device;
use crate::tensor::{Tensor, View, ViewMut};

/// Writes the floats `a [.., S, D]` to rows `position..position + S` of `cache [.., T, D]`,
/// converted to its dtype: a float, q8_0 or q4_0.
pub fn append<'a>(
    device: &Device,
    a: impl Into<View<'a>>,
    position: impl Into<Position<'a>>,
    cache: ViewMut<'a>,
) -> Result<Dispatch> {
    let (op, a, position, cache) = (Op::Append, a.into(), position.into(), cache.0);
    let rows = check(a, position, cache)?;
    let mut call = Call::new(device, op);
    match position {
        Position::At(start) => {
            let target = cache.narrow(-2, start..start + rows)?;
            call.builtin_steps(|device, op| target.copy_from(device, op, &a))?
        }
        Position::In(at) => {
            // SAFETY: `check` compared the shapes and dtypes, and the kernel checks the position.
            unsafe { call.builtin(Kernel::Append, [Some(&cache), Some(&a), Some(&at)]) }?
        }
    };
    call.finish()
}

/// The number of new rows.
fn check(a: View<'_>, position: Position<'_>, cache: View<'_>) -> Result<usize> {
    let op = Op::Append;
    float(op, "a", &a)?;
    cached(op, "cache", &cache)?;
    let sizes = match (a.shape(), cache.shape()) {
        ([lead @ .., rows, dim], [same @ .., capacity, width]) if lead == same && dim == width => {
            Some((*rows, *capacity))
        }
        _ => None,
    };
    ensure!(
        op,
        sizes.is_some(),
        "{:?} cannot be rows of the cache {:?}",
        a.shape(),
        cache.shape()
    );
    let (rows, capacity) = sizes.unwrap_or_default();
    position.check(op, rows, capacity, "the cache")?;
    Ok(rows)
}

/// The keys and values of one attention layer. Appending writes only the new rows.
///
/// ```
/// use dlkern::ops::{Attention, KvCache};
/// use dlkern::{DType, Device, Tensor};
///
/// let device = Device::auto()?;
/// let mut cache = KvCache::new(&device, DType::F16, [1, 2, 4096, 64])?;
/// let q = Tensor::zeros(&device, DType::F32, &[1, 8, 1, 64])?;
/// let kv = Tensor::zeros(&device, DType::F32, &[1, 2, 1, 64])?;
/// for step in 1..=3 {
///     let (keys, values) = cache.append(&kv, &kv)?;
///     assert_eq!(keys.shape(), [1, 2, step, 64]);
///     q.attention(keys, values, Attention::causal())?;
/// }
/// # Ok::<(), dlkern::Error>(())
/// ```
#[derive(Debug)]
pub struct KvCache {
    keys: Tensor,
    values: Tensor,
    len: usize,
}

impl KvCache {
    /// An empty cache of `[batch, kv_heads, capacity, dim]`, in a float dtype, q8_0 or q4_0.
    pub fn new(device: &Device, dtype: DType, shape: [usize; 4]) -> Result<Self> {
        Self::from_tensors(
            Tensor::zeros(device, dtype, &shape)?,
            Tensor::zeros(device, dtype, &shape)?,
        )
    }

    /// An empty cache in the given memory, whose two parts may differ in dtype and head size.
    pub fn from_tensors(keys: Tensor, values: Tensor) -> Result<Self> {
        let op = Op::Append;
        cached(op, "keys", &keys.view())?;
        cached(op, "values", &values.view())?;
        let (k, v) = (keys.dims::<4>()?, values.dims::<4>()?);
        ensure!(
            op,
            k[..3] == v[..3],
            "keys {k:?} and values {v:?} differ before the last axis"
        );
        Ok(Self {
            keys,
            values,
            len: 0,
        })
    }

    /// Appends `k` and `v`, each `[batch, kv_heads, S, dim]`, and lends all rows so far.
    pub fn append<'a>(
        &mut self,
        k: impl Into<View<'a>>,
        v: impl Into<View<'a>>,
    ) -> Result<(View<'_>, View<'_>)> {
        self.append_at(k, v, self.len)?;
        Ok((
            self.keys.view().narrow(2, 0..self.len)?,
            self.values.view().narrow(2, 0..self.len)?,
        ))
    }

    /// Writes `k` and `v` from `position` on, and lends the whole capacity, for
    /// [`Attention::at`](super::Attention::at) with the same position.
    ///
    /// A position in a tensor is not known here, and leaves [`len`](Self::len) as it is.
    pub fn append_at<'a>(
        &mut self,
        k: impl Into<View<'a>>,
        v: impl Into<View<'a>>,
        position: impl Into<Position<'a>>,
    ) -> Result<(View<'_>, View<'_>)> {
        let (k, v, position): (View<'_>, View<'_>, Position<'_>) =
            (k.into(), v.into(), position.into());
        let rows = check(k, position, self.keys.view())?;
        let same = rows == check(v, position, self.values.view())?;
        ensure!(
            Op::Append,
            same,
            "`k` {:?} and `v` {:?} differ in length",
            k.shape(),
            v.shape()
        );
        let device = self.keys.device().clone();
        append(&device, k, position, self.keys.view_mut()?)?;
        append(&device, v, position, self.values.view_mut()?)?;
        if let Position::At(start) = position {
            self.len = start + rows;
        }
        Ok((self.keys.view(), self.values.view()))
    }

    /// The number of rows in use.
    pub fn len(&self) -> usize {
        self.len
    }

    /// Whether no row is in use.
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// The most rows that fit.
    pub fn capacity(&self) -> usize {
        self.keys.shape()[2]
    }

    /// Forgets the rows from `len` on.
    pub fn truncate(&mut self, len: usize) {
        self.len = self.len.min(len);
    }
}
