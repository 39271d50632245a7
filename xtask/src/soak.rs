//! `soak`: sixteen threads on each back end for minutes, and whether the memory stays flat.

use std::collections::BTreeMap;

use anyhow::{Result, ensure};
use clap::ValueEnum;

use crate::gpu;
use crate::shell::{self, cargo, output};

#[derive(clap::Args)]
pub struct Arguments {
    /// Run only on these
    devices: Vec<Device>,
    /// How long to run on each
    #[arg(long, default_value_t = 120)]
    seconds: u32,
}

#[derive(Clone, Copy, ValueEnum)]
enum Device {
    Cpu,
    /// The first OpenCL device: without a GPU, PoCL
    Opencl,
    /// The test driver
    Cuda,
}

/// What the process held after a wave of jobs.
type Usage = BTreeMap<String, i64>;

/// By how much each measure may rise. The allocator and the cache of large blocks move the resident
/// size by megabytes, so it is the heap in use that shows a small leak.
const SLACK: [(&str, i64); 5] = [
    ("resident KiB", 16 << 10),
    ("heap KiB", 64),
    ("mappings", 16),
    ("threads", 0),
    ("open files", 0),
];

pub fn run(arguments: &Arguments) -> Result<()> {
    let mut grown = Vec::new();
    for &device in shell::or_all(&arguments.devices) {
        let mut test = cargo();
        test.args(["test", "--all-features", "--test=ops", "--"])
            .args(["--ignored", "--nocapture", "soak::for_minutes"])
            .env("DLKERN_TEST_SECONDS", arguments.seconds.to_string());
        let name = match device {
            Device::Cpu => "cpu",
            Device::Opencl => {
                test.envs(gpu::pocl()?);
                "opencl"
            }
            Device::Cuda => {
                test.env("DLKERN_LIBRARY_PATH", gpu::test_driver()?);
                "cuda"
            }
        };
        let report = output(test.env("DLKERN_TEST_DEVICE", name))?;
        let waves = report.lines().filter(|line| line.starts_with('{'));
        let waves: Vec<Usage> = waves.map(serde_json::from_str).collect::<Result<_, _>>()?;
        ensure!(waves.len() >= 9, "too few waves to judge; raise --seconds");
        let jobs = waves[waves.len() - 1]["jobs"];
        println!("{name}: {jobs} jobs gave the right results. The least in each third of the run:");
        for (measure, slack) in SLACK {
            let [first, second, third] = floors(&waves, measure);
            // In the first third, caches fill.
            let is_flat = third - second <= slack;
            let verdict = if is_flat { "flat" } else { "GROWS" };
            println!("  {measure:13}{first:9}{second:9}{third:9}  {verdict}");
            grown.extend((!is_flat).then(|| format!("{measure} on {name}")));
        }
    }
    ensure!(grown.is_empty(), "these grow: {}", grown.join(", "));
    Ok(())
}

/// The least value in each third of the waves. A leak raises it, and what is only late to be freed
/// does not.
fn floors(waves: &[Usage], measure: &str) -> [i64; 3] {
    std::array::from_fn(|third| {
        let waves = &waves[third * waves.len() / 3..(third + 1) * waves.len() / 3];
        let values = waves.iter().map(|wave| wave[measure]);
        values.min().expect("there are three waves or more")
    })
}
