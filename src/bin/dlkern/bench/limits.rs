//! What the machine allows: its arithmetic, and its bandwidth for a given amount of memory.

use std::collections::HashMap;
use std::fmt;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::{Duration, Instant};

use dlkern::{DType, Device, Tensor};
use serde::Serialize;

use super::peak::{Line, Loops};
use super::work::Work;
use crate::{Result, timing};

/// Past any cache of a desktop processor, and of most servers' share for a few threads.
const MEMORY_BYTES: usize = 512 << 20;
const SPELL: Duration = Duration::from_millis(3);
/// Enough for the scheduler to move new threads to cores of their own.
const SPELLS: usize = 12;

/// In operations or bytes per nanosecond. Arithmetic is known only for a CPU.
#[derive(Default, Serialize)]
pub struct Limits {
    f32_giga_ops_s: Option<f64>,
    bf16_giga_ops_s: Option<f64>,
    int8_giga_ops_s: Option<f64>,
    memory_giga_bytes_s: f64,
    #[serde(skip)]
    bandwidths: HashMap<usize, f64>,
}

/// The units of work per nanosecond that `threads` threads do together, in the best of a few spells.
/// `make` gives each thread its step, which returns the units that it did.
fn rate<S: FnMut() -> f64>(threads: usize, make: impl Fn() -> S + Sync) -> f64 {
    let arrived = AtomicUsize::new(0);
    let spells = || {
        let mut step = make();
        [(); SPELLS].map(|()| {
            // Threads that slept at a barrier would often wake on one core.
            let all = (arrived.fetch_add(1, Ordering::Relaxed) / threads + 1) * threads;
            while arrived.load(Ordering::Relaxed) < all {
                std::thread::yield_now();
            }
            let (start, mut done) = (Instant::now(), 0.0);
            while start.elapsed() < SPELL {
                done += step();
            }
            (start, Instant::now(), done)
        })
    };
    let all: Vec<_> = std::thread::scope(|scope| {
        let workers: Vec<_> = (0..threads).map(|_| scope.spawn(spells)).collect();
        workers
            .into_iter()
            .flat_map(|worker| worker.join())
            .collect()
    });
    // From the first start to the last end, since threads may have had to share a core.
    let spell = |index: usize| {
        let parts = all.iter().map(|spells| spells[index]);
        let (start, end, done) = parts.reduce(|a, b| (a.0.min(b.0), a.1.max(b.1), a.2 + b.2))?;
        Some(done / (end - start).as_nanos() as f64)
    };
    (0..SPELLS).filter_map(spell).fold(0.0, f64::max)
}

impl Limits {
    pub fn measure(device: &Device) -> Result<Self> {
        let mut limits = Self::default();
        if let (Some(threads), Some(isa)) = (device.threads(), device.isa()) {
            let Loops {
                f32, bf16, int8, ..
            } = Loops::up_to(isa);
            [
                limits.f32_giga_ops_s,
                limits.bf16_giga_ops_s,
                limits.int8_giga_ops_s,
            ] = [f32, bf16, int8].map(|step| step.map(|step| rate(threads, || step)));
        }
        limits.memory_giga_bytes_s = limits.bandwidth(device, MEMORY_BYTES)?;
        Ok(limits)
    }

    /// How fast `len_bytes` can be read over and over, from whichever cache holds them. On a GPU,
    /// how fast a copy moves them.
    fn bandwidth(&mut self, device: &Device, len_bytes: usize) -> Result<f64> {
        let len_bytes = len_bytes.clamp(4096, MEMORY_BYTES);
        if let Some(&known) = self.bandwidths.get(&len_bytes) {
            return Ok(known);
        }
        let measured = if let (Some(threads), Some(isa)) = (device.threads(), device.isa()) {
            let read = Loops::up_to(isa).read;
            rate(threads, || {
                let own = vec![Line([1; 8]); (len_bytes / threads).div_ceil(size_of::<Line>())];
                // Small amounts are read many times between looks at the clock.
                let times = (1usize << 20).div_ceil(size_of_val(&*own));
                move || (0..times).map(|_| read(std::hint::black_box(&own))).sum()
            })
        } else {
            let half = Tensor::zeros(device, DType::F32, &[len_bytes / 8])?;
            len_bytes as f64 / timing::timed(device, 9, || half.copy())?.1
        };
        self.bandwidths.insert(len_bytes, measured);
        Ok(measured)
    }

    /// The limit that binds `work`, and the nanoseconds that it would take at that limit.
    pub fn least_time(&mut self, device: &Device, work: &Work) -> Result<(&'static str, f64)> {
        let moving = (
            "bandwidth",
            work.bytes as f64 / self.bandwidth(device, work.footprint_bytes)?,
        );
        let special = match work.dtype {
            DType::BF16 => self.bf16_giga_ops_s.map(|rate| ("bf16", rate)),
            DType::Quant(_) => self.int8_giga_ops_s.map(|rate| ("int8", rate)),
            _ => None,
        };
        // Some processors multiply bf16 pairs more slowly than f32.
        let rates = special
            .into_iter()
            .chain(self.f32_giga_ops_s.map(|rate| ("f32", rate)));
        let computing = rates
            .max_by(|a, b| a.1.total_cmp(&b.1))
            .map(|(name, rate)| (name, work.operations / rate));
        Ok(computing
            .filter(|computing| computing.1 > moving.1)
            .unwrap_or(moving))
    }
}

impl fmt::Display for Limits {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("limits: ")?;
        for (name, rate) in [
            ("f32", self.f32_giga_ops_s),
            ("bf16", self.bf16_giga_ops_s),
            ("int8", self.int8_giga_ops_s),
        ] {
            rate.iter()
                .try_for_each(|rate| write!(f, "{name} {rate:.0} GOP/s, "))?;
        }
        write!(f, "memory {:.1} GB/s", self.memory_giga_bytes_s)
    }
}
