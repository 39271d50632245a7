//! How long a call takes.

use std::time::{Duration, Instant};

use dlkern::Device;
use serde::Serialize;

use crate::call::Call;
use crate::{Result, Usage};

/// The middle of at least one time.
pub fn median(mut times: Vec<f64>) -> f64 {
    let middle = times.len() / 2;
    *times.select_nth_unstable_by(middle, f64::total_cmp).1
}

/// Calls `call` once to warm up and `repeat` times more, and gives the last result with the median
/// of the times, in nanoseconds, until a result was complete on `device`.
pub fn timed<T>(
    device: &Device,
    repeat: u32,
    call: impl Fn() -> dlkern::Result<T>,
) -> dlkern::Result<(T, f64)> {
    let complete = || call().and_then(|result| device.sync().map(|()| result));
    let (mut result, mut times) = (complete()?, Vec::new());
    for _ in 0..repeat {
        drop(result);
        let start = Instant::now();
        result = complete()?;
        times.push(start.elapsed().as_nanos() as f64);
    }
    Ok((result, median(times)))
}

/// The medians for one call among many that nothing waits between.
#[derive(Serialize)]
pub struct Queued {
    /// Between two events on the device.
    device_ns: f64,
    /// Until the call returns.
    host_ns: f64,
}

impl Queued {
    const BATCHES: usize = 5;

    pub fn measure(device: &Device, calls: &[Call], repeat: u32) -> Result<Self> {
        let stream = device
            .cuda_stream()
            .ok_or_else(|| Usage(format!("--copies needs a CUDA device, not {device}")))?;
        let each = |time: Duration| time.as_nanos() as f64 / f64::from(repeat);
        let (mut turns, mut on_device, mut on_host) = (calls.iter().cycle(), vec![], vec![]);
        let mut enqueue = |count| {
            turns
                .by_ref()
                .take(count)
                .try_for_each(|call| call().map(drop))
        };
        for _ in 0..Self::BATCHES {
            // With work ahead of it, the first event does not count the wait for the first launch.
            enqueue(1)?;
            let (first, start) = (stream.record()?, Instant::now());
            enqueue(repeat as usize)?;
            on_host.push(each(start.elapsed()));
            on_device.push(each(stream.record()?.since(&first)?));
        }
        Ok(Self {
            device_ns: median(on_device),
            host_ns: median(on_host),
        })
    }
}
