//! The one device on which all these functions run.

use std::sync::OnceLock;

use candle_core::{Error, Result, bail};
use dlkern::{CpuOptions, Device, DeviceId};

static DEVICE: OnceLock<Device> = OnceLock::new();

/// The device in use. Unless [`set_device`] chose one, it has no more threads than candle has, or
/// as many as `DLKERN_THREADS` says.
pub fn device() -> Result<&'static Device> {
    if let Some(device) = DEVICE.get() {
        return Ok(device);
    }
    let mut device = Device::cpu().map_err(Error::wrap)?;
    let most = candle_core::utils::get_num_threads();
    if device.threads() > Some(most) && std::env::var_os("DLKERN_THREADS").is_none() {
        device = Device::cpu_with(CpuOptions::default().threads(most)).map_err(Error::wrap)?;
    }
    Ok(DEVICE.get_or_init(|| device))
}

/// Chooses the CPU device, and so the threads and routes. Call it once, before any other function.
pub fn set_device(device: Device) -> Result<()> {
    if device.id() != DeviceId::Cpu {
        bail!("dlkern-candle runs on the CPU, not on {device}");
    }
    DEVICE
        .set(device)
        .or_else(|_| bail!("dlkern-candle's device is already in use"))
}
