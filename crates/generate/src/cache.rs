//! The keys and values of one sequence.

use dlkern::{DType, Result, Tensor, ops};

use crate::Model;

/// A layer with a window has room for little more than that window, and forgets older tokens.
pub struct Cache {
    /// Keys and values for each layer, as `[1, kv_heads, rows, head_dim]`.
    pub layers: Vec<[Tensor; 2]>,
    /// The most tokens of the sequence.
    pub capacity: usize,
    /// How many of the first tokens the layers with a window no longer hold.
    pub forgotten: usize,
    /// Holds the rows that such a layer keeps while they move, if it can ever be full.
    spare: Option<Tensor>,
}

impl Cache {
    /// Makes room for `capacity` tokens, which come at most `chunk` at a time.
    pub fn new(model: &Model<'_>, dtype: DType, capacity: usize, chunk: usize) -> Result<Self> {
        let config = model.config;
        let zeros = |rows| {
            Tensor::zeros(
                &model.device,
                dtype,
                &[1, config.kv_heads, rows, config.head_dim],
            )
        };
        // A token sees its own key and this many before it.
        let kept = config
            .windows
            .iter()
            .flatten()
            .max()
            .map_or(capacity, |window| window - 1);
        // With a quarter to spare, moving costs a token the copies of eight rows.
        let short = capacity.min(kept.saturating_add(chunk.max(kept / 4)));
        let layers = config.windows.iter().map(|window| {
            let rows = window.map_or(capacity, |_| short);
            Ok([zeros(rows)?, zeros(rows)?])
        });
        Ok(Self {
            layers: layers.collect::<Result<_>>()?,
            spare: (short < capacity).then(|| zeros(kept)).transpose()?,
            forgotten: 0,
            capacity,
        })
    }

    pub fn dtype(&self) -> DType {
        self.layers[0][0].dtype()
    }

    /// Before `more` tokens follow the first `len`, moves the latest rows of each layer that would
    /// overflow to its start. Attention then reads one plain range, where a ring would give two.
    pub fn make_room(&mut self, len: usize, more: usize) -> Result<()> {
        let Some(spare) = &mut self.spare else {
            return Ok(());
        };
        let (device, dtype) = (spare.device().clone(), spare.dtype());
        let (held, kept) = (len - self.forgotten, spare.shape()[2]);
        for rows in self.layers.iter_mut().flatten() {
            if held + more > rows.shape()[2] {
                ops::cast(
                    &device,
                    rows.view().narrow(2, held - kept..held)?,
                    dtype,
                    &mut *spare,
                )?;
                ops::cast(
                    &device,
                    &*spare,
                    dtype,
                    rows.view_mut()?.narrow(2, 0..kept)?,
                )?;
                self.forgotten = len - kept;
            }
        }
        Ok(())
    }
}
