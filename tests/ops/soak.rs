//! Sixteen threads on one device and its tensors. Each result must equal, bit for bit, what the
//! same job gave when it ran alone.

use std::sync::Mutex;
use std::thread;

use dlkern::ops::{self, Attention, InPlace, KvCache, Position, Weight};
use dlkern::{CpuOptions, DType, Device, Error, Graph, Quant, Result, Tensor};
use fastrand::Rng;

use crate::capture::{Decoder, index};
use crate::harness::{Data, devices, label, too_large};

const THREADS: usize = 16;
/// Each job has this many, which differ in their sizes or values.
const VARIANTS: usize = 4;
const WIDTH: usize = 256;
const CAPACITY: usize = 24;

type Job = fn(&Shared, usize) -> Result<Tensor>;

const JOBS: [(&str, Job); 11] = [
    ("prefill", Shared::prefill),
    ("decode", Shared::decode),
    ("own graph", Shared::own_graph),
    ("shared graph", Shared::shared_graph),
    ("product", Shared::product),
    ("new weight", Shared::new_weight),
    ("attention", Shared::attention),
    ("hand over", Shared::hand_over),
    ("bad index", Shared::bad_index),
    ("new handle", Shared::new_handle),
    ("guest", Shared::guest),
];

struct Shared {
    device: Device,
    decoder: Decoder,
    /// On a CPU, large enough for the pool and for mapped memory.
    rows: Tensor,
    matrix: Tensor,
    weights: [Weight; VARIANTS],
    /// A graph, its input and its output.
    graph: Mutex<(Graph, Tensor, Tensor)>,
    /// What one thread made, for another to read and drop.
    mailboxes: [Mutex<Tensor>; VARIANTS],
}

impl Shared {
    fn new(device: &Device) -> Result<Self> {
        // An emulated GPU is some hundred times slower.
        let count = if device.isa().is_some() { 512 } else { 16 };
        let [rows, matrix] =
            [0; 2].map(|_| Data::between(DType::F32, &[count, WIDTH], -1.0, 1.0).tensor(device));
        let weight = |dtype| Weight::new(&matrix.cast(dtype)?);
        let weights = [
            weight(DType::BF16)?,
            weight(Quant::Q8_0.into())?,
            weight(Quant::Q4_0.into())?,
            weight(Quant::Q4K.into())?,
        ];
        let row = index(device, 0);
        let (graph, out) = device.capture(|| rows.gather(&row, 0)?.linear(&weights[3], None))?;
        let mailbox = |row| Mutex::new(rows.narrow(0, row..row + 1).unwrap());
        Ok(Self {
            device: device.clone(),
            decoder: Decoder::new(device, CAPACITY),
            graph: Mutex::new((graph, row, out)),
            mailboxes: std::array::from_fn(mailbox),
            rows,
            matrix,
            weights,
        })
    }

    /// One row, a few, about half, or all.
    fn some_rows(&self, variant: usize) -> Result<Tensor> {
        let all = self.rows.shape()[0];
        self.rows.narrow(0, 0..[1, 5, all / 2 + 1, all][variant])
    }

    fn cache(&self, variant: usize) -> KvCache {
        let dtypes = [DType::F32, DType::F16, DType::BF16, Quant::Q8_0.into()];
        self.decoder.cache(dtypes[variant])
    }

    fn prefill(&self, variant: usize) -> Result<Tensor> {
        let tokens: Vec<i64> = (0..3 + 5 * variant as i64).collect();
        let tokens = Tensor::from_slice(&self.device, &tokens, &[tokens.len()])?;
        (self.decoder).step(&tokens, Position::At(0), &mut self.cache(variant))
    }

    fn decode(&self, variant: usize) -> Result<Tensor> {
        let mut cache = self.cache(variant);
        let mut step = |at: usize| {
            let token = index(&self.device, (at + variant) as i64);
            self.decoder.step(&token, Position::At(at), &mut cache)
        };
        Tensor::concat(&[&step(0)?, &step(1)?, &step(2)?], 0)
    }

    fn own_graph(&self, variant: usize) -> Result<Tensor> {
        let [mut token, mut position] = [0; 2].map(|at| index(&self.device, at));
        let mut cache = self.cache(variant);
        let record = || self.decoder.step(&token, (&position).into(), &mut cache);
        let (graph, out) = self.device.capture(record)?;
        drop(cache);
        for at in 0..3 {
            token.write(&[at + variant as i64])?;
            position.write(&[at])?;
            graph.replay()?;
        }
        Ok(out)
    }

    fn shared_graph(&self, variant: usize) -> Result<Tensor> {
        let (graph, row, out) = &mut *self.graph.lock().unwrap();
        row.write(&[variant as i64])?;
        graph.replay()?;
        out.copy()
    }

    fn product(&self, variant: usize) -> Result<Tensor> {
        let mut out = self
            .some_rows(variant)?
            .linear(&self.weights[variant], None)?;
        ops::silu(&self.device, InPlace, &mut out)?;
        out.matmul(&self.matrix)?.softmax(-1)
    }

    fn new_weight(&self, variant: usize) -> Result<Tensor> {
        let format = [Quant::Q8_0, Quant::Q4_0][variant % 2];
        let weight = Weight::new(&self.matrix.quantize(format)?)?;
        self.some_rows(variant)?.linear(&weight, None)
    }

    fn attention(&self, variant: usize) -> Result<Tensor> {
        let heads = |rows: &Tensor| rows.reshape(&[1, rows.shape()[0], 4, 64])?.transpose(1, 2);
        let (q, keys) = (heads(&self.some_rows(variant)?)?, heads(&self.matrix)?);
        let (k, v) = (keys.narrow(1, 0..2)?, keys.narrow(1, 2..4)?);
        q.attention(&k, &v, Attention::causal())
    }

    fn hand_over(&self, variant: usize) -> Result<Tensor> {
        let fresh = self.rows.copy()?.narrow(0, variant..variant + 1)?;
        let mut mailbox = self.mailboxes[variant].lock().unwrap();
        Ok(std::mem::replace(&mut mailbox, fresh))
    }

    fn bad_index(&self, variant: usize) -> Result<Tensor> {
        let gather = |row: usize| self.rows.gather(&index(&self.device, row as i64), 0);
        let bad = self.rows.shape()[0] + variant;
        let refused = gather(bad);
        let is_ours = matches!(refused, Err(Error::Index { index, .. }) if index == bad as i64);
        assert!(is_ours, "row {bad} gives {refused:?}");
        gather(variant)
    }

    /// On a CPU this starts and ends pools. On a GPU the rows go by way of the host.
    fn new_handle(&self, variant: usize) -> Result<Tensor> {
        let options = CpuOptions::default().threads(2 + 2 * variant);
        let rows = self.some_rows(VARIANTS - 1 - variant)?;
        let rows = rows.to_device(&Device::cpu_with(options)?)?.exp()?;
        rows.to_device(&Device::open(self.device.id())?)?
            .sum(0, false)
    }

    /// On a host's stream or threads, and out and in again through DLPack, where there are such.
    fn guest(&self, variant: usize) -> Result<Tensor> {
        let device = match self.device.id() {
            #[cfg(feature = "rayon")]
            dlkern::DeviceId::Cpu => Device::cpu_with(
                CpuOptions::default().executor(std::sync::Arc::new(dlkern::Rayon)),
            )?,
            #[cfg(feature = "cuda")]
            // SAFETY: the default stream is never destroyed.
            dlkern::DeviceId::Cuda(_) => unsafe { self.device.on_stream(std::ptr::null_mut()) }?,
            _ => self.device.clone(),
        };
        let out = self.some_rows(variant)?.to_device(&device)?.softmax(-1)?;
        #[cfg(feature = "dlpack")]
        if !matches!(device.id(), dlkern::DeviceId::OpenCl(_)) {
            let array: dlkern::dlpark::versioned::Dlpack = out.into_dlpack()?;
            // SAFETY: nothing else has the array.
            return unsafe { Tensor::from_dlpack(&self.device, array) }?.neg();
        }
        out.neg()
    }
}

/// A device's jobs, and what each must give.
struct Soak {
    shared: Shared,
    expected: [[Vec<f32>; VARIANTS]; JOBS.len()],
}

impl Soak {
    fn new(device: &Device) -> Self {
        let shared = Shared::new(device).unwrap();
        let expected = JOBS.map(|(name, job)| {
            let alone = |variant| job(&shared, variant).unwrap().to_vec::<f32>().unwrap();
            let results: [_; VARIANTS] = std::array::from_fn(alone);
            let finite = results.iter().flatten().all(|value| value.is_finite());
            let distinct = results.windows(2).all(|pair| pair[0] != pair[1]);
            assert!(finite && distinct, "{name} could not show a mix-up");
            results
        });
        Self { shared, expected }
    }

    /// Runs every job in each of the places for a thread, in an order of its own. A place's thread
    /// ends after a few jobs and another starts, while the rest are at work.
    fn wave(&self, seed: u64) {
        thread::scope(|scope| {
            for place in 0..THREADS as u64 {
                scope.spawn(move || {
                    let mut rng = Rng::with_seed(seed * THREADS as u64 + place);
                    let mut jobs: [_; JOBS.len()] =
                        std::array::from_fn(|job| (job, rng.usize(..VARIANTS)));
                    rng.shuffle(&mut jobs);
                    for few in jobs.chunks(rng.usize(1..=5)) {
                        let work = || few.iter().for_each(|&(job, at)| self.check(job, at));
                        thread::scope(|scope| scope.spawn(work).join().unwrap());
                    }
                });
            }
        });
    }

    fn check(&self, job: usize, variant: usize) {
        let (name, run) = JOBS[job];
        let what = format!("{name} {variant} on {}", label(&self.shared.device));
        let found = run(&self.shared, variant).and_then(|out| out.to_vec::<f32>());
        let found = found.unwrap_or_else(|error| panic!("{what}: {error}"));
        assert!(found == self.expected[job][variant], "{what} differs");
    }
}

/// On a CPU, the best instruction set.
fn soak() -> Soak {
    Soak::new(devices().iter().max_by_key(|device| device.isa()).unwrap())
}

#[test]
fn sixteen_threads_get_what_one_gets() {
    if !too_large() {
        soak().wave(0);
    }
}

/// Prints a line of JSON after each wave, when no job is running. It judges only the results.
#[test]
#[ignore = "`cargo xtask soak` runs this, and judges the memory"]
#[cfg(all(target_os = "linux", target_env = "gnu"))]
fn for_minutes() {
    let seconds = std::env::var("DLKERN_TEST_SECONDS").map_or(1, |text| text.parse().unwrap());
    let (soak, start) = (soak(), std::time::Instant::now());
    for wave in (1..).take_while(|_| start.elapsed().as_secs() < seconds) {
        soak.wave(wave);
        soak.shared.device.sync().unwrap();
        let read = |name| std::fs::read_to_string(format!("/proc/self/{name}")).unwrap();
        let count = |name| {
            std::fs::read_dir(format!("/proc/self/{name}"))
                .unwrap()
                .count()
        };
        // SAFETY: neither call has a precondition.
        let (heap, page) = unsafe { (libc::mallinfo(), libc::sysconf(libc::_SC_PAGESIZE)) };
        let resident_pages: i64 = read("statm").split(' ').nth(1).unwrap().parse().unwrap();
        let usage = serde_json::json!({
            "jobs": wave as usize * THREADS * JOBS.len(),
            "resident KiB": resident_pages * page / 1024,
            // This takes in what a driver allocates, and so the memory of an emulated GPU.
            "heap KiB": (i64::from(heap.uordblks) + i64::from(heap.hblkhd)) / 1024,
            "mappings": read("maps").lines().count(),
            "threads": count("task"),
            "open files": count("fd"),
        });
        println!("\n{usage}");
    }
}
