//! The one device on which all these functions run.

use std::sync::{Arc, OnceLock};

use candle_core::utils::{BarrierPool, barrier_pool};
use candle_core::{Error, Result, bail};
use dlkern::{CpuOptions, Device, DeviceId, Threads};

static DEVICE: OnceLock<Device> = OnceLock::new();

/// candle's own threads. They spin after each of its ops, and would take the cores from another pool.
struct Candles(&'static BarrierPool);

impl Threads for Candles {
    fn count(&self) -> usize {
        self.0.n_workers() + 1
    }

    fn run(&self, threads: usize, work: &(dyn Fn(usize) + Sync)) {
        self.0.execute(|place| {
            // candle numbers the caller last.
            let number = (place + 1) % self.count();
            if number < threads {
                work(number);
            }
        });
    }
}

/// The device in use. Unless [`set_device`] chose one, it runs on candle's threads.
pub fn device() -> Result<&'static Device> {
    if let Some(device) = DEVICE.get() {
        return Ok(device);
    }
    let options = CpuOptions::default().executor(Arc::new(Candles(barrier_pool())));
    let device = Device::cpu_with(options).map_err(Error::wrap)?;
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
