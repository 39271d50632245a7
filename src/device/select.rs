//! Choosing a device.

use super::Device;
use crate::Result;

impl Device {
    /// The best device there is.
    pub fn auto() -> Result<Self> {
        Self::cpu()
    }
}
